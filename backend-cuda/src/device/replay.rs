//! Remembering recent runs of launches, so that one that repeats is replayed as a CUDA graph.

use super::run::Print;

/// The runs that a queue remembers. Runs that were seen once count too, so a cycle of shapes that
/// is too long to keep is never recorded at all.
const MOST_RUNS: usize = 64;

/// What is known of a run.
pub(super) enum Seen<G> {
    /// It is new, or has been forgotten.
    Once,
    /// It has come again, perhaps at other addresses, and is worth a graph.
    Again,
    /// This graph serves it, once it has been adapted.
    Recorded(G),
    /// The driver could not make a graph of it.
    Refused,
}

/// Recent runs, the latest last. One that never repeats costs a hash and no copy.
pub(super) struct History<G>(Vec<(Print, Seen<G>)>);

impl<G> History<G> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// Takes out what is known of a run that is about to happen.
    ///
    /// A run at new addresses takes over a graph of its family. If the old addresses come back, as
    /// when two buffers take turns, they get a graph of their own.
    pub fn take(&mut self, print: Print) -> Seen<G> {
        let is_kin = |(known, _): &&mut (Print, _)| known.family == print.family;
        let known = match self.0.iter().rposition(|(known, _)| *known == print) {
            Some(at) => Some(self.0.remove(at).1),
            None => (self.0.iter_mut().filter(is_kin))
                .max_by_key(|(_, seen)| !matches!(seen, Seen::Once))
                .map(|(_, seen)| std::mem::replace(seen, Seen::Once)),
        };
        match known {
            Some(Seen::Once) => Seen::Again,
            known => known.unwrap_or(Seen::Once),
        }
    }

    /// Notes what has become of it.
    pub fn keep(&mut self, print: Print, seen: Seen<G>) {
        if self.0.len() == MOST_RUNS {
            self.0.remove(0);
        }
        self.0.push((print, seen));
    }

    /// Drops the graphs, for when memory that they use has moved.
    pub fn drop_graphs(&mut self) {
        let recorded = self.0.iter_mut().filter(|(_, seen)| matches!(seen, Seen::Recorded(_)));
        recorded.for_each(|(_, seen)| *seen = Seen::Once);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Notes runs of these families and addresses, and counts the new graphs and the replays.
    fn play(history: &mut History<()>, runs: impl Iterator<Item = (u64, u64)>) -> (usize, usize) {
        let (mut graphs, mut replays) = (0, 0);
        for print in runs.map(|(family, addresses)| Print { family, addresses }) {
            let seen = history.take(print);
            graphs += usize::from(matches!(seen, Seen::Again));
            replays += usize::from(matches!(seen, Seen::Recorded(())));
            history.keep(print, if let Seen::Once = seen { seen } else { Seen::Recorded(()) });
        }
        (graphs, replays)
    }

    #[test]
    fn each_repeated_run_is_recorded_once() {
        let (mut history, runs) = (History::new(), (0..3).map(|family| (family, 0)).cycle());
        assert_eq!(play(&mut history, runs.clone().take(30)), (3, 24));
        history.drop_graphs();
        assert_eq!(play(&mut history, runs.take(9)), (3, 6));
    }

    #[test]
    fn new_addresses_share_a_graph_and_those_that_return_get_their_own() {
        assert_eq!(play(&mut History::new(), (0..1000).map(|at| (0, at))), (1, 998));
        assert_eq!(play(&mut History::new(), (0..1000).map(|at| (0, at % 2))), (2, 997));
    }

    #[test]
    fn a_long_cycle_is_never_recorded_and_takes_bounded_room() {
        let (mut history, runs) = (History::new(), (0..=MOST_RUNS as u64).map(|at| (at, 0)));
        assert_eq!(play(&mut history, runs.cycle().take(1000)), (0, 0));
        assert_eq!(history.0.len(), MOST_RUNS);
    }
}
