"""Random numbers.

Each operation has numbers of its own, which differ from call to call and from one iteration of a
loop to the next. A call that gives the int64 input "tenfuse.draw" chooses them.
"""

from __future__ import annotations

from .._native import ops as native
from .._var import DTypeLike, Extent, Operand, Shape, Var

__all__ = ["bernoulli", "multinomial", "rand", "rand_like", "randn", "randn_like"]


def rand(shape: Shape, dtype: DTypeLike = "float32") -> Var:
    """Floats that are uniform from 0 up to 1, which they never reach."""
    return native.rand(shape, dtype)


def randn(shape: Shape, dtype: DTypeLike = "float32") -> Var:
    """Normal floats with a mean of 0 and a variance of 1."""
    return native.randn(shape, dtype)


def rand_like(x: Operand) -> Var:
    """`rand`, in the shape and type of `x`."""
    return native.rand_like(x)


def randn_like(x: Operand) -> Var:
    """`randn`, in the shape and type of `x`."""
    return native.randn_like(x)


def bernoulli(p: Operand) -> Var:
    """1 with each of these probabilities and else 0, in their type."""
    return native.bernoulli(p)


def multinomial(weights: Operand, num_samples: Extent, replacement: bool = False) -> Var:
    """Samples of the classes, in proportion to `[classes]` or `[batch, classes]` weights."""
    return native.multinomial(weights, num_samples, replacement)
