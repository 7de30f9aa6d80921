"""Quantisation, and products of integers."""

from onnx import TensorProto, helper

from .. import draws
from ..node import Node, Trait, hint
from ..scope import code
from ..values import F32, Dim, Size, Value
from .layers import right_factor
from .shapes import RANKED
from .windows import filters

CODES = Trait.EXACT | Trait.JUMPS
#: With these, every way to spell a requantisation is exact.
POWERS = draws.among(0.125, 0.25, 0.5, 1)

#: The types of codes that NumPy cannot hand over, with the opset from which each can be used.
NARROW = {
    TensorProto.FLOAT8E4M3FN: 19,
    TensorProto.FLOAT8E5M2: 19,
    TensorProto.INT4: 21,
    TensorProto.UINT4: 21,
}


def _granularity(n: Node, x: Value) -> list[Size]:
    """The shape of the scale."""
    if n.version < 13 or not x.shape or n.dice.chance(0.4):
        return n.dice.choice([[], [], [1]])
    axis = n.axis(len(x.shape), 1)
    block = n.set("block_size", n.dice.choice([0, 0, 2, 3]), 0)
    if not block:
        return [x.shape[axis]]
    return [*x.shape[:axis], (x.shape[axis] + block - 1) // block, *x.shape[axis + 1 :]]


@hint("QuantizeLinear", CODES)
def quantize(n: Node) -> None:
    x = n.take(0)
    shape = _granularity(n, x)
    if n.version >= 23:
        n.types["T2"] = x.dtype
    scales = draws.among(0.03125, 0.1, 0.25, 0.3, 1) if x.dtype == F32 else POWERS
    scale = n.fit(1, shape, scales)
    narrow = [to for to, since in NARROW.items() if n.version >= since]
    if narrow and all(Dim.of(size).is_fixed for size in shape) and n.dice.chance(0.3):
        to, zero = n.dice.choice(narrow), n.scope.draft.name("c")
        points = [n.dice.randrange(4) * (NARROW[to] == 21) for _ in range(scale.data[0].size)]
        n.scope.initializers.append(helper.make_tensor(zero, to, scale.data[0].shape, points))
        n.operands[2] = Value(zero, F32, scale.data)
        shared = {name: n.get(name) for name in ["axis", "block_size"] if name in n.attributes}
        n.results = [n.scope.add("DequantizeLinear", *n.emit(), scale.name, zero, **shared)]
        n.traits = Trait.JUMPS
    elif not n.maybe(2, shape) and n.dice.chance(0.5):
        n.set("output_dtype", code(n.dtype(2)))


@hint("DequantizeLinear")
def dequantize(n: Node) -> None:
    x = n.take(0)
    shape = _granularity(n, x)
    scale = n.fit(1, shape, draws.among(0.03125, 0.1, 0.25, 1))
    n.maybe(2, shape, draws.among(0) if x.dtype.itemsize == 4 else None)
    if n.dice.chance(0.3):
        n.set("output_dtype", code(scale.dtype))


@hint("DynamicQuantizeLinear", Trait.JUMPS)
def dynamic_quantize(n: Node) -> None:
    n.take(0)


def _codes(n: Node, index: int, shape: list[Size] | list[Dim]) -> None:
    """Without VNNI, ONNX Runtime saturates sums of two products at 16 bits, so these have 7."""
    dtype = n.types[n.schema.inputs[index].constraint] = n.dtype(index)
    n.fit(index, shape, draws.integers(0, 64) if dtype.kind == "u" else draws.integers(-32, 32))


@hint("MatMulInteger QLinearMatMul", CODES)
def product(n: Node) -> None:
    shape = right_factor(n, n.take(0, RANKED))
    columns: list[Size] = []
    if len(shape) > 1 and n.dice.chance(0.4):
        columns = [shape[-1]] if len(shape) == 2 else [*shape[:-2], 1, shape[-1]]
    _codes(n, 1 if n.name == "MatMulInteger" else 3, shape)
    _parameters(n, columns)


@hint("ConvInteger QLinearConv", CODES)
def convolution(n: Node) -> None:
    _, weights, _ = filters(n)
    _codes(n, 1 if n.name == "ConvInteger" else 3, weights)
    _parameters(n, weights[:1] if n.dice.chance(0.4) else [])
    n.maybe(8, weights[:1])


def _parameters(n: Node, weights: list[Size]) -> None:
    """The scales and zero points. Those of the `weights` have this shape, if it has axes."""
    one: list[Size] = n.dice.choice([[], [], [1]])
    if "Integer" in n.name:
        n.maybe(2, one)
        n.maybe(3, weights or one)
        return
    n.types[n.schema.inputs[7].constraint] = n.operands[0].dtype
    for index, shape in [(1, one), (4, weights or one), (6, one)]:
        n.fit(index, shape, POWERS)
        n.fit(index + 1, shape, draws.among(n.dice.choice([0, 0, 3])) if index == 4 else None)
