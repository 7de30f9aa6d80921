"""Traced tensors, symbolic sizes and parameters.

The extension module finds `type_name`, `site`, `lower` and `lift` here by name.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from . import _native
from ._arrays import DTYPES, Array, kind, lend, receive
from ._errors import InputError
from ._native import ops as _ops
from ._native import sizes as _sizes

Operand: TypeAlias = "Var | Size | float | Array | np.generic"
Extent: TypeAlias = "int | str | Size | Var"
Shape: TypeAlias = "Sequence[Extent] | Extent | Array"
Dims: TypeAlias = int | Sequence[int] | None
PerAxis: TypeAlias = int | Sequence[int]
DTypeLike: TypeAlias = str | type | np.dtype[Any]

_PACKAGE = os.path.dirname(__file__) + os.sep


def type_name(dtype: DTypeLike) -> str:
    """The extension module's name for an element type."""
    # NumPy reads "f16" and "i8" as counts of bytes, which must not pass for other types silently.
    if isinstance(dtype, str):
        names = {known.name: name for name, known in DTYPES.items()}
        found = names.get(dtype)
    else:
        found = next((name for name, known in DTYPES.items() if known == dtype), None)
    if found is None:
        choices = ", ".join(known.name for known in DTYPES.values())
        raise InputError(f"{dtype!r} is not an element type; choose from {choices}")
    return found


