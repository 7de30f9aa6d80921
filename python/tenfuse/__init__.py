"""A tensor compiler: one compile serves every input size, on the CPU or an NVIDIA GPU.

    module = tenfuse.compile("model.onnx")
    outputs = module.run({"x": x})

A script written for ONNX Runtime runs after `import tenfuse as onnxruntime`.
"""

from . import _native, nn, onnx_backend, ops, optim
from ._errors import (
    DeviceError,
    Error,
    FileError,
    InputError,
    InternalError,
    ModelError,
    OutOfMemoryError,
    UnsupportedError,
)
from ._graph import Graph, Port, load
from ._module import Module, Profile, State, compile
from ._quantize import LayerLoss, Losses, check_quantized, quantize
from ._session import InferenceSession, ModelMetadata, NodeArg
from ._session_options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from ._trace import Spec, trace
from ._train import Trainer, grad
from ._var import Size, Var

__version__ = _native.VERSION

__all__ = [
    "DeviceError",
    "Error",
    "ExecutionMode",
    "FileError",
    "Graph",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InputError",
    "InternalError",
    "LayerLoss",
    "Losses",
    "ModelError",
    "ModelMetadata",
    "Module",
    "NodeArg",
    "OutOfMemoryError",
    "Port",
    "Profile",
    "RunOptions",
    "SessionOptions",
    "Size",
    "Spec",
    "State",
    "Trainer",
    "UnsupportedError",
    "Var",
    "check_quantized",
    "compile",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "grad",
    "load",
    "nn",
    "onnx_backend",
    "ops",
    "optim",
    "quantize",
    "set_default_logger_severity",
    "trace",
]
