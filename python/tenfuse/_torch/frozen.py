"""Noticing that a tensor which a module takes for a constant has moved, changed or died."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._errors import InputError

# PyTorch counts no change to an inference tensor, nor a batch norm's to its statistics. So each
# call compares the bytes of small buffers, and the first bytes of inference parameters. On a GPU
# that would make each call wait, so such tensors are not frozen there.
_SMALL_BUFFER = 16384
_SAMPLE = 256


def _extent(tensor: Any) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.itemsize) if tensor.numel() else 0


def _compared(tensor: Any) -> int:
    """How many of a tensor's bytes each call compares."""
    extent = _extent(tensor) if tensor.is_cpu else 0
    if isinstance(tensor, torch.nn.Parameter):
        return min(extent, _SAMPLE) if tensor.is_inference() else 0
    return extent if extent <= _SMALL_BUFFER else 0


def can_be_watched(tensor: Any) -> bool:
    is_counted = tensor.is_cpu or isinstance(tensor, torch.nn.Parameter)
    return (is_counted and not tensor.is_inference()) or _compared(tensor) > 0


class Frozen:
    """The state of a module's constants when it was compiled. It reads them where they lie.

    Args:
        constants: The tensors, by their positions among the arguments.
        forget: Called when one of them or its storage dies, since another may then get its `id`.
    """

    def __init__(self, constants: Mapping[int, Any], forget: Callable[[object], None]) -> None:
        self._positions = list(constants)
        self._places = _places(list(constants.values()))
        self._versions = [(at, x._version) for at, x in constants.items() if not x.is_inference()]
        self._references: list[object] = []
        self._contents: list[tuple[int, bytes, Any]] = []
        for at, tensor in constants.items():
            storage, extent = tensor.untyped_storage(), _extent(tensor)
            if extent and tensor.storage_offset() * tensor.itemsize + extent > storage.nbytes():
                raise InputError("the memory of a frozen weight has been freed")
            self._references += [weakref.ref(tensor, forget), weakref.ref(storage, forget)]
            if count := _compared(tensor):
                memory = (ctypes.c_char * count).from_address(tensor.data_ptr())
                self._contents.append((at, bytes(memory), memory))

    def have_moved(self, args: Sequence[Any]) -> bool:
        """Whether some lie elsewhere now, so that the module might read freed memory."""
        return _places([args[at] for at in self._positions]) != self._places

    def changed(self, args: Sequence[Any]) -> set[int]:
        """The positions of those with other values, provided that none has moved."""
        counted = {at for at, was in self._versions if args[at]._version != was}
        return counted | {at for at, was, now in self._contents if not was.startswith(now)}


def _places(tensors: Sequence[Any]) -> list[tuple[int, int, int]]:
    return [(x.data_ptr(), id(storage := x.untyped_storage()), storage.nbytes()) for x in tensors]
