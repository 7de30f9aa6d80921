//! Launches that have been queued but not yet given to the driver.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use rustc_hash::FxHasher;
use tenfuse_ir::{Address, Launch};

/// A launch's kernel and tag, and where its buffers and its sizes are.
type Item = (usize, u32, Range<usize>, Range<usize>);

#[derive(Clone, Default)]
pub(super) struct Run {
    launches: Vec<Item>,
    buffers: Vec<Address>,
    sizes: Vec<i64>,
}

/// The hashes by which a run is recognised. Neither covers the sizes of kernels that grow.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Print {
    /// Runs of one family differ only in their addresses.
    pub family: u64,
    pub addresses: u64,
}

impl Run {
    pub fn push(&mut self, launch: Launch<'_>) {
        let (buffers, sizes) = (self.buffers.len(), self.sizes.len());
        self.buffers.extend(launch.buffers);
        self.sizes.extend(launch.sizes);
        let (buffers, sizes) = (buffers..self.buffers.len(), sizes..self.sizes.len());
        self.launches.push((launch.kernel, launch.tag, buffers, sizes));
    }

    pub fn len(&self) -> usize {
        self.launches.len()
    }

    pub fn clear(&mut self) {
        self.launches.clear();
        self.buffers.clear();
        self.sizes.clear();
    }

    pub fn get(&self, position: usize) -> Launch<'_> {
        let (kernel, tag, buffers, sizes) = self.launches[position].clone();
        Launch::new(kernel, &self.buffers[buffers], &self.sizes[sizes], tag)
    }

    /// Whether another launches the same kernels.
    pub fn is_like(&self, other: &Self) -> bool {
        self.launches == other.launches
    }

    /// Whether some launches have the same arguments in a run that is like this one.
    pub fn agrees(&self, other: &Self, mut launches: Range<usize>) -> bool {
        launches.all(|position| {
            let (own, other) = (self.get(position), other.get(position));
            (own.buffers, own.sizes) == (other.buffers, other.sizes)
        })
    }

    pub fn print(&self, grows: impl Fn(usize) -> bool) -> Print {
        let (mut family, mut addresses) = (FxHasher::default(), FxHasher::default());
        for launch in (0..self.len()).map(|position| self.get(position)) {
            (launch.kernel, launch.tag, (!grows(launch.kernel)).then_some(launch.sizes))
                .hash(&mut family);
        }
        self.buffers.hash(&mut addresses);
        Print { family: family.finish(), addresses: addresses.finish() }
    }
}
