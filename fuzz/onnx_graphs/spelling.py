"""The ways in which a model supplies integers, such as a shape, axes or pads."""

from collections.abc import Sequence

import numpy as np

from . import draws
from .scope import Scope, code
from .values import CALLS, F32, F64, I32, I64, Dim, DType, Value

#: From this opset on, ONNX Runtime has the arithmetic that is spelled here.
ARITHMETIC = 7


def spell(
    scope: Scope, sizes: Sequence[Dim], dtype: DType, is_scalar: bool = False, is_axes: bool = False
) -> Value:
    """A constant, an input, or arithmetic on sizes. Axes follow from ranks and not from sizes."""
    dice, shape = scope.draft.dice, [] if is_scalar else [len(sizes)]
    elements = [np.array([size.each[call] for size in sizes], I64) for call in CALLS]
    is_fixed = all(size.is_fixed for size in sizes)
    if not sizes or scope.draft.opset < ARITHMETIC or dice.chance(0.75 if is_fixed else 0.2):
        return scope.fresh(dtype, shape, draws.given(elements), constancy=0.85)
    whole = scope.pick(lambda x: _is_measurable(x) and x.shape == list(sizes))
    if whole and not is_axes:
        name = scope.add("Shape", whole.name)
    else:
        entries = [(_from_rank if is_axes else _entry)(scope, size) for size in sizes]
        name = scope.add("Concat", *entries, axis=0) if len(entries) > 1 else entries[0]
    if is_scalar:
        name = scope.add("Gather", name, scope.literal(0, I64))
    if dtype != I64:
        name = scope.add("Cast", name, to=code(dtype))
    return Value(name, dtype, [x.astype(dtype).reshape(shape) for x in elements], is_setting=True)


def _is_measurable(x: Value) -> bool:
    return x.kind == "tensor" and x.rank is not None and not x.drifts


def _apply(scope: Scope, operator: str, name: str, number: float, dtype: DType = I64) -> str:
    return scope.add(operator, name, scope.literal(number, dtype))


def _from_rank(scope: Scope, axis: Dim) -> str:
    x = scope.pick(_is_measurable)
    if not x or not axis.is_fixed:
        return scope.fresh(I64, [1], draws.given(axis.each), constancy=1).name
    rank = scope.add("Shape", scope.add("Shape", x.name))
    return _apply(scope, "Add", rank, axis.least - len(x.shape))


def _extent(scope: Scope, x: Value, axis: int) -> str:
    dice, opset = scope.draft.dice, scope.draft.opset
    if opset >= 15 and dice.chance(0.3):
        return scope.add("Shape", x.name, start=axis, end=axis + 1)
    shape = scope.add("Shape", x.name)
    if opset >= 10 and dice.chance(0.3):
        return scope.add("Slice", shape, scope.literal([axis], I64), scope.literal([axis + 1], I64))
    return scope.add("Gather", shape, scope.literal([axis], I64))


def _entry(scope: Scope, size: Dim) -> str:
    """A vector of one size. It is `extent * p // q + offset` for some axis, or else an input."""
    dice = scope.draft.dice
    axes = [(x, *axis) for x in scope.pool if _is_measurable(x) for axis in enumerate(x.shape)]
    dice.shuffle(axes)
    fractions = [(1, 1), (-1, 1), (2, 1), (3, 1), (4, 1), (1, 2), (3, 2), (1, 3), (-2, 1)]
    if size.is_fixed and (dice.chance(0.8) or abs(size.least) > 1000):
        return scope.literal([size.least], I64)
    for p, q in fractions:
        for x, axis, extent in axes:
            offset = size - extent * p // q
            if not offset.is_fixed:
                continue
            name = _extent(scope, x, axis)
            if dice.chance(0.15 if q == 1 else 0.5):
                dtype = dice.choice([F32, F32, F64, I32])
                name = scope.add("Cast", name, to=code(dtype))
                name = _apply(scope, "Div", _apply(scope, "Mul", name, p, dtype), q, dtype)
                name = scope.add("Floor", name) if dtype == F32 and dice.chance(0.5) else name
                name = scope.add("Cast", name, to=code(I64))
            else:
                name = name if p == 1 else _apply(scope, "Mul", name, p)
                name = name if q == 1 else _apply(scope, "Div", name, q)
            return _apply(scope, "Add", name, offset.least) if offset.least else name
    return scope.fresh(I64, [1], draws.given(size.each)).name
