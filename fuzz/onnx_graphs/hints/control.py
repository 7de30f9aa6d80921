"""Branches and loops, whose graphs grow as the model's own does."""

from dataclasses import replace

import numpy as np
import onnx

from .. import draws, rounding
from ..node import Node, Trait, hint
from ..scope import Scope, declare, names_read, outline
from ..spelling import spell
from ..step import any_operator, grow
from ..values import BOOL, CALLS, I64, Dim, Value, require
from .containers import first, sequence
from .shapes import RANKED

#: What a subgraph rounds is counted apart, as the node's `inner_noise`.
NESTS = Trait.EXACT
REPEATS = NESTS | Trait.COMPOUNDS


def _fill(inner: Scope) -> None:
    for _ in range(inner.draft.dice.randint(0, 3)):
        grow(inner, any_operator(inner))


def _can_pass(n: Node, x: Value) -> bool:
    return x.kind == "tensor" or n.scope.draft.opset >= 14


def _give(
    n: Node, inner: Scope, x: Value, rounds: int = 1, shaped: bool = False
) -> onnx.ValueInfoProto:
    """An output of a subgraph."""
    n.inner_noise = max(n.inner_noise, rounds * x.noise)
    is_own = any(x.name in node.output for node in inner.nodes)
    is_own |= x.name in inner.formals and n.dice.chance(0.3)
    if not is_own or x.name in inner.given or n.dice.chance(0.3):
        x = replace(x, name=inner.add("Identity", x.name))
    inner.given.add(x.name)
    return declare(x, outline(x) if shaped else None)


def _any(n: Node, inner: Scope) -> Value:
    found = inner.pick(lambda x: x.kind == "tensor")
    return found or inner.fresh(n.any_type(n.schema.types["V"]), n.shape(range(3)))


def _condition(n: Node) -> Value:
    scope, dice = n.scope, n.dice
    found = scope.pick(
        lambda x: x.kind == "tensor" and x.dtype == BOOL and x.flat.size == len(CALLS)
    )
    if found and not found.drifts and all(x.size == 1 for x in found.data):
        return found
    if scope.draft.opset < 9 or dice.chance(0.5):
        return scope.fresh(BOOL, dice.choice([[], [], [1]]), constancy=0.2)
    size, limit = dice.choice(scope.draft.symbols or [n.dim()]), dice.randint(1, 3)
    name = scope.add("Less", spell(scope, [size], I64, True).name, scope.literal(limit, I64))
    return Value(name, BOOL, [np.array(each < limit) for each in size.each])


@hint("If", NESTS)
def branch(n: Node) -> None:
    taken = [bool(x) for x in n.put(0, _condition(n)).data]
    one, other = n.scope.inner(taken), n.scope.inner([not x for x in taken])
    _fill(one)
    _fill(other)
    count = n.dice.randint(1, 2)
    firsts = [one.pick(lambda x: _can_pass(n, x)) or _any(n, one) for _ in range(count)]
    seconds = [_counterpart(n, other, x) for x in firsts]
    for name, inner, values in [("then_branch", one, firsts), ("else_branch", other, seconds)]:
        n.set(name, inner.graph([], [_give(n, inner, x) for x in values]))
    n.emit([True] * count)


def _counterpart(n: Node, inner: Scope, x: Value) -> Value:
    """What the other branch gives in place of `x`. Its sizes may differ, and at times its rank."""
    ranks = range(4) if x.rank is None or n.dice.chance(0.15) else [min(x.rank, 5)]
    found = inner.pick(lambda y: (y.kind, y.dtype) == (x.kind, x.dtype) and y.rank in ranks)
    require(found or x.kind == "tensor")
    return found or inner.fresh(x.dtype, n.shape(ranks))


def _formal(inner: Scope, x: Value) -> Value:
    """The input of a body whose first value is this one. Later ones may have been rounded."""
    noise = max(x.noise, rounding.rounding(x))
    inner.pool.append(
        replace(x, name=inner.draft.name("v"), noise=noise, drifts=True, is_setting=False)
    )
    inner.formals.add(inner.pool[-1].name)
    return inner.pool[-1]


def _next(n: Node, inner: Scope, x: Value, may_grow: bool) -> Value:
    """What a body carries into the next iteration in place of `x`."""

    def update(m: Node) -> None:
        require(m.suits(0, x, x.kind))
        m.put(0, x)
        if m.name == "Concat":
            m.fit(1, [m.dim(), *x.shape[1:]])
            m.set("axis", 0)
        elif m.name == "Unsqueeze":
            m.integers("axes", [0], is_axes=True)
        elif m.name == "SequenceInsert":
            m.types["T"] = x.dtype
            m.take(1, [x.rank] if x.rank is not None and x.rank < 6 else RANKED)
        else:
            m.fit(1, m.beside(x.shape))

    alike = inner.pick(
        lambda y: (
            y in inner.results
            and x.kind == y.kind == "tensor"
            and y.dtype == x.dtype
            and y.rank == x.rank
            and y.shape == x.shape
        )
    )
    operators = ["Add", "Add", "Mul", "Sub", "Xor" if x.dtype == BOOL else "Max"]
    if may_grow:
        # The other nodes were chosen for its first rank.
        operators += ["Concat", "Concat"] + ["Unsqueeze"] * (x.name not in names_read(inner.nodes))
    operator = "SequenceInsert" if x.kind == "sequence" else n.dice.choice(operators)
    return alike or [*grow(inner, operator, hint=update), x][0]


