"""Products, convolutions, attention and recurrent layers, in floats."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cases import MICROSOFT, Case, between, constant, floats, integers, op, weights

PICTURE, SAME = floats(1, 64, 56, 56), [1] * 4


def products() -> Iterator[Case]:
    for rows in (1, 128):
        x, matrix, bias = floats(rows, 768), weights(768, 768), weights(768)
        yield op("MatMul", x, matrix)
        yield op("Gemm", x, matrix, bias, transB=1)
        yield op(f"{MICROSOFT}.FusedGemm", x, matrix, bias, activation="Relu")
        yield op(f"{MICROSOFT}.FusedMatMul", x, matrix, alpha=0.5, transB=1)
        spelled = """w = Gather(x1, x2) a = Constant<value_ints = [1, 2]>() r = Unsqueeze(x0, a)
            p = MatMul(r, w) b = Constant<value_ints = [2]>() y0 = Squeeze(p, b)"""
        experts = op(
            "GroupedMatMul", floats(rows, 128), weights(8, 128, 128), integers(0, 8, rows, 2)
        )
        yield experts.but(opset=29, spelled=spelled)
        up, down = (between(-0.05, 0.05, 8, *shape).held() for shape in ((512, 256), (256, 512)))
        yield op(f"{MICROSOFT}.MoE", floats(rows, 256), floats(rows, 8), up, None, down, k=2)
    heads = floats(1, 12, 128, 64)
    yield op("MatMul", heads, floats(1, 12, 64, 128))
    yield op("Einsum", heads, heads, equation="bhqd,bhkd->bhqk")
    yield op("Einsum", floats(1, 100, 64), PICTURE, equation="bqc,bchw->bqhw")


def convolutions() -> Iterator[Case]:
    yield op("Conv", PICTURE, weights(64, 64, 3, 3), weights(64), pads=SAME)
    yield op("Conv", PICTURE, weights(64, 1, 3, 3), group=64, pads=SAME)
    yield op("Conv", floats(1, 3, 224, 224), weights(32, 3, 3, 3), strides=[2, 2], pads=SAME)
    for side in (1, 3):
        yield op(f"{MICROSOFT}.FusedConv", PICTURE, weights(64, 64, side, side), activation="Relu")
    yield op("ConvTranspose", PICTURE, weights(64, 32, 2, 2), strides=[2, 2])
    yield op(
        "ConvTranspose", floats(1, 128, 16, 16), weights(128, 64, 4, 4), strides=[2, 2], pads=SAME
    )
    for channels, side in ((64, 28), (16, 56)):
        x, shifts = floats(1, channels, side, side), floats(1, 18, side, side)
        yield op("DeformConv", x, weights(channels, channels, 3, 3), shifts, pads=SAME)
    for length in (1, 256):
        x, past = floats(1, 1024, length), floats(1, 1024, 3)
        operands = x, weights(1024, 1, 4), weights(1024), past
        yield op("CausalConvWithState", *operands, results=2).but(opset=27)
        yield op(f"{MICROSOFT}.CausalConvWithState", *operands, results=2)


def attention() -> Iterator[Case]:
    for queries, keys in ((128, 128), (1, 512)):
        q, k = floats(1, 12, queries, 64), floats(1, 12, keys, 64)
        yield op("Attention", q, k, k, is_causal=int(queries > 1)).but(opset=23)
        flat, memory = floats(1, queries, 768), floats(1, keys, 768)
        yield op(f"{MICROSOFT}.MultiHeadAttention", flat, memory, memory, num_heads=12)
        shared, past = floats(1, queries, 256), floats(1, 4, keys - queries, 64)
        cache = (past, past) if keys > queries else (None, None)
        lengths = constant([keys - 1], np.int32).given(), constant(keys, np.int32).given()
        yield op(
            f"{MICROSOFT}.GroupQueryAttention",
            flat,
            shared,
            shared,
            *cache,
            *lengths,
            num_heads=12,
            kv_num_heads=4,
            results=3,
        )
        angles, places = between(-1, 1, 512, 32).held(), integers(0, 512, 1, queries)
        yield op("RotaryEmbedding", q, angles, angles, places).but(opset=23)
        yield op(f"{MICROSOFT}.RotaryEmbedding", q, places, angles, angles)
        small = between(-0.1, 0.1, 1, queries, 256)
        linear = op(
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
        yield linear.but(opset=27)
    for batch, length in ((1, 128), (8, 32)):
        x, vector = floats(batch, length, 384), weights(384)
        yield op(f"{MICROSOFT}.Attention", x, weights(384, 1152), weights(1152), num_heads=6)
        ids, segments = (integers(0, end, batch, length, dtype=np.int32) for end in (4000, 2))
        tables = weights(4000, 384), weights(512, 384), weights(2, 384)
        yield op(
            f"{MICROSOFT}.EmbedLayerNormalization",
            ids,
            segments,
            *tables,
            vector,
            vector,
            results=2,
        )


def recurrent() -> Iterator[Case]:
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        for steps, batch, width in ((100, 1, 128), (32, 16, 256)):
            matrix = between(-0.05, 0.05, 1, gates * width, width).held()
            bias = weights(1, 2 * gates * width)
            yield op(name, floats(steps, batch, width), matrix, matrix, bias, hidden_size=width)


def cases() -> Iterator[Case]:
    for family in (products, convolutions, attention, recurrent):
        yield from family()
