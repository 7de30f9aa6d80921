"""Functions of each element, and operators that make tensors."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from cases import Case, between, constant, floats, integers, op, truths, weights, written

# A transformer's activations and a picture's, each with what is usually broadcast against it.
SHAPES = (((1, 128, 768), (1, 128, 768)), ((1, 64, 56, 56), (64, 1, 1)))
ANYWHERE = """Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish
    Identity IsInf IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
    Softsign Tanh ThresholdedRelu com.microsoft.Gelu com.microsoft.QuickGelu"""
PAIRS = "Add Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul PRelu Sub Sum"


def functions() -> Iterator[Case]:
    for shape, other in SHAPES:
        x, z, positive = floats(*shape), floats(*other), between(1.0, 4.0, *shape)
        yield from (op(name, x) for name in ANYWHERE.split())
        yield from (
            op(name, between(-0.9, 0.9, *shape)) for name in ("Acos", "Asin", "Atanh", "Tan")
        )
        yield from (op(name, positive) for name in ("Acosh", "Log", "Reciprocal", "Sqrt"))
        yield from (op(name, x, z) for name in PAIRS.split() if name != "Mean")
        yield op("Mean", x, x, x)
        yield op("Div", x, between(1.0, 2.0, *other))
        yield op("Pow", positive, z if other == shape else 2.0)
        yield op("Clip", x, 0.0, 6.0)
        yield op("Where", truths(*shape), x, z)
        yield op("Swish", x).but(opset=24)
        yield op("Dropout", x, 0.1, other == shape).but(random=True)
        yield op("com.microsoft.BiasGelu", x, weights(shape[-1]))
        yield op("com.microsoft.FastGelu", x, weights(shape[-1]))
        for name, operands, spelled in (
            ("Expm1", [x], "e = Exp(x0) one = Constant<value_float = 1.0>() y0 = Sub(e, one)"),
            (
                "Log1p",
                [positive],
                "one = Constant<value_float = 1.0>() s = Add(x0, one) y0 = Log(s)",
            ),
            ("GeGLU", [x, x], "g = Gelu(x0) y0 = Mul(g, x1)"),
            ("SwiGLU", [x, x], "s = Sigmoid(x0) g = Mul(s, x0) y0 = Mul(g, x1)"),
        ):
            yield op(name, *operands).but(opset=29, spelled=spelled)


def bits() -> Iterator[Case]:
    for shape, other in SHAPES:
        yield op("Not", truths(*shape))
        yield from (op(name, truths(*shape), truths(*other)) for name in ("And", "Or", "Xor"))
        i, j = (integers(1, 1000, *each, dtype=np.int32) for each in (shape, other))
        yield op("BitwiseNot", i)
        yield from (op(name, i, j) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Mod"))
        words, steps = (
            integers(0, 999, *shape, dtype=np.uint32),
            integers(0, 8, *other, dtype=np.uint32),
        )
        yield op("BitShift", words, steps, direction="RIGHT")
        yield op("BitCast", floats(*shape), to=TensorProto.INT32).but(opset=26)
        yield op(
            "Cast", floats(*shape), to=TensorProto.FLOAT16 if other == shape else TensorProto.INT64
        )
        yield op("CastLike", integers(0, 256, *shape, dtype=np.uint8), 0.0)
    yield op("Mod", floats(1, 128, 768), 0.37, fmod=1)
    yield op("Add", integers(0, 999, 64, 4096), integers(0, 999, 4096))


def makers() -> Iterator[Case]:
    for side in (256, 1024):
        # Sizes are inputs, or both engines would fold the whole model.
        size, square = constant(side * 4).given(), floats(side, side)
        yield from (op(f"{name}Window", size) for name in ("Blackman", "Hamming", "Hann"))
        yield op("MelWeightMatrix", 80, size, 16_000, 20.0, 7600.0)
        yield op("Range", 0, constant(side * 128).given(), 1)
        yield op("ConstantOfShape", constant([side, side]).given())
        yield written("Constant", "c = Constant<value_float = 2.0>() y = Mul(x, c)", x=square)
        yield from (op(name, square) for name in ("EyeLike", "Shape", "Size", "Trilu"))
        yield op("OneHot", integers(0, 1000, side), 1000, [0.0, 1.0])
        for name in ("RandomNormal", "RandomUniform"):
            yield op(name, shape=[side, 256]).but(random=True)
            yield op(f"{name}Like", floats(side, 256)).but(random=True)
        yield op("Bernoulli", between(0.0, 1.0, side, 256)).but(random=True)
    yield op("Multinomial", floats(64, 1000), sample_size=64).but(random=True)
    yield op("Multinomial", floats(1, 32_000), sample_size=4096).but(random=True)


def cases() -> Iterator[Case]:
    for family in (functions, bits, makers):
        yield from family()
