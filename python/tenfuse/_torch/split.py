"""Dividing a graph between tenfuse and PyTorch.

Nodes go in stages, which alternate: tenfuse compiles the even ones, and PyTorch runs the odd ones.
A view that leaves a stage is taken by PyTorch, from the tensor that it views. So results alias each
other and the inputs, and have the strides, that they would have in eager mode.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from .. import _native
from .gpu import first_gpu, is_usable
from .layout import NAMES, in_order, order_of
from .region import Region
from .serialize import NUMBERS, is_part, target_name, value_of

_SCATTERS = {f"aten.{x}_scatter" for x in ("slice", "select", "diagonal", "as_strided")}


@dataclass(frozen=True, kw_only=True)
class Roles:
    """What is known of a graph's inputs and outputs."""

    frozen: Collection[int] = ()
    """The positions of the inputs that never change."""
    seen: int | None = None
    """How many outputs the caller sees. The rest are kept for the backward pass."""
    is_backward: bool = False


def _fault(value: Any, gpu: str | None) -> str | None:
    for leaf in tree_leaves(value):
        if isinstance(leaf, torch.Tensor):
            if leaf.device.type != "cpu" and str(leaf.device) != gpu:
                return f"a tensor is on {leaf.device}" + (f", and others on {gpu}" if gpu else "")
            if gpu and leaf.is_cuda and not is_usable(gpu):
                return f"{gpu} is not usable, and `tenfuse targets` says why"
            if leaf.layout != torch.strided or leaf.dtype not in NAMES:
                return f"{leaf.dtype if leaf.dtype not in NAMES else leaf.layout} is not supported"
        elif not (leaf is None or isinstance(leaf, (*NUMBERS, GraphModule))):
            return f"{type(leaf).__name__} is not supported"
    return None


def _refusal(node: Node, gpu: str | None) -> str | None:
    """Why a node cannot be compiled, as far as that can be told without trying."""
    if not _native.aten_knows(target_name(node.target)):
        return "the operator is not supported"
    faults = (_fault(value_of(x), gpu) for x in (node, *node.all_input_nodes))
    return next(filter(None, faults), None)


def _is_replayed(node: Node) -> bool:
    """Whether PyTorch can make a value at no cost from its operands, as it can a view or a size."""
    if node.op != "call_function":
        return False
    if is_part(node):
        return _is_replayed(node.args[0])
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target.is_view) or node.target is torch.ops.aten._unsafe_view.default
    return isinstance(value_of(node), NUMBERS)


def _reading_storage(node: Node) -> list[Node]:
    """The nodes that PyTorch must run, if this one reads an input's storage by strides.

    A region sees an input's elements but not its storage, and its offset may differ in each call.
    """
    if not target_name(node.target).startswith("aten.as_strided"):
        return []
    nodes, source = [node], node.args[0]
    # A scatter copies the whole storage, with the operand's place in it.
    while (is_free := _is_replayed(source)) or target_name(source.target) in _SCATTERS:
        nodes += [] if is_free else [source]
        source = source.args[0]
    if source.op != "placeholder":
        return []
    given = dict(zip((x.name for x in node.target._schema.arguments), node.args, strict=False))
    offset, value = (given | node.kwargs).get("storage_offset"), value_of(source)
    is_only_view = nodes == [node] and _is_replayed(node)
    return nodes if is_only_view or offset is not None or order_of(value) is None else []


