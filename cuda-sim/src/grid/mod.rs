//! Running a grid.

mod block;
mod fiber;
mod races;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use crate::error::Result;
use crate::kernel::{Kernel, Shape};
use block::Runner;

/// Races are looked for in this many blocks at each end of the grid, because looking is slow.
const WATCHED_BLOCKS: usize = 4;
/// A launch that has made this many accesses is worth more host threads.
const LONG: usize = 200_000;

/// A launch whose arguments have been checked.
pub struct Grid<'a> {
    pub kernel: &'a Kernel,
    pub shape: Shape,
    pub arguments: Vec<u64>,
    /// The storage of the allocations that the arguments point into.
    pub buffers: Vec<Range<usize>>,
}

impl Grid<'_> {
    /// Runs every block, or stops at the first fault.
    pub fn run(&self) -> Result {
        static CORES: LazyLock<usize> =
            LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
        let (blocks, started, fault) = (self.shape.blocks(), AtomicUsize::new(0), OnceLock::new());
        let work = |budget: usize| {
            let mut runner = Runner::new(self);
            let mut spent = 0;
            while spent < budget && fault.get().is_none() {
                let turn = started.fetch_add(1, Relaxed);
                if turn >= blocks {
                    break;
                }
                // Last to first, to expose code that counts on the natural order.
                let index = blocks - 1 - turn;
                let watched = turn.min(index) < WATCHED_BLOCKS;
                let ran =
                    self.kernel.runnable().and_then(|object| runner.run(object, index, watched));
                match ran {
                    Ok(accesses) => {
                        spent += accesses;
                        self.kernel.count(accesses);
                    }
                    Err(failure) => drop(fault.set(failure)),
                }
            }
        };
        work(LONG);
        let left = blocks.saturating_sub(started.load(Relaxed));
        if left > 0 {
            std::thread::scope(|scope| {
                for _ in 1..left.min(*CORES) {
                    scope.spawn(|| work(usize::MAX));
                }
                work(usize::MAX);
            });
        }
        fault.into_inner().map_or(Ok(()), Err)
    }
}
