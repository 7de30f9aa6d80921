"""ONNX Runtime's gates for language models, and its forerunners of standard operators."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from cases import MICROSOFT, Case, between, constant, floats, integers, op, weights

from .quantized import ACTIVATION, ROUNDING, WEIGHT, codes, signed


def contrib(name: str, *operands: Any, **attributes: Any) -> Case:
    return op(f"{MICROSOFT}.{name}", *operands, **attributes)


def language() -> Iterator[Case]:
    for length in (1, 256):
        x, streams, gates = (
            floats(1, length, 1024),
            floats(1, length, 4, 1024),
            floats(1, length, 4),
        )
        yield contrib("GatedRMSNorm", x, weights(128), x)
        yield contrib("GatedAdd", x, x, floats(1, length, 1))
        yield contrib("ScaledSiLU", x, alpha=0.5)
        yield contrib("LinearAttentionGate", gates, weights(4), weights(4), gates, results=2)
        yield contrib("BranchwiseRMSNorm", streams, weights(1024))
        yield contrib("HyperConnectionPreMix", streams, gates)
        yield contrib("HyperConnectionPostMix", streams, x, gates, floats(1, length, 4, 4))
        angles, places = between(-1, 1, 512, 32).held(), integers(0, 512, 3, 1, length)
        yield contrib(
            "MRotaryEmbedding", x, places, angles, angles, num_heads=16, mrope_section=[8, 12, 12]
        )
        small = between(-0.1, 0.1, 1, length, 256)
        yield contrib(
            "LinearAttention",
            small,
            small,
            small,
            floats(1, 4, 64, 64),
            q_num_heads=4,
            kv_num_heads=4,
            update_rule="linear",
            results=2,
        )
        query, memory = floats(1, 1, 768), floats(1, 12, 64 + length, 64)
        yield contrib("DecoderMaskedMultiHeadAttention", query, memory, memory, num_heads=12)


def forerunners() -> Iterator[Case]:
    for side in (16, 56):
        x, rows, bytes_ = floats(1, 64, side, side), floats(8 * side, 256), codes(1, side, side, 64)
        yield contrib("CDist", rows, weights(100, 256), metric="sqeuclidean")
        yield contrib("ConvTransposeWithDynamicPads", x, weights(64, 32, 3, 3), [1] * 4)
        yield contrib("ExpandDims", x, constant(1, np.int32))
        yield contrib("GatherND", rows, integers(0, side, 500, 1))
        yield contrib("GridSample", x, between(-1, 1, 1, side, side, 2))
        steady = floats(8, side, side).then(lambda x: x + 30 * np.eye(x.shape[1], dtype=x.dtype))
        yield contrib("Inverse", steady)
        shorts = integers(-99, 99, side, side, dtype=np.int16)
        yield contrib("MatMulInteger16", shorts, shorts)
        yield contrib("NhwcMaxPool", bytes_, kernel_shape=[2, 2], strides=[2, 2])
        yield contrib("Pad", x, [0, 0, 1, 1] * 2)
        filters = signed(64, 64, 3, 3), *WEIGHT
        last = contrib("QLinearConv", bytes_, *ACTIVATION, *filters, *ACTIVATION, channels_last=1)
        yield last.but(tolerance=ROUNDING)
        yield contrib("Range", constant(0).given(), 1000 * side)
        yield contrib("TransposeMatMul", rows, rows, transB=1)
        yield contrib("Trilu", x)
        yield contrib("UnfoldTensor", rows, size=16, step=8)
        yield contrib("Unique", between(0, 99, 100 * side).then(np.round), results=3)


def cases() -> Iterator[Case]:
    yield from language()
    yield from forerunners()
