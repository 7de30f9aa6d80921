//! Inverse trigonometric and hyperbolic functions, in forms that neither cancel nor overflow early.

use std::f64::consts::{FRAC_PI_2, LN_2, PI};

use tenfuse_ir::UnaryOp::{Abs, Exp, Expm1, Log, Log1p, Sqrt};
use tenfuse_ir::{Builder, DType, Result, Value, ensure};

use super::formula::{Term, formula};
use super::widened;
use crate::call::Call;

/// Beyond this, `exp(-x)` is lost beside `exp(x)` even in f64.
const ONE_SIDED: f64 = 20.0;
/// Beyond this, 1 is lost beside `x * x` even in f64.
const DOMINANT: f64 = 1e9;

/// Applies a function, which is told the type that it is computed in.
pub(super) fn apply(
    b: &mut Builder,
    n: &mut Call,
    function: fn(Term, DType) -> Term,
) -> Result<Value> {
    widened(b, n.operand(0)?, |b, x| {
        let dtype = b.dtype(x);
        ensure!(dtype.is_float(), Model, "it does not apply to {dtype}");
        formula(b, [x], |[x]| function(x, dtype))
    })
}

/// An odd function, from its value at the magnitude of `x`.
fn odd<'f>(x: Term<'f>, magnitude: Term<'f>) -> Term<'f> {
    magnitude.unless(x.below(0.0), -magnitude).unless(x.equals(0.0), x)
}

/// Taking the reciprocal and halving the angle leave a tangent of at most 0.42 for the series.
pub(super) fn atan(x: Term, dtype: DType) -> Term {
    let a = x.map(Abs);
    let steep = a.above(1.0);
    let gentle = a.unless(steep, a.like(1.0) / a);
    let divisor = (gentle * gentle + 1.0).map(Sqrt) + 1.0;
    let half = gentle / divisor;
    let (square, terms) = (half * half, if dtype == DType::F64 { 20 } else { 9 });
    let coefficient = |k: i32| 1.0 / f64::from(2 * k + 1);
    let series = (0..terms)
        .rev()
        .fold(a.like(coefficient(terms)), |rest, k| a.like(coefficient(k)) - rest * square);
    let angle = gentle * 2.0 / divisor * series;
    odd(x, angle.unless(steep, -angle + FRAC_PI_2))
}

/// Whether `|x|` is over a half, and an angle whose sine is at most a half: `acos(|x|) / 2` if so,
/// and otherwise `asin(x)`.
fn small_angle(x: Term, dtype: DType) -> (Term, Term) {
    let a = x.map(Abs);
    let (steep, rest) = (a.above(0.5), a * -0.5 + 0.5);
    let (sine, square) = (x.unless(steep, rest.map(Sqrt)), (x * x).unless(steep, rest));
    let terms = if dtype == DType::F64 { 24 } else { 9 };
    let coefficient =
        |k: i32| (1..=k).map(|j| 1.0 - 0.5 / f64::from(j)).product::<f64>() / f64::from(2 * k + 1);
    let series =
        (1..terms).rev().fold(x.like(coefficient(terms)), |sum, k| sum * square + coefficient(k));
    (steep, sine + sine * square * series)
}

pub(super) fn asin(x: Term, dtype: DType) -> Term {
    let (steep, angle) = small_angle(x, dtype);
    let large = angle * -2.0 + FRAC_PI_2;
    angle.unless(steep, large.unless(x.below(0.0), -large))
}

pub(super) fn acos(x: Term, dtype: DType) -> Term {
    let (steep, angle) = small_angle(x, dtype);
    let twice = angle + angle;
    (x.like(FRAC_PI_2) - angle).unless(steep, twice.unless(x.below(0.0), x.like(PI) - twice))
}

/// `exp(a) / 2`, which is finite for a little longer than `exp(a)`.
fn half_exp(a: Term) -> Term {
    let root = (a * 0.5).map(Exp);
    root * 0.5 * root
}

pub(super) fn sinh(x: Term, _: DType) -> Term {
    let a = x.map(Abs);
    let grown = a.map(Expm1);
    odd(x, ((grown + grown / (grown + 1.0)) * 0.5).unless(a.above(ONE_SIDED), half_exp(a)))
}

pub(super) fn cosh(x: Term, _: DType) -> Term {
    let a = x.map(Abs);
    let exp = a.map(Exp);
    (exp * 0.5 + a.like(0.5) / exp).unless(a.above(ONE_SIDED), half_exp(a))
}

pub(super) fn asinh(x: Term, _: DType) -> Term {
    let a = x.map(Abs);
    let near = (a + a * a / ((a * a + 1.0).map(Sqrt) + 1.0)).map(Log1p);
    odd(x, near.unless(a.above(DOMINANT), a.map(Log) + LN_2))
}

pub(super) fn acosh(x: Term, _: DType) -> Term {
    let excess = x - 1.0;
    let near = (excess + excess.map(Sqrt) * (x + 1.0).map(Sqrt)).map(Log1p);
    near.unless(x.above(DOMINANT), x.map(Log) + LN_2)
}

pub(super) fn atanh(x: Term, _: DType) -> Term {
    let a = x.map(Abs);
    odd(x, (a * 2.0 / (-a + 1.0)).map(Log1p) * 0.5)
}
