//! Elementary functions on f32, without branches. They are written over [`Real`], so that the
//! routines here and the code that a compiler inlines are the same arithmetic.
//!
//! The coefficients of exp and erf are minimax fits of the relative error; the others are Taylor's.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};
use std::ops::{Add, Div, Mul, Neg, Sub};

use tenfuse_ir::UnaryOp;

/// Adding this rounds to an integer, which the low bits of the sum then hold.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
/// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
const LN_2_HIGH: f32 = f32::from_bits(LN_2.to_bits() & !0xfff);
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
const TWO_TO_64: f32 = (1u128 << 64) as f32;

/// An f32, or a vector of them. The `bits_` methods treat it as an i32 that wraps.
pub trait Real:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    /// A constant with as many lanes.
    fn like(self, value: f32) -> Self;
    /// `self * factor + term`, fused where the processor can.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// The magnitude.
    fn abs(self) -> Self;
    /// The same magnitude, with the sign of `other`.
    fn copysign(self, other: Self) -> Self;
    /// The larger of the two, or `self` if that is NaN.
    fn at_least(self, bound: f32) -> Self;
    /// The smaller of the two, or `self` if that is NaN.
    fn at_most(self, bound: f32) -> Self;
    /// `if self < limit { then } else { otherwise }`.
    fn if_below(self, limit: f32, then: Self, otherwise: Self) -> Self;
    /// `if self == other { then } else { otherwise }`.
    fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// The difference of the bits.
    fn bits_minus(self, other: Self) -> Self;
    /// Shifts the bits up by 23, from the bottom of the fraction to the exponent.
    fn bits_up(self) -> Self;
    /// Shifts them down by as many, keeping the sign.
    fn bits_down(self) -> Self;
    /// The integer that the bits make, as a float.
    fn bits_value(self) -> Self;
}

/// The function that computes an operation, if it is one of these.
pub fn elementary<R: Real>(op: UnaryOp) -> Option<fn(R) -> R> {
    Some(match op {
        UnaryOp::Exp => exp,
        UnaryOp::Expm1 => expm1,
        UnaryOp::Log => log,
        UnaryOp::Log1p => log1p,
        UnaryOp::Tanh => tanh,
        UnaryOp::Erf => erf,
        UnaryOp::Sigmoid => sigmoid,
        _ => return None,
    })
}

/// A polynomial, constant term first.
#[inline(always)]
fn series<R: Real, const N: usize>(x: R, terms: [f32; N]) -> R {
    (0..N - 1).rev().fold(x.like(terms[N - 1]), |sum, i| sum.mul_add(x, x.like(terms[i])))
}

/// Finds `(2^(n + raise), q)` with `exp(x) = 2^n (1 + q)` and `|q| < 0.42`. The exponent wraps.
#[inline(always)]
fn exp_parts<R: Real>(x: R, raise: f32) -> (R, R) {
    let rounder = x.like(ROUNDER + 127.0 + raise);
    let rounded = x.mul_add(x.like(LOG2_E), rounder);
    let n = rounded - rounder;
    let r = n.mul_add(x.like(-LN_2_LOW), n.mul_add(x.like(-LN_2_HIGH), x));
    let terms = [0.499_999_97, 0.166_665_43, 0.041_667_2, 0.008_366_558, 0.001_388_251_4];
    (rounded.bits_up(), series(r, terms).mul_add(r * r, r))
}

/// What to add to `exp(x)` so that it is normal, and then to take off its bits. Some processors
/// need a hundred cycles for arithmetic that takes or gives a subnormal.
#[inline(always)]
fn lift<R: Real>(x: R) -> R {
    x.if_below(-126.0 * LN_2, x.like(f32::MIN_POSITIVE), x.like(0.0))
}

#[inline(always)]
pub(super) fn exp<R: Real>(x: R) -> R {
    let (power, q) = exp_parts(x.at_most(89.0).at_least(-104.0), 127.0);
    // Two factors reach both the subnormals and the overflow to infinity.
    let second = x.if_below(0.0, x.like(TWO_TO_64.recip()), x.like(TWO_TO_64));
    let first = power.bits_minus(second);
    q.mul_add(first, first).mul_add(second, lift(x)).bits_minus(lift(x))
}

