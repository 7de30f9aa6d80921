"""Quantised and packed tensors, in which a code stands for `(code - zero_point) * scale`."""

from __future__ import annotations

from .._native import ops as native
from .._var import DTypeLike, Extent, Operand, PerAxis, Shape, Var

__all__ = [
    "conv_integer", "dequantize_gguf", "dequantize_linear", "dynamic_quantize_linear",
    "matmul_integer", "matmul_nbits", "pack_bits", "quantize_linear", "unpack_bits",
]  # fmt: skip


def quantize_linear(
    x: Operand,
    scale: Operand,
    zero_point: Operand | None = None,
    *,
    axis: int = 1,
    block_size: int | None = None,
    dtype: DTypeLike | None = None,
) -> Var:
    """The integer codes `round(x / scale) + zero_point`, which saturate.

    A scale or a zero point is one element, or a vector along `axis`. With a `block_size` it has
    the rank of `x`, and that many neighbours along the axis share an element. By default the codes
    have the type of the zero point, or are uint8 if that is no tensor.
    """
    return native.quantize_linear(
        x, scale, zero_point, axis=axis, block_size=block_size, dtype=dtype
    )


def dequantize_linear(
    codes: Operand,
    scale: Operand,
    zero_point: Operand | None = None,
    *,
    axis: int = 1,
    block_size: int | None = None,
    dtype: DTypeLike | None = None,
) -> Var:
    """The floats that the codes of `quantize_linear` stand for, by default in the scale's type."""
    return native.dequantize_linear(
        codes, scale, zero_point, axis=axis, block_size=block_size, dtype=dtype
    )


def dynamic_quantize_linear(x: Operand) -> tuple[Var, Var, Var]:
    """`x` as uint8 codes that span its own range and 0, with their scale and their zero point."""
    return native.dynamic_quantize_linear(x)


def matmul_integer(
    a: Operand, b: Operand, a_zero_point: Operand | None = None, b_zero_point: Operand | None = None
) -> Var:
    """The exact int32 `matmul` of codes, each less a zero point that broadcasts to it."""
    return native.matmul_integer(a, b, a_zero_point, b_zero_point)


def conv_integer(
    x: Operand,
    weight: Operand,
    x_zero_point: Operand | None = None,
    weight_zero_point: Operand | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Var:
    """The exact int32 `conv` of codes, each less its zero point, for which the padding stands.

    The weight may have a zero point for each output channel.
    """
    zeros = (x_zero_point, weight_zero_point)
    return native.conv_integer(
        x, weight, *zeros, groups, stride=stride, padding=padding, dilation=dilation
    )


def matmul_nbits(
    x: Operand,
    codes: Operand,
    scales: Operand,
    zero_points: Operand | None = None,
    *,
    bits: int = 4,
    block_size: int = 32,
    round_input: bool = False,
) -> Var:
    """`x` times the transpose of an `[outputs, inputs]` weight that is quantised in blocks.

    The codes have 2, 4 or 8 bits, in rows of whole blocks as `pack_bits` gives them. The scales and
    the zero points are `[outputs, blocks]`, and without zero points the middle code stands for 0.
    `round_input` lets each block of `x` be rounded to 8 bits, which is faster.
    """
    return native.matmul_nbits(
        x, codes, scales, zero_points, bits=bits, block_size=block_size, round_input=round_input
    )


def dequantize_gguf(data: Operand, format: str, shape: Shape) -> Var:
    """The float32 tensor that a vector of bytes holds, in a block format of GGUF such as "q4_k"."""
    return native.dequantize_gguf(data, format, shape)


def pack_bits(codes: Operand, bits: int, dim: int = -1, *, dtype: DTypeLike = "uint8") -> Var:
    """Pack the low `bits` bits of uint8 codes along an axis, into words of uint8 or uint32.

    The first code takes the lowest bits, and zeros fill the last word.
    """
    return native.pack_bits(codes, bits, dim, dtype)


def unpack_bits(words: Operand, bits: int, count: Extent, dim: int = -1) -> Var:
    """The inverse of `pack_bits`, for an axis that holds `count` codes."""
    return native.unpack_bits(words, bits, count, dim)
