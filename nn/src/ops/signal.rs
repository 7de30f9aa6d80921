//! Fourier transforms, and the windows and filters that go with them.
//!
//! There is no complex type: a complex tensor has a last axis of 2, as `torch.view_as_real` gives.

use tenfuse_ops::fourier::{Divisor, Transform};
use tenfuse_ops::pad::centre;
use tenfuse_ops::signal::{self, BLACKMAN, HANN};

use super::prelude::*;
use super::promote::{in_reals, real};
use super::{PadMode, cast, ones, pad, squeeze, transpose, unsqueeze};

/// Which of a transform and its inverse divides by the length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FftNorm {
    /// The inverse.
    Backward,
    /// The transform.
    Forward,
    /// Both divide by its square root.
    Ortho,
}

options! {
    /// The form of [`fft`] and its relatives.
    FftOptions {
        /// The length of the signal. The input is cut or padded with zeros to fit it.
        n: Option<Size> = None,
        /// The axis to transform. The last axis of a complex tensor is not counted.
        dim: i64 = -1,
        /// The scale.
        norm: FftNorm = FftNorm::Backward,
    }
}

/// `x` with a last axis that is known to hold both parts of complex numbers, or only the real one.
fn complex(x: &Var) -> Result<Var> {
    let complaint = "a complex tensor must have a last axis of 2";
    let mut shape = x.shape()?;
    let [_, .., parts] = &mut shape[..] else { bail!(Model, "{complaint}, after another") };
    if *parts != 1 {
        *parts = 2.into();
    }
    build([x], |b, [x]| b.conform(x, &shape, complaint))
}

fn transformed(x: &Var, options: &FftOptions, inverse: bool, one_sided: bool) -> Result<Var> {
    let x = complex(x)?;
    let at = axis(options.dim, x.rank()? - 1)?;
    let held = x.shape()?.swap_remove(at);
    let len = options.n.clone().unwrap_or(if inverse && one_sided { (held - 1) * 2 } else { held });
    let divisor = match (options.norm, inverse) {
        (FftNorm::Ortho, _) => Divisor::Root,
        (FftNorm::Backward, true) | (FftNorm::Forward, false) => Divisor::Length,
        (FftNorm::Backward, false) | (FftNorm::Forward, true) => Divisor::One,
    };
    in_reals(&x, |b, x| Transform { len, inverse, one_sided, divisor }.along(b, x, at))
}

functions! {
    /// The discrete Fourier transform, in O(n log n) time for any length.
    ///
    /// A complex tensor has a last axis of 2, for the real and the imaginary part. In an operand it may
    /// be 1, for only the real part.
    fft(x, options: &FftOptions) = transformed(x, options, false, false);
    /// The inverse of [`fft`].
    ifft(x, options: &FftOptions) = transformed(x, options, true, false);
    /// The first `n / 2 + 1` complex frequencies of a real signal. The rest would be their mirror image.
    rfft(x, options: &FftOptions) = {
        axis(options.dim, x.rank()?)?;
        transformed(&unsqueeze(x, -1), options, false, true)
    };
    /// The real signal that has this [`rfft`]. Its length is even, unless `n` says otherwise.
    irfft(x, options: &FftOptions) = Ok(squeeze(transformed(x, options, true, true)?, -1));
}

options! {
    /// The form of [`stft`].
    StftOptions {
        /// The step between frames, which by default is a quarter of one.
        hop_length: Option<usize> = None,
        /// The length of the window, which by default is a frame's. A shorter one lies in the middle.
        win_length: Option<Size> = None,
        /// The weights within the window, which by default are ones.
        window: Option<Var> = None,
        /// Whether each end of the signal is padded by half a frame.
        center: bool = true,
        /// What it is padded with.
        pad_mode: PadMode = PadMode::Reflect,
        /// Whether to divide by the square root of a frame's length.
        normalized: bool = false,
        /// Whether to keep only `n_fft / 2 + 1` frequencies, which is the default for a real signal.
        onesided: Option<bool> = None,
    }
}

