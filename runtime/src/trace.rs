//! Recording what a call does. Every instruction is recorded by the one loop that runs them all.

use std::time::{Duration, Instant};

use tenfuse_ir::{Bindings, Result};

use crate::frame::Frame;

/// A source of further figures for a profile, such as hardware counters.
pub trait Collector {
    /// The name of each counter.
    fn counters(&self) -> Vec<String>;

    /// Writes each counter's running total. A step gets the difference across it.
    fn read(&mut self, totals: &mut [u64]) -> Result<()>;
}

/// One execution of an instruction.
#[derive(Clone, Debug)]
pub struct Event {
    /// The instruction's function, and its position there.
    pub site: (usize, usize),
    /// Whether this is a control instruction taking its callee's results, as opposed to starting.
    pub resumes: bool,
    /// The symbols' values, as a position in [`Trace::bindings`].
    pub bindings: usize,
    /// When it began, from the start of the call.
    pub start: Duration,
    /// How long it took.
    pub duration: Duration,
    /// The bytes that it copied to, from or within the device.
    pub copied: usize,
    /// The collectors' counters, one after another.
    pub counters: Vec<u64>,
}

/// The record of a call.
pub struct Trace<'c> {
    /// What it did, in order.
    pub events: Vec<Event>,
    /// The values that the symbols had along the way.
    pub bindings: Vec<Bindings>,
    /// The most memory that it held.
    pub peak_bytes: usize,
    collectors: Vec<(&'c mut dyn Collector, usize)>,
    totals: Vec<u64>,
    origin: Instant,
    /// When the last event ended. The next starts there, so that no time goes unaccounted.
    mark: Instant,
    copied: usize,
}

impl<'c> Trace<'c> {
    /// Starts the clock, for a call that is expected to run about `events` instructions.
    pub fn new(collectors: Vec<&'c mut dyn Collector>, events: usize) -> Result<Self> {
        let collectors = collectors.into_iter().map(|c| (c.counters().len(), c));
        let mut trace = Self {
            events: Vec::with_capacity(events),
            bindings: Vec::new(),
            peak_bytes: 0,
            collectors: collectors.map(|(count, collector)| (collector, count)).collect(),
            totals: Vec::new(),
            origin: Instant::now(),
            mark: Instant::now(),
            copied: 0,
        };
        trace.count()?;
        (trace.origin, trace.mark) = (Instant::now(), Instant::now());
        Ok(trace)
    }

    /// The time since the clock started.
    pub fn elapsed(&self) -> Duration {
        self.origin.elapsed()
    }

    /// What the counters have risen by since they were last read.
    fn count(&mut self) -> Result<Vec<u64>> {
        let mut totals = Vec::new();
        for (collector, count) in &mut self.collectors {
            let first = totals.len();
            totals.resize(first + *count, 0);
            collector.read(&mut totals[first..])?;
        }
        let rises =
            totals.iter().zip(&self.totals).map(|(now, before)| now.saturating_sub(*before));
        let rises = rises.collect();
        self.totals = totals;
        Ok(rises)
    }

    /// Records the instruction that a frame is at. `measured` is its time by the device's clock.
    pub(crate) fn record(
        &mut self,
        frame: &mut Frame,
        resumes: bool,
        measured: Option<Duration>,
        copied: usize,
    ) -> Result<()> {
        let now = Instant::now();
        let bindings = *frame.traced.get_or_insert_with(|| {
            self.bindings.push(frame.bindings.clone());
            self.bindings.len() - 1
        });
        let counters = self.count()?;
        self.events.push(Event {
            site: frame.site,
            resumes,
            bindings,
            start: self.mark.saturating_duration_since(self.origin),
            duration: measured.unwrap_or(now - self.mark),
            copied: copied - std::mem::replace(&mut self.copied, copied),
            counters,
        });
        // Reading counters is slow, and that time must not be charged to the next instruction.
        self.mark = if self.collectors.is_empty() { now } else { Instant::now() };
        Ok(())
    }
}
