//! Handing a launch to cuBLASLt, once that has shown that it gives our answer.
//!
//! The caller's first operands would prove little, since they may be all zeros or NaN. So the check
//! uses made-up ones of the same layout. Their sums are exact in f32 in any order, so the answers must
//! be equal, and a sum that was kept in a half type shows.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, OnceLock};

use cudarc::driver::sys::CUstream;
use rustc_hash::FxHashMap;
use tenfuse_ir::{Address, DType, Error, Launch, Result, Scalar, Tensor, ensure};

use super::Library;
use super::cublas::{Cublas, Prepared, Session};
use super::driver::call;
use super::launch::{Node, Places, Planned};
use crate::gemm::{ALIGNMENT, Gemm, Offer};
use crate::plan::Step;

/// The most products whose algorithms a queue remembers.
const MOST_PREPARED: usize = 256;
/// Made-up elements repeat after this many. It is a prime, so that no two rows are alike.
const PERIOD: usize = 8191;

/// cuBLASLt for one module. It is large, and so is looked for only when a launch is first offered.
#[derive(Default)]
pub(super) struct Blas(OnceLock<Option<Session>>);

/// How one kernel has fared with the library.
#[derive(Default)]
pub(super) struct Trust {
    /// Whether the check has passed with a result in scratch memory, and with one that is stored.
    checked: [AtomicBool; 2],
    lost: AtomicBool,
}

/// The products that a queue has lately handed over.
#[derive(Default)]
pub(super) struct Algorithms(FxHashMap<Gemm, Prepared>);

impl Library {
    /// The library, unless there is none or it has failed this kernel.
    pub(super) fn blas_for(&self, kernel: usize) -> Option<&Session> {
        let start = || Cublas::find()?.map(|found| Session::new(found, &self.context)).transpose();
        let session = self.blas.0.get_or_init(|| start().inspect_err(warn).ok().flatten());
        session.as_ref().filter(|_| !self.kernels[kernel].trust.lost.load(Ordering::Relaxed))
    }
}

/// Nothing fails, but the user should learn why the model is slower than it could be.
fn warn(error: &Error) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let _ = writeln!(
            std::io::stderr(),
            "tenfuse: using its own kernels in place of cuBLASLt: {error}"
        );
    });
}

/// A launch that is meant for the library.
pub(super) struct Delegated {
    pub offer: Box<Offer>,
    pub kernel: usize,
    pub buffers: Vec<Address>,
    pub sizes: Vec<i64>,
    /// What follows the library's call, and what replaces both if that fails.
    pub after: Vec<Node>,
    pub instead: Vec<Node>,
}

impl Delegated {
    /// As [`Node::issue`]. The first time, it waits for the stream.
    ///
    /// # Safety
    /// As there.
    pub unsafe fn issue(
        &self,
        library: &Library,
        algorithms: &mut Algorithms,
        places: Places,
        stream: CUstream,
    ) -> Result<()> {
        let trust = &library.kernels[self.kernel].trust;
        let mut attempt = |session: &Session| {
            let (gemm, known) = (self.offer.gemm, &mut algorithms.0);
            if !known.contains_key(&gemm) {
                if known.len() == MOST_PREPARED {
                    known.clear();
                }
                known.insert(gemm, session.prepare(&gemm)?);
            }
            let workspace = places.scratch + self.offer.workspace() as Address;
            let multiply = |buffers: &[Address], scratch| {
                let starts = self.offer.starts.map(|start| {
                    start.buffer.map_or(scratch, |at| buffers[at]) + start.offset as Address
                });
                // SAFETY: both callers pass memory that the offer fits, and its plan asked for the
                // workspace.
                unsafe { session.multiply(&known[&gemm], starts, workspace, stream) }
            };
            let checked = &trust.checked[usize::from(self.offer.join.is_none())];
            if !checked.load(Ordering::Relaxed) {
                self.check(library, &multiply, stream)?;
                checked.store(true, Ordering::Relaxed);
            }
            multiply(&self.buffers, places.scratch)
        };
        let outcome = library.blas_for(self.kernel).map(&mut attempt);
        if let Some(Err(error)) = &outcome {
            warn(error);
            trust.lost.store(true, Ordering::Relaxed);
        }
        let nodes = if let Some(Ok(())) = outcome { &self.after } else { &self.instead };
        // SAFETY: the contracts are the same.
        nodes.iter().try_for_each(|node| unsafe { node.issue(library, stream) })
    }

