"""The interface of `onnx.backend`, which ONNX's own test suite drives.

A device is "CPU", "CUDA" or "CUDA:N".
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from . import _native
from ._arrays import Array
from ._errors import InputError
from ._graph import Source
from ._module import Module, compile

if TYPE_CHECKING:
    import onnx

__all__ = ["BackendRep", "prepare", "run_model", "run_node", "supports_device"]

_Inputs: TypeAlias = "Sequence[object] | Mapping[str, object] | Array"


class BackendRep:
    """A compiled model, made by `prepare`."""

    def __init__(self, module: Module, /) -> None:
        self._module = module

    def run(self, inputs: _Inputs) -> tuple[Array, ...]:
        """Run the model, and return its outputs in order.

        The inputs are a dict, a list in the model's order, or one array. A list has either every
        input or those without defaults.
        """
        if not isinstance(inputs, Mapping):
            values = list(inputs) if isinstance(inputs, Sequence) else [inputs]
            ports = [port for port in self._module.inputs if port.name != _native.DRAW]
            every = len(values) == len(ports)
            names = [port.name for port in ports if every or not port.optional]
            if len(values) != len(names):
                raise InputError(f"the model takes the inputs {names}, but got {len(values)}")
            inputs = dict(zip(names, values, strict=True))
        outputs = self._module.run(inputs)
        return tuple(outputs[port.name] for port in self._module.outputs)


def supports_device(device: str) -> bool:
    """Whether models can run on a device here."""
    return _target(device) in _native.available_targets()


def prepare(
    model: Source, device: str = "CPU", *, rtol: Any = None, atol: Any = None
) -> BackendRep:
    """Compile a model. ONNX's test runner passes some tests' tolerances, which are not used."""
    return BackendRep(compile(model, _target(device)))


def run_model(model: Source, inputs: _Inputs, device: str = "CPU") -> tuple[Array, ...]:
    """Compile a model and run it once."""
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[object],
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
) -> tuple[Array, ...]:
    """Run one operator, by default at the newest opset. The outputs' types are inferred."""
    from onnx import defs, helper, numpy_helper

    names = [name for name in node.input if name]
    if len(inputs) != len(names):
        raise InputError(f"the node takes the inputs {names}, but got {len(inputs)}")
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True)}
    # As constants they can also be operands that must be known at import, such as axes.
    constants = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    version = opset_version or (1 if node.domain else defs.onnx_opset_version())
    model = helper.make_model(
        helper.make_graph([node], "node", [], outputs, constants),
        opset_imports=[helper.make_opsetid(node.domain, version)],
    )
    return run_model(model, [], device)


def _target(device: str) -> str:
    return device.lower().removesuffix(":0")
