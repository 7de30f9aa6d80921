//! Values that depend on no input, such as a weight that is sliced, joined or scaled.

use std::collections::BTreeSet;

use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashMap;
use tenfuse_ir::{Builder, DType, Graph, Op, Result, Tensor, Value, interp};

/// Whether each value has a known shape and is computed from constants and weights alone.
pub(crate) fn fixed_values(graph: &Graph) -> SecondaryMap<Value, bool> {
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
pub(crate) fn ancestry(graph: &Graph, value: Value) -> BTreeSet<Value> {
    let (mut found, mut pending) = (BTreeSet::from([value]), vec![value]);
    while let Some(next) = pending.pop() {
        pending.extend(graph[next].inputs.iter().filter(|&&input| found.insert(input)));
    }
    found
}

/// The elements of a fixed value.
pub(crate) fn evaluate(graph: &Graph, value: Value) -> Result<Tensor> {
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
pub(crate) fn beneath(graph: &Graph, mut value: Value) -> Value {
    while graph[value].op.is_view() || matches!(graph[value].op, Op::Cast(_)) {
        value = graph[value].inputs[0];
    }
    value
}

/// A value that has a matrix's elements in row-major order, or those of its transpose.
#[derive(Clone, Copy)]
pub(crate) struct Weights {
    pub value: Value,
    pub rows: usize,
    pub depth: usize,
    pub is_transposed: bool,
}

impl Weights {
    /// The value as `[rows, depth]`.
    pub fn matrix(&self, b: &mut Builder) -> Result<Value> {
        if !self.is_transposed {
            return b.reshape(self.value, &[self.rows.into(), self.depth.into()]);
        }
        let stored = b.reshape(self.value, &[self.depth.into(), self.rows.into()])?;
        b.transpose(stored)
    }
}

/// Looks beneath the casts, transposes and batch axes of an operand, so that its weights are read
/// where they lie. There is no matrix if the batch has several.
pub(crate) fn matrix_beneath(
    graph: &Graph,
    mut value: Value,
    mut is_transposed: bool,
) -> Option<Weights> {
    let last_two = |value: Value| graph.shape(value).last_chunk::<2>();
    let [rows, columns] = last_two(value)?;
    let (rows, depth) = if is_transposed { (columns, rows) } else { (rows, columns) };
    let (rows, depth) = (rows.as_usize()?, depth.as_usize()?);
    while let [operand] = graph[value].inputs[..] {
        let rank = graph[value].ty.rank();
        match &graph[value].op {
            Op::Cast(_) if is_narrowable(graph.dtype(operand)) => {}
            Op::Reshape(_) | Op::Broadcast(_) if last_two(operand) == last_two(value) => {}
            Op::Permute(order) if order.ends_with(&[rank - 1, rank - 2]) => is_transposed ^= true,
            _ => break,
        }
        value = operand;
    }
    let is_single = graph[value].ty.count().as_usize() == rows.checked_mul(depth);
    is_single.then_some(Weights { value, rows, depth, is_transposed })
}

pub(crate) fn is_narrowable(dtype: DType) -> bool {
    dtype == DType::F32 || dtype.is_half()
}
