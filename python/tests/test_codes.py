"""The operations on bits and on quantised codes, against NumPy."""

from typing import Any

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from traced import assert_close, evaluate, normal

import tenfuse
from tenfuse import Spec, ops

X = normal(3, 8)
CODES = np.random.default_rng(0).integers(0, 256, (5, 64), np.uint8)


def test_shifts_and_bit_casts() -> None:
    a, b = np.int32([[-9], [5], [1 << 30]]), np.int32([0, 2, 31, 32])
    got = evaluate(lambda a, b: [a << b, a >> b, 1 << b, ops.bit_cast(a, "uint32")], a, b)
    assert_close(got, [a << b, a >> b, 1 << b, a.view(np.uint32)], 0)
    assert_close(evaluate(lambda x: ops.bit_cast(x, "int32"), X), X.view(np.int32), 0)


def test_packing() -> None:
    def packed(x: Any) -> list[Any]:
        words = ops.pack_bits(x, 3, 0, dtype="uint32")
        return [ops.pack_bits(x, 3), ops.unpack_bits(words, 3, x.size(0), 0)]

    bits = np.unpackbits(CODES[..., None], -1, 3, "little").reshape(5, -1)
    assert_close(evaluate(packed, CODES & 7), [np.packbits(bits, -1, "little"), CODES & 7], 0)


def test_quantising() -> None:
    scale, zero, blocks = np.float32([0.01, 0.1, 1]), np.int8([0, -3, 5]), abs(normal(3, 2))

    def coded(x: Any) -> list[Any]:
        rows = ops.quantize_linear(x, scale, zero, axis=0)
        back = ops.dequantize_linear(rows, scale, zero, axis=0)
        by_block = ops.quantize_linear(x, blocks, block_size=4, dtype="int16")
        return [rows, back, by_block, ops.quantize_linear(x, 0.25, 2)]

    got = evaluate(coded, X)
    assert [y.dtype.name for y in got] == ["int8", "float32", "int16", "uint8"]
    rows = (np.round(X.T / scale) + zero).clip(-128, 127)
    others = [np.round(X / blocks.repeat(4, 1)), (np.round(X * 4) + 2).clip(0)]
    assert_close(got, [rows.T, ((rows - zero) * scale).T, *others])
    step = np.ptp(X) / 255
    origin = np.round(-X.min() / step)
    expected = [(np.round(X / step) + origin).clip(0, 255), step, origin]
    assert_close(evaluate(ops.dynamic_quantize_linear, X), expected)


def test_products_of_codes_are_exact_and_run_on_the_integer_routines() -> None:
    image, weight = CODES.reshape(1, 32, 10), CODES[:4].reshape(4, 32, 2).view(np.int8)
    zeros = np.int8([0, 1, -2, 3])

    def products(x: Any) -> Any:
        return {
            "dot": ops.matmul_integer(x.reshape(5, 64), CODES.T, 128, CODES[:, 0]),
            "conv": ops.conv_integer(x, weight, 128, zeros, padding=1),
        }

    module = tenfuse.compile(tenfuse.trace(products, x=Spec(image.shape, "uint8")), "cpu")
    got, wide = module.run({"x": image}), CODES.astype(int)
    assert_close(got["dot"], (wide - 128) @ (wide.T - wide[:, 0]), 0)
    windows = sliding_window_view(np.pad(wide.reshape(32, 10) - 128, [(0, 0), (1, 1)]), 2, 1)
    filters = weight.astype(int) - zeros[:, None, None]
    assert_close(got["conv"][0], np.einsum("cik,ock->oi", windows, filters), 0)
    profile = module.profile({"x": image}).to_json()
    assert "integer_dot" in profile and "integer_conv" in profile


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_weights_in_blocks(bits: int) -> None:
    x, codes, scales, zeros = normal(2, 3, 60), CODES >> 8 - bits, normal(5, 2), CODES[:, :2] & 3

    def products(x: Any) -> list[Any]:
        packed = ops.pack_bits(codes, bits)
        return [ops.matmul_nbits(x, packed, scales, z, bits=bits) for z in (None, zeros)]

    origins = [2.0 ** (bits - 1), zeros.repeat(32, 1).astype(float)]
    expected = [x @ ((codes - z) * scales.repeat(32, 1))[:, :60].T for z in origins]
    assert_close(evaluate(products, x, fixed={60}), expected, 1e-3)


def test_gguf() -> None:
    scales, codes = normal(5, 1).astype(np.float16), CODES[:, :32]
    data = np.concatenate([scales.view(np.uint8), codes], 1).ravel()
    got = evaluate(lambda x: ops.dequantize_gguf(x, "Q8_0", (5, 32)), data)
    assert_close(got, scales.astype(float) * codes.view(np.int8))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x << 1, "cannot be shifted"),
        (lambda x: ops.bit_cast(x, "int8"), "differ in width"),
        (lambda x: ops.pack_bits(CODES, 0), "from 1 to 8 bits"),
        (lambda x: ops.unpack_bits(CODES, 4, 9), "the wrong length"),
        (lambda x: ops.quantize_linear(x, 1.0, 300), "300 is out of range"),
        (lambda x: ops.quantize_linear(x, x, block_size=0), "block_size cannot be 0"),
        (lambda x: ops.dequantize_linear(CODES, 1.0, 0.5), "no zero point"),
        (lambda x: ops.matmul_nbits(x, CODES, x, block_size=0), "do not fill whole bytes"),
        (lambda x: ops.matmul_nbits(x, CODES, x), "not 4-bit weights in blocks of 32"),
        (lambda x: ops.dequantize_gguf(CODES, "q9", (32,)), "is not supported"),
    ],
)
def test_a_bad_argument_is_refused(function: Any, message: str) -> None:
    with pytest.raises(tenfuse.Error, match=message):
        tenfuse.trace(function, x=Spec(X.shape))
