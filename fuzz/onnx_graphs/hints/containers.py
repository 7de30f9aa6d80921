"""Sequences and optionals."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from ..node import Node, hint
from ..scope import Scope, code, declare
from ..step import grow
from ..values import BOOL, Dim, Unfit, Value, require
from .shapes import MOVES, RANKED, parts


def sequence(n: Node) -> Value:
    """The first operand."""
    found = n.scope.pick(lambda x: n.suits(0, x, "sequence"))
    if not found:
        raise Unfit
    return n.put(0, found)


def _member(n: Node, index: int, like: Value | None) -> None:
    """A tensor that most often has the shape of another, or differs from it along one axis."""
    if not like or like.rank is None or n.dice.chance(0.15):
        n.take(index)
        return
    shape = list(like.shape)
    if shape and n.dice.chance(0.3):
        shape[0] = n.dim()
    n.fit(index, shape)


def first(x: Value) -> Value | None:
    if not x.length.least:
        return None
    return replace(x, kind="tensor", data=[tensors[0] for tensors in x.data])


def _position(n: Node, length: Dim, spare: int = 0) -> None:
    require(length.least + spare > 0)
    fixed = Dim.of(n.dice.randrange(-length.least, length.least + spare))
    position = n.dice.choice([fixed, fixed, length - 1 + spare, length // 2])
    n.integers("position", position if n.dice.chance(0.9) else [position])


@hint("SequenceConstruct", MOVES)
def construct(n: Node) -> None:
    x = n.take(0)
    for index in range(1, n.dice.randint(1, 4)):
        _member(n, index, x)


@hint("SequenceEmpty", MOVES)
def empty(n: Node) -> None:
    n.set("dtype", code(n.any_type(n.schema.types["S"])), 1)


@hint("SplitToSequence", MOVES)
def split(n: Node) -> None:
    shape = n.take(0, RANKED).shape
    size = shape[n.axis(len(shape), 0)]
    if n.gives(1):
        n.integers(
            "split", n.dim(1) if n.dice.chance(0.5) else parts(n, size, n.dice.randint(1, 3))
        )


@hint("SequenceInsert", MOVES)
def insert(n: Node) -> None:
    x = sequence(n)
    n.types["T"] = x.dtype
    _member(n, 1, first(x))
    if n.gives(2):
        _position(n, x.length, spare=1)


@hint("SequenceAt SequenceErase SequenceLength", MOVES)
def at(n: Node) -> None:
    x = sequence(n)
    if n.gives(1):
        _position(n, x.length)


@hint("ConcatFromSequence", MOVES)
def concat(n: Node) -> None:
    x, stacks = sequence(n), n.get("new_axis")
    require(x.rank is not None and not x.drifts)
    axis = n.axis((x.rank or 0) + stacks)
    # ONNX Runtime checks no tensor that is empty, and leaves its share of the result unwritten.
    for tensors in x.data:
        shapes = [list(tensor.shape) for tensor in tensors]
        others = [shape if stacks else shape[:axis] + shape[axis + 1 :] for shape in shapes]
        counted = [own for own, shape in zip(others, shapes, strict=True) if stacks or shape[axis]]
        is_empty = not any(tensor.size for tensor in tensors)
        require(len({tuple(own) for own in (others if is_empty else counted)}) == 1)


def observe(scope: Scope, x: Value) -> None:
    """Reads tensors from a sequence, since a model cannot give one."""
    pool, scope.pool = scope.pool, [x]
    for operator in ["SequenceLength", "SequenceAt", "ConcatFromSequence"]:
        grow(scope, operator, tries=2)
        del scope.pool[1:]
    scope.pool = pool


@hint("Optional OptionalGetElement OptionalHasElement", MOVES)
def optional(n: Node) -> None:
    """Wraps a value and unwraps it again. Whether it is there may depend on the call."""
    scope, dice, draft = n.scope, n.dice, n.scope.draft
    x = scope.pick(lambda x: x.dtype in n.allowed(0)) or scope.fresh(n.dtype(0), n.shape())
    kind = declare(x, None).type

    def choice(condition: str, kind: onnx.TypeProto, *ways: Callable[[Scope], str]) -> str:
        branches: dict[str, Any] = {}
        for name, way in zip(["then_branch", "else_branch"], ways, strict=True):
            inner = Scope(draft)
            branches[name] = inner.graph([], [helper.make_value_info(way(inner), kind)])
        return scope.add("If", condition, **branches)

    def full(scope: Scope) -> str:
        return scope.add("Optional", x.name)

    def empty(scope: Scope) -> str:
        return scope.add("Optional", type=kind)

    form = dice.choice(["full", "empty", "plain", "input", "either"])
    if form == "input" and x.kind == "tensor":
        data = [array if dice.chance(0.6) else None for array in x.data]
        draft.inputs.append(Value(draft.name("x"), x.dtype, data, "optional"))
        name = draft.inputs[-1].name
    elif form == "either":
        wrapped = helper.make_optional_type_proto(kind)
        name = choice(scope.fresh(BOOL, []).name, wrapped, full, empty)
    elif form == "plain" and draft.opset >= 18:
        name = x.name
    else:
        name = empty(scope) if form == "empty" else full(scope)
    is_there = scope.add("OptionalHasElement", name)
    if form in ("full", "plain") and dice.chance(0.5):
        held = scope.add("OptionalGetElement", name)
    else:
        held = choice(
            is_there,
            kind,
            lambda inner: inner.add("OptionalGetElement", name),
            lambda inner: inner.add("Identity", x.name),
        )
    n.results = [is_there, held]
