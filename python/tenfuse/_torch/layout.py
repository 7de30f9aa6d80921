"""Passing tensors to and from a module without copies, in any order of axes."""

from __future__ import annotations

import ctypes
from typing import Any, TypeAlias

import numpy as np
import torch

from .. import _native
from .._arrays import DTYPES, Array
from .._errors import InputError

Order: TypeAlias = tuple[int, ...]
"""The axes of a tensor, from the outermost in memory."""

NAMES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "f32",
    torch.complex128: "f64",
}
"""The element types. A complex tensor has its two parts along a further last axis."""

_CPU = torch.device("cpu")


def _typical(size: Any) -> int:
    """What a size was when it was traced. Asking PyTorch would fix it to that."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    return int(size.node.expr.xreplace(dict.fromkeys(size.node.expr.free_symbols, 64)))


def order_of(tensor: Any) -> Order | None:
    """The order of a real or a traced tensor, unless its memory has gaps or overlaps."""
    sizes, strides = (list(map(_typical, x)) for x in (tensor.shape, tensor.stride()))
    plain = tuple(range(len(sizes)))
    for order in (plain, tuple(sorted(plain, key=lambda axis: -strides[axis]))):
        step = 1
        for axis in reversed(order):
            if sizes[axis] != 1 and strides[axis] != step and 0 not in sizes:
                break
            step *= sizes[axis]
        else:
            return order
    return None


def inverse(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def in_order(tensor: Any, order: Order) -> Any:
    """The tensor, or a copy of it, with this order."""
    permuted = tensor.permute(order)
    return tensor if permuted.is_contiguous() else permuted.contiguous().permute(inverse(order))


def dense(name: str, tensor: Any, order: Order | None, device: Any) -> tuple[Any, tuple[int, ...]]:
    """A tensor or its copy, row-major on a device with its axes in `order`, and its real shape."""
    own = tensor if order is None else tensor.detach().permute(order)
    is_plain = own.is_contiguous() and not (own.is_neg() or own.is_conj() or own._is_zerotensor())
    if not is_plain or own.device != device:
        own = torch.empty(own.shape, dtype=own.dtype, device=device).copy_(own.detach())
    if own.nbytes and not own.data_ptr():
        raise InputError(f"the memory of {name} has been freed")
    return own, (*own.shape, 2) if own.is_complex() else tuple(own.shape)


def lend(name: str, tensor: Any, order: Order | None) -> _native._Given:
    """A tensor as an input on the host. The caller keeps it alive.

    Its memory goes by address, since `Tensor.numpy` would stop its storage from ever growing.
    """
    own, shape = dense(name, tensor, order, _CPU)
    memory: Any = (ctypes.c_char * own.nbytes).from_address(own.data_ptr())
    memory.owner = None if own.data_ptr() == tensor.data_ptr() else own
    return name, NAMES[own.dtype], shape, np.frombuffer(memory, np.uint8)


def as_tensor(
    output: _native.Output, axes: Order | None, strides: Order | None, is_complex: bool
) -> Any:
    """A tensor that owns a result, with its axes permuted and perhaps with given strides.

    NumPy does both, since autograd would not let a view that is made here be changed in place.
    """
    is_brain = output.dtype == "bf16"
    dtype, memory = np.dtype(np.int16) if is_brain else DTYPES[output.dtype], np.asarray(output)
    shape = output.shape
    if is_complex:
        dtype, shape = np.result_type(dtype, np.complex64), shape[:-1]
    array: Array = np.ndarray(shape, dtype, memory)
    if axes is not None:
        array = array.transpose(axes)
    if strides is not None and array.size:
        steps = [stride * dtype.itemsize for stride in strides]
        array = np.ndarray(array.shape, dtype, memory, 0, steps)
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if is_brain else tensor
