"""The trigonometric and hyperbolic functions that are not primitives."""

from __future__ import annotations

from .._native import ops as native
from .._var import Operand, Var

__all__ = ["acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cosh", "sinh", "tan"]


def tan(x: Operand) -> Var:
    """The tangent."""
    return native.tan(x)


def asin(x: Operand) -> Var:
    """The inverse sine, which is NaN outside -1 to 1."""
    return native.asin(x)


def acos(x: Operand) -> Var:
    """The inverse cosine, which is NaN outside -1 to 1."""
    return native.acos(x)


def atan(x: Operand) -> Var:
    """The inverse tangent."""
    return native.atan(x)


def atan2(y: Operand, x: Operand) -> Var:
    """The angle of the point `(x, y)`, from -π to π.

    The signs of zeros count, and at the origin the gradient is 0.
    """
    return native.atan2(y, x)


def sinh(x: Operand) -> Var:
    """The hyperbolic sine."""
    return native.sinh(x)


def cosh(x: Operand) -> Var:
    """The hyperbolic cosine."""
    return native.cosh(x)


def asinh(x: Operand) -> Var:
    """The inverse hyperbolic sine."""
    return native.asinh(x)


def acosh(x: Operand) -> Var:
    """The inverse hyperbolic cosine, which is NaN below 1."""
    return native.acosh(x)


def atanh(x: Operand) -> Var:
    """The inverse hyperbolic tangent, which is NaN outside -1 to 1."""
    return native.atanh(x)
