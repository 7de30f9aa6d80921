//! Low-rank adapters.

mod peft;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tenfuse_ir::{DType, Error, Graph, Result, Tensor, ensure};
use tenfuse_nn::layers::Init;
use tenfuse_passes::lora::{Adaptable, Adapter, Candidate, adapters, merge};
use tenfuse_passes::{NamePattern, no_such};

pub use self::peft::{load_lora, save_lora};
use crate::load::reading;

/// The size and the strength of new adapters. The defaults are a rank of 8 and an alpha of 16.
#[derive(Clone, Debug)]
pub struct LoraOptions {
    rank: usize,
    alpha: f64,
    dropout: f64,
    seed: u64,
}

impl Default for LoraOptions {
    fn default() -> Self {
        Self { rank: 8, alpha: 16.0, dropout: 0.0, seed: 0 }
    }
}

impl LoraOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the rank of each adapter.
    #[must_use]
    pub fn rank(self, rank: usize) -> Self {
        Self { rank, ..self }
    }

    /// Multiplies each adapter's term by this over the rank.
    #[must_use]
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Drops this share of each adapter's input in training.
    #[must_use]
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Seeds the first values.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// As in PEFT, B starts as zeros, so that the model's answers start as they were.
    fn adapter(&self, layer: &Candidate) -> Result<Adapter> {
        let Self { rank, alpha, dropout, seed } = *self;
        let seed = seed.rotate_left(32) ^ u64::from(crc32fast::hash(layer.module.as_bytes()));
        let [inputs, outputs] = layer.widths();
        let bound = (inputs as f64).sqrt().recip();
        let factors = [
            Init::Uniform(bound).tensor(&[rank, inputs], seed)?,
            Tensor::from_fill(DType::F32, &[outputs, rank], |_| Ok(()))?,
        ];
        Ok(Adapter { factors, scale: alpha / rank as f64, dropout })
    }
}

/// The graph with a low-rank adapter beside each matrix that a target names, quantised or not. Only the
/// adapters are then trainable.
///
/// A target is a pattern for a weight, a node or a module, such as `*.mlp.*`, or the end of a module's
/// path, such as `q_proj`. One that fits no product with a fixed matrix is an error.
pub fn lora(graph: &Graph, targets: &[impl AsRef<str>], options: &LoraOptions) -> Result<Graph> {
    let LoraOptions { rank, alpha, dropout, .. } = *options;
    ensure!(rank > 0, Input, "an adapter's rank must be at least 1");
    ensure!(alpha.is_finite(), Input, "an adapter's alpha must be finite, not {alpha}");
    ensure!((0.0..1.0).contains(&dropout), Input, "an adapter cannot drop a share of {dropout}");
    ensure!(!targets.is_empty(), Input, "name at least one layer to adapt, such as 'q_proj'");
    let (targets, options) =
        (Vec::from_iter(targets.iter().map(|x| x.as_ref().to_owned())), options.clone());
    adapted(graph, move |graph| {
        let (model, mut chosen) = (Adaptable::new(graph)?, BTreeMap::new());
        for target in &targets {
            let (pattern, end) = (NamePattern::new(target), format!(".{target}"));
            let fits = |layer: &&Candidate| {
                let mut names = layer.names.iter().chain([&layer.module]);
                layer.module.ends_with(&end)
                    || names.any(|name| name == target || pattern.means(name))
            };
            let mut layers = model.layers.iter().filter(fits).peekable();
            layers.peek().ok_or_else(|| no_layer(&model, target))?;
            for layer in layers {
                chosen.insert(layer.module.clone(), options.adapter(layer)?);
            }
        }
        model.adapt(&chosen)
    })
}

fn no_layer(model: &Adaptable, wanted: &str) -> Error {
    let modules = BTreeSet::from_iter(model.layers.iter().map(|layer| layer.module.as_str()));
    no_such("linear layer", wanted, modules.into_iter())
}

fn adapted(
    graph: &Graph,
    change: impl Fn(&Graph) -> Result<Graph> + Send + Sync + 'static,
) -> Result<Graph> {
    graph.require_specialized()?;
    ensure!(adapters(graph).is_empty(), Input, "the model has adapters already; merge them first");
    reading(graph, || graph.changed(Arc::new(change)))
}

fn require_adapters(graph: &Graph) -> Result<BTreeMap<&str, Adapter>> {
    let found = adapters(graph);
    ensure!(!found.is_empty(), Input, "the model has no adapters");
    Ok(found)
}

/// The graph with each adapter added into its matrix, which then costs nothing to run. A quantised
/// matrix becomes a float one, so quantise the result again.
pub fn merge_lora(graph: &Graph) -> Result<Graph> {
    require_adapters(graph)?;
    reading(graph, || graph.changed(Arc::new(merge)))
}
