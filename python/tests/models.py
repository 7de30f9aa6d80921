"""Small models, and the types of the fixtures that take them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

import tenfuse

Write = Callable[[str], Path]
Check = Callable[..., None]
Build = Callable[[str], tenfuse.Module]

DOUBLE = """
%x = input : f32[m, n]
%y = mul %x, 2
output %y
"""

COUNT = """
%limit = input : i64[]
%zero = constant 0 : i64[]
%start = constant true : bool[]
%counting = loop %start, %zero, %limit, step, carried=1 : i64[]
%y = result %counting, 0
output %y

function step
%count = input : i64[]
%limit = input : i64[]
%next = add %count, 1
%again = lt %next, %limit
output %again
output %next
"""


def affine() -> onnx.ModelProto:
    """Computes y = 2x + bias and z = -x, where the bias has a default."""
    return onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17], producer_name: "maker", domain: "example",
         model_version: 7, doc_string: "about", metadata_props: ["labels" : "cat,dog"]>
        affine (float[batch, 2] x, float[2] bias = {10, 20})
            => (float[batch, 2] y, float[batch, 2] z)
        {
            twice = Add(x, x)
            y = Add(twice, bias)
            z = Neg(x)
        }
    """)


def parse(graph: str) -> onnx.ModelProto:
    """A model of opset 22, from the text of a graph without its name."""
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 22]> main ' + graph)


def written(graph: str, opset: int = 22, **stored: Any) -> onnx.ModelProto:
    """As `parse`, with ONNX Runtime's domain too. Each keyword is an initializer."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} main {graph}")
    tensors = (onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items())
    model.graph.initializer.extend(tensors)
    return model
