"""Small models with seeded inputs, described briefly and built only when they are run."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper, parser

from common import MODEL_TOLERANCE, Tensors

MICROSOFT = "com.microsoft"
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operand:
    """A tensor that each call is given, or that the model holds if it is `fixed`."""

    shape: Shape
    draw: Callable[[np.random.Generator], NDArray[Any]]
    fixed: bool = False
    symbols: tuple[str | None, ...] = ()

    def held(self) -> Operand:
        return replace(self, fixed=True)

    def given(self) -> Operand:
        return replace(self, fixed=False)

    def named(self, *symbols: str | None) -> Operand:
        """The same input, with symbols for the sizes of its first axes."""
        return replace(self, symbols=symbols)

    def then(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> Operand:
        return replace(self, draw=lambda rng: change(self.draw(rng)))


def floats(*shape: int) -> Operand:
    return Operand(shape, lambda rng: rng.standard_normal(shape, np.float32))


def between(low: float, high: float, *shape: int) -> Operand:
    return Operand(shape, lambda rng: rng.random(shape, np.float32) * (high - low) + low)


def integers(low: int, end: int, *shape: int, dtype: Any = np.int64) -> Operand:
    return Operand(shape, lambda rng: rng.integers(low, end, shape, dtype))


def truths(*shape: int, share: float = 0.5) -> Operand:
    return Operand(shape, lambda rng: rng.random(shape, np.float32) < share)


def weights(*shape: int) -> Operand:
    """Held, and small enough to keep a product near 1."""
    scale = (prod(shape) / max(shape[0], shape[-1])) ** -0.5
    return floats(*shape).then(lambda x: x * scale).held()


def constant(value: Any, dtype: Any = None) -> Operand:
    """Held. Python's floats become float32."""
    array = np.array(value, dtype)
    if dtype is None and array.dtype == np.float64:
        array = array.astype(np.float32)
    return Operand(array.shape, lambda _: array, fixed=True)


def boxes(count: int, side: float) -> Operand:
    """Pairs of corners in a square picture, each box up to a fifth of its side."""

    def draw(rng: np.random.Generator) -> NDArray[Any]:
        low, extent = rng.random((2, count, 2), np.float32) * side
        return np.hstack([0.8 * low, 0.8 * low + 0.2 * extent + 2])

    return Operand((count, 4), draw)


def as_operand(value: Any) -> Operand:
    return value if isinstance(value, Operand) else constant(value)


@dataclass(frozen=True)
class Case:
    """The nodes of a model, whose outputs are the values with names that start with `y`."""

    name: str
    nodes: tuple[onnx.NodeProto, ...]
    operands: Mapping[str, Operand]
    # ONNX Runtime has no kernels for several operators in their next version.
    opset: int = 21
    # What ONNX Runtime runs, where it lacks the operator.
    spelled: str | None = None
    # The error allowed in norm. With none, floats get the usual one and integers must be equal.
    tolerance: float | None = None
    # Whether only the mean and the deviation of the results can be compared.
    random: bool = False

    def but(self, **changes: Any) -> Case:
        return replace(self, **changes)

    def label(self) -> str:
        shapes = ["x".join(map(str, x.shape)) for x in self.operands.values() if prod(x.shape) > 8]
        return " ".join(shapes[:2])

    def allowed_error(self, dtype: np.dtype[Any]) -> float:
        return self.tolerance or (MODEL_TOLERANCE if dtype.kind == "f" else 0.0)

    def build(self) -> tuple[bytes, bytes, Tensors]:
        """Our model, the peer's, and their inputs."""
        rng = np.random.default_rng(0)
        arrays = {name: np.asarray(x.draw(rng), order="C") for name, x in self.operands.items()}
        ours = self._model(self.nodes, self.opset, arrays)
        theirs = self._model(parsed(self.spelled), 26, arrays) if self.spelled else ours
        return (
            ours,
            theirs,
            {name: x for name, x in arrays.items() if not self.operands[name].fixed},
        )

    def _model(self, nodes: tuple[onnx.NodeProto, ...], opset: int, arrays: Tensors) -> bytes:
        inputs, held = [], []
        for name, array in arrays.items():
            operand = self.operands[name]
            if operand.fixed:
                held.append(numpy_helper.from_array(array, name))
                continue
            symbols = dict(enumerate(operand.symbols))
            shape = [symbols.get(axis) or size for axis, size in enumerate(array.shape)]
            dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
            inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        names = [name for node in nodes for name in node.output if name.startswith("y")]
        outputs = [helper.make_empty_tensor_value_info(name) for name in names]
        graph = helper.make_graph(nodes, "case", inputs, outputs, held)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return bytes(model.SerializeToString())


def parsed(text: str) -> tuple[onnx.NodeProto, ...]:
    return tuple(parser.parse_graph(f"case () => () {{ {text} }}").node)


def written(name: str, text: str, **operands: Any) -> Case:
    """Nodes in ONNX's text syntax. An operand that is plain numbers is a constant."""
    return Case(name, parsed(text), {key: as_operand(x) for key, x in operands.items()})


def op(name: str, *operands: Any, results: int = 1, **attributes: Any) -> Case:
    """One node, whose name may start with a domain. An operand of None is left out."""
    domain, _, operator = name.rpartition(".")
    inputs = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    outputs = [f"y{i}" for i in range(results)]
    node = helper.make_node(operator, inputs, outputs, domain=domain, **attributes)
    named = {key: as_operand(x) for key, x in zip(inputs, operands, strict=True) if key}
    return Case(name, (node,), named)
