"""Reductions, normalisations, pools, scans, sorts and transforms."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cases import Case, between, constant, floats, integers, op, weights

TOKENS, PICTURE, DEEP = floats(4, 128, 768), floats(1, 64, 56, 56), floats(4, 512, 14, 14)
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


def along_axes() -> Iterator[Case]:
    for shape, axis in ((TOKENS.shape, 2), (PICTURE.shape, 1), ((1, 150_000), 1)):
        x, near_one = floats(*shape), between(0.999, 1.001, *shape)
        for name in REDUCTIONS.split():
            # The peer sums a long row in order, and so less exactly.
            case = op(f"Reduce{name}", near_one if name in ("LogSum", "Prod") else x, [axis])
            yield case.but(tolerance=1e-3) if shape[axis] > 10_000 else case
        for name in ("ArgMax", "ArgMin", "Hardmax", "Softmax", "LogSoftmax", "LpNormalization"):
            yield op(name, x, axis=axis)
        yield op("CumSum", x, axis)
        yield op("CumProd", near_one, axis).but(opset=26)
        yield op("TopK", x, [min(50, shape[axis] // 16)], axis=axis, results=2)
    spelled = "e = Exp(x0) a = Constant<value_int = 1>() s = CumSum(e, a) y0 = Log(s)"
    for x in (floats(256, 512), floats(4, 128, 256)):
        yield op("LogCumSumExp", x, axis=1).but(opset=29, spelled=spelled)
    for rows, classes in ((256, 1000), (16, 32_000)):
        for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
            yield op(name, floats(rows, classes), integers(0, classes, rows))
    yield op("Det", floats(4096, 3, 3))
    yield op("Det", floats(8, 32, 32).then(lambda x: x / 16 + np.eye(32, dtype=np.float32)))


def normalisations() -> Iterator[Case]:
    for x in (TOKENS, floats(1, 3136, 96)):
        scale = weights(x.shape[-1])
        yield op("LayerNormalization", x, scale, scale)
        yield op("RMSNormalization", x, scale).but(opset=23)
        yield op("SimplifiedLayerNormalization", x, scale)
        yield op("com.microsoft.SkipLayerNormalization", x, x, scale, scale)
        yield op("com.microsoft.SkipSimplifiedLayerNormalization", x, x, scale)
    for x in (PICTURE, DEEP):
        each = between(0.5, 2.0, x.shape[1]).held()
        yield op("BatchNormalization", x, each, each, each, each)
        yield op("InstanceNormalization", x, each, each)
        yield op("GroupNormalization", x, each, each, num_groups=32)
        yield op("MeanVarianceNormalization", x)
        yield op("LRN", x, size=5)


def pools() -> Iterator[Case]:
    for x in (PICTURE, DEEP):
        yield from (op(f"Global{name}Pool", x) for name in ("Average", "Lp", "Max"))
    for name in ("AveragePool", "LpPool", "MaxPool"):
        yield op(name, PICTURE, kernel_shape=[2, 2], strides=[2, 2])
        yield op(name, DEEP, kernel_shape=[3, 3], pads=[1] * 4)
        yield op(name, floats(1, 64, 4000), kernel_shape=[4], strides=[4])


def transforms() -> Iterator[Case]:
    yield op("DFT", floats(64, 512, 1), onesided=1)
    yield op("DFT", floats(32, 400, 2))
    for size in (400, 512):
        yield op("STFT", floats(1, 16_000, 1), 160, constant(np.hanning(size), np.float32))


def cases() -> Iterator[Case]:
    for family in (along_axes, normalisations, pools, transforms):
        yield from family()
