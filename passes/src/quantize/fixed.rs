//! Values that depend on no input, such as a weight that is sliced, joined or scaled.

use std::collections::BTreeSet;

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use tenfuse_ir::{Graph, Op, Result, Tensor, Value, interp};

/// Whether each value has a known shape and is computed from constants and weights alone.
pub(super) fn fixed_values(graph: &Graph) -> SecondaryMap<Value, bool> {
    let mut fixed = SecondaryMap::new();
    for (value, node) in graph.nodes() {
        let has_fixed_sizes = || node.op.clone().sizes_mut().iter().all(|x| x.as_const().is_some());
        fixed[value] = !matches!(node.op, Op::Input(_))
            && !node.op.is_barrier()
            && node.inputs.iter().all(|&input| fixed[input])
            && node.ty.static_shape().is_some()
            && has_fixed_sizes();
    }
    fixed
}

/// A value and all that it is computed from, each after its operands.
pub(super) fn ancestry(graph: &Graph, value: Value) -> BTreeSet<Value> {
    let (mut found, mut pending) = (BTreeSet::from([value]), vec![value]);
    while let Some(next) = pending.pop() {
        pending.extend(graph[next].inputs.iter().filter(|&&input| found.insert(input)));
    }
    found
}

/// The elements of a fixed value.
pub(super) fn evaluate(graph: &Graph, value: Value) -> Result<Tensor> {
    let mut known = FxHashMap::<Value, Tensor>::default();
    for step in ancestry(graph, value) {
        let node = &graph[step];
        let operands: Vec<&Tensor> = node.inputs.iter().map(|input| &known[input]).collect();
        let result = interp::evaluate(&node.op, &node.ty, &operands);
        known.insert(step, result.map_err(|error| error.at(&node.origin))?);
    }
    Ok(known[&value].clone())
}

/// The value beneath any views and casts.
pub(super) fn beneath(graph: &Graph, mut value: Value) -> Value {
    while graph[value].op.is_view() || matches!(graph[value].op, Op::Cast(_)) {
        value = graph[value].inputs[0];
    }
    value
}
