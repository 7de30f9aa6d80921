"""Sizes and values, as they are in each of a model's calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Literal

import numpy as np

CALLS = range(3)
F16, F32, F64 = (np.dtype(name) for name in ("float16", "float32", "float64"))
I32, I64, BOOL = (np.dtype(name) for name in ("int32", "int64", "bool"))

Array = np.ndarray[Any, np.dtype[Any]]
DType = np.dtype[Any]


class Unfit(Exception):
    """The choices made for a node do not give one whose result is defined, so it is dropped."""


def require(holds: object) -> None:
    if not holds:
        raise Unfit


@dataclass(frozen=True)
class Dim:
    """An integer in each call."""

    each: tuple[int, ...]

    @staticmethod
    def of(size: Size) -> Dim:
        return size if isinstance(size, Dim) else Dim((int(size),) * len(CALLS))

    def map(self, function: Callable[..., int], *others: Size) -> Dim:
        return Dim(tuple(map(function, self.each, *(Dim.of(x).each for x in others))))

    def __add__(self, other: Size) -> Dim:
        return self.map(operator.add, other)

    def __sub__(self, other: Size) -> Dim:
        return self.map(operator.sub, other)

    def __mul__(self, other: Size) -> Dim:
        return self.map(operator.mul, other)

    def __floordiv__(self, other: Size) -> Dim:
        require(0 not in Dim.of(other).each)
        return self.map(operator.floordiv, other)

    @property
    def least(self) -> int:
        return min(self.each)

    @property
    def most(self) -> int:
        return max(self.each)

    @property
    def is_fixed(self) -> bool:
        return self.least == self.most


Size = Dim | int


def product(sizes: Iterable[Size]) -> Dim:
    return reduce(Dim.__mul__, sizes, Dim.of(1))


def magnitude(x: Array) -> float:
    """That of the largest finite element."""
    return float(np.abs(x, dtype=F64).max(initial=0, where=np.isfinite(x)))


@dataclass(eq=False)
class Value:
    """A named value of the graph, with what ONNX Runtime gives for it in each call."""

    name: str
    dtype: DType
    #: An array, a list of them for a sequence, or None for an empty optional.
    data: list[Any]
    kind: Literal["tensor", "sequence", "optional"] = "tensor"
    #: An estimate of how far rounding may have moved an element. At 0 the bits are beyond dispute.
    noise: float = 0.0
    #: Whether it changes between a loop's iterations. The data are then those of the first.
    drifts: bool = False
    #: Whether its elements were chosen for a purpose, as coordinates are, and must not be shaken.
    is_setting: bool = False

    @cached_property
    def arrays(self) -> list[Array]:
        if self.kind == "sequence":
            return [x for tensors in self.data for x in tensors]
        return [x for x in self.data if x is not None]

    @cached_property
    def rank(self) -> int | None:
        """None if it varies."""
        ranks = {x.ndim for x in self.arrays}
        return ranks.pop() if len(ranks) == 1 else None

    @cached_property
    def shape(self) -> list[Dim]:
        require(self.rank is not None)
        return [Dim(sizes) for sizes in zip(*(x.shape for x in self.data), strict=True)]

    @cached_property
    def length(self) -> Dim:
        """That of a sequence."""
        return Dim(tuple(map(len, self.data)))

    @cached_property
    def flat(self) -> Array:
        """The elements of all calls."""
        return np.concatenate([np.zeros(0, self.dtype), *(x.ravel() for x in self.arrays)])

    @cached_property
    def scale(self) -> float:
        return max(magnitude(self.flat), 1.0)

    @cached_property
    def is_tame(self) -> bool:
        """Whether its elements are finite, and far from overflow."""
        return self.scale <= 256 and bool(np.isfinite(self.flat).all())

    def in_calls(self, calls: Iterable[int]) -> Value:
        return replace(self, data=[self.data[call] for call in calls])
