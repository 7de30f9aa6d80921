"""Functions of each element, casts, and random numbers."""

import numpy as np
from onnx import TensorProto

from .. import draws
from ..node import Node, Trait, hint
from ..scope import code
from ..values import F16, F32, F64, DType, Value, require

EXACT, JUMPS, TOTAL = Trait.EXACT, Trait.JUMPS, Trait.TOTAL

#: Types that NumPy cannot hand over, with the opset from which a Cast takes each.
NARROW = {
    TensorProto.BFLOAT16: 13,
    TensorProto.FLOAT8E4M3FN: 19,
    TensorProto.FLOAT8E4M3FNUZ: 19,
    TensorProto.FLOAT8E5M2: 19,
    TensorProto.FLOAT8E5M2FNUZ: 19,
    TensorProto.INT4: 21,
    TensorProto.UINT4: 21,
}


@hint("Abs BitwiseNot Identity Neg Not", EXACT | TOTAL)
@hint("Ceil Floor IsInf IsNaN Round Sign", EXACT | TOTAL | JUMPS)
@hint("Relu", EXACT)
@hint("ThresholdedRelu", EXACT | JUMPS)
@hint("Acos Acosh Affine Asin Asinh Atan Atanh Celu Cos Cosh Elu Erf Exp HardSigmoid LeakyRelu")
@hint("Log Mish Scale Selu Sigmoid Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh")
@hint("Gelu HardSwish", Trait.SINGLE)
def unary(n: Node) -> None:
    n.take(0, None)


@hint("ParametricSoftplus ScaledTanh")
def with_two_factors(n: Node) -> None:
    n.take(0, None)
    for name in ["alpha", "beta"]:
        n.set(name, n.dice.choice([0.5, 1.0, 2.0]))


@hint("Shrink", JUMPS)
def shrink(n: Node) -> None:
    x = n.take(0, None)
    # An unsigned result must not be negative.
    require(x.dtype.kind != "u" or n.get("bias") <= 1)


def _has_no_zero(x: Value) -> bool:
    """The sign of a zero is left open by most operators, and decides that of an infinity."""
    return bool(x.flat.all()) or (x.name[0] in "xc" and x.dtype.kind == "f")


@hint("Reciprocal")
def reciprocal(n: Node) -> None:
    n.take(0, None, _has_no_zero)


@hint("Add Mul Sub", Trait.DYADIC | TOTAL)
@hint("And BitwiseAnd BitwiseOr BitwiseXor Or Xor", EXACT | TOTAL)
@hint("Equal Greater GreaterOrEqual Less LessOrEqual", EXACT | TOTAL | JUMPS)
def binary(n: Node) -> None:
    first = n.dice.randrange(2)
    n.fit(1 - first, n.beside(n.take(first).shape, grows=True))


@hint("Max Min", EXACT | TOTAL)
@hint("Sum", Trait.DYADIC | Trait.SUMS)
@hint("Mean", Trait.SUMS)
def variadic(n: Node) -> None:
    shape = n.take(0).shape
    for index in range(1, n.dice.randint(1, 4)):
        n.fit(index, shape if n.version < 8 else n.beside(shape, grows=index == 1))


@hint("PRelu", Trait.DYADIC)
def prelu(n: Node) -> None:
    n.fit(1, n.beside(n.take(0).shape, grows=n.dice.chance(0.1)))


@hint("Where", EXACT | TOTAL)
def where(n: Node) -> None:
    first, second, third = n.dice.sample(range(3), 3)
    shape = n.take(first).shape
    n.fit(second, n.beside(shape, grows=True))
    n.fit(third, n.beside(shape))


@hint("Div")
@hint("Mod", EXACT | JUMPS)
def divide(n: Node) -> None:
    if n.dice.chance(0.3):
        x = n.fit(0, n.beside(n.take(1, where=_has_no_zero).shape, grows=True))
    else:
        x = n.take(0)
        divisors: dict[str, list[float]] = {
            "f": [-2, -0.75, 0, 0.1, 0.5, 1, 3],
            "i": [-3, -1, 1, 2, 4, 5],
            "u": [1, 2, 3, 7],
        }
        n.fit(1, n.beside(x.shape, grows=True), draws.among(*divisors[x.dtype.kind]))
    n.set("fmod", 1 if x.dtype.kind == "f" and n.version < 28 else n.dice.randrange(2), 0)


