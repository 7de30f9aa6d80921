"""Gradients, and training."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from numbers import Real

from . import _native
from ._arrays import Array, kind, lend
from ._errors import InputError
from ._graph import Graph, Port, Source, as_path, load, ports
from ._module import Profile, by_name, compile_options, is_within, mark_applied, terms
from .optim import SGD, Adam, Optimizer


def grad(
    graph: Graph | Source, of: str, wrt: str | Iterable[str], *, cotangent: str | None = None
) -> Graph:
    """Give a graph one more output, "d{of}_d{name}", for each input or weight that `wrt` names.

    A name that is an integer, or that `of` does not depend on, gets zeros. The result can be
    differentiated again.

    Args:
        graph: A graph, or anything that `load` takes.
        of: The output to differentiate. It is summed unless it is a scalar.
        wrt: The names of inputs and weights.
        cotangent: The name for a new input, of the type of `of`, that weighs its elements. The
            results are then vector-Jacobian products.
    """
    _check_name("of", of)
    if cotangent is not None:
        _check_name("cotangent", cotangent)
    return Graph(_as_graph(graph)._native.grad(of, _names("wrt", wrt), cotangent))


class Trainer:
    """A model that is being trained. Each step is one call of one compiled program.

    The parameters and the optimiser's state stay on the device and are updated in place. The graph
    and any `nn` module that it came from keep their weights; `weights` and `graph` give the new
    ones.

    A step that raises changes nothing, unless the exception has `applied` set, as it does when
    Ctrl-C comes too late to stop the step. Its `result` is then what the step would have returned.

    Args:
        graph: A graph with the loss among its outputs, or anything that `load` takes.
        optimizer: One of `tenfuse.optim`.
        loss: The output to make smaller. It is summed unless it is a scalar. It may be left out if
            there is only one output, or one is called "loss".
        parameters: The weights to train. The default is all that are trainable. A name that
            ends in "*" stands for all that start with the rest, buffers aside. A weight that an
            exporter folded, as by transposing it, also answers to its original name.
        frozen: Weights to leave as they are. A batch norm whose running statistics are among them
            keeps normalising by those.
        clip_norm: Scales the gradients, taken as one vector, down to at most this length.
        clip_value: Limits each of their elements to this magnitude first.
        training: Whether dropout drops, and batch norm uses and records the batch's statistics.
        seed: Seeds dropout.
        target: As for `compile`.
        threads: As for `compile`.
        opt_level: As for `compile`.
    """

    def __init__(
        self,
        graph: Graph | Source,
        optimizer: Optimizer,
        loss: str | None = None,
        *,
        parameters: str | Iterable[str] | None = None,
        frozen: str | Iterable[str] = (),
        clip_norm: float | None = None,
        clip_value: float | None = None,
        training: bool = True,
        seed: int = 0,
        target: str = "auto",
        threads: int | None = None,
        opt_level: int | None = None,
    ) -> None:
        if not isinstance(optimizer, (SGD, Adam)):
            raise InputError(f"the optimizer must be one of tenfuse.optim, not {kind(optimizer)}")
        if not is_within(seed, 0, 2**64 - 1):
            raise InputError(f"the seed must be an integer from 0 to below 2**64, not {seed!r}")
        settings = {
            "parameters": None if parameters is None else _names("parameters", parameters),
            "frozen": _names("frozen", frozen),
            "clip_norm": _number("clip_norm", clip_norm),
            "clip_value": _number("clip_value", clip_value),
            "training": bool(training),
            "seed": seed,
        }
        graph = _as_graph(graph)
        if loss is None:
            loss = graph.outputs[0].name if len(graph.outputs) == 1 else "loss"
        _check_name("loss", loss)
        options = compile_options(target, threads, opt_level)
        self._native = _native.Trainer(graph._native, loss, optimizer, settings, options)

    @property
    def steps(self) -> int:
        """How many steps it has taken."""
        return self._native.steps()

    @property
    def device(self) -> str:
        """Where it runs, such as "cpu" or "cuda:0"."""
        return self._native.device()

    @property
    def parameters(self) -> tuple[Port, ...]:
        """The weights that the optimiser changes."""
        return ports(self._native.parameters())

    def step(
        self,
        inputs: Mapping[str, object],
        *,
        lr: float | None = None,
        memory_limit: int | None = None,
    ) -> dict[str, Array]:
        """Take a step on a batch, and return the model's outputs from before the update.

        `lr` is a learning rate for this step alone. `memory_limit` is as in `Module.run`.
        """
        receipt: list[list[tuple[str, _native.Output]]] = []
        try:
            self._native.step(lend(inputs), _number("lr", lr), terms(memory_limit), receipt)
            return by_name(receipt[0])
        except BaseException as error:
            mark_applied(error, receipt, by_name)
            raise

    def profile(self, inputs: Mapping[str, object]) -> Profile:
        """Take a step, and show where its time went."""
        receipt: list[_native.Profile] = []
        try:
            self._native.profile(lend(inputs), receipt)
            return Profile(receipt[0])
        except BaseException as error:
            mark_applied(error, receipt, Profile)
            raise

    def weights(self) -> dict[str, Array]:
        """Copy the parameters, the running statistics and whatever else a checkpoint changed."""
        return by_name(self._native.weights())

    def graph(self) -> Graph:
        """Make the model again, with its weights as they are now."""
        return Graph(self._native.graph())

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Write a `.safetensors` file to resume from. If that fails, an existing one is intact."""
        self._native.save_checkpoint(as_path(path))

    def load_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Go on from a checkpoint of the same model, optimiser and parameters, if it is intact."""
        self._native.load_checkpoint(as_path(path))

    def __repr__(self) -> str:
        return f"<tenfuse.Trainer on {self.device}, after {self.steps} steps>"


def _as_graph(graph: Graph | Source) -> Graph:
    return graph if isinstance(graph, Graph) else load(graph)


def _check_name(role: str, name: object) -> None:
    if not isinstance(name, str):
        raise InputError(f"{role} must be a name, not {kind(name)}")


def _names(role: str, names: str | Iterable[str]) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in listed:
        _check_name(f"each of {role}", name)
    return [str(name) for name in listed]


def _number(role: str, value: object) -> float | None:
    if value is not None and not isinstance(value, Real):
        raise InputError(f"{role} must be a number or None, not {kind(value)}")
    return None if value is None else float(value)
