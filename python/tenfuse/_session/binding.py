"""Inputs and outputs that are set ahead of a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._arrays import Array, kind
from .._errors import InputError
from .faults import translated
from .signature import require_name
from .values import OrtValue, at_address, require_fit, require_host

if TYPE_CHECKING:
    from .._session_options import RunOptions
    from .session import InferenceSession


class IOBinding:
    """Takes the place of `onnxruntime.IOBinding`, for memory on the host.

    Each call reads the inputs where they lie, and copies outputs into the memory given for them.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Bind an input to an array."""
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Bind an input to an address, whose memory must stay valid while it is bound."""
        with translated:
            require_host(device_type)
            self.bind_ortvalue_input(name, at_address(element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Bind an input to a value."""
        with translated:
            require_name("input", name, self._session._signature.inputs)
            self._inputs[name] = _value(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Ask for an output: at an address, or else in new memory on each call."""
        with translated:
            require_host(device_type)
            if buffer_ptr is None:
                self._bind_output(name, None)
            elif element_type is None or shape is None:
                raise InputError("an output at an address needs an element_type and a shape")
            else:
                self._bind_output(name, at_address(element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Ask for an output in a value, which must have its type and shape."""
        with translated:
            self._bind_output(name, _value(ortvalue))

    def _bind_output(self, name: str, room: OrtValue | None) -> None:
        require_name("output", name, self._session._signature.outputs)
        self._outputs[name] = room
        self._results.pop(name, None)

    def get_outputs(self) -> list[OrtValue]:
        """The outputs of the last call, in the order in which they were bound."""
        values = []
        with translated:
            for name, room in self._outputs.items():
                if (value := self._results.get(name, room)) is None:
                    raise InputError(f"output {name!r} has no value: call run_with_iobinding")
                values.append(value)
        return values

    def copy_outputs_to_cpu(self) -> list[Array]:
        """Copies of those."""
        return [value.numpy().copy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        """Unbind the inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Unbind the outputs."""
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Do nothing: the host's memory is always ready."""

    def synchronize_outputs(self) -> None:
        """Do nothing: a call returns once its outputs are written."""

    def _run(self, run_options: RunOptions | None) -> None:
        if not self._outputs:
            raise InputError("no output is bound: call bind_output")
        arrays = self._session._run(list(self._outputs), self._inputs, run_options)
        results = dict(zip(self._outputs, arrays, strict=True))
        rooms = {name: room for name, room in self._outputs.items() if room is not None}
        # All are checked first, so that a call that fails writes nothing.
        for name, room in rooms.items():
            require_fit(f"output {name!r}", results[name], room.numpy())
        for name, room in rooms.items():
            room.numpy()[...] = results.pop(name)
        self._results = {name: OrtValue(array) for name, array in results.items()}


def _value(value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise InputError(f"ortvalue must be a tenfuse.OrtValue, not {kind(value)}")
    return value
