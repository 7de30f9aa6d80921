//! Remembering recent runs of launches, so that one that repeats is replayed as a CUDA graph.

use std::hash::BuildHasher;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys;
use rustc_hash::FxBuildHasher;
use tenfuse_ir::{Address, Result};

use super::context::{Context, Owned};
use super::driver::{call, found};
use super::launch::{Planned, Run};

/// The runs that a queue remembers. Runs that were seen once count too, so a cycle of shapes that
/// is too long to keep is never recorded at all.
const MOST_RUNS: usize = 64;

/// An instantiated graph.
pub(super) type Graph = Owned<sys::CUgraphExec>;

/// What is known of a run.
pub(super) enum Seen<G> {
    /// It is new, or has been forgotten.
    Once,
    /// It has come again, and is worth a graph.
    Again,
    /// It can be replayed.
    Recorded(Run, G),
    /// The driver could not make a graph of it.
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
            Some(Seen::Recorded(other, _)) if other != *run => Seen::Once,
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
        self.0.retain(|(_, seen)| !matches!(seen, Seen::Recorded(..)));
    }
}

/// Makes a graph in which each step waits for the one before.
///
/// Capturing a stream would take less code. But while any stream is being captured, synchronising
/// the device is an error, also for other threads and libraries.
pub(super) fn record(
    context: &Arc<Context>,
    planned: &Planned<'_>,
    fault: Address,
    scratch: Address,
) -> Result<Graph> {
    let (_current, mut last) = (context.enter()?, None);
    // SAFETY: each object is paired with the function that destroys it. The driver copies a node's
    // arguments, and the instance does not need its template. Nothing runs yet.
    unsafe {
        let template = context.own(|at| call!(cuGraphCreate(at, 0)), found::cuGraphDestroy)?;
        let graph = template.handle;
        planned.describe(fault, scratch, |node| {
            let (after, mut added) =
                (last.as_ref().map_or(ptr::null(), ptr::from_ref), ptr::null_mut());
            call!(cuGraphAddKernelNode_v2(&mut added, graph, after, last.iter().len(), node))?;
            last = Some(added);
            Ok(())
        })?;
        context
            .own(|at| call!(cuGraphInstantiateWithFlags(at, graph, 0)), found::cuGraphExecDestroy)
    }
}

#[cfg(test)]
mod tests {
    use tenfuse_ir::Launch;

    use super::*;

    /// Runs a launch of each size, and counts the graphs and the replays.
    fn play(history: &mut History<()>, sizes: impl Iterator<Item = i64>) -> (usize, usize) {
        let (mut graphs, mut replays) = (0, 0);
        for size in sizes {
            let mut run = Run::default();
            run.push(Launch::new(0, &[256], &[size], 0));
            match history.note(&run) {
                seen @ Seen::Again => (*seen, graphs) = (Seen::Recorded(run, ()), graphs + 1),
                Seen::Recorded(..) => replays += 1,
                Seen::Once | Seen::Refused => {}
            }
        }
        (graphs, replays)
    }

    #[test]
    fn each_repeated_run_is_recorded_once() {
        let mut history = History::new();
        assert_eq!(play(&mut history, (0..3).cycle().take(30)), (3, 24));
        history.drop_graphs();
        assert_eq!(play(&mut history, (0..3).cycle().take(9)), (3, 3));
    }

    #[test]
    fn a_long_cycle_is_never_recorded_and_takes_bounded_room() {
        let mut history = History::new();
        assert_eq!(play(&mut history, (0..=MOST_RUNS as i64).cycle().take(1000)), (0, 0));
        assert_eq!(history.0.len(), MOST_RUNS);
    }
}
