"""A part of a graph that tenfuse compiles and runs as one module."""

from __future__ import annotations

import json
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from .. import _native
from .._module import compile_options, terms
from .._tune import TuneOptions
from .frozen import Frozen, can_be_watched
from .gpu import as_gpu_tensor, borrow, first_gpu, stream_on, with_room
from .layout import NAMES, Order, as_tensor, inverse, lend, order_of
from .serialize import Writer, is_size, number_type, value_of

_CHANNELS_LAST = (0, 2, 3, 1)
_TEAM = _native.Team.of(torch._C.__file__)


def _unless_plain(order: Order | None) -> Order | None:
    return None if order is None or list(order) == sorted(order) else order


def _order(value: Any) -> Order | None:
    return _unless_plain(order_of(value)) if isinstance(value, torch.Tensor) else None


@dataclass(frozen=True)
class _Result:
    """How an output becomes what the traced graph gave."""

    order: Order | None
    axes: Order | None
    strides: Order | None
    has_gaps: bool
    is_complex: bool
    is_number: bool
    is_on_gpu: bool

    @classmethod
    def of(cls, value: Any, order: Order | None) -> _Result:
        """It has the traced strides, unless an order is given."""
        if not isinstance(value, torch.Tensor):
            return cls(None, None, None, False, False, True, False)
        is_exact = order is None and all(
            isinstance(x, int) for x in (*value.shape, *value.stride())
        )
        has_gaps, order = is_exact and order_of(value) is None, order or _order(value)
        # The order alone does not decide the stride of an axis of size 1.
        strides = value.stride() if is_exact and (has_gaps or 1 in value.shape) else None
        axes = order and inverse(order)
        return cls(order, axes, strides, has_gaps, value.is_complex(), False, value.is_cuda)

    def take(self, output: _native.Output | _native.Resident, stream: int) -> Any:
        view = self.axes, None if self.has_gaps else self.strides, self.is_complex
        if not isinstance(output, _native.Resident):
            tensor = as_tensor(output, *view)
        elif self.is_on_gpu:
            tensor = as_gpu_tensor(output, stream, *view)
        else:
            tensor = as_tensor(output.to_host(), *view)
        if self.has_gaps:
            whole = tensor.new_empty_strided(tensor.shape, self.strides, device=tensor.device)
            return whole.copy_(tensor)
        return tensor.item() if self.is_number else tensor


