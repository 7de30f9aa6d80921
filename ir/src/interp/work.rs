//! What it takes to evaluate a node, for those who may choose not to.

use crate::{Composite, Graph, Op, Size, Value};

/// About how many elements [`super::evaluate`] reads and writes for a result of `count` elements,
/// with its [`products`]. It is `usize::MAX` if that is too many to count, or not fixed.
pub fn work(graph: &Graph, op: &Op, inputs: &[Value], count: usize) -> usize {
    let read = match op {
        Op::Constant(_) | Op::Weight { .. } | Op::Reshape(_) | Op::Recall => return 0,
        Op::Gather(_) => &inputs[1..],
        _ if op.is_view() => &[],
        _ => inputs,
    };
    let touched: Size = read.iter().map(|&input| graph[input].ty.count()).sum::<Size>() + count;
    let touched = touched.as_usize().unwrap_or(usize::MAX);
    touched.saturating_add(products(graph, op, inputs, count))
}

/// The part of [`work`] that is not in proportion to the operands and the result.
pub fn products(graph: &Graph, op: &Op, inputs: &[Value], count: usize) -> usize {
    let size = |operand: usize, first: usize| &graph.shape(inputs[operand])[first..];
    let last = |operand: usize| size(operand, 0).last().cloned().unwrap_or_default();
    let products = match op {
        Op::Dot
        | Op::Composite(Composite::IntegerDot | Composite::BlockDot(_) | Composite::CodedDot(_)) => {
            last(0) * count
        }
        Op::Conv(spec) | Op::Composite(Composite::IntegerConv(spec)) => {
            let image = size(0, 2).iter().zip(&spec.padding);
            let padded = image.map(|(size, (before, after))| size + before + after);
            let copied: Size = size(0, 0)[..2].iter().cloned().chain(padded).product();
            size(1, 1).iter().product::<Size>() * count + copied
        }
        Op::Composite(Composite::Attention { .. } | Composite::AttentionGradient { .. }) => {
            let (query, key) = (size(0, 0), size(1, 0));
            let rows: Size = query[..query.len() - 1].iter().product();
            rows * &key[key.len() - 2] * (last(0) + last(2))
        }
        Op::Suppress => last(1) * count,
        _ => Size::ZERO,
    };
    products.as_usize().unwrap_or(usize::MAX)
}
