//! Read-only mappings of files, whose pages can be handed back once they have been read.

use std::fs::File;
use std::io;
use std::sync::{Arc, PoisonError, RwLock};

use bytes::Bytes;
use memmap2::Mmap;

/// Every live mapping. Dropping pages from any other memory would zero them, so [`release`] goes by
/// this list and not by what a caller believes.
static MAPPINGS: RwLock<Vec<Arc<Mmap>>> = RwLock::new(Vec::new());

struct Listed(Arc<Mmap>);

impl AsRef<[u8]> for Listed {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let mut mappings = MAPPINGS.write().unwrap_or_else(PoisonError::into_inner);
        mappings.retain(|mapping| !Arc::ptr_eq(mapping, &self.0));
    }
}

/// The contents of a file, which are read when they are touched. Tensors that view them can
/// [release](crate::Tensor::release_pages) their pages.
///
/// # Safety
/// The file must not change while the bytes are alive.
pub unsafe fn map_file(file: &File) -> io::Result<Bytes> {
    // SAFETY: the caller's promise.
    let mapping = Arc::new(unsafe { Mmap::map(file) }?);
    MAPPINGS.write().unwrap_or_else(PoisonError::into_inner).push(mapping.clone());
    Ok(Bytes::from_owner(Listed(mapping)))
}

/// Takes `bytes` and their neighbours out of the resident set, if they lie in a mapped file.
#[cfg(unix)]
pub fn release(bytes: &[u8]) {
    /// Less than this is not worth a system call.
    const WORTHWHILE: usize = 64 << 10;
    /// Touching one byte may map this much of the file around it.
    const HUGE_PAGE: usize = 2 << 20;
    if bytes.len() < WORTHWHILE {
        return;
    }
    let mappings = MAPPINGS.read().unwrap_or_else(PoisonError::into_inner);
    if let Some(mapping) = mappings.iter().find(|map| map.as_ptr_range().contains(&bytes.as_ptr()))
    {
        let offset = bytes.as_ptr().addr() - mapping.as_ptr().addr();
        let start = offset - offset % HUGE_PAGE;
        let end = (offset + bytes.len()).next_multiple_of(HUGE_PAGE).min(mapping.len());
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: the mapping is of a file that does not change, and is never written, so a later
        // read finds the same bytes again. It is only a hint, and may fail.
        let _ = unsafe { mapping.unchecked_advise_range(advice, start, end - start) };
    }
}

/// Does nothing on this platform.
#[cfg(not(unix))]
pub fn release(_bytes: &[u8]) {}
