//! What the compiler and the VM need from a back end. All traits are object-safe.

use crate::kernel::{Kernel, Reg};
use crate::{DType, Result, Tensor, bail};

/// Something that a target may be able to do, such as a contraction that it has a routine for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Claim {
    /// A [`crate::kernel::MatMul`] on operands of this type.
    MatMul(DType),
    /// A [`crate::kernel::MatMul`] with [`crate::kernel::Coding::Integers`].
    IntegerMatMul,
    /// A [`crate::kernel::MatMul`] with [`crate::kernel::Coding::Blocks`].
    BlockMatMul,
    /// A [`crate::kernel::Conv`] on operands of this type.
    Conv(DType),
    /// A [`crate::kernel::Attention`].
    #[non_exhaustive]
    Attention {
        /// The type of the operands.
        dtype: DType,
        /// The width of a query, if it is a constant.
        depth: Option<usize>,
        /// The width of a value, if it is a constant.
        width: Option<usize>,
    },
    /// Kernels that are [`Kernel::in_place`].
    InPlace,
    /// A [`crate::kernel::Conv`] with [`crate::kernel::Coding::Integers`].
    IntegerConv,
    /// A [`crate::kernel::MatMul`] with [`crate::kernel::Coding::Codes`].
    CodedMatMul,
    /// A [`crate::kernel::AttentionGradient`] on operands of this type.
    AttentionGradient(DType),
    /// A [`crate::kernel::Scan`] of elements of this type. Unclaimed, it runs on the host.
    Scan(DType),
    /// A [`crate::kernel::Sort`] of elements of this type. Unclaimed, it runs on the host.
    Sort(DType),
    /// Anchors in f32 whose weights, and the scales and zero points of their blocks, are buffers of
    /// a half type. A constant that is exact in one is then stored so, whichever kernel reads it.
    HalfWeights,
    /// Its launches cost enough to be worth saving. It is told each [`Kernel::usage`], and gets
    /// projections merged even if their weights are narrow.
    Chains,
}

impl Claim {
    /// Makes a [`Claim::Attention`].
    pub fn attention(dtype: DType, depth: Option<usize>, width: Option<usize>) -> Self {
        Self::Attention { dtype, depth, width }
    }
}

/// A constant that [`Target::packs`] asked for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PackJob<'a> {
    /// A kernel that reads it. Kernels that differ only in their bodies and in sizes that are not
    /// constants share one packed copy.
    pub kernel: &'a Kernel,
    /// The buffer argument that it is passed as.
    pub buffer: usize,
    /// Its elements, which the anchor's operand indexes with a constant offset and strides.
    pub tensor: &'a Tensor,
}

impl<'a> PackJob<'a> {
    /// Makes a job.
    pub fn new(kernel: &'a Kernel, buffer: usize, tensor: &'a Tensor) -> Self {
        Self { kernel, buffer, tensor }
    }
}

/// A kind of machine that kernels can be compiled for.
///
/// A target must compile every kernel without an anchor. It gets anchors only if it claims them;
/// otherwise contractions reach it as plain reductions, and scans and sorts run on the host.
///
/// # Safety
/// tenfuse launches kernels with the buffers that they need, and trusts them to stay inside. So
/// [`Target::load`] must give a device for these very kernels, and [`Target::pack`] all the bytes
/// that they will read.
pub unsafe trait Target: Send + Sync {
    /// The name that selects it, such as `cpu`.
    fn name(&self) -> &str;

    /// Whether it has a routine of its own for a contraction, a scan or a sort.
    fn claims(&self, _claim: Claim) -> bool {
        false
    }

    /// Whether it wants to rearrange, ahead of time, the constant that an operand of the kernel's
    /// anchor reads from `buffer`. If so the buffer becomes [`crate::kernel::Access::Packed`].
    fn packs(&self, _kernel: &Kernel, _buffer: usize) -> bool {
        false
    }

    /// Whether it accepts weights in a half type for an f32 contraction. It then packs them in that
    /// type, and widens them as it multiplies.
    fn widens_weights(&self) -> bool {
        false
    }

    /// Whether each row of a reduction runs on one thread, so that a long one is best split up.
    fn reduces_rows_serially(&self) -> bool {
        false
    }

