//! Quantising graphs.

use pyo3::prelude::*;
use tenfuse::{LayerLoss, QuantizeOptions, Scheme};

use crate::arrays::{Given, borrow};
use crate::errors::detached;
use crate::graph::Graph;
use crate::interrupt::{Terms, interruptible};
use crate::options::Options;

/// A layer's node, operator, weight, bits and error.
type Layer = (String, String, String, usize, f64);
/// The outputs' errors, the layers, and both as text.
type Losses = (Vec<(String, f64)>, Vec<Layer>, String);

/// A scheme with its options.
#[pyclass(frozen, module = "tenfuse._native")]
pub(crate) struct Quantization(Scheme, QuantizeOptions);

#[pymethods]
impl Quantization {
    #[new]
    fn new(
        py: Python<'_>,
        scheme: &str,
        calibration: Option<Vec<Vec<Given<'_>>>>,
        keep: Vec<String>,
        format: (Option<usize>, bool),
        threads: Option<usize>,
        progress: bool,
    ) -> PyResult<Self> {
        let mut options = QuantizeOptions::new().progress(progress);
        if let Some(samples) = calibration {
            let samples: Vec<_> = samples.into_iter().map(borrow).collect::<PyResult<_>>()?;
            options = options.calibration(samples);
        }
        let (block_size, full_range) = format;
        let options = block_size.into_iter().fold(options, QuantizeOptions::block_size);
        let options = options.full_range(full_range);
        let options = threads.into_iter().fold(options, QuantizeOptions::threads);
        let options = keep.iter().fold(options, |options, pattern| options.keep(pattern));
        Ok(Self(detached(py, || scheme.parse())?, options))
    }

    fn apply(&self, py: Python<'_>, graph: &Graph, terms: Terms) -> PyResult<Graph> {
        interruptible(py, terms, |run| {
            tenfuse::quantize_with(&graph.0, self.0, &self.1.clone().run_options(run)).map(Graph)
        })
    }

    fn check(
        &self,
        py: Python<'_>,
        graph: &Graph,
        inputs: Vec<Given<'_>>,
        options: &Options,
        terms: Terms,
    ) -> PyResult<Losses> {
        let inputs = borrow(inputs)?;
        let losses = interruptible(py, terms, |run| {
            let quantizing = self.1.clone().run_options(run);
            tenfuse::check_quantized(&graph.0, self.0, &quantizing, &inputs, &options.0)
        })?;
        let (text, layers) = (losses.to_string(), losses.layers.into_iter());
        let layers = layers
            .map(|LayerLoss { node, op, weight, bits, error, .. }| (node, op, weight, bits, error));
        Ok((losses.errors, layers.collect(), text))
    }
}
