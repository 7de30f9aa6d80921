//! From launches of kernels to launches of CUDA functions.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::{self, CUDA_KERNEL_NODE_PARAMS as Node};
use smallvec::SmallVec;
use tenfuse_ir::kernel::{Expr, Kernel};
use tenfuse_ir::{Address, Launch, Result, Size, ensure};

use super::Library;
use super::driver::call;
use crate::code::{Divider, Parameter};
use crate::plan::{Call, MOST_BLOCKS, Planner, Step};

const GRID_LIMITS: [i64; 3] = [MOST_BLOCKS, 65_535, 65_535];

/// A function in a loaded module.
pub(super) struct Entry {
    pub handle: sys::CUfunction,
    pub name: String,
    pub parameters: Vec<Parameter>,
    pub threads: u32,
    pub shared: u32,
}

// SAFETY: any thread may launch a function, and nothing changes one after it is loaded.
unsafe impl Send for Entry {}
// SAFETY: as above.
unsafe impl Sync for Entry {}

/// A kernel that is ready to launch.
pub(super) struct Loaded {
    /// Whether it can report a fault.
    pub checks: bool,
    parallel: Vec<Size>,
    entries: Vec<Entry>,
    planner: Planner,
}

impl Loaded {
    pub fn new(kernel: &Kernel, entries: Vec<Entry>, planner: Planner) -> Self {
        let parallel = kernel.axes.iter().filter(|axis| !axis.reduced);
        Self {
            checks: kernel.body.values().any(|inst| matches!(inst.expr, Expr::Check { .. })),
            parallel: parallel.map(|axis| axis.extent.clone()).collect(),
            entries,
            planner,
        }
    }
}

/// Launches that have been queued but not yet given to the driver. Equal runs do the same work.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Run {
    /// Each launch's kernel and tag, and how many buffers and sizes it has.
    launches: Vec<(usize, u32, usize, usize)>,
    buffers: Vec<Address>,
    sizes: Vec<i64>,
}

impl Run {
    pub fn push(&mut self, launch: Launch<'_>) {
        self.launches.push((launch.kernel, launch.tag, launch.buffers.len(), launch.sizes.len()));
        self.buffers.extend(launch.buffers);
        self.sizes.extend(launch.sizes);
    }

    pub fn len(&self) -> usize {
        self.launches.len()
    }

    pub fn clear(&mut self) {
        self.launches.clear();
        self.buffers.clear();
        self.sizes.clear();
    }

    fn iter(&self) -> impl Iterator<Item = Launch<'_>> {
        let mut rest = (&self.buffers[..], &self.sizes[..]);
        self.launches.iter().map(move |&(kernel, tag, buffers, sizes)| {
            let (buffers, sizes) = (rest.0.split_at(buffers), rest.1.split_at(sizes));
            rest = (buffers.1, sizes.1);
            Launch::new(kernel, buffers.0, sizes.0, tag)
        })
    }

    /// Has each kernel's planner choose its steps.
    pub fn plan<'a>(&'a self, library: &'a Library) -> Result<Planned<'a>> {
        let mut planned = Planned { steps: Vec::with_capacity(self.len()), scratch: 0 };
        for launch in self.iter() {
            let kernel = &library.kernels[launch.kernel];
            let (buffers, sizes) = (launch.buffers, launch.sizes);
            if kernel.parallel.iter().any(|extent| extent.evaluate_params(sizes) == Some(0)) {
                continue;
            }
            let plan = (kernel.planner)(&Call { buffers, sizes, processors: library.processors })?;
            planned.scratch = planned.scratch.max(plan.scratch);
            for step in plan.steps.into_iter().filter(|step| !step.grid.contains(&0)) {
                let entry = &kernel.entries[step.function];
                let (name, grid) = (&entry.name, step.grid);
                let fits = grid.iter().zip(GRID_LIMITS).all(|(n, most)| (1..=most).contains(n));
                ensure!(fits, Unsupported, "{name} needs {grid:?} blocks, beyond CUDA's limits");
                let declared = step.threads <= entry.threads && step.shared <= entry.shared;
                ensure!(declared, Internal, "{name} was not compiled for {step:?}");
                planned.steps.push((entry, launch, step));
            }
        }
        Ok(planned)
    }
}

/// The steps of a run.
pub(super) struct Planned<'a> {
    steps: Vec<(&'a Entry, Launch<'a>, Step)>,
    /// The bytes of scratch memory that they need.
    pub scratch: usize,
}

impl Planned<'_> {
    /// Launches the steps on a stream of the current context.
    ///
    /// # Safety
    /// The launches must be valid as [`tenfuse_ir::Queue::launch`] says. `fault` must be a fault
    /// record, and `scratch` must hold [`Self::scratch`] bytes.
    pub unsafe fn issue(
        &self,
        stream: sys::CUstream,
        fault: Address,
        scratch: Address,
    ) -> Result<()> {
        self.describe(fault, scratch, |node| {
            let Node { func, gridDimX: x, gridDimY: y, gridDimZ: z, blockDimX: threads, .. } =
                *node;
            let (shared, all, extra) = (node.sharedMemBytes, node.kernelParams, node.extra);
            // SAFETY: the driver copies the arguments before it returns. The caller vouches for
            // the memory that they point to.
            unsafe {
                call!(cuLaunchKernel(func, x, y, z, threads, 1, 1, shared, stream, all, extra))
            }
        })
    }

    /// Gives each step to `take`, with a pointer to each of its arguments, which are 8 bytes wide.
    pub fn describe(
        &self,
        fault: Address,
        scratch: Address,
        mut take: impl FnMut(&Node) -> Result<()>,
    ) -> Result<()> {
        for (entry, launch, step) in &self.steps {
            // A divisor that overflows is larger than any index.
            let divider =
                |size: &Size| Divider::new(size.evaluate_params(launch.sizes).unwrap_or(i64::MAX));
            let values = entry.parameters.iter().map(|parameter| match parameter {
                Parameter::Buffer(at) => launch.buffers[*at],
                Parameter::Size(at) => launch.sizes[*at] as u64,
                Parameter::Magic(size) => divider(size).magic,
                Parameter::Shift(size) => divider(size).shift.into(),
                Parameter::Fault => fault,
                Parameter::Tag => launch.tag.into(),
                Parameter::Scratch => scratch,
                Parameter::Argument(at) => step.arguments[*at] as u64,
            });
            let mut values: SmallVec<[u64; 32]> = values.collect();
            let mut pointers: SmallVec<[*mut c_void; 32]> =
                values.iter_mut().map(|value| ptr::from_mut(value).cast()).collect();
            let [x, y, z] = step.grid.map(|blocks| blocks as u32);
            let node = Node {
                func: entry.handle,
                gridDimX: x,
                gridDimY: y,
                gridDimZ: z,
                blockDimX: step.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: step.shared,
                kernelParams: pointers.as_mut_ptr(),
                extra: ptr::null_mut(),
                kern: ptr::null_mut(),
                ctx: ptr::null_mut(),
            };
            take(&node).map_err(|error| error.at(&entry.name))?;
        }
        Ok(())
    }
}
