"""A model under construction, and the graphs in it."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper, numpy_helper

from . import draws
from .values import CALLS, Dim, DType, Size, Unfit, Value, product, require

T = TypeVar("T")

MOST_ELEMENTS = 6000


def code(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def declare(value: Value, shape: list[str | int | None] | None) -> onnx.ValueInfoProto:
    kind = helper.make_tensor_type_proto(code(value.dtype), shape)
    if value.kind == "sequence":
        kind = helper.make_sequence_type_proto(
            helper.make_tensor_type_proto(code(value.dtype), None)
        )
    elif value.kind == "optional":
        kind = helper.make_optional_type_proto(kind)
    return helper.make_value_info(value.name, kind)


def outline(value: Value) -> list[str | int | None] | None:
    """The sizes that are the same in each call."""
    if value.kind != "tensor" or value.rank is None:
        return None
    return [size.least if size.is_fixed else None for size in value.shape]


@dataclass
class Case:
    """A model, and what it is called with."""

    #: The operators under test, as against those that compute their settings.
    operators: list[str]
    model: onnx.ModelProto
    inputs: list[Value]
    outputs: list[Value]

    def feeds(self, call: int) -> dict[str, Any]:
        return {x.name: x.data[call] for x in self.inputs if x.data[call] is not None}


class Dice(random.Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def some(self, choices: Iterable[T], least: int = 0) -> list[T]:
        """Any number of them, in any order."""
        population = list(choices)
        require(least <= len(population))
        return self.sample(population, self.randint(least, len(population)))


@dataclass
class Draft:
    """What the graphs of one model share."""

    dice: Dice
    opset: int
    #: How often a new size is 0 in a call.
    emptiness: float
    generator: np.random.Generator
    inputs: list[Value] = field(default_factory=list)
    symbols: list[Dim] = field(default_factory=list)
    #: Each node that was chosen, as a model of its own.
    steps: list[Case] = field(default_factory=list)
    #: The outputs that a listed difference bears on: its row, by name and call.
    excused: dict[tuple[str, int], str] = field(default_factory=dict)
    names: int = 0

    def name(self, prefix: str) -> str:
        self.names += 1
        return f"{prefix}{self.names}"

    def undisputed(self, x: Value) -> list[int]:
        """The calls in which no listed difference bears on a result."""
        return [call for call in CALLS if (x.name, call) not in self.excused]

    def model(self, graph: onnx.GraphProto) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", self.opset)]
        version = max(helper.find_min_ir_version_for(opsets, ignore_unknown=True), 4)
        return helper.make_model(graph, opset_imports=opsets, ir_version=version)

    def dim(self, least: int = 0) -> Dim:
        """A fixed size, one that is in use, or a new one."""
        dice = self.dice

        def size(emptiness: float) -> int:
            usual = dice.randint(7, 19) if dice.chance(0.03) else dice.choice([1, 2, 2, 3, 3, 4, 5])
            return max(0 if dice.chance(emptiness) else usual, least)

        if dice.chance(0.5):
            return Dim.of(size(self.emptiness / 3))
        known = [symbol for symbol in self.symbols if symbol.least >= least]
        if known and dice.chance(0.5):
            return dice.choice(known)
        self.symbols.append(Dim(tuple(size(self.emptiness) for _ in CALLS)))
        return self.symbols[-1]


@dataclass
class Scope:
    """One graph: the model's own, a branch or a body."""

    draft: Draft
    #: The values that later nodes may take, including those of enclosing graphs.
    pool: list[Value] = field(default_factory=list)
    depth: int = 0
    #: For each call, the one whose values it has in this graph.
    calls: Sequence[int] = CALLS
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    initializers: list[onnx.TensorProto] = field(default_factory=list)
    constants: list[Value] = field(default_factory=list)
    #: The results of the nodes that were chosen in this graph.
    results: list[Value] = field(default_factory=list)
    #: The names of a subgraph's inputs, and of its outputs so far.
    formals: set[str] = field(default_factory=set)
    given: set[str] = field(default_factory=set)

    def inner(self, runs: Sequence[bool]) -> Scope:
        """A subgraph. It need only suit the calls that run it, so one stands for the rest."""
        calls = [call if runs[call] or not any(runs) else runs.index(True) for call in CALLS]
        return Scope(self.draft, [x.in_calls(calls) for x in self.pool], self.depth + 1, calls)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Takes back what the block has added, if that turns out unfit."""
        lists: list[list[Any]] = [self.pool, self.nodes, self.initializers, self.constants]
        lists += [self.results, self.draft.inputs, self.draft.steps]
        lengths = [len(x) for x in lists]
        try:
            yield
        except Unfit:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]

    def add(self, operator: str, *operands: str, **attributes: Any) -> str:
        """Adds a node with one result."""
        name = self.draft.name("t")
        self.nodes.append(helper.make_node(operator, operands, [name], **attributes))
        return name

    def literal(self, elements: Any, dtype: DType) -> str:
        tensor = numpy_helper.from_array(np.asarray(elements, dtype))
        # Before opset 9 a Constant holds only floats.
        if self.draft.dice.chance(0.3) and (self.draft.opset >= 9 or dtype.kind == "f"):
            return self.add("Constant", value=tensor)
        tensor.name = self.draft.name("c")
        self.initializers.append(tensor)
        return tensor.name

    def fresh(
        self,
        dtype: DType,
        shape: Sequence[Size],
        draw: draws.Draw | None = None,
        constancy: float = 0.5,
    ) -> Value:
        """A new input or, as often as `constancy` if its sizes are fixed, a constant."""
        draft, sizes = self.draft, [Dim.of(size) for size in shape]
        require(all(size.least >= 0 for size in sizes) and product(sizes).most <= MOST_ELEMENTS)
        chosen = draw or draws.usual(dtype)

        def elements(call: int) -> Any:
            made = chosen.make(draft.generator, call, tuple(size.each[call] for size in sizes))
            return np.array(made).astype(dtype)

        if not chosen.varies and all(x.is_fixed for x in sizes) and draft.dice.chance(constancy):
            data = [elements(0)] * len(CALLS)
            value = Value(self.literal(data[0], dtype), dtype, data, is_setting=bool(draw))
            self.constants.append(value)
            return value
        value = Value(draft.name("x"), dtype, [elements(c) for c in CALLS], is_setting=bool(draw))
        draft.inputs.append(value)
        if not draw:
            self.pool.append(value)
        return value

    def pick(self, suits: Callable[[Value], object]) -> Value | None:
        """A value of the pool, and most often a recent one."""
        for value in reversed(self.pool):
            if suits(value) and self.draft.dice.chance(0.75):
                return value
        return None

    def graph(
        self, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
    ) -> onnx.GraphProto:
        return helper.make_graph(
            self.nodes, self.draft.name("g"), inputs, outputs, self.initializers
        )


def names_read(nodes: Iterable[onnx.NodeProto]) -> set[str]:
    """Those that subgraphs read count too."""
    names: set[str] = set()
    for node in nodes:
        names.update(node.input, *(names_read(x.g.node) for x in node.attribute if x.g.node))
    return names
