"""Making, rearranging and indexing tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from .._errors import InputError
from .._native import ops as native
from .._var import Dims, DTypeLike, Extent, Operand, Shape, Size, Var, as_var, subscript

__all__ = [
    "arange", "broadcast_to", "cat", "chunk", "concat", "expand", "eye", "flatten", "flip", "full",
    "full_like", "gather", "index_put", "index_select", "interpolate", "linspace", "masked_select",
    "narrow", "nonzero", "one_hot", "ones", "ones_like", "pad", "permute", "repeat_interleave",
    "reshape", "roll", "scatter", "scatter_add", "scatter_reduce", "shape_of", "split", "squeeze",
    "stack", "tile", "to_sizes", "transpose", "tril", "triu", "unflatten", "unsqueeze", "zeros",
    "zeros_like",
]  # fmt: skip


def zeros(shape: Shape, dtype: DTypeLike = "float32") -> Var:
    """A tensor of zeros. The shape is a tuple, or an integer tensor."""
    return native.zeros(shape, dtype)


def ones(shape: Shape, dtype: DTypeLike = "float32") -> Var:
    """A tensor of ones. The shape is a tuple, or an integer tensor."""
    return native.ones(shape, dtype)


def full(shape: Shape, value: Operand, dtype: DTypeLike | None = None) -> Var:
    """A tensor with one value throughout: a number or a scalar tensor.

    Unless a type is given, a number gives bool, int64 or float32.
    """
    return native.full(shape, value if dtype is None else native.cast(value, dtype))


def zeros_like(x: Operand, dtype: DTypeLike | None = None) -> Var:
    """Zeros of the shape of `x`, and by default of its type."""
    return native.zeros_like(x) if dtype is None else zeros(as_var(x).shape, dtype)


def ones_like(x: Operand, dtype: DTypeLike | None = None) -> Var:
    """Ones of the shape of `x`, and by default of its type."""
    return native.ones_like(x) if dtype is None else ones(as_var(x).shape, dtype)


def full_like(x: Operand, value: Operand, dtype: DTypeLike | None = None) -> Var:
    """One value throughout the shape of `x`, by default in its type."""
    return native.full_like(x, value) if dtype is None else full(as_var(x).shape, value, dtype)


def arange(
    start: Extent, end: Extent | None = None, step: int = 1, *, dtype: DTypeLike = "int64"
) -> Var:
    """The integers of Python's `range`, as a vector."""
    bounds = (0, start) if end is None else (start, end)
    return native.arange(*bounds, step).to(dtype)


def linspace(start: Operand, end: Operand, steps: Extent, *, dtype: DTypeLike = "float32") -> Var:
    """Evenly spaced floats from `start` to `end`, which are numbers or scalar tensors."""
    return native.linspace(start, end, steps, dtype)


def eye(n: Extent, *, dtype: DTypeLike = "float32") -> Var:
    """The identity matrix."""
    return native.eye(n, dtype)


def one_hot(indices: Operand, num_classes: Extent) -> Var:
    """Along a new last axis, 1 at the position that each integer names and 0 elsewhere."""
    return native.one_hot(indices, num_classes)


def tril(x: Operand, diagonal: Extent = 0) -> Var:
    """Zero what lies above a diagonal of the last two axes."""
    return native.tril(x, diagonal)


def triu(x: Operand, diagonal: Extent = 0) -> Var:
    """Zero what lies below a diagonal of the last two axes."""
    return native.triu(x, diagonal)


def shape_of(x: Operand) -> Var:
    """The shape of `x`, as an int64 vector."""
    return native.shape_of(x)


def to_sizes(x: Operand) -> tuple[int | Size, ...]:
    """The elements of an integer vector as sizes. A call fails if one is negative."""
    return native.to_sizes(cast("Shape", x))


def reshape(x: Operand, shape: Shape) -> Var:
    """The same elements under another shape, in which one size may be -1."""
    return native.reshape(x, shape)


def flatten(x: Operand, start_dim: int = 0, end_dim: int = -1) -> Var:
    """Merge the axes from one to another, both included."""
    return native.flatten(x, start_dim, end_dim)


def unflatten(x: Operand, dim: int, sizes: Shape) -> Var:
    """Split an axis into several, of which one may have the size -1."""
    return native.unflatten(x, dim, sizes)


def unsqueeze(x: Operand, dim: int) -> Var:
    """Insert an axis of size 1."""
    return native.unsqueeze(x, dim)


def squeeze(x: Operand, dim: Dims = None) -> Var:
    """Remove axes, which must have size 1. By default they are those whose size is a fixed 1."""
    if dim is None:
        dim = [axis for axis, size in enumerate(as_var(x).shape) if size == 1]
    return native.squeeze(x, dim)


def permute(x: Operand, dims: Sequence[int]) -> Var:
    """Reorder the axes: axis `i` of the result is axis `dims[i]` of `x`."""
    return native.permute(x, dims)


