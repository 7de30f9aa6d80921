//! What a generator makes of a kernel: CUDA functions, and how to launch them at given sizes.

use smallvec::SmallVec;
use tenfuse_ir::{Address, Result, Size, error};

use crate::code::Function;
use crate::gemm::Offer;

/// The most blocks along x. Along y and z it is 65,535.
pub(crate) const MOST_BLOCKS: i64 = i32::MAX as i64;

/// Picks the steps of one launch. It is not called when a parallel extent is 0.
pub(crate) type Planner = Box<dyn Fn(&Call) -> Result<LaunchPlan> + Send + Sync>;

/// The CUDA side of one kernel.
pub(crate) struct Generated {
    pub functions: Vec<Function>,
    pub planner: Planner,
}

/// The arguments of one launch, and the device that it is for.
pub(crate) struct Call<'a> {
    pub buffers: &'a [Address],
    pub sizes: &'a [i64],
    /// How many multiprocessors the device has.
    pub processors: i64,
}

impl Call<'_> {
    /// The value of an expression of the size arguments.
    pub fn size(&self, size: &Size) -> Result<i64> {
        let value = size.evaluate_params(self.sizes);
        value.ok_or_else(|| error!(Input, "the size {size} overflows at {:?}", self.sizes))
    }

    /// Whether a buffer starts at a multiple of `bytes`.
    pub fn is_aligned(&self, buffer: usize, bytes: usize) -> bool {
        self.buffers[buffer].is_multiple_of(bytes as u64)
    }
}

/// What one launch of a kernel does.
#[derive(Debug, Default)]
pub(crate) struct LaunchPlan {
    /// Run in order. One with an empty grid is skipped.
    pub steps: SmallVec<[Step; 2]>,
    /// The bytes of scratch memory that the steps share.
    pub scratch: usize,
    /// What should replace the steps, if cuBLASLt is at hand.
    pub offer: Option<Box<Offer>>,
}

/// One launch of a function.
#[derive(Debug)]
pub(crate) struct Step {
    /// Its position in [`Generated::functions`].
    pub function: usize,
    /// A grid beyond the device's limits is an error.
    pub grid: [i64; 3],
    /// The threads of a block, which is one-dimensional.
    pub threads: u32,
    /// Dynamic shared memory in bytes: at most [`Function::shared`].
    pub shared: u32,
    /// A value for each call of [`crate::code::Code::argument`], in their order.
    pub arguments: SmallVec<[i64; 4]>,
}

impl Step {
    /// A step on a one-dimensional grid, with no dynamic shared memory and no arguments of its own.
    pub fn new(function: usize, blocks: i64, threads: u32) -> Self {
        Self { function, grid: [blocks, 1, 1], threads, shared: 0, arguments: SmallVec::new() }
    }
}

impl From<Step> for LaunchPlan {
    fn from(step: Step) -> Self {
        Self { steps: [step].into_iter().collect(), ..Self::default() }
    }
}

/// Divides, rounding up. The divisor is positive.
pub(crate) fn ceil_div(dividend: i64, divisor: i64) -> i64 {
    dividend / divisor + i64::from(dividend % divisor > 0)
}
