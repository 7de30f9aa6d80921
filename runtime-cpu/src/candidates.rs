//! The other ways to run a contraction, which tuning times against the routines' own estimates.
//!
//! A candidate leans on those estimates and does not replace them: it doubles a block, say. So each
//! is right at any size, and reads the same packed weights. Like the estimates, one that changes the
//! order of a sum does so without regard to the threads.

use std::fmt;

use tenfuse_ir::kernel::{Anchor, Coding, Conv, Kernel};

/// A power of two to multiply an estimate by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Scale(i8);

impl Scale {
    /// Scales a count, and leaves at least 1.
    pub fn of(self, count: usize) -> usize {
        let factor = 1 << self.0.unsigned_abs();
        if self.0 < 0 { count.div_ceil(factor) } else { count.saturating_mul(factor) }
    }
}

/// How to compute a convolution in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    /// Any but Winograd's.
    Plain,
    Winograd2,
    Winograd4,
    WinogradLines,
    /// For a depthwise filter: reading the input where it lies, or from copied patches.
    InPlace,
    Patches,
}

/// A departure from the routines' estimates. The default makes none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Candidate {
    pub(crate) algorithm: Option<Algorithm>,
    /// The rows, tiles or queries of a task.
    pub(crate) rows: Scale,
    /// The block that is meant to stay in cache.
    pub(crate) block: Scale,
    /// The terms that are summed at a time.
    pub(crate) depth: Scale,
    /// The number of tasks.
    tasks: Scale,
    /// Whether threads divide the work along the other direction.
    pub(crate) crosswise: bool,
    /// Whether the left operand is copied, even if it could be read in place.
    pub(crate) copies: bool,
}

impl Candidate {
    /// The candidates for a kernel, the likeliest first.
    pub fn all(kernel: &Kernel) -> Vec<Self> {
        let plain = Self::default();
        let mut all = match &kernel.anchor {
            Some(Anchor::MatMul(matmul)) => match matmul.coding.as_deref() {
                None => plain.with_depths(),
                Some(Coding::Integers { .. }) => plain.with_blocks(),
                Some(_) => Vec::from_iter([-1, 1].map(|by| Self { block: Scale(by), ..plain })),
            },
            Some(Anchor::Conv(conv)) if conv.coding.is_some() => plain.with_blocks(),
            Some(Anchor::Conv(conv)) => Self::of_conv(conv),
            Some(Anchor::Attention(_)) => {
                Vec::from_iter([-1, -2].map(|by| Self { rows: Scale(by), ..plain }))
            }
            _ => return Vec::new(),
        };
        all.extend([-2, -1, 1].map(|by| Self { tasks: Scale(by), ..plain }));
        all.retain(|&candidate| candidate != plain);
        all
    }

    fn of_conv(conv: &Conv) -> Vec<Self> {
        let by = |algorithm| Self { algorithm: Some(algorithm), ..Self::default() };
        if conv.groups > 1 && conv.channels == conv.groups as i64 {
            let blocks = |it| [0, -2, -1, 1].map(|scale| Self { block: Scale(scale), ..by(it) });
            return [Algorithm::InPlace, Algorithm::Patches].map(blocks).concat();
        }
        let mut all = Vec::new();
        if conv.groups == 1 && conv.strides[1] == 1 && conv.window[1] != 1 {
            all.extend([Algorithm::Plain, Algorithm::WinogradLines].map(by));
            if conv.strides[0] == 1 && conv.window.iter().all(|taps| *taps == 3) {
                for tiled in [Algorithm::Winograd2, Algorithm::Winograd4].map(by) {
                    all.extend([tiled, Self { crosswise: true, ..tiled }]);
                }
            }
        }
        all.extend(Self::default().with_depths());
        all
    }

    /// This one with each size of task and of block.
    fn with_blocks(self) -> Vec<Self> {
        let scales = [0, 1, -1].map(Scale);
        scales.map(|rows| scales.map(|block| Self { rows, block, ..self })).concat()
    }

    /// The same at several depths, and the other ways to lay a product out.
    fn with_depths(self) -> Vec<Self> {
        let mut all = vec![Self { crosswise: true, ..self }, Self { copies: true, ..self }];
        all.push(Self { crosswise: true, tasks: Scale(-2), ..self });
        all.extend([0, -1, 1].map(|by| Self { depth: Scale(by), ..self }.with_blocks()).concat());
        all
    }

    /// Adjusts the tasks that a job is thought to be worth.
    pub(crate) fn tasks(self, threads: usize, estimate: usize) -> usize {
        if threads == 1 { 1 } else { self.tasks.of(estimate) }
    }
}

/// Its name, such as `winograd-4 crosswise` or `rows*2 depth/2`.
impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { algorithm, rows, block, depth, tasks, crosswise, copies } = *self;
        let mut words = Vec::from_iter(algorithm.map(|algorithm| {
            String::from(match algorithm {
                Algorithm::Plain => "plain",
                Algorithm::Winograd2 => "winograd-2",
                Algorithm::Winograd4 => "winograd-4",
                Algorithm::WinogradLines => "winograd-lines",
                Algorithm::InPlace => "in-place",
                Algorithm::Patches => "patches",
            })
        }));
        let scales = [("rows", rows), ("block", block), ("depth", depth), ("tasks", tasks)];
        for (name, Scale(by)) in scales.into_iter().filter(|(_, scale)| scale.0 != 0) {
            words.push(format!("{name}{}{}", if by < 0 { '/' } else { '*' }, 1 << by.abs()));
        }
        words.extend(crosswise.then(|| "crosswise".into()));
        words.extend(copies.then(|| "copied".into()));
        f.write_str(&words.join(" "))
    }
}
