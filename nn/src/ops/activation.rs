//! Activation functions, and dropout.

use tenfuse_ir::{Composite, Real, Result};

use super::elementwise::functions;
use super::promote::widened;
use super::{Axes, exp, expm1, ge, gt, le, log1p, sigmoid, tanh, r#where};
use crate::step::{build, node, step};
use crate::var::Var;

fn composite(composite: Composite, x: &Var) -> Result<Var> {
    build([x], |b, x| b.composite(composite, &x))
}

functions! {
    /// `max(x, 0)`.
    relu(x) = composite(Composite::Relu, x);
    /// `x`, clipped to `0..=6`. Unlike that of `clip`, its gradient is 0 at the bounds.
    relu6(x) = Ok(r#where(ge(x, 6), 6, relu(x)));
    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    gelu(x) = composite(Composite::Gelu, x);
    /// The tanh formula for GELU, which differs from it by up to 4.7e-4.
    gelu_tanh(x) = composite(Composite::GeluTanh, x);
    /// `x * sigmoid(x)`.
    silu(x) = widened(x, |x| x * sigmoid(x));
    /// `log(1 + exp(x))`, without overflow.
    softplus(x) = widened(x, |x| {
        // Choosing a side, and not taking `abs` and `max`, keeps every derivative right at 0.
        let positive = gt(x, 0);
        r#where(&positive, x, 0) + log1p(exp(r#where(&positive, -x, x)))
    });
    /// `log(sigmoid(x))`, without overflow.
    logsigmoid(x) = Ok(-softplus(-x));
    /// `x * tanh(softplus(x))`.
    mish(x) = widened(x, |x| x * tanh(softplus(x)));
    /// `x / 6 + 1 / 2`, clipped to `0..=1`. Its gradient is 0 at the bounds.
    hardsigmoid(x) = widened(x, |x| {
        r#where(le(x, -3), 0, r#where(ge(x, 3), 1, x * (1.0 / 6.0) + 0.5))
    });
    /// `x * hardsigmoid(x)`.
    hardswish(x) = widened(x, |x| x * hardsigmoid(x));
}

/// `x` where it is positive, and `negative_slope * x` elsewhere.
#[track_caller]
pub fn leaky_relu(x: impl Into<Var>, negative_slope: f64) -> Var {
    step("leaky_relu", [x.into()], |[x]| Ok(r#where(gt(x, 0), x, x * negative_slope)))
}

/// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
#[track_caller]
pub fn elu(x: impl Into<Var>, alpha: f64) -> Var {
    let elu = |x: &Var| {
        // An overflow on the side that is not chosen would make the gradient NaN.
        let positive = gt(x, 0);
        r#where(&positive, x, expm1(r#where(&positive, 0, x)) * alpha)
    };
    step("elu", [x.into()], |[x]| widened(x, elu))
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
