"""ONNX Runtime's options, and what they mean to tenfuse. Pickles name this module."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from . import _native
from ._errors import Error, InputError, UnsupportedError
from ._module import is_within

_TERMINATED = "the call was stopped, because the terminate flag of its RunOptions is set"

# These tune ONNX Runtime's own allocators, threads and libraries, and have no counterpart here.
_TUNING_ENTRIES = {
    "session.disable_prepacking",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op.allow_spinning",
    "session.intra_op.allow_spinning",
    "session.intra_op_thread_affinities",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    "session.use_ort_model_bytes_directly",
    "session.use_ort_model_bytes_for_initializers",
}
# These choose among its approximations and fusions, where tenfuse keeps the model's own meaning.
_REWRITING_ENTRIES = {
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "optimization.disable_specified_optimizers",
    "optimization.enable_gelu_approximation",
    "session.disable_double_qdq_remover",
    "session.disable_quant_qdq",
    "session.qdqisint8allowed",
    "session.x64quantprecision",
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


class ExecutionOrder(IntEnum):
    """The order of operators. tenfuse always chooses its own."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    __slots__ = ()

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Unpickle, with defaults for the fields that an earlier release lacked."""
        type(self).__init__(self)
        for name, value in state[1].items():
            setattr(self, name, value)


@dataclass(slots=True, kw_only=True)
class SessionOptions(_Options):
    """Takes the place of `onnxruntime.SessionOptions`.

    The first four fields and `profile_file_prefix` are honoured. A session refuses
    `optimized_model_filepath` if it is set. The rest cannot change results, and have no effect.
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
    profile_file_prefix: str = "onnxruntime_profile_"
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, value: int, /) -> None:
        """Fix each size of an input that has this name. Calls must then give that size."""
        self._by_name[name] = _size(value)

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int, /) -> None:
        """Fix each size of an input that has this denotation, such as "DATA_BATCH"."""
        self._by_denotation[str(denotation).lower()] = _size(value)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Accept an entry that tunes ONNX Runtime's threads, memory or rewrites. Refuse others."""
        is_default = (key, value) == ("session.load_model_format", "ONNX")
        if key not in _TUNING_ENTRIES | _REWRITING_ENTRIES and not is_default:
            raise UnsupportedError(f"the session entry '{key}' is not supported")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value of an entry that has been added."""
        if key not in self._entries:
            raise InputError(f"the session entry '{key}' has not been added")
        return self._entries[key]

    def _override(self, declared: int | str | None, denotation: str) -> int | None:
        """The value that these options give a declared size, if any."""
        found = [self._by_denotation.get(denotation.lower()) if denotation else None]
        found.append(self._by_name.get(declared) if isinstance(declared, str) else None)
        values = {value for value in found if value is not None}
        if values and isinstance(declared, int):
            values.add(declared)
        if len(values) > 1:
            raise InputError(
                f"the size denoted {denotation!r} is given as each of {sorted(values)}"
            )
        return values.pop() if values else None

    def _threads(self) -> int | None:
        # ONNX Runtime takes a negative count, like 0, as its default.
        count = self.intra_op_num_threads
        return None if is_within(count, -sys.maxsize, 0) else count

    def _opt_level(self) -> int | None:
        # The highest level is the default, which must not override that of a `.tfx` file.
        level = self.graph_optimization_level
        return None if level >= GraphOptimizationLevel.ORT_ENABLE_LAYOUT else level


@dataclass(slots=True, kw_only=True)
class RunOptions(_Options):
    """Takes the place of `onnxruntime.RunOptions`.

    Setting `terminate`, from any thread, makes each call that has these options raise `Fail` once
    its current kernel ends. So do later calls, until it is cleared. Other fields have no effect.
    """

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _running: set[_native.Token] = field(default_factory=set, init=False, repr=False, compare=False)
    terminate: bool = False

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        if name == "terminate" and value:
            for token in self._running.copy():
                token.cancel()

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Add an entry. Only "memory.enable_memory_arena_shrinkage" has an effect.

        With that, each call frees the session's working memory as it ends.
        """
        if not isinstance(key, str) or not isinstance(value, str):
            raise InputError(f"a run entry's key and value must be str, not {key!r} and {value!r}")
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """The value of an entry that has been added."""
        if key not in self._entries:
            raise InputError(f"the run entry '{key}' has not been added")
        return self._entries[key]

    def _shrinks_memory(self) -> bool:
        return bool(self._entries.get("memory.enable_memory_arena_shrinkage"))

    @contextmanager
    def _watch(self) -> Iterator[_native.Token]:
        """A token for one call, which is cancelled when `terminate` is set."""
        token = _native.Token()
        self._running.add(token)
        try:
            if self.terminate:
                raise Error(_TERMINATED)
            yield token
        except Error as error:
            # The extension module raises the base class only for a call that was cancelled.
            if type(error) is Error:
                error.args = (_TERMINATED,)
            raise
        finally:
            self._running.discard(token)


def _size(value: int) -> int:
    if not is_within(value, 0, sys.maxsize):
        raise InputError(f"a size must be an integer that is not negative, not {value!r}")
    return int(value)
