"""Arithmetic, comparisons and activations."""

from __future__ import annotations

from .._errors import InputError
from .._var import Dims, DTypeLike, Operand, Var, apply, type_name

__all__ = [
    "abs", "add", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "cast", "ceil",
    "clamp", "clip", "cos", "div", "dropout", "elu", "eq", "erf", "exp", "expm1", "floor",
    "floor_divide", "fmod", "ge", "gelu", "gt", "hardsigmoid", "hardswish", "isfinite", "isinf",
    "isnan", "le", "leaky_relu", "log", "log1p", "log_softmax", "logsigmoid", "lt", "masked_fill",
    "maximum", "minimum", "mish", "mul", "ne", "neg", "pow", "reciprocal", "relu", "relu6",
    "remainder", "round", "rsqrt", "sigmoid", "sign", "silu", "sin", "softmax", "softplus", "sqrt",
    "square", "stop_gradient", "sub", "tanh", "where",
]  # fmt: skip


def cast(x: Operand, dtype: DTypeLike) -> Var:
    """Convert the elements. A float becomes an integer by truncating and saturating."""
    return apply("cast", x, type_name(dtype))


def stop_gradient(x: Operand) -> Var:
    """`x`, which gradients treat as a constant."""
    return apply("stop_gradient", x)


def neg(x: Operand) -> Var:
    """`-x`."""
    return apply("neg", x)


def abs(x: Operand) -> Var:
    """The magnitude."""
    return apply("abs", x)


def sign(x: Operand) -> Var:
    """-1, 0 or 1."""
    return apply("sign", x)


def square(x: Operand) -> Var:
    """`x * x`."""
    return apply("square", x)


def reciprocal(x: Operand) -> Var:
    """`1 / x`."""
    return apply("reciprocal", x)


def sqrt(x: Operand) -> Var:
    """The square root."""
    return apply("sqrt", x)


def rsqrt(x: Operand) -> Var:
    """`1 / sqrt(x)`."""
    return apply("rsqrt", x)


def exp(x: Operand) -> Var:
    """The exponential."""
    return apply("exp", x)


def expm1(x: Operand) -> Var:
    """`exp(x) - 1`, accurate near 0."""
    return apply("expm1", x)


def log(x: Operand) -> Var:
    """The natural logarithm."""
    return apply("log", x)


def log1p(x: Operand) -> Var:
    """`log(1 + x)`, accurate near 0."""
    return apply("log1p", x)


def sin(x: Operand) -> Var:
    """The sine."""
    return apply("sin", x)


def cos(x: Operand) -> Var:
    """The cosine."""
    return apply("cos", x)


def tanh(x: Operand) -> Var:
    """The hyperbolic tangent."""
    return apply("tanh", x)


def erf(x: Operand) -> Var:
    """The error function."""
    return apply("erf", x)


def sigmoid(x: Operand) -> Var:
    """`1 / (1 + exp(-x))`."""
    return apply("sigmoid", x)


def floor(x: Operand) -> Var:
    """Rounds down."""
    return apply("floor", x)


def ceil(x: Operand) -> Var:
    """Rounds up."""
    return apply("ceil", x)


def round(x: Operand) -> Var:
    """Rounds to the nearest integer, and ties to the even one."""
    return apply("round", x)


def isnan(x: Operand) -> Var:
    """Whether each element is NaN."""
    return apply("isnan", x)


def isinf(x: Operand) -> Var:
    """Whether each element is infinite."""
    return apply("isinf", x)


def isfinite(x: Operand) -> Var:
    """Whether each element is neither infinite nor NaN."""
    return apply("isfinite", x)


def bitwise_not(x: Operand) -> Var:
    """Inverts bools, or the bits of integers."""
    return apply("bitwise_not", x)


def add(a: Operand, b: Operand) -> Var:
    """`a + b`."""
    return apply("add", a, b)


def sub(a: Operand, b: Operand) -> Var:
    """`a - b`."""
    return apply("sub", a, b)


def mul(a: Operand, b: Operand) -> Var:
    """`a * b`."""
    return apply("mul", a, b)


def div(a: Operand, b: Operand) -> Var:
    """`a / b`, which for integers is float32."""
    return apply("div", a, b)


def floor_divide(a: Operand, b: Operand) -> Var:
    """The quotient, rounded down."""
    return apply("floor_divide", a, b)


def fmod(a: Operand, b: Operand) -> Var:
    """The remainder with the sign of `a`, as C's `fmod`."""
    return apply("fmod", a, b)


