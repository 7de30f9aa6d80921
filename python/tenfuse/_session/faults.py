"""Raising tenfuse's errors as ONNX Runtime's."""

from __future__ import annotations

from types import TracebackType

from .. import _errors
from ..capi import onnxruntime_pybind11_state as state


class _OutOfMemory(state.Fail, _errors.OutOfMemoryError):
    """ONNX Runtime has no class of its own for this."""


_CLASSES: dict[type[BaseException] | None, type[_errors.Error]] = {
    _errors.DeviceError: state.EPFail,
    _errors.Error: state.Fail,
    _errors.FileError: state.NoSuchFile,
    _errors.InputError: state.InvalidArgument,
    _errors.InternalError: state.RuntimeException,
    _errors.ModelError: state.InvalidGraph,
    _errors.OutOfMemoryError: _OutOfMemory,
    _errors.UnsupportedError: state.NotImplemented,
}


class _Translation:
    """A context in which each error becomes its subclass in `capi`."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None and kind in _CLASSES:
            raise _CLASSES[kind](*error.args).with_traceback(traceback) from error.__cause__


translated = _Translation()
