//! Memory that is kept from call to call, so that a steady-state call faults in no pages.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use tenfuse_ir::{Address, Device, HostBuffer, Memory, Result};

/// The alignment of every buffer: enough for any vector access on any target.
pub(crate) const ALIGNMENT: usize = 256;

/// Room for a size that creeps up, as a decoder's does, to fit for a while.
fn with_headroom(bytes: usize) -> usize {
    bytes.saturating_add(bytes / 16)
}

/// Device memory that is replaced when it is too small.
#[derive(Default)]
pub(crate) struct Region {
    memory: Option<Box<dyn Memory>>,
    capacity: usize,
}

impl Region {
    /// The address of at least `bytes` bytes. Their contents are lost if it has to grow.
    pub fn reserve(&mut self, device: &dyn Device, bytes: usize) -> Result<Address> {
        if let Some(memory) = self.memory.as_ref().filter(|_| bytes <= self.capacity) {
            return Ok(memory.address());
        }
        let roomy = if self.memory.take().is_some() { with_headroom(bytes) } else { bytes };
        let attempt = |bytes| Ok((device.allocate(bytes)?, bytes));
        let (memory, capacity) = attempt(roomy).or_else(|_: tenfuse_ir::Error| attempt(bytes))?;
        self.capacity = capacity;
        Ok(self.memory.insert(memory).address())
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
