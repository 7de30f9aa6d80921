"""ONNX Runtime's switches for things that tenfuse does not have."""


def set_default_logger_severity(severity: int, /) -> None:
    """Do nothing: tenfuse writes no log."""


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Do nothing: tenfuse writes no log."""


def disable_telemetry_events() -> None:
    """Do nothing: tenfuse has no telemetry."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Do nothing: tenfuse finds the driver and NVRTC itself, and needs no other library."""
