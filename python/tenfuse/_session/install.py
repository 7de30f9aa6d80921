"""Answering to the name `onnxruntime`."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from .._errors import InputError
from ..capi import onnxruntime_pybind11_state as state
from .elements import TypeHelper

NAME = "onnxruntime"
# Libraries compare this with the releases that they know, so it is the one that we are tested with.
VERSION = "1.32.0"

_EXPORTS = (
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
)


def install_as_onnxruntime() -> None:
    """Make every later `import onnxruntime` in this process give tenfuse's stand-in.

    ONNX Runtime need not be installed. If it has been imported already, this raises `InputError`,
    since whatever imported it would go on using it. A second call does nothing.
    """
    tenfuse = sys.modules["tenfuse"]
    if (present := sys.modules.get(NAME)) is not None:
        if getattr(present, "InferenceSession", None) is tenfuse.InferenceSession:
            return
        raise InputError(
            "the real onnxruntime is already imported: call tenfuse.install_as_onnxruntime() "
            "before importing it, or any library that uses it"
        )
    # Its tools, such as `onnxruntime.quantization`, are plain Python, and stay importable.
    real = importlib.util.find_spec(NAME)
    folders = list(real.submodule_search_locations or ()) if real else []
    exports = {name: getattr(tenfuse, name) for name in _EXPORTS}
    faults = {name: getattr(state, name) for name in state.__all__}
    _add(NAME, {**exports, "__version__": VERSION, "__file__": __file__}, folders)
    _add(f"{NAME}.capi", {})
    _add(f"{NAME}.capi.onnxruntime_inference_collection", exports)
    _add(f"{NAME}.capi.onnxruntime_pybind11_state", exports | faults)
    _add(f"{NAME}.capi._pybind_state", exports | faults)
    if not any(os.path.isdir(os.path.join(folder, "transformers")) for folder in folders):
        _add(f"{NAME}.transformers", {})
        _add(f"{NAME}.transformers.io_binding_helper", {"TypeHelper": TypeHelper})
    sys.meta_path.append(_Finder())


def _add(name: str, members: Mapping[str, object], folders: list[str] | None = None) -> None:
    spec = ModuleSpec(name, None)
    spec.submodule_search_locations = folders or []
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(members)
    parent, _, own = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], own, module)


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {VERSION}\n"
        return fields if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _Finder:
    """Says that the package is installed, to libraries that would refuse to start or install it."""

    def find_spec(self, name: str, path: object, target: ModuleType | None = None) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        if getattr(context, "name", None) == NAME:
            yield _Distribution()
