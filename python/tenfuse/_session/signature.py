"""A model's inputs and outputs, as ONNX Runtime describes and checks them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from .. import _native
from .._errors import InputError
from .._graph import Graph, Port, ports
from .._session_options import SessionOptions
from .elements import type_name
from .values import OrtValue

Shape: TypeAlias = list[int | str | None]
Declared: TypeAlias = Mapping[str, Sequence[tuple[int | None, str, str]]]
"""The shapes in an ONNX file, by name. Each size has a number, a name and a denotation."""


@dataclass(frozen=True, kw_only=True)
class NodeArg:
    """An input or an output, as ONNX Runtime describes one."""

    name: str
    type: str
    """Such as "tensor(float)"."""
    shape: Shape
    """Each size is a number, a name, or None if it has neither."""


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """What an ONNX model says about itself."""

    producer_name: str
    domain: str
    version: int
    description: str
    graph_name: str
    graph_description: str
    custom_metadata_map: dict[str, str]


class Signature:
    """The inputs and outputs of a session, once its size overrides apply."""

    def __init__(
        self,
        graph: Graph,
        declared: tuple[Declared, Declared],
        options: SessionOptions,
        optional_types: Collection[str] = (),
    ) -> None:
        # These inputs have ONNX's optional type, as opposed to a default.
        self._optional_types = optional_types
        self.inputs = {port.name: port for port in graph.inputs if port.name != _native.DRAW}
        self._input_shapes: dict[str, Shape] = {}
        # The overridden sizes of each input, by axis.
        self._fixed: dict[str, dict[int, int]] = {}
        values: dict[str, int] = {}
        # What the model calls each of tenfuse's symbols. It has no name for an invented one.
        names: dict[int | str, str] = {}
        for name, port in self.inputs.items():
            shape = self._input_shapes[name] = []
            for axis, (inferred, size, denotation) in enumerate(_sizes(port, declared[0], True)):
                if (fixed := options._override(size, denotation)) is not None:
                    self._fixed.setdefault(name, {})[axis] = size = fixed
                    if isinstance(inferred, str):
                        values[inferred] = fixed
                elif isinstance(size, str):
                    names[inferred] = size
                shape.append(size)
        self.outputs = {port.name: port for port in ports(graph._native.outputs_at(values))}
        self._output_shapes: dict[str, Shape] = {
            name: [
                inferred if isinstance(inferred, int) else _either(size, names.get(inferred))
                for inferred, size, _ in _sizes(port, declared[1], not any(declared))
            ]
            for name, port in self.outputs.items()
        }

    def describe_inputs(self, *, optional: bool) -> list[NodeArg]:
        described = []
        for name, port in self.inputs.items():
            arg, is_wrapped = _node_arg(port, self._input_shapes), name in self._optional_types
            if (port.optional and not is_wrapped) == optional:
                described.append(replace(arg, type=f"optional({arg.type})") if is_wrapped else arg)
        return described

    def describe_outputs(self) -> list[NodeArg]:
        return [_node_arg(port, self._output_shapes) for port in self.outputs.values()]

    def convert(self, feed: Mapping[str, object]) -> Mapping[str, object]:
        """The inputs of a call, with arrays in place of lists and values."""
        if not isinstance(feed, Mapping):
            return feed
        return {name: self._convert(name, value) for name, value in feed.items()}

    def check(self, call: _native._Placed) -> None:
        """Check the inputs of a call against the size overrides."""
        if not self._fixed:
            return
        shapes = [(x[0], list(x[2])) for x in call[0]] + [(name, x.shape) for name, x in call[1]]
        for name, shape in shapes:
            for axis, size in self._fixed.get(name, {}).items():
                if axis < len(shape) and shape[axis] != size:
                    raise InputError(
                        f"input {name!r} has {shape[axis]} along axis {axis}, "
                        f"but the session's options override that size with {size}"
                    )

    def _convert(self, name: str, value: object) -> object:
        if isinstance(value, OrtValue):
            return value._array
        if not isinstance(value, list) or name not in self.inputs:
            return value
        dtype = self.inputs[name].dtype
        try:
            array = np.array(value, dtype)
            if dtype.kind in "biu" and not np.array_equal(array, value):
                raise ValueError("its values would change")
        except (OverflowError, TypeError, ValueError) as error:
            raise InputError(f"input {name!r} cannot be converted to {dtype}: {error}") from error
        return array


def require_name(role: str, name: str, known: Collection[str]) -> None:
    if not isinstance(name, str) or name not in known:
        raise InputError(f"the model has no {role} {name!r}; it has {', '.join(map(repr, known))}")


def _sizes(
    port: Port, declared: Declared, trusts_port: bool
) -> list[tuple[int | str, int | str | None, str]]:
    """Each size as tenfuse infers it and as the model declares it, with its denotation.

    With `trusts_port`, the inferred sizes stand in for a declaration that is missing.
    """
    if "..." in port.shape:  # ONNX Runtime gives no sizes for an unknown rank.
        return []
    sizes = declared.get(port.name)
    if sizes is None or len(sizes) != len(port.shape):
        return [(size, size if trusts_port else None, "") for size in port.shape]
    return [
        (inferred, number if number is not None and number >= 0 else name or None, denotation)
        for inferred, (number, name, denotation) in zip(port.shape, sizes, strict=True)
    ]


def _either(first: int | str | None, second: str | None) -> int | str | None:
    return second if first is None else first


def _node_arg(port: Port, shapes: Mapping[str, Shape]) -> NodeArg:
    return NodeArg(name=port.name, type=type_name(port.dtype), shape=list(shapes[port.name]))
