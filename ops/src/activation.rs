//! Activation functions.

use crate::prelude::*;
use crate::view::split;

/// `max(x, 0)`.
pub fn relu(b: &mut Builder, x: Value) -> Result {
    b.composite(Composite::Relu, &[x])
}

/// `x`, limited to `0..=top`. Unlike that of [`clip`], its gradient is 0 at the bounds.
pub fn capped_relu(b: &mut Builder, x: Value, top: f64) -> Result {
    formula(b, [x], |[x]| x.with(relu).unless(x.at_least(top), top))
}

/// Limits `x` to the bounds that are given, which broadcast. The gradient passes at the bounds.
pub fn clip(b: &mut Builder, x: Value, [low, high]: [Option<Value>; 2]) -> Result {
    let mut open = |op: ReduceOp| b.scalar(op.identity(b.dtype(x)));
    let low = low.unwrap_or_else(|| open(ReduceOp::Max));
    let high = high.unwrap_or_else(|| open(ReduceOp::Min));
    b.composite(Composite::Clip, &[x, low, high])
}

/// `slope * x + offset`.
pub fn affine(b: &mut Builder, x: Value, slope: f64, offset: f64) -> Result {
    of_reals(b, x, |x| x * slope + offset)
}

/// `slope * x + offset`, limited to `0..=1`.
pub fn ramp(b: &mut Builder, x: Value, slope: f64, offset: f64) -> Result {
    of_reals(b, x, |x| (x * slope + offset).with(|b, line| capped_relu(b, line, 1.0)))
}

/// `x / 6 + 1 / 2`, limited to `0..=1`.
pub fn hardsigmoid(b: &mut Builder, x: Value) -> Result {
    // In f64 a sixth is rounded down, so a fused multiply-add would not reach 0 at -3.
    let (shift, offset) = if b.dtype(x) == DType::F64 { (3.0, 0.0) } else { (-0.0, 0.5) };
    let x = if shift == 0.0 { x } else { b.binary_with(Add, x, shift)? };
    ramp(b, x, 1.0 / 6.0, offset)
}

/// `x * hardsigmoid(x)`.
pub fn hardswish(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| x * x.with(hardsigmoid))
}

/// `x * sigmoid(alpha * x)`.
pub fn swish(b: &mut Builder, x: Value, alpha: f64) -> Result {
    of_reals(b, x, |x| x * x.with(|b, x| scaled(b, x, alpha)).map(Sigmoid))
}

/// The product of an activated gate and a value of its shape.
pub fn gated(b: &mut Builder, gate: Value, value: Value) -> Result {
    let shape = b.shape(gate).to_vec();
    let value = b.conform(value, &shape, "the gate and the value differ in shape")?;
    b.binary(Mul, gate, value)
}

/// `height * tanh(slope * x)`.
pub fn scaled_tanh(b: &mut Builder, x: Value, height: f64, slope: f64) -> Result {
    of_reals(b, x, |x| (x * slope).map(Tanh) * height)
}

/// `x` where it is positive, and elsewhere `x` times the slope, which broadcasts to it.
pub fn prelu(b: &mut Builder, x: Value, slope: Value) -> Result {
    let slope = spread_over(b, slope, x)?;
    formula(b, [x], |[x]| (x * slope).unless(x.above(0.0), x))
}

/// [`prelu`] with one slope.
pub fn leaky_relu(b: &mut Builder, x: Value, slope: f64) -> Result {
    widened(b, x, |b, x| {
        let slope = b.number(x, slope);
        prelu(b, x, slope)
    })
}

/// `x` where it is above `limit`, and 0 elsewhere, also for NaN.
pub fn thresholded_relu(b: &mut Builder, x: Value, limit: f64) -> Result {
    formula(b, [x], |[x]| x.like(0.0).unless(x.above(limit), x))
}

/// `fill` where `x` is at most `limit`, and `x` elsewhere.
pub fn threshold(b: &mut Builder, x: Value, limit: f64, fill: f64) -> Result {
    formula(b, [x], |[x]| x.unless(x.at_most(limit), fill))
}

/// `x` where it is positive and `alpha * (exp(x / width) - 1)` elsewhere, all times `gain`.
pub fn elu(b: &mut Builder, x: Value, alpha: f64, width: f64, gain: f64) -> Result {
    of_reals(b, x, |x| {
        // An overflow on the side that is not chosen would make the gradient NaN.
        let (positive, argument) = (x.above(0.0), if width == 1.0 { x } else { x / width });
        let below = argument.unless(positive, 0.0).map(Expm1).with(|b, x| scaled(b, x, alpha));
        below.unless(positive, x).with(|b, x| scaled(b, x, gain))
    })
}

/// [`elu`] with the constants that keep a mean of 0 and a variance of 1.
pub fn selu(b: &mut Builder, x: Value) -> Result {
    elu(b, x, 1.673_263_242_354_377_2, 1.0, 1.050_700_987_355_480_5)
}

/// `log(1 + exp(x))`, without overflow.
pub fn softplus(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| {
        // Choosing a side, and not taking `abs` and `max`, keeps every derivative right at 0.
        let positive = x.above(0.0);
        x.like(0.0).unless(positive, x) + x.unless(positive, -x).map(Exp).map(Log1p)
    })
}

/// `height * softplus(slope * x)`.
pub fn scaled_softplus(b: &mut Builder, x: Value, height: f64, slope: f64) -> Result {
    of_reals(b, x, |x| (x * slope).with(softplus) * height)
}

/// `log(sigmoid(x))`, without overflow.
pub fn logsigmoid(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| -(-x).with(softplus))
}

/// `x * tanh(softplus(x))`.
pub fn mish(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| x * x.with(softplus).map(Tanh))
}

/// `x / (1 + |x|)`.
pub fn softsign(b: &mut Builder, x: Value) -> Result {
    of_reals(b, x, |x| x / (x.map(Abs) + 1.0))
}

/// 0 where `|x|` is within `limit`, and elsewhere `x` moved towards 0 by `bias`. NaN gives 0, unless
/// `keeps_nan`.
pub fn shrink(b: &mut Builder, x: Value, limit: f64, bias: f64, keeps_nan: bool) -> Result {
    let dtype = b.dtype(x);
    let wide = if dtype.is_float() { dtype.computed() } else { DType::F64 };
    // A whole bias leaves integers exact, even those that f64 would round.
    let shifted = if dtype.is_integer() && bias.fract() == 0.0 { dtype } else { wide };
    let bias = b.scalar(match shifted.is_float() {
        true => Scalar::from_f64(shifted, bias),
        false => Scalar::from_int(shifted, bias as i128),
    });
    formula(b, [x], |[x]| {
        let (real, x) = (x.cast(wide), x.cast(shifted));
        let is_high = if keeps_nan { !real.at_most(limit) } else { real.above(limit) };
        let high = x.like(0.0).unless(is_high, x - bias);
        high.unless(real.below(-limit), x + bias).cast(dtype)
    })
}

/// The first half of an axis, times the sigmoid of the second.
pub fn glu(b: &mut Builder, x: Value, axis: usize) -> Result {
    let len = b.shape(x)[axis].clone();
    b.require(Condition::equal(len.modulo(2), 0), "the axis to halve has an odd size")?;
    widened(b, x, |b, x| {
        let halves = split(b, x, axis, &[len.floor_div(2), len.floor_div(2)])?;
        formula(b, [halves[0], halves[1]], |[value, gate]| value * gate.map(Sigmoid))
    })
}
