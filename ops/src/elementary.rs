//! Trigonometric and hyperbolic functions, in forms that neither cancel nor overflow early.

use std::f64::consts::{FRAC_PI_2, LN_2, PI};

use crate::prelude::*;

/// Beyond this, `exp(-x)` is lost beside `exp(x)` even in f64.
const ONE_SIDED: f64 = 20.0;

/// Beyond this, 1 is lost beside `x * x` even in f64.
const DOMINANT: f64 = 1e9;

/// The tangent.
pub fn tan(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| x.map(Sin) / x.map(Cos))
}

/// An odd function, from its value at the magnitude of `x`.
fn odd<'f>(x: Term<'f>, magnitude: Term<'f>) -> Term<'f> {
    magnitude.unless(x.below(0.0), -magnitude).unless(x.equals(0.0), x)
}

/// The inverse tangent.
pub fn atan(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| {
        // Taking the reciprocal and halving the angle leave a tangent of at most 0.42 for the series.
        let a = x.map(Abs);
        let steep = a.above(1.0);
        let gentle = a.unless(steep, 1.0 / a);
        let divisor = (gentle * gentle + 1.0).map(Sqrt) + 1.0;
        let half = gentle / divisor;
        let (square, terms) = (half * half, if x.is(DType::F64) { 20 } else { 9 });
        let coefficient = |k: i32| 1.0 / f64::from(2 * k + 1);
        let last = a.like(coefficient(terms));
        let series = (0..terms).rev().fold(last, |rest, k| coefficient(k) - rest * square);
        let angle = gentle * 2.0 / divisor * series;
        odd(x, angle.unless(steep, -angle + FRAC_PI_2))
    })
}

/// The angle of the point `(x, y)`, from -π to π. At the origin its gradient is 0.
pub fn atan2(b: &mut Builder, [y, x]: [Value; 2]) -> Result {
    widened(b, y, |b, y| {
        let x = b.cast(x, b.dtype(y))?;
        formula(b, [y, x], |[y, x]| {
            // The reciprocal shows the sign of a zero.
            let [below, left] = [y, x].map(|v| (v + 1.0 / v).below(0.0));
            let (height, width) = (y.map(Abs), x.map(Abs));
            // The angle from the nearer axis has a finite gradient on both of them.
            let steep = height.above(width);
            let tangent = y.unless(steep, x) / x.unless(steep, y);
            // Two zeros count as a tangent of 0, and two infinities as one of 1.
            let is_zero = width.equals(0.0);
            let undefined = height.equals(width) & (is_zero | width.equals(f64::INFINITY));
            let limit = x.like(1.0).unless(is_zero, 0.0);
            let angle = tangent.unless(undefined, limit.unless(below ^ left, -limit)).with(atan);
            let half_turn = x.like(PI).unless(below, -PI);
            angle.unless(left, half_turn + angle).unless(steep, half_turn * 0.5 - angle)
        })
    })
}

/// Whether `|x|` is over a half, and an angle whose sine is at most a half: `acos(|x|) / 2` if so,
/// and otherwise `asin(x)`.
fn small_angle(x: Term) -> (Term, Term) {
    let a = x.map(Abs);
    let (steep, rest) = (a.above(0.5), a * -0.5 + 0.5);
    let (sine, square) = (x.unless(steep, rest.map(Sqrt)), (x * x).unless(steep, rest));
    let terms = if x.is(DType::F64) { 24 } else { 9 };
    let coefficient =
        |k: i32| (1..=k).map(|j| 1.0 - 0.5 / f64::from(j)).product::<f64>() / f64::from(2 * k + 1);
    let series =
        (1..terms).rev().fold(x.like(coefficient(terms)), |sum, k| sum * square + coefficient(k));
    (steep, sine + sine * square * series)
}

/// The inverse sine.
pub fn asin(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| {
        let (steep, angle) = small_angle(x);
        let large = angle * -2.0 + FRAC_PI_2;
        angle.unless(steep, large.unless(x.below(0.0), -large))
    })
}

/// The inverse cosine.
pub fn acos(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| {
        let (steep, angle) = small_angle(x);
        let twice = angle + angle;
        (FRAC_PI_2 - angle).unless(steep, twice.unless(x.below(0.0), PI - twice))
    })
}

/// `exp(a) / 2`, which is finite for a little longer than `exp(a)`.
fn half_exp(a: Term) -> Term {
    let root = (a * 0.5).map(Exp);
    root * 0.5 * root
}

/// The hyperbolic sine.
pub fn sinh(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| {
        let a = x.map(Abs);
        let grown = a.map(Expm1);
        odd(x, ((grown + grown / (grown + 1.0)) * 0.5).unless(a.above(ONE_SIDED), half_exp(a)))
    })
}

/// The hyperbolic cosine.
pub fn cosh(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| {
        let a = x.map(Abs);
        let exp = a.map(Exp);
        (exp * 0.5 + 0.5 / exp).unless(a.above(ONE_SIDED), half_exp(a))
    })
}

/// The inverse hyperbolic sine.
pub fn asinh(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| {
        let a = x.map(Abs);
        let near = (a + a * a / ((a * a + 1.0).map(Sqrt) + 1.0)).map(Log1p);
        odd(x, near.unless(a.above(DOMINANT), a.map(Log) + LN_2))
    })
}

/// The inverse hyperbolic cosine.
pub fn acosh(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| {
        let excess = x - 1.0;
        let near = (excess + excess.map(Sqrt) * (x + 1.0).map(Sqrt)).map(Log1p);
        near.unless(x.above(DOMINANT), x.map(Log) + LN_2)
    })
}

/// The inverse hyperbolic tangent.
pub fn atanh(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| {
        let a = x.map(Abs);
        let ratio = a * 2.0 / (-a + 1.0);
        // At a pole the logarithm is flat, and would hide the ratio's infinite gradient.
        odd(x, ratio.map(Log1p).unless(a.equals(1.0), ratio) * 0.5)
    })
}