def transpose(x: Operand, dim0: int, dim1: int) -> Var:
    """Swap two axes."""
    return native.transpose(x, dim0, dim1)


def broadcast_to(x: Operand, shape: Shape) -> Var:
    """Repeat axes of size 1 up to a shape, aligning the last axes."""
    return native.broadcast_to(x, shape)


def expand(x: Operand, shape: Shape) -> Var:
    """As `broadcast_to`, where -1 keeps a size."""
    return native.expand(x, shape)


def tile(x: Operand, repeats: Shape) -> Var:
    """Repeat the whole of `x` along each of its last axes."""
    return native.tile(x, repeats)


def repeat_interleave(x: Operand, repeats: Extent, dim: int) -> Var:
    """Repeat each element along an axis, all the same number of times."""
    return native.repeat_interleave(x, repeats, dim)


def flip(x: Operand, dims: Dims) -> Var:
    """Reverse axes."""
    return native.flip(x, dims)


def roll(x: Operand, shift: Extent, dim: int) -> Var:
    """Move the elements of an axis forwards, and those that leave its end to its start."""
    return native.roll(x, shift, dim)


def concat(tensors: Sequence[Operand], dim: int = 0) -> Var:
    """Join tensors along an axis."""
    return native.concat(tensors, dim)


def stack(tensors: Sequence[Operand], dim: int = 0) -> Var:
    """Join tensors of one shape along a new axis."""
    return native.stack(tensors, dim)


def narrow(x: Operand, dim: int, start: Extent, length: Extent) -> Var:
    """Take neighbouring positions of an axis, which must all exist."""
    return native.narrow(x, dim, start, length)


def split(x: Operand, sizes: int | Sequence[Extent], dim: int = 0) -> tuple[Var, ...]:
    """Cut an axis into parts of these sizes, or a fixed axis into parts of at most one size."""
    if isinstance(sizes, int):
        whole = as_var(x).size(dim)
        if not isinstance(whole, int) or sizes < 1:
            raise InputError(f"cannot count the parts of size {sizes} in {whole}; list their sizes")
        sizes = [min(sizes, whole - start) for start in range(0, max(whole, 1), sizes)]
    return native.split(x, sizes, dim)


def chunk(x: Operand, chunks: int, dim: int = 0) -> tuple[Var, ...]:
    """Cut an axis into parts of one size, except that the last ones may be shorter or empty."""
    return native.chunk(x, chunks, dim)


def index_put(x: Operand, index: object, values: Operand, accumulate: bool = False) -> Var:
    """A copy of `x` in which `x[index]` is replaced by `values`, or has them added.

    `numpy.s_[1:, 0]` spells an index with slices.
    """
    return native.index_put(x, subscript(index), values, accumulate)


def index_select(x: Operand, dim: int, index: Operand) -> Var:
    """Pick slices along an axis, which the axes of `index` replace."""
    return native.index_select(x, dim, index)


def gather(x: Operand, dim: int, index: Operand) -> Var:
    """Pick one element along an axis for each of `index`, which has the rank of `x`."""
    return native.gather(x, dim, index)


def scatter(x: Operand, dim: int, index: Operand, src: Operand) -> Var:
    """A copy of `x` with `src` put where `gather` would read it from."""
    return native.scatter(x, dim, index, src)


def scatter_add(x: Operand, dim: int, index: Operand, src: Operand) -> Var:
    """As `scatter`, but add the values."""
    return native.scatter_add(x, dim, index, src)


def scatter_reduce(
    x: Operand, dim: int, index: Operand, src: Operand, reduce: str, *, include_self: bool = True
) -> Var:
    """As `scatter`, but combine the values that go to one place, and by default what is there.

    The reduction is "sum", "prod", "mean", "amax" or "amin".
    """
    return native.scatter_reduce(x, dim, index, src, reduce, include_self)


def masked_select(x: Operand, mask: Operand) -> Var:
    """The elements at which the bool `mask` holds, as a vector. The two broadcast."""
    return native.masked_select(x, mask)


def nonzero(x: Operand) -> Var:
    """The coordinates of the elements that are not zero, one in each row."""
    return native.nonzero(x)


def pad(x: Operand, pad: Shape, mode: str = "constant", value: float = 0.0) -> Var:
    """Pad before and after the last axis, then the one before it, and so on.

    The mode is "constant", "reflect", "replicate" or "circular". A negative amount crops.
    """
    return native.pad(x, pad, mode, value)


def interpolate(
    x: Operand,
    size: Shape | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    *,
    antialias: bool = False,
) -> Var:
    """Resize the axes after the batch and the channels, to a size or by a factor.

    The mode is "nearest", "nearest-exact", "linear", "bilinear", "trilinear" or "bicubic".
    """
    if isinstance(size, (int, Size)):
        size = (size,) * (as_var(x).ndim - 2)
    return native.interpolate(
        x, size, scale_factor, mode=mode, align_corners=bool(align_corners), antialias=antialias
    )


cat = concat