@hint("Pow")
def power(n: Node) -> None:
    x = n.take(0, where=lambda x: x.scale <= 8 and (x.dtype.kind != "f" or _has_no_zero(x)))
    n.types[n.schema.inputs[1].constraint] = dtype = n.dtype(1)
    exponents = [0.0, 1, 2, 2, 3]
    if x.dtype.kind == "f":
        exponents += [] if dtype.kind == "u" else [-1, -2]
        exponents += [0.5, -0.5, 1.5] if dtype.kind == "f" else []
    n.fit(1, n.beside(x.shape, grows=True) if n.dice.chance(0.5) else [], draws.among(*exponents))


@hint("BitShift", EXACT | TOTAL)
def shift(n: Node) -> None:
    x = n.take(0)
    bits = 8 * x.dtype.itemsize
    amounts = draws.integers(0, bits) if n.version < 28 else draws.integers(-2, bits + 3)
    n.fit(1, n.beside(x.shape, grows=True), amounts)


@hint("Clip", EXACT)
def clip(n: Node) -> None:
    n.take(0, None)
    for index in [1, 2]:
        n.maybe(index, n.dice.choice([[], [], [], [1]]))


def _convert(n: Node, to: DType) -> None:
    n.traits = TOTAL | (Trait.NONE if to.kind == "f" else JUMPS)

    def fits(x: Value) -> bool:
        is_in_range = x.is_tame and x.scale < 128 and (to.kind == "i" or (x.flat >= 0).all())
        return x.dtype.kind != "f" or to.kind in "fb" or bool(is_in_range)

    x = n.take(0, None, fits if to.kind in "iu" else None)
    if not x.drifts and np.array_equal(x.flat.astype(to), x.flat) and not x.noise:
        n.traits |= EXACT
    require(to != F16 or x.scale < 6e4)


@hint("Cast", TOTAL)
def cast(n: Node) -> None:
    narrow = [to for to, since in NARROW.items() if n.version >= since]
    to = n.any_type(n.schema.types["T2"])
    if narrow and n.dice.chance(0.2):
        n.traits = EXACT | JUMPS
        n.take(0, None, lambda x: x.dtype != F64)
        n.set("to", n.dice.choice(narrow))
        n.results = [n.scope.add("Cast", *n.emit(), to=code(n.any_type([F32, F64])))]
    else:
        _convert(n, to)
        n.set("to", code(to))


@hint("CastLike", TOTAL)
def cast_like(n: Node) -> None:
    _convert(n, n.take(1).dtype)


@hint("BitCast", EXACT | JUMPS)
def bit_cast(n: Node) -> None:
    x = n.take(0, None, lambda x: x.dtype.kind != "f" or _has_no_zero(x))
    alike = [to for to in n.schema.types["T2"] if to.itemsize == x.dtype.itemsize]
    n.set("to", code(n.any_type([to for to in alike if to.kind != "b"])))


@hint("Dropout", EXACT | TOTAL)
def dropout(n: Node) -> None:
    n.take(0, None)
    n.maybe(1, [], draws.among(0, 0.5))
    may_train = n.dice.chance(0.3)
    if n.maybe(2, [], draws.integers(0, 1 + may_train)) and may_train:
        n.traits |= Trait.RANDOM


@hint("Bernoulli Multinomial RandomNormalLike RandomUniformLike", Trait.RANDOM)
@hint("RandomNormal RandomUniform", Trait.RANDOM)
def random(n: Node) -> None:
    if n.schema.inputs:
        n.fit(0, n.shape([2] if n.name == "Multinomial" else range(4)), draws.eighths(0, 1))
    else:
        n.set("shape", [size.most for size in n.shape()])
    if n.dice.chance(0.5):
        n.set("dtype", code(n.any_type(n.schema.types[n.schema.outputs[0].constraint])))
