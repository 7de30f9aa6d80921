//! Reductions, running totals and selection by rank. Reduced axes remain, with size 1.

use tenfuse_ir::ReduceOp::{Max, Min, Sum};

use crate::arithmetic::is_finite;
use crate::index::Places;
use crate::pad::pad_axis;
use crate::prelude::*;

/// The mean, which integers round toward zero. Each of those is divided before the sum, which therefore
/// cannot overflow.
pub fn mean(b: &mut Builder, x: Value, axes: &[usize]) -> Result {
    let dtype = b.dtype(x);
    if !dtype.is_integer() {
        return b.mean(x, axes);
    }
    let wide = if dtype.is_signed() { DType::I64 } else { DType::U64 };
    let count = &axes.iter().map(|&axis| &b.shape(x)[axis]).product::<Size>();
    formula(b, [x], |[x]| {
        let x = x.cast(wide);
        let [whole, rest] = [x / count, x % count].map(|part| part.reduce(ReduceOp::Sum, axes));
        let (mean, rest) = (whole + rest / count, rest % count);
        let mean = mean.unless(mean.above(0.0) & rest.below(0.0), mean - 1.0);
        mean.unless(mean.below(0.0) & rest.above(0.0), mean + 1.0).cast(dtype)
    })
}

/// `x` with 0 in place of NaN, so that a sum passes over those.
pub fn zero_for_nan(b: &mut Builder, x: Value) -> Result {
    if b.dtype(x).is_float() { formula(b, [x], |[x]| x.unless(x.differs(x), 0.0)) } else { Ok(x) }
}

/// The mean of the elements that are not NaN.
pub fn mean_without_nan(b: &mut Builder, x: Value, axes: &[usize]) -> Result {
    let wide = b.dtype(x).computed();
    of_reals(b, x, |x| {
        x.with(zero_for_nan).reduce(Sum, axes) / x.equals(x).cast(wide).reduce(Sum, axes)
    })
}

/// The sum of the magnitudes.
pub fn sum_of_magnitudes(b: &mut Builder, x: Value, axes: &[usize]) -> Result {
    formula(b, [x], |[x]| x.map(Abs).reduce(Sum, axes))
}

/// The sum of the squares.
pub fn sum_of_squares(b: &mut Builder, x: Value, axes: &[usize]) -> Result {
    widened(b, x, |b, x| formula(b, [x], |[x]| (x * x).reduce(Sum, axes)))
}

/// The square root of the sum of the squares.
pub fn length(b: &mut Builder, x: Value, axes: &[usize]) -> Result {
    of_reals(b, x, |x| (x * x).reduce(Sum, axes).map(Sqrt))
}

/// The p-norm of what `sums` adds up. Where that is 0, so is the gradient.
pub fn p_norm(
    b: &mut Builder,
    x: Value,
    p: f64,
    sums: impl Fn(&mut Builder, Value) -> Result,
) -> Result {
    of_reals(b, x, |x| {
        let sums = x.map(Abs).pow(p).with(sums);
        let is_zero = sums.equals(0.0);
        sums.unless(is_zero, 1.0).pow(p.recip()).unless(is_zero, 0.0)
    })
}

/// The logarithm of the sum.
pub fn log_of_sum(b: &mut Builder, x: Value, axes: &[usize]) -> Result {
    of_reals(b, x, |x| x.reduce(Sum, axes).map(Log))
}

/// `log(sum(exp(x)))`, without overflow.
pub fn log_sum_exp(b: &mut Builder, x: Value, axes: &[usize]) -> Result {
    of_reals(b, x, |x| {
        // Subtracting the maximum prevents overflow, but an infinite one would make NaN.
        let top = x.reduce(Max, axes).with(|b, top| b.composite(Composite::StopGradient, &[top]));
        let shift = x.like(0.0).unless(top.with(is_finite), top);
        (x - shift).map(Exp).reduce(Sum, axes).map(Log) + shift
    })
}

/// The sum of squared deviations from the mean, divided by the count less `correction`.
pub fn variance(b: &mut Builder, x: Value, axes: &[usize], correction: i64) -> Result {
    let count: Size = axes.iter().map(|&axis| &b.shape(x)[axis]).product();
    of_reals(b, x, |x| {
        let centred = x - x.with(|b, x| b.mean(x, axes));
        (centred * centred).reduce(Sum, axes) / &(count - correction).maximum(0)
    })
}

/// The square root of the [`variance`].
pub fn deviation(b: &mut Builder, x: Value, axes: &[usize], correction: i64) -> Result {
    of_reals(b, x, |x| x.with(|b, x| variance(b, x, axes, correction)).map(Sqrt))
}

/// Among the `positions` at which `x` is `best`, the one that `choose` reduces to.
pub(crate) fn position_where(
    b: &mut Builder,
    [x, best, positions]: [Value; 3],
    choose: ReduceOp,
    axes: &[usize],
) -> Result {
    let (is_float, never) = (b.dtype(x).is_float(), b.scalar(choose.identity(DType::I64)));
    formula(b, [x, never], |[x, never]| {
        // If there is a NaN it is the best, and equals nothing.
        let found = if is_float { x.equals(best) | x.differs(x) } else { x.equals(best) };
        never.unless(found, positions).reduce(choose, axes)
    })
}

/// The position of the first or the last element that is the maximum or the minimum of an axis.
pub fn position_of(b: &mut Builder, x: Value, op: ReduceOp, axis: usize, last: bool) -> Result {
    let shape = b.shape(x).to_vec();
    let rows: Size = shape[..axis].iter().chain(&shape[axis + 1..]).product();
    b.require(Condition::at_most(rows.minimum(1), &shape[axis]), "an empty axis has no extreme")?;
    let operands = [x, b.reduce(op, x, &[axis])?, b.positions(&shape, axis)?];
    position_where(b, operands, if last { Max } else { Min }, &[axis])
}

/// The first `k` elements of an axis in sorted order, and their positions.
pub fn top_k(
    b: &mut Builder,
    x: Value,
    k: Size,
    axis: usize,
    descending: bool,
) -> Result<[Value; 2]> {
    let size = b.shape(x)[axis].clone();
    b.require(Condition::at_most(&k, size), "k is more than the axis holds")?;
    let order = b.add(Op::Argsort { axis, descending }, &[x])?;
    let indices = b.slice(order, axis, Span::new(0, k))?;
    Ok([Places::along(b, x, axis, indices)?.gather(b, x)?, indices])
}

/// The running total along an axis. If `exclusive`, each element is left out of its own.
pub fn running(b: &mut Builder, x: Value, op: ReduceOp, axis: usize, exclusive: bool) -> Result {
    let (shift, start) = ((1.into(), (-1).into()), op.identity(DType::F64).to_f64());
    let x = if exclusive { pad_axis(b, x, axis, shift, start)? } else { x };
    b.add(Op::Scan(op, axis), &[x])
}
