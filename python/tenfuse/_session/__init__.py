"""The stand-in for ONNX Runtime. Pickles name this package as the place of its classes."""

from .binding import IOBinding
from .install import install_as_onnxruntime
from .session import InferenceSession
from .signature import ModelMetadata, NodeArg
from .values import OrtValue

__all__ = [
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "install_as_onnxruntime",
]
