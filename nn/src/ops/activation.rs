//! Activation functions, and dropout.

use tenfuse_ops::{activation, normalize};

use super::Axes;
use super::linear::same_type;
use super::prelude::*;
use super::promote::in_reals;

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
    /// `x / (1 + |x|)`.
    softsign(x) = in_reals(x, activation::softsign);
    /// [`elu`] with the constants that keep a mean of 0 and a variance of 1.
    selu(x) = in_reals(x, activation::selu);
    /// [`leaky_relu`] with one slope, or with one for each channel along axis 1.
    prelu(x, weight) = same_type(x, [weight]).and_then(|()| build([x, weight], |b, [x, weight]| {
        ensure!(rank(b, weight) <= 1, Model, "the weight must be a vector");
        let slope = match rank(b, x) {
            ..2 => tenfuse_ops::single(b, weight)?,
            rank => b.along(weight, 1, rank)?,
        };
        activation::prelu(b, x, slope)
    }));
    /// `x` where it is positive, and `negative_slope * x` elsewhere.
    leaky_relu(x, negative_slope: f64) =
        in_reals(x, |b, x| activation::leaky_relu(b, x, negative_slope));
    /// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
    elu(x, alpha: f64) = in_reals(x, |b, x| activation::elu(b, x, alpha, 1.0, 1.0));
    /// `x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere.
    celu(x, alpha: f64) = {
        ensure!(alpha != 0.0, Model, "alpha cannot be 0");
        in_reals(x, |b, x| activation::elu(b, x, alpha, alpha, 1.0))
    };
}

fn shrunk(x: &Var, lambd: f64, bias: f64) -> Result<Var> {
    ensure!(lambd >= 0.0, Model, "lambd cannot be {lambd}");
    in_reals(x, |b, x| activation::shrink(b, x, lambd, bias, true))
}

functions! {
    /// `x` moved towards 0 by `lambd`, but not past it.
    softshrink(x, lambd: f64) = shrunk(x, lambd, lambd);
    /// 0 where `|x|` is at most `lambd`, and `x` elsewhere.
    hardshrink(x, lambd: f64) = shrunk(x, lambd, 0.0);
    /// `value` where `x` is at most `threshold`, and `x` elsewhere.
    threshold(x, threshold: f64, value: f64) =
        build([x], |b, [x]| activation::threshold(b, x, threshold, value));
    /// The first half of an axis, times the sigmoid of the second.
    glu(x, position: i64) = in_reals(x, |b, x| activation::glu(b, x, axis(position, rank(b, x))?));
    /// 1 at the first largest element over these axes together, and 0 elsewhere.
    hardmax(x, axes: impl Into<Axes>) =
        build([x], |b, [x]| normalize::hardmax(b, x, &axes.into().within(rank(b, x))?));
    /// Softmax over these axes together.
    softmax(x, axes: impl Into<Axes>) = composite(Composite::Softmax(axes.into().of(x)?), x);
    /// The logarithm of [`softmax`], without overflow.
    log_softmax(x, axes: impl Into<Axes>) = composite(Composite::LogSoftmax(axes.into().of(x)?), x);
    /// `x`. In training mode, a share `p` of the elements is zeroed and the rest are scaled up.
    dropout(x, p: f64) = build([x], |b, x| b.composite(Composite::Dropout(Real(p)), &x));
}
