//! What tuning did, for people and for programs.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value, json};
use tenfuse_ir::kernel::{Anchor, Kernel};
use tenfuse_ir::text::printable;
use tenfuse_ir::{DType, Size, list};

use super::sites::Site;

/// What [tuning](crate::CompileOptions::tune) timed and chose. Printing it gives a summary.
#[derive(Debug)]
pub struct Tuning {
    pub(super) machine: Arc<str>,
    /// The symbolic sizes of each call that was tuned for.
    pub(super) sizes: Vec<Vec<(Arc<str>, i64)>>,
    pub(super) spent: Duration,
    pub(super) entries: Vec<Entry>,
}

/// One site.
#[derive(Debug)]
pub(super) struct Entry {
    kernel: usize,
    kind: &'static str,
    dtype: DType,
    extents: Vec<i64>,
    depth: i64,
    nodes: Vec<String>,
    launches: u64,
    flops: u64,
    outcome: Outcome,
}

#[derive(Debug)]
pub(super) enum Outcome {
    /// The default comes first. `ratio` is the winner's time over the default's, in the final.
    Timed {
        timings: Vec<Timing>,
        winner: usize,
        ratio: f64,
    },
    Remembered(Option<String>),
    OutOfTime,
    Failed(String),
}

/// A candidate, or the default, with its least time in the heats. A wrong one has no time.
#[derive(Debug)]
pub(super) struct Timing {
    pub candidate: Option<String>,
    pub seconds: Option<f64>,
}

impl Outcome {
    /// The candidate or the default, if it has been decided.
    pub fn winner(&self) -> Option<Option<&str>> {
        match self {
            Self::Timed { timings, winner, .. } => Some(timings[*winner].candidate.as_deref()),
            Self::Remembered(candidate) => Some(candidate.as_deref()),
            Self::OutOfTime | Self::Failed(_) => None,
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Timed { .. } => "timed",
            Self::Remembered(_) => "remembered",
            Self::OutOfTime => "out of time",
            Self::Failed(_) => "failed",
        }
    }
}

impl Entry {
    pub fn new(kernel: &Kernel, site: &Site<'_>, outcome: Outcome) -> Self {
        let value = |size: &Size| size.evaluate_params(&site.sizes).unwrap_or(i64::MAX);
        let anchor = kernel.anchor.as_ref().expect("a site has an anchor");
        let depth = match anchor {
            Anchor::MatMul(it) => it.depth.clone(),
            Anchor::Conv(it) => it.channels.floor_div(it.groups) * &it.window[0] * &it.window[1],
            Anchor::Attention(it) => it.keys.clone(),
            _ => Size::ZERO,
        };
        Self {
            kernel: site.kernel,
            kind: anchor.name(),
            dtype: kernel.buffers[anchor.operands()[0].buffer].dtype,
            extents: kernel.axes.iter().map(|axis| value(&axis.extent)).collect(),
            depth: value(&depth),
            nodes: site.origin.sources().iter().map(|source| source.name.to_string()).collect(),
            launches: site.launches,
            flops: site.flops,
            outcome,
        }
    }

    fn to_value(&self) -> Value {
        let mut entry = json!({
            "kernel": self.kernel,
            "kind": self.kind,
            "type": self.dtype.name(),
            "extents": self.extents,
            "depth": self.depth,
            "nodes": self.nodes,
            "launches": self.launches,
            "flops": self.flops,
            "outcome": self.outcome.name(),
            "chosen": self.outcome.winner().flatten().unwrap_or("default"),
        });
        match &self.outcome {
            Outcome::Timed { timings, ratio, .. } => {
                let each = timings.iter().map(|Timing { candidate, seconds }| {
                    let name = candidate.as_deref().unwrap_or("default");
                    json!({"name": name, "us": seconds.map(|seconds| seconds * 1e6)})
                });
                (entry["candidates"], entry["ratio"]) = (each.collect(), json!(ratio));
            }
            Outcome::Failed(error) => entry["error"] = json!(error),
            Outcome::Remembered(_) | Outcome::OutOfTime => {}
        }
        entry
    }
}

impl Tuning {
    /// One object with `machine`, `sizes`, `seconds` and `contractions`, which have every
    /// candidate's time.
    pub fn to_json(&self) -> String {
        let call = |sizes: &Vec<(Arc<str>, i64)>| {
            Map::from_iter(sizes.iter().map(|(name, size)| (name.to_string(), json!(size))))
        };
        let whole = json!({
            "machine": *self.machine,
            "sizes": Vec::from_iter(self.sizes.iter().map(call)),
            "seconds": self.spent.as_secs_f64(),
            "contractions": Vec::from_iter(self.entries.iter().map(Entry::to_value)),
        });
        whole.to_string()
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.sizes.is_empty() {
            return write!(f, "tuned nothing, since the model refuses the sizes that were tried");
        }
        let calls = self.sizes.iter().filter(|sizes| !sizes.is_empty()).map(|sizes| {
            format!(
                " at {}",
                list(sizes.iter().map(|(name, n)| format!("{}={n}", printable(name))))
            )
        });
        let (calls, seconds) = (Vec::from_iter(calls).join(" and"), self.spent.as_secs_f64());
        let counts =
            ["timed", "remembered", "out of time", "failed"].into_iter().filter_map(|name| {
                let count = self.entries.iter().filter(|it| it.outcome.name() == name).count();
                (count > 0).then(|| format!("{count} {name}"))
            });
        let counts =
            if self.entries.is_empty() { "none has candidates".into() } else { list(counts) };
        write!(f, "tuned the contractions{calls} in {seconds:.1} s: {counts}")?;
        for Entry { kernel, kind, dtype, extents, depth, outcome, .. } in &self.entries {
            let mut notes = Vec::from_iter(outcome.winner().flatten().map(String::from));
            match outcome {
                Outcome::Timed { timings, ratio, .. } => {
                    notes
                        .iter_mut()
                        .for_each(|it| *it += &format!(" takes {ratio:.2} of the time"));
                    let wrong = timings.iter().filter(|timing| timing.seconds.is_none());
                    let wrong = list(wrong.filter_map(|timing| timing.candidate.as_ref()));
                    notes.extend(
                        (!wrong.is_empty()).then(|| format!("another answer from {wrong}")),
                    );
                }
                Outcome::Failed(error) => notes.push(error.clone()),
                Outcome::Remembered(_) | Outcome::OutOfTime => {}
            }
            if !notes.is_empty() {
                write!(
                    f,
                    "\n  k{kernel} {kind} {dtype}{extents:?} by {depth}: {}",
                    notes.join("; ")
                )?;
            }
        }
        Ok(())
    }
}
