//! Further functions of each element.

use std::f64::consts::PI;

use crate::activation::scaled_softplus;
use crate::arithmetic::{is_finite, is_infinite, is_nan, reciprocal, rsqrt};
use crate::prelude::*;

/// Rounds toward zero.
pub fn trunc(b: &mut Builder, x: Value) -> Result {
    if !b.dtype(x).is_float() {
        return Ok(x);
    }
    formula(b, [x], |[x]| x.map(Floor).unless(x.below(0.0), x.map(Ceil)))
}

/// What [`trunc`] drops.
pub fn fraction(b: &mut Builder, x: Value) -> Result {
    formula(b, [x], |[x]| x - x.with(trunc))
}

/// Rounds to this many decimals, and ties to the even one.
pub fn round_to(b: &mut Builder, x: Value, decimals: i64) -> Result {
    let unit = 10_f64.powf(decimals.unsigned_abs() as f64);
    of_reals(b, x, |x| {
        if decimals < 0 { (x / unit).map(Round) * unit } else { (x * unit).map(Round) / unit }
    })
}

/// 2 to the power `x`.
pub fn exp2(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| x.like(2.0).pow(x))
}

/// The logarithm to a base. It is taken in f64, so that a power of the base gives a whole number.
pub fn log_to_base(b: &mut Builder, x: Value, base: f64) -> Result {
    let dtype = b.dtype(x);
    formula(b, [x], |[x]| (x.cast(DType::F64).map(Log) / base.ln()).cast(dtype))
}

/// The inverse of the sigmoid. With a margin, `x` is first kept that far from 0 and 1.
pub fn logit(b: &mut Builder, x: Value, margin: Option<f64>) -> Result {
    of_reals(b, x, |x| {
        let p = margin
            .map_or(x, |low| x.unless(x.above(1.0 - low), 1.0 - low).unless(x.below(low), low));
        (p / (1.0 - p)).map(Log)
    })
}

/// `x * log(y)`, which is 0 where `x` is, unless `y` is NaN.
pub fn times_log(b: &mut Builder, both: [Value; 2]) -> Result {
    // The logarithm is kept from what would make the product or its gradient NaN.
    formula(b, both, |[x, y]| {
        x * y.unless(x.equals(0.0) & (y.at_most(0.0) | y.equals(f64::INFINITY)), 1.0).map(Log)
    })
}

/// The logarithm of `base^x + base^y` to that base, without overflow.
pub fn log_of_powers(b: &mut Builder, both: [Value; 2], base: f64) -> Result {
    formula(b, both, |[x, y]| {
        // Two equal infinities have no gap.
        let gap = (x - y).unless(x.equals(y), 0.0).map(Abs);
        x.max(y) + (gap * -base.ln()).map(Exp).map(Log1p) / base.ln()
    })
}

/// `sin(πx) / (πx)`, and 1 at 0.
pub fn sinc(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| {
        let angle = x.unless(x.equals(0.0), 1.0) * PI;
        (angle.map(Sin) / angle).unless(x.equals(0.0), 1.0)
    })
}

/// Whether `x` is `y`, or within `absolute + relative * |y|` of it.
pub fn is_close(
    b: &mut Builder,
    both: [Value; 2],
    [relative, absolute]: [f64; 2],
    nan_is_equal: bool,
) -> Result {
    formula(b, both, |[x, y]| {
        let gap = (x - y).map(Abs);
        let is_near = gap.with(is_finite) & gap.at_most(y.map(Abs) * relative + absolute);
        let is_close = x.equals(y) | is_near;
        if nan_is_equal { is_close | (x.differs(x) & y.differs(y)) } else { is_close }
    })
}

/// `1 - erf(x)`. It is taken in f64, and is 0 where that rounds `erf` to 1, from about 5.9.
pub fn erfc(b: &mut Builder, x: Value) -> Result {
    let dtype = b.dtype(x);
    formula(b, [x], |[x]| (1.0 - x.cast(DType::F64).map(UnaryOp::Erf)).cast(dtype))
}

/// `x` to a fixed power. The commonest are products and roots.
pub fn power(b: &mut Builder, x: Value, exponent: f64) -> Result {
    of_reals(b, x, |x| match exponent {
        1.0 => x,
        2.0 => x * x,
        3.0 => x * x * x,
        0.5 => x.map(Sqrt),
        -0.5 => x.with(rsqrt),
        -1.0 => x.with(reciprocal),
        -2.0 => (x * x).with(reciprocal),
        _ => x.pow(exponent),
    })
}

