//! The one error type that every layer reports.

use std::fmt;

use crate::text::printable;

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model is damaged or inconsistent.
    Model,
    /// The model is valid but uses something that tenfuse lacks.
    Unsupported,
    /// The inputs or options of a call do not fit the model.
    Input,
    /// Memory could not be allocated.
    Memory,
    /// The target is unavailable or its device failed.
    Device,
    /// A file could not be read or written.
    Io,
    /// The call was cancelled.
    Cancelled,
    /// A fault in tenfuse itself.
    Internal,
}

/// A failure, with a message that names its cause.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Makes an error. Control characters in the message are escaped, since it may quote any name.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: printable(&message.into()) }
    }

    /// Adds lines below the message, such as a compiler's log.
    #[doc(hidden)]
    #[must_use]
    pub fn with_lines(mut self, lines: &str) -> Self {
        self.message.extend(lines.lines().map(|line| format!("\n{}", printable(line))));
        self
    }

    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Prefixes the message with where it happened: a file, a node or an input.
    #[must_use]
    pub fn at(self, place: impl fmt::Display) -> Self {
        let place = printable(&place.to_string());
        Self { kind: self.kind, message: format!("{place}: {}", self.message) }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Makes an [`Error`] of a kind from a format string: `error!(Model, "rank {rank}")`.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($format:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($format)+))
    };
}

/// Returns an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error!($($error)+)) };
}

/// Returns an [`error!`] unless a condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($error)+);
        }
    }};
}
