"""A stand-in for ONNX Runtime's session."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from . import _native
from ._arrays import Array, kind
from ._errors import InputError, UnsupportedError
from ._graph import Port, Source, load, normalize
from ._module import Module, compile_options
from ._session_options import (
    CPU,
    CUDA,
    GraphOptimizationLevel,
    Provider,
    ProviderOptions,
    RunOptions,
    SessionOptions,
    choose_target,
)

_ONNX_TYPES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True, kw_only=True)
class NodeArg:
    """An input or an output, as ONNX Runtime describes one."""

    name: str
    type: str
    """Such as "tensor(float)"."""
    shape: list[int | str]


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """What an ONNX model says about itself."""

    producer_name: str
    domain: str
    version: int
    description: str
    graph_name: str
    graph_description: str
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Takes the place of `onnxruntime.InferenceSession`.

    It owns its weights, so the model's files may change once it is made. An option that could
    change results is honoured or raises `UnsupportedError`.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
        **unsupported: object,
    ) -> None:
        options = SessionOptions() if sess_options is None else sess_options
        if not isinstance(options, SessionOptions):
            raise InputError(f"sess_options must be a tenfuse.SessionOptions, not {kind(options)}")
        if unsupported:
            raise UnsupportedError(f"these arguments are not supported: {', '.join(unsupported)}")
        if options.enable_profiling:
            raise UnsupportedError("enable_profiling is not supported; use Module.profile")
        if options.optimized_model_filepath:
            raise UnsupportedError("optimized_model_filepath is not supported")
        exact = options.use_deterministic_compute
        target = choose_target(providers, provider_options, default="cpu" if exact else "auto")
        if exact and not compile_options(target, 1, None).is_deterministic():
            raise UnsupportedError("use_deterministic_compute is supported only on the CPU")
        source = normalize(path_or_bytes)
        level = min(options.graph_optimization_level, GraphOptimizationLevel.ORT_ENABLE_LAYOUT)
        # The highest level is the default, which must not override that of a `.tfx` file.
        chosen = None if level == GraphOptimizationLevel.ORT_ENABLE_LAYOUT else level
        self._module = _standalone(source, target, options.intra_op_num_threads or None, chosen)
        self._metadata = ModelMetadata(**_native.metadata(source))
        self._options = options
        self._inputs = {p.name: p for p in self._module.inputs if p.name != _native.DRAW}
        self._output_names = dict.fromkeys(port.name for port in self._module.outputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """Run the model, and return the named outputs, or all of them if none is named.

        An input is anything that `Module.run` takes, or a nested list of numbers.
        """
        if run_options is not None and not isinstance(run_options, RunOptions):
            raise InputError(f"run_options must be a tenfuse.RunOptions, not {kind(run_options)}")
        if isinstance(output_names, str):
            raise InputError(f"output_names must be a list, such as [{output_names!r}]")
        for name in output_names or ():
            if name not in self._output_names:
                known = ", ".join(map(repr, self._output_names))
                raise InputError(f"the model has no output {name!r}; it has {known}")
        if isinstance(input_feed, Mapping):
            input_feed = {name: self._from_list(name, x) for name, x in input_feed.items()}
        outputs = self._module.run(input_feed)
        return [outputs[name] for name in output_names or self._output_names]

    def _from_list(self, name: str, value: object) -> object:
        if not isinstance(value, list) or name not in self._inputs:
            return value
        dtype = self._inputs[name].dtype
        try:
            array = np.array(value, dtype)
            if dtype.kind in "biu" and not np.array_equal(array, value):
                raise ValueError("its values would change")
        except (OverflowError, TypeError, ValueError) as error:
            raise InputError(f"input {name!r} cannot be converted to {dtype}: {error}") from error
        return array

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a call must give."""
        return [_node_arg(port) for port in self._inputs.values() if not port.optional]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have defaults."""
        return [_node_arg(port) for port in self._inputs.values() if port.optional]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, with the shapes that tenfuse infers."""
        return [_node_arg(port) for port in self._module.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        """What the model says about itself."""
        return self._metadata

    def get_providers(self) -> list[str]:
        """The providers in use, of which the first runs the model."""
        return [CPU] if self._module._native.runs_on_host else [CUDA, CPU]

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._options


def _standalone(source: Source, target: str, threads: int | None, level: int | None) -> Module:
    """Compile a module whose calls do not depend on the model's files."""
    options = compile_options(target, threads, level).outlive_files()
    graph = load(source)
    if graph.is_deferred:  # It is compiled by its calls.
        graph = load(source, own_weights=True)
    return Module(graph._native.compile(options), graph, (target, threads))


def _node_arg(port: Port) -> NodeArg:
    element = _ONNX_TYPES.get(port.dtype.name, port.dtype.name)
    return NodeArg(name=port.name, type=f"tensor({element})", shape=list(port.shape))
