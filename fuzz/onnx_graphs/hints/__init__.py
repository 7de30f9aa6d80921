"""For each operator, how its operands and attributes must fit together.

A hint gives the forms that the standard defines, and those beyond it that ONNX Runtime accepts.
"""

from . import (
    containers,
    control,
    elementwise,
    indexing,
    layers,
    quantized,
    shapes,
    signals,
    windows,
)

__all__ = [
    "containers",
    "control",
    "elementwise",
    "indexing",
    "layers",
    "quantized",
    "shapes",
    "signals",
    "windows",
]
