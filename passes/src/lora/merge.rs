//! Adding adapters into the weights that they adapt.

use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Lineage;
use tenfuse_ir::{Builder, Composite, DType, Graph, Op, Result, Tensor, Value, error};

use super::layer::Layer;
use super::{Adapter, term_of};
use crate::fixed::{Weights, evaluate, fixed_values, matrix_beneath};
use crate::rewrite::rewrite;
use crate::simplify::dead_code;

/// Marks a merged weight until it is known whether anything else still reads the original.
const MERGED: &str = ".merged";

/// A graph with no adapters, whose parameters are trainable again. A merged weight keeps its name and
/// layout, unless it was quantised or computed, or something else reads it too. It is then a float
/// weight that is named after its module.
pub fn merge(graph: &Graph) -> Result<Graph> {
    let mut merged = FxHashMap::<String, (Op, Option<Op>)>::default();
    let graph = graph.map_functions(|function| {
        let fixed = fixed_values(function);
        dead_code(&rewrite(function, |b, site| {
            let Some((module, adapter)) = term_of(function, site.value) else { return Ok(None) };
            let layer = Layer::of(function, site.node.inputs[0], &|value| fixed[value]);
            let unfit =
                || error!(Unsupported, "the adapter of '{module}' is beside no fixed matrix");
            let is_left = layer.ok_or_else(unfit)?.is_left;
            let (mut operands, at) = (as_floats(b, site.inputs[0])?, usize::from(!is_left));
            let mut weights = matrix_beneath(b, operands[at], !is_left).ok_or_else(unfit)?;
            let name = format!("{module}{MERGED}");
            if !merged.contains_key(&name) {
                let sum = add(&evaluate(b, weights.value)?, &weights, &adapter)?;
                let original =
                    Some(b[weights.value].op.clone()).filter(|op| matches!(op, Op::Weight { .. }));
                merged.insert(name.clone(), (Op::weight(name.clone(), sum, true), original));
            }
            weights.value = b.add(merged[&name].0.clone(), &[])?;
            let (matrix, ty) = (weights.matrix(b)?, b[operands[at]].ty.clone());
            let matrix = if is_left { matrix } else { b.transpose(matrix)? };
            let matrix = b.cast(matrix, ty.dtype)?;
            operands[at] = b.broadcast_to(matrix, &ty.shape)?;
            b.add(Op::Dot, &operands).map(Some)
        })?)
    })?;

    let mut taken = FxHashSet::from_iter(graph.weight_views().into_iter().map(|(name, _)| name));
    let mut modules = Vec::from_iter(&merged);
    modules.sort_unstable_by_key(|(name, _)| *name);
    let names = modules.into_iter().filter_map(|(marked, (_, original))| {
        let own = (format!("{}.weight", marked.strip_suffix(MERGED)?).into(), Lineage::default());
        let original = original.iter().filter_map(|op| match op {
            Op::Weight { name, lineage, .. } => Some((name.clone(), lineage.clone())),
            _ => None,
        });
        Some((marked.as_str(), original.chain([own]).find(|(name, _)| taken.insert(name.clone()))?))
    });
    let names: FxHashMap<&str, _> = names.collect();
    graph.map_functions(|function| {
        rewrite(function, |b, site| {
            let Op::Weight { name, tensor, lineage, .. } = &site.node.op else { return Ok(None) };
            let (name, lineage) =
                names.get(&**name).cloned().unwrap_or((name.clone(), lineage.clone()));
            let trainable =
                !lineage.buffer && tensor.dtype().is_float() && !tensor.shape().is_empty();
            b.add(Op::weight_with(name, tensor.clone(), trainable, lineage), &[]).map(Some)
        })
    })
}

/// The operands of a product, with any codes decoded.
fn as_floats(b: &mut Builder, mut product: Value) -> Result<[Value; 2]> {
    let node = b[product].clone();
    if let Op::Composite(coded) = &node.op
        && let Some(spec) = coded.blocks()
    {
        product = Composite::CodedDot(spec.rounding(false)).expand(b, &node.inputs)?;
    }
    Ok([0, 1].map(|position| b[product].inputs[position]))
}

/// `stored + scale * B A`, in the type and the layout of `stored`, whose rows may be longer than A's.
fn add(stored: &Tensor, weights: &Weights, adapter: &Adapter) -> Result<Tensor> {
    let [first, second, sums] =
        [&adapter.factors[0], &adapter.factors[1], stored].map(|x| x.cast(DType::F64));
    let (first, second, sums) = (first?, second?, sums?);
    let (rank, inputs) = (first.shape()[0], first.shape()[1]);
    let (first, second) = (first.values::<f64>()?, second.values::<f64>()?);
    let (mut sums, Weights { rows, depth, is_transposed, .. }) =
        (sums.values::<f64>()?.into_owned(), *weights);
    sums.par_iter_mut().enumerate().for_each(|(at, sum)| {
        let (row, column) =
            if is_transposed { (at % rows, at / rows) } else { (at / depth, at % depth) };
        if column < inputs {
            let terms = (0..rank).map(|r| second[row * rank + r] * first[r * inputs + column]);
            *sum += adapter.scale * terms.sum::<f64>();
        }
    });
    Tensor::new(stored.shape(), sums)?.cast(stored.dtype())
}
