//! One contraction alone on a device, with made-up operands.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tenfuse_ir::kernel::{Access, Kernel};
use tenfuse_ir::{Address, DType, Device, Launch, Memory, Queue, Result, Scalar, Tensor};

use super::sites::{Argument, Site};

/// Reading this many bytes of other weights pushes a weight out of the largest caches.
const COLD_BYTES: usize = 128 << 20;
/// Weights that need more copies than this to be cold are too small for it to matter.
const MOST_COPIES: usize = 512;
/// Each copy starts at a multiple of this, as an allocation does on a GPU.
const ALIGNMENT: usize = 256;
/// Made-up elements repeat after this many. It is a prime, so that no two rows are alike.
const PERIOD: usize = 8191;

/// The time that tuning may take.
pub(super) struct Budget {
    whole: Duration,
    start: Instant,
    /// The time that the device has reported.
    reported: Cell<Duration>,
}

impl Budget {
    pub fn new(whole: Duration) -> Self {
        Self { whole, start: Instant::now(), reported: Cell::default() }
    }

    /// By the host's clock, or by the device's if that is ahead, as a simulated one may be.
    pub fn spent(&self) -> Duration {
        self.start.elapsed().max(self.reported.get())
    }

    pub fn is_spent(&self) -> bool {
        self.spent() >= self.whole
    }
}

/// A device whose kernels are the ways to run one site, and buffers for them.
pub(super) struct Bench<'a> {
    kernel: &'a Kernel,
    site: &'a Site<'a>,
    /// Before the memory, so that it ends its work before that is freed.
    queue: Box<dyn Queue>,
    /// Each buffer, and the distance between its copies, which is 0 if it has only one.
    buffers: Vec<(Box<dyn Memory>, usize)>,
    copies: usize,
    /// The copy that was used last.
    turn: usize,
}

impl<'a> Bench<'a> {
    /// A kernel that is launched again and again finds its weights in cache, where the model would
    /// have pushed them out, and would favour blocks that lose in the model. So launches take turns
    /// among copies of the weights, which together are as large as the model's.
    ///
    /// # Safety
    /// Each of the device's kernels must be `kernel`, apart from its choices.
    pub unsafe fn new(device: &'a dyn Device, kernel: &'a Kernel, site: &'a Site) -> Result<Self> {
        let cold = site.buffers.iter().filter(|it| it.is_cold).map(|it| it.bytes);
        let copies = site.footprint.min(COLD_BYTES) / cold.fold(1, usize::saturating_add).max(2);
        let copies = if device.isolates_buffers() { 1 } else { (copies + 1).min(MOST_COPIES) };
        let mut bench =
            Self { kernel, site, queue: device.queue()?, buffers: Vec::new(), copies, turn: 0 };
        for (position, &Argument { bytes, constant, is_cold }) in site.buffers.iter().enumerate() {
            let (count, stride) = match is_cold && copies > 1 {
                true => (copies, bytes.next_multiple_of(ALIGNMENT)),
                false => (1, 0),
            };
            let memory = device.allocate(((count - 1) * stride).saturating_add(bytes))?;
            let start = memory.address();
            bench.buffers.push((memory, stride));
            if kernel.buffers[position].access == Access::Write || bytes == 0 {
                continue;
            }
            let made_up = || made_up(kernel.buffers[position].dtype, bytes, position as u64);
            let contents = constant.cloned().map_or_else(made_up, Ok)?;
            for copy in 0..count {
                // SAFETY: each copy lies within the allocation, and the contents have `bytes` bytes.
                unsafe { bench.queue.write(start + (copy * stride) as Address, contents.bytes()) }?;
            }
        }
        Ok(bench)
    }

    /// Runs one of the kernels, and gives what it writes. What it leaves unwritten is zero.
    pub fn answer(&mut self, which: usize) -> Result<Vec<Tensor>> {
        let written = self.kernel.buffers.iter().zip(&self.site.buffers).zip(&self.buffers);
        let written =
            written.filter(|((buffer, it), _)| buffer.access == Access::Write && it.bytes > 0);
        let written = Vec::from_iter(written.map(|((buffer, it), (memory, _))| {
            (buffer.dtype, [it.bytes / buffer.dtype.bytes()], memory.address())
        }));
        for (dtype, shape, address) in &written {
            let zeros = Tensor::from_fill(*dtype, shape, |_| Ok(()))?;
            // SAFETY: the buffer has this many bytes.
            unsafe { self.queue.write(*address, zeros.bytes()) }?;
        }
        self.turn = self.copies - 1;
        self.launch(which, 1)?;
        let answers = written.iter().map(|(dtype, shape, address)| {
            // SAFETY: as above.
            Tensor::from_fill(*dtype, shape, |bytes| unsafe { self.queue.read(bytes, *address) })
        });
        answers.collect()
    }

    /// The seconds that one of the kernels takes, as the mean of some launches.
    pub fn time(&mut self, which: usize, launches: u32, budget: &Budget) -> Result<f64> {
        let taken = self.launch(which, launches)?;
        budget.reported.set(budget.reported.get().saturating_add(taken));
        Ok(taken.as_secs_f64() / f64::from(launches))
    }

    fn launch(&mut self, which: usize, launches: u32) -> Result<Duration> {
        let mut addresses = Vec::new();
        for _ in 0..launches {
            self.turn = (self.turn + 1) % self.copies;
            let copy = |(memory, stride): &(Box<dyn Memory>, usize)| {
                memory.address() + (self.turn * stride) as Address
            };
            addresses.extend(self.buffers.iter().map(copy));
        }
        let taken = self.queue.time(&mut |queue| {
            addresses.chunks(self.buffers.len()).try_for_each(|buffers| {
                // SAFETY: a site has the sizes of a launch that the VM would make, and of its buffers.
                // Whatever they hold, an index from data is checked. They outlive the `finish` below.
                unsafe { queue.launch(Launch::new(which, buffers, &self.site.sizes, 0)) }
            })
        });
        // An index that is out of range counts as 0, which serves as well as any for made-up data.
        self.queue.finish().and(taken)
    }
}

/// Seeded elements. Floats are uniform in -1..1, and bytes over all their values. Wider integers may
/// be indices, and are 0, which is the one most likely to be in range.
fn made_up(dtype: DType, bytes: usize, seed: u64) -> Result<Tensor> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let elements = (0..PERIOD).map(|_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        match dtype {
            DType::Bool => Scalar::from_bits(dtype, state >> 63),
            DType::U8 | DType::I8 => Scalar::from_bits(dtype, state >> 56),
            _ if dtype.is_float() => Scalar::from_f64(dtype, state as i64 as f64 / i64::MAX as f64),
            _ => Scalar::from_bits(dtype, 0),
        }
    });
    let period = Tensor::from_scalars(dtype, &[PERIOD], elements)?;
    Tensor::from_fill(DType::U8, &[bytes], |all| {
        for piece in all.chunks_mut(period.bytes().len()) {
            piece.copy_from_slice(&period.bytes()[..piece.len()]);
        }
        Ok(())
    })
}
