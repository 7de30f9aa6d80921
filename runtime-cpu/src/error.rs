//! What can go wrong in this crate.

use std::{fmt, io};

/// Why a pool could not be made or a routine could not run.
#[derive(Debug)]
pub enum Error {
    /// The system refused to start a worker thread.
    Spawn(io::Error),
    /// Scratch memory of this many bytes could not be allocated.
    OutOfMemory(usize),
    /// A descriptor contradicts itself or its packed weights; the text says how.
    Invalid(&'static str),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Spawn(cause) => write!(f, "cannot start a thread ({cause}); ask for fewer"),
            Self::OutOfMemory(bytes) => write!(f, "cannot allocate {bytes} bytes of CPU scratch"),
            Self::Invalid(what) => f.write_str(what),
        }
    }
}

impl std::error::Error for Error {}

/// Fails with [`Error::Invalid`] unless `condition` holds.
pub(crate) fn require(condition: bool, otherwise: &'static str) -> Result<(), Error> {
    if condition { Ok(()) } else { Err(Error::Invalid(otherwise)) }
}
