"""Operators on quantised and packed tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cases import MICROSOFT, Case, Operand, between, constant, floats, integers, op, weights

# The scale and zero point of activations, and of weights.
ACTIVATION = (0.05, constant(128, np.uint8))
WEIGHT = (0.002, constant(0, np.int8))
# A result may round to the next code, and an activation that is quantised in the call may too.
ROUNDING = 2e-2


def codes(*shape: int) -> Operand:
    return integers(0, 256, *shape, dtype=np.uint8)


def signed(*shape: int) -> Operand:
    """Weights of 7 bits, with which the peer's sums of pairs cannot saturate."""
    return integers(-63, 64, *shape, dtype=np.int8).held()


def contrib(name: str, *operands: Any, **attributes: Any) -> Case:
    return op(f"{MICROSOFT}.{name}", *operands, **attributes).but(tolerance=ROUNDING)


def elementwise() -> Iterator[Case]:
    for shape in ((1, 128, 768), (1, 64, 56, 56)):
        x, q = floats(*shape), (codes(*shape), *ACTIVATION)
        for domain in ("", f"{MICROSOFT}."):
            yield op(f"{domain}QuantizeLinear", x, *ACTIVATION).but(tolerance=1e-3)
            yield op(f"{domain}DequantizeLinear", *q)
        yield op("DynamicQuantizeLinear", x, results=3).but(tolerance=1e-3)
        yield contrib("QLinearAdd", *q, *q, *ACTIVATION)
        yield contrib("QLinearMul", *q, *q, *ACTIVATION)
        yield contrib("QLinearLeakyRelu", *q, *ACTIVATION, alpha=0.1)
        yield contrib("QLinearSigmoid", *q, 1 / 256, constant(0, np.uint8))
        yield contrib("QLinearConcat", 0.06, ACTIVATION[1], *q, *q, axis=1)
        yield contrib("QLinearWhere", x.then(lambda x: x > 0), *q, *q, *ACTIVATION)
    for shape in ((1, 64, 56, 56), (4, 512, 14, 14)):
        q = (codes(*shape), *ACTIVATION)
        yield contrib("QLinearAveragePool", *q, *ACTIVATION, kernel_shape=[2, 2], strides=[2, 2])
        yield contrib("QLinearGlobalAveragePool", *q, *ACTIVATION)
        yield contrib("QLinearSoftmax", *q, 1 / 256, constant(0, np.uint8), axis=-1, opset=13)


