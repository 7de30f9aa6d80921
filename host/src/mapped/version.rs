//! Telling whether a file still holds what it did, for the price of one system call.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use rustc_hash::FxHasher;

use crate::system::{file_identity as identity, file_status as status};

/// Two writes that are closer than a tick of the kernel's clock may be given the same time.
const TICK: Duration = Duration::from_millis(10);
/// How many pieces of a file are sampled, and the bytes in each.
const PIECES: u64 = 32;
const PIECE: usize = 256;

/// What a file was like at one time.
pub(super) struct Version {
    identity: (u64, u64),
    len: u64,
    modified: SystemTime,
    sample: u64,
    status: Mutex<Status>,
}

/// What may change while the contents stay.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Status {
    /// When anything about the file last changed. A copy that keeps the time of its source moves
    /// this on, and so does a rename.
    pub touched: (i64, i64),
    /// Its links, mode, owner and group.
    pub attributes: (u64, u32, u32, u32),
}

impl Version {
    pub fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let (len, modified) = (metadata.len(), metadata.modified()?);
        if let Some(rest) = modified.elapsed().ok().and_then(|age| TICK.checked_sub(age)) {
            std::thread::sleep(rest);
        }
        let (identity, status) = (identity(&metadata), status(&metadata).into());
        Ok(Self { identity, len, modified, sample: sample(file, len)?, status })
    }

    /// Whether this is the same file, whatever it now holds.
    pub fn is_of(&self, file: &File) -> io::Result<bool> {
        Ok(identity(&file.metadata()?) == self.identity)
    }

    /// Whether the file, which was opened at `path`, still has this version.
    pub fn is_current(&self, file: &File, path: &Path) -> io::Result<bool> {
        let mut seen = self.status.lock().unwrap_or_else(PoisonError::into_inner);
        let now = file.metadata()?;
        if (now.len(), now.modified()?) != (self.len, self.modified) {
            return Ok(false);
        }
        if *seen == status(&now) {
            return Ok(true);
        }
        // Something harmless must account for the change, and no write have come along with it.
        let is_moved = !path.metadata().is_ok_and(|there| identity(&there) == self.identity);
        let now = status(&file.metadata()?);
        let is_harmless = is_moved || now.attributes != seen.attributes;
        if is_harmless && sample(file, self.len)? == self.sample {
            *seen = now;
        }
        Ok(*seen == now)
    }
}

fn sample(mut file: &File, len: u64) -> io::Result<u64> {
    let (mut hasher, mut piece) = (FxHasher::default(), [0; PIECE]);
    let step = len.saturating_sub(PIECE as u64) / (PIECES - 1);
    for position in 0..PIECES {
        file.seek(SeekFrom::Start(position * step))?;
        file.read_exact(&mut piece)?;
        hasher.write(&piece);
    }
    Ok(hasher.finish())
}
