//! Allocating, copying and filling memory.

use std::sync::Arc;

use super::Out;
use super::counts::{Counter, count};
use super::state::{self, Handle, State};
use super::stream::{LEGACY, on, wait};
use super::work::{Place, Work, submit};
use crate::allocation::{Allocation, POISON};
use crate::error::{Result, require};
use crate::gpu;

impl State {
    fn allocate(&mut self, bytes: usize) -> Result<usize> {
        require!(bytes > 0, InvalidValue, "an allocation cannot be empty");
        require!(
            bytes <= gpu::get()?.memory - self.bytes_in_use,
            OutOfMemory,
            "the device is full"
        );
        let allocation = Allocation::new(bytes)?;
        let address = allocation.range.start;
        self.allocations.insert(address, Arc::new(allocation));
        self.bytes_in_use += bytes;
        count(Counter::Allocations, 1);
        Ok(address)
    }

    fn free(&mut self, address: usize) -> Result {
        match self.allocations.remove(&address) {
            Some(allocation) => self.bytes_in_use -= allocation.range.len(),
            None => require!(address == 0, InvalidValue, "{address:#x} is not a live allocation"),
        }
        Ok(())
    }
}

/// From ordinary memory, the driver takes the bytes before it returns.
fn copy_in(to: usize, from: usize, bytes: usize, stream: Handle) -> Result {
    count(Counter::ToDevice, bytes);
    let from = state::current()?.on_host(from)?;
    let Place::Pageable(from) = from else { return copy(Place::Device(to), from, bytes, stream) };
    count(Counter::Pageable, 1);
    // SAFETY: the caller vouches for its own memory.
    fill_with(to, unsafe { std::slice::from_raw_parts(from as *const u8, bytes) }, stream)
}

fn fill_with(address: usize, bytes: &[u8], stream: Handle) -> Result {
    submit(stream, &[Work::Fill { address, pattern: bytes.into(), count: bytes.len().min(1) }])
}

/// To ordinary memory, the driver returns only once the copy has ended.
fn copy_out(to: usize, from: usize, bytes: usize, stream: Handle) -> Result {
    count(Counter::ToHost, bytes);
    let to = state::current()?.on_host(to)?;
    copy(to, Place::Device(from), bytes, stream)?;
    let Place::Pageable(_) = to else { return Ok(()) };
    count(Counter::Pageable, 1);
    wait([on(stream)?.mark()])
}

fn copy(to: Place, from: Place, bytes: usize, stream: Handle) -> Result {
    submit(stream, &[Work::Copy { to, from, bytes }])
}

fn fill(address: usize, pattern: &[u8], count: usize, stream: Handle) -> Result {
    require!(address.is_multiple_of(pattern.len()), InvalidValue, "{address:#x} is misaligned");
    submit(stream, &[Work::Fill { address, pattern: pattern.into(), count }])
}

exports! {
    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        free.set(gpu::get()?.memory - state::current()?.bytes_in_use)?;
        total.set(gpu::get()?.memory)
    }

    fn cuMemAlloc_v2(address: Out<usize>, bytes: usize) {
        address.set(state::current()?.allocate(bytes)?)
    }

    fn cuMemAllocAsync(address: Out<usize>, bytes: usize, stream: Handle) {
        on(stream)?;
        address.set(state::current()?.allocate(bytes)?)
    }

    // A GPU's driver tends to wait here, but does not promise to.
    fn cuMemFree_v2(address: usize) {
        state::current()?.free(address)
    }

    fn cuMemFreeAsync(address: usize, stream: Handle) {
        on(stream)?.mark().reach();
        state::current()?.free(address)
    }

    fn cuMemHostAlloc(address: Out<usize>, bytes: usize, _flags: u32) {
        require!(bytes > 0, InvalidValue, "an allocation cannot be empty");
        let mut memory = vec![u128::from_ne_bytes([POISON; 16]); bytes.div_ceil(16)];
        let start = memory.as_mut_ptr() as usize;
        state::current()?.pinned.insert(start, (bytes, memory));
        address.set(start)
    }

    fn cuMemFreeHost(address: usize) {
        let freed = state::current()?.pinned.remove(&address);
        require!(freed.is_some(), InvalidValue, "{address:#x} is not page-locked memory");
        Ok(())
    }

    fn cuMemHostGetDevicePointer_v2(mapped: Out<usize>, address: usize, _flags: u32) {
        let is_pinned = state::current()?.pinned(address).is_some();
        require!(is_pinned, InvalidValue, "{address:#x} is not page-locked memory");
        mapped.set(address)
    }

    fn cuPointerGetAttribute(value: Out<i32>, attribute: u32, address: usize) {
        const DEVICE_ORDINAL: u32 = 9;
        require!(attribute == DEVICE_ORDINAL, NotSupported, "attribute {attribute} is not simulated");
        // Asking is how a caller finds out, so a no needs no explanation.
        require!(state::current()?.allocation(address, 1).is_ok(), InvalidValue, "");
        value.set(0)
    }

    fn cuMemcpyHtoD_v2(to: usize, from: usize, bytes: usize) {
        copy_in(to, from, bytes, LEGACY).and_then(|()| wait([on(LEGACY)?.mark()]))
    }

    fn cuMemcpyDtoH_v2(to: usize, from: usize, bytes: usize) {
        copy_out(to, from, bytes, LEGACY).and_then(|()| wait([on(LEGACY)?.mark()]))
    }

    fn cuMemcpyDtoD_v2(to: usize, from: usize, bytes: usize) {
        copy(Place::Device(to), Place::Device(from), bytes, LEGACY)
    }

    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: Handle) {
        copy_in(to, from, bytes, stream)
    }

    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, stream: Handle) {
        copy_out(to, from, bytes, stream)
    }

    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: Handle) {
        copy(Place::Device(to), Place::Device(from), bytes, stream)
    }

    fn cuMemsetD8_v2(address: usize, value: u8, count: usize) {
        fill(address, &[value], count, LEGACY)
    }

    fn cuMemsetD8Async(address: usize, value: u8, count: usize, stream: Handle) {
        fill(address, &[value], count, stream)
    }

    fn cuMemsetD32Async(address: usize, value: u32, count: usize, stream: Handle) {
        fill(address, &value.to_ne_bytes(), count, stream)
    }
}
