//! Reducing a window one axis at a time.

use tenfuse_ir::{Builder, Graph, Op, ReduceOp, Result, Value};

use crate::rewrite::rewrite;
use crate::views::typical;

/// What storing an element and reading it again costs, where combining one costs 1.
const STORED: i64 = 4;

/// Lets overlapping windows share the totals of their columns.
///
/// ```text
/// y = max (window (window x, rows), columns), [4, 5]
///     =>   y = max (window (max (window x, rows), [4]), columns), [5]
/// ```
pub(crate) fn separate_windows(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| match &site.node.op {
        // Partial products may overflow, and partial sums of halves would be rounded.
        Op::Reduce(ReduceOp::Prod, _) => Ok(None),
        Op::Reduce(ReduceOp::Sum, _) if site.node.ty.dtype.is_half() => Ok(None),
        Op::Reduce(op, axes) => separated(b, *op, site.inputs[0], axes),
        _ => Ok(None),
    })
}

fn separated(b: &mut Builder, op: ReduceOp, x: Value, axes: &[usize]) -> Result<Option<Value>> {
    let (Op::Window(spec), Some((&last, others))) = (b[x].op.clone(), axes.split_last()) else {
        return Ok(None);
    };
    let source = b[x].inputs[0];
    if last != b[source].ty.rank() || others.contains(&spec.axis) {
        return Ok(None);
    }
    let size = |value: Value, axis: usize| typical(&b.shape(value)[axis]);
    let column = others.iter().map(|&axis| size(x, axis)).fold(1, i64::saturating_mul);
    let taps = size(x, spec.axis).saturating_mul(size(x, last));
    let apart = size(source, spec.axis).saturating_mul(column.saturating_add(2 * STORED));
    if apart.saturating_add(taps) >= taps.saturating_mul(column) {
        return Ok(None);
    }
    let columns =
        separated(b, op, source, others)?.map_or_else(|| b.reduce(op, source, others), Ok)?;
    let windows = b.add(Op::Window(spec), &[columns])?;
    b.reduce(op, windows, &[last]).map(Some)
}
