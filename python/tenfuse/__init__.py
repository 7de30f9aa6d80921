"""A tensor compiler: one compile serves every input size, on the CPU or an NVIDIA GPU.

    module = tenfuse.compile("model.onnx")
    outputs = module.run({"x": x})

A script written for ONNX Runtime runs after `import tenfuse as onnxruntime`, and a library after
`tenfuse.install_as_onnxruntime()`.
"""

from . import _native, capi, nn, onnx_backend, ops, optim
from ._device import DeviceArray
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
from ._generate import Completion, Generator
from ._grad import grad
from ._graph import Graph, Port, load
from ._lora import load_lora, lora, merge_lora, save_lora
from ._module import Module, Profile, State, compile
from ._quantize import LayerLoss, Losses, check_quantized, quantize
from ._session import (
    InferenceSession,
    IOBinding,
    ModelMetadata,
    NodeArg,
    OrtValue,
    install_as_onnxruntime,
)
from ._session.inert import (
    disable_telemetry_events,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from ._session.providers import get_all_providers, get_available_providers, get_device
from ._session_options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from ._torch import from_torch
from ._trace import Spec, trace
from ._train import Trainer
from ._tune import TuneOptions
from ._var import Size, Var

__version__ = _native.VERSION

__all__ = [
    "Completion",
    "DeviceArray",
    "DeviceError",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "FileError",
    "Generator",
    "Graph",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "InternalError",
    "LayerLoss",
    "Losses",
    "ModelError",
    "ModelMetadata",
    "Module",
    "NodeArg",
    "OrtValue",
    "OutOfMemoryError",
    "Port",
    "Profile",
    "RunOptions",
    "SessionOptions",
    "Size",
    "Spec",
    "State",
    "Trainer",
    "TuneOptions",
    "UnsupportedError",
    "Var",
    "capi",
    "check_quantized",
    "compile",
    "disable_telemetry_events",
    "from_torch",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "grad",
    "install_as_onnxruntime",
    "load",
    "load_lora",
    "lora",
    "merge_lora",
    "nn",
    "onnx_backend",
    "ops",
    "optim",
    "preload_dlls",
    "quantize",
    "save_lora",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "trace",
]
