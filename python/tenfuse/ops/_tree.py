"""Tuples, lists and dicts of tensors, which the extension module takes as flat lists."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from .._errors import ModelError
from .._var import Operand, Var


class Tree:
    """A nesting of tensors, which the first value that is flattened sets."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._examples: list[object] = []

    def flatten(self, value: object) -> list[Operand]:
        self._examples = self._examples or [value]
        return list(self._leaves(value, self._examples[0]))

    def fill(self, leaves: Sequence[Var]) -> Any:
        rest = iter(leaves)

        def filled(example: object) -> object:
            if isinstance(example, dict):
                return {key: filled(each) for key, each in example.items()}
            if isinstance(example, (tuple, list)):
                return getattr(example, "_make", type(example))(map(filled, example))
            return None if example is None else next(rest)

        return filled(self._examples[0])

    def _leaves(self, value: Any, example: Any) -> Iterator[Operand]:
        if _form(value) != _form(example):
            raise ModelError(f"{self._what} differ in form: {example!r} and {value!r}")
        if isinstance(example, (dict, tuple, list)):
            for key in example if isinstance(example, dict) else range(len(example)):
                yield from self._leaves(value[key], example[key])
        elif example is not None:
            yield value


def _form(value: object) -> object:
    if isinstance(value, dict):
        return set(value)
    if isinstance(value, (tuple, list)):
        return len(value)
    return None if value is None else "tensor"
