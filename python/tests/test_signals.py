"""Trigonometry, Fourier transforms and windows, against NumPy."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx.parser
import pytest
from traced import Array, assert_close, evaluate, normal

import tenfuse
from tenfuse import Spec, Var, ops


def pairs(z: Array) -> Array:
    return np.stack([z.real, z.imag], -1)


def joined(x: Array) -> Array:
    return x[..., 0].astype(np.float64) + 1j * x[..., 1]


def assert_near(got: Array, wanted: Array, tolerance: float = 2e-6) -> None:
    """A transform's error is relative to its largest values."""
    assert got.shape == wanted.shape
    assert np.abs(got - wanted).max() <= tolerance * np.abs(wanted).max()


def pulled(function: Callable[..., Var], **specs: Spec) -> tenfuse.Module:
    """A module that also gives the gradients, weighed by the input `g`."""
    graph = tenfuse.grad(tenfuse.trace(function, **specs), "y", list(specs), cotangent="g")
    return tenfuse.compile(graph, "cpu", threads=1)


@pytest.mark.parametrize(
    "name", ["tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh"]
)
def test_a_function_and_its_slope(name: str) -> None:
    x = np.array([-0.9, -0.5, -0.1, 0, 0.3, 0.5, 0.75]) + 2 * (name == "acosh")
    exact = getattr(np, re.sub("^a", "arc", name))
    got = pulled(getattr(ops, name), x=Spec(("n",), "float64")).run({"x": x, "g": np.ones(7)})
    assert_close(got["y"], exact(x), 1e-14)
    assert_close(got["dy_dx"], (exact(x + 1e-6) - exact(x - 1e-6)) / 2e-6, 1e-8)


def test_atanh_is_infinitely_steep_at_its_poles() -> None:
    got = pulled(ops.atanh, x=Spec((2,))).run({"x": np.float32([-1, 1]), "g": np.float32([1, 1])})
    assert (got["y"].tolist(), got["dy_dx"].tolist()) == ([-np.inf, np.inf], [np.inf, np.inf])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_atan2_at_zeros_infinities_and_nan(dtype: Any) -> None:
    sizes = np.array([0, np.finfo(dtype).smallest_subnormal, 0.5, 3, np.inf, np.nan], dtype)
    x = np.concatenate([sizes, -sizes])
    got, wanted = evaluate(ops.atan2, x[:, None], x), np.arctan2(x[:, None], x)
    np.testing.assert_allclose(got, wanted, 4 * np.finfo(dtype).eps, strict=True)
    assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()


def test_the_gradient_of_atan2_on_the_axes_and_diagonals() -> None:
    y, x = (grid.ravel() for grid in np.meshgrid(*[np.array([-2, -0.0, 0, 0.5, 2])] * 2))
    module = pulled(
        lambda a, b: ops.atan2(a, b), a=Spec((25,), "float64"), b=Spec((25,), "float64")
    )
    got, square = module.run({"a": y, "b": x, "g": np.ones(25)}), x * x + y * y
    square[square == 0] = np.inf
    assert_close([got["dy_da"], got["dy_db"]], [x / square, -y / square], 1e-12)


def test_integers_become_floats() -> None:
    x = np.array([-3, 0, 4])
    got = evaluate(lambda x: [ops.atan2(x, -2), ops.rfft(x)], x, fixed=[3])
    assert [each.dtype for each in got] == [np.float32] * 2
    assert_close(got, [np.arctan2(x, -2), pairs(np.fft.rfft(x))])


# A symbolic length takes another stage after 32, 2048 and 131072.
@pytest.mark.parametrize(
    "lengths", [[1], [2], [257], [4096], [1, 2, 3, 32, 33, 97, 1024, 2048, 2049, 100_003, 131_073]]
)
def test_a_transform_and_its_gradient_at_any_length(lengths: list[int]) -> None:
    module = pulled(ops.fft, x=Spec((2, "n" if lengths[1:] else lengths[0], 2)))
    for n in lengths:
        x, g = normal(2, n, 2), normal(n, 2, 2).reshape(2, n, 2)
        got = module.run({"x": x, "g": g})
        assert_near(got["y"], pairs(np.fft.fft(joined(x))))
        assert_near(got["dy_dx"], pairs(np.fft.ifft(joined(g), norm="forward")))