/// Whether each float is below 0, or is -0.
pub fn is_negative(b: &mut Builder, x: Value) -> Result {
    formula(b, [x], |[x]| x.below(0.0) | x.with(reciprocal).below(0.0))
}

/// The magnitude of `x`, negated where `y` [`is_negative`].
pub fn with_sign_of(b: &mut Builder, both: [Value; 2]) -> Result {
    formula(b, both, |[x, y]| x.map(Abs).unless(y.with(is_negative), -x.map(Abs)))
}

/// Replaces NaN and the two infinities. By default they become 0 and the finite extremes.
pub fn finite(b: &mut Builder, x: Value, [nan, high, low]: [Option<f64>; 3]) -> Result {
    let largest = match b.dtype(x) {
        DType::F16 => 65504.0,
        DType::BF16 => f64::from(f32::from_bits(0x7f7f_0000)),
        DType::F32 => f32::MAX.into(),
        DType::F64 => f64::MAX,
        _ => return Ok(x),
    };
    let kinds = [is_nan(b, x)?, is_infinite(b, x, false, true)?, is_infinite(b, x, true, false)?];
    let fills = [nan.unwrap_or(0.0), high.unwrap_or(largest), low.unwrap_or(-largest)];
    kinds
        .into_iter()
        .zip(fills)
        .try_fold(x, |x, (is, fill)| formula(b, [x, is], |[x, is]| x.unless(is, fill)))
}

/// The larger or the smaller of two, which is NaN only if both are.
pub fn ignoring_nan(b: &mut Builder, op: BinaryOp, both: [Value; 2]) -> Result {
    let plain = b.binary(op, both[0], both[1])?;
    formula(b, [both[0], both[1], plain], |[x, y, plain]| {
        plain.unless(x.differs(x), y).unless(y.differs(y), x)
    })
}

/// `sqrt(x * x + y * y)`. The larger magnitude is factored out, so that the squares cannot overflow.
pub fn hypot(b: &mut Builder, both: [Value; 2]) -> Result {
    formula(b, both, |[x, y]| {
        let (x, y) = (x.map(Abs), y.map(Abs));
        let (large, small) = (x.max(y), x.min(y));
        let ratio = small / large.unless(large.equals(0.0), 1.0);
        let is_infinite = x.equals(f64::INFINITY) | y.equals(f64::INFINITY);
        (large * (ratio * ratio + 1.0).map(Sqrt)).unless(is_infinite, f64::INFINITY)
    })
}

/// The point a share `weight` of the way from `start` to `end`. Both ends are exact.
pub fn lerp(b: &mut Builder, operands: [Value; 3]) -> Result {
    formula(b, operands, |[start, end, weight]| {
        (start + weight * (end - start))
            .unless(weight.map(Abs).at_least(0.5), end - (end - start) * (1.0 - weight))
    })
}

/// `softplus(slope * x) / slope`, or `x` where `slope * x` is above `limit`.
pub fn softplus_below(b: &mut Builder, x: Value, slope: f64, limit: f64) -> Result {
    let soft = scaled_softplus(b, x, slope.recip(), slope)?;
    formula(b, [x, soft], |[x, soft]| soft.unless((x * slope).above(limit), x))
}

/// The weights of a softmax of some scores, with zeros where all those along the axis are -inf.
pub fn zero_if_all_hidden(b: &mut Builder, both: [Value; 2], axis: usize) -> Result {
    formula(b, both, |[scores, weights]| {
        weights.unless(scores.reduce(ReduceOp::Max, &[axis]).equals(f64::NEG_INFINITY), 0.0)
    })
}

/// Each element along an axis less the one before it. For bools, whether they differ.
pub fn differences(b: &mut Builder, x: Value, axis: usize) -> Result {
    let len = (&b.shape(x)[axis] - 1).maximum(0);
    let first = b.shape(x)[axis].minimum(1);
    let (later, earlier) =
        (b.slice(x, axis, Span::new(first, &len))?, b.slice(x, axis, Span::new(0, len))?);
    b.binary(if b.dtype(x) == DType::Bool { BinaryOp::Xor } else { Sub }, later, earlier)
}

/// `1 / sqrt(variance + epsilon)`.
pub fn reciprocal_deviation(b: &mut Builder, variance: Value, epsilon: f64) -> Result {
    formula(b, [variance], |[x]| (x + epsilon).with(rsqrt))
}

/// Moves a running variance by a share `momentum` towards the unbiased one of `count` samples.
pub fn running_variance(b: &mut Builder, both: [Value; 2], count: &Size, momentum: f64) -> Result {
    formula(b, both, |[old, biased]| {
        old * (1.0 - momentum) + biased * count / &(count - 1) * momentum
    })
}
