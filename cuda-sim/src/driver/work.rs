//! The operations that a stream or a graph runs.

use std::sync::Arc;

use super::counts::{Counter, count};
use super::product::Product;
use super::state::{self, Handle, State};
use crate::allocation::{Allocation, is_device_address, storage};
use crate::error::{Code, Failure, Result, require};
use crate::grid::Grid;
use crate::kernel::{Kernel, Shape};

#[derive(Clone, Copy)]
pub enum Place {
    /// Ordinary memory, which the host keeps until the copy has ended.
    Pageable(usize),
    Pinned(usize),
    Device(usize),
}

#[derive(Clone, Copy)]
pub enum Argument {
    Pointer(usize),
    Number(u64),
}

/// An operation. Its addresses are checked when it is submitted, and again when it runs.
#[derive(Clone)]
pub enum Work {
    Copy {
        to: Place,
        from: Place,
        bytes: usize,
    },
    /// Writes a pattern `count` times.
    Fill {
        address: usize,
        pattern: Vec<u8>,
        count: usize,
    },
    Launch {
        function: Handle,
        kernel: Arc<Kernel>,
        shape: Shape,
        arguments: Vec<Argument>,
    },
    Multiply(Product),
}

/// Checks operations, and adds them to a stream.
pub fn submit(stream: Handle, operations: &[Work]) -> Result {
    let (backlog, mut state) = (super::stream::on(stream)?, state::lock());
    for work in operations {
        match *work {
            Work::Copy { bytes: 0, .. } | Work::Fill { count: 0, .. } => continue,
            Work::Copy { to, from, bytes } => {
                let (to, from) = (state.locate(to, bytes)?, state.locate(from, bytes)?);
                require!(to.abs_diff(from) >= bytes, InvalidValue, "the two ranges overlap");
            }
            Work::Fill { address, ref pattern, count: times } => {
                state.locate(Place::Device(address), times.saturating_mul(pattern.len()))?;
            }
            Work::Launch { function, ref kernel, shape, ref arguments } => {
                state.kernels.get(function)?;
                state.bind(kernel, shape, arguments)?;
                count(Counter::Kernels, 1);
            }
            Work::Multiply(ref product) => {
                product.verify(&state)?;
                count(Counter::Products, 1);
            }
        }
        backlog.push(work.clone());
    }
    Ok(())
}

impl Work {
    /// Runs it, unless there has been a fault.
    pub fn run(&self) {
        if let Err(fault) = self.try_run() {
            eprintln!("cuda-sim: {}", fault.message);
            state::lock().fault.get_or_insert(fault.code);
        }
    }

    fn try_run(&self) -> Result {
        let state = state::lock();
        let late = |failure: Failure| {
            Code::IllegalAddress
                .because(format!("{} by the time that the work runs", failure.message))
        };
        match self {
            _ if state.fault.is_some() => {}
            &Work::Copy { to, from, bytes } => {
                let [to, from] = [to, from].map(|place| state.locate(place, bytes).map_err(late));
                // SAFETY: the ranges were checked, or the caller vouches for them and is waiting.
                unsafe { (to? as *mut u8).copy_from_nonoverlapping(from? as *const u8, bytes) };
            }
            Work::Fill { address, pattern, count } => {
                let bytes = count * pattern.len();
                let start = state.locate(Place::Device(*address), bytes).map_err(late)?;
                // SAFETY: the range was checked.
                let memory = unsafe { std::slice::from_raw_parts_mut(start as *mut u8, bytes) };
                memory.chunks_exact_mut(pattern.len()).for_each(|to| to.copy_from_slice(pattern));
            }
            Work::Multiply(product) => product.run(&state).map_err(late)?,
            Work::Launch { kernel, shape, arguments, .. } => {
                let (grid, _kept_mapped) = state.bind(kernel, *shape, arguments).map_err(late)?;
                drop(state);
                grid.run().map_err(|fault| fault.within(format_args!("kernel {}", kernel.name)))?;
            }
        }
        Ok(())
    }
}

impl State {
    /// What kind of memory the host has at an address.
    pub fn on_host(&self, address: usize) -> Result<Place> {
        let valid = address != 0 && !is_device_address(address);
        require!(valid, InvalidValue, "{address:#x} is given as a host pointer, but is not one");
        Ok(self.pinned(address).map_or(Place::Pageable(address), |_| Place::Pinned(address)))
    }

    /// The address of the bytes at a place.
    fn locate(&self, place: Place, bytes: usize) -> Result<usize> {
        match place {
            Place::Device(address) => self.allocation(address, bytes).map(|_| storage(address)),
            Place::Pinned(address) => {
                let fits = self.pinned(address).is_some_and(|range| bytes <= range.end - address);
                require!(fits, InvalidValue, "the page-locked {address:#x} is freed or too short");
                Ok(address)
            }
            Place::Pageable(address) => Ok(address),
        }
    }

    fn bind<'a>(
        &self,
        kernel: &'a Kernel,
        shape: Shape,
        arguments: &[Argument],
    ) -> Result<(Grid<'a>, Vec<Arc<Allocation>>)> {
        let mut grid = Grid { kernel, shape, arguments: Vec::new(), buffers: Vec::new() };
        let mut allocations = Vec::new();
        for (position, argument) in arguments.iter().enumerate() {
            grid.arguments.push(match *argument {
                Argument::Number(bits) => bits,
                Argument::Pointer(0) => 0,
                Argument::Pointer(address) if let Some(range) = self.pinned(address) => {
                    grid.buffers.push(range);
                    address as u64
                }
                Argument::Pointer(address) => {
                    let allocation = self.allocation(address, 0).map_err(|failure| {
                        failure.within(format_args!("kernel {}: argument {position}", kernel.name))
                    })?;
                    let buffer = storage(allocation.range.start)..storage(allocation.range.end);
                    if !grid.buffers.contains(&buffer) {
                        grid.buffers.push(buffer);
                        allocations.push(allocation);
                    }
                    storage(address) as u64
                }
            });
        }
        Ok((grid, allocations))
    }
}
