"""Compiling models, and calling them."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any, Literal, TypeVar

from . import _native
from ._arrays import Array, kind, lend, receive
from ._device import on_host, prepare, wrap
from ._errors import Error, InputError
from ._graph import Graph, Port, Source, as_path, load, signature
from ._tune import TuneOptions, with_tuning

T = TypeVar("T")


def compile(
    graph_or_source: Graph | Source,
    target: str = "auto",
    threads: int | None = None,
    opt_level: int | None = None,
    precision: str | None = None,
    *,
    keep_f32: Iterable[str] = (),
    tune: bool | TuneOptions = False,
) -> Module:
    """Compile a model, once for every input size.

    Args:
        graph_or_source: A graph, or anything that `load` takes.
        target: "auto" (CUDA if it is usable, else the CPU), "cpu", "cuda", "cuda:N" or "interp".
        threads: The most CPU threads to use. The default is `OMP_NUM_THREADS` if that is set, and
            otherwise the cores that the process may use.
        opt_level: From 0, for no optional rewrites and no fusion, to 3, for everything.
            The default is 3, or the level that a `.tfx` file was saved with.
        precision: "f16" or "bf16" for mixed precision. Inputs and outputs keep their types.
            The default is "f32", which mixes nothing, or what a `.tfx` file was saved with.
        keep_f32: The names of nodes and weights that mixed precision leaves alone.
        tune: Whether to time other ways to run each contraction, and use those that clearly win.
            Results may then differ in their last bits.
    """
    options = compile_options(target, threads, opt_level, precision, keep_f32, tune=tune)
    graph = graph_or_source if isinstance(graph_or_source, Graph) else load(graph_or_source)
    return Module(graph._native.compile(options), graph, (target, threads))


def _unpickle(tfx: bytes, target: str, threads: int | None) -> Module:
    """Pickles name this function, so its place and its arguments cannot change."""
    return compile(tfx, target, threads)


def compile_options(
    target: str,
    threads: int | None,
    opt_level: int | None,
    precision: str | None = None,
    keep_f32: Iterable[str] = (),
    *,
    tune: bool | TuneOptions = False,
) -> _native.Options:
    """Check the arguments of `compile`."""
    if precision not in (None, "f16", "bf16", "f32"):
        raise InputError(f"the precision must be 'f16', 'bf16', 'f32' or None, not {precision!r}")
    is_list = isinstance(keep_f32, Iterable) and not isinstance(keep_f32, str)
    kept = list(keep_f32) if is_list else []
    if not is_list or not all(isinstance(name, str) for name in kept):
        raise InputError(f"keep_f32 must be a list of names, not {keep_f32!r}")
    if not isinstance(target, str):
        raise InputError(f"the target must be a str, not {kind(target)}")
    if threads is not None and not is_within(threads, 1, sys.maxsize):
        raise InputError(f"threads must be a positive integer or None, not {threads!r}")
    if opt_level is not None and not is_within(opt_level, 0, 3):
        raise InputError(f"opt_level must be 0, 1, 2 or 3, not {opt_level!r}")
    return with_tuning(_native.Options(target, threads, opt_level, precision, kept), tune)


class Module:
    """A compiled model, made by `compile`. Any number of threads may call it at once.

    Its pickle holds the whole model, and compiles it for the same `target` and `threads`.
    """

    def __init__(
        self, native: _native.Module, graph: Graph, place: tuple[str, int | None], /
    ) -> None:
        self._native = native
        self._place = place
        self._inputs, self._outputs = graph.inputs, graph.outputs

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The inputs, in the model's order."""
        return self._inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The outputs, in the model's order."""
        return self._outputs

    @property
    def device(self) -> str:
        """Where it runs, such as "cpu" or "cuda:0"."""
        return self._native.device

    @property
    def tuning(self) -> dict[str, Any] | None:
        """What was timed and chosen, with every candidate's time, if it was tuned."""
        report = self._native.tuning()
        return None if report is None else dict(json.loads(report))

    def run(
        self,
        inputs: Mapping[str, object],
        *,
        memory_limit: int | None = None,
        device_outputs: bool = False,
        stream: object = None,
    ) -> dict[str, Any]:
        """Run the model without the GIL, and return its outputs by name.

        Each output is a writable array that shares memory with no other.

        Args:
            inputs: NumPy arrays, or anything with `__dlpack__` or `__cuda_array_interface__`, on
                the CPU or on the module's GPU. Each must have the type that the model declares, and
                must not change during the call.
            memory_limit: A call whose intermediate values and outputs would take more bytes than
                this raises `OutOfMemoryError`.
            device_outputs: On a GPU, leave the outputs there, each as a `DeviceArray`.
            stream: On a GPU, the CUDA stream to run on, or its handle. It must outlive the outputs.
                With `device_outputs` the call may then return before its work has ended, so the
                inputs must be changed or freed only in that stream's order.
        """
        if call := prepare(self._native, inputs, stream, device_outputs):
            return by_name(self._native.run_on_device(call, terms(memory_limit)))
        return by_name(self._native.run(lend(inputs), terms(memory_limit)))

    def profile(self, inputs: Mapping[str, object]) -> Profile:
        """Run the model once to warm up, and again to see where the time goes.

        Inputs that are on a GPU are first copied to the host, so the profile shows their upload.
        """
        call = prepare(self._native, inputs, None, False)
        return Profile(self._native.profile(on_host(call) if call else lend(inputs), terms(None)))

    def release_memory(self) -> None:
        """Free the working memory that is kept between calls. The next call allocates it again."""
        self._native.release_memory()

    def carry(self, pairs: Mapping[str, str]) -> State:
        """Start a sequence of calls in which outputs feed the next call's inputs.

        `pairs` maps the name of each such output to that of its input. The values stay on the
        device, and one that grows by concatenation, as a key/value cache does, grows in place.
        """
        if not isinstance(pairs, Mapping) or not all(
            isinstance(name, str) for pair in pairs.items() for name in pair
        ):
            raise InputError("carry takes a dict from names of outputs to names of inputs")
        return State(self._native.carry(list(pairs.items())))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.tfx` file, with the options that affect results, and any GPU kernels.

        If this fails, an existing file is left as it was.
        """
        self._native.save(as_path(path))

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self._native.to_bytes(), *self._place)

    def __repr__(self) -> str:
        return f"<tenfuse.Module on {self.device} {signature(self.inputs, self.outputs)}>"


class State:
    """A module with values that it carries between calls, made by `Module.carry`.

    A call that raises leaves the state as it was, unless the exception has `applied` set, as it
    does when Ctrl-C comes too late to stop the call. Its `result` is then what the call would have
    returned. Calls from several threads take turns.
    """

    def __init__(self, native: _native.State, /) -> None:
        self._native = native
        self._module = native.module

    def run(
        self,
        inputs: Mapping[str, object],
        *,
        memory_limit: int | None = None,
        device_outputs: bool = False,
        stream: object = None,
    ) -> dict[str, Any]:
        """Run the model, and return the outputs that are not carried.

        The first call gives the carried inputs. Later calls leave them out, or give one to start
        it afresh. The arguments are those of `Module.run`, but the call always waits for its work.
        """
        receipt: list[Any] = []
        try:
            if call := prepare(self._module, inputs, stream, device_outputs):
                self._native.run_on_device(call, terms(memory_limit), receipt)
            else:
                self._native.run(lend(inputs), terms(memory_limit), receipt)
            return by_name(receipt[0])
        except BaseException as error:
            mark_applied(error, receipt, by_name)
            raise

    def get(self, name: str, /) -> Array:
        """Copy what the next call would take for the carried input with this name."""
        if not isinstance(name, str):
            raise InputError(f"an input's name must be a str, not {kind(name)}")
        return receive(self._native.get(name))

    def fork(self) -> State:
        """Make a state with copies of the carried values, which goes on independently."""
        return State(self._native.fork())

    def truncate(self, length: int) -> None:
        """Keep the first `length` positions of each carried value, along the axis that grows.

        If a value is shorter than that, or does not grow, this raises and changes nothing.
        """
        if not is_within(length, 0, sys.maxsize):
            raise InputError(f"the length must be an integer that is not negative, not {length!r}")
        self._native.truncate(int(length))

    def reset(self) -> None:
        """Forget the carried values, so that the next call must give them again."""
        self._native.reset()


class Profile:
    """Where one call's time went, made by `Module.profile`. Printing it gives a table."""

    def __init__(self, native: _native.Profile, /) -> None:
        self._native = native

    def group_by(self, by: Literal["kind", "operator", "module"]) -> Profile:
        """The same call, with its rows added up by kind of kernel, operator or module."""
        if not isinstance(by, str):
            raise InputError(f"by must be 'kind', 'operator' or 'module', not {by!r}")
        return Profile(self._native.group_by(by))

    def to_json(self) -> str:
        """An object with `wall_us`, `peak_bytes`, `weight_bytes`, `limits` and `rows`."""
        return self._native.to_json()

    def to_csv(self) -> str:
        """The rows, under a header."""
        return self._native.to_csv()

    def to_trace(self) -> str:
        """A timeline that Perfetto opens."""
        return self._native.to_trace()

    def __repr__(self) -> str:
        return self._native.to_table()


def is_within(value: object, least: int, most: int) -> bool:
    return isinstance(value, Integral) and least <= int(value) <= most


def terms(memory_limit: int | None, token: _native.Token | None = None) -> _native._Terms:
    """Whether a call is on the main thread, the bytes that it may take, and what may stop it."""
    if memory_limit is not None and not is_within(memory_limit, 0, sys.maxsize):
        raise InputError(f"memory_limit must be a number of bytes or None, not {memory_limit!r}")
    on_main_thread = threading.get_ident() == threading.main_thread().ident
    return on_main_thread, sys.maxsize if memory_limit is None else int(memory_limit), token


def by_name(outputs: Iterable[tuple[str, _native.Output | _native.Resident]]) -> dict[str, Any]:
    return {name: wrap(output) for name, output in outputs}


def mark_applied(error: BaseException, receipt: list[T], convert: Callable[[T], object]) -> None:
    """Make an exception say so if the call that it cut short has changed a state all the same.

    Such a call adds its result to `receipt`, or None if it could not make one. The `try` must be
    in the public method itself, since a signal's handler may raise on entry to any function.
    """
    if not receipt:
        return
    vars(error).update(applied=True, result=None)
    message = "the call has been applied, so do not repeat it; its result is this error's `result`"
    if isinstance(error, KeyboardInterrupt) and not error.args:
        error.args = (message,)
    else:
        # This is `add_note`, which Python 3.10 lacks.
        vars(error).setdefault("__notes__", []).append(message)
    if receipt[0] is not None:
        with suppress(Error):
            vars(error)["result"] = convert(receipt[0])
