"""ONNX Runtime's handle to a tensor."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np

from .. import _native
from .._arrays import NAMES, Array, kind, lend
from .._device import DeviceArray, borrow, current_stream, gpu_of
from .._errors import InputError, OutOfMemoryError, UnsupportedError
from .._module import compile, is_within
from .._trace import Spec, trace
from .elements import CODES, as_dtype, type_name
from .faults import translated


class OrtValue:
    """Takes the place of `onnxruntime.OrtValue`. It is always a tensor, on the host or a GPU."""

    def __init__(self, native: Array | DeviceArray, /) -> None:
        if not isinstance(native, (np.ndarray, DeviceArray)):
            raise InputError("make a value with OrtValue.ortvalue_from_numpy")
        self._array = native

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """A value that shares an array's memory, or a copy on a GPU or in row-major order."""
        with translated:
            gpu, given = gpu_named(device_type, device_id), lend({"value": numpy_obj})[0]
            return cls(given[3] if gpu is None else DeviceArray(_module_on(gpu).upload(given)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """A value that reads an array's bits as another type of the same width."""
        array, dtype = cls.ortvalue_from_numpy(data).numpy(), as_dtype(onnx_element_type)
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
            sizes, dtype = _sizes(shape), as_dtype(element_type)
            try:
                zeros = np.zeros(sizes, dtype)
            except (MemoryError, ValueError) as error:
                raise OutOfMemoryError(f"a value of shape {list(sizes)}: {error}") from error
        return cls.ortvalue_from_numpy(zeros, device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """As `ortvalue_from_numpy`, for anything with `__dlpack__`. It stays on its device."""
        if (gpu := gpu_of(data)) is None:
            return cls.ortvalue_from_numpy(data)
        with translated:
            return cls(DeviceArray(borrow(_module_on(gpu), "value", data, current_stream(gpu))))

    def numpy(self) -> Array:
        """An array that shares the value's memory, or a copy if that is on a GPU."""
        with translated:
            return (
                self._array.numpy() if isinstance(self._array, DeviceArray) else self._array.view()
            )

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Copy in elements of the same type and shape."""
        source = data if isinstance(data, OrtValue) else self.ortvalue_from_numpy(data)
        with translated:
            require_fit("the new data", source._array, self._array)
            self._write(source._array)

    def _write(self, source: Array | DeviceArray) -> None:
        if not isinstance(self._array, DeviceArray):
            self._array[...] = OrtValue(source).numpy()
        elif isinstance(source, DeviceArray):
            self._array._native.copy_from(source._native)
        else:
            self._array._native.copy_from(lend({"value": source})[0])

    def data_ptr(self) -> int:
        """The address of the first element."""
        if isinstance(self._array, DeviceArray):
            return self._array._native.share(None)
        return self._array.ctypes.data

    def device_name(self) -> str:
        """Either "cpu" or "cuda"."""
        return "cuda" if isinstance(self._array, DeviceArray) else "cpu"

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
        return math.prod(self._array.shape) * self._array.dtype.itemsize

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
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


def at_address(
    element_type: Any, shape: Sequence[int], address: int, gpu: _native.Module | None
) -> OrtValue:
    """A value in memory that the caller keeps alive, on the host or on the GPU of a module."""
    sizes, dtype = _sizes(shape), as_dtype(element_type)
    length = math.prod(sizes) * dtype.itemsize
    if length == 0:  # PyTorch gives an empty tensor the address 0.
        return OrtValue.ortvalue_from_shape_and_type(sizes, dtype)
    if not is_within(address, 1, sys.maxsize - length):
        raise InputError(f"buffer_ptr must be the address of {length} bytes, not {address!r}")
    if gpu is not None:
        place = int(address), NAMES[dtype], list(sizes)
        return OrtValue(DeviceArray(gpu.borrow(place, current_stream(gpu.device), None)))
    memory: Any = (ctypes.c_char * length).from_address(int(address))
    return OrtValue(np.ndarray(sizes, dtype, memory))


def gpu_named(device_type: str, device_id: int) -> str | None:
    """The target that ONNX Runtime's device stands for, or None for the host."""
    if not isinstance(device_type, str):
        raise InputError(f"device_type must be a str, not {kind(device_type)}")
    if device_type.lower() == "cpu":
        return None
    if device_type.lower() not in ("cuda", "gpu") or not _has_gpu():
        raise UnsupportedError(f"there is no usable {device_type!r} device: keep values on 'cpu'")
    # PyTorch gives no index for the first GPU.
    if not is_within(device_id or 0, 0, sys.maxsize):
        raise InputError(f"device_id must be the number of a GPU, not {device_id!r}")
    return f"cuda:{device_id or 0}"


@cache
def _has_gpu() -> bool:
    return "cuda" in _native.available_targets()


@cache
def _module_on(gpu: str) -> _native.Module:
    """A module through which values that belong to no session reach a GPU."""
    return compile(trace(lambda x: x, x=Spec((1,), "float32")), gpu)._native


def require_fit(what: str, array: Array | DeviceArray, room: Array | DeviceArray) -> None:
    if (array.dtype, array.shape) != (room.dtype, room.shape):
        raise InputError(
            f"{what} is {array.dtype}{list(array.shape)}, "
            f"but the memory for it is {room.dtype}{list(room.shape)}"
        )
    if isinstance(room, np.ndarray) and not room.flags.writeable:
        raise InputError(f"the memory for {what} is read-only")


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (-1,)
    if not all(is_within(size, 0, sys.maxsize) for size in sizes):
        raise InputError(f"a shape must be a list of sizes, not {shape!r}")
    return tuple(map(int, sizes))
