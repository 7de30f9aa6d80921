//! Timing a target's candidates for each contraction, and using the winners.
//!
//! Tuning runs between packing and loading. It picks the [`sizes`] to tune for, lists the [`sites`]
//! at which a call of those sizes launches a contraction, and holds a [`trial`] for each that has no
//! [record](records) yet. The winners reach the target as plain data in the kernels.

mod bench;
pub(crate) mod records;
mod report;
mod sites;
mod sizes;
mod trial;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tenfuse_ir::graph::Record;
use tenfuse_ir::kernel::Choice;
use tenfuse_ir::program::Program;
use tenfuse_ir::{Graph, Result, Target, Tensor};

use self::bench::Budget;
pub use self::report::Tuning;
use self::report::{Entry, Outcome};
#[cfg(feature = "cli")]
pub(crate) use self::sizes::set_capacities;
use crate::{CompileOptions, compile};

/// How to [tune](CompileOptions::tune_with).
#[derive(Clone)]
pub struct TuneOptions {
    budget: Duration,
    /// The sizes that are given for each call to tune for.
    calls: Vec<Vec<(String, usize)>>,
    uses_cache: bool,
    /// Whether sizes that do not suit the graph are passed over, and are no error.
    is_lenient: bool,
    observer: Option<Arc<Observer>>,
}

type Observer = dyn Fn(&Tuning) -> Result<()> + Send + Sync;

impl Default for TuneOptions {
    fn default() -> Self {
        Self {
            budget: Self::BUDGET,
            calls: Vec::new(),
            uses_cache: true,
            is_lenient: false,
            observer: None,
        }
    }
}

impl TuneOptions {
    pub(crate) const BUDGET: Duration = Duration::from_secs(30);

    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Stops timing after this long, which by default is 30 seconds. The contractions with the most
    /// work go first. With no time at all, only earlier winners are used.
    #[must_use]
    pub fn budget(self, budget: Duration) -> Self {
        Self { budget, ..self }
    }

    /// Tunes for calls with these symbolic sizes, and guesses any others. Each use adds such a call.
    /// Compiling fails if the model has no size of some name, or refuses the values.
    #[must_use]
    pub fn sizes(mut self, sizes: &[(impl AsRef<str>, usize)]) -> Self {
        self.calls.push(sizes.iter().map(|(name, size)| (name.as_ref().into(), *size)).collect());
        self
    }

    /// Whether to take earlier winners from the cache folder and keep new ones there, as by default.
    #[must_use]
    pub fn cache(self, uses_cache: bool) -> Self {
        Self { uses_cache, ..self }
    }

    /// For sizes that come from a call's inputs, which the call itself will judge.
    pub(crate) fn lenient(self) -> Self {
        Self { is_lenient: true, ..self }
    }

    /// Hands over the report of each graph that is tuned. An error fails the compilation.
    #[cfg(feature = "cli")]
    pub(crate) fn observe(
        self,
        observer: impl Fn(&Tuning) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self }
    }
}

impl fmt::Debug for TuneOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { budget, calls, .. } = self;
        f.debug_struct("TuneOptions").field("budget", budget).field("sizes", calls).finish()
    }
}

/// Tunes a program if the options ask for that. They then gain its records and its report.
pub(crate) fn tune(
    program: &Program,
    constants: &[Tensor],
    target: &dyn Target,
    options: &mut CompileOptions,
) -> Result<()> {
    let Some(how) = options.tune.take() else { return Ok(()) };
    let (budget, machine) = (Budget::new(how.budget), records::machine(target));
    let calls = sizes::choose(program.main(), &how)?;
    let pool = compile::thread_pool(options)?;
    let cached = if how.uses_cache { records::cached() } else { Vec::new() };
    let (mut kept, mut timed, mut entries) = (options.records.to_vec(), Vec::new(), Vec::new());
    for site in sites::find(program, constants, &calls) {
        let kernel = &program.kernels[site.kernel];
        let candidates = target.candidates(kernel);
        if candidates.is_empty() {
            continue;
        }
        let choice = Choice::new(None, site.relevant.clone());
        let mut record = Record { machine: machine.clone(), kernel: records::key(kernel), choice };
        let mut earlier = options.records.iter().chain(&cached);
        let earlier = earlier.find(|it| {
            records::place(it) == records::place(&record) && records::is_known(it, &candidates)
        });
        let outcome = match earlier {
            Some(earlier) => Outcome::Remembered(earlier.choice.candidate.clone()),
            None => trial::hold(kernel, &site, &candidates, (target, &pool), &budget),
        };
        if let Some(winner) = outcome.winner() {
            record.choice.candidate = winner.map(String::from);
            timed.extend(earlier.is_none().then(|| record.clone()));
            records::insert(&mut kept, record);
        }
        entries.push(Entry::new(kernel, &site, outcome));
    }
    if how.uses_cache {
        records::remember(timed);
    }
    let sizes = calls.iter().map(|call| sizes::named(program.main(), call)).collect();
    let tuning = Tuning { machine, sizes, spent: budget.spent(), entries };
    how.observer.iter().try_for_each(|observer| observer(&tuning))?;
    // The module compiles its variants with these options, and theirs are other sizes.
    (options.tune, options.tuning) = (Some(how.lenient()), Some(Arc::new(tuning)));
    options.records = kept.into();
    Ok(())
}

/// The records for a graph that is to be saved or printed. If the options ask for tuning, and it has
/// not been done, the graph is compiled for the sake of that.
pub(crate) fn settled(graph: &Graph, options: &CompileOptions) -> Result<Arc<[Record]>> {
    Ok(match options.tune.is_some() && options.tuning.is_none() {
        true => compile(graph, options)?.options().records.clone(),
        false => options.records.clone(),
    })
}
