//! The Fourier operators, and the windows and filters that go with them.

use std::f64::consts::TAU;

use tenfuse_ir::BinaryOp::Mul;
use tenfuse_ir::UnaryOp::{Cos, Expm1, Floor, Log1p};
use tenfuse_ir::graph::{Span, WindowSpec};
use tenfuse_ir::{Builder, DType, Op, Result, Size, Value, bail, ensure};

use super::formula::formula;
use super::fourier::Transform;
use super::{dimensions, rank, single, widened};
use crate::call::{self, Call, positive};
use crate::tensor;

fn output_type(n: &mut Call) -> Result<DType> {
    tensor::dtype(n.int("output_datatype")?.unwrap_or(1))
}

/// A window that is a sum of cosines, with a coefficient for each multiple of the angle.
pub(super) fn cosine_window(b: &mut Builder, n: &mut Call, coefficients: &[f64]) -> Result<Value> {
    let (len, dtype) = (n.size(b, 0)?, output_type(n)?);
    let period = if n.flag("periodic", true)? { len.clone() } else { &len - 1 };
    let positions = b.add(Op::Iota(len), &[])?;
    formula(b, [positions], |[positions]| {
        let angle = positions.cast(DType::F64) * TAU / &period;
        let terms = coefficients.iter().enumerate().skip(1);
        let terms = terms.map(|(k, &coefficient)| (angle * k as f64).map(Cos) * coefficient);
        terms.fold(angle.like(coefficients[0]), |sum, term| sum + term).cast(dtype)
    })
}

pub(super) fn hamming_window(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let coefficients = match n.opset {
        ..29 => [25.0 / 46.0, -21.0 / 46.0],
        _ => [n.float("alpha", 0.54)?, -n.float("beta", 0.46)?],
    };
    cosine_window(b, n, &coefficients)
}

/// Triangles whose corners are evenly spaced in mels, and are rounded down to whole bins.
pub(super) fn mel_weights(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (filters, len, dtype) = (n.size(b, 0)?, n.size(b, 1)?, output_type(n)?);
    let [rate, low, high] = [2, 3, 4].map(|index| single(b, n.operand(index)?));
    let operands = [b.add(Op::Iota(&filters + 2), &[])?, rate?, low?, high?];
    let corners = formula(b, operands, |terms| {
        let [corner, rate, low, high] = terms.map(|term| term.cast(DType::F64));
        let [low, high] = [low, high].map(|hertz| (hertz / 700.0).map(Log1p));
        let hertz = (corner * ((high - low) / &(&filters + 2)) + low).map(Expm1) * 700.0;
        (hertz * &(&len + 1) / rate).map(Floor)
    })?;
    // Bins are whole numbers, which f32 holds exactly up to here.
    let is_exact = dtype.computed() == DType::F32 && len.at_most(1i64 << f32::MANTISSA_DIGITS);
    let wide = if is_exact { DType::F32 } else { DType::F64 };
    let corners = b.cast(corners, wide)?;
    let [left, top, right] = [0, 1, 2].map(|first| b.slice(corners, 0, Span::new(first, &filters)));
    let bins = b.positions(&[len.floor_div(2) + 1, Size::ONE], 0)?;
    formula(b, [bins, left?, top?, right?], |[bin, left, top, right]| {
        let bin = bin.cast(wide);
        let rises = bin.below(top);
        let slope =
            (right - bin).unless(rises, bin - left) / (right - top).unless(rises, top - left);
        slope.max(0.0).unless(bin.equals(top), 1.0).cast(dtype)
    })
}

pub(super) fn dft(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let axis = match n.opset {
        ..20 => n.int("axis")?.unwrap_or(1),
        _ => match n.integers(b, 2)?.as_deref() {
            None => -2,
            Some(&[axis]) => axis,
            Some(_) => bail!(Model, "it needs one axis"),
        },
    };
    let (axis, mut order) = (call::axis(axis, rank(b, x))?, Vec::from_iter(0..rank(b, x)));
    ensure!(axis + 1 < order.len(), Model, "the last axis holds the parts of complex numbers");
    order.swap(axis, rank(b, x) - 2);
    let (inverse, one_sided) = (n.flag("inverse", false)?, n.flag("onesided", false)?);
    let len = match n.optional(1) {
        Some(_) => n.size(b, 1)?,
        None if inverse && one_sided => (&b.shape(x)[axis] - 1) * 2,
        None => b.shape(x)[axis].clone(),
    };
    let x = b.permute(x, &order)?;
    let result = Transform { len, inverse, one_sided }.apply(b, x)?;
    b.permute(result, &order)
}

pub(super) fn stft(b: &mut Builder, n: &mut Call) -> Result<Value> {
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
    let (size, stride) = (len.clone(), positive("frame_step", step)?);
    let transform = Transform { len, inverse: false, one_sided: n.flag("onesided", true)? };
    widened(b, x, |b, x| {
        let spec = WindowSpec::new(1, size.clone(), stride, 1);
        let mut frames = b.add(Op::Window(spec), &[x])?;
        if let Some(window) = window {
            let window = b.conform(window, &[size], "the window is not as long as a frame")?;
            let window = b.cast(window, b.dtype(x))?;
            frames = b.binary(Mul, frames, window)?;
        }
        let frames = b.transpose(frames)?;
        transform.apply(b, frames)
    })
}