class Region:
    """Compiles in its first call, for the layouts that its arguments then have.

    Args:
        frozen: The inputs that may be taken for constants. Each set of them is compiled for itself.
        unseen: The outputs that only tenfuse will read, and so may have any layout.
        tune: Whether to tune for the sizes of the call that compiles.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        nodes: Sequence[Node],
        outputs: Sequence[Node],
        frozen: Collection[Node],
        unseen: Collection[Node],
        *,
        tune: bool,
    ) -> None:
        self._tune = tune
        self.__name__ = "tenfuse"
        self._inputs, self._nodes, self._outputs = inputs, nodes, outputs
        self._frozen = [at for at, node in enumerate(inputs) if node in frozen]
        convolves = any("convolution" in str(node.target) for node in nodes)
        self._results = [
            _Result.of(value, _CHANNELS_LAST if convolves and free and value.ndim == 4 else None)
            for value, free in ((value_of(node), node in unseen) for node in outputs)
        ]
        self._gpu = first_gpu(map(value_of, (*inputs, *nodes)))
        self._traced_orders = [_order(value_of(node)) for node in inputs]
        self._imported: tuple[list[str], _native.Graph] | None = None
        self._modules: dict[tuple[int, ...], _Compiled] = {}

    def refusals(self) -> dict[str, str]:
        """The nodes that cannot be imported, by name, each with the reason."""
        names, graph = self._import(self._traced_orders, {})
        if isinstance(graph, list):
            return dict(graph)
        self._imported = names, graph
        return {}

    def _import(
        self, orders: Sequence[Order | None], constants: dict[int, Any]
    ) -> tuple[list[str], _native.Graph | list[tuple[str, str]]]:
        writer = Writer()
        names = [writer.input(x, order) for x, order in zip(self._inputs, orders, strict=True)]
        for node in self._nodes:
            writer.node(node)
        for node, result in zip(self._outputs, self._results, strict=True):
            writer.output(node, result.order)
        given = [lend(names[at], tensor, orders[at]) for at, tensor in constants.items()]
        return names, _native.aten_graph(json.dumps(writer.graph), given)

    def __call__(self, *args: Any) -> list[Any]:
        stream = stream_on(self._gpu) if self._gpu else 0
        compiled = self._modules.get(tuple([id(args[at]) for at in self._frozen]))
        if compiled is None or compiled.frozen.have_moved(args):
            compiled = self._compile(args)
        elif changed := compiled.frozen.changed(args):
            # What has changed once, as a cache does, is no constant.
            self._thaw(changed)
            compiled = self._compile(args)
        outputs = compiled.run(args, stream)
        return [each.take(x, stream) for each, (_, x) in zip(self._results, outputs, strict=True)]

    def _thaw(self, positions: Collection[int]) -> None:
        self._frozen = [at for at in self._frozen if at not in positions]
        self._modules.clear()

    def _compile(self, args: Sequence[Any]) -> _Compiled:
        if unwatched := [at for at in self._frozen if not can_be_watched(args[at])]:
            self._thaw(unwatched)
        orders, constants = list(map(_order, args)), {at: args[at] for at in self._frozen}
        key = tuple(map(id, constants.values()))
        self._modules.pop(key, None)
        frozen = Frozen(constants, partial(_forget, weakref.ref(self), key))
        graph: _native.Graph | list[tuple[str, str]]
        if self._imported is not None and orders == self._traced_orders and not constants:
            names, graph = self._imported
        else:
            names, graph = self._import(orders, constants)
        if isinstance(graph, list):
            raise RuntimeError(f"tenfuse cannot compile node '{graph[0][0]}': {graph[0][1]}")
        slots = [
            _Slot.of(at, names[at], value_of(node), orders[at])
            for at, node in enumerate(self._inputs)
            if at not in constants
        ]
        tune = TuneOptions(sizes=_sizes(graph, slots, args)) if self._tune else False
        compiled = self._modules[key] = _Compiled(graph, slots, frozen, self._gpu, tune)
        return compiled


def _forget(region: weakref.ref[Region], key: tuple[int, ...], _: object) -> None:
    if (alive := region()) is not None:
        alive._modules.pop(key, None)


@dataclass(frozen=True)
class _Slot:
    """An argument that each call passes on."""

    position: int
    name: str
    order: Order | None
    number: Any
    """For a number, the type that it is passed in. That is u8 for a size."""
    is_on_gpu: bool = False

    @classmethod
    def of(cls, position: int, name: str, value: Any, order: Order | None) -> _Slot:
        if isinstance(value, torch.Tensor):
            return cls(position, name, order, None, value.is_cuda)
        dtype = torch.uint8 if is_size(value) else number_type(value)
        return cls(position, name, None, dtype)

    def shape(self, args: Sequence[Any]) -> Sequence[int]:
        """The shape that it is passed in."""
        value = args[self.position]
        if self.number is None:
            return [value.shape[axis] for axis in self.order or range(value.ndim)]
        return (value, 0) if self.number is torch.uint8 else ()

    def lend(self, value: Any) -> _native._Given:
        if self.number is None:
            return lend(self.name, value, self.order)
        if self.number is torch.uint8:
            array = np.empty((value, 0), np.uint8)
        else:
            array = torch.tensor(value, dtype=self.number, device="cpu").numpy()
        return self.name, NAMES[self.number], array.shape, array


def _sizes(graph: _native.Graph, slots: list[_Slot], args: Sequence[Any]) -> dict[str, int]:
    """The values that a call gives the graph's symbolic sizes."""
    declared = {name: shape for name, _, shape, _ in graph.ports()[0]}
    # The declared shape of a complex tensor has a further axis, of length 2.
    pairs = (x for slot in slots for x in zip(declared[slot.name], slot.shape(args), strict=False))
    return {name: size for name, size in pairs if isinstance(name, str) and name.isidentifier()}


class _Compiled:
    def __init__(
        self,
        graph: _native.Graph,
        slots: list[_Slot],
        frozen: Frozen,
        gpu: str | None,
        tune: bool | TuneOptions,
    ) -> None:
        self.frozen = frozen
        self._on_host = [slot for slot in slots if not slot.is_on_gpu]
        self._on_gpu = [slot for slot in slots if slot.is_on_gpu]
        self._draws = any(port[0] == _native.DRAW for port in graph.ports()[0])
        self._team = None if gpu else _TEAM
        options = compile_options(gpu or "cpu", torch.get_num_threads(), None, tune=tune)
        if gpu:
            self._module = with_room(lambda: graph.compile(options))
        else:
            self._module = _TEAM.compile(graph, options) if _TEAM else graph.compile(options)

    def run(
        self, args: Sequence[Any], stream: int
    ) -> Sequence[tuple[str, _native.Output | _native.Resident]]:
        """The stream is 0 on the CPU."""
        module, given = self._module, [slot.lend(args[slot.position]) for slot in self._on_host]
        if self._draws:
            seed = torch.randint(2**62, (), device="cpu")
            given.append((_native.DRAW, "i64", (), seed.numpy()))
        if stream:
            lent = [
                (x.name, borrow(module, x.name, args[x.position], x.order)) for x in self._on_gpu
            ]
            return with_room(lambda: module.run_on_device((given, lent, stream, True), terms(None)))
        if self._team is None:
            return module.run(given, terms(None))
        return self._team.run(module, given, terms(None))
