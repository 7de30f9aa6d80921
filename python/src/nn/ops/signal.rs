//! Fourier transforms, windows and filters.

use pyo3::prelude::*;
use tenfuse::ops::{self, FftNorm, FftOptions, PadMode, StftOptions, WindowOptions};
use tenfuse::{DType, Size, Var};

use crate::nn::arguments::{arguments, word};
use crate::nn::table::table;

table! {
    fft(x: Var; options: FftOptions { n: Option<Size>, dim: i64, norm: FftNorm }) -> Var;
    ifft(x: Var; options: FftOptions { n: Option<Size>, dim: i64, norm: FftNorm }) -> Var;
    rfft(x: Var; options: FftOptions { n: Option<Size>, dim: i64, norm: FftNorm }) -> Var;
    irfft(x: Var; options: FftOptions { n: Option<Size>, dim: i64, norm: FftNorm }) -> Var;
    stft(
        x: Var, n_fft: Size;
        options: StftOptions {
            hop_length: Option<usize>, win_length: Option<Size>, window: Option<Var>, center: bool,
            pad_mode: PadMode, normalized: bool, onesided: Option<bool>,
        }
    ) -> Var;

    hann_window(window_length: Size; options: WindowOptions { periodic: bool, dtype: DType }) -> Var;
    hamming_window(
        window_length: Size, alpha: f64, beta: f64;
        options: WindowOptions { periodic: bool, dtype: DType }
    ) -> Var;
    blackman_window(
        window_length: Size; options: WindowOptions { periodic: bool, dtype: DType }
    ) -> Var;
    mel_weight_matrix(
        n_mels: Size, n_fft: Size, sample_rate: f64, f_min: f64, f_max: Option<f64>, dtype: DType
    ) -> Var => {
        let f_max = f_max.unwrap_or(sample_rate / 2.0);
        ops::mel_weight_matrix(n_mels, n_fft, sample_rate, f_min, f_max, dtype)
    };
}

arguments! {
    FftNorm: "str | None" = |value| if value.object.is_none() {
        Ok(FftNorm::Backward)
    } else {
        word(value, &[
            ("backward", FftNorm::Backward),
            ("forward", FftNorm::Forward),
            ("ortho", FftNorm::Ortho),
        ])
    };
}
