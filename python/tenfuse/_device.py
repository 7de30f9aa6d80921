"""Arrays in a GPU's memory: ours, and other libraries'."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NoReturn

import numpy as np

from . import _native
from ._arrays import DTYPES, Array, kind, lend, receive
from ._errors import InputError

DEFAULT_STREAM = 1
_PER_THREAD_STREAM = 2

# DLPack's kinds of device and of number.
_CPU, _CUDA, _MANAGED = 1, 2, 13
_CODES = {"i": 0, "u": 1, "f": 2, "bf": 4, "bool": 6}
_COMPLEX = 5
_DLPACK_TYPES = {
    name: (_CODES[name.rstrip("0123456789")], 8 * dtype.itemsize, 1)
    for name, dtype in DTYPES.items()
}
# As PyTorch has it, two opaque bytes are a bfloat16 in the CUDA array interface.
_NAMES = {key: name for name in DTYPES for key in (_DLPACK_TYPES[name], DTYPES[name].str)}


class DeviceArray:
    """A row-major array in a GPU's memory, from `Module.run(..., device_outputs=True)`.

    It can be an input of any module on that GPU. Other libraries view it without a copy, through
    `__dlpack__` or `__cuda_array_interface__`, and may write to it.
    """

    def __init__(self, native: _native.Resident, /) -> None:
        self._native = native

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return DTYPES[self._native.dtype]

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return tuple(self._native.shape)

    @property
    def device(self) -> str:
        """Where it is, such as "cuda:0"."""
        return self._native.device

    def numpy(self) -> Array:
        """Wait for the elements, and copy them to the host."""
        return receive(self._native.to_host())

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, _ordinal(self._native)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and dl_device[0] == _CPU and copy is not False:
            return self.numpy().__dlpack__(max_version=max_version)
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(
                f"an array on {self.device} can be viewed there, or copied to the CPU"
            )
        # Neither of these says which stream will use the array, so the host waits for it.
        is_unknown = stream in (-1, _PER_THREAD_STREAM)
        on = None if is_unknown else as_stream(stream) or DEFAULT_STREAM
        return capsule(self._native, on, self.shape, row_major(self.shape))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        address = self._native.share(None)
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (0 if 0 in self.shape else address, False),
            "strides": None,
            "stream": None,
        }

    def __array__(self, *_arguments: object, **_options: object) -> NoReturn:
        raise TypeError(f"the array is on {self.device}: call its numpy() for a copy on the host")

    def __reduce__(self) -> NoReturn:
        self.__array__()

    def __repr__(self) -> str:
        return f"<tenfuse.DeviceArray {self.dtype}{list(self.shape)} on {self.device}>"


def _ordinal(tensor: _native.Resident) -> int:
    return int(tensor.device.removeprefix("cuda:"))


def row_major(shape: Sequence[int]) -> list[int]:
    """The strides of a row-major array, in elements."""
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * max(shape[axis + 1], 1)
    return strides


def capsule(
    tensor: _native.Resident,
    stream: int | None,
    shape: Sequence[int],
    strides: Sequence[int],
    is_complex: bool = False,
) -> Any:
    """A DLPack capsule of some view of a tensor, for use on a stream."""
    dtype = _DLPACK_TYPES[tensor.dtype]
    dtype = (_COMPLEX, 2 * dtype[1], 1) if is_complex else dtype
    return tensor.capsule(stream, ((_CUDA, _ordinal(tensor)), dtype, list(shape), list(strides)))


def as_stream(stream: Any) -> int | None:
    """The handle of a stream, which is a number, or PyTorch's or CuPy's object."""
    if stream is None:
        return None
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, Integral) or not 0 <= int(handle) <= sys.maxsize:
        raise InputError(f"the stream must be a CUDA stream or its handle, not {stream!r}")
    if handle == _PER_THREAD_STREAM:
        raise InputError("the per-thread stream is not supported, since results outlive threads")
    return int(handle) or DEFAULT_STREAM


def current_stream(device: str) -> int:
    """PyTorch's current stream on a GPU, if PyTorch uses CUDA, and otherwise the default stream."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return DEFAULT_STREAM
    return int(torch.cuda.current_stream(device).cuda_stream) or DEFAULT_STREAM


