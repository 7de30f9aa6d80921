//! A `CUfunction`, and the limits on launching it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Result, require};
use crate::gpu::{self, DEFAULT_SHARED, MAX_BLOCK, MAX_GRID, MAX_THREADS};
use crate::object::{Object, Tier};

/// Optimising takes about as long as this many accesses to memory take without it.
const HOT: usize = 20_000_000;

/// The sizes of a launch.
#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
}

impl Shape {
    pub fn threads(&self) -> usize {
        self.block.iter().map(|&size| size as usize).product()
    }

    pub fn blocks(&self) -> usize {
        self.grid.iter().map(|&size| size as usize).product()
    }
}

/// A kernel, which is compiled when it is first needed and again when it has run for long.
pub struct Kernel {
    pub name: String,
    pub source: String,
    objects: [OnceLock<Result<Object>>; 2],
    accesses: AtomicUsize,
    /// The dynamic shared memory that was opted in to, or `usize::MAX` before that.
    opted_in: AtomicUsize,
}

impl Kernel {
    pub fn new(name: String, source: String) -> Self {
        let objects = Default::default();
        Self { name, source, objects, accesses: 0.into(), opted_in: usize::MAX.into() }
    }

    fn object(&self, tier: Tier) -> Result<&Object> {
        let object = self.objects[tier as usize].get_or_init(|| Object::new(&self.source, tier));
        object.as_ref().map_err(Clone::clone)
    }

    /// The object whose signature and sizes are the kernel's.
    pub fn reference(&self) -> Result<&Object> {
        self.object(Tier::Quick)
    }

    /// Notes that a block has made this many accesses.
    pub fn count(&self, accesses: usize) {
        self.accesses.fetch_add(accesses, Relaxed);
    }

    /// The object to run the next block with.
    pub fn runnable(&self) -> Result<&Object> {
        let hot = self.accesses.load(Relaxed) > HOT;
        self.object(if hot { Tier::Optimised } else { Tier::Quick })
    }

    pub fn max_dynamic_shared(&self) -> Result<usize> {
        Ok(match self.opted_in.load(Relaxed) {
            usize::MAX => DEFAULT_SHARED.saturating_sub(self.reference()?.layout.static_shared),
            bytes => bytes,
        })
    }

    pub fn opt_in(&self, bytes: usize) -> Result {
        let total = bytes.saturating_add(self.reference()?.layout.static_shared);
        let most = gpu::get()?.max_shared;
        require!(total <= most, InvalidValue, "{total} bytes of shared memory exceed {most}");
        self.opted_in.store(bytes, Relaxed);
        Ok(())
    }

    pub fn check(&self, shape: &Shape) -> Result {
        for (what, sizes, limits) in
            [("grid", shape.grid, MAX_GRID), ("block", shape.block, MAX_BLOCK)]
        {
            let fits = sizes.iter().zip(limits).all(|(size, limit)| (1..=limit).contains(size));
            require!(fits, InvalidValue, "the {what} {sizes:?} is empty or exceeds {limits:?}");
        }
        let (threads, bound) = (shape.threads(), self.reference()?.launch_bound.min(MAX_THREADS));
        require!(
            threads <= bound as usize,
            InvalidValue,
            "{threads} threads exceed the launch bound of {bound}"
        );
        let (bytes, most) = (shape.dynamic_shared, self.max_dynamic_shared()?);
        require!(
            bytes <= most,
            InvalidValue,
            "{bytes} bytes of dynamic shared memory exceed the function's limit of {most}"
        );
        Ok(())
    }
}
