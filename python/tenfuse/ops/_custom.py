"""Operations of your own: by index notation, with a gradient of their own, or as a scan."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from .._errors import InputError, ModelError
from .._native import ops as native
from .._var import Extent, Operand, Shape, Var
from ._tree import Tree

__all__ = ["compute", "custom_gradient", "reduce", "scan"]


def compute(shape: Shape, element: Callable[..., Operand]) -> Var:
    """The tensor of this shape whose elements `element(i, j, ...)` gives.

    The function is called once, with a scalar int64 tensor for each axis. An index that is out of
    range is refused, or else fails the call, unless `where` does not choose what it reads. A
    subscript that uses an index never counts from the end.
    """
    return native.compute(shape, _by_index("compute", element))


def reduce(op: str, sizes: Shape, element: Callable[..., Operand]) -> Var:
    """The "sum", "prod", "max" or "min" of `element(r, ...)`, for indices up to these sizes.

    The result is a scalar. Within `compute` or another `reduce`, it may use their indices too.
    """
    return native.reduce(op, sizes, _by_index("reduce", element))


def _by_index(name: str, element: Callable[..., Operand]) -> Callable[[Sequence[Var]], Operand]:
    def given(indices: Sequence[Var]) -> Operand:
        try:
            inspect.signature(element).bind(*indices)
        except TypeError as error:
            message = f"{name}: the function must take {len(indices)} indices: {error}"
            raise InputError(message) from None
        return element(*indices)

    return given


def custom_gradient(
    forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """A function that computes `forward(*inputs)`, and whose gradient `backward` gives.

    `backward(inputs, outputs, cotangents)` gets three tuples of tensors, and returns a gradient for
    each input, or None for 0. Whatever else `forward` uses, such as a parameter, gets
    its gradient in the usual way.
    """
    if not (callable(forward) and callable(backward)):
        raise InputError("custom_gradient takes two functions")

    def gradients(*given: Sequence[Var]) -> list[Operand]:
        result = backward(*given)
        listed = result if isinstance(result, (tuple, list)) else [result]
        return [0 if gradient is None else gradient for gradient in listed]

    @functools.wraps(forward, updated=())
    def function(*inputs: Operand) -> Any:
        tree = Tree("the results")
        return tree.fill(
            native.custom_gradient(inputs, lambda given: tree.flatten(forward(*given)), gradients)
        )

    # Its inputs go by position, whatever `forward` calls them.
    by_position = inspect.Parameter("inputs", inspect.Parameter.VAR_POSITIONAL)
    vars(function)["__signature__"] = inspect.Signature([by_position])
    return function


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    first: Any,
    xs: Any = None,
    *,
    length: Extent | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = body(carry, x)` on each slice `x` along the first axis of `xs`.

    It gives the last carry, and the `y`s stacked along a new first axis. Each of the three may be a
    tensor, None, or tuples, lists and dicts of them. The carry keeps its types and shapes. Without
    `xs`, give the `length`. With `reverse`, it goes from the last slice to the first.
    """
    carries, slices, results = (Tree(x) for x in ("the carries", "the slices", "the results"))
    start, scanned = carries.flatten(first), slices.flatten(xs)

    def step(carry: Sequence[Var], x: Sequence[Var]) -> list[Operand]:
        given = body(carries.fill(carry), slices.fill(x))
        if not isinstance(given, (tuple, list)) or len(given) != 2:
            raise ModelError(f"scan: the body must return a carry and a result, not {given!r}")
        return carries.flatten(given[0]) + results.flatten(given[1])

    def ordered(values: Sequence[Any]) -> list[Any]:
        return [native.flip(x, 0) if reverse else x for x in values]

    given = native.scan(step, start, ordered(scanned), length)
    return carries.fill(given[: len(start)]), results.fill(ordered(given[len(start) :]))