def site() -> _native._Site:
    """The file and line of the innermost code that is not tenfuse's own."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def lower(value: object) -> object:
    """Convert an argument to what the extension module takes."""
    if isinstance(value, (Var, Size)):
        return value._native
    if isinstance(value, (list, tuple)):
        return [lower(element) for element in value]
    if isinstance(value, np.generic):
        return value.item()
    if hasattr(value, "__dlpack__"):
        return _native.Var.constant(given(value))
    return value


def given(array: object) -> _native._Given:
    """Prepare one array for the extension module."""
    return lend({"array": array})[0]


def lift(value: Any) -> Any:
    """Convert a result of the extension module."""
    if isinstance(value, _native.Var):
        return Var(value)
    return Size(value) if isinstance(value, _native.Size) else value


def as_var(x: Operand) -> Var:
    """An operand as a tensor, for the sake of its shape."""
    return x if isinstance(x, Var) else _ops.flip(x, ())


def subscript(key: object) -> list[object]:
    """Convert what stands between square brackets."""

    def entry(index: object) -> object:
        if isinstance(index, (bool, np.bool_, str)):
            raise InputError(f"a {kind(index)} cannot be an index")
        if isinstance(index, slice):
            return [index.start, index.stop, index.step]
        if isinstance(index, (list, tuple, range)):
            return np.array(index, None if index else np.int64)
        return "..." if index is Ellipsis else index

    return [entry(index) for index in (key if isinstance(key, tuple) else (key,))]


def _operator(operation: Callable[[Operand, Operand], Var]) -> Callable[[Any, Operand], Var]:
    return lambda self, other: operation(self, other)


def _reflected(operation: Callable[[Operand, Operand], Var]) -> Callable[[Any, Operand], Var]:
    return lambda self, other: operation(other, self)


def _arithmetic(
    on_sizes: Callable[[Extent, Extent], int | Size], on_tensors: Callable[[Operand, Operand], Var]
) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    """An operator of `Size` and its reflection. Two sizes give a size, and all else a tensor."""

    def operation(other: object) -> Callable[[Any, Any], Any]:
        return on_sizes if isinstance(other, (int, np.integer, Size)) else on_tensors

    return (
        lambda self, other: operation(other)(self, other),
        lambda self, other: operation(other)(other, self),
    )


class Size:
    """A size that may differ from call to call, such as `n` or `2*n + 1`.

    Integer arithmetic gives another size. Ordering, or arithmetic with a float or a tensor, gives a
    tensor. `==` says whether two are the same expression; `ops.eq` compares their values.
    """

    __array_ufunc__ = None

    def __init__(self, name: str | _native.Size, /) -> None:
        self._native = name if isinstance(name, _native.Size) else _native.Size(name)

    __add__, __radd__ = _arithmetic(_sizes.add, _ops.add)
    __sub__, __rsub__ = _arithmetic(_sizes.sub, _ops.sub)
    __mul__, __rmul__ = _arithmetic(_sizes.mul, _ops.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_sizes.floor_divide, _ops.floor_divide)
    __mod__, __rmod__ = _arithmetic(_sizes.remainder, _ops.remainder)
    __truediv__, __rtruediv__ = _operator(_ops.div), _reflected(_ops.div)
    __pow__, __rpow__ = _operator(_ops.pow), _reflected(_ops.pow)
    __lt__, __le__, __gt__, __ge__ = map(_operator, (_ops.lt, _ops.le, _ops.gt, _ops.ge))

    def __neg__(self) -> Size:
        negated: Size = self * -1
        return negated

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size):
            return self._native == other._native
        return repr(self) == other if isinstance(other, str) else NotImplemented

    def __hash__(self) -> int:
        return hash(repr(self))

    def __index__(self) -> NoReturn:
        raise InputError(f"the size {self} has no value while tracing; use it through tenfuse.ops")

    __bool__ = __index__

    def __repr__(self) -> str:
        return str(self._native)


def _function(name: str) -> Callable[..., Any]:
    """A method that is a function of `ops`, with the tensor as its first argument."""

    def method(self: Var, *args: object, **kwargs: object) -> Any:
        from . import ops  # It imports this module.

        return getattr(ops, name)(self, *args, **kwargs)

    method.__doc__ = f"`tenfuse.ops.{name}` of this tensor."
    return method


def _method(name: str) -> Callable[..., Var]:
    return _function(name)


def _spread(operation: Callable[[Operand, Any], Var]) -> Callable[..., Var]:
    """A method that takes a sequence, or else its elements."""

    def method(self: Var, *elements: object) -> Var:
        return operation(self, elements[0] if len(elements) == 1 else elements)

    name = operation.__name__
    method.__doc__ = f"`tenfuse.ops.{name}` of this tensor, given a tuple or its elements."
    return method


class Var:
    """A tensor within a traced function: its type and shape are known, and its elements are not.

    Operators broadcast and index as in NumPy, and promote types as in PyTorch. Most functions of
    `tenfuse.ops` are also its methods.
    """

    __array_ufunc__ = None

    def __init__(self, native: _native.Var, /) -> None:
        self._native = native

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return DTYPES[self._native.ty()[0]]

    @property
    def shape(self) -> tuple[int | Size, ...]:
        """The size of each axis."""
        return tuple(lift(size) for size in self._native.ty()[1])

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def T(self) -> Var:
        """The tensor with its axes in reverse order."""
        return self.permute(list(reversed(range(self.ndim))))

    @property
    def mT(self) -> Var:
        """The tensor with its last two axes swapped."""
        return self.transpose(-2, -1)

    def size(self, dim: int) -> int | Size:
        """The size of an axis."""
        if not -self.ndim <= dim < self.ndim:
            raise InputError(f"{self} has no axis {dim}")
        return self.shape[dim]

    __add__, __radd__ = _operator(_ops.add), _reflected(_ops.add)
    __sub__, __rsub__ = _operator(_ops.sub), _reflected(_ops.sub)
    __mul__, __rmul__ = _operator(_ops.mul), _reflected(_ops.mul)
    __truediv__, __rtruediv__ = _operator(_ops.div), _reflected(_ops.div)
    __floordiv__, __rfloordiv__ = _operator(_ops.floor_divide), _reflected(_ops.floor_divide)
    __mod__, __rmod__ = _operator(_ops.remainder), _reflected(_ops.remainder)
    __pow__, __rpow__ = _operator(_ops.pow), _reflected(_ops.pow)
    __matmul__, __rmatmul__ = _operator(_ops.matmul), _reflected(_ops.matmul)
    __and__, __rand__ = _operator(_ops.bitwise_and), _reflected(_ops.bitwise_and)
    __or__, __ror__ = _operator(_ops.bitwise_or), _reflected(_ops.bitwise_or)
    __xor__, __rxor__ = _operator(_ops.bitwise_xor), _reflected(_ops.bitwise_xor)
    __lshift__ = _operator(_ops.bitwise_left_shift)
    __rshift__ = _operator(_ops.bitwise_right_shift)
    __rlshift__ = _reflected(_ops.bitwise_left_shift)
    __rrshift__ = _reflected(_ops.bitwise_right_shift)
    __lt__ = _operator(_ops.lt)
    __le__ = _operator(_ops.le)
    __gt__ = _operator(_ops.gt)
    __ge__ = _operator(_ops.ge)
    __eq__ = _operator(_ops.eq)  # type: ignore[assignment]
    __ne__ = _operator(_ops.ne)  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Var:
        return _ops.neg(self)

    def __abs__(self) -> Var:
        return _ops.abs(self)

    def __invert__(self) -> Var:
        return _ops.bitwise_not(self)

    def __getitem__(self, key: object) -> Var:
        return _ops.index(self, subscript(key))

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise InputError("a traced tensor cannot be changed; use ops.index_put or ops.where")

    def __iter__(self) -> Iterator[Var]:
        return (self[at] for at in range(self.size(0)))

    def __bool__(self) -> NoReturn:
        raise InputError(f"{self} has no value while tracing; use ops.cond or ops.where")

    def __array__(self, *_args: object, **_kwargs: object) -> Array:
        raise InputError(f"{self} has no value while tracing; use the functions of tenfuse.ops")

    def __repr__(self) -> str:
        return f"{kind(self)}({self.dtype}{list(self.shape)})"

    to = astype = _method("cast")
    detach = _method("stop_gradient")
    reshape = view = _spread(_ops.reshape)
    permute, expand, tile = map(_spread, (_ops.permute, _ops.expand, _ops.tile))
    abs, exp, log, sqrt, rsqrt = map(_method, ("abs", "exp", "log", "sqrt", "rsqrt"))
    sin, cos, tanh, sigmoid, relu = map(_method, ("sin", "cos", "tanh", "sigmoid", "relu"))
    square, pow, clip, clamp = map(_method, ("square", "pow", "clip", "clamp"))
    softmax, log_softmax, masked_fill = map(_method, ("softmax", "log_softmax", "masked_fill"))
    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    amax, amin, argmax, argmin = map(_method, ("amax", "amin", "argmax", "argmin"))
    any, all, norm, cumsum, argsort = map(_method, ("any", "all", "norm", "cumsum", "argsort"))
    flatten, unflatten, transpose = map(_method, ("flatten", "unflatten", "transpose"))
    squeeze, unsqueeze, narrow, flip = map(_method, ("squeeze", "unsqueeze", "narrow", "flip"))
    gather, tril, triu = map(_method, ("gather", "tril", "triu"))
    split, chunk, sort, topk = map(_function, ("split", "chunk", "sort", "topk"))


class Parameter(Var):
    """A tensor that belongs to a module, and becomes a named weight of each graph that uses it.

    Two modules tie their weights by holding the same one.
    """

    _known: WeakValueDictionary[_native.Parameter, Parameter] = WeakValueDictionary()

    def __init__(self, data: object, requires_grad: bool = True) -> None:
        """Copy an array."""
        self._hold(_native.Parameter(given(data)))
        self.requires_grad = requires_grad

    def _hold(self, native: _native.Parameter) -> Parameter:
        super().__init__(native.var())
        self._parameter = native
        Parameter._known[native] = self
        return self

    @staticmethod
    def _of(native: _native.Parameter) -> Parameter:
        known = Parameter._known.get(native)
        return object.__new__(Parameter)._hold(native) if known is None else known

    @property
    def requires_grad(self) -> bool:
        """Whether training changes it. That of a buffer cannot be set."""
        return self._parameter.role == "trainable"

    @requires_grad.setter
    def requires_grad(self, trainable: bool) -> None:
        if self.is_buffer:
            raise InputError("a buffer has no gradient")
        self._parameter.role = "trainable" if trainable else "frozen"

    @property
    def is_buffer(self) -> bool:
        """Whether it is state without a gradient, such as a running mean."""
        return self._parameter.role in ("buffer", "transient")

    def numpy(self) -> Array:
        """A copy of its value."""
        return receive(self._parameter.get())

    def assign(self, data: object) -> None:
        """Copy in an array of its shape. Graphs that were traced earlier keep the old value."""
        _native.load_state([("value", self._parameter)], lend({"value": data}), True)

    def __array__(self, *_args: object, **_kwargs: object) -> Array:
        return self.numpy()

    def __getstate__(self) -> tuple[Array, str]:
        return self.numpy(), self._parameter.role

    def __setstate__(self, state: tuple[Array, str]) -> None:
        self._hold(_native.Parameter(given(state[0])))._parameter.role = state[1]
