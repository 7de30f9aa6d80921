"""A stand-in for ONNX Runtime's session."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _native
from .._arrays import Array, kind, lend, receive
from .._device import DeviceArray, on_host, prepare
from .._errors import Error, InputError, ModelError, UnsupportedError
from .._graph import Graph, Source, load, normalize
from .._module import terms
from .._session_options import RunOptions, SessionOptions
from ..capi.onnxruntime_pybind11_state import InvalidProtobuf
from .binding import IOBinding
from .faults import translated
from .profiling import Recorder
from .programs import Programs, standalone
from .providers import Provider, ProviderOptions, choose_target, in_use, tunes
from .signature import ModelMetadata, NodeArg, Signature, require_name
from .values import OrtValue

_DRAWING = threading.Lock()


class InferenceSession:
    """Takes the place of `onnxruntime.InferenceSession`.

    It owns its weights, so the model's files may change once it is made. An option that could
    change results is honoured or raises `UnsupportedError`.
    """

    # Libraries read `_model_path`, `_model_bytes`, `_providers`, `_provider_options` and
    # `_sess_options`, so those names are ONNX Runtime's.
    _model_path: str | None = None
    _model_bytes: bytes | None = None
    _recorder: Recorder | None = None
    _profiling_start_time_ns = 0
    _draws = 0
    # A model may list an output twice, and callers take outputs by position.
    _listed: Sequence[str] = ()

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
        **unsupported: object,
    ) -> None:
        with translated:
            options = self._sess_options = _checked(sess_options, unsupported)
            if options.enable_profiling:
                self._recorder = Recorder(options.profile_file_prefix)
                self._profiling_start_time_ns = self._recorder.start_ns
            target, given = choose_target(providers, provider_options, options)
            source = normalize(path_or_bytes)
            if isinstance(source, str):
                self._model_path = source
            else:
                self._model_bytes = source
            about = _metadata(source)
            graph = load(source)
            if graph.is_deferred:  # It is compiled by its calls.
                graph = load(source, own_weights=True)
            self._signature = Signature(
                graph, about.pop("shapes"), options, about.pop("optional_inputs")
            )
            self._listed = about.pop("output_names")
            self._metadata = ModelMetadata(**about)
            threads, level, tune = options._threads(), options._opt_level(), tunes(given)
            self._use(Programs(standalone(graph, target, threads, level, tune), level, tune), given)
            if self._recorder:
                self._recorder.add_span("session_initialization", 0)

    def _use(self, programs: Programs, given: ProviderOptions) -> None:
        self._programs = programs
        self._provider_options = in_use(programs.whole, given)
        self._providers = list(self._provider_options)
        self._is_random = any(port.name == _native.DRAW for port in programs.whole.inputs)

    def __getstate__(self) -> dict[str, Any]:
        # The module's own pickle holds the model.
        left_out = ("_model_bytes", "_recorder", "_draws")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_programs" not in state:  # The pickles of the first release hold only a module.
            module, self._sess_options = state["_module"], state["_options"]
            graph = Graph(module._native.graph())
            self._signature = Signature(graph, ({}, {}), self._sess_options)
            self._programs = Programs(module, None)
        # The target `auto` may have chosen another device here.
        self._use(self._programs, {})

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """Compute the named outputs and no others, or all of them if none is named.

        An input is anything that `Module.run` takes, an `OrtValue` or a nested list of numbers.
        The first call for each choice of outputs compiles a program for it.
        """
        with translated:
            return self._run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, but each output is an `OrtValue`."""
        with translated:
            return list(map(OrtValue, self._run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        callback: Callable[[list[Array], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """As `run`, on a new thread, which then calls `callback(outputs, user_data, error)`.

        The error is "" unless the call failed. The arrays must not change until the callback.
        """
        with translated:
            if not callable(callback):
                raise InputError(f"callback must be a function, not {kind(callback)}")
            names, feed = self._request(output_names, input_feed)

        def work() -> None:
            try:
                outputs, error = self.run(names, feed, run_options), ""
            except Error as fault:
                outputs, error = [], str(fault)
            callback(outputs, user_data, error)

        threading.Thread(target=work).start()

    def io_binding(self) -> IOBinding:
        """Make an empty binding, for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Compute the outputs that are bound, from the inputs that are."""
        with translated:
            if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
                raise InputError("iobinding must come from this session's io_binding()")
            iobinding._run(run_options)

    def _run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, object],
        options: RunOptions | None,
        on_gpu: Collection[str] = (),
    ) -> list[Any]:
        """The outputs as NumPy arrays, except those that are to stay on the GPU."""
        if options is not None and not isinstance(options, RunOptions):
            raise InputError(f"run_options must be a tenfuse.RunOptions, not {kind(options)}")
        names, feed = self._request(names, feed)
        feed, whole = self._signature.convert(feed), self._programs.whole._native
        call = prepare(whole, feed, None, bool(on_gpu)) or (lend(feed), [], None, False)
        self._signature.check(call)
        module = self._programs.giving(names)
        if options is None:
            outputs = self._call(module, call, None)
        else:
            with options._watch() as token:
                outputs = self._call(module, call, token)
            if options._shrinks_memory():
                self._programs.release_memory()
        return [_moved(module, outputs[name], name in on_gpu) for name in names]

    def _request(
        self, names: Sequence[str] | None, feed: Mapping[str, object]
    ) -> tuple[list[str], Mapping[str, object]]:
        """Copies of the outputs that a call asks for, and of the inputs that it gives."""
        if isinstance(names, str):
            raise InputError(f"output_names must be a list, such as [{names!r}]")
        if names is not None and not isinstance(names, Iterable):
            raise InputError(f"output_names must be a list or None, not {kind(names)}")
        names = list(() if names is None else names) or [*(self._listed or self._signature.outputs)]
        for name in names:
            require_name("output", name, self._signature.outputs)
        if isinstance(feed, Mapping):
            # As in ONNX Runtime, None leaves an input out.
            feed = {name: value for name, value in feed.items() if value is not None}
            if self._is_random and _native.DRAW not in feed:
                feed[_native.DRAW] = self._next_draw()
        return names, feed

    def _next_draw(self) -> np.int64:
        """Each program would count from 0 for itself, and so repeat another's random numbers."""
        with _DRAWING:
            self._draws += 1
            return np.int64(self._draws - 1)

    def _call(
        self, module: _native.Module, call: _native._Placed, token: _native.Token | None
    ) -> Mapping[str, _native.Output | _native.Resident]:
        recorder, (given, on_device, _, keeps_outputs) = self._recorder, call
        if recorder is None and (on_device or keeps_outputs):
            return dict(module.run_on_device(call, terms(None, token)))
        if recorder is None:
            return dict(module.run(given, terms(None, token)))
        start = recorder.now()
        outputs, profile = module.run_profiled(on_host(call), terms(None, token))
        recorder.add_call(start, profile, self._providers[0])
        return dict(outputs)

    def end_profiling(self) -> str:
        """Stop profiling, write the calls so far to a file, and return its name, or else ""."""
        with translated:
            path = self._recorder.write() if self._recorder else ""
        self._recorder = None
        return path

    def get_profiling_start_time_ns(self) -> int:
        """When the profile starts, since the epoch. It is 0 if profiling was never on."""
        return self._profiling_start_time_ns

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a call must give."""
        return self._signature.describe_inputs(optional=False)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have defaults."""
        return self._signature.describe_inputs(optional=True)

    def get_outputs(self) -> list[NodeArg]:
        """The outputs. A size is a number if tenfuse can infer one, and otherwise as declared."""
        described = {output.name: output for output in self._signature.describe_outputs()}
        return [described[name] for name in self._listed or described]

    def get_modelmeta(self) -> ModelMetadata:
        """What the model says about itself."""
        return self._metadata

    def get_providers(self) -> list[str]:
        """The providers in use, of which the first runs the model."""
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options of each provider in use."""
        return {name: dict(options) for name, options in self._provider_options.items()}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[ProviderOptions] | None = None,
    ) -> None:
        """Choose the providers afresh. A move to another device needs the model's files."""
        with translated:
            target, given = choose_target(providers, provider_options, self._sess_options)
            programs, tune = self._programs, tunes(given)
            stays = target in (programs.whole.device, programs.whole._place[0])
            stays = stays and tune == programs.tune
            self._use(programs if stays else programs.on(target, tune), given)

    def disable_fallback(self) -> None:
        """Do nothing: a call that fails is never tried again on another provider."""

    def enable_fallback(self) -> None:
        """Do nothing, as `disable_fallback` does."""

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._sess_options


def _moved(module: _native.Module, output: _native.Output | _native.Resident, on_gpu: bool) -> Any:
    """An output on the module's GPU, if it has one and that is asked for, or else on the host."""
    if isinstance(output, _native.Resident):
        return DeviceArray(output) if on_gpu else receive(output.to_host())
    if on_gpu and not module.runs_on_host:
        return DeviceArray(module.upload(lend({"output": receive(output)})[0]))
    return receive(output)


def _checked(options: SessionOptions | None, others: dict[str, object]) -> SessionOptions:
    options = SessionOptions() if options is None else options
    if not isinstance(options, SessionOptions):
        raise InputError(f"sess_options must be a tenfuse.SessionOptions, not {kind(options)}")
    # The optimisers are ONNX Runtime's own, so none of them runs here anyway.
    inert = ("enable_fallback", "disabled_optimizers")
    if unknown := [name for name, value in others.items() if value and name not in inert]:
        raise UnsupportedError(f"these arguments are not supported: {', '.join(unknown)}")
    if options.optimized_model_filepath:
        raise UnsupportedError("optimized_model_filepath is not supported")
    return options


def _metadata(source: str | bytes) -> dict[str, Any]:
    try:
        return _native.metadata(source)
    except ModelError as error:
        raise InvalidProtobuf(*error.args) from None
