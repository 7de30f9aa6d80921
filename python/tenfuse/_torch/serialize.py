"""Writing FX nodes in the schema of a `.pt2` file, which is what the importer reads."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import sympy
import torch
from torch._export.serde.serialize import _TORCH_TO_SERIALIZE_DTYPE as DTYPE_CODES
from torch.fx import Node

from .layout import Order, inverse

Json: TypeAlias = dict[str, Any]
NONE: Json = {"as_none": True}
NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_STRIDED = 7


def target_name(target: Any) -> str:
    """Such as `aten.add` or `_operator.mul`."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target.overloadpacket)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', target)}"


def is_part(node: Node) -> bool:
    """Whether a node only picks one of another's results."""
    return node.target is operator.getitem


def value_of(node: Node) -> Any:
    """What tracing recorded of a node's result."""
    if "val" not in node.meta and node.op == "get_attr":
        return operator.attrgetter(node.target)(node.graph.owning_module)
    return node.meta.get("val")


@lru_cache(maxsize=4096)
def _text(expression: Any) -> str:
    return str(sympy.srepr(expression))


def _size(size: Any) -> Json:
    if isinstance(size, int) or size.node.expr.is_number:
        return {"as_int": size if isinstance(size, int) else int(size.node.expr)}
    return {"as_expr": {"expr_str": _text(size.node.expr)}}


def _meta(dtype: Any, sizes: Iterable[Any], strides: Iterable[Any] = (), offset: Any = 0) -> Json:
    return {
        "dtype": int(DTYPE_CODES.get(dtype, 0)),
        "sizes": list(map(_size, sizes)),
        "strides": list(map(_size, strides)),
        "storage_offset": _size(offset),
        "layout": _STRIDED,
    }


def _tensor(name: str) -> Json:
    return {"as_tensor": {"name": name}}


class Writer:
    """A graph under construction."""

    def __init__(self) -> None:
        self.graph: Json = {"inputs": [], "outputs": [], "nodes": [], "tensor_values": {}}

    def declare(self, name: str, value: Any) -> Json:
        """Record the type of a value, and give the argument that names it."""
        if not isinstance(value, torch.Tensor):
            return {"as_sym_int": {"as_name": name}}
        meta = _meta(value.dtype, value.shape, value.stride(), value.storage_offset())
        self.graph["tensor_values"][name] = meta
        return _tensor(name)

    def _emit(self, target: str, name: str, outputs: list[Json], **inputs: Json) -> None:
        named = [{"name": key, "arg": arg} for key, arg in inputs.items()]
        node = {"target": f"torch.ops.{target}", "name": name, "inputs": named, "outputs": outputs}
        self.graph["nodes"].append(node)

    def input(self, node: Node, order: Order | None) -> str:
        """Add an input, whose axes come in `order` if that is given, and return its name.

        A size comes as the length of an empty tensor, and another number as a tensor without axes.
        """
        value, raw = value_of(node), f"{node.name}.given"
        own = [self.declare(node.name, value)]
        if isinstance(value, torch.Tensor):
            if order is None:
                self.graph["inputs"] += own
                return str(node.name)
            meta = _meta(value.dtype, (value.shape[axis] for axis in order))
            dims = {"as_ints": inverse(order)}
            self._emit("aten.permute_copy", node.name, own, x=_tensor(raw), dims=dims)
        elif is_size(value):
            meta = _meta(torch.uint8, (value, 0))
            self._emit("aten.sym_size", node.name, own, x=_tensor(raw), dim={"as_int": 0})
        else:
            meta = _meta(number_type(value), ())
            self._emit("aten.item", node.name, own, x=_tensor(raw))
        self.graph["tensor_values"][raw] = meta
        self.graph["inputs"].append(_tensor(raw))
        return raw

    def output(self, node: Node, order: Order | None) -> None:
        """Add an output, whose axes go in `order` if that is given."""
        argument = self._argument(node)
        if order is not None:
            name, value = f"{node.name}.laid_out", value_of(node)
            self.graph["tensor_values"][name] = _meta(value.dtype, (value.shape[x] for x in order))
            self._emit("aten.permute", name, [_tensor(name)], x=argument, dims={"as_ints": order})
            argument = _tensor(name)
        self.graph["outputs"].append(argument)

    def node(self, node: Node) -> None:
        if is_part(node):
            return
        target, value = node.target, value_of(node)
        names: Sequence[str] = [""] * len(node.args)
        if isinstance(target, torch._ops.OpOverload):
            names = [argument.name for argument in target._schema.arguments]
        given = [*zip(names, node.args, strict=False), *node.kwargs.items()]
        if isinstance(value, (tuple, list)):
            outputs = [NONE] * len(value)
            for at in {user.args[1] for user in node.users if is_part(user) and user.users}:
                if value[at] is not None:
                    outputs[at] = self.declare(f"{node.name}.{at % len(value)}", value[at])
        else:
            outputs = [] if value is None else [self.declare(node.name, value)]
        is_op = isinstance(target, torch._ops.OperatorBase)
        stack = node.meta.get("nn_module_stack") or {}
        path = next(reversed(stack.values()))[0].partition(".")[2] if stack else ""
        self.graph["nodes"].append(
            {
                "target": ("torch.ops." if is_op else "") + target_name(target),
                "name": node.name,
                "inputs": [{"name": name, "arg": self._argument(x)} for name, x in given],
                "outputs": outputs,
                "metadata": {"nn_module_stack": f",{path},"},
            }
        )

    def _argument(self, value: Any) -> Json:
        match value:
            case Node():
                return self._reference(value)
            case None:
                return NONE
            case bool():
                return {"as_bool": value}
            case int() if -(2**63) <= value < 2**63:
                return {"as_int": value}
            case float():
                return {"as_float": value if math.isfinite(value) else str(value)}
            case str():
                return {"as_string": value}
            case torch.dtype():
                return {"as_scalar_type": int(DTYPE_CODES.get(value, 0))}
            case list() | tuple():
                return {"as_sym_ints": list(map(self._argument, value))}
        return {"as_operator": ""}

    def _reference(self, node: Node) -> Json:
        value, name = value_of(node), node.name
        if isinstance(value, torch.fx.GraphModule):
            return {"as_graph": {"graph": _subgraph(value)}}
        if value is None:
            return NONE
        if is_part(node) and name not in self.graph["tensor_values"] and not self._is_given(name):
            source, at = node.args
            name = f"{source.name}.{at % len(value_of(source))}"
        return (
            _tensor(name) if isinstance(value, torch.Tensor) else {"as_sym_int": {"as_name": name}}
        )

    def _is_given(self, name: str) -> bool:
        return f"{name}.given" in self.graph["tensor_values"]


def is_size(value: Any) -> bool:
    """Whether a traced number is an integer that is never negative."""
    if not isinstance(value, torch.SymInt):
        return False
    return bool(value.node.shape_env.bound_sympy(value.node.expr).lower >= 0)


def number_type(value: Any) -> Any:
    if isinstance(value, (torch.SymBool, bool)):
        return torch.bool
    return torch.int64 if isinstance(value, (torch.SymInt, int)) else torch.float64


def _subgraph(module: Any) -> Json:
    writer = Writer()
    for node in module.graph.nodes:
        if node.op == "placeholder":
            writer.graph["inputs"].append(writer.declare(node.name, value_of(node)))
        elif node.op == "call_function":
            writer.node(node)
        elif node.op == "output":
            results = node.args[0] if isinstance(node.args[0], (tuple, list)) else node.args
            writer.graph["outputs"] = list(map(writer._argument, results))
    return writer.graph
