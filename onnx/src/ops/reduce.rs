//! Reductions, running sums and selection by rank.

use tenfuse_ir::BinaryOp::{Add, Mul, Sub};
pub(super) use tenfuse_ir::spell::position_where;
use tenfuse_ir::spell::{self, reversed};
use tenfuse_ir::{
    Builder, CompareOp, Condition, DType, Op, ReduceOp, Result, Size, UnaryOp, Value, bail,
};

use super::formula::formula;
use super::pad::pad_axis;
use super::shape::without_axes;
use super::{rank, widened};
use crate::call::{self, Call, required};

/// Reads the axes, which are an operand from opset `since`, for a `formula` that keeps them.
fn reduction(
    b: &mut Builder,
    n: &mut Call,
    since: i64,
    formula: impl FnOnce(&mut Builder, Value, &[usize]) -> Result<Value>,
) -> Result<Value> {
    let x = n.operand(0)?;
    let given = n.moved_integers(b, "axes", since, 1)?.unwrap_or_default();
    let axes = match n.flag("noop_with_empty_axes", false)? {
        false if given.is_empty() => (0..rank(b, x)).collect(),
        _ => call::axes(&given, rank(b, x))?,
    };
    let reduced = formula(b, x, &axes)?;
    if n.flag("keepdims", true)? { Ok(reduced) } else { without_axes(b, reduced, &axes) }
}

/// A reduction whose formula needs floats of at least 32 bits.
fn real_reduction(
    b: &mut Builder,
    n: &mut Call,
    formula: fn(&mut Builder, Value, &[usize]) -> Result<Value>,
) -> Result<Value> {
    reduction(b, n, 18, |b, x, axes| {
        let dtype = b.dtype(x);
        let real = b.cast(x, if dtype.is_float() { dtype.computed() } else { DType::F64 })?;
        let result = formula(b, real, axes)?;
        b.cast(result, dtype)
    })
}

pub(super) fn plain(b: &mut Builder, n: &mut Call, op: ReduceOp) -> Result<Value> {
    let since = if op == ReduceOp::Sum { 13 } else { 18 };
    reduction(b, n, since, |b, x, axes| b.reduce(op, x, axes))
}

pub(super) fn mean(b: &mut Builder, n: &mut Call) -> Result<Value> {
    reduction(b, n, 18, |b, x, axes| {
        if b.dtype(x).is_integer() { whole_mean(b, x, axes) } else { b.mean(x, axes) }
    })
}

/// The mean of integers, rounded toward zero. Each is divided before the sum, which therefore
/// cannot overflow.
fn whole_mean(b: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let dtype = b.dtype(x);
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

pub(super) fn sum_of_magnitudes(b: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let magnitudes = b.unary(UnaryOp::Abs, x)?;
    b.reduce(ReduceOp::Sum, magnitudes, axes)
}

fn sum_of_squares(b: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let squares = b.binary(Mul, x, x)?;
    b.reduce(ReduceOp::Sum, squares, axes)
}

pub(super) fn length(b: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let sum = sum_of_squares(b, x, axes)?;
    b.unary(UnaryOp::Sqrt, sum)
}

fn log_of_sum(b: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let sum = b.reduce(ReduceOp::Sum, x, axes)?;
    b.unary(UnaryOp::Log, sum)
}

pub(super) fn l1(b: &mut Builder, n: &mut Call) -> Result<Value> {
    reduction(b, n, 18, sum_of_magnitudes)
}

pub(super) fn l2(b: &mut Builder, n: &mut Call) -> Result<Value> {
    real_reduction(b, n, length)
}

pub(super) fn sum_square(b: &mut Builder, n: &mut Call) -> Result<Value> {
    reduction(b, n, 18, |b, x, axes| widened(b, x, |b, x| sum_of_squares(b, x, axes)))
}

pub(super) fn log_sum(b: &mut Builder, n: &mut Call) -> Result<Value> {
    real_reduction(b, n, log_of_sum)
}

pub(super) fn log_sum_exp(b: &mut Builder, n: &mut Call) -> Result<Value> {
    real_reduction(b, n, |b, x, axes| {
        // Subtracting the maximum prevents overflow, but an infinite one would make NaN.
        let max = b.reduce(ReduceOp::Max, x, axes)?;
        let (zero, infinity) = (b.number(x, 0.0), b.number(x, f64::INFINITY));
        let magnitude = b.unary(UnaryOp::Abs, max)?;
        let finite = b.compare(CompareOp::Lt, magnitude, infinity)?;
        let shift = b.select(finite, max, zero)?;
        let shifted = b.binary(Sub, x, shift)?;
        let exp = b.unary(UnaryOp::Exp, shifted)?;
        let log = log_of_sum(b, exp, axes)?;
        b.binary(Add, log, shift)
    })
}

/// ArgMax and ArgMin.
pub(super) fn position_of(b: &mut Builder, n: &mut Call, op: ReduceOp) -> Result<Value> {
    let x = n.operand(0)?;
    let shape = b.shape(x).to_vec();
    let axis = n.axis(0, shape.len())?;
    b.require(Condition::at_most(1, &shape[axis]), "an empty axis has no extreme")?;
    let choose = if n.flag("select_last_index", false)? { ReduceOp::Max } else { ReduceOp::Min };
    let (best, positions) = (b.reduce(op, x, &[axis])?, b.positions(&shape, axis)?);
    let position = position_where(b, x, best, positions, choose, &[axis])?;
    if n.flag("keepdims", true)? { Ok(position) } else { without_axes(b, position, &[axis]) }
}

pub(super) fn top_k(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let k = if n.opset < 10 { required("k", n.int("k")?)?.into() } else { n.size(b, 1)? };
    let (axis, descending) = (n.axis(-1, rank(b, x))?, n.flag("largest", true)?);
    // A sorted result is also a valid unsorted one.
    n.int("sorted")?;
    let (values, indices) = spell::top_k(b, x, k, axis, descending)?;
    n.give(1, indices);
    Ok(values)
}

pub(super) fn cumulative(b: &mut Builder, n: &mut Call, op: ReduceOp) -> Result<Value> {
    let mut x = n.operand(0)?;
    let Some(&[axis]) = n.integers(b, 1)?.as_deref() else { bail!(Model, "it needs one axis") };
    let (axis, reverse) = (call::axis(axis, rank(b, x))?, n.flag("reverse", false)?);
    if reverse {
        x = reversed(b, x, axis)?;
    }
    if n.flag("exclusive", false)? {
        x = pad_axis(b, x, axis, (1.into(), (-1).into()), op.identity(DType::F64).to_f64())?;
    }
    let sums = b.add(Op::Scan(op, axis), &[x])?;
    if reverse { reversed(b, sums, axis) } else { Ok(sums) }
}