def remainder(a: Operand, b: Operand) -> Var:
    """The remainder with the sign of `b`, as Python's `%`."""
    return apply("remainder", a, b)


def pow(a: Operand, b: Operand) -> Var:
    """`a` to the power `b`."""
    return apply("pow", a, b)


def maximum(a: Operand, b: Operand) -> Var:
    """The larger, or NaN if either is."""
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Var:
    """The smaller, or NaN if either is."""
    return apply("minimum", a, b)


def bitwise_and(a: Operand, b: Operand) -> Var:
    """The "and" of bools, or of the bits of integers."""
    return apply("bitwise_and", a, b)


def bitwise_or(a: Operand, b: Operand) -> Var:
    """The "or" of bools, or of the bits of integers."""
    return apply("bitwise_or", a, b)


def bitwise_xor(a: Operand, b: Operand) -> Var:
    """The "exclusive or" of bools, or of the bits of integers."""
    return apply("bitwise_xor", a, b)


def eq(a: Operand, b: Operand) -> Var:
    """`a == b`."""
    return apply("eq", a, b)


def ne(a: Operand, b: Operand) -> Var:
    """`a != b`."""
    return apply("ne", a, b)


def lt(a: Operand, b: Operand) -> Var:
    """`a < b`."""
    return apply("lt", a, b)


def le(a: Operand, b: Operand) -> Var:
    """`a <= b`."""
    return apply("le", a, b)


def gt(a: Operand, b: Operand) -> Var:
    """`a > b`."""
    return apply("gt", a, b)


def ge(a: Operand, b: Operand) -> Var:
    """`a >= b`."""
    return apply("ge", a, b)


def where(condition: Operand, a: Operand, b: Operand) -> Var:
    """`a` where the bool `condition` holds, and `b` elsewhere."""
    return apply("where", condition, a, b)


def masked_fill(x: Operand, mask: Operand, value: Operand) -> Var:
    """`x`, with `value` where the bool `mask` holds."""
    return apply("masked_fill", x, mask, value)


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Var:
    """Limit `x` to between the bounds that are given. The gradient passes at the bounds."""
    if min is None and max is None:
        raise InputError("clip needs at least one bound")
    if min is None:
        return apply("clip_max", x, max)
    return apply("clip_min", x, min) if max is None else apply("clip", x, min, max)


def relu(x: Operand) -> Var:
    """`max(x, 0)`."""
    return apply("relu", x)


def relu6(x: Operand) -> Var:
    """`x`, clipped to between 0 and 6."""
    return apply("relu6", x)


def silu(x: Operand) -> Var:
    """`x * sigmoid(x)`."""
    return apply("silu", x)


def softplus(x: Operand) -> Var:
    """`log(1 + exp(x))`, without overflow."""
    return apply("softplus", x)


def logsigmoid(x: Operand) -> Var:
    """`log(sigmoid(x))`, without overflow."""
    return apply("logsigmoid", x)


def mish(x: Operand) -> Var:
    """`x * tanh(softplus(x))`."""
    return apply("mish", x)


def hardsigmoid(x: Operand) -> Var:
    """`x / 6 + 1 / 2`, clipped to between 0 and 1."""
    return apply("hardsigmoid", x)


def hardswish(x: Operand) -> Var:
    """`x * hardsigmoid(x)`."""
    return apply("hardswish", x)


def gelu(x: Operand, approximate: str = "none") -> Var:
    """`x * (1 + erf(x / sqrt(2))) / 2`, or with "tanh" the formula that approximates it."""
    if approximate not in ("none", "tanh"):
        raise InputError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return apply("gelu" if approximate == "none" else "gelu_tanh", x)


def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Var:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return apply("leaky_relu", x, negative_slope)


def elu(x: Operand, alpha: float = 1.0) -> Var:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return apply("elu", x, alpha)


def softmax(x: Operand, dim: Dims = -1) -> Var:
    """Softmax over one axis, or over several together."""
    return apply("softmax", x, dim)


def log_softmax(x: Operand, dim: Dims = -1) -> Var:
    """The logarithm of `softmax`, without overflow."""
    return apply("log_softmax", x, dim)


def dropout(x: Operand, p: float = 0.5) -> Var:
    """`x`. In training mode, a share `p` of the elements is zeroed and the rest are scaled up."""
    return apply("dropout", x, p)


clamp = clip
