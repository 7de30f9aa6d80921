//! From launches of kernels to launches of CUDA functions.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use cudarc::driver::sys::{self, CUDA_KERNEL_NODE_PARAMS as Described};
use smallvec::SmallVec;
use tenfuse_ir::kernel::Kernel;
use tenfuse_ir::{Address, Launch, Result, Size, ensure};

use super::Library;
use super::delegate::{Delegated, Trust};
use super::driver::call;
use super::run::Run;
use crate::chain::{self, Chain};
use crate::code::{Divider, Parameter};
use crate::gemm::WORKSPACE;
use crate::plan::{Call, LaunchPlan, MOST_BLOCKS, Planner, Step};

const GRID_LIMITS: [i64; 3] = [MOST_BLOCKS, 65_535, 65_535];

/// A function in a loaded module.
pub(super) struct Entry {
    pub handle: sys::CUfunction,
    pub name: String,
    /// As [`crate::code::Function::split_parameters`].
    pub passed: Vec<Parameter>,
    pub tabled: Vec<Parameter>,
    pub threads: u32,
    pub shared: u32,
}

// SAFETY: any thread may launch a function, and nothing changes one after it is loaded.
unsafe impl Send for Entry {}
// SAFETY: as above.
unsafe impl Sync for Entry {}

/// A kernel that is ready to launch.
pub(super) struct Loaded {
    pub grows: bool,
    pub trust: Trust,
    parallel: Vec<Size>,
    entries: Vec<Entry>,
    /// The words of the table that each of its steps gets, whichever function that is for.
    table: usize,
    planner: Planner,
    chains: Vec<Chain>,
}

impl Loaded {
    pub fn new(kernel: &Kernel, entries: Vec<Entry>, planner: Planner, chains: Vec<Chain>) -> Self {
        let parallel = kernel.axes.iter().filter(|axis| !axis.reduced);
        Self {
            grows: kernel.usage.grows,
            trust: Trust::default(),
            parallel: parallel.map(|axis| axis.extent.clone()).collect(),
            table: entries.iter().map(|entry| entry.tabled.len()).max().unwrap_or(0),
            entries,
            planner,
            chains,
        }
    }
}

/// The memory of a queue that its kernels use.
#[derive(Clone, Copy, Default)]
pub(super) struct Places {
    pub fault: Address,
    pub alarm: Address,
    pub scratch: Address,
    pub table: Address,
}

/// One launch of a function, with its arguments, which are 8 bytes wide.
#[derive(Clone, PartialEq)]
pub(super) struct Node {
    /// The kernel, and its function.
    entry: (usize, usize),
    grid: [u32; 3],
    threads: u32,
    shared: u32,
    values: SmallVec<[u64; 16]>,
}

/// Launches that are planned together: one alone, or a chain.
pub(super) struct Group {
    /// Their positions in the run.
    pub launches: Range<usize>,
    /// The position of the chain among those of the last one's kernel.
    chain: Option<usize>,
    /// What they have in [`Planned::nodes`] and in [`Planned::table`].
    pub nodes: Range<usize>,
    pub table: Range<usize>,
    /// What the last one hands to cuBLASLt after those nodes, in place of nodes of its own.
    pub delegated: Option<Box<Delegated>>,
}

/// What some launches come to.
#[derive(Default)]
pub(super) struct Planned {
    pub groups: Vec<Group>,
    pub nodes: Vec<Node>,
    /// What the nodes expect to find in the table.
    pub table: Vec<u64>,
    /// The bytes of scratch memory that they need.
    pub scratch: usize,
}

impl Planned {
    /// Has each kernel's planner choose its steps.
    pub fn new(library: &Library, run: &Run, places: Places) -> Result<Self> {
        let (mut spans, mut end) = (Vec::new(), run.len());
        while let Some(last) = end.checked_sub(1) {
            let chains = &library.kernels[run.get(last).kernel].chains;
            let chain = chains.iter().position(|Chain { members, .. }| {
                let before = (0..last).rev().map(|position| run.get(position).kernel);
                before.take(members.len()).eq(members.iter().rev().copied())
            });
            let start = last - chain.map_or(0, |chain| chains[chain].members.len());
            spans.push((start..end, chain));
            end = start;
        }
        let mut planned = Self::default();
        for (launches, chain) in spans.into_iter().rev() {
            planned.add(library, run, (launches, chain), places)?;
        }
        Ok(planned)
    }

