"""Time 33 kinds of layer that the zoo lacks beside ONNX Runtime, and check their answers.

A whole model can hide one slow layer, so each is here alone. Most have a symbolic size, as an
exported model would. A ratio above 1 means that tenfuse is ahead.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import duel
from cases import Case, Operand, between, boxes, constant, floats, integers, op, weights, written


def batch(*shape: int) -> Operand:
    return floats(*shape).named("n")


def single(name: str, operator: str, *operands: Any, **attributes: Any) -> Case:
    return op(operator, *operands, **attributes).but(name=name)


def search() -> Iterator[Case]:
    yield written("top_k", "y, i = TopK(x, k)", x=batch(1, 151_936), k=[50])
    yield written(
        "top_p",
        "p = Softmax(x) s, i = TopK(p, k) y = CumSum(s, last)",
        x=batch(4, 32_000).then(lambda x: 3 * x),
        k=[32_000],
        last=1,
    )
    yield single("argmax", "ArgMax", batch(16, 151_936), axis=1, keepdims=0)
    yield written(
        "nearest_points",
        """a = Unsqueeze(x, middle) d = Sub(a, cloud) s = Mul(d, d)
        far = ReduceSum<keepdims = 0>(s, last) y, i = TopK<largest = 0>(far, k)""",
        x=batch(1024, 3),
        cloud=floats(4096, 3),
        middle=[1],
        last=[2],
        k=[16],
    )
    yield single("running_sum", "CumSum", batch(8, 1024, 256), 1)
    yield written(
        "masked_select",
        """score = Gather<axis = 1>(x, first) good = Greater(score, floor) at = NonZero(good)
        rows = Transpose(at) y = GatherND(x, rows)""",
        x=batch(25_200, 85),
        first=0,
        floor=1.0,
    )
    yield written(
        "suppression",
        """b = Unsqueeze(x, front) kept = NonMaxSuppression(b, scores, most, overlap)
        which = Gather<axis = 1>(kept, column) y = Gather(x, which)""",
        x=boxes(4000, 640).named("n"),
        scores=between(0, 1, 1, 1, 4000),
        front=[0],
        most=[2**62],
        overlap=[0.5],
        column=2,
    )
    anchors = boxes(8400, 640).then(lambda x: x[None]).named(None, "n")
    rare = between(0, 1, 1, 80, 8400).then(lambda x: x**2000).named(None, "c", "n")
    yield single("suppression_by_class", "NonMaxSuppression", anchors, rare, [100], [0.5], [0.25])


def gates(*shape: int) -> Operand:
    return between(-0.06, 0.06, *shape).held()


def sequences() -> Iterator[Case]:
    both = 'LSTM<hidden_size = 256, direction = "bidirectional">'
    yield written(
        "lstm",
        f"""a = {both}(x, w1, r1, b1) t = Transpose<perm = [0, 2, 1, 3]>(a) h = Reshape(t, joined)
        c = {both}(h, w2, r2, b2) u = Transpose<perm = [0, 2, 1, 3]>(c) y = Reshape(u, joined)""",
        x=batch(200, 1, 256),
        w1=gates(2, 1024, 256),
        r1=gates(2, 1024, 256),
        b1=gates(2, 2048),
        w2=gates(2, 1024, 512),
        r2=gates(2, 1024, 256),
        b2=gates(2, 2048),
        joined=[0, 0, -1],
    )
    small = gates(1, 192, 40), gates(1, 192, 64), gates(1, 384)
    yield single(
        "gru_small", "GRU", batch(500, 1, 40), *small, hidden_size=64, linear_before_reset=1
    )
    steps = "size = Shape<end = 1>(x) steps = Squeeze(size)"
    yield written(
        "append_in_loop",
        f"""{steps} empty = SequenceEmpty()
        all = Loop(steps, yes, empty) <body = b (int64 i, bool go, seq(float[w]) before)
            => (bool on, seq(float[w]) after) {{
            r = Gather(x, i) v = Relu(r) after = SequenceInsert(before, v) on = Identity(go) }}>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(all)""",
        x=floats(400, 4096).named("n", "w"),
        yes=True,
    )
    yield written(
        "weight_carried_by_loop",
        """y, unused = Loop(steps, yes, x, matrix) <body = b (int64 i, bool go, float[1, n] v,
            float[n, n] m) => (bool on, float[1, n] u, float[n, n] still) {
            p = MatMul(v, m) u = Sin(p) still = Identity(m) on = Identity(go) }>""",
        x=floats(1, 1024).named(None, "n"),
        matrix=weights(1024, 1024).given().named("n", "n"),
        steps=100,
        yes=True,
    )
    yield written(
        "rows_written_in_loop",
        f"""{steps} whole = Shape(x) blank = ConstantOfShape(whole)
        y = Loop(steps, yes, blank) <body = b (int64 i, bool go, float[n, w] before)
            => (bool on, float[n, w] after) {{ r = Gather(x, i) v = Tanh(r)
            at = Unsqueeze(i, front) after = ScatterND(before, at, v) on = Identity(go) }}>""",
        x=floats(1024, 1024).named("n", "w"),
        yes=True,
        front=[0],
    )
    yield written(
        "causal_attention",
        """k = Mul(x, half) v = Add(x, one) t = Transpose<perm = [0, 1, 3, 2]>(k)
        raw = MatMul(x, t) scaled = Mul(raw, scale) square = Shape<start = 2>(raw)
        never = Expand(lowest, square) mask = Trilu(never, above) masked = Add(scaled, mask)
        p = Softmax(masked) y = MatMul(p, v)""",
        x=floats(1, 8, 2048, 64).named(None, None, "n"),
        half=0.5,
        one=1.0,
        scale=0.125,
        lowest=-np.inf,
        above=1,
    )
    yield written(
        "spectrogram",
        "z = STFT(x, hop, window) s = Mul(z, z) y = ReduceSum<keepdims = 0>(s, last)",
        x=floats(1, 160_000, 1).named(None, "n"),
        hop=160,
        window=constant(np.hanning(400), np.float32).given(),
        last=[3],
    )
    yield written(
        "dilated_conv1d",
        "a = LeakyRelu<alpha = 0.1>(x) y = Conv<dilations = [3], pads = [9, 9]>(a, w, b)",
        x=floats(1, 32, 32_000).named(None, None, "n"),
        w=weights(32, 32, 7),
        b=weights(32),
    )
    frames = floats(1, 256, 400).named(None, None, "n")
    yield single(
        "upsample_conv1d",
        "ConvTranspose",
        frames,
        weights(256, 128, 16),
        weights(128),
        strides=[8],
        pads=[4, 4],
    )


def pictures() -> Iterator[Case]:
    for name, channels, groups, side in (
        ("grouped_conv", 128, 32, 3),
        ("depthwise_7x7", 96, 96, 7),
    ):
        x, w = batch(1, channels, 56, 56), weights(channels, channels // groups, side, side)
        yield single(name, "Conv", x, w, weights(channels), group=groups, pads=[side // 2] * 4)
    yield written(
        "pixel_shuffle",
        """p = Pad<mode = "reflect">(x, edges) c = Conv(p, w, b)
        y = DepthToSpace<blocksize = 4, mode = "CRD">(c)""",
        x=batch(1, 32, 180, 320),
        edges=[0, 0, 1, 1] * 2,
        w=weights(48, 32, 3, 3),
        b=weights(48),
    )
    yield written(
        "channel_shuffle",
        """left, right = Split<axis = 1, num_outputs = 2>(x) c = Conv(right, w, b) r = Relu(c)
        j = Concat<axis = 1>(left, r) g = Reshape(j, apart)
        t = Transpose<perm = [0, 2, 1, 3, 4]>(g) y = Reshape(t, together)""",
        x=batch(4, 116, 28, 28),
        w=weights(58, 58, 1, 1),
        b=weights(58),
        apart=[-1, 2, 58, 28, 28],
        together=[-1, 116, 28, 28],
    )
    yield single(
        "bilinear", "Resize", batch(1, 21, 64, 64), None, [1.0, 1.0, 8.0, 8.0], mode="linear"
    )
    yield single(
        "bicubic",
        "Resize",
        batch(1, 3, 720, 1280),
        None,
        None,
        [384, 384],
        axes=[2, 3],
        mode="cubic",
    )
    yield single("grid_sample", "GridSample", batch(1, 64, 96, 96), between(-1, 1, 1, 96, 96, 2))
    yield single(
        "max_pool_5x5", "MaxPool", batch(1, 256, 40, 40), kernel_shape=[5, 5], pads=[2] * 4
    )
    yield single("channel_softmax", "Softmax", batch(1, 21, 256, 256), axis=1)
    yield single(
        "instance_norm", "InstanceNormalization", batch(1, 32, 256, 256), weights(32), weights(32)
    )
    # One large region among small ones makes the adaptive grids differ widely.
    uneven = boxes(100, 60).then(lambda x: np.vstack([x, np.array([0, 0, 99, 99], np.float32)]))
    for name, x, regions, count, ratio in (
        ("roi_align", batch(1, 256, 50, 50), boxes(200, 48), 200, 2),
        ("roi_align_adaptive", batch(1, 32, 100, 100), uneven, 101, 0),
    ):
        yield single(
            name,
            "RoiAlign",
            x,
            regions,
            integers(0, 1, count),
            output_height=7,
            output_width=7,
            sampling_ratio=ratio,
            coordinate_transformation_mode="output_half_pixel",
        )


def tables() -> Iterator[Case]:
    yield written(
        "tiny_mlp",
        "h = Gemm(x, w1, b1) r = Relu(h) y = Gemm(r, w2, b2)",
        x=batch(1, 32),
        w1=weights(32, 64),
        b1=weights(64),
        w2=weights(64, 8),
        b2=weights(8),
    )
    yield written(
        "embedding_sum",
        "rows = Gather(table, x) y = ReduceSum<keepdims = 0>(rows, bag)",
        x=integers(0, 100_000, 512, 40).named("n"),
        table=weights(100_000, 64),
        bag=[1],
    )
    yield written(
        "message_passing",
        """sent = Gather(x, senders) wide = Shape(sent) to = Expand(receivers, wide)
        whole = Shape(x) blank = ConstantOfShape(whole)
        y = ScatterElements<reduction = "add">(blank, to, sent)""",
        x=batch(10_000, 64),
        senders=integers(0, 10_000, 80_000),
        receivers=integers(0, 10_000, 80_000, 1),
    )
    doubles = (
        x.then(lambda x: x.astype(np.float64))
        for x in (batch(256, 512), weights(512, 512), weights(512))
    )
    yield single("double_matmul", "Gemm", *doubles, transB=1)


if __name__ == "__main__":
    sys.exit(duel.main(__doc__, [*search(), *sequences(), *pictures(), *tables()], seconds=0.4))
