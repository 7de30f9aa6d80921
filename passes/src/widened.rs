//! Weights that are stored in a half type and used as f32.
//!
//! Such a weight is a cast directly on its constant, beneath any views. The cast is neither folded
//! nor ever stored: a kernel widens what it loads, and a target may pack the narrow elements.

use tenfuse_ir::{Builder, DType, Graph, Op, Result, Tensor, Value};

/// Whether a constant has more than one long axis. Vectors are too small to be worth narrowing, and
/// a bias is cheaper to add in f32.
pub(crate) fn is_table(tensor: &Tensor) -> bool {
    tensor.shape().iter().filter(|&&size| size > 1).count() > 1
}

/// The half-precision constant of which `value` is the cast to f32.
pub(crate) fn widened_constant(graph: &Graph, value: Value) -> Option<&Tensor> {
    let node = &graph[value];
    match (&node.op, &graph[*node.inputs.first()?].op) {
        (Op::Cast(DType::F32), Op::Constant(tensor)) if tensor.dtype().is_half() => Some(tensor),
        _ => None,
    }
}

/// The tensor behind a constant, which may be widened.
pub(crate) fn held(graph: &Graph, value: Value) -> Option<&Tensor> {
    match &graph[value].op {
        Op::Constant(tensor) => Some(tensor),
        _ => widened_constant(graph, value),
    }
}

/// Applies `convert` beneath the views of `value` that `passes` accepts, and those views on top.
pub(crate) fn beneath_views(
    b: &mut Builder,
    mut value: Value,
    passes: impl Fn(&Op) -> bool,
    convert: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let mut views = Vec::new();
    while b[value].op.is_view() && passes(&b[value].op) {
        views.push(b[value].op.clone());
        value = b[value].inputs[0];
    }
    let converted = convert(b, value)?;
    views.into_iter().rev().try_fold(converted, |viewed, view| b.add(view, &[viewed]))
}

/// Casts a view of a constant to f32.
pub(crate) fn widen_constant(b: &mut Builder, value: Value) -> Result<Value> {
    beneath_views(b, value, |_| true, |b, constant| b.cast(constant, DType::F32))
}
