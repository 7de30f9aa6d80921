//! Where the time of a call goes.

mod formats;
mod groups;
mod hardware;
mod rows;

pub(crate) use self::rows::operations;

use std::time::Duration;

use tenfuse_ir::{Origin, PeakRates, Result, RunOptions, Tensor, TensorType, error};
use tenfuse_runtime::{Carried, Collector, Request, Trace};

pub use self::groups::GroupBy;
pub use self::hardware::HardwareCounters;
use crate::{Module, Outputs};

/// A row is slow if it reaches less than this share of both of its device's limits.
const SLOW: f64 = 0.2;

/// What to measure besides time, and the call's limits.
#[derive(Default)]
pub struct ProfileOptions<'a> {
    collectors: Vec<&'a mut dyn Collector>,
    pub(crate) run: RunOptions,
}

impl<'a> ProfileOptions<'a> {
    /// Time alone.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a collector's counters to every row.
    #[must_use]
    pub fn collector(mut self, collector: &'a mut dyn Collector) -> Self {
        self.collectors.push(collector);
        self
    }

    /// Sets the call's limits.
    #[must_use]
    pub fn run_options(self, options: &RunOptions) -> Self {
        Self { run: options.clone(), ..self }
    }
}

/// The cost of each step of one call. `Display` gives a table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The time of the whole call.
    pub wall: Duration,
    /// The most memory that its intermediate values and outputs took at once.
    pub peak_bytes: usize,
    /// The memory that the weights and other constants take on the device, after packing.
    pub weight_bytes: usize,
    /// The most that the device can do, if it can tell.
    pub limits: Option<PeakRates>,
    /// The steps, slowest first.
    pub rows: Vec<Row>,
    /// The names of the collectors' counters.
    pub counters: Vec<String>,
    /// The device that the limits are of.
    device: String,
    /// The row, start and duration of each execution, in order.
    timeline: Vec<(usize, Duration, Duration)>,
}

/// What a step is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RowKind {
    /// Computing tensors.
    Kernel,
    /// Finding and checking sizes.
    Shape,
    /// Finding memory.
    Alloc,
    /// Moving tensors.
    Copy,
    /// Branches, loops and calls, without the time within them.
    Control,
}

impl RowKind {
    /// The spelling in each format.
    pub fn name(self) -> &'static str {
        match self {
            Self::Kernel => "kernel",
            Self::Shape => "shape",
            Self::Alloc => "alloc",
            Self::Copy => "copy",
            Self::Control => "control",
        }
    }
}

/// One instruction of the program, over all its executions with the same shapes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// What it does.
    pub name: String,
    /// What it is for.
    pub kind: RowKind,
    /// Where it ran.
    pub device: String,
    /// How often it ran.
    pub calls: u64,
    /// Its time in all.
    pub total: Duration,
    /// The types of its arguments.
    pub shapes: Vec<TensorType>,
    /// The names of the source nodes in it.
    pub nodes: Vec<String>,
    /// Its arithmetic in all. A multiply-add counts as two, and a maths function as one.
    pub flops: u64,
    /// The bytes that it had to read and write in all.
    pub bytes: u64,
    /// The rise in each of [`Profile::counters`].
    pub counters: Vec<u64>,
    /// Whether it has work to do, and does it at under a fifth of both [`Profile::limits`].
    pub slow: bool,
    /// What kind of kernel it is.
    class: &'static str,
    origin: Origin,
}

impl Profile {
    pub(crate) fn take(
        module: &Module,
        inputs: &[Option<&Tensor>],
        carried: Option<&mut Carried>,
        options: &mut ProfileOptions<'_>,
    ) -> Result<(Outputs, Self)> {
        let refusal = || error!(Input, "the interpreter cannot be profiled; choose another target");
        let machine = module.machine().ok_or_else(refusal)?;
        let counters = options.collectors.iter().flat_map(|each| each.counters()).collect();
        let collectors = options.collectors.iter_mut().map(|each| &mut **each as _).collect();
        let mut trace = Trace::new(collectors, machine.program().main().code.len())?;
        let outputs = module.call(Request {
            inputs,
            options: &options.run,
            carried,
            trace: Some(&mut trace),
        })?;
        let wall = trace.elapsed();
        let (rows, row_of) = rows::gather(machine, &trace)?;
        let events = row_of.into_iter().zip(&trace.events);
        let timeline = events.map(|(row, event)| (row, event.start, event.duration)).collect();
        let (peak_bytes, weight_bytes) = (trace.peak_bytes, machine.weight_bytes());
        let (limits, device) = (machine.device().peak_rates(), machine.device().name().into());
        let profile =
            Self { wall, peak_bytes, weight_bytes, limits, rows, counters, device, timeline };
        Ok((outputs, profile.marked()))
    }

    /// Decides which rows are slow.
    fn marked(mut self) -> Self {
        for row in &mut self.rows {
            let is_under =
                |amount: u64, rate: f64| (amount as f64) < SLOW * rate * row.total.as_secs_f64();
            let limits =
                self.limits.filter(|_| row.device == self.device && row.flops | row.bytes != 0);
            row.slow = limits.is_some_and(|most| {
                is_under(row.flops, most.flops) && is_under(row.bytes, most.bytes)
            });
        }
        self
    }
}