    /// Plans just one group, for another run that is like its own.
    pub fn again(library: &Library, run: &Run, group: &Group, places: Places) -> Result<Self> {
        let places = Places { table: places.table + 8 * group.table.start as Address, ..places };
        let mut planned = Self::default();
        planned.add(library, run, (group.launches.clone(), group.chain), places)?;
        Ok(planned)
    }

    fn add(
        &mut self,
        library: &Library,
        run: &Run,
        (launches, chain): (Range<usize>, Option<usize>),
        places: Places,
    ) -> Result<()> {
        let (nodes, table) = (self.nodes.len(), self.table.len());
        let all: SmallVec<[Launch<'_>; 4]> = launches.clone().map(|at| run.get(at)).collect();
        let plans = all.iter().map(|launch| plan(library, launch));
        let mut plans: SmallVec<[LaunchPlan; 4]> = plans.collect::<Result<_>>()?;
        self.scratch = plans.iter().map(|plan| plan.scratch).fold(self.scratch, usize::max);
        let last = all.len() - 1;
        let delegated = self.delegate(library, &all[last], &mut plans[last], places)?;
        if let Some(chain) = chain.map(|at| &library.kernels[all[last].kernel].chains[at])
            && let Some(step) = plans[last].steps.first().filter(|x| x.function == chain.last)
            && chain::suits(&plans[..last], step, library.processors)
        {
            let members = Vec::from_iter(all.iter().zip(plans.iter().map(|plan| &plan.steps[0])));
            self.push(library, chain.function, &members, places)?;
            plans[..last].iter_mut().for_each(|plan| plan.steps.clear());
            plans[last].steps.remove(0);
        }
        for (launch, plan) in all.iter().zip(&plans) {
            for step in &plan.steps {
                self.push(library, step.function, &[(launch, step)], places)?;
            }
        }
        let (nodes, table) = (nodes..self.nodes.len(), table..self.table.len());
        self.groups.push(Group { launches, chain, nodes, table, delegated });
        Ok(())
    }

    /// Takes up a plan's offer, if it has one and the library is at hand. That leaves it no steps.
    fn delegate(
        &mut self,
        library: &Library,
        launch: &Launch<'_>,
        plan: &mut LaunchPlan,
        places: Places,
    ) -> Result<Option<Box<Delegated>>> {
        let offer = plan.offer.take().filter(|_| library.blas_for(launch.kernel).is_some());
        let Some(offer) = offer else { return Ok(None) };
        self.scratch = self.scratch.max(offer.workspace() + WORKSPACE);
        Ok(Some(Box::new(Delegated {
            after: Self::aside(library, launch, offer.join.as_slice(), places)?,
            instead: Self::aside(library, launch, &std::mem::take(&mut plan.steps), places)?,
            kernel: launch.kernel,
            buffers: launch.buffers.into(),
            sizes: launch.sizes.into(),
            offer,
        })))
    }

    /// The nodes for some steps of a kernel that does not grow, and so reads no table.
    pub fn aside(
        library: &Library,
        launch: &Launch<'_>,
        steps: &[Step],
        places: Places,
    ) -> Result<Vec<Node>> {
        let mut planned = Self::default();
        for step in steps {
            planned.push(library, step.function, &[(launch, step)], places)?;
        }
        Ok(planned.nodes)
    }

    /// The runs of nodes between calls of cuBLASLt, each with the call that ends it.
    pub fn stretches(&self) -> impl Iterator<Item = (Range<usize>, Option<&Delegated>)> {
        self.groups.split_inclusive(|group| group.delegated.is_some()).map(|groups| {
            let (first, last) = (&groups[0], &groups[groups.len() - 1]);
            (first.nodes.start..last.nodes.end, last.delegated.as_deref())
        })
    }

    /// Adds a node for a function of the last member's kernel, with the grid of that one's step.
    fn push(
        &mut self,
        library: &Library,
        function: usize,
        members: &[(&Launch<'_>, &Step)],
        places: Places,
    ) -> Result<()> {
        let (launch, step) = members[members.len() - 1];
        let kernel = &library.kernels[launch.kernel];
        let entry = &kernel.entries[function];
        let (name, grid) = (&entry.name, step.grid);
        let fits = grid.iter().zip(GRID_LIMITS).all(|(n, most)| (1..=most).contains(n));
        ensure!(fits, Unsupported, "{name} needs {grid:?} blocks, beyond CUDA's limits");
        let declared = step.threads <= entry.threads && step.shared <= entry.shared;
        ensure!(declared, Internal, "{name} was not compiled for {step:?}");

        let value = |parameter| value(parameter, members, members.len() - 1, places);
        let start = self.table.len();
        self.table.extend(entry.tabled.iter().map(value));
        self.table.resize(start + kernel.table, 0);
        let table = entry.tabled.first().map(|_| places.table + 8 * start as Address);
        self.nodes.push(Node {
            entry: (launch.kernel, function),
            grid: grid.map(|blocks| blocks as u32),
            threads: step.threads,
            shared: step.shared,
            values: entry.passed.iter().map(value).chain(table).collect(),
        });
        Ok(())
    }
}

/// The steps of a launch, without those that have nothing to do.
fn plan(library: &Library, launch: &Launch<'_>) -> Result<LaunchPlan> {
    let (kernel, buffers, sizes) = (&library.kernels[launch.kernel], launch.buffers, launch.sizes);
    if kernel.parallel.iter().any(|extent| extent.evaluate_params(sizes) == Some(0)) {
        return Ok(LaunchPlan::default());
    }
    let mut plan = (kernel.planner)(&Call { buffers, sizes, processors: library.processors })?;
    plan.steps.retain(|step| !step.grid.contains(&0));
    Ok(plan)
}

fn value(
    parameter: &Parameter,
    members: &[(&Launch<'_>, &Step)],
    at: usize,
    places: Places,
) -> u64 {
    let (launch, step) = members[at];
    // A divisor that overflows is larger than any index.
    let divider =
        |size: &Size| Divider::new(size.evaluate_params(launch.sizes).unwrap_or(i64::MAX));
    match parameter {
        Parameter::Buffer(at) => launch.buffers[*at],
        Parameter::Size(at) => launch.sizes[*at] as u64,
        Parameter::Magic(size) => divider(size).magic,
        Parameter::Shift(size) => divider(size).shift.into(),
        Parameter::Fault => places.fault,
        Parameter::Alarm => places.alarm,
        Parameter::Tag => launch.tag.into(),
        Parameter::Scratch => places.scratch,
        // A chain also has the arguments of the functions that a member's planner did not choose.
        Parameter::Argument(at) => step.arguments.get(*at).map_or(0, |&value| value as u64),
        Parameter::Function => step.function as u64,
        Parameter::Blocks => step.grid[0] as u64,
        Parameter::Member(at, own) => value(own, members, *at, places),
    }
}

impl Node {
    /// Launches it on a stream of the current context.
    ///
    /// # Safety
    /// Its launches must be valid as [`tenfuse_ir::Queue::launch`] says, and the places that it was
    /// planned with must be ready for it.
    pub unsafe fn issue(&self, library: &Library, stream: sys::CUstream) -> Result<()> {
        self.describe(library, |node| {
            let Described {
                func, gridDimX: x, gridDimY: y, gridDimZ: z, blockDimX: threads, ..
            } = *node;
            let (shared, all, extra) = (node.sharedMemBytes, node.kernelParams, node.extra);
            // SAFETY: the driver copies the arguments before it returns. The caller vouches for
            // the memory that they point to.
            unsafe {
                call!(cuLaunchKernel(func, x, y, z, threads, 1, 1, shared, stream, all, extra))
            }
        })
    }

    /// Gives it to `take` in the driver's form.
    pub fn describe(
        &self,
        library: &Library,
        take: impl FnOnce(&Described) -> Result<()>,
    ) -> Result<()> {
        let entry = &library.kernels[self.entry.0].entries[self.entry.1];
        // The driver only reads through these.
        let pointers = self.values.iter().map(|value| ptr::from_ref(value).cast_mut().cast());
        let mut pointers: SmallVec<[*mut c_void; 32]> = pointers.collect();
        let [x, y, z] = self.grid;
        let node = Described {
            func: entry.handle,
            gridDimX: x,
            gridDimY: y,
            gridDimZ: z,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared,
            kernelParams: pointers.as_mut_ptr(),
            extra: ptr::null_mut(),
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        };
        take(&node).map_err(|error| error.at(&entry.name))
    }
}
