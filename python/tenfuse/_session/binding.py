"""Inputs and outputs that are set ahead of a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import _native
from .._arrays import Array, kind
from .._errors import InputError
from .faults import translated
from .signature import require_name
from .values import OrtValue, at_address, gpu_named, require_fit

if TYPE_CHECKING:
    from .._session_options import RunOptions
    from .session import InferenceSession


class IOBinding:
    """Takes the place of `onnxruntime.IOBinding`.

    Each call reads the inputs where they lie, and copies outputs into the memory given for them.
    Memory on a GPU is used after the work on the stream that was PyTorch's current one when it was
    bound, or else on the default stream.
    """

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | None] = {}
        self._is_on_gpu: dict[str, bool] = {}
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
            gpu = self._gpu(f"input {name!r}", device_type, device_id)
            self.bind_ortvalue_input(name, at_address(element_type, shape, buffer_ptr, gpu))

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
            gpu = self._gpu(f"output {name!r}", device_type, device_id)
            if buffer_ptr is None:
                self._bind_output(name, None, gpu is not None)
            elif element_type is None or shape is None:
                raise InputError("an output at an address needs an element_type and a shape")
            else:
                self.bind_ortvalue_output(name, at_address(element_type, shape, buffer_ptr, gpu))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Ask for an output in a value, which must have its type and shape."""
        with translated:
            self._bind_output(name, _value(ortvalue), ortvalue.device_name() == "cuda")

    def _gpu(self, what: str, device_type: str, device_id: int) -> _native.Module | None:
        """The session's module if the device is a GPU, which must then be the session's own."""
        gpu, module = gpu_named(device_type, device_id), self._session._programs.whole._native
        if gpu not in (None, module.device):
            raise InputError(f"{what} is on {gpu}, but the session runs on {module.device}")
        return module if gpu else None

    def _bind_output(self, name: str, room: OrtValue | None, is_on_gpu: bool) -> None:
        require_name("output", name, self._session._signature.outputs)
        self._outputs[name], self._is_on_gpu[name] = room, is_on_gpu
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
        """Wait for the work of every stream on the session's GPU, if any input is there."""
        if any(value.device_name() == "cuda" for value in self._inputs.values()):
            with translated:
                self._session._programs.whole._native.synchronize()

    def synchronize_outputs(self) -> None:
        """Do nothing: a call returns once its outputs are written."""

    def _run(self, run_options: RunOptions | None) -> None:
        if not self._outputs:
            raise InputError("no output is bound: call bind_output")
        names = list(self._outputs)
        on_gpu = {name for name in names if self._is_on_gpu[name]}
        arrays = self._session._run(names, self._inputs, run_options, on_gpu)
        results = dict(zip(self._outputs, arrays, strict=True))
        rooms = {name: room for name, room in self._outputs.items() if room is not None}
        # All are checked first, so that a call that fails writes nothing.
        for name, room in rooms.items():
            require_fit(f"output {name!r}", results[name], room._array)
        for name, room in rooms.items():
            room._write(results.pop(name))
        self._results = {name: OrtValue(array) for name, array in results.items()}


def _value(value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise InputError(f"ortvalue must be a tenfuse.OrtValue, not {kind(value)}")
    return value
