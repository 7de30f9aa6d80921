"""Arithmetic, comparisons and activations."""

from __future__ import annotations

from .._errors import InputError
from .._native import ops as native
from .._var import Dims, DTypeLike, Operand, Var

__all__ = [
    "abs", "add", "bit_cast", "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "cast", "ceil", "celu", "clamp", "clip", "cos", "div",
    "dropout", "elu", "eq", "erf", "exp", "expm1", "floor", "floor_divide", "fmod", "ge", "gelu",
    "glu", "gt", "hardmax", "hardshrink", "hardsigmoid", "hardswish", "isfinite", "isinf", "isnan",
    "le", "leaky_relu", "log", "log1p", "log_softmax", "logsigmoid", "lt", "masked_fill", "maximum",
    "minimum", "mish", "mul", "ne", "neg", "pow", "prelu", "reciprocal", "relu", "relu6",
    "remainder", "round", "rsqrt", "selu", "sigmoid", "sign", "silu", "sin", "softmax", "softplus",
    "softshrink", "softsign", "sqrt", "square", "stop_gradient", "sub", "tanh", "threshold",
    "where",
]  # fmt: skip


def cast(x: Operand, dtype: DTypeLike) -> Var:
    """Convert the elements. A float becomes an integer by truncating and saturating."""
    return native.cast(x, dtype)


def bit_cast(x: Operand, dtype: DTypeLike) -> Var:
    """The elements of another type, of the same width, that have the same bits.

    Reading those of a NaN fails the call.
    """
    return native.bit_cast(x, dtype)


def stop_gradient(x: Operand) -> Var:
    """`x`, which gradients treat as a constant."""
    return native.stop_gradient(x)


def neg(x: Operand) -> Var:
    """`-x`."""
    return native.neg(x)


def abs(x: Operand) -> Var:
    """The magnitude."""
    return native.abs(x)


def sign(x: Operand) -> Var:
    """-1, 0 or 1."""
    return native.sign(x)


def square(x: Operand) -> Var:
    """`x * x`."""
    return native.square(x)


def reciprocal(x: Operand) -> Var:
    """`1 / x`."""
    return native.reciprocal(x)


def sqrt(x: Operand) -> Var:
    """The square root."""
    return native.sqrt(x)


def rsqrt(x: Operand) -> Var:
    """`1 / sqrt(x)`."""
    return native.rsqrt(x)


def exp(x: Operand) -> Var:
    """The exponential."""
    return native.exp(x)


def expm1(x: Operand) -> Var:
    """`exp(x) - 1`, accurate near 0."""
    return native.expm1(x)


def log(x: Operand) -> Var:
    """The natural logarithm."""
    return native.log(x)


def log1p(x: Operand) -> Var:
    """`log(1 + x)`, accurate near 0."""
    return native.log1p(x)


def sin(x: Operand) -> Var:
    """The sine."""
    return native.sin(x)


def cos(x: Operand) -> Var:
    """The cosine."""
    return native.cos(x)


def tanh(x: Operand) -> Var:
    """The hyperbolic tangent."""
    return native.tanh(x)


def erf(x: Operand) -> Var:
    """The error function."""
    return native.erf(x)


def sigmoid(x: Operand) -> Var:
    """`1 / (1 + exp(-x))`."""
    return native.sigmoid(x)


def floor(x: Operand) -> Var:
    """Rounds down."""
    return native.floor(x)


def ceil(x: Operand) -> Var:
    """Rounds up."""
    return native.ceil(x)


def round(x: Operand) -> Var:
    """Rounds to the nearest integer, and ties to the even one."""
    return native.round(x)


def isnan(x: Operand) -> Var:
    """Whether each element is NaN."""
    return native.isnan(x)


def isinf(x: Operand) -> Var:
    """Whether each element is infinite."""
    return native.isinf(x)


def isfinite(x: Operand) -> Var:
    """Whether each element is neither infinite nor NaN."""
    return native.isfinite(x)


def bitwise_not(x: Operand) -> Var:
    """Inverts bools, or the bits of integers."""
    return native.bitwise_not(x)


def add(a: Operand, b: Operand) -> Var:
    """`a + b`."""
    return native.add(a, b)


def sub(a: Operand, b: Operand) -> Var:
    """`a - b`."""
    return native.sub(a, b)


def mul(a: Operand, b: Operand) -> Var:
    """`a * b`."""
    return native.mul(a, b)


def div(a: Operand, b: Operand) -> Var:
    """`a / b`, which for integers is float32."""
    return native.div(a, b)


def floor_divide(a: Operand, b: Operand) -> Var:
    """The quotient, rounded down."""
    return native.floor_divide(a, b)


def fmod(a: Operand, b: Operand) -> Var:
    """The remainder with the sign of `a`, as C's `fmod`."""
    return native.fmod(a, b)


def remainder(a: Operand, b: Operand) -> Var:
    """The remainder with the sign of `b`, as Python's `%`."""
    return native.remainder(a, b)


def pow(a: Operand, b: Operand) -> Var:
    """`a` to the power `b`."""
    return native.pow(a, b)


def maximum(a: Operand, b: Operand) -> Var:
    """The larger, or NaN if either is."""
    return native.maximum(a, b)


def minimum(a: Operand, b: Operand) -> Var:
    """The smaller, or NaN if either is."""
    return native.minimum(a, b)


def bitwise_and(a: Operand, b: Operand) -> Var:
    """The "and" of bools, or of the bits of integers."""
    return native.bitwise_and(a, b)


