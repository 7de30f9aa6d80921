//! Low-rank adapters: a product `x W` gains the term `scale * x A' B'`, and only A and B are trained.

mod layer;
mod merge;
mod names;
mod unround;

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tenfuse_ir::{BinaryOp, Builder, Composite, Graph, Op, Real, Result, Tensor, Value};

pub use self::merge::merge;
pub use self::names::Candidate;
use self::unround::unround;
use crate::fixed::beneath;
use crate::pattern::Pattern;
use crate::rewrite::rewrite;
use crate::training::defaults_to_weights;

/// What follows a module's path in the names of A and B, as in PEFT.
pub const SUFFIXES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// The values of one adapter.
#[derive(Clone)]
pub struct Adapter {
    /// A, which is `[rank, inputs]`, and B, which is `[outputs, rank]`.
    pub factors: [Tensor; 2],
    /// What their product is multiplied by.
    pub scale: f64,
    /// The share of its input that is dropped in training.
    pub dropout: f64,
}

/// A graph that is ready for adapters.
pub struct Adaptable {
    graph: Graph,
    /// Each use of each of its layers.
    pub layers: Vec<Candidate>,
}

/// The functions of a graph and then itself, in the order of [`Graph::map_functions`].
fn parts(graph: &Graph) -> Vec<&Graph> {
    graph.functions().values().chain([graph]).collect()
}

impl Adaptable {
    /// Finds the layers.
    pub fn new(graph: &Graph) -> Result<Self> {
        let graph = defaults_to_weights(graph, &|input| graph[input.value].ty.rank() > 0)?;
        let graph = graph.map_functions(unround)?;
        Ok(Self { layers: names::candidates(&parts(&graph)), graph })
    }

    /// The graph with an adapter for each of these modules. No other weight stays trainable.
    pub fn adapt(&self, adapters: &BTreeMap<String, Adapter>) -> Result<Graph> {
        let layers = FxHashMap::from_iter(self.layers.iter().map(|layer| (layer.place, layer)));
        let mut positions = 0..;
        self.graph.map_functions(|function| {
            let part = positions.next().unwrap_or_default();
            rewrite(function, |b, site| {
                if let Op::Weight { name, tensor, lineage, .. } = &site.node.op {
                    let frozen =
                        Op::weight_with(name.clone(), tensor.clone(), false, lineage.clone());
                    return b.add(frozen, &[]).map(Some);
                }
                let found = layers
                    .get(&(part, site.value))
                    .and_then(|it| Some((it, adapters.get(&it.module)?)));
                let Some((Candidate { module, layer, .. }, adapter)) = found else {
                    return Ok(None);
                };
                let y = b.copy(site.node, site.inputs);
                add_term(b, [site.copy_of(layer.x), y], layer.is_left, module, adapter).map(Some)
            })
        })
    }
}

fn add_term(
    b: &mut Builder,
    [x, y]: [Value; 2],
    is_left: bool,
    module: &str,
    adapter: &Adapter,
) -> Result<Value> {
    let (dtype, wide) = (b.dtype(y), b.dtype(y).computed());
    let mut term = if is_left { b.transpose(x)? } else { x };
    term = b.cast(term, wide)?;
    if adapter.dropout > 0.0 {
        term = b.composite(Composite::Dropout(Real(adapter.dropout)), &[term])?;
    }
    for (suffix, factor) in SUFFIXES.iter().zip(&adapter.factors) {
        let weight =
            b.add(Op::weight(format!("{module}{suffix}"), factor.cast(wide)?, true), &[])?;
        let weight = b.transpose(weight)?;
        term = b.matmul(term, weight)?;
    }
    term = b.binary_with(BinaryOp::Mul, term, adapter.scale)?;
    term = if is_left { b.transpose(term)? } else { term };
    term = b.cast(term, dtype)?;
    b.binary(BinaryOp::Add, y, term)
}

/// The module and the adapter whose term a value is the sum with, if [`add_term`] made it.
fn term_of(graph: &Graph, sum: Value) -> Option<(&str, Adapter)> {
    let (_, term) = graph.binary_of(sum, BinaryOp::Add)?;
    let (mut product, scale) = graph.with_number(beneath(graph, term), BinaryOp::Mul)?;
    let mut factor = |suffix: &str| {
        let dot = Some(&graph[graph.base(product)]).filter(|node| node.op == Op::Dot)?;
        let Op::Weight { name, tensor, .. } = &graph[graph.base(dot.inputs[1])].op else {
            return None;
        };
        product = dot.inputs[0];
        Some((name.strip_suffix(suffix)?, tensor.clone()))
    };
    let ((module, second), (same, first)) = (factor(SUFFIXES[1])?, factor(SUFFIXES[0])?);
    let dropout = match graph[graph.base(product)].op {
        Op::Composite(Composite::Dropout(Real(ratio))) => ratio,
        _ => 0.0,
    };
    (module == same).then_some((module, Adapter { factors: [first, second], scale, dropout }))
}

/// The adapters that a graph has, each with its module.
pub fn adapters(graph: &Graph) -> BTreeMap<&str, Adapter> {
    let parts = parts(graph).into_iter();
    parts.flat_map(|part| part.nodes().filter_map(|(value, _)| term_of(part, value))).collect()
}
