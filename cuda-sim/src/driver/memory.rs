//! Allocating, copying and filling memory.

use std::sync::Arc;

use super::Out;
use super::state::{self, Handle, State};
use super::stream::{LEGACY, on};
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
        address.set(on(stream)?.allocate(bytes)?)
    }

    fn cuMemFree_v2(address: usize) {
        state::current()?.free(address)
    }

    fn cuMemFreeAsync(address: usize, stream: Handle) {
        on(stream)?.free(address)
    }

    fn cuMemHostAlloc(address: Out<usize>, bytes: usize, _flags: u32) {
        require!(bytes > 0, InvalidValue, "an allocation cannot be empty");
        let mut memory = vec![u128::from_ne_bytes([POISON; 16]); bytes.div_ceil(16)];
        let start = memory.as_mut_ptr() as usize;
        state::current()?.pinned.insert(start, memory);
        address.set(start)
    }

    fn cuMemFreeHost(address: usize) {
        let freed = state::current()?.pinned.remove(&address);
        require!(freed.is_some(), InvalidValue, "{address:#x} is not page-locked memory");
        Ok(())
    }

    fn cuMemcpyHtoD_v2(to: usize, from: usize, bytes: usize) {
        copy(Place::Device(to), Place::Host(from), bytes, LEGACY)
    }

    fn cuMemcpyDtoH_v2(to: usize, from: usize, bytes: usize) {
        copy(Place::Host(to), Place::Device(from), bytes, LEGACY)
    }

    fn cuMemcpyDtoD_v2(to: usize, from: usize, bytes: usize) {
        copy(Place::Device(to), Place::Device(from), bytes, LEGACY)
    }

    fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: Handle) {
        copy(Place::Device(to), Place::Host(from), bytes, stream)
    }

    fn cuMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, stream: Handle) {
        copy(Place::Host(to), Place::Device(from), bytes, stream)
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
