//! Memory that is kept from call to call, so that a steady-state call faults in no pages.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use tenfuse_host::HostBuffer;
use tenfuse_ir::{Address, Device, Memory, Result};

use crate::context::Context;

/// The alignment of every buffer: enough for any vector access on any target.
pub(crate) const ALIGNMENT: usize = 256;

/// Memory of up to this many bytes may be doubled, which costs less than moving it often.
pub(crate) const SMALL: usize = 64 << 10;

/// Room for a size that creeps up, as a decoder's does, to fit for a while.
pub(crate) fn with_headroom(bytes: usize) -> usize {
    bytes.saturating_add((bytes / 16).max(bytes.min(SMALL)))
}

/// Device memory that is replaced when it is too small.
#[derive(Default)]
pub(crate) struct Region {
    memory: Option<Box<dyn Memory>>,
    capacity: usize,
    /// The bytes of it that count against the running call's limit.
    charged: usize,
}

impl Region {
    /// Memory that belongs to no call.
    pub fn new(device: &dyn Device, capacity: usize) -> Result<Self> {
        Ok(Self { memory: Some(device.allocate(capacity)?), capacity, charged: 0 })
    }

    pub fn address(&self) -> Address {
        self.memory.as_ref().map_or(0, |memory| memory.address())
    }

    /// The address of at least `bytes` bytes. Their contents are lost if it has to grow.
    pub fn reserve(&mut self, cx: &mut Context<'_>, bytes: usize) -> Result<Address> {
        self.charge(cx, bytes)?;
        if cx.device.isolates_buffers() {
            let fresh = cx.device.allocate(bytes)?;
            self.replace(cx, Some((fresh, bytes)))?;
        } else if !self.holds(bytes) {
            let roomy = if self.memory.is_some() { with_headroom(bytes) } else { bytes };
            self.replace(cx, None)?;
            let attempt = |bytes| Ok((cx.device.allocate(bytes)?, bytes));
            let fresh = attempt(roomy).or_else(|_: tenfuse_ir::Error| attempt(bytes))?;
            self.replace(cx, Some(fresh))?;
        }
        Ok(self.address())
    }

    /// Makes room for `more` bytes after the first `kept`, and gives their address.
    pub fn extend(&mut self, cx: &mut Context<'_>, kept: usize, more: usize) -> Result<Address> {
        let bytes = kept.saturating_add(more);
        self.charge(cx, bytes)?;
        if !self.holds(bytes) {
            let capacity = bytes.max(kept.saturating_mul(2));
            let memory = cx.device.allocate(capacity)?;
            // SAFETY: both allocations have at least `kept` bytes.
            unsafe { cx.copy(memory.address(), self.address(), kept) }?;
            self.replace(cx, Some((memory, capacity)))?;
        }
        Ok(self.address() + kept as Address)
    }

    /// Whether it has memory for this many bytes.
    pub fn holds(&self, bytes: usize) -> bool {
        self.memory.is_some() && bytes <= self.capacity
    }

    /// As [`Region::reserve`], for a value that has grown from `before` bytes and may grow again.
    pub fn reserve_growing(
        &mut self,
        cx: &mut Context<'_>,
        before: usize,
        bytes: usize,
    ) -> Result<Address> {
        self.charge(cx, bytes)?;
        if !self.holds(bytes) {
            self.replace(cx, None)?;
            let roomy = if bytes > before { bytes.max(before.saturating_mul(2)) } else { bytes };
            let attempt = |bytes| Ok((cx.device.allocate(bytes)?, bytes));
            let fresh = attempt(roomy).or_else(|_: tenfuse_ir::Error| attempt(bytes))?;
            self.replace(cx, Some(fresh))?;
        }
        Ok(self.address())
    }

    /// Stops counting it against the call, and keeps the memory for later.
    pub fn release(&mut self, cx: &mut Context<'_>) {
        cx.refund(std::mem::take(&mut self.charged));
    }

    fn charge(&mut self, cx: &mut Context<'_>, bytes: usize) -> Result<()> {
        self.release(cx);
        cx.charge(bytes)?;
        self.charged = bytes;
        Ok(())
    }

    fn replace(
        &mut self,
        cx: &mut Context<'_>,
        with: Option<(Box<dyn Memory>, usize)>,
    ) -> Result<()> {
        // Queued work may still use the old memory.
        let settled = if self.memory.is_some() { cx.settle() } else { Ok(()) };
        (self.memory, self.capacity) =
            with.map_or((None, 0), |(memory, bytes)| (Some(memory), bytes));
        settled
    }
}

type Shelf = Mutex<Option<HostBuffer>>;

/// Where the memory of one output returns when the caller drops it, to serve the next call.
#[derive(Default)]
pub(crate) struct Recycler(Arc<Shelf>);

/// The host memory of an output.
pub(crate) struct Lease {
    buffer: Option<HostBuffer>,
    len: usize,
    home: Weak<Shelf>,
}

impl Recycler {
    /// Memory for `len` bytes, with arbitrary contents.
    pub fn lease(&self, len: usize) -> Result<Lease> {
        let spare = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        let buffer = match spare {
            // A caller who keeps a small output should not thereby keep a large buffer.
            Some(spare) if (len..=len.saturating_mul(2)).contains(&spare.len()) => spare,
            Some(spare) => {
                drop(spare);
                HostBuffer::zeroed(with_headroom(len)).or_else(|_| HostBuffer::zeroed(len))?
            }
            None => HostBuffer::zeroed(len)?,
        };
        Ok(Lease { buffer: Some(buffer), len, home: Arc::downgrade(&self.0) })
    }
}

impl Lease {
    pub fn address(&self) -> Address {
        self.buffer.as_ref().map_or(0, Memory::address)
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        self.buffer.as_mut().map_or(&mut [], |buffer| &mut buffer.as_mut()[..self.len])
    }
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        self.buffer.as_ref().map_or(&[], |buffer| &buffer.as_ref()[..self.len])
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(shelf) = self.home.upgrade() {
            *shelf.lock().unwrap_or_else(PoisonError::into_inner) = self.buffer.take();
        }
    }
}
