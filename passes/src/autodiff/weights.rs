//! Giving each named weight a single node.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_ir::graph::Lineage;
use tenfuse_ir::{Builder, Graph, Op, Origin, Result, Tensor, Value, ensure};

use crate::rewrite::rewrite_into;

fn all_weights(graph: &Graph) -> impl Iterator<Item = (&Arc<str>, &Tensor)> {
    let graphs = [graph].into_iter().chain(graph.functions().values());
    graphs.flat_map(Graph::nodes).filter_map(|(_, node)| match &node.op {
        Op::Weight { name, tensor, .. } => Some((name, tensor)),
        _ => None,
    })
}

/// The weights that training changes unless it is told otherwise.
pub fn trainable_weights(graph: &Graph) -> FxHashSet<&Arc<str>> {
    let graphs = [graph].into_iter().chain(graph.functions().values());
    let names = graphs.flat_map(Graph::nodes).filter_map(|(_, node)| match &node.op {
        Op::Weight { name, trainable: true, .. } => Some(name),
        _ => None,
    });
    names.collect()
}

/// Where each weight came from.
pub fn lineages(graph: &Graph) -> FxHashMap<&str, &Lineage> {
    let graphs = [graph].into_iter().chain(graph.functions().values());
    let lineages = graphs.flat_map(Graph::nodes).filter_map(|(_, node)| match &node.op {
        Op::Weight { name, lineage, .. } => Some((&**name, lineage)),
        _ => None,
    });
    lineages.collect()
}

/// Gives each of these weights one node, in the outermost graph. Those that functions read become
/// their last arguments.
///
/// ```text
/// y = call f, x; f(x) = x * weight w   =>   w = weight; y = call f, x, w; f(x, w) = x * w
/// ```
pub fn lift_weights(graph: &Graph, chosen: &[(Arc<str>, Tensor)]) -> Result<Graph> {
    let tensors: FxHashMap<_, _> = chosen.iter().map(|(name, tensor)| (name, tensor)).collect();
    for (name, tensor) in all_weights(graph) {
        let same = tensors.get(name).is_none_or(|&first| first == tensor);
        ensure!(same, Input, "the model has two different weights that are both '{name}'");
    }
    let nested: FxHashSet<_> =
        graph.functions().values().flat_map(all_weights).map(|(name, _)| name).collect();
    let mut seen = FxHashSet::default();
    let distinct: Vec<_> = chosen.iter().filter(|(name, _)| seen.insert(name)).collect();
    let passed: Vec<_> = distinct.iter().filter(|(name, _)| nested.contains(name)).collect();

    let (trainable, lineages) = (trainable_weights(graph), lineages(graph));

    graph.map_functions(|function| {
        let mut b = Builder::like(function)?;
        let mut nodes = FxHashMap::<&Arc<str>, Value>::default();
        let is_outermost = std::ptr::eq(function, graph);
        for (name, tensor) in &distinct {
            b.set_origin(Origin::new(name, "Weight"));
            if is_outermost {
                let lineage = lineages.get(&**name).copied().cloned().unwrap_or_default();
                let weight = Op::weight_with(
                    name.clone(),
                    tensor.clone(),
                    trainable.contains(name),
                    lineage,
                );
                nodes.insert(name, b.add(weight, &[])?);
            } else if nested.contains(name) {
                nodes.insert(name, b.input(&format!("weight {name}"), tensor.ty(), None)?);
            }
        }
        rewrite_into(b, function, |b, site| match &site.node.op {
            Op::Weight { name, .. } => Ok(nodes.get(name).copied()),
            Op::Control(..) => {
                let weights = passed.iter().map(|(name, _)| nodes[name]);
                let operands: Vec<Value> = site.inputs.iter().copied().chain(weights).collect();
                Ok(Some(b.copy(site.node, &operands)))
            }
            _ => Ok(None),
        })
    })
}