#[inline(always)]
pub(super) fn expm1<R: Real>(x: R) -> R {
    let (half, q) = exp_parts(x.at_most(89.0).at_least(-20.0), -1.0);
    x.abs().if_below(f32::EPSILON / 4.0, x, q.mul_add(half, half - x.like(0.5)) * x.like(2.0))
}

#[inline(always)]
pub(super) fn tanh<R: Real>(x: R) -> R {
    let (scale, q) = exp_parts(x.abs().at_most(10.0) * x.like(2.0), 0.0);
    let grown = q.mul_add(scale, scale - x.like(1.0));
    (grown / (grown + x.like(2.0))).copysign(x)
}

#[inline(always)]
pub(super) fn sigmoid<R: Real>(x: R) -> R {
    let falling = (-x.abs()).at_least(-104.0);
    // The exponent is never positive, so a fixed second factor reaches the subnormals.
    let ((raised, q), one) = (exp_parts(falling, 64.0), x.like(1.0));
    let small = q.mul_add(raised, raised).mul_add(x.like(TWO_TO_64.recip()), lift(falling));
    (x.if_below(0.0, small, one) / (small + one)).bits_minus(x.if_below(
        0.0,
        lift(falling),
        x.like(0.0),
    ))
}

#[inline(always)]
pub(super) fn erf<R: Real>(x: R) -> R {
    const ABOVE: [f32; 6] = [
        FRAC_2_SQRT_PI.next_down(),
        0.190_406_95,
        0.052_748_792,
        0.003_765_639_4,
        2.848_835e-4,
        2.050_087_2e-6,
    ];
    const BELOW: [f32; 6] =
        [1.0, 0.502_076_5, 0.114_109_315, 0.014_969_261, 0.001_162_541_4, 3.809_175_5e-5];
    // Past 3.92, where erf rounds to 1, the fit keeps growing with x, so the clamp makes it exact.
    let square = (x * x).at_most(3.92 * 3.92);
    (x * (series(square, ABOVE) / series(square, BELOW))).at_most(1.0).at_least(-1.0)
}

/// Finds `(n, m)` with `x = 2^n m` and `√½ <= m < √2`, for a positive and finite `x`.
#[inline(always)]
pub(super) fn log_parts<R: Real>(x: R) -> (R, R) {
    let if_subnormal = |then, otherwise| x.if_below(f32::MIN_POSITIVE, then, otherwise);
    let normal = if_subnormal(x * x.like((1 << 23) as f32), x);
    let n = normal.bits_minus(x.like(FRAC_1_SQRT_2)).bits_down();
    (n.bits_value() - if_subnormal(x.like(23.0), x.like(0.0)), normal.bits_minus(n.bits_up()))
}

#[inline(always)]
pub(super) fn log<R: Real>(x: R) -> R {
    let ((n, m), one) = (log_parts(x), x.like(1.0));
    // log(m) = 2 atanh(s), where 2s = f - sf keeps the leading term exact.
    let (f, s) = (m - one, (m - one) / (m + one));
    let tail = series(s * s, [2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let small = s.mul_add(tail.mul_add(s * s, -f), n * x.like(LN_2_LOW));
    let ordinary = n.mul_add(x.like(LN_2_HIGH), small + f);
    let not_positive = x.if_equal(x.like(0.0), x.like(f32::NEG_INFINITY), x.like(f32::NAN));
    (-x).if_below(0.0, x.if_equal(x.like(f32::INFINITY), x, ordinary), not_positive)
}

#[inline(always)]
pub(super) fn log1p<R: Real>(x: R) -> R {
    let one = x.like(1.0);
    let sum = x + one;
    let lost = (x - (sum - one)) / sum;
    sum.if_equal(one, x, log(sum) + lost.if_equal(lost, lost, x.like(0.0)))
}
