//! Reductions, running sums and sorting.

use std::ops::RangeFull;

use tenfuse_ops::{reduce, stateful, widened, without_axes};

use super::prelude::*;
use super::promote::in_reals;
use super::{cast, squeeze};

/// One axis, an array of them, or `..` for all.
#[derive(Clone, Debug)]
pub struct Axes(Option<Vec<i64>>);

conversions! { Axes:
    |axis: i64| [axis].into(),
    <const N> |axes: [i64; N]| Self(Some(axes.into())),
    |axes: Vec<i64>| Self(Some(axes)),
    |_: RangeFull| Self(None),
}

impl Axes {
    /// The axes of a tensor of this rank, sorted.
    pub(super) fn within(&self, rank: usize) -> Result<Vec<usize>> {
        let Some(given) = &self.0 else { return Ok((0..rank).collect()) };
        let mut axes = tenfuse_ops::axes(given, rank)?;
        axes.sort_unstable();
        Ok(axes)
    }

    pub(super) fn of(&self, x: &Var) -> Result<Vec<usize>> {
        self.within(x.rank()?)
    }
}

/// The axes remain, with size 1.
fn reduced(op: ReduceOp, x: &Var, axes: &Axes) -> Result<Var> {
    let axes = axes.of(x)?;
    build([x], |b, [x]| match op {
        ReduceOp::Sum | ReduceOp::Prod => widened(b, x, |b, x| b.reduce(op, x, &axes)),
        _ => b.reduce(op, x, &axes),
    })
}

/// `x` in the type in which it is summed.
pub(super) fn summable(x: &Var) -> Result<Var> {
    let keeps = x.dtype()?.is_float() || x.dtype()? == DType::U64;
    Ok(if keeps { x.clone() } else { cast(x, DType::I64) })
}

/// A reduction of real numbers.
fn of_reals(
    x: &Var,
    axes: &Axes,
    reduce: impl FnOnce(&mut Builder, Value, &[usize]) -> Result<Value>,
) -> Result<Var> {
    let axes = axes.of(x)?;
    in_reals(x, |b, x| reduce(b, x, &axes))
}

macro_rules! reductions {
    ($($(#[$doc:meta])+ $name:ident = |$x:ident, $axes:ident| $body:expr;)+) => {$(
        $(#[$doc])+
        #[track_caller]
        pub fn $name(x: impl Into<Var>, axes: impl Into<Axes>, keepdim: bool) -> Var {
            let $axes = &axes.into();
            step(stringify!($name), [x.into()], |[$x]| {
                let kept: Var = $body?;
                Ok(if keepdim { kept } else { squeeze(kept, $axes.clone()) })
            })
        }
    )+};
}

reductions! {
    /// The sum, which for integers and bools is i64. With `keepdim` the axes remain, with size 1.
    sum = |x, axes| reduced(ReduceOp::Sum, &summable(x)?, axes);
    /// The product, which for integers and bools is i64.
    prod = |x, axes| reduced(ReduceOp::Prod, &summable(x)?, axes);
    /// The mean, which for integers and bools is f32.
    mean = |x, axes| of_reals(x, axes, reduce::mean);
    /// The largest element. Ties share the gradient.
    amax = |x, axes| reduced(ReduceOp::Max, x, axes);
    /// The smallest element. Ties share the gradient.
    amin = |x, axes| reduced(ReduceOp::Min, x, axes);
    /// Whether any element is not zero.
    any = |x, axes| reduced(ReduceOp::Max, &cast(x, DType::Bool), axes);
    /// Whether no element is zero.
    all = |x, axes| reduced(ReduceOp::Min, &cast(x, DType::Bool), axes);
    /// The square root of the sum of squares.
    norm = |x, axes| of_reals(x, axes, reduce::length);
    /// `log(sum(exp(x)))`, without overflow.
    logsumexp = |x, axes| of_reals(x, axes, reduce::log_sum_exp);
}

functions! {
    /// The sum of squared deviations, divided by the count less `correction`.
    var(x, axes: impl Into<Axes>, correction: i64, keepdim: bool) = {
        let axes = axes.into();
        let kept = of_reals(x, &axes, |b, x, axes| reduce::variance(b, x, axes, correction))?;
        Ok(if keepdim { kept } else { squeeze(kept, axes) })
    };
    /// The square root of [`var`].
    std(x, axes: impl Into<Axes>, correction: i64, keepdim: bool) = {
        let axes = axes.into();
        let kept = of_reals(x, &axes, |b, x, axes| reduce::deviation(b, x, axes, correction))?;
        Ok(if keepdim { kept } else { squeeze(kept, axes) })
    };
}

fn position_of(op: ReduceOp, x: &Var, position: i64, keepdim: bool) -> Result<Var> {
    let at = axis(position, x.rank()?)?;
    build([x], |b, [x]| {
        let first = reduce::position_of(b, x, op, at, false)?;
        if keepdim { Ok(first) } else { without_axes(b, first, &[at]) }
    })
}

functions! {
    /// The position of the first largest element along an axis.
    argmax(x, position: i64, keepdim: bool) = position_of(ReduceOp::Max, x, position, keepdim);
    /// The position of the first smallest element along an axis.
    argmin(x, position: i64, keepdim: bool) = position_of(ReduceOp::Min, x, position, keepdim);
}

fn running(op: ReduceOp, x: &Var, position: i64) -> Result<Var> {
    let at = axis(position, x.rank()?)?;
    build([&summable(x)?], |b, [x]| widened(b, x, |b, x| reduce::running(b, x, op, at, false)))
}

functions! {
    /// The running sum along an axis.
    cumsum(x, position: i64) = running(ReduceOp::Sum, x, position);
    /// The running product along an axis.
    cumprod(x, position: i64) = running(ReduceOp::Prod, x, position);
    /// The running [`logsumexp`] along an axis.
    logcumsumexp(x, position: i64) =
        in_reals(x, |b, x| stateful::log_cumulative_sum_exp(b, x, axis(position, rank(b, x))?));
    /// The positions that sort an axis. Equal elements keep their order, and NaN is largest.
    argsort(x, position: i64, descending: bool) = build([x], |b, [x]| {
        b.add(Op::Argsort { axis: axis(position, rank(b, x))?, descending }, &[x])
    });
}

fn first_sorted(x: &Var, k: Size, position: i64, descending: bool) -> Result<Vec<Var>> {
    build_all([x], |b, [x]| reduce::top_k(b, x, k, axis(position, rank(b, x))?, descending))
}

/// The elements in the order of [`argsort`], and their positions.
#[track_caller]
pub fn sort(x: impl Into<Var>, position: i64, descending: bool) -> [Var; 2] {
    let x = &x.into();
    several(try_step("sort", &[x], || first_sorted(x, x.size(position), position, descending)))
}

/// The `k` largest or smallest elements along an axis, in order, and their positions.
#[track_caller]
pub fn topk(x: impl Into<Var>, k: impl Into<Size>, position: i64, largest: bool) -> [Var; 2] {
    let x = &x.into();
    several(try_step("topk", &[x], || first_sorted(x, k.into(), position, largest)))
}
