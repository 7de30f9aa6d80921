"""The operators of the standard domain, at the opsets and types at which ONNX Runtime has them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from .values import DType

#: The element types that NumPy can hand to both engines. Hints reach the others through casts.
TYPES: dict[str, DType] = {
    "float": np.dtype("float32"),
    "double": np.dtype("float64"),
    **{name: np.dtype(name) for name in ["float16", "bool"]},
    **{f"{u}int{bits}": np.dtype(f"{u}int{bits}") for u in ["", "u"] for bits in [8, 16, 32, 64]},
}
#: Operators on text and images, copies between devices, and one that ONNX Runtime fails to expand.
LEFT_OUT = ("String", "Regex", "TfIdf", "ImageDecoder", "Memcpy", "SwiGLU")


@dataclass(frozen=True)
class Port:
    name: str
    #: The name of a type constraint, or a type.
    constraint: str
    is_optional: bool


@dataclass(frozen=True)
class Schema:
    name: str
    version: int
    inputs: list[Port]
    outputs: list[Port]
    #: The kind of each attribute, and whether it is required.
    attributes: dict[str, tuple[int, bool]]
    types: dict[str, list[DType]]


def element(spelling: str) -> DType | None:
    """The element type of one such as `seq(tensor(float))`."""
    return TYPES.get(spelling.rpartition("(")[2].rstrip(")"))


def _port(formal: Any) -> Port:
    constraint = formal.type_str if hasattr(formal, "type_str") else formal.typeStr
    return Port(formal.name, constraint, formal.option.name == "Optional")


def _schema(source: Any, kernels: list[Any]) -> Schema:
    inputs, outputs = [_port(x) for x in source.inputs], [_port(x) for x in source.outputs]
    allowed = {x.constraint: [x.constraint] for x in inputs + outputs}
    allowed |= {x.type_param_str: x.allowed_type_strs for x in source.type_constraints}
    types = {}
    for constraint, spellings in allowed.items():
        have = {element(x) for k in kernels for x in k.type_constraints.get(constraint, spellings)}
        # Without a kernel for f16, ONNX Runtime casts to f32 and back.
        have |= {TYPES["float16"]} if TYPES["float"] in have else set()
        both = {element(x) for x in spellings if not kernels or element(x) in have}
        types[constraint] = [dtype for dtype in TYPES.values() if dtype in both]
    attributes = {name: (int(x.type), x.required) for name, x in sorted(source.attributes.items())}
    return Schema(source.name, source.since_version, inputs, outputs, attributes, types)


def _by_opset() -> dict[int, dict[str, Schema]]:
    kernels = defaultdict(list)
    for kernel in runtime.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and kernel.domain == "":
            kernels[kernel.op_name].append(kernel)
    # ONNX Runtime's schemas add the experimental operators, which the standard has dropped.
    own = [x for x in runtime.get_all_operator_schema() if x.domain == ""]
    known = {(x.name, x.since_version): x for x in own}
    for x in onnx.defs.get_all_schemas_with_history():
        if x.domain == "" and (x.name, x.since_version) in known:
            known[x.name, x.since_version] = x
    table: dict[int, dict[str, Schema]] = {}
    current: dict[str, Schema] = {}
    for opset in range(1, max(x.since_version for x in own) + 1):
        for (name, since), source in sorted(known.items()):
            if since != opset or name.startswith(LEFT_OUT):
                continue
            spans = [(k, *k.version_range) for k in kernels[name]]
            fitting = [k for k, low, high in spans if since == low or low < since <= high < 1000]
            expands = any(
                getattr(source, f"has_{kind}function", False) for kind in ["", "context_dependent_"]
            )
            current.pop(name, None)
            if not source.deprecated and (fitting or expands or name == "Constant"):
                current[name] = _schema(source, fitting)
        table[opset] = dict(sorted(current.items()))
    return table


BY_OPSET = _by_opset()


def _versions() -> dict[str, dict[int, list[int]]]:
    table: dict[str, dict[int, list[int]]] = {}
    for opset, schemas in BY_OPSET.items():
        for name, schema in schemas.items():
            table.setdefault(name, {}).setdefault(schema.version, []).append(opset)
    return dict(sorted(table.items()))


#: For each version of each operator, the opsets in which it is the current one.
OPERATORS = _versions()
