//! Activation functions.

use tenfuse_ops::activation as act;
use tenfuse_ops::recurrent::Activation;

use super::prelude::*;

pub fn gelu(b: &mut Builder, n: &mut Call) -> Result {
    let is_tanh = n.choice("approximate", &[("none", false), ("tanh", true)])?;
    b.composite(if is_tanh { Composite::GeluTanh } else { Composite::Gelu }, &[n.operand(0)?])
}

pub fn clip(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let mut bound = |name, default, index| match n.opset {
        ..11 => Ok(Some(b.number(x, n.float(name, default)?))),
        _ => n.optional(index).map(|bound| single(b, bound)).transpose(),
    };
    match [bound("min", f32::MIN, 1)?, bound("max", f32::MAX, 2)?] {
        [None, None] => Ok(x),
        bounds => act::clip(b, x, bounds),
    }
}

/// In ONNX Runtime the input may broadcast to the slope too.
pub fn prelu(b: &mut Builder, n: &mut Call) -> Result {
    let [mut x, slope] = n.operands()?;
    let [own, other] = [x, slope].map(|operand| b.shape(operand).to_vec());
    let mut fits = other.len() <= own.len();
    for (from, to) in other.iter().rev().zip(own.iter().rev()) {
        let usual = Condition::broadcasts(from, to);
        fits = fits && n.presumes(b, usual, "the slope does not broadcast to the input")?;
    }
    if !fits {
        let shape = b.broadcast_shapes(&own, &other)?;
        x = b.broadcast_to(x, &shape)?;
    }
    act::prelu(b, x, slope)
}

pub fn swish(b: &mut Builder, n: &mut Call) -> Result {
    act::swish(b, n.operand(0)?, n.float("alpha", 1.0)?)
}

pub fn selu(b: &mut Builder, n: &mut Call) -> Result {
    act::elu(b, n.operand(0)?, n.float("alpha", 1.673_263_2)?, 1.0, n.float("gamma", 1.050_701)?)
}

/// An activation of the first operand, times the second.
pub fn gated(b: &mut Builder, n: &mut Call, activation: Import) -> Result {
    activation(b, n).and_then(|gate| act::gated(b, gate, n.operand(1)?))
}

/// The activation that another operator names. `parameter` gives its first or second, or else the default.
pub fn named(
    name: &str,
    parameter: &mut dyn FnMut(usize, Option<f64>) -> Result<f64>,
) -> Result<Activation> {
    type Function = fn(&mut Builder, Value, f64, f64) -> Result;
    let (function, defaults): (Function, &[Option<f64>]) = match &*name.to_lowercase() {
        "relu" => (|b, x, _, _| act::relu(b, x), &[]),
        "tanh" => (|b, x, _, _| b.unary(UnaryOp::Tanh, x), &[]),
        "sigmoid" => (|b, x, _, _| b.unary(UnaryOp::Sigmoid, x), &[]),
        "softsign" => (|b, x, _, _| act::softsign(b, x), &[]),
        "softplus" => (|b, x, _, _| act::softplus(b, x), &[]),
        "affine" => (act::affine, &[Some(1.0), Some(0.0)]),
        "leakyrelu" => (|b, x, slope, _| act::leaky_relu(b, x, slope), &[Some(0.01)]),
        "thresholdedrelu" => (|b, x, limit, _| act::thresholded_relu(b, x, limit), &[Some(1.0)]),
        "elu" => (|b, x, alpha, _| act::elu(b, x, alpha, 1.0, 1.0), &[Some(1.0)]),
        "scaledtanh" => (act::scaled_tanh, &[None, None]),
        "hardsigmoid" => (act::ramp, &[Some(0.2), Some(0.5)]),
        "celu" => (|b, x, alpha, _| act::elu(b, x, alpha, alpha, 1.0), &[Some(1.0)]),
        "selu" => (|b, x, alpha, gamma| act::elu(b, x, alpha, 1.0, gamma), &[None, None]),
        "parametricsoftplus" => (act::scaled_softplus, &[None, None]),
        "hardswish" => (|b, x, _, _| act::hardswish(b, x), &[]),
        "silu" => (|b, x, _, _| act::swish(b, x, 1.0), &[]),
        "clip" => (clip_between, &[None, None]),
        _ => bail!(Unsupported, "the activation '{name}' is not supported"),
    };
    let [first, second] = [0, 1].map(|at| defaults.get(at).map_or(Ok(0.0), |&x| parameter(at, x)));
    Ok(Activation(function, first?, second?))
}

fn clip_between(b: &mut Builder, x: Value, low: f64, high: f64) -> Result {
    let bounds = [low, high].map(|bound| Some(b.number(x, bound)));
    act::clip(b, x, bounds)
}
