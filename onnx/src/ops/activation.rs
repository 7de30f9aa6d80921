//! Activation functions.

use tenfuse_ir::BinaryOp::{Add, Div, Max, Min, Mul};
use tenfuse_ir::{Builder, CompareOp, Composite, DType, Result, Scalar, UnaryOp, Value};

use super::formula::formula;
use super::{Importer, scaled, single, widened};
use crate::call::Call;

pub(super) fn relu(b: &mut Builder, n: &mut Call) -> Result<Value> {
    b.composite(Composite::Relu, &[n.operand(0)?])
}

pub(super) fn gelu(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let is_tanh = n.choice("approximate", &[("none", false), ("tanh", true)])?;
    b.composite(if is_tanh { Composite::GeluTanh } else { Composite::Gelu }, &[n.operand(0)?])
}

pub(super) fn clip(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let mut bound = |name, default, index| match n.opset {
        ..11 => Ok(Some(b.number(x, n.float(name, default)?))),
        _ => n.optional(index).map(|bound| single(b, bound)).transpose(),
    };
    match (bound("min", f32::MIN, 1)?, bound("max", f32::MAX, 2)?) {
        (Some(low), Some(high)) => b.composite(Composite::Clip, &[x, low, high]),
        (Some(low), None) => b.binary(Max, x, low),
        (None, Some(high)) => b.binary(Min, x, high),
        (None, None) => Ok(x),
    }
}

/// `alpha * x + beta`, clipped to `0..=1`.
fn ramp(b: &mut Builder, x: Value, alpha: f64, beta: f64) -> Result<Value> {
    let line = scaled(b, x, alpha)?;
    let line = b.binary_with(Add, line, beta)?;
    let (low, high) = (b.number(x, 0.0), b.number(x, 1.0));
    b.composite(Composite::Clip, &[line, low, high])
}

pub(super) fn hard_sigmoid(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (alpha, beta) = (n.float("alpha", 0.2)?, n.float("beta", 0.5)?);
    widened(b, n.operand(0)?, |b, x| ramp(b, x, alpha, beta))
}

pub(super) fn hard_swish(b: &mut Builder, n: &mut Call) -> Result<Value> {
    widened(b, n.operand(0)?, |b, x| {
        let gate = ramp(b, x, 1.0 / 6.0, 0.5)?;
        b.binary(Mul, x, gate)
    })
}

pub(super) fn swish(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let alpha = n.float("alpha", 1.0)?;
    widened(b, n.operand(0)?, |b, x| {
        let argument = scaled(b, x, alpha)?;
        let gate = b.unary(UnaryOp::Sigmoid, argument)?;
        b.binary(Mul, x, gate)
    })
}

/// `below` where `x` is negative, and `x` elsewhere.
fn unless_negative(b: &mut Builder, x: Value, below: Value) -> Result<Value> {
    let zero = b.number(x, 0.0);
    let negative = b.compare(CompareOp::Lt, x, zero)?;
    b.select(negative, below, x)
}

pub(super) fn leaky_relu(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let alpha = n.float("alpha", 0.01)?;
    widened(b, n.operand(0)?, |b, x| {
        let below = scaled(b, x, alpha)?;
        unless_negative(b, x, below)
    })
}

pub(super) fn prelu(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, slope] = n.operands()?;
    let shape = b.shape(x).to_vec();
    let slope = b.broadcast_to(slope, &shape)?;
    let below = b.binary(Mul, x, slope)?;
    unless_negative(b, x, below)
}

pub(super) fn thresholded_relu(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let (threshold, zero) = (b.number(x, n.float("alpha", 1.0)?), b.number(x, 0.0));
    let above = b.compare(CompareOp::Lt, threshold, x)?;
    b.select(above, x, zero)
}

/// `alpha * (exp(argument) - 1)` where `x` is negative, and `x` elsewhere.
fn exponential_linear(b: &mut Builder, x: Value, argument: Value, alpha: f64) -> Result<Value> {
    let below = b.unary(UnaryOp::Expm1, argument)?;
    let below = scaled(b, below, alpha)?;
    unless_negative(b, x, below)
}

pub(super) fn elu(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let alpha = n.float("alpha", 1.0)?;
    widened(b, n.operand(0)?, |b, x| exponential_linear(b, x, x, alpha))
}

pub(super) fn celu(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let alpha = n.float("alpha", 1.0)?;
    widened(b, n.operand(0)?, |b, x| {
        let argument = b.binary_with(Div, x, alpha)?;
        exponential_linear(b, x, argument, alpha)
    })
}

pub(super) fn selu(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (alpha, gamma) = (n.float("alpha", 1.673_263_2)?, n.float("gamma", 1.050_701)?);
    widened(b, n.operand(0)?, |b, x| {
        let elu = exponential_linear(b, x, x, alpha)?;
        scaled(b, elu, gamma)
    })
}

/// `log(1 + exp(x))`, as `max(x, 0) + log1p(exp(-|x|))`, which cannot overflow.
fn smooth_ramp(b: &mut Builder, x: Value) -> Result<Value> {
    let steps = [UnaryOp::Abs, UnaryOp::Neg, UnaryOp::Exp, UnaryOp::Log1p];
    let bend = steps.into_iter().try_fold(x, |x, op| b.unary(op, x))?;
    let ramp = b.binary_with(Max, x, 0.0)?;
    b.binary(Add, ramp, bend)
}

pub(super) fn softplus(b: &mut Builder, n: &mut Call) -> Result<Value> {
    widened(b, n.operand(0)?, smooth_ramp)
}

pub(super) fn mish(b: &mut Builder, n: &mut Call) -> Result<Value> {
    widened(b, n.operand(0)?, |b, x| {
        let ramp = smooth_ramp(b, x)?;
        let gate = b.unary(UnaryOp::Tanh, ramp)?;
        b.binary(Mul, x, gate)
    })
}

pub(super) fn softsign(b: &mut Builder, n: &mut Call) -> Result<Value> {
    widened(b, n.operand(0)?, |b, x| {
        let magnitude = b.unary(UnaryOp::Abs, x)?;
        let divisor = b.binary_with(Add, magnitude, 1.0)?;
        b.binary(Div, x, divisor)
    })
}

pub(super) fn shrink(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (x, bias, limit) = (n.operand(0)?, n.float("bias", 0.0)?, n.float("lambd", 0.5)?);
    let dtype = b.dtype(x);
    let wide = if dtype.is_float() { dtype.computed() } else { DType::F64 };
    // A whole bias leaves integers exact, even those that f64 would round.
    let shifted = if dtype.is_integer() && bias.fract() == 0.0 { dtype } else { wide };
    let bias = b.scalar(match shifted.is_float() {
        true => Scalar::from_f64(shifted, bias),
        false => Scalar::from_int(shifted, bias as i128),
    });
    formula(b, [x, bias], |[x, bias]| {
        let (real, x) = (x.cast(wide), x.cast(shifted));
        let high = x.like(0.0).unless(real.above(limit), x - bias);
        high.unless(real.below(-limit), x + bias).cast(dtype)
    })
}

/// An activation of the first operand, times the second.
pub(super) fn gated(b: &mut Builder, n: &mut Call, activation: Importer) -> Result<Value> {
    let gate = activation(b, n)?;
    let shape = b.shape(gate).to_vec();
    let value = b.conform(n.operand(1)?, &shape, "the gate and the value differ in shape")?;
    b.binary(Mul, gate, value)
}