/// The transform of each frame of `n_fft` samples, as a complex `[batch, frequencies, frames, 2]`.
///
/// The signal is a real `[batch, length]` or a complex `[batch, length, 2]`. A real one needs no batch.
#[track_caller]
pub fn stft(x: impl Into<Var>, n_fft: impl Into<Size>, options: &StftOptions) -> Var {
    let len = n_fft.into();
    step("stft", [x.into()], |[x]| {
        let rank = x.rank()?;
        let mut x = match rank {
            1 => unsqueeze(unsqueeze(x, 0), -1),
            2 => unsqueeze(x, -1),
            3 => complex(x)?,
            _ => bail!(Model, "the signal must be [length], [batch, length] or [batch, length, 2]"),
        };
        let is_real = x.size(-1) == 1;
        let one_sided = options.onesided.unwrap_or(is_real);
        ensure!(is_real || !one_sided, Model, "a complex signal's spectrum cannot be one-sided");
        let hop = options.hop_length.or(len.as_usize().map(|len| len / 4));
        let Some(hop @ 1..=0x7fff_ffff) = hop else {
            bail!(Model, "an n_fft of {len} needs a hop_length, which is positive and below 2^31")
        };
        if options.center {
            let half = len.floor_div(2);
            x = pad(x, &[Size::ZERO, Size::ZERO, half.clone(), half], options.pad_mode);
        }
        let (width, dtype) =
            ([options.win_length.clone().unwrap_or(len.clone())], real(x.dtype()?));
        let window =
            options.window.clone().or_else(|| (width[0] != len).then(|| ones(&width, dtype)));
        let (window, whole) = (optional(&window)?, x.size(1));
        let divisor = if options.normalized { Divisor::Root } else { Divisor::One };
        let frames = in_reals(&x, |b, x| {
            b.require(Condition::at_most(1, &width[0]), "the window has no length")?;
            b.require(Condition::at_most(&width[0], &len), "win_length is over n_fft")?;
            b.require(Condition::at_most(&len, whole), "the signal is shorter than n_fft")?;
            let window = window.map(|window| {
                let window = b.conform(window, &width, "the window's length must be win_length")?;
                centre(b, window, 0, &len, false)
            });
            let transform = Transform { len, inverse: false, one_sided, divisor };
            signal::stft(b, x, window.transpose()?, hop, &transform)
        })?;
        let spectra = transpose(frames, 1, 2);
        Ok(if rank == 1 { squeeze(spectra, 0) } else { spectra })
    })
}

options! {
    /// The form of [`hann_window`] and its relatives.
    WindowOptions {
        /// Whether it is a symmetric window of one more element, without the last, as suits [`stft`].
        periodic: bool = true,
        /// The type of the result.
        dtype: DType = DType::F32,
    }
}

fn of_floats(dtype: DType) -> Result<DType> {
    ensure!(dtype.is_float(), Model, "the result must have a float type, not {dtype}");
    Ok(dtype)
}

fn cosine_window(len: Size, coefficients: &[f64], options: &WindowOptions) -> Result<Var> {
    build([], |b, []| {
        let dtype = of_floats(options.dtype)?;
        let window = signal::cosine_window(b, len, coefficients, options.periodic, dtype)?;
        signal::open_if_single(b, window)
    })
}

functions! {
    /// `0.5 - 0.5 * cos(angle)` over one turn.
    hann_window(length: impl Into<Size>, options: &WindowOptions) =
        cosine_window(length.into(), &HANN, options);
    /// `alpha - beta * cos(angle)` over one turn. Hamming's own numbers are 0.54 and 0.46.
    hamming_window(length: impl Into<Size>, alpha: f64, beta: f64, options: &WindowOptions) =
        cosine_window(length.into(), &[alpha, -beta], options);
    /// `0.42 - 0.5 * cos(angle) + 0.08 * cos(2 * angle)` over one turn.
    blackman_window(length: impl Into<Size>, options: &WindowOptions) =
        cosine_window(length.into(), &BLACKMAN, options);
}

/// The `[n_fft / 2 + 1, n_mels]` triangles that sum a spectrum into bands between two frequencies.
///
/// This is ONNX's MelWeightMatrix. It rounds the corners down to whole bins, which torchaudio does not.
#[track_caller]
pub fn mel_weight_matrix(
    n_mels: impl Into<Size>,
    n_fft: impl Into<Size>,
    sample_rate: f64,
    f_min: f64,
    f_max: f64,
    dtype: DType,
) -> Var {
    step("mel_weight_matrix", [], |[]| {
        let ordered = 0.0 <= f_min && f_min < f_max && f_max <= sample_rate / 2.0;
        let fits = ordered && sample_rate.is_finite();
        ensure!(
            fits,
            Model,
            "{f_min} to {f_max} is not a band within half a rate of {sample_rate}"
        );
        let (bands, len) = (n_mels.into(), n_fft.into());
        let hertz = [sample_rate, f_min, f_max].map(|hertz| cast(hertz, DType::F64));
        build(hertz.each_ref(), |b, hertz| {
            b.require(Condition::at_most(0, &bands), "n_mels is negative")?;
            b.require(Condition::at_most(1, &len), "the transform has no length")?;
            signal::mel_weights(b, bands, len, hertz, of_floats(dtype)?)
        })
    })
}
