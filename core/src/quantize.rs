//! Quantising a graph.

use std::fmt;
use std::str::FromStr;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use tenfuse_ir::graph::Extras;
use tenfuse_ir::{Error, Graph, Result, RunOptions, Tensor, bail, ensure};
use tenfuse_passes::Precision;
use tenfuse_passes::quantize::{Quantizer, Selection, Settings};

use crate::compile::thread_pool;
use crate::load::reading;
use crate::{CompileOptions, compile};

/// How many bits [`quantize`] gives most weights. It parses from `int8` or `int4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scheme {
    /// Eight bits.
    Int8,
    /// Four bits, and eight for the weights that lose most by that.
    Int4,
}

impl Scheme {
    fn bits(self) -> usize {
        match self {
            Self::Int8 => 8,
            Self::Int4 => 4,
        }
    }
}

impl FromStr for Scheme {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "int8" => Ok(Self::Int8),
            "int4" => Ok(Self::Int4),
            _ => bail!(Input, "there is no quantisation scheme '{name}'; choose int8 or int4"),
        }
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "int{}", self.bits())
    }
}

/// The inputs of one call.
type Sample = Vec<(String, Tensor)>;

/// What [`quantize_with`] does besides rounding every weight that it can.
#[derive(Clone, Debug, Default)]
pub struct QuantizeOptions {
    calibration: Option<Vec<Sample>>,
    keep: Vec<String>,
    block_size: Option<usize>,
    has_full_range: bool,
    threads: Option<usize>,
    shows_progress: bool,
    pub(crate) run: RunOptions,
}

impl QuantizeOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also makes the activations of convolutions 8-bit, over the ranges that they have on these
    /// samples. Each sample is the named inputs of one call.
    #[must_use]
    pub fn calibration<Name: Into<String>>(
        self,
        samples: impl IntoIterator<Item = impl IntoIterator<Item = (Name, Tensor)>>,
    ) -> Self {
        let samples = samples
            .into_iter()
            .map(|sample| sample.into_iter().map(|(name, x)| (name.into(), x)).collect());
        Self { calibration: Some(samples.collect()), ..self }
    }

    /// Exempts the source nodes and weights whose names match a pattern, in which `*` stands for
    /// any text and `?` for any character. Quantising fails if none does.
    #[must_use]
    pub fn keep(mut self, pattern: &str) -> Self {
        self.keep.push(pattern.into());
        self
    }

    /// Gives every product and embedding a scale for each this many weights of a row, which must be
    /// a multiple of 32. Shorter blocks lose less, and take more time and room.
    ///
    /// The default is 32, except for the products of [`Scheme::Int8`] in a model that does not
    /// generate text. Those have one scale for each row.
    #[must_use]
    pub fn block_size(self, weights: usize) -> Self {
        Self { block_size: Some(weights), ..self }
    }

    /// Lets weights that have a scale for each row or filter use all eight bits. By default they use
    /// seven, which x86 processors without VNNI multiply 1.5 times as fast.
    #[must_use]
    pub fn full_range(self, has_full_range: bool) -> Self {
        Self { has_full_range, ..self }
    }

    /// Limits the threads, as [`CompileOptions::threads`] does. The result does not depend on them.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Shows a progress bar, if standard error is a terminal.
    #[must_use]
    pub fn progress(self, shows_progress: bool) -> Self {
        Self { shows_progress, ..self }
    }

    /// Lets a token cancel the work, and limits the calls that calibrate.
    #[must_use]
    pub fn run_options(self, options: &RunOptions) -> Self {
        Self { run: options.clone(), ..self }
    }

    /// A bar that clears itself when it is dropped.
    pub(crate) fn bar(&self, task: &'static str, steps: usize) -> ProgressBar {
        let place = if self.shows_progress {
            ProgressDrawTarget::stderr
        } else {
            ProgressDrawTarget::hidden
        };
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {eta}");
        ProgressBar::with_draw_target(Some(steps as u64), place())
            .with_style(style.expect("the template is valid"))
            .with_message(task)
            .with_finish(ProgressFinish::AndClear)
    }
}

