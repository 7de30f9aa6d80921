"""Fourier transforms, and the windows and filters that go with them."""

from __future__ import annotations

from .._native import ops as native
from .._var import DTypeLike, Extent, Operand, Var

__all__ = [
    "blackman_window", "fft", "hamming_window", "hann_window", "ifft", "irfft", "mel_weight_matrix",
    "rfft", "stft",
]  # fmt: skip


def fft(x: Operand, n: Extent | None = None, dim: int = -1, norm: str | None = None) -> Var:
    """The discrete Fourier transform, in O(n log n) time for any length.

    A complex tensor has a last axis of 2, as `torch.view_as_real` gives, and `dim` does not count
    that axis. In an operand it may be 1, for only the real part. The signal is cut or padded with
    zeros to `n`. `norm` says which direction divides by the length: "backward", which is the
    default, "forward", or "ortho" for both by its square root.
    """
    return native.fft(x, n=n, dim=dim, norm=norm)


def ifft(x: Operand, n: Extent | None = None, dim: int = -1, norm: str | None = None) -> Var:
    """The inverse of `fft`."""
    return native.ifft(x, n=n, dim=dim, norm=norm)


def rfft(x: Operand, n: Extent | None = None, dim: int = -1, norm: str | None = None) -> Var:
    """The first `n // 2 + 1` complex frequencies of the `fft` of a real signal."""
    return native.rfft(x, n=n, dim=dim, norm=norm)


def irfft(x: Operand, n: Extent | None = None, dim: int = -1, norm: str | None = None) -> Var:
    """The real signal that has this `rfft`. Its length is even, unless `n` says otherwise."""
    return native.irfft(x, n=n, dim=dim, norm=norm)


def stft(
    x: Operand,
    n_fft: Extent,
    hop_length: int | None = None,
    win_length: Extent | None = None,
    window: Operand | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
) -> Var:
    """The transform of each frame of `n_fft` samples, as `[batch, frequencies, frames, 2]`.

    The signal is a real `[batch, length]` or a complex `[batch, length, 2]`, and a real one needs
    no batch. By default the frames are a quarter of one apart, the window is a frame of ones, and a
    real signal's spectrum is one-sided. `center` pads each end by half a frame.
    """
    return native.stft(
        x,
        n_fft,
        hop_length=hop_length,
        win_length=win_length,
        window=window,
        center=center,
        pad_mode=pad_mode,
        normalized=normalized,
        onesided=onesided,
    )


def hann_window(
    window_length: Extent, periodic: bool = True, *, dtype: DTypeLike = "float32"
) -> Var:
    """`0.5 - 0.5 * cos(angle)` over one turn, which a periodic window stops one step short of."""
    return native.hann_window(window_length, periodic=periodic, dtype=dtype)


def hamming_window(
    window_length: Extent,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: DTypeLike = "float32",
) -> Var:
    """`alpha - beta * cos(angle)`, at the angles of `hann_window`."""
    return native.hamming_window(window_length, alpha, beta, periodic=periodic, dtype=dtype)


def blackman_window(
    window_length: Extent, periodic: bool = True, *, dtype: DTypeLike = "float32"
) -> Var:
    """`0.42 - 0.5 * cos(angle) + 0.08 * cos(2 * angle)`, at the angles of `hann_window`."""
    return native.blackman_window(window_length, periodic=periodic, dtype=dtype)


def mel_weight_matrix(
    n_mels: Extent,
    n_fft: Extent,
    sample_rate: float,
    f_min: float = 0.0,
    f_max: float | None = None,
    *,
    dtype: DTypeLike = "float32",
) -> Var:
    """The `[n_fft // 2 + 1, n_mels]` triangles that sum a spectrum into bands.

    By default the bands reach half the sample rate. This is ONNX's MelWeightMatrix. It rounds the
    corners down to whole bins, which torchaudio does not.
    """
    return native.mel_weight_matrix(n_mels, n_fft, sample_rate, f_min, f_max, dtype)