    /// Whether the same inputs always give the same bits, however its threads are scheduled.
    fn is_deterministic(&self) -> bool {
        false
    }

    /// The names of its other ways to run a kernel's anchor, for tuning to time against the default.
    /// A winner comes back in [`Kernel::choices`], which holds no name that is not listed here.
    /// Each must be right at any sizes, and read the weights as they are packed for the default.
    fn candidates(&self, _kernel: &Kernel) -> Vec<String> {
        Vec::new()
    }

    /// All that the speed of its candidates depends on, such as the model of its processor. A winner
    /// is used only where this is the same.
    fn machine(&self) -> String {
        self.name().into()
    }

    /// Rearranges constants, giving the bytes to pass in place of each.
    fn pack(&self, jobs: &[PackJob<'_>]) -> Result<Vec<Tensor>> {
        Ok(jobs.iter().map(|job| job.tensor.clone()).collect())
    }

    /// Prints the kernels at one of its own stages, such as `asm`.
    fn emit(&self, stage: &str, _kernels: &[Kernel]) -> Result<String> {
        bail!(Input, "target {} has no stage '{stage}'", self.name())
    }

    /// Compiles the kernels and opens a device that can launch them, by their position here.
    fn load(&self, kernels: &[Kernel]) -> Result<Box<dyn Device>>;
}

/// A place in a device's memory. For a device that shares the host's memory it is a pointer.
pub type Address = u64;

/// A stream of work that another library has on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceStream(usize);

impl DeviceStream {
    /// Takes the driver's handle: for CUDA a `CUstream`, where 0 and 1 are the default stream.
    ///
    /// # Safety
    /// The stream must belong to the device that it is used with, and must outlive the calls that
    /// are given it and the tensors that they return. It must be the same stream on every thread.
    pub unsafe fn new(handle: usize) -> Self {
        Self(handle.max(1))
    }

    /// The driver's handle.
    pub fn handle(self) -> usize {
        self.0
    }
}

/// An allocation, freed when it is dropped.
pub trait Memory: Send + Sync {
    /// Its first byte, aligned to at least 64 bytes.
    fn address(&self) -> Address;
}

/// A machine with compiled kernels loaded. Dropping it frees their code; its queues and memory
/// are dropped first.
///
/// # Safety
/// If it [is the host](Device::is_host), which must not change, tenfuse reads and writes its
/// addresses directly. Each allocation must then be that many initialised bytes of host memory, which
/// do not move and which nothing else uses. A launch must write nothing but the kernel's stores.
/// On any device, [`Device::run_tasks`] must run each task exactly once.
pub unsafe trait Device: Send + Sync {
    /// What to call it in profiles, such as `cuda:0`.
    fn name(&self) -> &str;

    /// Whether its kernels can use host pointers and its launches end before they return, so that
    /// tensors need no copies.
    fn is_host(&self) -> bool;

    /// Allocates memory with any contents. `bytes` may be 0.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Whether each buffer is to have a new allocation of its exact size, and no place in an arena.
    /// That is slow, and lets a device that checks its accesses see every overrun.
    fn isolates_buffers(&self) -> bool {
        false
    }

    /// How many threads of the host [`Device::run_tasks`] can use.
    fn threads(&self) -> usize {
        1
    }

    /// Lends those threads to a scan, a sort or another routine of the host. It calls `body` with
    /// each number below `tasks`, in any order, and returns when all the calls have. A task may
    /// call this again.
    fn run_tasks(&self, tasks: usize, body: &(dyn Fn(usize) + Sync)) {
        (0..tasks).for_each(body);
    }

    /// The most that it can do, if it can tell. A profile marks the steps that are far from it.
    fn peak_rates(&self) -> Option<PeakRates> {
        None
    }

    /// The name of the device whose memory is at an address, as far as it can tell.
    fn holder(&self, _address: Address) -> Result<String> {
        Ok(self.name().into())
    }

    /// Makes later work on `then` wait for what `first` has been given so far.
    fn order(&self, _first: DeviceStream, _then: DeviceStream) -> Result<()> {
        bail!(Unsupported, "{} has no streams", self.name())
    }

