//! Activation functions, and dropout.

use tenfuse_ir::{Composite, Real, Result};
use tenfuse_ops::activation;

use super::Axes;
use super::elementwise::functions;
use super::promote::in_reals;
use crate::step::{build, node, step};
use crate::var::Var;

fn composite(composite: Composite, x: &Var) -> Result<Var> {
    build([x], |b, x| b.composite(composite, &x))
}

functions! {
    /// `max(x, 0)`.
    relu(x) = build([x], |b, [x]| activation::relu(b, x));
    /// `x`, clipped to `0..=6`. Unlike that of `clip`, its gradient is 0 at the bounds.
    relu6(x) = build([x], |b, [x]| activation::capped_relu(b, x, 6.0));
    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    gelu(x) = composite(Composite::Gelu, x);
    /// The tanh formula for GELU, which differs from it by up to 4.7e-4.
    gelu_tanh(x) = composite(Composite::GeluTanh, x);
    /// `x * sigmoid(x)`.
    silu(x) = in_reals(x, |b, x| activation::swish(b, x, 1.0));
    /// `log(1 + exp(x))`, without overflow.
    softplus(x) = in_reals(x, activation::softplus);
    /// `log(sigmoid(x))`, without overflow.
    logsigmoid(x) = in_reals(x, activation::logsigmoid);
    /// `x * tanh(softplus(x))`.
    mish(x) = in_reals(x, activation::mish);
    /// `x / 6 + 1 / 2`, clipped to `0..=1`. Its gradient is 0 at the bounds.
    hardsigmoid(x) = in_reals(x, activation::hardsigmoid);
    /// `x * hardsigmoid(x)`.
    hardswish(x) = in_reals(x, activation::hardswish);
}

/// `x` where it is positive, and `negative_slope * x` elsewhere.
#[track_caller]
pub fn leaky_relu(x: impl Into<Var>, negative_slope: f64) -> Var {
    step("leaky_relu", [x.into()], |[x]| {
        in_reals(x, |b, x| activation::leaky_relu(b, x, negative_slope))
    })
}

/// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
#[track_caller]
pub fn elu(x: impl Into<Var>, alpha: f64) -> Var {
    step("elu", [x.into()], |[x]| in_reals(x, |b, x| activation::elu(b, x, alpha, 1.0, 1.0)))
}

/// Softmax over these axes together.
#[track_caller]
pub fn softmax(x: impl Into<Var>, axes: impl Into<Axes>) -> Var {
    step("softmax", [x.into()], |[x]| composite(Composite::Softmax(axes.into().of(x)?), x))
}

/// The logarithm of [`softmax`], without overflow.
#[track_caller]
pub fn log_softmax(x: impl Into<Var>, axes: impl Into<Axes>) -> Var {
    step("log_softmax", [x.into()], |[x]| composite(Composite::LogSoftmax(axes.into().of(x)?), x))
}

/// `x`. In training mode, a share `p` of the elements is zeroed and the rest are scaled up.
#[track_caller]
pub fn dropout(x: impl Into<Var>, p: f64) -> Var {
    node("dropout", [x.into()], |b, x| b.composite(Composite::Dropout(Real(p)), &x))
}
