"""ONNX Runtime's handle to a tensor."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._arrays import Array, kind, lend
from .._errors import InputError, OutOfMemoryError, UnsupportedError
from .._module import is_within
from .elements import CODES, as_dtype, type_name
from .faults import translated


class OrtValue:
    """Takes the place of `onnxruntime.OrtValue`. It is always a tensor in the host's memory."""

    def __init__(self, native: Array, /) -> None:
        if not isinstance(native, np.ndarray):
            raise InputError("make a value with OrtValue.ortvalue_from_numpy")
        self._array = native

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """A value that shares an array's memory, or a copy if the array is not row-major."""
        with translated:
            require_host(device_type)
            return cls(lend({"value": numpy_obj})[0][3])

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """A value that reads an array's bits as another type of the same width."""
        array, dtype = cls.ortvalue_from_numpy(data)._array, as_dtype(onnx_element_type)
        with translated:
            if dtype.itemsize != array.itemsize:
                raise InputError(f"{array.dtype} cannot be read as {dtype}: their widths differ")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """A value of zeros. The type is NumPy's, or a number of `onnx.TensorProto`."""
        with translated:
            require_host(device_type)
            sizes, dtype = _sizes(shape), as_dtype(element_type)
            try:
                return cls(np.zeros(sizes, dtype))
            except (MemoryError, ValueError) as error:
                raise OutOfMemoryError(f"a value of shape {list(sizes)}: {error}") from error

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """As `ortvalue_from_numpy`, for anything on the CPU that has `__dlpack__`."""
        return cls.ortvalue_from_numpy(data)

    def numpy(self) -> Array:
        """An array that shares the value's memory."""
        return self._array.view()

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Copy in elements of the same type and shape."""
        source = data if isinstance(data, OrtValue) else self.ortvalue_from_numpy(data)
        with translated:
            require_fit("the new data", source._array, self._array)
        self._array[...] = source._array

    def data_ptr(self) -> int:
        """The address of the first element."""
        return self._array.ctypes.data

    def device_name(self) -> str:
        """Always "cpu"."""
        return "cpu"

    def shape(self) -> list[int]:
        """The size of each axis."""
        return list(self._array.shape)

    def data_type(self) -> str:
        """Such as "tensor(float)"."""
        return type_name(self._array.dtype)

    def element_type(self) -> int:
        """The type's number in `onnx.TensorProto`."""
        return CODES[self._array.dtype]

    def tensor_size_in_bytes(self) -> int:
        """The memory that the elements take."""
        return self._array.nbytes

    def has_value(self) -> bool:
        """Always true."""
        return True

    def is_tensor(self) -> bool:
        """Always true."""
        return True

    def is_sparse_tensor(self) -> bool:
        """Always false."""
        return False

    def is_tensor_sequence(self) -> bool:
        """Always false."""
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


def at_address(element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    """A value in memory that the caller keeps alive."""
    sizes, dtype = _sizes(shape), as_dtype(element_type)
    length = math.prod(sizes) * dtype.itemsize
    if length == 0:  # PyTorch gives an empty tensor the address 0.
        return OrtValue.ortvalue_from_shape_and_type(sizes, dtype)
    if not is_within(address, 1, sys.maxsize - length):
        raise InputError(f"buffer_ptr must be the address of {length} bytes, not {address!r}")
    memory: Any = (ctypes.c_char * length).from_address(int(address))
    return OrtValue(np.ndarray(sizes, dtype, memory))


def require_host(device_type: str) -> None:
    if not isinstance(device_type, str):
        raise InputError(f"device_type must be a str, not {kind(device_type)}")
    if device_type.lower() != "cpu":
        raise UnsupportedError(
            f"values on {device_type!r} are not supported: keep them on 'cpu', and a session on a "
            "GPU copies them (in Optimum, pass use_io_binding=False)"
        )


def require_fit(what: str, array: Array, room: Array) -> None:
    if (array.dtype, array.shape) != (room.dtype, room.shape):
        raise InputError(
            f"{what} is {array.dtype}{list(array.shape)}, "
            f"but the memory for it is {room.dtype}{list(room.shape)}"
        )
    if not room.flags.writeable:
        raise InputError(f"the memory for {what} is read-only")


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (-1,)
    if not all(is_within(size, 0, sys.maxsize) for size in sizes):
        raise InputError(f"a shape must be a list of sizes, not {shape!r}")
    return tuple(map(int, sizes))
