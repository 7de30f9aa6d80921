//! Quantising a graph: its weights always, and the activations of its convolutions if there is data.
//!
//! A *layer* is a product, a convolution or a lookup whose one operand is fixed. A [`Selection`] lists
//! the layers and says how each one's matrix is stored. Its caller runs the calibration, since
//! nothing in this crate can run a graph quickly.

mod activations;
mod emit;
mod encode;
mod keep;
mod layers;
mod matrix;
mod norms;
mod ranges;
mod widths;

use rayon::prelude::*;
use tenfuse_ir::{Builder, DType, Graph, Result, Source, Tensor, Value, ensure};

use self::activations::Activations;
pub use self::emit::{Label, Quantizer};
use self::encode::{Format, encode};
use self::keep::Keep;
use self::layers::{Layer, Layers, Role, SHORTEST_ROW, adopt_defaults, find_layers};
use self::matrix::Matrix;
use self::norms::fold_batch_norms;
use self::ranges::Histogram;
use self::widths::choose_formats;

/// How to quantise.
#[derive(Clone, Copy)]
pub struct Settings {
    /// The bits that most weights get: 4 or 8.
    pub bits: usize,
    /// The weights in a block, a multiple of 32, if the user has chosen.
    pub block: Option<usize>,
    /// Whether there are samples to calibrate on.
    pub is_calibrated: bool,
    /// Whether weights with a scale for each row use all eight bits.
    pub has_full_range: bool,
}

/// What is to be quantised in a graph, and what calibration has seen so far.
pub struct Selection {
    graph: Graph,
    keep: Keep,
    /// The layers of each of the graph's [`parts`].
    layers: Vec<Layers>,
    /// The distinct matrices, which layers refer to by position.
    matrices: Vec<Matrix>,
    formats: Vec<Format>,
    activations: Activations,
    /// One for each of the activations' points.
    histograms: Vec<Histogram>,
}

impl Selection {
    /// Finds the layers that no pattern in `keep` names.
    pub fn new(graph: &Graph, settings: Settings, keep: &[String]) -> Result<Self> {
        graph.require_specialized()?;
        let keep = Keep::new(graph, keep)?;
        let graph = adopt_defaults(graph, &keep, settings.is_calibrated)?;
        let graph = graph.map_functions(|part| fold_batch_norms(part, &keep))?;
        let (layers, matrices) = find_layers(&graph, &keep, settings.is_calibrated)?;
        let besides = if keep.is_empty() { "" } else { ", besides what is kept" };
        ensure!(
            !matrices.is_empty(),
            Input,
            "the model has nothing to quantise{besides}: no matrix product, convolution or \
             embedding has float weights with {SHORTEST_ROW} or more in a row"
        );
        let formats = choose_formats(&graph, &layers, &matrices, settings);
        let activations = match layers.last() {
            Some(outermost) if settings.is_calibrated => {
                Activations::place(&graph, outermost, &keep)
            }
            _ => Activations::default(),
        };
        let histograms = activations.points.iter().map(|_| Histogram::new()).collect();
        Ok(Self { graph, keep, layers, matrices, formats, activations, histograms })
    }

    /// The graph to run on each sample, for [`Selection::observe`].
    pub fn probe(&self) -> Result<Graph> {
        let mut b = Builder::from(self.graph.clone());
        b.take_outputs();
        for &point in &self.activations.points {
            let wide = b.cast(point, DType::F32)?;
            b.output(&point.to_string(), wide)?;
        }
        b.finish()
    }

    /// Records the outputs of the [`Selection::probe`].
    pub fn observe(&mut self, outputs: &[&Tensor]) -> Result<()> {
        let seen = self.histograms.par_iter_mut().zip(outputs);
        seen.try_for_each(|(histogram, x)| x.values().map(|values| histogram.add(&values)))?;
        for (histogram, &point) in self.histograms.iter().zip(&self.activations.points) {
            let origin = &self.graph[point].origin;
            ensure!(histogram.is_finite(), Input, "{origin} gives a NaN or an infinity");
        }
        Ok(())
    }

    /// How many weights there are to encode.
    pub fn weight_count(&self) -> usize {
        self.matrices.iter().map(Matrix::len).sum()
    }

    /// Chooses every code and scale. `advance` hears how many more weights are done, and may fail.
    pub fn encode(self, advance: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<Quantizer> {
        let each = self.matrices.par_iter().zip(&self.formats);
        let stored = each.map(|(matrix, &format)| encode(matrix, format, advance));
        let stored = stored.collect::<Result<_>>()?;
        let codings = self.histograms.par_iter().map(Histogram::coding).collect();
        Ok(Quantizer { selection: self, stored, codings })
    }
}

/// A graph's functions and then the graph itself, in the order of [`Graph::map_functions`].
fn parts(graph: &Graph) -> impl Iterator<Item = &Graph> {
    graph.functions().values().chain([graph])
}

/// The source node that a value comes from.
fn source_of(graph: &Graph, value: Value) -> Option<&Source> {
    graph[value].origin.sources().first()
}
