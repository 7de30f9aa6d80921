"""ONNX Runtime's options and providers, and what they mean to tenfuse."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeAlias

from . import _native
from ._errors import InputError, UnsupportedError

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"

ProviderOptions: TypeAlias = Mapping[str, object]
Provider: TypeAlias = "str | tuple[str, ProviderOptions]"

# These tune ONNX Runtime's own allocators, threads and libraries, and have no counterpart here.
_TUNING_ENTRIES = {
    "session.disable_prepacking",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op.allow_spinning",
    "session.intra_op.allow_spinning",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
}
_PROVIDER_OPTIONS = {
    CPU: {"arena_extend_strategy", "use_arena"},
    CUDA: {
        "arena_extend_strategy",
        "cudnn_conv_algo_search",
        "cudnn_conv_use_max_workspace",
        "device_id",
        "do_copy_in_default_stream",
    },
}


class GraphOptimizationLevel(IntEnum):
    """How far to optimise. These become an `opt_level` of 0, 1, 2, 3 and 3."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Whether operators may overlap. tenfuse always runs one kernel at a time, on all threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True, kw_only=True)
class SessionOptions:
    """Takes the place of `onnxruntime.SessionOptions`.

    The first three fields are honoured. A session refuses the next two if they are set. The rest
    cannot change results, and have no effect.
    """

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    use_deterministic_compute: bool = False

    enable_profiling: bool = False
    optimized_model_filepath: str = ""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    inter_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Accept an entry that only tunes ONNX Runtime's threads or memory, and refuse others."""
        if key not in _TUNING_ENTRIES:
            raise UnsupportedError(f"the session entry '{key}' is not supported")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value of an entry that has been added."""
        if key not in self._entries:
            raise InputError(f"the session entry '{key}' has not been added")
        return self._entries[key]


@dataclass(slots=True, kw_only=True)
class RunOptions:
    """Takes the place of `onnxruntime.RunOptions`. It has only the fields that concern logs."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


def get_available_providers() -> list[str]:
    """The providers that can run models here, best first."""
    return [CUDA, CPU] if "cuda" in _native.available_targets() else [CPU]


def get_device() -> str:
    """Return "GPU" if CUDA is usable, and otherwise "CPU"."""
    return "GPU" if CUDA in get_available_providers() else "CPU"


def set_default_logger_severity(severity: int, /) -> None:
    """Do nothing: tenfuse writes no log."""


def disable_telemetry_events() -> None:
    """Do nothing: tenfuse has no telemetry."""


def choose_target(
    providers: Sequence[Provider] | None,
    provider_options: Sequence[ProviderOptions] | None,
    default: str,
) -> str:
    """The target for the first provider that is usable. As in ONNX Runtime, the CPU comes last.

    With no providers it is `default`.
    """
    if isinstance(providers, str):
        raise InputError(f"providers must be a list, such as [{providers!r}]")
    if provider_options and len(provider_options) != len(providers or ()):
        raise InputError("provider_options must have one dict for each provider")
    if not providers:
        return default
    for position, provider in enumerate(providers):
        name, options = (provider, {}) if isinstance(provider, str) else provider
        options = {**options, **(provider_options[position] if provider_options else {})}
        if name != CPU and name not in get_available_providers():
            warnings.warn(f"the provider {name!r} is not available, and is skipped", stacklevel=3)
            continue
        for key in options:
            if key not in _PROVIDER_OPTIONS[name]:
                raise UnsupportedError(f"the option '{key}' of {name} is not supported")
        return "cpu" if name == CPU else f"cuda:{options.get('device_id', 0)}"
    return "cpu"