/// The graph with the weights of its products, convolutions and embeddings stored as small
/// integers. It has the same outputs, and runs, saves and compiles like any other.
///
/// Products round their other operand to 8 bits on each call, and multiply integers. Convolutions do
/// so only with [`QuantizeOptions::calibration`]. An input whose default serves as such a weight is
/// no longer an input.
///
/// ```
/// # fn main() -> tenfuse::Result<()> {
/// # let graph = tenfuse::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/encoder.tfir"))?;
/// let small = tenfuse::quantize(&graph, tenfuse::Scheme::Int4)?;
/// assert!(tenfuse::save_to_bytes(&small)?.len() < tenfuse::save_to_bytes(&graph)?.len() / 2);
/// # Ok(())
/// # }
/// ```
pub fn quantize(graph: &Graph, scheme: Scheme) -> Result<Graph> {
    quantize_with(graph, scheme, &QuantizeOptions::new())
}

/// As [`quantize`], with options.
pub fn quantize_with(graph: &Graph, scheme: Scheme, options: &QuantizeOptions) -> Result<Graph> {
    reading(graph, || Ok(with_saved_options(prepare(graph, scheme, options)?.quantized()?, graph)))
}

/// Calibrates, and chooses every code and scale.
pub(crate) fn prepare(
    graph: &Graph,
    scheme: Scheme,
    options: &QuantizeOptions,
) -> Result<Quantizer> {
    let on_cpu = CompileOptions { threads: options.threads, ..CompileOptions::new() }.target("cpu");
    let (pool, samples) = (thread_pool(&on_cpu)?, options.calibration.as_deref());
    let block = options.block_size;
    if let Some(size) = block.filter(|&size| size == 0 || size % 32 != 0) {
        bail!(Input, "the block size must be a positive multiple of 32, not {size}");
    }
    let (is_calibrated, has_full_range) = (samples.is_some(), options.has_full_range);
    let settings = Settings { bits: scheme.bits(), block, is_calibrated, has_full_range };
    let mut selection = pool.install(|| Selection::new(graph, settings, &options.keep))?;
    if let Some(samples) = samples {
        ensure!(
            !samples.is_empty(),
            Input,
            "the calibration data is empty: give at least one sample"
        );
        let (bar, probe) =
            (options.bar("calibrating", samples.len()), compile(&selection.probe()?, &on_cpu)?);
        for (sample, number) in bar.wrap_iter(samples.iter()).zip(1..) {
            let observed = check_sample(sample).and_then(|()| {
                let outputs = probe.run_with(sample, &options.run)?;
                let outputs: Vec<&Tensor> = outputs.iter().map(|(_, tensor)| tensor).collect();
                pool.install(|| selection.observe(&outputs))
            });
            observed.map_err(|error| error.at(format_args!("calibration sample {number}")))?;
        }
    }
    let bar = options.bar("quantising", selection.weight_count());
    let advance = |weights: usize| options.run.check_cancel().map(|()| bar.inc(weights as u64));
    pool.install(|| selection.encode(&advance))
}

fn check_sample(sample: &Sample) -> Result<()> {
    ensure!(sample.iter().any(|(_, x)| !x.is_empty()), Input, "it is empty");
    for (name, tensor) in sample.iter().filter(|(_, tensor)| tensor.dtype().is_float()) {
        let is_finite = tensor.scalars().all(|x| x.to_f64().is_finite());
        ensure!(is_finite, Input, "input '{name}' is not finite: it has a NaN or an infinity");
    }
    Ok(())
}

/// Hands on the options that the original's file held, but not its kernels.
pub(crate) fn with_saved_options(quantized: Graph, original: &Graph) -> Graph {
    let Some(saved) = original.extras() else { return quantized };
    let mut numerics = saved.numerics.clone();
    let remains =
        |name: &String| Precision::new(&quantized, None, std::slice::from_ref(name)).is_ok();
    numerics.kept_in_f32.retain(remains);
    quantized.with_extras(Extras { numerics, ..Extras::default() })
}
