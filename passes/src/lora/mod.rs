//! Low-rank adapters: a product `x W` gains the term `scale * x A' B'`, and only A and B are trained.

mod layer;
mod merge;
mod unround;

use rustc_hash::FxHashMap;
use tenfuse_ir::{BinaryOp, Builder, Composite, Graph, Op, Real, Result, Tensor, Value};

use self::layer::{Layer, Names};
pub use self::merge::merge;
use self::unround::unround;
use crate::fixed::{beneath, fixed_values};
use crate::pattern::Pattern;
use crate::rewrite::rewrite;
use crate::training::defaults_to_weights;

/// What follows a module's path in the names of A and B, as in PEFT.
pub const SUFFIXES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// A layer that could take an adapter.
pub struct Candidate<'a> {
    /// The path of its module, such as `model.layers.0.mlp.up_proj`.
    pub module: &'a str,
    /// The names of its weight and of its node.
    pub names: &'a [&'a str],
    /// The width of what it takes.
    pub inputs: usize,
    /// The width of what it gives.
    pub outputs: usize,
}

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

/// Gives an adapter to each layer for which `choose` has one. No other weight stays trainable. A layer
/// that is used twice is offered twice, under one name.
pub fn adapt(
    graph: &Graph,
    choose: &mut dyn FnMut(&Candidate) -> Result<Option<Adapter>>,
) -> Result<Graph> {
    let graph = defaults_to_weights(graph, &|input| graph[input.value].ty.rank() > 0)?;
    graph.map_functions(|function| {
        let function = &unround(function)?;
        let fixed = fixed_values(function);
        let (names, mut matrices) =
            (Names::new(function, &fixed), FxHashMap::<_, Vec<_>>::default());
        rewrite(function, |b, site| {
            if let Op::Weight { name, tensor, lineage, .. } = &site.node.op {
                let frozen = Op::weight_with(name.clone(), tensor.clone(), false, lineage.clone());
                return b.add(frozen, &[]).map(Some);
            }
            let layer = Layer::of(function, site.value, &|value| fixed[value]);
            let Some((layer, leaf)) = layer.and_then(|x| Some((x, x.leaf(function)?))) else {
                return Ok(None);
            };
            let (mut module, names) = names.of(site.value, leaf);
            // Slices of one weight are different layers.
            let identity = match &function[layer.matrix].op {
                Op::Weight { name, .. } => Ok(name.clone()),
                _ => Err(layer.matrix),
            };
            let known = matrices.entry(module.clone()).or_default();
            let position = known.iter().position(|own| *own == identity).unwrap_or(known.len());
            known.extend((position == known.len()).then_some(identity));
            if position > 0 {
                module = format!("{module}.{position}");
            }
            let Layer { inputs, outputs, .. } = layer;
            let candidate = Candidate { module: &module, names: &names, inputs, outputs };
            let Some(adapter) = choose(&candidate)? else { return Ok(None) };
            let y = b.copy(site.node, site.inputs);
            add_term(b, [site.copy_of(layer.x), y], layer.is_left, &module, &adapter).map(Some)
        })
    })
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
pub fn adapters(graph: &Graph) -> std::collections::BTreeMap<&str, Adapter> {
    let parts = [graph].into_iter().chain(graph.functions().values());
    parts.flat_map(|part| part.nodes().filter_map(|(value, _)| term_of(part, value))).collect()
}
