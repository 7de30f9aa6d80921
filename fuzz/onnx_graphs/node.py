"""A node under construction: what a hint sees. The schema decides whatever the hint does not."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

from onnx import AttributeProto, helper

from . import draws
from .attributes import CHOICES
from .schemas import Schema
from .scope import Scope
from .spelling import spell
from .values import F32, I32, I64, Dim, DType, Size, Value, require


class Trait(enum.Flag):
    """How an operator treats rounding errors. With none, it is smooth and elementwise."""

    NONE = 0
    #: It adds none.
    EXACT = enum.auto()
    #: It adds none to short binary fractions.
    DYADIC = enum.auto()
    #: It combines many elements, so its errors are as if each had been rounded.
    SUMS = enum.auto()
    #: It is not continuous, and so takes only operands that have none.
    JUMPS = enum.auto()
    #: It is defined for NaN, infinities and extreme integers.
    TOTAL = enum.auto()
    #: Part of it is computed in f32, whatever the type of its result.
    SINGLE = enum.auto()
    #: It works on its own results, which may grow until they overflow.
    COMPOUNDS = enum.auto()
    #: Only the shape and type of its result can be compared.
    RANDOM = enum.auto()


ANY_RANK = range(6)
Where = Callable[[Value], object]


class Node:
    def __init__(self, scope: Scope, schema: Schema, traits: Trait) -> None:
        self.scope, self.schema, self.traits = scope, schema, traits
        self.name, self.version = schema.name, schema.version
        self.dice, self.dim = scope.draft.dice, scope.draft.dim
        self.operands: dict[int, Value] = {}
        self.attributes: dict[str, Any] = {}
        self.types: dict[str, DType] = {}
        #: How many roundings one result may be off by.
        self.roundings = 4.0
        #: The noise of what its subgraphs give.
        self.inner_noise = 0.0
        self.results: list[str] = []
        for name, (_, is_required) in schema.attributes.items():
            choices = CHOICES.get(f"{self.name}.{name}") or CHOICES.get(name)
            if choices and (is_required or self.dice.chance(0.55)):
                self.attributes[name] = self.dice.choice(choices)

    def set(self, name: str, value: Any, default: Any = None) -> Any:
        """Sets an attribute and returns it, or the default if this version lacks it."""
        if name not in self.schema.attributes:
            return default
        self.attributes.pop(name, None)
        if value != default or self.dice.chance(0.3):
            self.attributes[name] = value
        return value

    def get(self, name: str, default: Any = 0) -> Any:
        return self.attributes.get(name, default)

    def signed(self, axis: int, rank: int) -> int:
        return axis - rank if axis < rank and self.dice.chance(0.3) else axis

    def axis(self, rank: int, default: int | None = None, least: int = 0) -> int:
        """Chooses the attribute `axis`."""
        require(least < rank)
        axis = self.dice.randrange(least, rank)
        self.set("axis", self.signed(axis, rank), default)
        return axis

    def allowed(self, index: int) -> list[DType]:
        constraint = self.schema.inputs[min(index, len(self.schema.inputs) - 1)].constraint
        return (
            [self.types[constraint]] if constraint in self.types else self.schema.types[constraint]
        )

    def any_type(self, allowed: Sequence[DType]) -> DType:
        require(allowed)
        # Most values have the commonest types, so that they can feed each other.
        return self.dice.choices(allowed, [{F32: 12, I64: 4, I32: 2}.get(x, 1) for x in allowed])[0]

    def dtype(self, index: int) -> DType:
        return self.any_type(self.allowed(index))

    def put(self, index: int, value: Value) -> Value:
        self.types[self.schema.inputs[min(index, len(self.schema.inputs) - 1)].constraint] = (
            value.dtype
        )
        self.operands[index] = value
        return value

    def suits(self, index: int, value: Value, kind: str = "tensor") -> bool:
        return (
            value.kind == kind
            and value.dtype in self.allowed(index)
            and not (Trait.JUMPS in self.traits and value.noise)
            and (Trait.TOTAL in self.traits or value.is_tame)
        )

    def shape(self, ranks: Sequence[int] = ANY_RANK) -> list[Dim]:
        rank = self.dice.choices(ranks, [[1, 3, 5, 4, 2, 0.5][rank] for rank in ranks])[0]
        return [self.dim() for _ in range(rank)]

    def take(
        self,
        index: int,
        ranks: Sequence[int] | None = ANY_RANK,
        where: Where | None = None,
        otherwise: Sequence[Size] | None = None,
    ) -> Value:
        """An operand of free shape: an earlier value, or `otherwise` a new one of that shape.

        Without `ranks`, its rank may vary between calls.
        """
        found = self.scope.pick(
            lambda x: (
                self.suits(index, x)
                and (ranks is None or x.rank in ranks)
                and (not where or (not x.drifts and where(x)))
            )
        )
        if found:
            return self.put(index, found)
        shape = self.shape(ranks or ANY_RANK) if otherwise is None else otherwise
        value = self._fresh(index, shape, None, constancy=0.15)
        require(not where or where(value))
        return value

    def fit(self, index: int, shape: Sequence[Size], draw: draws.Draw | None = None) -> Value:
        """An operand of this shape. If it is drawn in a particular way, it is a new value."""
        sizes = [Dim.of(size) for size in shape]
        found = not draw and self.scope.pick(
            lambda x: (
                self.suits(index, x)
                and x.rank == len(sizes)
                and x.shape == sizes
                and (x not in self.operands.values() or self.dice.chance(0.2))
            )
        )
        return self.put(index, found) if found else self._fresh(index, sizes, draw, constancy=0.7)

    def _fresh(
        self, index: int, shape: Sequence[Size], draw: draws.Draw | None, constancy: float
    ) -> Value:
        dtype = self.dtype(index)
        if not draw and Trait.TOTAL in self.traits and self.dice.chance(0.1):
            draw = draws.extreme(dtype)
        return self.put(index, self.scope.fresh(dtype, shape, draw, constancy))

    def gives(self, index: int) -> bool:
        """Decides whether to give an operand: never if this version lacks it, always if it must."""
        inputs = self.schema.inputs
        return index < len(inputs) and (not inputs[index].is_optional or self.dice.chance(0.6))

    def maybe(self, index: int, shape: Sequence[Size], draw: draws.Draw | None = None) -> bool:
        return self.gives(index) and bool(self.fit(index, shape, draw))

    def integers(self, name: str, values: Sequence[Size] | Size, is_axes: bool = False) -> None:
        """Gives one integer or a list, as an attribute or an operand as this version has it."""
        sizes = [Dim.of(x) for x in (values if isinstance(values, Sequence) else [values])]
        if name in self.schema.attributes:
            require(all(size.is_fixed for size in sizes))
            numbers = [size.least for size in sizes]
            is_list = self.schema.attributes[name][0] == AttributeProto.INTS
            self.attributes[name] = numbers if is_list else numbers[0]
            return
        index = [port.name for port in self.schema.inputs].index(name)
        is_scalar = not isinstance(values, Sequence)
        self.put(index, spell(self.scope, sizes, self.dtype(index), is_scalar, is_axes))

    def size(self, name: str, size: Dim) -> Dim:
        """The size, or a fixed one that is no larger if `name` is an attribute in this version."""
        return Dim.of(size.least) if name in self.schema.attributes else size

    def beside(self, shape: Sequence[Dim], grows: bool = False) -> list[Dim]:
        """A shape that broadcasts to this one, or if it `grows` just with it."""
        dice = self.dice
        if dice.chance(0.3):
            return list(shape)

        def one(size: Dim) -> Dim:
            if grows and size == Dim.of(1) and dice.chance(0.5):
                return self.dim()
            if dice.chance(0.1):
                return size.map(lambda x: dice.choice([x, 1]))
            return size if dice.chance(0.6) else Dim.of(1)

        sizes = [one(size) for size in shape]
        if grows and len(shape) < 4 and dice.chance(0.15):
            return [self.dim(), *sizes]
        return sizes[dice.randint(0, len(sizes)) :] if dice.chance(0.5) else sizes

    def emit(self, wanted: Sequence[bool] | None = None) -> list[str]:
        """Adds the node, with the results that are `wanted` or else any choice of them."""
        if wanted is None:
            wanted = [not x.is_optional or self.dice.chance(0.6) for x in self.schema.outputs]
        require(any(wanted))
        names = [self.scope.draft.name("y") if is_wanted else "" for is_wanted in wanted]
        while not names[-1]:
            names.pop()
        count = max(self.operands, default=-1) + 1
        operands = [self.operands[at].name if at in self.operands else "" for at in range(count)]
        node = helper.make_node(self.name, operands, names)
        for name, value in sorted(self.attributes.items()):
            kind: Any = self.schema.attributes[name][0]
            value = float(value) if kind == AttributeProto.FLOAT else value
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        self.scope.nodes.append(node)
        self.results = [name for name in names if name]
        return self.results


Hint = Callable[[Node], object]
HINTS: dict[str, tuple[Hint, Trait]] = {}


def hint(operators: str, traits: Trait = Trait.NONE) -> Callable[[Hint], Hint]:
    """Registers a function that gives a node its operands, and the attributes that fit them."""

    def register(function: Hint) -> Hint:
        HINTS.update(dict.fromkeys(operators.split(), (function, traits)))
        return function

    return register
