"""Operators that move, pick and resample elements."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cases import Case, Operand, between, boxes, floats, integers, op, truths, weights

TOKENS, PICTURE = floats(4, 128, 768), floats(1, 64, 56, 56)


def distinct(end: int, count: int) -> Operand:
    return Operand((count,), lambda rng: rng.permutation(end)[:count])


def views() -> Iterator[Case]:
    for x in (TOKENS, PICTURE):
        yield op("Reshape", x, [0, -1, 64])
        yield op("Flatten", x)
        yield op("Unsqueeze", x, [1])
        yield op("Squeeze", floats(1, *x.shape), [0])
        yield op("Concat", x, x, axis=1)
        yield op("Split", x, axis=-1, num_outputs=4, results=4)
        yield op("Slice", x, [1], [50], [1])
        yield op("CenterCropPad", x, [48, 48], axes=[-2, -1])
    yield op("Concat", floats(8400, 4), floats(8400, 1), floats(8400, 80), axis=1)
    yield op("Slice", floats(1, 3, 640, 640), [0, 1], [640, 640], [2, 3], [2, 2])
    yield op("Transpose", floats(4, 128, 12, 64), perm=[0, 2, 1, 3])
    yield op("Transpose", PICTURE, perm=[0, 2, 3, 1])
    yield op("Transpose", floats(1, 480, 640, 3), perm=[0, 3, 1, 2])
    yield op("Expand", floats(4, 1, 1, 128), [4, 12, 128, 128])
    yield op("Expand", floats(1, 64, 1, 1), [1, 64, 56, 56])
    yield op("Tile", floats(1, 128, 768), [4, 1, 1])
    yield op("Tile", floats(1, 64, 28, 28), [1, 1, 2, 2])
    for mode in ("constant", "reflect", "edge"):
        yield op("Pad", PICTURE, [0, 0, 3, 3, 0, 0, 3, 3], mode=mode)
    yield op("DepthToSpace", PICTURE, blocksize=2)
    yield op("DepthToSpace", floats(1, 48, 90, 160), blocksize=4, mode="CRD")
    yield op("SpaceToDepth", PICTURE, blocksize=2)
    yield op("SpaceToDepth", floats(1, 3, 448, 448), blocksize=4)
    yield op("Col2Im", floats(1, 288, 784), [28, 28], [3, 3], pads=[1] * 4)
    yield op("Col2Im", floats(1, 768, 196), [224, 224], [16, 16], strides=[16, 16])


def lookups() -> Iterator[Case]:
    yield op("Gather", weights(8000, 384), integers(0, 8000, 4, 128))
    yield op("Gather", floats(256, 1000), integers(0, 1000, 300), axis=1)
    yield op("GatherElements", floats(256, 1000), integers(0, 1000, 256, 300), axis=1)
    yield op("GatherElements", floats(1, 8400, 84), integers(0, 8400, 1, 300, 84), axis=1)
    yield op("GatherND", TOKENS, integers(0, 128, 4, 64, 1), batch_dims=1)
    yield op("GatherND", floats(512, 512), integers(0, 512, 50_000, 2))
    for rows, width in ((256, 1000), (8, 32_000)):
        places = distinct(width, width // 4).then(lambda x: np.tile(x, (8, 1)))
        data, updates = floats(rows, width), floats(8, width // 4)
        yield op("Scatter", data, places, updates, axis=1).but(opset=10)
        spread = integers(0, width, rows, width // 4)
        yield op("ScatterElements", data, spread, floats(*spread.shape), axis=1, reduction="add")
    yield op(
        "ScatterND",
        floats(4096, 256),
        distinct(4096, 1024).then(lambda x: x[:, None]),
        floats(1024, 256),
    )
    yield op(
        "ScatterND", floats(512, 512), integers(0, 512, 1000, 2), floats(1000), reduction="max"
    )
    for length in (1, 64):
        cache, update = floats(2, 8, 512, 64), floats(2, 8, length, 64)
        yield op("TensorScatter", cache, update, integers(0, 400, 2)).but(opset=24)
    yield op("ReverseSequence", floats(200, 8, 256), integers(1, 200, 8))
    yield op("ReverseSequence", TOKENS, integers(1, 128, 4), batch_axis=0, time_axis=1)
    yield op("Compress", floats(8400, 84), truths(8400, share=0.1), axis=0)
    yield op("Compress", floats(200_000), truths(200_000))
    yield op("NonZero", truths(200_000, share=0.02))
    yield op("NonZero", truths(4, 256, 256))
    yield op("Unique", integers(0, 5000, 20_000), results=4)
    yield op("Unique", integers(0, 20, 4000, 3), axis=0)
    for count, classes, floor in ((1000, 1, 0.0), (8400, 80, 0.995)):
        corners, scores = (
            boxes(count, 640).then(lambda x: x[None]),
            between(0, 1, 1, classes, count),
        )
        yield op("NonMaxSuppression", corners, scores, [200], [0.5], [floor])


def resampling() -> Iterator[Case]:
    double = [1.0, 1.0, 2.0, 2.0]
    for mode in ("nearest", "linear"):
        yield op("Resize", PICTURE, None, double, mode=mode)
        yield op("Upsample", PICTURE, double, mode=mode).but(opset=9)
        yield op("GridSample", PICTURE, between(-1, 1, 1, 56, 56, 2), mode=mode)
    yield op("Resize", floats(1, 3, 480, 640), None, None, [1, 3, 224, 224], mode="cubic")
    yield op("AffineGrid", floats(4, 2, 3), [4, 3, 128, 128])
    yield op("AffineGrid", floats(1, 3, 4), [1, 1, 32, 32, 32])
    for count, side, ratio in ((100, 7, 2), (20, 14, 0)):
        regions, first = boxes(count, 50), integers(0, 1, count)
        size = {"output_height": side, "output_width": side}
        yield op("RoiAlign", PICTURE, regions, first, results=1, sampling_ratio=ratio, **size)
        numbered = regions.then(lambda x: np.pad(x, ((0, 0), (1, 0))))
        yield op("MaxRoiPool", PICTURE, numbered, pooled_shape=[side, side])
    for channels, side in ((64, 28), (16, 112)):
        corners = np.arange(channels * side * side * 4).reshape(1, channels, 2 * side, 2 * side)
        small = floats(1, channels, side, side)
        yield op("MaxUnpool", small, corners[..., ::2, 1::2], kernel_shape=[2, 2], strides=[2, 2])


def cases() -> Iterator[Case]:
    for family in (views, lookups, resampling):
        yield from family()