@pytest.mark.parametrize(
    ("n", "dim", "norm", "fixed"),
    [(None, -1, None, [2, 3]), (9, 0, "ortho", [2, 3, 6]), (4, -2, "forward", [2, 3, 6])],
)
def test_the_arguments_are_numpys(n: Any, dim: int, norm: Any, fixed: list[int]) -> None:
    def all_four(x: Var) -> list[Var]:
        given = [(ops.fft, x), (ops.ifft, x), (ops.rfft, x[..., 0]), (ops.irfft, x)]
        return [function(operand, n, dim, norm) for function, operand in given]

    x = normal(3, 6, 2).astype(np.float64)
    z, fft = joined(x), np.fft
    spectra = fft.fft(z, n, dim, norm), fft.ifft(z, n, dim, norm), fft.rfft(z.real, n, dim, norm)
    wanted = [*map(pairs, spectra), fft.irfft(z, n, dim, norm)]
    assert_close(evaluate(all_four, x, fixed=fixed), wanted, 1e-13)


def test_the_work_grows_as_n_log_n() -> None:
    def work(module: tenfuse.Module, n: int) -> float:
        rows = json.loads(module.profile({"x": normal(n, 2)}).to_json())["rows"]
        return float(sum(row["flops"] for row in rows)) / (n * math.log2(n))

    # Both fill their stages of 64. Work that grew as n^(4/3) would give a ratio of 2.6.
    module = tenfuse.compile(tenfuse.trace(ops.fft, x=Spec(("n", 2))), "cpu")
    assert 0 < work(module, 64**3 // 2) < 1.2 * work(module, 64**2 // 2)


@pytest.mark.parametrize("center", [False, True])
def test_stft_transforms_each_frame(center: bool) -> None:
    x, window = normal(2, 50), normal(9)
    got = evaluate(
        lambda x, window: [
            ops.stft(x, 12, 5, 9, window, center),
            ops.stft(x[0], 12, None, 9, None, center, normalized=True, onesided=False),
            ops.stft(x[..., None] * np.float32([0, 1]), 12, center=center),
        ],
        x,
        window,
    )
    x = np.pad(x, [(0, 0), (6 * center, 6 * center)], "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(x, 12, axis=1)
    wanted = [
        np.fft.rfft(frames[:, ::5] * np.pad(window, (1, 2))),
        np.fft.fft(frames[0, ::3] * np.pad(np.ones(9), (1, 2)), norm="ortho"),
        np.fft.fft(frames[:, ::3] * 1j),
    ]
    assert_close(got, [pairs(z.swapaxes(-1, -2)) for z in wanted])


def test_the_gradient_of_stft_is_its_transpose() -> None:
    module = pulled(lambda x, w: ops.stft(x, 8, 3, window=w), x=Spec(("n",)), w=Spec((8,)))
    inputs = {"x": normal(20), "w": normal(8), "g": normal(5, 7, 2)}
    got = module.run(inputs)
    for name, other in ("x", normal(20, 1)[:, 0]), ("w", normal(8, 1)[:, 0]):
        moved = module.run({**inputs, name: other})["y"]
        assert got[f"dy_d{name}"] @ other == pytest.approx((moved * inputs["g"]).sum(), 1e-4)


@pytest.mark.parametrize("n", [0, 1, 2, 7])
def test_windows(n: int) -> None:
    ours: list[Callable[..., Var]] = [ops.hann_window, ops.hamming_window, ops.blackman_window]
    theirs = [np.hanning, np.hamming, np.blackman]
    got = evaluate(lambda x: [f(x.shape[0], p) for p in (False, True) for f in ours], normal(n))
    periodic = [f(n + 1)[:-1] if n != 1 else [1] for f in theirs]
    assert_close(got, [*(f(n) for f in theirs), *periodic], 1e-6)


def test_mel_weights_are_those_of_onnx() -> None:
    got = evaluate(lambda x: ops.mel_weight_matrix(2, x.shape[0], 800), normal(12))
    assert_close(got.T, [[0, 1, 0, 0, 0, 0, 0], [0, 0, 1, 0.5, 0, 0, 0]])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.fft(x), "must have a last axis of 2"),
        (lambda x: ops.ifft(x[0, :2]), "last axis of 2, after another"),
        (lambda x: ops.fft(x[:, :2], dim=1), "rank 1 has no axis 1"),
        (lambda x: ops.rfft(x[0, 0]), "rank 0 has no axis -1"),
        (lambda x: ops.rfft(x, 0), "the transform has no length"),
        (lambda x: ops.irfft(x[:1, :2]), "the transform has no length"),
        (lambda x: ops.rfft(x, norm="both"), "'both' is not one of backward, forward, ortho"),
        (lambda x: ops.stft(x[0, 0], 4), "the signal must be"),
        (lambda x: ops.stft(x, 3), "needs a hop_length"),
        (lambda x: ops.stft(x, 0, 1), "the window has no length"),
        (lambda x: ops.stft(x, 16, center=False), "the signal is shorter than n_fft"),
        (lambda x: ops.stft(x, 4, 1, 5), "win_length is over n_fft"),
        (lambda x: ops.stft(x, 4, window=x[0]), "the window's length must be win_length"),
        (lambda x: ops.stft(x.reshape(3, 4, 2), 4, onesided=True), "cannot be one-sided"),
        (lambda x: ops.hann_window(4, dtype="int32"), "must have a float type"),
        (lambda x: ops.hann_window(-1), "negative"),
        (lambda x: ops.mel_weight_matrix(2, 8, 800, 0, 500), "is not a band"),
        (lambda x: ops.mel_weight_matrix(-1, 8, 800), "n_mels is negative"),
    ],
)
def test_bad_arguments(function: Callable[[Var], Var], message: str) -> None:
    with pytest.raises(tenfuse.Error, match=message):
        tenfuse.trace(function, x=Spec((3, 8)))


