//! Remembering recent runs of launches, so that one that repeats is replayed as a CUDA graph.

use std::hash::BuildHasher;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUstreamCaptureMode};
use rustc_hash::FxBuildHasher;
use tenfuse_ir::Result;

use super::context::{Context, Owned};
use super::driver::{call, found};
use super::launch::Run;

/// The runs that a queue remembers. Runs that were seen once count too, so a cycle of shapes that
/// is too long to keep is never captured at all.
const MOST_RUNS: usize = 64;

/// An instantiated graph.
pub(super) type Graph = Owned<sys::CUgraphExec>;

/// What is known of a run.
pub(super) enum Seen<G> {
    /// It is new, or has been forgotten.
    Once,
    /// It has come again, and is worth capturing.
    Again,
    /// It can be replayed.
    Captured(Run, G),
    /// The driver would not capture it.
    Refused,
}

/// Recent runs, the latest last. One that never repeats costs a hash and no copy.
pub(super) struct History<G>(Vec<(u64, Seen<G>)>);

impl<G> History<G> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// Notes that a run is about to happen.
    pub fn note(&mut self, run: &Run) -> &mut Seen<G> {
        let hash = FxBuildHasher.hash_one(run);
        let known = self.0.iter().rposition(|(known, _)| *known == hash);
        let seen = match known.map(|at| self.0.remove(at).1) {
            Some(Seen::Once) => Seen::Again,
            Some(Seen::Captured(other, _)) if other != *run => Seen::Once,
            Some(seen) => seen,
            None => Seen::Once,
        };
        if self.0.len() == MOST_RUNS {
            self.0.remove(0);
        }
        let at = self.0.len();
        self.0.push((hash, seen));
        &mut self.0[at].1
    }

    /// Drops the graphs, for when memory that they use has moved.
    pub fn drop_graphs(&mut self) {
        self.0.retain(|(_, seen)| !matches!(seen, Seen::Captured(..)));
    }
}

/// Makes a graph of what `issue` launches, without running it.
///
/// # Safety
/// `stream` must belong to `context`, and no other thread may use it.
pub(super) unsafe fn capture(
    context: &Arc<Context>,
    stream: sys::CUstream,
    issue: impl FnOnce() -> Result<()>,
) -> Result<Graph> {
    // The default mode would make allocations in other threads fail meanwhile.
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    // SAFETY: the capture begins and ends in this thread, even after an error. Each object is
    // paired with the function that destroys it, and the instance does not need its template.
    unsafe {
        let _current = context.enter()?;
        call!(cuStreamBeginCapture_v2(stream, mode))?;
        let (issued, mut ended) = (issue(), std::ptr::null_mut());
        call!(cuStreamEndCapture(stream, &mut ended))?;
        let instantiate = |graph| call!(cuGraphInstantiateWithFlags(graph, ended, 0));
        let graph = issued.and_then(|()| context.own(instantiate, found::cuGraphExecDestroy));
        call!(cuGraphDestroy(ended))?;
        graph
    }
}

#[cfg(test)]
mod tests {
    use tenfuse_ir::Launch;

    use super::*;

    /// Runs a launch of each size, and counts the captures and the replays.
    fn play(history: &mut History<()>, sizes: impl Iterator<Item = i64>) -> (usize, usize) {
        let (mut captures, mut replays) = (0, 0);
        for size in sizes {
            let mut run = Run::default();
            run.push(Launch::new(0, &[256], &[size], 0));
            match history.note(&run) {
                seen @ Seen::Again => (*seen, captures) = (Seen::Captured(run, ()), captures + 1),
                Seen::Captured(..) => replays += 1,
                Seen::Once | Seen::Refused => {}
            }
        }
        (captures, replays)
    }

    #[test]
    fn each_repeated_run_is_captured_once() {
        let mut history = History::new();
        assert_eq!(play(&mut history, (0..3).cycle().take(30)), (3, 24));
        history.drop_graphs();
        assert_eq!(play(&mut history, (0..3).cycle().take(9)), (3, 3));
    }

    #[test]
    fn a_long_cycle_is_never_captured_and_takes_bounded_room() {
        let mut history = History::new();
        assert_eq!(play(&mut history, (0..=MOST_RUNS as i64).cycle().take(1000)), (0, 0));
        assert_eq!(history.0.len(), MOST_RUNS);
    }
}
