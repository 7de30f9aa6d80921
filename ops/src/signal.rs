//! The windows and filters that go with Fourier transforms.

use std::f64::consts::TAU;

use crate::elementary::{atan, atan2};
use crate::fourier::Transform;
use crate::prelude::*;

/// The coefficients of [`cosine_window`] for Hann's window.
pub const HANN: [f64; 2] = [0.5, -0.5];
/// Those for Blackman's.
pub const BLACKMAN: [f64; 3] = [0.42, -0.5, 0.08];

/// A window that is a sum of cosines, with a coefficient for each multiple of the angle.
pub fn cosine_window(
    b: &mut Builder,
    len: Size,
    coefficients: &[f64],
    periodic: bool,
    dtype: DType,
) -> Result {
    let (period, positions) = (if periodic { len.clone() } else { &len - 1 }, iota(b, len)?);
    formula(b, [positions], |[positions]| {
        let angle = positions.cast(DType::F64) * TAU / &period;
        let terms = coefficients.iter().enumerate().skip(1);
        let terms = terms.map(|(k, &coefficient)| (angle * k as f64).map(Cos) * coefficient);
        terms.fold(angle.like(coefficients[0]), |sum, term| sum + term).cast(dtype)
    })
}

/// A window, but 1 if it has one element, which then stands for its middle and not for an edge.
pub fn open_if_single(b: &mut Builder, window: Value) -> Result {
    let len = b.size_value(&b[window].ty.count(), DType::I64)?;
    formula(b, [window, len], |[window, len]| window.unless(len.equals(1.0), 1.0))
}

/// The `[len / 2 + 1, filters]` triangles for a transform of length `len`. Their corners are evenly
/// spaced in mels, and are rounded down to whole bins. The rate and the edges are in hertz.
pub fn mel_weights(
    b: &mut Builder,
    filters: Size,
    len: Size,
    [rate, low, high]: [Value; 3],
    dtype: DType,
) -> Result {
    let operands = [iota(b, &filters + 2)?, single(b, rate)?, single(b, low)?, single(b, high)?];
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

/// The frequency of each bin of a transform of samples that are `spacing` apart, in f64.
pub fn frequencies(b: &mut Builder, len: &Size, spacing: f64, one_sided: bool) -> Result {
    let bins = iota(b, if one_sided { len.floor_div(2) + 1 } else { len.clone() })?;
    formula(b, [bins], |[bin]| {
        let bin = if one_sided { bin } else { bin.unless((bin * 2.0).at_least(len), bin - len) };
        bin.cast(DType::F64) / len / spacing
    })
}

/// Transforms each frame of `[batch, length, parts]`, for `[batch, frames, frequencies, 2]`.
pub fn stft(
    b: &mut Builder,
    x: Value,
    window: Option<Value>,
    stride: usize,
    transform: &Transform,
) -> Result {
    let size = transform.len.clone();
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

/// The angle of each frequency. The sign of a zero in a spectrum is an accident of the order of sums,
/// so each counts as positive: an empty frequency gives 0, and a negative real one π.
pub fn phase(b: &mut Builder, parts: [Value; 2]) -> Result {
    let [y, x] = parts.map(|part| formula(b, [part], |[v]| unsigned_zero(v)));
    atan2(b, [y?, x?])
}

/// As [`phase`], for `atan(y / x)`, which is from -π/2 to π/2.
pub fn phase_in_half_turn(b: &mut Builder, parts: [Value; 2]) -> Result {
    formula(b, parts, |[y, x]| {
        (y / unsigned_zero(x).unless(x.equals(0.0) & y.equals(0.0), 1.0)).with(atan)
    })
}

/// `x`, with 0 in place of -0. The gradient passes through either.
fn unsigned_zero(x: Term) -> Term {
    let held = x.with(|b, x| b.composite(Composite::StopGradient, &[x]));
    x.unless(x.equals(0.0), x - held)
}
