"""Turning a function into a graph."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from . import _native
from ._arrays import DTYPES, kind
from ._errors import InputError
from ._graph import Graph
from ._var import DTypeLike, Parameter, Size, Var, site, type_name
from .nn._module import Module, members


@dataclass(frozen=True, init=False)
class Spec:
    """The shape and element type of an input. A size that is a name may differ between calls."""

    shape: tuple[int | str | Size, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Sequence[int | str | Size], dtype: DTypeLike = "float32") -> None:
        sizes = (int, np.integer, str, Size)
        if not isinstance(shape, (tuple, list)) or not all(isinstance(x, sizes) for x in shape):
            raise InputError(f'a shape must be a tuple such as ("batch", 768), not {shape!r}')
        object.__setattr__(self, "shape", tuple(shape))
        object.__setattr__(self, "dtype", DTYPES[type_name(dtype)])


def trace(function: Callable[..., Any], /, **inputs: Spec) -> Graph:
    """Call a function or a module once, on stand-ins for the inputs, and give the graph of it.

    The inputs are passed by keyword, or in order if the function knows none of their names. It
    returns a dict of outputs, or one value, which is named "y".

    Weights are named by their paths in the modules that the function refers to. If the paths of two
    modules clash, each gets the name of its variable in front. The graph keeps the values that the
    parameters have now.
    """
    if not callable(function):
        raise InputError(f"trace takes a function or a module, not {kind(function)}")
    for name, spec in inputs.items():
        if not isinstance(spec, Spec):
            raise InputError(f"input {name!r} must be a tenfuse.Spec, not {kind(spec)}")

    def run(natives: list[_native.Var]) -> list[tuple[str, object]]:
        for label, root in _roots("model", function, set()):
            _native.within(label, members(root), lambda: None)
        values = dict(zip(inputs, map(Var, natives), strict=True))
        result = function(**values) if _knows(function, inputs) else function(*values.values())
        if result is None or isinstance(result, (tuple, list)):
            raise InputError(f"a traced function returns a tensor or a dict, not {kind(result)}")
        outputs = result if isinstance(result, Mapping) else {"y": result}
        return [(str(name), value) for name, value in outputs.items()]

    specs = [(name, type_name(x.dtype), x.shape) for name, x in inputs.items()]
    native, parameters = _native.trace(specs, run)
    graph = Graph(native)
    graph._parameters = {name: Parameter._of(member) for name, member in parameters}
    return graph


def call(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, object]) -> dict[str, Var]:
    """Apply a graph to inputs that are given as to `Graph.__call__`."""
    if len(args) == 1 and isinstance(args[0], Mapping):
        inputs = list(args[0].items())
    elif len(args) <= len(graph.inputs):
        inputs = [(port.name, value) for port, value in zip(graph.inputs, args, strict=False)]
    else:
        raise InputError(f"the model takes {len(graph.inputs)} inputs, not {len(args)}")
    inputs.extend(kwargs.items())
    return {name: Var(value) for name, value in _native.call(site(), graph._native, inputs)}


def _knows(function: Callable[..., Any], names: Mapping[str, object]) -> bool:
    """Whether a function takes any of these keywords."""
    try:
        own = inspect.signature(function.forward if isinstance(function, Module) else function)
    except ValueError:  # Some built-in functions have no signature.
        return False
    return any(
        x.kind is x.VAR_KEYWORD or (x.name in names and x.kind is not x.POSITIONAL_ONLY)
        for x in own.parameters.values()
    )


def _roots(
    label: str, value: object, seen: set[int], attributes: Sequence[str] = ()
) -> Iterator[tuple[str, object]]:
    """The modules and parameters that a value refers to, each with the name of its variable.

    Without this, `lambda x: model.head(x)` would know only the head, and so its weight as "weight".
    `attributes` are the names that the code around the value mentions.
    """
    if id(value) in seen:
        return
    seen.add(id(value))
    found: Mapping[str, object] = {}
    if isinstance(value, (Module, Parameter)):
        yield label, value
    elif isinstance(value, MethodType):
        attributes = _names(getattr(value, "__code__", None))
        found = {label: value.__self__, "function": value.__func__}
    elif isinstance(value, functools.partial):
        found = {label: value.func, "args": value.args, **value.keywords}
    elif isinstance(value, FunctionType):
        attributes = _names(value.__code__)
        found = _variables(value, attributes)
    elif isinstance(value, (tuple, list, dict)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        found = {f"{label}.{key}": x for key, x in items if isinstance(x, (Module, Parameter))}
    elif not inspect.ismodule(value):
        own = getattr(value, "__dict__", {})
        found = {name: own[name] for name in attributes if name in own}
    for name, each in found.items():
        yield from _roots(name, each, seen, attributes)


def _names(code: object) -> list[str]:
    """The globals and attributes that some code, or a function within it, mentions."""
    if not isinstance(code, CodeType):
        return []
    return [*code.co_names, *(name for inner in code.co_consts for name in _names(inner))]


def _variables(function: FunctionType, names: Sequence[str]) -> dict[str, object]:
    """The variables that a function sees, but for the functions that it imports."""
    code, outer = function.__code__, function.__globals__
    found = {
        name: outer[name]
        for name in names
        if name in outer and getattr(outer[name], "__globals__", outer) is outer
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    defaults = reversed(function.__defaults__ or ())
    found.update(zip(reversed(code.co_varnames[: code.co_argcount]), defaults, strict=False))
    return found | (function.__kwdefaults__ or {})
