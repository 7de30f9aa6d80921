//! The contents of models' files, which are mapped so that weights are read only when touched.
//!
//! Another program may rewrite a mapped file at any time. Reading it then gives other bytes but
//! never a crash, and work that reads one runs under [`Sources::guard`], which discards its result.

#[cfg(unix)]
mod bus_error;
mod sources;
mod version;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, PoisonError, RwLock};

use bytes::Bytes;
use memmap2::Mmap;
use tenfuse_ir::{Error, Result, ensure, error};

pub use self::sources::Sources;
pub(crate) use self::version::Status;
use self::version::Version;
use crate::{HostBuffer, install_pager, system};

/// A file of up to this many bytes is always read, which is as quick as mapping it.
const SMALL_FILE: u64 = 256 << 10;
/// The most files that stay open, since a model may have a file for each of its weights, and many
/// systems allow 256 in all. Those of further mappings are watched through their paths.
const MOST_OPEN: usize = 64;

/// Every live mapping, by its address.
static MAPPINGS: RwLock<BTreeMap<usize, Arc<Mapping>>> = RwLock::new(BTreeMap::new());

/// How the contents of a file are held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Hold {
    /// In the file, from which they are read when they are touched.
    #[default]
    Mapped,
    /// In memory of their own.
    Owned,
}

struct Mapping {
    map: Mmap,
    path: PathBuf,
    file: Option<File>,
    version: Version,
    /// Whether the contents are known to be other than they were.
    is_lost: AtomicBool,
}

impl Mapping {
    /// The one that holds an address.
    fn at(address: usize) -> Option<Arc<Self>> {
        let mappings = MAPPINGS.read().unwrap_or_else(PoisonError::into_inner);
        let (start, mapping) = mappings.range(..=address).next_back()?;
        (address - start < mapping.map.len()).then(|| mapping.clone())
    }
}

struct Listed(Arc<Mapping>);

impl AsRef<[u8]> for Listed {
    fn as_ref(&self) -> &[u8] {
        &self.0.map
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let mut mappings = MAPPINGS.write().unwrap_or_else(PoisonError::into_inner);
        mappings.remove(&self.0.map.as_ptr().addr());
    }
}

/// The contents of a regular file. Tensors that view a mapping can
/// [release](tenfuse_ir::Tensor::release_pages) their pages.
pub fn open_file(path: &Path, hold: Hold) -> Result<Bytes> {
    install_pager();
    // Opening a pipe would wait for a writer.
    let metadata = fs::metadata(path).map_err(unreadable)?;
    ensure!(!metadata.is_dir(), Io, "this is a folder, not a file");
    ensure!(metadata.is_file(), Io, "this is not a regular file");
    let file = File::open(path).map_err(unreadable)?;
    if hold == Hold::Owned || metadata.len() <= SMALL_FILE {
        read(file)
    } else {
        map(file, path).map_err(unreadable)
    }
}

fn read(mut file: File) -> Result<Bytes> {
    let state = |file: &File| file.metadata().map(|it| (it.len(), it.modified().ok()));
    let before = state(&file).map_err(unreadable)?;
    let mut contents = HostBuffer::zeroed(before.0.try_into().unwrap_or(usize::MAX))?;
    let filled = file.read_exact(contents.as_mut());
    ensure!(state(&file).map_err(unreadable)? == before, Io, "the file changed as it was read");
    filled.map(|()| Bytes::from_owner(contents)).map_err(unreadable)
}

fn map(file: File, path: &Path) -> io::Result<Bytes> {
    // Windows lets nobody shorten a mapped file.
    #[cfg(unix)]
    bus_error::install();
    let (version, path) = (Version::of(&file)?, std::path::absolute(path)?);
    // SAFETY: the bytes are only read, as numbers of which any value is valid, and `bus_error`
    // keeps them readable. Whatever was computed from bytes that changed is discarded.
    let map = unsafe { Mmap::map(&file) }?;
    let mut mappings = MAPPINGS.write().unwrap_or_else(PoisonError::into_inner);
    let open = mappings.values().filter(|mapping| mapping.file.is_some()).count();
    let file = (open < MOST_OPEN).then_some(file);
    let mapping = Arc::new(Mapping { map, path, file, version, is_lost: AtomicBool::new(false) });
    mappings.insert(mapping.map.as_ptr().addr(), mapping.clone());
    Ok(Bytes::from_owner(Listed(mapping)))
}

fn unreadable(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::OutOfMemory => error!(Memory, "cannot allocate memory for the file"),
        _ => error!(Io, "cannot read the file: {cause}"),
    }
}

/// Takes `bytes` and their neighbours out of the resident set, if they lie in a mapped file.
/// Dropping pages from any other memory would zero them.
pub fn release(bytes: &[u8]) {
    /// Less than this is not worth a system call.
    const WORTHWHILE: usize = 64 << 10;
    /// Touching one byte may map this much of the file around it.
    const HUGE_PAGE: usize = 2 << 20;
    if bytes.len() < WORTHWHILE {
        return;
    }
    if let Some(Mapping { map, .. }) = Mapping::at(bytes.as_ptr().addr()).as_deref() {
        let offset = bytes.as_ptr().addr() - map.as_ptr().addr();
        let start = offset - offset % HUGE_PAGE;
        let end = (offset + bytes.len()).next_multiple_of(HUGE_PAGE).min(map.len());
        system::release_mapped(map, start..end);
    }
}
