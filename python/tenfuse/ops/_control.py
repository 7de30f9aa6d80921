"""Branches, loops and checkpoints.

A body may use any tensor or module of the code around it. It returns a tensor, or tuples, lists and
dicts of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._errors import InputError
from .._native import ops as native
from .._var import Operand, Var
from ._tree import Tree

__all__ = ["checkpoint", "cond", "while_loop"]


def cond(
    pred: Operand,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    operands: Sequence[object] = (),
) -> Any:
    """`true_fn(*operands)` if the bool `pred` holds, and else `false_fn(*operands)`.

    Only the chosen one runs. Their results must agree in type and rank, but their sizes may differ.
    """
    tree, operands = Tree("the branches"), _arguments(operands)
    results = native.cond(
        pred, lambda: tree.flatten(true_fn(*operands)), lambda: tree.flatten(false_fn(*operands))
    )
    return tree.fill(results)


def while_loop(
    cond_fn: Callable[..., Operand], body_fn: Callable[..., Any], carried: Sequence[object]
) -> tuple[Any, ...]:
    """Replace `carried` with `body_fn(*carried)` for as long as `cond_fn(*carried)` holds.

    Types and ranks must stay. Sizes may change, and the body is then traced again with symbols for
    them.
    """
    tree = Tree("the carried values and the body's results")
    initial = tree.flatten(_arguments(carried))

    def body(values: Sequence[Var]) -> list[Operand]:
        results = body_fn(*tree.fill(values))
        return tree.flatten(results if isinstance(results, (tuple, list)) else (results,))

    results = native.while_loop(lambda values: cond_fn(*tree.fill(values)), body, initial)
    return tuple(tree.fill(results))


def checkpoint(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """`function(*args, **kwargs)`. A gradient computes it again, and so keeps less in memory."""
    tree = Tree("the results")
    return tree.fill(native.checkpoint(lambda: tree.flatten(function(*args, **kwargs))))


def _arguments(values: Sequence[object]) -> tuple[object, ...]:
    if not isinstance(values, (tuple, list)):
        raise InputError(f"the values must be in a tuple, such as (x,), and not be {values!r}")
    return tuple(values)
