//! How compiled kernels are launched: plain data, and the C ABI of generated functions.

mod anchors;
mod loops;
mod transpose;

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use tenfuse_ir::kernel::{Choice, Conv, Kernel, MatMul, Operand};
use tenfuse_ir::{Address, Launch, Result, Size, error};

pub use self::anchors::{AttentionPlan, EpiloguePlan, RowsPlan};
pub use self::loops::{Bounds, LoopAxis, LoopsPlan};
pub use self::transpose::TransposePlan;
use crate::routines::{self, RoutineFn};
use crate::{Candidate, Context, Error, Isa};

/// A generated function. Its first argument is an [`Arguments`]. Its second is the [`Bounds`] of
/// a kernel without an anchor, or the [`Tile`](crate::Tile) of an epilogue.
pub type KernelFn = unsafe extern "C" fn(arguments: *const c_void, part: *const c_void);

/// All that generated code knows of the process that it runs in.
#[derive(Debug)]
#[repr(C)]
pub struct Arguments {
    /// The kernel's buffer arguments.
    pub buffers: *const Address,
    /// Its size arguments.
    pub sizes: *const i64,
    /// The routines, by [`Routine::index`](crate::Routine::index).
    pub routines: *const RoutineFn,
    /// [`Arguments::ZEROS`] zero bytes, which a load reads instead where its condition fails.
    pub zeros: *const u8,
    /// Takes the number of a failed `Check` instruction and the index that it met.
    pub report: extern "C" fn(arguments: &Arguments, check: u64, index: i64),
    fault: Mutex<Option<(u32, i64)>>,
}

// SAFETY: the pointers are only read through, and outlive the launch.
unsafe impl Sync for Arguments {}

impl Arguments {
    /// How many bytes [`Arguments::zeros`] points to.
    pub const ZEROS: usize = 512;

    fn new(launch: &Launch<'_>, isa: Isa) -> Self {
        static ZEROS: [u8; Arguments::ZEROS] = [0; _];
        Self {
            buffers: launch.buffers.as_ptr(),
            sizes: launch.sizes.as_ptr(),
            routines: routines::table(isa).as_ptr(),
            zeros: ZEROS.as_ptr(),
            report: Self::report,
            fault: Mutex::new(None),
        }
    }

    /// Keeps the least fault, so that which one is reported does not depend on the threads.
    extern "C" fn report(&self, check: u64, index: i64) {
        let mut kept = self.fault.lock().unwrap_or_else(PoisonError::into_inner);
        let fault = (check as u32, index);
        *kept = Some(kept.map_or(fault, |kept| kept.min(fault)));
    }

    fn as_ptr(&self) -> *const c_void {
        std::ptr::from_ref(self).cast()
    }
}

/// What to do to launch a kernel, apart from its generated function.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Plan {
    /// Divide the domain and call the function on each part.
    Loops(LoopsPlan),
    /// Run a matrix product.
    MatMul {
        /// The extents of the kernel's axes.
        domain: Vec<Size>,
        /// The operands.
        anchor: MatMul,
        /// Whether the second operand is packed.
        packed: bool,
        /// Whether the operands and the result are f64.
        doubles: bool,
        /// What happens to the result.
        epilogue: EpiloguePlan,
    },
    /// Run a convolution.
    Conv {
        /// The extents of the kernel's axes.
        domain: Vec<Size>,
        /// The operands and the window.
        anchor: Box<Conv>,
        /// Whether the weights are packed.
        packed: bool,
        /// What happens to the result.
        epilogue: EpiloguePlan,
    },
    /// Run attention.
    Attention(Box<AttentionPlan>),
    /// Copy a tensor with two axes exchanged.
    Transpose(Box<TransposePlan>),
    /// Run the backward pass of attention.
    AttentionGradient {
        /// The attention, with the domain and the place of the three gradients.
        plan: Box<AttentionPlan>,
        /// The gradient of its result.
        gradient: Operand,
        /// The number of queries, and the width of a value.
        sizes: [Size; 2],
    },
}

