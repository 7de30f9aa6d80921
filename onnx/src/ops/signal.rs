//! The Fourier operators, and the windows and filters that go with them.

use tenfuse_ops::fourier::Transform;

use super::prelude::*;

fn output_type(n: &mut Call) -> Result<DType> {
    tensor::dtype(n.int("output_datatype")?.unwrap_or(1))
}

pub fn cosine_window(b: &mut Builder, n: &mut Call, coefficients: &[f64]) -> Result {
    let len = n.size(b, 0)?;
    ops::signal::cosine_window(b, len, coefficients, n.flag("periodic", true)?, output_type(n)?)
}

pub fn hamming_window(b: &mut Builder, n: &mut Call) -> Result {
    let coefficients = match n.opset {
        ..29 => [25.0 / 46.0, -21.0 / 46.0],
        _ => [n.float("alpha", 0.54)?, -n.float("beta", 0.46)?],
    };
    cosine_window(b, n, &coefficients)
}

pub fn mel_weights(b: &mut Builder, n: &mut Call) -> Result {
    let (filters, len, [_, _, rate, low, high]) = (n.size(b, 0)?, n.size(b, 1)?, n.operands()?);
    ops::signal::mel_weights(b, filters, len, [rate, low, high], output_type(n)?)
}

pub fn dft(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let axis = match n.opset {
        ..20 => n.int("axis")?.unwrap_or(1),
        _ => match n.integers(b, 2)?.as_deref() {
            None => -2,
            Some(&[axis]) => axis,
            Some(_) => bail!(Model, "it needs one axis"),
        },
    };
    let axis = ops::axis(axis, rank(b, x))?;
    let (inverse, one_sided) = (n.flag("inverse", false)?, n.flag("onesided", false)?);
    let len = match n.optional(1) {
        Some(_) => n.size(b, 1)?,
        None if inverse && one_sided => (&b.shape(x)[axis] - 1) * 2,
        None => b.shape(x)[axis].clone(),
    };
    if n.presumes(b, Condition::at_most(1, &len), "the transform has no length")? {
        return Transform::new(len, inverse, one_sided).along(b, x, axis);
    }
    let result = Transform::new(len.maximum(1), inverse, one_sided).along(b, x, axis)?;
    if one_sided && !inverse { Ok(result) } else { b.slice(result, axis, Span::new(0, len)) }
}

pub fn stft(b: &mut Builder, n: &mut Call) -> Result {
    let (mut x, window) = (n.operand(0)?, n.optional(2));
    // PyTorch exports a real signal without the last axis.
    if let [batch, len] = b.shape(x) {
        x = b.reshape(x, &[batch.clone(), len.clone(), Size::ONE])?;
    }
    let [_, whole, _] = dimensions(b, x)?;
    let Some(&[step]) = n.integers(b, 1)?.as_deref() else { bail!(Model, "it needs one step") };
    let len = match (n.optional(3), window) {
        (Some(_), _) => n.size(b, 3)?,
        (None, Some(window)) => b[window].ty.count(),
        (None, None) => whole,
    };
    let transform = Transform::new(len, false, n.flag("onesided", true)?);
    ops::signal::stft(b, x, window, positive("frame_step", step)?, &transform)
}
