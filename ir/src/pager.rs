//! What a tensor needs from whoever manages the process's memory.
//!
//! By itself this crate keeps tensors on the heap and knows of no files. `tenfuse-host`, which maps
//! files and asks for huge pages, installs a [`Pager`] before it maps anything.
//!
//! There is one pager for the process, and it goes by address. A handle in each tensor would be
//! lost whenever [`Tensor::from_owner`](crate::Tensor::from_owner) is given part of a mapped file.

use std::sync::OnceLock;

use bytes::Bytes;

use crate::{Graph, Result, error};

/// The alignment of the bytes that a [`Pager`] allocates: one cache line.
pub const ALIGNMENT: usize = 64;

/// Writes the contents of new memory.
pub type Fill<'a> = &'a mut dyn FnMut(&mut [u8]) -> Result<()>;

/// Provides the memory of tensors, and knows which of them lie in mapped files.
pub trait Pager: Sync {
    /// Allocates `len` zero bytes at a multiple of [`ALIGNMENT`], and calls `fill` on them once.
    fn allocate(&self, len: usize, fill: Fill<'_>) -> Result<Bytes>;

    /// Lets the system take back the memory of bytes that lie in a mapped file. They stay readable.
    fn release(&self, bytes: &[u8]);

    /// Fails if a file that holds one of the graph's tensors has changed since it was mapped.
    fn check(&self, graph: &Graph) -> Result<()>;
}

static INSTALLED: OnceLock<&dyn Pager> = OnceLock::new();

/// Sets the process's pager, unless it has one.
pub fn install(pager: &'static dyn Pager) {
    INSTALLED.get_or_init(|| pager);
}

pub(crate) fn current() -> &'static dyn Pager {
    INSTALLED.get().copied().unwrap_or(&Heap)
}

/// The pager of a process that has mapped nothing.
struct Heap;

impl Pager for Heap {
    fn allocate(&self, len: usize, fill: Fill<'_>) -> Result<Bytes> {
        let padded = bytemuck::try_zeroed_vec::<u8>(len.saturating_add(ALIGNMENT));
        let mut padded =
            padded.map_err(|()| error!(Memory, "cannot allocate {len} bytes of memory"))?;
        let start = padded.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        fill(&mut padded[start..start + len])?;
        Ok(Bytes::from(padded).slice(start..start + len))
    }

    fn release(&self, _: &[u8]) {}

    fn check(&self, _: &Graph) -> Result<()> {
        Ok(())
    }
}