/// A kernel that is ready to launch.
#[derive(Clone, Debug)]
pub struct Loaded {
    plan: Plan,
    function: Option<KernelFn>,
    choices: Vec<Choice>,
    /// What each of the choices names.
    chosen: Vec<Candidate>,
}

impl Loaded {
    /// Takes a kernel, how to launch it, and its generated function unless the plan does everything.
    pub fn new(kernel: &Kernel, plan: Plan, function: Option<KernelFn>) -> Self {
        let named = |choice: &Choice| {
            let name = choice.candidate.as_ref()?;
            Candidate::all(kernel).into_iter().find(|candidate| candidate.to_string() == *name)
        };
        let chosen = kernel.choices.iter().map(|it| named(it).unwrap_or_default()).collect();
        Self { plan, function, choices: kernel.choices.clone(), chosen }
    }
}

/// What a queue keeps between launches so that they allocate nothing.
#[derive(Debug)]
pub(crate) struct Workspace {
    context: Context,
    extents: Vec<usize>,
    strides: Vec<isize>,
}

impl Workspace {
    pub fn new(context: Context) -> Self {
        Self { context, extents: Vec::new(), strides: Vec::new() }
    }

    /// Runs a kernel, and returns the number of a failed check with the index that it met.
    ///
    /// # Safety
    /// As for [`tenfuse_ir::Queue::launch`].
    pub unsafe fn run(
        &mut self,
        kernel: &Loaded,
        launch: &Launch<'_>,
    ) -> Result<Option<(u32, i64)>> {
        let isa = self.context.isa();
        let nearest = Choice::nearest(&kernel.choices, launch.sizes);
        self.context.candidate = nearest.map(|at| kernel.chosen[at]).unwrap_or_default();
        let arguments = Arguments::new(launch, isa);
        let call = Call { launch, arguments: &arguments, function: kernel.function, isa };
        // SAFETY: the caller's promises are all that these need.
        unsafe {
            match &kernel.plan {
                Plan::Loops(plan) => plan.run(self.context.pool(), &call),
                Plan::MatMul { domain, anchor, packed, doubles, epilogue } => {
                    self.matmul(domain, anchor, *packed, *doubles, epilogue, &call)
                }
                Plan::Conv { domain, anchor, packed, epilogue } => {
                    self.conv(domain, anchor, *packed, epilogue, &call)
                }
                Plan::Attention(plan) => self.attention(plan, None, &call),
                Plan::AttentionGradient { plan, gradient, sizes } => {
                    self.attention(plan, Some((gradient, sizes)), &call)
                }
                Plan::Transpose(plan) => self.transpose(plan, &call),
            }?;
        }
        Ok(arguments.fault.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}

/// A launch in progress.
struct Call<'a> {
    launch: &'a Launch<'a>,
    arguments: &'a Arguments,
    function: Option<KernelFn>,
    isa: Isa,
}

impl Call<'_> {
    fn signed(&self, size: &Size) -> Result<isize> {
        let value = size.as_const().or_else(|| size.evaluate_params(self.launch.sizes));
        let value = value.and_then(|value| value.try_into().ok());
        value.ok_or_else(|| error!(Input, "the size {size} overflows at {:?}", self.launch.sizes))
    }

    fn count(&self, size: &Size) -> Result<usize> {
        let value = self.signed(size)?;
        value.try_into().map_err(|_| error!(Internal, "the extent {size} is {value}"))
    }

    fn function(&self) -> Result<KernelFn> {
        self.function.ok_or_else(|| error!(Internal, "a kernel was loaded without its code"))
    }
}

impl From<Error> for tenfuse_ir::Error {
    fn from(cause: Error) -> Self {
        match cause {
            Error::Spawn(_) => error!(Device, "{cause}"),
            Error::OutOfMemory(_) => error!(Memory, "{cause}"),
            Error::Invalid(_) => error!(Internal, "{cause}"),
        }
    }
}
