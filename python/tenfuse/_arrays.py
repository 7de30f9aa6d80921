"""Converting between arrays and what the extension module takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InputError, OutOfMemoryError, UnsupportedError

Array: TypeAlias = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(np.bool_),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
_DLPACK_CPU = 1


def lend(inputs: Mapping[str, object]) -> list[_native._Given]:
    """Prepare the inputs of a call. Only those in another layout are copied."""
    if not isinstance(inputs, Mapping):
        raise InputError(f"the inputs must be a dict of arrays by name, not {kind(inputs)}")
    given = []
    for name, value in inputs.items():
        if not isinstance(name, str):
            raise InputError(f"an input's name must be a str, not {kind(name)}")
        array = value if type(value) is np.ndarray else _as_array(name, value)
        flags = array.flags
        if not (array.dtype in NAMES and flags.c_contiguous and flags.aligned):
            array = _row_major(name, array)
        given.append((name, NAMES[array.dtype], array.shape, array))
    return given


def receive(output: _native.Output) -> Array:
    """View a result as an array, which keeps it alive."""
    try:
        return np.ndarray(output.shape, DTYPES[output.dtype], np.asarray(output))
    except ValueError as error:
        raise UnsupportedError(f"NumPy cannot hold an output: {error}") from error


def kind(value: object) -> str:
    """The name of a value's type, for messages."""
    return type(value).__name__


def _as_array(name: str, value: Any) -> Array:
    if isinstance(value, (np.ndarray, np.generic)):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise InputError(
            f"input {name!r} must be a NumPy array or have __dlpack__, but is {kind(value)}"
        )
    # Each library has its own exceptions, and their messages say what to do.
    try:
        return _from_dlpack(value)
    except Exception as error:
        raise InputError(
            f"input {name!r} cannot be read as an array on the CPU: {error}"
        ) from error


def _from_dlpack(value: Any) -> Array:
    # PyTorch can negate a view by a flag, which it drops silently on export.
    if hasattr(value, "resolve_neg"):
        value = value.resolve_neg()
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        capsule = value.__dlpack__()
        if not _native.relabel_bfloat16(capsule):
            raise
        return np.from_dlpack(_Exported(capsule)).view(DTYPES["bf16"])


class _Exported:
    """Offers NumPy a DLPack capsule that has been made already."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_options: object) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0


def _row_major(name: str, array: Array) -> Array:
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    if dtype not in NAMES:
        raise InputError(f"input {name!r} holds {array.dtype}, which is not supported")
    try:
        return array.astype(dtype, order="C")
    except MemoryError as error:
        raise OutOfMemoryError(f"input {name!r}: {error}") from error