def _states(n: Node, start: int, count: int) -> list[Value]:
    """The operands from `start` on, whose types are free of each other."""
    states = []
    for index in range(start, start + count):
        n.types.pop("V", None)
        found = n.name == "Loop" and n.scope.pick(
            lambda x: x.kind == "sequence" and _can_pass(n, x)
        )
        states.append(n.put(index, found) if found else n.take(index, range(4)))
    n.types.pop("V", None)
    return states


@hint("Loop", REPEATS)
def loop(n: Node) -> None:
    scope, dice = n.scope, n.dice
    trips = dice.choice([n.dim(), Dim(tuple(dice.randint(0, 3) for _ in CALLS))]).map(min, 4)
    stops = scope.draft.opset >= 9 and dice.chance(0.4)
    if not stops or dice.chance(0.7):
        n.put(0, spell(scope, [trips], I64, is_scalar=dice.chance(0.9)))
    if dice.chance(0.7) or 0 not in n.operands:
        n.fit(1, [], draws.among(1, 1, 1, 1, 1, 0))
    states = _states(n, 2, dice.randint(0, 2))
    inner = scope.inner([each > 0 or 0 not in n.operands for each in trips.each])
    counter = _formal(inner, Value("", I64, [np.array(0)] * len(CALLS)))
    going = Value(scope.draft.name("v"), BOOL, [np.array(True)] * len(CALLS))
    inner.formals.add(going.name)
    formals = [_formal(inner, x.in_calls(inner.calls)) for x in states]
    _fill(inner)
    following = [_next(n, inner, x, may_grow=True) for x in formals]
    pairs = zip(formals, following, strict=True)
    keeps = all(x.kind != "tensor" or x.shape == y.shape for x, y in pairs)
    # What is collected must keep its shape.
    inner.pool = [x for x in inner.pool if keeps or not x.drifts]
    collected = [_any(n, inner) for _ in range(dice.randint(not states, 2))]
    goes_on = going
    if stops:
        last = spell(inner, [n.dim().map(min, 3)], I64, is_scalar=True)
        goes_on = replace(going, name=inner.add("Less", counter.name, last.name))
    shaped = keeps and dice.chance(0.5)
    inputs = [declare(counter, []), declare(going, [])]
    inputs += [declare(x, outline(x) if shaped else None) for x in formals]
    outputs = [_give(n, inner, x, 4, shaped) for x in [goes_on, *following, *collected]]
    n.set("body", inner.graph(inputs, outputs))
    n.emit([True] * (len(outputs) - 1))


@hint("Scan", REPEATS)
def scan(n: Node) -> None:
    scope, dice, is_batched = n.scope, n.dice, n.version < 9
    length, count = n.dim().map(min, 4), n.set("num_scan_inputs", dice.randint(1, 2))
    batch = [n.dim(1)] if is_batched else []
    states = []
    for index in range(dice.randint(0, 2)):
        n.types.pop("V", None)
        states.append(
            n.fit(1 + index, batch + n.shape(range(3))) if batch else n.take(index, range(4))
        )
    if is_batched:
        n.maybe(0, batch, draws.integers(1, length + 1))

    def row(x: Value, axes: list[int]) -> Value:
        shapes = [np.delete(array.shape, axes).astype(int) for array in x.data]
        return replace(
            x, data=[np.resize(array, shape) for array, shape in zip(x.data, shapes, strict=True)]
        )

    inner = scope.inner([True] * len(CALLS))
    formals = [_formal(inner, row(x, [0] * is_batched)) for x in states]
    rows, axes = [], []
    for index in range(count):
        n.types.pop("V", None)
        shape = n.shape(range(3))
        axis = 0 if is_batched or dice.chance(0.6) else dice.randint(0, len(shape))
        shape.insert(axis, length)
        x = n.fit(is_batched + len(states) + index, batch + shape)
        rows.append(_formal(inner, row(x, [0, 1] if is_batched else [axis])))
        axes.append(n.signed(axis, len(shape)))
    _fill(inner)
    following = [_next(n, inner, x, may_grow=False) for x in formals]
    collected = [_any(n, inner) for _ in range(dice.randint(not states, 2))]
    n.set("scan_input_axes", axes, [0] * count)
    for name, values in [("", rows), ("scan_input_", rows), ("scan_output_", collected)]:
        if values and dice.chance(0.4):
            n.set(f"{name}directions", [dice.randrange(2) for _ in values])
    if collected and dice.chance(0.4):
        n.set(
            "scan_output_axes", [dice.randint(-len(x.shape) - 1, len(x.shape)) for x in collected]
        )
    shaped = dice.chance(0.5)
    inputs = [declare(x, outline(x) if shaped else None) for x in formals + rows]
    n.set(
        "body", inner.graph(inputs, [_give(n, inner, x, 4, shaped) for x in following + collected])
    )
    n.emit([True] * (len(following) + len(collected)))


@hint("SequenceMap", NESTS)
def sequence_map(n: Node) -> None:
    x, inner = sequence(n), n.scope.inner([True] * len(CALLS))
    member = first(x) or Value("", x.dtype, [np.zeros((1,) * (x.rank or 0), x.dtype)] * len(CALLS))
    formals = [_formal(inner, replace(member, noise=x.noise))]
    if n.dice.chance(0.5):
        is_same = n.dice.chance(0.4)
        other = n.put(1, x) if is_same else n.take(1)
        formals.append(_formal(inner, formals[0] if is_same else other))
    _fill(inner)
    outputs = [_give(n, inner, _any(n, inner), 2) for _ in range(n.dice.randint(1, 2))]
    n.set("body", inner.graph([declare(x, None) for x in formals], outputs))
    n.emit([True] * len(outputs))
