"""Reductions, and operators that take or give positions."""

import math

import numpy as np

from .. import draws
from ..node import ANY_RANK, Node, Trait, hint
from ..values import CALLS, Array, Dim, Size, Value, product, require
from .shapes import MOVES, RANKED

SELECTS = Trait.EXACT | Trait.JUMPS


def _fits_products(x: Value) -> bool:
    """Integer overflow is not defined, and whether floats overflow depends on the order."""
    most = 30 if x.dtype.itemsize > 2 else 7
    return all(
        np.log2(np.maximum(np.abs(array), 1.0), dtype=float).sum() < most for array in x.data
    )


def _reduce(n: Node, x: Value) -> None:
    if x.rank is not None and n.dice.chance(0.8):
        axes = n.dice.some(range(x.rank), least=x.rank > 0 and n.dice.chance(0.9))
        axes += axes[:1] * n.dice.chance(0.05)
        n.integers("axes", [n.signed(axis, x.rank) for axis in axes], is_axes=True)


@hint("ReduceMax ReduceMin", Trait.EXACT)
@hint("ReduceL1 ReduceSum ReduceSumSquare", Trait.DYADIC | Trait.SUMS)
@hint("ReduceL2 ReduceLogSumExp ReduceMean", Trait.SUMS)
def reduce(n: Node) -> None:
    _reduce(n, n.take(0, None))


@hint("ReduceLogSum", Trait.SUMS)
def reduce_log_sum(n: Node) -> None:
    x = n.scope.pick(lambda x: n.suits(0, x) and not x.drifts and (x.flat > 0).all())
    _reduce(n, n.put(0, x) if x else n.fit(0, n.shape(), draws.eighths(1, 6)))


@hint("ReduceProd", Trait.SUMS)
def reduce_product(n: Node) -> None:
    _reduce(n, n.take(0, None, _fits_products))


@hint("CumSum", Trait.DYADIC | Trait.SUMS)
@hint("CumProd", Trait.SUMS)
def running(n: Node) -> None:
    rank = len(n.take(0, RANKED, _fits_products if n.name == "CumProd" else None).shape)
    axis = n.signed(n.dice.randrange(rank), rank)
    n.integers("axis", axis if n.dice.chance(0.8) else [axis], is_axes=True)


@hint("ArgMax ArgMin", SELECTS)
def position(n: Node) -> None:
    n.axis(len(n.take(0, RANKED).shape), 0)


