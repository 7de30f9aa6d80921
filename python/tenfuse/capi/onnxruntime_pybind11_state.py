"""ONNX Runtime's exceptions. Each that a session raises is also tenfuse's own for that fault."""

from .. import _errors

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Fail(_errors.Error):
    """The call was terminated, or ran out of memory."""


class InvalidArgument(_errors.InputError):
    """The arguments of a call are wrong, or do not fit the model."""


class NoSuchFile(_errors.FileError):
    """One of the model's files could not be read."""


class InvalidProtobuf(_errors.ModelError):
    """The file is not an ONNX model, or only part of one."""


class InvalidGraph(_errors.ModelError):
    """The model is inconsistent."""


class NotImplemented(_errors.UnsupportedError):
    """The model or an option needs something that tenfuse lacks."""


class EPFail(_errors.DeviceError):
    """The device failed."""


class RuntimeException(_errors.InternalError):
    """A bug in tenfuse itself."""


class EngineError(_errors.Error):
    """Never raised. Programs name it in their `except` clauses."""


class ModelLoaded(_errors.Error):
    """Never raised. Programs name it in their `except` clauses."""


class NoModel(_errors.Error):
    """Never raised. Programs name it in their `except` clauses."""


class NotFound(_errors.Error):
    """Never raised. Programs name it in their `except` clauses."""