ANGLE = """
    re = Gather <axis = -1> (z, first)  im = Gather <axis = -1> (z, second)
    slope = Div(im, re)  half = Atan(slope)  more = Add(half, pi)  less = Sub(half, pi)
    above = Greater(im, zero)  turned = Where(above, more, less)
    left = Less(re, zero)  y = Where(left, turned, half)
"""


def angles(source: str, x: Array, target: str = "cpu", level: int = 3) -> dict[str, Array]:
    """PyTorch's export of `z.angle()`."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 17]>
        main (float[n, {x.shape[1]}, {x.shape[2]}] x) => (y, half)
        <int64 first = {{0}}, int64 second = {{1}}, float zero = {{0}}, float pi = {{3.14159274}}>
        {{ z = {source} {ANGLE} }}""")
    return tenfuse.compile(model, target, opt_level=level).run({"x": x})


@pytest.mark.parametrize(
    ("length", "target", "level"),
    [(20, "cpu", 3), (20, "cpu", 0), (20, "interp", 3), (514, "cpu", 3)],
)
def test_exported_phases_are_those_of_pytorch(length: int, target: str, level: int) -> None:
    # Silence, and a signal whose first and middle frequencies are negative.
    x = np.stack([np.zeros(length), normal(length) - 2 - 2 * (-1) ** np.arange(length)])
    got = angles("DFT <onesided = 1> (x)", np.float32(x)[..., None], target, level)
    wanted = np.angle(np.fft.rfft(x))
    wanted[0], wanted[1, [0, -1]] = 0, np.pi
    assert_close(got["y"], wanted, 1e-3)
    assert not got["half"][0].any()


def test_other_angles_are_as_written() -> None:
    y = angles("Identity(x)", np.array([[[0, 0], [-1, 0]]], np.float32))["y"]
    np.testing.assert_allclose(y, [[np.nan, -np.pi]])
