//! Reductions, running sums and selection by rank.

use tenfuse_ops::reversed;

use super::arithmetic::in_reals;
use super::prelude::*;

/// A reduction that keeps its axes.
type Reduction = fn(&mut Builder, Value, &[usize]) -> Result;

/// Reads the axes, which are an operand from opset `since`, for a `reduce` that keeps them.
pub fn reduction(
    b: &mut Builder,
    n: &mut Call,
    since: i64,
    reduce: impl FnOnce(&mut Builder, Value, &[usize]) -> Result,
) -> Result {
    let x = n.operand(0)?;
    let given = n.moved_integers(b, "axes", since, 1)?.unwrap_or_default();
    let axes = match n.flag("noop_with_empty_axes", false)? {
        false if given.is_empty() => (0..rank(b, x)).collect(),
        _ => call::set_of_axes(&given, rank(b, x))?,
    };
    let reduced = reduce(b, x, &axes)?;
    if n.flag("keepdims", true)? { Ok(reduced) } else { without_axes(b, reduced, &axes) }
}

/// A reduction that needs floats.
pub fn of_reals(b: &mut Builder, n: &mut Call, reduce: Reduction) -> Result {
    reduction(b, n, 18, |b, x, axes| in_reals(b, x, |b, x| reduce(b, x, axes)))
}

pub fn plain(b: &mut Builder, n: &mut Call, op: ReduceOp) -> Result {
    let since = if op == ReduceOp::Sum { 13 } else { 18 };
    reduction(b, n, since, |b, x, axes| b.reduce(op, x, axes))
}

/// ArgMax and ArgMin.
pub fn position_of(b: &mut Builder, n: &mut Call, op: ReduceOp) -> Result {
    let x = n.operand(0)?;
    let axis = n.axis(0, rank(b, x))?;
    let position = ops::reduce::position_of(b, x, op, axis, n.flag("select_last_index", false)?)?;
    if n.flag("keepdims", true)? { Ok(position) } else { without_axes(b, position, &[axis]) }
}

pub fn top_k(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let k = if n.opset < 10 { required("k", n.int("k")?)?.into() } else { n.size(b, 1)? };
    let (axis, descending) = (n.axis(-1, rank(b, x))?, n.flag("largest", true)?);
    // A sorted result is also a valid unsorted one.
    n.int("sorted")?;
    Ok(n.give_all(&ops::reduce::top_k(b, x, k, axis, descending)?))
}

pub fn cumulative(b: &mut Builder, n: &mut Call, op: ReduceOp) -> Result {
    let mut x = n.operand(0)?;
    let Some(&[axis]) = n.integers(b, 1)?.as_deref() else { bail!(Model, "it needs one axis") };
    let (axis, reverse) = (ops::axis(axis, rank(b, x))?, n.flag("reverse", false)?);
    if reverse {
        x = reversed(b, x, axis)?;
    }
    let sums = ops::reduce::running(b, x, op, axis, n.flag("exclusive", false)?)?;
    if reverse { reversed(b, sums, axis) } else { Ok(sums) }
}
