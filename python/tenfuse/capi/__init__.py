"""Takes the place of `onnxruntime.capi`, where programs look for the exception classes."""

from . import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
