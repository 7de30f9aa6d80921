"""ONNX's names and numbers for element types."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import DTYPES
from ..capi.onnxruntime_pybind11_state import InvalidArgument

_NAMES = {"float32": "float", "float64": "double"}
_CODES = {
    **{"f32": 1, "u8": 2, "i8": 3, "u16": 4, "i16": 5, "i32": 6, "i64": 7},
    **{"bool": 9, "f16": 10, "f64": 11, "u32": 12, "u64": 13, "bf16": 16},
}
CODES = {DTYPES[name]: code for name, code in _CODES.items()}
_BY_CODE = {code: dtype for dtype, code in CODES.items()}


def type_name(dtype: np.dtype[Any]) -> str:
    """Such as "tensor(float)"."""
    return f"tensor({_NAMES.get(dtype.name, dtype.name)})"


def as_dtype(element_type: Any) -> np.dtype[Any]:
    """The type that a NumPy type, or a number of `onnx.TensorProto`, stands for."""
    try:
        dtype = _BY_CODE[element_type] if isinstance(element_type, int) else np.dtype(element_type)
        if element_type is not None and dtype in CODES:
            return dtype
    except (KeyError, TypeError, ValueError):
        pass
    raise InvalidArgument(f"{element_type!r} is not an element type that tenfuse has")


class TypeHelper:
    """Takes the place of the class in `onnxruntime.transformers.io_binding_helper`."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type[np.generic]:
        """The NumPy type for a name such as "tensor(float)"."""
        for dtype in CODES:
            if type_name(dtype) == ort_type:
                scalar: type[np.generic] = dtype.type
                return scalar
        raise InvalidArgument(f"{ort_type!r} is not a type that tenfuse has")

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        """The PyTorch type for such a name."""
        import torch  # Not a dependency: whoever asks for its types has it.

        return getattr(torch, np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type)).name)

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        """The number of `onnx.TensorProto` for such a name."""
        return CODES[np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type))]
