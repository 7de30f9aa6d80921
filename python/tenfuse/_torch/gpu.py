"""Passing CUDA tensors to and from a module without copies, on PyTorch's current stream."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from .. import _native
from .._device import capsule, current_stream, row_major
from .._errors import OutOfMemoryError, UnsupportedError
from .layout import NAMES, Order, dense

_T = TypeVar("_T")


def first_gpu(values: Iterable[Any]) -> str | None:
    """The first GPU that any tensor among some values is on."""
    tensors = (x for x in tree_leaves(list(values)) if isinstance(x, torch.Tensor))
    return next((str(x.device) for x in tensors if x.device.type == "cuda"), None)


@cache
def is_usable(gpu: str) -> bool:
    return gpu.removesuffix(":0") in _native.available_targets()


def stream_on(gpu: str) -> int:
    """The stream that a call runs on."""
    # A captured call would seem to work, and its replays would write to memory that is reused.
    if torch.cuda.is_current_stream_capturing():
        raise UnsupportedError("tenfuse cannot be captured in a CUDA graph, but replays its own")
    return current_stream(gpu)


def with_room(action: Callable[[], _T]) -> _T:
    """Does what allocates on the GPU, where PyTorch's cache may hold all the free memory."""
    try:
        return action()
    except OutOfMemoryError:
        torch.cuda.empty_cache()
        return action()


def borrow(module: _native.Module, name: str, tensor: Any, order: Order | None) -> _native.Resident:
    """A tensor as an input of a call on the current stream.

    It may be freed once the call has returned, since PyTorch reuses memory in that stream's order.
    """
    own, shape = dense(name, tensor, order, tensor.device)
    return module.borrow((own.data_ptr(), NAMES[own.dtype], list(shape)), None, own)


def as_gpu_tensor(
    output: _native.Resident,
    stream: int,
    axes: Order | None,
    strides: Order | None,
    is_complex: bool,
) -> Any:
    """As `layout.as_tensor`."""
    shape = output.shape[:-1] if is_complex else output.shape
    steps, order = row_major(shape), axes or range(len(shape))
    shape, steps = [shape[axis] for axis in order], [steps[axis] for axis in order]
    return torch.from_dlpack(capsule(output, stream, shape, strides or steps, is_complex))