def bitwise_or(a: Operand, b: Operand) -> Var:
    """The "or" of bools, or of the bits of integers."""
    return native.bitwise_or(a, b)


def bitwise_xor(a: Operand, b: Operand) -> Var:
    """The "exclusive or" of bools, or of the bits of integers."""
    return native.bitwise_xor(a, b)


def bitwise_left_shift(a: Operand, b: Operand) -> Var:
    """`a << b`, for integers. A shift that is negative or beyond the type's width gives 0."""
    return native.bitwise_left_shift(a, b)


def bitwise_right_shift(a: Operand, b: Operand) -> Var:
    """`a >> b`, for integers. It rounds down, so a negative number stays negative."""
    return native.bitwise_right_shift(a, b)


def eq(a: Operand, b: Operand) -> Var:
    """`a == b`."""
    return native.eq(a, b)


def ne(a: Operand, b: Operand) -> Var:
    """`a != b`."""
    return native.ne(a, b)


def lt(a: Operand, b: Operand) -> Var:
    """`a < b`."""
    return native.lt(a, b)


def le(a: Operand, b: Operand) -> Var:
    """`a <= b`."""
    return native.le(a, b)


def gt(a: Operand, b: Operand) -> Var:
    """`a > b`."""
    return native.gt(a, b)


def ge(a: Operand, b: Operand) -> Var:
    """`a >= b`."""
    return native.ge(a, b)


def where(condition: Operand, a: Operand, b: Operand) -> Var:
    """`a` where the bool `condition` holds, and `b` elsewhere."""
    return native.where(condition, a, b)


def masked_fill(x: Operand, mask: Operand, value: Operand) -> Var:
    """`x`, with `value` where the bool `mask` holds."""
    return native.masked_fill(x, mask, value)


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Var:
    """Limit `x` to between the bounds that are given. The gradient passes at the bounds."""
    if min is not None:
        return native.clip_min(x, min) if max is None else native.clip(x, min, max)
    if max is None:
        raise InputError("clip needs at least one bound")
    return native.clip_max(x, max)


def relu(x: Operand) -> Var:
    """`max(x, 0)`."""
    return native.relu(x)


def relu6(x: Operand) -> Var:
    """`x`, clipped to between 0 and 6."""
    return native.relu6(x)


def silu(x: Operand) -> Var:
    """`x * sigmoid(x)`."""
    return native.silu(x)


def softplus(x: Operand) -> Var:
    """`log(1 + exp(x))`, without overflow."""
    return native.softplus(x)


def logsigmoid(x: Operand) -> Var:
    """`log(sigmoid(x))`, without overflow."""
    return native.logsigmoid(x)


def mish(x: Operand) -> Var:
    """`x * tanh(softplus(x))`."""
    return native.mish(x)


def hardsigmoid(x: Operand) -> Var:
    """`x / 6 + 1 / 2`, clipped to between 0 and 1."""
    return native.hardsigmoid(x)


def hardswish(x: Operand) -> Var:
    """`x * hardsigmoid(x)`."""
    return native.hardswish(x)


def gelu(x: Operand, approximate: str = "none") -> Var:
    """`x * (1 + erf(x / sqrt(2))) / 2`, or with "tanh" the formula that approximates it."""
    if approximate not in ("none", "tanh"):
        raise InputError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return native.gelu(x) if approximate == "none" else native.gelu_tanh(x)


def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Var:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return native.leaky_relu(x, negative_slope)


def elu(x: Operand, alpha: float = 1.0) -> Var:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return native.elu(x, alpha)


def celu(x: Operand, alpha: float = 1.0) -> Var:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    return native.celu(x, alpha)


def selu(x: Operand) -> Var:
    """`elu` with the constants that keep a mean of 0 and a variance of 1."""
    return native.selu(x)


def prelu(x: Operand, weight: Operand) -> Var:
    """`leaky_relu` with one slope, or with one for each channel along axis 1."""
    return native.prelu(x, weight)


def softsign(x: Operand) -> Var:
    """`x / (1 + abs(x))`."""
    return native.softsign(x)


def softshrink(x: Operand, lambd: float = 0.5) -> Var:
    """`x` moved towards 0 by `lambd`, but not past it."""
    return native.softshrink(x, lambd)


def hardshrink(x: Operand, lambd: float = 0.5) -> Var:
    """0 where `abs(x)` is at most `lambd`, and `x` elsewhere."""
    return native.hardshrink(x, lambd)


def threshold(x: Operand, threshold: float, value: float) -> Var:
    """`value` where `x` is at most `threshold`, and `x` elsewhere."""
    return native.threshold(x, threshold, value)


def glu(x: Operand, dim: int = -1) -> Var:
    """The first half of an axis, times the sigmoid of the second."""
    return native.glu(x, dim)


def hardmax(x: Operand, dim: Dims = -1) -> Var:
    """1 at the first largest element of an axis, or of several together, and 0 elsewhere."""
    return native.hardmax(x, dim)


def softmax(x: Operand, dim: Dims = -1) -> Var:
    """Softmax over one axis, or over several together."""
    return native.softmax(x, dim)


def log_softmax(x: Operand, dim: Dims = -1) -> Var:
    """The logarithm of `softmax`, without overflow."""
    return native.log_softmax(x, dim)


def dropout(x: Operand, p: float = 0.5) -> Var:
    """`x`. In training mode, a share `p` of the elements is zeroed and the rest are scaled up."""
    return native.dropout(x, p)


clamp = clip
