//! Aligned host memory whose allocation can fail without aborting.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use memmap2::MmapMut;
use tenfuse_ir::pager::ALIGNMENT;
use tenfuse_ir::{Address, Memory, Result, error};

use crate::system;

const HUGE_PAGE: usize = 2 << 20;

/// Zero-initialised bytes, aligned to a cache line. Large buffers ask for huge pages, which
/// makes touching them for the first time several times cheaper.
#[derive(Debug)]
pub struct HostBuffer {
    start: NonNull<u8>,
    len: usize,
    backing: Backing,
}

#[derive(Debug)]
enum Backing {
    Heap(Layout),
    Mapped { _map: MmapMut },
}

// SAFETY: the buffer owns its bytes alone, like a `Vec<u8>`.
unsafe impl Send for HostBuffer {}
// SAFETY: a shared reference only reads, or gives a raw pointer, whose user answers for races.
unsafe impl Sync for HostBuffer {}

impl HostBuffer {
    /// Allocates `len` zero bytes.
    pub fn zeroed(len: usize) -> Result<Self> {
        let refusal = || error!(Memory, "cannot allocate {len} bytes of memory");
        if len >= HUGE_PAGE {
            let padded = len.checked_add(HUGE_PAGE).ok_or_else(refusal)?;
            let mut map = MmapMut::map_anon(padded).map_err(|_| refusal())?;
            let skip = map.as_ptr().align_offset(HUGE_PAGE);
            system::ask_for_huge_pages(&map, skip..skip + len);
            let start = NonNull::from(&mut map[skip..]).cast();
            return Ok(Self { start, len, backing: Backing::Mapped { _map: map } });
        }
        let layout = Layout::from_size_align(len.max(1), ALIGNMENT).map_err(|_| refusal())?;
        // SAFETY: the layout's size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(refusal)?;
        Ok(Self { start, len, backing: Backing::Heap(layout) })
    }

    /// The first byte, for code that writes through raw pointers.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Memory for HostBuffer {
    fn address(&self) -> Address {
        self.as_ptr() as Address
    }
}

impl AsRef<[u8]> for HostBuffer {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: `start` points to `len` initialised bytes that live as long as `self`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl AsMut<[u8]> for HostBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `as_ref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        if let Backing::Heap(layout) = self.backing {
            // SAFETY: `start` came from the global allocator with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) };
        }
    }
}