def gpu_of(value: Any) -> str | None:
    """The name of the GPU that an array is on, as far as it says, or None if it is on none."""
    if type(value) is np.ndarray:
        return None
    try:
        if hasattr(value, "__dlpack_device__"):
            device, ordinal = value.__dlpack_device__()
            return f"cuda:{ordinal}" if device in (_CUDA, _MANAGED) else None
        return "cuda" if hasattr(value, "__cuda_array_interface__") else None
    except Exception:  # Reading it as an array on the host fails too, and gives the cause.
        return None


def borrow(module: _native.Module, name: str, value: Any, stream: int | None) -> _native.Resident:
    """View an array that is on the module's GPU. Calls that read it wait for its producer."""
    device = gpu_of(value)
    if module.runs_on_host or device not in ("cuda", module.device):
        raise InputError(f"input {name!r} is on {device}, but the module runs on {module.device}")
    if isinstance(value, DeviceArray):
        return value._native
    # Each library has its own exceptions, and their messages say what to do.
    try:
        if device == "cuda":
            return _from_interface(module, value)
        return _from_dlpack(module, value, stream or DEFAULT_STREAM)
    except Exception as error:
        raise InputError(f"input {name!r}: {error}") from error


def _from_dlpack(module: _native.Module, value: Any, stream: int) -> _native.Resident:
    # PyTorch can negate a view by a flag, which it drops silently on export.
    if hasattr(value, "resolve_neg"):
        value = value.resolve_neg()
    owner = value.__dlpack__(stream=stream)
    address, dtype, shape, strides = _native.describe_capsule(owner)
    return module.borrow((address, _checked(dtype, shape, strides), shape), stream, owner)


def _from_interface(module: _native.Module, value: Any) -> _native.Resident:
    about = value.__cuda_array_interface__
    if about.get("mask") is not None:
        raise ValueError("an array with a mask is not supported")
    shape, steps, stream = list(about["shape"]), about.get("strides"), about.get("stream")
    if stream is not None and stream < 0:
        raise ValueError(f"{stream} is not a stream")
    strides = steps and [step / np.dtype(about["typestr"]).itemsize for step in steps]
    dtype = _checked(about["typestr"], shape, strides)
    return module.borrow((about["data"][0], dtype, shape), stream, value)


def _checked(dtype: Any, shape: Sequence[int], strides: Sequence[float] | None) -> str:
    """The name of an array's type, if it can be read where it lies."""
    if dtype not in _NAMES:
        raise ValueError(f"its element type, {dtype}, is not supported")
    if any(size < 0 for size in shape) or (strides and len(strides) != len(shape)):
        raise ValueError(f"the shape {list(shape)} with the strides {strides} describes no array")
    if strides and 0 not in shape:
        for size, own, wanted in zip(shape, strides, row_major(shape), strict=True):
            if size != 1 and own != wanted:
                raise ValueError("an array on a GPU must be row-major: make it contiguous first")
    return _NAMES[dtype]


def prepare(
    module: _native.Module, inputs: Mapping[str, object], stream: object, keeps_outputs: object
) -> _native._Placed | None:
    """Prepare a call, unless all that it takes and gives is on the host."""
    if not isinstance(keeps_outputs, bool):
        raise InputError(f"device_outputs must be a bool, not {kind(keeps_outputs)}")
    if not isinstance(inputs, Mapping):
        return None
    handle = as_stream(stream)
    on_device = {
        name: borrow(module, name, value, handle)
        for name, value in inputs.items()
        if gpu_of(value) and isinstance(name, str)
    }
    if not on_device and (module.runs_on_host or not (keeps_outputs or handle)):
        return None
    on_host = lend({name: value for name, value in inputs.items() if name not in on_device})
    return on_host, list(on_device.items()), handle, keeps_outputs


def on_host(call: _native._Placed) -> list[_native._Given]:
    """All the inputs of a call, with copies of those that are on the GPU."""
    return call[0] + lend({name: receive(tensor.to_host()) for name, tensor in call[1]})


def wrap(output: _native.Output | _native.Resident) -> Any:
    """An output as a NumPy array or a `DeviceArray`."""
    return DeviceArray(output) if isinstance(output, _native.Resident) else receive(output)
