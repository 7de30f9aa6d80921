"""Python functions as the meanings of ONNX operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _native
from ._arrays import kind, receive
from ._errors import InputError


class Operators:
    """The functions that `load` was given, in the form that the extension module calls."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]] | None) -> None:
        functions = {} if functions is None else functions
        if not isinstance(functions, Mapping):
            raise InputError(f"operators must be a dict of functions, not {kind(functions)}")
        for name, function in functions.items():
            if not (isinstance(name, str) and callable(function)):
                raise InputError(
                    f'operators maps a name such as "my.domain::Op" to a function, '
                    f"not {name!r} to {kind(function)}"
                )
        self.native = [(name, self._adapted(function)) for name, function in functions.items()]
        self.raised: BaseException | None = None
        """The last exception of a function, of which the extension module keeps only the text."""

    def _adapted(self, function: Callable[..., Any]) -> Callable[..., object]:
        def adapted(inputs: Sequence[object], attributes: Sequence[tuple[str, object]]) -> object:
            keywords = {
                name: receive(value) if isinstance(value, _native.Output) else value
                for name, value in attributes
            }
            try:
                return function(*inputs, **keywords)
            except BaseException as exception:
                self.raised = exception
                raise

        return adapted
