//! Norms of any order, and distances between rows.

use crate::normalize::over_p_norm;
use crate::prelude::*;
use crate::reduce::{length, p_norm, sum_of_magnitudes};

/// The p-norm along these axes. For 0 it counts the elements that are not 0.
pub fn norm(b: &mut Builder, x: Value, axes: &[usize], p: f64) -> Result {
    let dtype = b.dtype(x);
    match p {
        0.0 => formula(b, [x], |[x]| x.differs(0.0).cast(dtype).reduce(ReduceOp::Sum, axes)),
        1.0 => sum_of_magnitudes(b, x, axes),
        2.0 => length(b, x, axes),
        f64::INFINITY => formula(b, [x], |[x]| x.map(Abs).reduce(ReduceOp::Max, axes).max(0.0)),
        f64::NEG_INFINITY => formula(b, [x], |[x]| x.map(Abs).reduce(ReduceOp::Min, axes)),
        _ => p_norm(b, x, p, |b, x| b.reduce(ReduceOp::Sum, x, axes)),
    }
}

/// The p-norm of `x - y + epsilon` along the last axis, which remains if it `keeps` it.
pub fn pairwise(b: &mut Builder, both: [Value; 2], p: f64, epsilon: f64, keeps: bool) -> Result {
    let gaps = formula(b, both, |[x, y]| x - y + epsilon)?;
    let last = Vec::from_iter(rank(b, gaps).checked_sub(1));
    let distances = norm(b, gaps, &last, p)?;
    if keeps { Ok(distances) } else { without_axes(b, distances, &last) }
}

/// The cosine of the angle between vectors along an axis of two tensors of one shape, which does not
/// remain. A length counts as at least `least`.
pub fn cosine(b: &mut Builder, both: [Value; 2], axis: usize, least: f64) -> Result {
    let [x, y] = both.map(|x| over_p_norm(b, x, &[axis], 2.0, least));
    crate::linear::dot_along(b, [x?, y?], axis)
}

/// The distance from each row of `[batch.., m, depth]` to each of `[batch.., n, depth]`.
pub fn between_rows(b: &mut Builder, [x, y]: [Value; 2], p: f64) -> Result {
    ensure!(rank(b, x) >= 2 && rank(b, y) >= 2, Model, "the operands must be matrices");
    let (x, y) = (with_axis(b, x, rank(b, x) - 1)?, with_axis(b, y, rank(b, y) - 2)?);
    let gaps = b.binary(Sub, x, y)?;
    let last = [rank(b, gaps) - 1];
    let distances = norm(b, gaps, &last, p)?;
    without_axes(b, distances, &last)
}

/// The distance from each row of a matrix to each later one, as a vector.
pub fn among_rows(b: &mut Builder, x: Value, p: f64) -> Result {
    let [rows, _] = dimensions(b, x)?;
    let (all, count) = (between_rows(b, [x, x], p)?, (&rows * (&rows - 1)).floor_div(2));
    let shape = [rows.clone(), rows];
    let both = [b.positions(&shape, 0)?, b.positions(&shape, 1)?];
    let is_later = formula(b, both, |[row, column]| row.below(column))?;
    let distances = crate::select::masked(b, all, is_later)?;
    b.conform(distances, &[count], "the pairs have been miscounted")
}