    /// Compares the library's product of made-up operands with ours. `multiply` takes the buffers and
    /// the scratch memory.
    fn check(
        &self,
        library: &Library,
        multiply: &dyn Fn(&[Address], Address) -> Result<()>,
        stream: CUstream,
    ) -> Result<()> {
        let Offer { gemm, starts, check, checked, .. } = &*self.offer;
        // Each matrix has no more alignment than the library was promised.
        let (mut bases, mut end) = ([0; 3], 0);
        for (base, (start, layout)) in bases.iter_mut().zip(starts.iter().zip(gemm.layouts)) {
            *base = end + ALIGNMENT as Address;
            end = (*base + (start.offset + layout.bytes(gemm.batch)) as Address)
                .next_multiple_of(256);
        }
        let (memory, pattern) =
            (library.context.allocate(end as usize + 4)?, made_up(gemm.layouts[0].dtype)?);
        let (mut buffers, count) = (self.buffers.clone(), memory.handle + end);
        for (start, base) in starts.iter().zip(bases) {
            start.buffer.into_iter().for_each(|at| buffers[at] = memory.handle + base);
        }
        let places = Places { scratch: memory.handle + bases[2], ..Places::default() };
        let mut step = Step { arguments: check.arguments.clone(), ..*check };
        step.arguments.push((count - places.scratch) as i64 / 4);
        let launch = Launch::new(self.kernel, &buffers, &self.sizes, 0);
        let nodes = Planned::aside(library, &launch, &[step], places)?;

        let mut agreed = 0_u32;
        // SAFETY: every range lies in `memory`, and the check touches no other buffer. The driver takes
        // ordinary memory before it returns, and everything outlives the wait that follows.
        let mut queue = || unsafe {
            // The result is filled too, so that what an earlier check left there cannot pass.
            let (to, mut filled) = (memory.handle, (end as usize).min(pattern.bytes().len()));
            call!(cuMemcpyHtoDAsync_v2(to, pattern.bytes().as_ptr().cast(), filled, stream))?;
            while filled < end as usize {
                let more = filled.min(end as usize - filled);
                call!(cuMemcpyDtoDAsync_v2(to + filled as Address, to, more, stream))?;
                filled += more;
            }
            call!(cuMemcpyHtoDAsync_v2(count, (&raw const agreed).cast(), 4, stream))?;
            multiply(&buffers, places.scratch)?;
            nodes.iter().try_for_each(|node| node.issue(library, stream))?;
            call!(cuMemcpyDtoHAsync_v2((&raw mut agreed).cast(), count, 4, stream))
        };
        let queued = queue();
        // SAFETY: the stream is live.
        queued.and(unsafe { call!(cuStreamSynchronize(stream)) })?;
        let wrong = checked - agreed;
        ensure!(wrong == 0, Device, "{wrong} of {checked} elements were wrong in {gemm:?}");
        Ok(())
    }
}

/// Sixteenths from -4 to 11. Their sums soon have more bits than a half type, and stay in its range.
fn made_up(dtype: DType) -> Result<Tensor> {
    let mut state = 0_u64;
    let elements = (0..PERIOD).map(|_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        Scalar::from_f64(dtype, ((state >> 60) as f64 - 4.0) / 16.0)
    });
    Tensor::from_scalars(dtype, &[PERIOD], elements)
}