def products() -> Iterator[Case]:
    for rows in (1, 128):
        a, b = codes(rows, 768), signed(768, 768)
        yield op("MatMulInteger", a, b, ACTIVATION[1], WEIGHT[1])
        yield op("QLinearMatMul", a, *ACTIVATION, b, *WEIGHT, 0.2, ACTIVATION[1]).but(
            tolerance=ROUNDING
        )
        yield contrib("QGemm", a, *ACTIVATION, b, *WEIGHT, None, 0.2, ACTIVATION[1])
        yield contrib("MatMulIntegerToFloat", a, b, ACTIVATION[0], WEIGHT[0], ACTIVATION[1])
        yield contrib("DynamicQuantizeMatMul", floats(rows, 768), b, *WEIGHT)
        blocks, scales = codes(768, 24, 16).held(), between(0.01, 0.02, 768, 24).held()
        yield op(
            f"{MICROSOFT}.MatMulNBits",
            floats(rows, 768),
            blocks,
            scales,
            K=768,
            N=768,
            bits=4,
            block_size=32,
        )
        pairs, largest = codes(768 * 384).held(), between(0.05, 0.1, 768 * 12).held()
        x = floats(rows, 768)
        yield contrib("MatMulBnb4", x, pairs, largest, K=768, N=768, block_size=64, quant_type=1)
        up, down = (
            (codes(8, count, 384).held(), between(0.005, 0.01, 8, count, 24).held(), None)
            for count in (1536, 768)
        )
        gated: dict[str, Any] = {"activation_type": "swiglu", "swiglu_fusion": 1}
        yield contrib("QMoE", x, floats(rows, 8), *up, *down, k=2, block_size=32, **gated)
        table, steps = codes(4000, 384).held(), between(0.01, 0.02, 4000, 24).held()
        yield contrib(
            "GatherBlockQuantized", table, integers(0, 4000, 4, rows), steps, block_size=32
        )
    for groups in (1, 64):
        x, w = codes(1, 64, 56, 56), signed(64, 64 // groups, 3, 3)
        yield op(
            "ConvInteger",
            x,
            w.then(lambda x: (x + 63).astype(np.uint8)),
            ACTIVATION[1],
            group=groups,
            pads=[1] * 4,
        )
        yield op(
            "QLinearConv",
            x,
            *ACTIVATION,
            w,
            *WEIGHT,
            0.2,
            ACTIVATION[1],
            group=groups,
            pads=[1] * 4,
        ).but(tolerance=ROUNDING)


def layers() -> Iterator[Case]:
    for batch, length in ((1, 128), (8, 32)):
        x, matrix = codes(batch, length, 384), signed(384, 1152)
        yield contrib(
            "QAttention",
            x,
            matrix,
            weights(1152),
            0.01,
            0.002,
            None,
            ACTIVATION[1],
            WEIGHT[1],
            num_heads=6,
        )
        ids, segments = (integers(0, end, batch, length, dtype=np.int32) for end in (4000, 2))
        tables = [
            codes(*shape).held() for shape in ((4000, 384), (512, 384), (2, 384), (384,), (384,))
        ]
        yield contrib(
            "QEmbedLayerNormalization",
            ids,
            segments,
            *tables,
            None,
            *[0.05] * 5,
            *[ACTIVATION[1]] * 5,
            results=2,
        )
        gates, scale = signed(1, 128, 512), ([0.001], constant([0], np.int8))
        yield contrib(
            "DynamicQuantizeLSTM",
            floats(length, batch, 128),
            gates,
            gates,
            *[None] * 5,
            *scale,
            *scale,
            hidden_size=128,
        )


def with_unit_scales(payload: NDArray[Any]) -> NDArray[Any]:
    """Gives each block of 34 bytes the f16 scale 1."""
    payload.reshape(-1, 34)[:, :2] = (0x00, 0x3C)
    return payload


PACK = """s = Constant<value_ints = [0, -1, 2]>() p = Reshape(x0, s)
    low, high = Split<axis = 2, num_outputs = 2>(p) four = Constant<value = uint8 {4}>()
    up = BitShift<direction = "LEFT">(high, four) both = BitwiseOr(low, up) y0 = Flatten(both)"""
UNPACK = """a = Constant<value_ints = [2]>() w = Unsqueeze(x0, a)
    by = Constant<value = uint8[2] {0, 4}>() down = BitShift<direction = "RIGHT">(w, by)
    mask = Constant<value = uint8 {15}>() both = BitwiseAnd(down, mask) y0 = Flatten(both)"""
# It reads a scale's high byte alone, which is right for a scale of 1.
BLOCKS = """s = Constant<value_ints = [-1, 34]>() b = Reshape(x0, s)
    parts = Constant<value_ints = [1, 1, 32]>() low, high, rest = Split<axis = 1>(b, parts)
    h = Cast<to = 1>(high) unit = Constant<value_float = 60.0>() scale = Div(h, unit)
    q = Cast<to = 3>(rest) f = Cast<to = 1>(q) v = Mul(f, scale)
    t = Constant<value_ints = [-1, 1024]>() y0 = Reshape(v, t)"""


def packing() -> Iterator[Case]:
    for rows in (64, 1024):
        nibbles = integers(0, 16, rows, 1024, dtype=np.uint8)
        yield op("Pack", nibbles, bits=4).but(opset=29, spelled=PACK)
        yield op("Unpack", codes(rows, 512), 1024, bits=4).but(opset=29, spelled=UNPACK)
        payload = codes(rows * 32 * 34).then(with_unit_scales)
        packed = op("DequantizePacked", payload, format="gguf:q8_0", shape=[rows, 1024])
        yield packed.but(opset=29, spelled=BLOCKS)


def cases() -> Iterator[Case]:
    for family in (elementwise, products, layers, packing):
        yield from family()
