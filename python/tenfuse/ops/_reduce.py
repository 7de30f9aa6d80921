"""Reductions, running sums and sorting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._native import ops as native
from .._var import Dims, Extent, Operand, Var, as_var

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "argsort", "cumprod", "cumsum",
    "logcumsumexp", "logsumexp", "mean", "norm", "prod", "sort", "std", "sum", "topk", "unique",
    "var",
]  # fmt: skip


def sum(x: Operand, dim: Dims = None, keepdim: bool = False) -> Var:
    """The sum, by default over all axes. That of integers or bools is int64."""
    return native.sum(x, dim, keepdim)


def prod(x: Operand, dim: Dims = None, keepdim: bool = False) -> Var:
    """The product, which for integers and bools is int64."""
    return native.prod(x, dim, keepdim)


def mean(x: Operand, dim: Dims = None, keepdim: bool = False) -> Var:
    """The mean, which for integers and bools is float32."""
    return native.mean(x, dim, keepdim)


def amax(x: Operand, dim: Dims = None, keepdim: bool = False) -> Var:
    """The largest element. Ties share the gradient."""
    return native.amax(x, dim, keepdim)


def amin(x: Operand, dim: Dims = None, keepdim: bool = False) -> Var:
    """The smallest element. Ties share the gradient."""
    return native.amin(x, dim, keepdim)


def any(x: Operand, dim: Dims = None, keepdim: bool = False) -> Var:
    """Whether any element is not zero."""
    return native.any(x, dim, keepdim)


def all(x: Operand, dim: Dims = None, keepdim: bool = False) -> Var:
    """Whether no element is zero."""
    return native.all(x, dim, keepdim)


def logsumexp(x: Operand, dim: Dims = None, keepdim: bool = False) -> Var:
    """`log(sum(exp(x)))`, without overflow."""
    return native.logsumexp(x, dim, keepdim)


def norm(x: Operand, *, dim: Dims = None, keepdim: bool = False) -> Var:
    """The square root of the sum of squares."""
    return native.norm(x, dim, keepdim)


def var(x: Operand, dim: Dims = None, *, correction: int = 1, keepdim: bool = False) -> Var:
    """The sum of squared deviations, divided by the count less `correction`."""
    return native.var(x, dim, correction, keepdim)


def std(x: Operand, dim: Dims = None, *, correction: int = 1, keepdim: bool = False) -> Var:
    """The square root of `var`."""
    return native.std(x, dim, correction, keepdim)


def argmax(x: Operand, dim: int | None = None, keepdim: bool = False) -> Var:
    """The position of the first largest element along an axis, or else in the flattened `x`."""
    return _position(native.argmax, x, dim, keepdim)


def argmin(x: Operand, dim: int | None = None, keepdim: bool = False) -> Var:
    """The position of the first smallest element along an axis, or else in the flattened `x`."""
    return _position(native.argmin, x, dim, keepdim)


def cumsum(x: Operand, dim: int) -> Var:
    """The running sum along an axis."""
    return native.cumsum(x, dim)


def cumprod(x: Operand, dim: int) -> Var:
    """The running product along an axis."""
    return native.cumprod(x, dim)


def logcumsumexp(x: Operand, dim: int) -> Var:
    """The running `logsumexp` along an axis."""
    return native.logcumsumexp(x, dim)


def argsort(x: Operand, dim: int = -1, descending: bool = False) -> Var:
    """The positions that sort an axis. Equal elements keep their order, and NaN is largest."""
    return native.argsort(x, dim, descending)


def sort(x: Operand, dim: int = -1, descending: bool = False) -> tuple[Var, Var]:
    """The elements in the order of `argsort`, and their positions."""
    return native.sort(x, dim, descending)


def topk(x: Operand, k: Extent, dim: int = -1, largest: bool = True) -> tuple[Var, Var]:
    """The `k` largest or smallest elements along an axis, in order, and their positions."""
    return native.topk(x, k, dim, largest)


def unique(
    x: Operand,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
    *,
    return_index: bool = False,
) -> Any:
    """The distinct elements, or slices along `dim`: sorted, or else in order of appearance.

    If more is asked for, a tuple also holds which of them each of `x` is, how often each appears,
    and where each first does. All NaNs count as one.
    """
    distinct, *others = native.unique(x, dim, sorted)
    asked = zip(others, (return_inverse, return_counts, return_index), strict=True)
    extras = [other for other, wanted in asked if wanted]
    return (distinct, *extras) if extras else distinct


def _position(
    find: Callable[[Operand, int, bool], Var], x: Operand, dim: int | None, keepdim: bool
) -> Var:
    if dim is not None:
        return find(x, dim, keepdim)
    position = find(native.flatten(x, 0, -1), 0, False)
    return position.reshape((1,) * as_var(x).ndim) if keepdim else position