class Split:
    """A graph in which each node has been given to tenfuse or to PyTorch."""

    def __init__(self, module: GraphModule, roles: Roles, tune: bool) -> None:
        self._module, self._roles, self._tune = module, roles, tune
        self._nodes = [node for node in module.graph.nodes if node.op == "call_function"]
        self._output = module.graph.output_node()
        by_name = {node.name: node for node in self._nodes}
        gpu = first_gpu(map(value_of, self._nodes))
        self._refused = {
            x: why for x in self._nodes if not is_part(x) and (why := _refusal(x, gpu))
        }
        for node in self._nodes:
            self._refused |= dict.fromkeys(_reading_storage(node), "it reads an input's storage")
        while True:
            self._plan()
            regions = (region for region, *_ in self._regions.values())
            more = {by_name[x]: why for each in regions for x, why in each.refusals().items()}
            if not more:
                break
            self._refused |= more

    @property
    def refused(self) -> dict[str, str]:
        """The operators that PyTorch runs, each with a reason. Views are free, and left out."""
        counted = ((x, why) for x, why in self._refused.items() if not _is_replayed(x))
        return {target_name(node.target): reason for node, reason in counted}

    def _plan(self) -> None:
        stages: dict[Node, int] = {}
        for node in self._nodes:
            stage = max((stages.get(x, 0) for x in node.all_input_nodes), default=0)
            stages[node] = stage if is_part(node) else stage + (stage + (node in self._refused)) % 2
        self._stages = stages

        # From the outputs back: the values that PyTorch holds, and those that each region computes.
        self._outside: set[Node] = set(self._output.all_input_nodes)
        self._touched: set[Node] = set()
        inside: set[Node] = set()
        for node in reversed(self._nodes):
            is_eager, operands = stages[node] % 2 == 1, node.all_input_nodes
            if is_eager or (node in self._outside and _is_replayed(node)):
                self._outside.update([node, *operands])
                self._touched.update(operands)
            elif node in self._outside or (node.is_impure() and value_of(node) is None):
                inside.add(node)
            if node in inside:
                inside.update(x for x in operands if stages.get(x) == stages[node])
                self._outside.update(x for x in operands if stages.get(x) != stages[node])

        placeholders = self._module.graph.find_nodes(op="placeholder")
        frozen = {placeholders[at] for at in self._roles.frozen}
        frozen.update(self._module.graph.find_nodes(op="get_attr"))
        results, seen = tree_leaves(self._output.args), self._roles.seen
        unseen = set() if seen is None else {*results[seen:]} - {*results[:seen]} - self._touched
        unseen = {x for x in unseen if x is not None and isinstance(value_of(x), torch.Tensor)}
        self._regions: dict[int, tuple[Region, list[Node], list[Node]]] = {}
        for stage in sorted({stages[node] for node in inside}):
            nodes = [x for x in self._nodes if x in inside and stages[x] == stage]
            inputs = _distinct(
                x
                for node in nodes
                for x in node.all_input_nodes
                if stages.get(x) != stage and isinstance(value_of(x), (torch.Tensor, *NUMBERS))
            )
            outputs = [x for x in nodes if x in self._outside and not _is_replayed(x)]
            outputs = [x for x in outputs if value_of(x) is not None]
            region = Region(inputs, nodes, outputs, frozen, unseen, tune=self._tune)
            self._regions[stage] = region, inputs, outputs

    def module(self) -> GraphModule:
        """The graph with a call in place of each region."""
        graph, copies = Graph(), dict[Node, Any]()
        for node in self._module.graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                copies[node] = graph.node_copy(node)
        for node in self._touched if self._roles.is_backward else ():
            # The forward pass may have saved it in a layout of its own.
            value = value_of(node) if node.op == "placeholder" else None
            if isinstance(value, torch.Tensor) and value.ndim == 4 and (order := order_of(value)):
                copies[node] = graph.call_function(in_order, (copies[node], order))
        for stage in range(max(self._stages.values(), default=0) + 1):
            if stage in self._regions:
                region, inputs, outputs = self._regions[stage]
                call = graph.call_function(region, tuple(copies[x] for x in inputs))
                for at, node in enumerate(outputs):
                    copies[node] = graph.call_function(operator.getitem, (call, at))
            for node in self._nodes:
                if self._stages[node] == stage and node in self._outside and node not in copies:
                    is_run = stage % 2 == 1 or _is_replayed(node)
                    copies[node] = graph.node_copy(node, copies.__getitem__) if is_run else None
        graph.node_copy(self._output, copies.__getitem__)
        return GraphModule(self._module, graph)


def _distinct(nodes: Iterable[Node]) -> list[Node]:
    return list(dict.fromkeys(nodes))