    /// Waits for the work of other libraries, on all their streams.
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    /// Opens a queue. Each running call has one to itself, and the VM reuses them.
    fn queue(&self) -> Result<Box<dyn Queue>>;
}

/// The limits of a device.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct PeakRates {
    /// The operations on f32 in a second, of which a multiply-add is two.
    pub flops: f64,
    /// The bytes that it reads from and writes to its memory in a second.
    pub bytes: f64,
}

impl PeakRates {
    /// Takes the fields in order.
    pub fn new(flops: f64, bytes: f64) -> Self {
        Self { flops, bytes }
    }
}

/// One launch of a kernel.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Launch<'a> {
    /// The kernel's position in what [`Target::load`] was given.
    pub kernel: usize,
    /// Its buffer arguments.
    pub buffers: &'a [Address],
    /// Its size arguments.
    pub sizes: &'a [i64],
    /// Identifies this launch in a [`Fault`].
    pub tag: u32,
}

impl<'a> Launch<'a> {
    /// Makes a launch.
    pub fn new(kernel: usize, buffers: &'a [Address], sizes: &'a [i64], tag: u32) -> Self {
        Self { kernel, buffers, sizes, tag }
    }
}

/// An index from data that was out of range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// The [`Launch::tag`] of the launch that met it.
    pub tag: u32,
    /// The [`crate::kernel::Expr::Check`] that failed.
    pub check: Reg,
    /// The index, as it was in the data.
    pub index: i64,
}

impl Fault {
    /// Makes a fault.
    pub fn new(tag: u32, check: Reg, index: i64) -> Self {
        Self { tag, check, index }
    }
}

/// Work for a device, which takes effect in order. It may be put off until a `read` or `finish`.
pub trait Queue: Send {
    /// Copies from the host to the device. `from` may be reused as soon as this returns.
    ///
    /// # Safety
    /// `to` must be followed by `from.len()` bytes of this device's memory.
    unsafe fn write(&mut self, to: Address, from: &[u8]) -> Result<()>;

    /// Waits for earlier work, then copies from the device to the host.
    ///
    /// # Safety
    /// `from` must be followed by `to.len()` bytes of this device's memory.
    unsafe fn read(&mut self, to: &mut [u8], from: Address) -> Result<()>;

    /// As [`Queue::read`] for each pair, which may save all but one of the waits.
    ///
    /// # Safety
    /// As there.
    unsafe fn read_all(&mut self, reads: &mut [(&mut [u8], Address)]) -> Result<()> {
        let mut reads = reads.iter_mut().filter(|(to, _)| !to.is_empty());
        // SAFETY: the contracts are the same.
        reads.try_for_each(|(to, from)| unsafe { self.read(to, *from) })
    }

    /// Starts the work so far, and puts later work on another library's stream, or with `None` back
    /// on its own. The later work still follows the earlier.
    fn use_stream(&mut self, stream: Option<DeviceStream>) -> Result<()> {
        crate::ensure!(stream.is_none(), Unsupported, "this device has no streams");
        Ok(())
    }

    /// Copies within the device.
    ///
    /// # Safety
    /// Both ranges must lie in this device's memory, and must not overlap.
    unsafe fn copy(&mut self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for `from`.
        let read = |staging: &mut [u8]| unsafe { self.read(staging, from) };
        let staging = Tensor::from_fill(DType::U8, &[bytes], read)?;
        // SAFETY: the caller vouches for `to`.
        unsafe { self.write(to, staging.bytes()) }
    }

    /// Runs a kernel. With a parallel extent of 0 it does nothing.
    ///
    /// # Safety
    /// The arguments must match the kernel, and each buffer must hold every element that the
    /// kernel indexes at these sizes and stay allocated until `finish` returns.
    unsafe fn launch(&mut self, launch: Launch<'_>) -> Result<()>;

    /// Waits for all work. Returns and forgets a fault of the earliest launch that had any.
    fn finish(&mut self) -> Result<Option<Fault>>;

    /// Calls `work` and returns how long the device took over what that queued.
    fn time(
        &mut self,
        work: &mut dyn FnMut(&mut dyn Queue) -> Result<()>,
    ) -> Result<std::time::Duration>;
}