@hint("TopK", SELECTS)
def top_k(n: Node) -> None:
    shape = n.take(0, RANKED).shape
    size = shape[n.axis(len(shape), -1)]
    k = n.dice.choice([size, size // 2, Dim.of(n.dice.randint(0, size.least))])
    n.integers("k" if n.version < 10 else "K", [n.size("k", k)])
    if not n.get("sorted", 1):
        n.traits |= Trait.RANDOM


@hint("NonZero", SELECTS | Trait.TOTAL)
def non_zero(n: Node) -> None:
    n.take(0)


@hint("Unique", SELECTS)
def unique(n: Node) -> None:
    rank = len(n.take(0).shape)
    if n.dice.chance(0.5):
        n.axis(rank)


@hint("Compress", MOVES)
def compress(n: Node) -> None:
    shape = n.take(0, RANKED).shape
    size = shape[n.axis(len(shape))] if n.dice.chance(0.7) else product(shape)
    n.fit(1, [n.dice.choice([size, size, size, size // 2, size + 1])])


def _indices(n: Node, size: Dim) -> draws.Draw:
    size = Dim.of(size.least) if size.least and n.dice.chance(0.6) else size
    return draws.integers(size * -1 if n.dice.chance(0.5) else 0, size)


@hint("Gather", MOVES)
def gather(n: Node) -> None:
    shape = n.take(0, RANKED).shape
    size = shape[n.axis(len(shape), 0)]
    if size.least and n.dice.chance(0.2):
        n.integers("indices", n.dice.choice([size - 1, size // 2, size * -1]))
    else:
        n.fit(1, n.shape(range(3)), _indices(n, size))


@hint("GatherElements", MOVES)
def gather_elements(n: Node) -> None:
    shape = n.take(0, RANKED).shape
    axis = n.axis(len(shape), 0)
    sizes = [size if n.dice.chance(0.7) else size.map(min, n.dim()) for size in shape]
    sizes[axis] = n.dim()
    n.fit(1, sizes, _indices(n, shape[axis]))


def _tuples(n: Node, outer: list[Dim], sizes: list[Dim], repeats: bool) -> draws.Draw:
    """Positions in a tensor of these sizes, along a last axis."""
    generator, each = n.scope.draft.generator, []
    for call in CALLS:
        bounds, count = [size.each[call] for size in sizes], product(outer).each[call]
        require(count <= math.prod(bounds) * (10_000 if repeats else 1))
        flat = generator.choice(max(math.prod(bounds), 1), count, repeats)
        tuples = np.stack(np.unravel_index(flat, np.maximum(bounds, 1)), -1)
        each.append(tuples - bounds * (generator.random(tuples.shape) < 0.2))
    is_fixed = all(size.is_fixed for size in outer + sizes)
    return draws.given(each[:1] * len(CALLS) if is_fixed else each)


@hint("GatherND", MOVES)
def gather_nd(n: Node) -> None:
    shape = n.take(0, RANKED).shape
    batch = n.set("batch_dims", n.dice.randrange(len(shape)) if n.dice.chance(0.4) else 0, 0)
    sizes = shape[batch : n.dice.randint(batch + 1, len(shape))]
    outer = shape[:batch] + n.shape(range(3))
    n.fit(1, [*outer, len(sizes)], _tuples(n, outer, sizes, True))


def _scatter(n: Node) -> tuple[list[Dim], bool]:
    """The shape of the data, and whether an element may be updated twice."""
    choices = ["none", "add", "mul", *(["max", "min"] if n.version >= 18 else [])]
    reduction = n.set("reduction", n.dice.choice(choices), "none")
    if reduction != "none":
        n.traits = Trait.SUMS if reduction in ("add", "mul") else Trait.EXACT
    return n.take(0, RANKED).shape, reduction != "none"


@hint("Scatter ScatterElements", MOVES)
def scatter_elements(n: Node) -> None:
    shape, repeats = _scatter(n)
    axis = n.axis(len(shape), 0)
    sizes = [size if n.dice.chance(0.6) else size.map(min, n.dim()) for size in shape]

    def distinct(generator: np.random.Generator, call: int, own: tuple[int, ...]) -> Array:
        size = shape[axis].each[call]
        order = generator.random((*own[:axis], size, *own[axis + 1 :])).argsort(axis)
        negative: Array = size * (generator.random(own) < 0.2)
        return np.asarray(order.take(range(own[axis]), axis) - negative)

    if repeats:
        sizes[axis] = n.dim()
    n.fit(
        1,
        sizes,
        _indices(n, shape[axis]) if repeats else draws.Draw(distinct, not shape[axis].is_fixed),
    )
    n.fit(2, sizes)


@hint("ScatterND", MOVES)
def scatter_nd(n: Node) -> None:
    shape, repeats = _scatter(n)
    depth, outer = n.dice.randint(1, len(shape)), n.shape(range(3))
    n.fit(1, [*outer, depth], _tuples(n, outer, shape[:depth], repeats))
    n.fit(2, outer + shape[depth:])


@hint("TensorScatter", MOVES)
def tensor_scatter(n: Node) -> None:
    shape = n.take(0, ANY_RANK[2:]).shape
    axis = n.axis(len(shape), -2, least=1)
    count = shape[axis].map(min, n.dim())
    n.fit(1, [*shape[:axis], count, *shape[axis + 1 :]])
    last = shape[axis] * 2 if n.get("mode") == "circular" else shape[axis] - count
    n.maybe(2, shape[:1], draws.integers(0, last + 1))


@hint("OneHot", MOVES)
def one_hot(n: Node) -> None:
    depth: Size = n.dim(1)
    rank = len(n.fit(0, n.shape(range(4)), draws.integers(-6, 7)).shape)
    n.integers("depth", depth if n.dice.chance(0.7) else [depth])
    n.fit(2, [2])
    n.axis(rank + 1, -1)


@hint("ReverseSequence", MOVES)
def reverse_sequence(n: Node) -> None:
    shape, batch = n.take(0, ANY_RANK[2:]).shape, n.dice.randrange(2)
    n.set("batch_axis", batch, 1)
    n.set("time_axis", 1 - batch, 0)
    n.fit(1, [shape[batch]], draws.integers(0, shape[1 - batch] + 1))


@hint("NonMaxSuppression", SELECTS)
def suppress(n: Node) -> None:
    batch, _, count = n.take(1, [3]).shape
    n.fit(0, [batch, count, 4], draws.eighths(0, 3))
    for index, draw in enumerate([draws.integers(0, 5), draws.among(0, 0.3, 0.5, 1), None], 2):
        n.maybe(index, n.dice.choice([[], [1]]), draw)
