"""The exceptions, which the extension module finds here by name."""


class Error(Exception):
    """The base of every fault that tenfuse reports."""

    __module__ = "tenfuse"


class ModelError(Error):
    """The model is damaged or inconsistent."""

    __module__ = "tenfuse"


class UnsupportedError(Error):
    """The model or the request is valid, but needs something that tenfuse lacks."""

    __module__ = "tenfuse"


class InputError(Error, ValueError):
    """The arguments of a call are wrong, or do not fit the model."""

    __module__ = "tenfuse"


class OutOfMemoryError(Error, MemoryError):
    """Memory could not be allocated."""

    __module__ = "tenfuse"


class DeviceError(Error):
    """The target is unavailable, or its device failed."""

    __module__ = "tenfuse"


class FileError(Error, OSError):
    """A file could not be read or written."""

    __module__ = "tenfuse"


class InternalError(Error):
    """A bug in tenfuse itself."""

    __module__ = "tenfuse"
