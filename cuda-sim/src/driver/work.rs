//! The operations that a stream or a graph runs.

use std::sync::Arc;

use super::state::{self, Handle, State};
use crate::allocation::{Allocation, is_device_address, storage};
use crate::error::{Result, require};
use crate::grid::Grid;
use crate::kernel::{Kernel, Shape};

#[derive(Clone, Copy)]
pub enum Place {
    Host(usize),
    Device(usize),
}

#[derive(Clone, Copy)]
pub enum Argument {
    Pointer(usize),
    Number(u64),
}

/// An operation. Its addresses are checked each time that it runs, since a graph can outlive them.
#[derive(Clone)]
pub enum Work {
    Copy { to: Place, from: Place, bytes: usize },
    Fill { address: usize, pattern: Vec<u8>, count: usize },
    Launch { function: Handle, shape: Shape, arguments: Vec<Argument> },
}

/// Runs operations.
pub fn submit(stream: Handle, operations: &[Work]) -> Result {
    drop(super::stream::on(stream)?);
    for work in operations {
        let mut state = state::lock();
        if state.fault.is_some() {
            break;
        }
        state.clock += 1;
        match work {
            Work::Copy { bytes: 0, .. } | Work::Fill { count: 0, .. } => {}
            &Work::Copy { to, from, bytes } => {
                let (to, from) = (state.locate(to, bytes)?, state.locate(from, bytes)?);
                require!(to.abs_diff(from) >= bytes, InvalidValue, "the two ranges overlap");
                // SAFETY: device ranges were checked, and the caller vouches for host ones.
                unsafe { (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes) };
            }
            Work::Fill { address, pattern, count } => {
                let bytes = count.saturating_mul(pattern.len());
                let start = state.locate(Place::Device(*address), bytes)?;
                // SAFETY: the range was checked.
                let memory = unsafe { std::slice::from_raw_parts_mut(start as *mut u8, bytes) };
                memory.iter_mut().zip(pattern.iter().cycle()).for_each(|(to, from)| *to = *from);
            }
            Work::Launch { function, shape, arguments } => {
                let kernel = state.kernels.get(*function)?.clone();
                let (grid, _kept_mapped) = state.bind(&kernel, *shape, arguments)?;
                drop(state);
                if let Err(fault) = grid.run() {
                    eprintln!("cuda-sim: kernel {}: {}", kernel.name, fault.message);
                    state::lock().fault.get_or_insert(fault.code);
                }
            }
        }
    }
    Ok(())
}

impl State {
    /// The address of the bytes at a place.
    fn locate(&self, place: Place, bytes: usize) -> Result<usize> {
        match place {
            Place::Device(address) => self.allocation(address, bytes).map(|_| storage(address)),
            Place::Host(address) => {
                let valid = address != 0 && !is_device_address(address);
                require!(
                    valid,
                    InvalidValue,
                    "{address:#x} is given as a host pointer, but is not one"
                );
                Ok(address)
            }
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
