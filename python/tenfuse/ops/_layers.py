"""Products, convolutions, normalisations, attention and losses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from .._errors import ModelError
from .._native import ops as native
from .._var import Dims, DTypeLike, Operand, PerAxis, Shape, Var, as_var

__all__ = [
    "adaptive_avg_pool", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d",
    "avg_pool", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "conv", "conv1d", "conv2d", "conv3d", "conv_transpose",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cross_entropy", "det", "einsum",
    "embedding", "group_norm", "grouped_matmul", "instance_norm", "l1_loss", "l2_normalize",
    "layer_norm", "linear", "local_response_norm", "lp_pool", "lp_pool1d", "lp_pool2d", "lp_pool3d",
    "matmul", "max_pool", "max_pool1d", "max_pool1d_with_indices", "max_pool2d",
    "max_pool2d_with_indices", "max_pool3d", "max_pool3d_with_indices", "max_pool_with_indices",
    "max_unpool", "max_unpool1d", "max_unpool2d", "max_unpool3d", "mse_loss",
    "multi_head_attention", "nll_loss", "normalize", "rms_norm", "rotary_embedding",
    "scaled_dot_product_attention", "timestep_embedding",
]  # fmt: skip


def matmul(a: Operand, b: Operand) -> Var:
    """The matrix product as in NumPy: batch axes broadcast, and a vector counts as a matrix."""
    return native.matmul(a, b)


def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Var:
    """`x` times the transpose of the `[outputs, inputs]` weight, plus the bias."""
    return native.linear(x, weight, bias)


def grouped_matmul(
    x: Operand, weights: Operand, groups: Operand, bias: Operand | None = None
) -> Var:
    """Each row of `x` times the weights that its row of `groups` names, plus their bias.

    `[rows, depth]`, `[count, depth, columns]` and `[rows, picks]` give `[rows, picks, columns]`.
    It costs as much as multiplying by all the weights.
    """
    return native.grouped_matmul(x, weights, groups, bias)


def det(x: Operand) -> Var:
    """The determinant of the last two axes."""
    return native.det(x)


def einsum(equation: str, *operands: Operand) -> Var:
    """Einstein summation, such as "bqd,bkd->bqk". Operands are contracted from left to right."""
    return native.einsum(equation, operands)


def embedding(indices: Operand, weight: Operand, padding_idx: int | None = None) -> Var:
    """The rows of `weight` that the indices name. That at `padding_idx` gets no gradient."""
    return native.embedding(indices, weight, padding_idx)


def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Var:
    """Correlate `[batch, channels, *image]` with `[outputs, channels / groups, *window]`.

    The padding may also be "valid" or "same".
    """
    return native.conv(x, weight, bias, groups, padding, stride=stride, dilation=dilation)


def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Var:
    """The transpose of `conv`. The weight is `[channels, outputs / groups, *window]`."""
    return native.conv_transpose(
        x,
        weight,
        bias,
        groups,
        stride=stride,
        padding=padding,
        dilation=dilation,
        output_padding=output_padding,
    )


def max_pool(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Var:
    """The maximum of each window over the axes after the batch and the channels."""
    return native.max_pool(
        x,
        _each(x, kernel_size),
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
    )


def max_pool_with_indices(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> tuple[Var, Var]:
    """`max_pool`, and the row-major position of each maximum within its channel's image."""
    window = _each(x, kernel_size)
    return native.max_pool_with_indices(
        x, window, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode
    )


def max_unpool(
    x: Operand,
    indices: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    output_size: Shape | None = None,
) -> Var:
    """Put the results of `max_pool_with_indices` back into an image of zeros.

    By default that is the smallest that would pool to `x`. Its size may start with the batch and
    the channels.
    """
    if isinstance(output_size, (tuple, list)) and len(output_size) == as_var(x).ndim:
        output_size = output_size[2:]
    window = _each(x, kernel_size)
    return native.max_unpool(x, indices, window, output_size, stride=stride, padding=padding)


def lp_pool(
    x: Operand,
    norm_type: float,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    ceil_mode: bool = False,
    *,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> Var:
    """The p-norm of each window over the axes after the batch and the channels."""
    window = _each(x, kernel_size)
    return native.lp_pool(
        x, norm_type, window, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode
    )


def avg_pool(
    x: Operand,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Var:
    """The mean of each window over the axes after the batch and the channels."""
    return native.avg_pool(
        x,
        _each(x, kernel_size),
        stride=stride,
        padding=padding,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
    )


def adaptive_avg_pool(x: Operand, output_size: PerAxis) -> Var:
    """The means of windows that cover the image evenly, so that it comes to have this size."""
    return native.adaptive_avg_pool(x, _each(x, output_size))


def l2_normalize(x: Operand, axes: Dims = -1, eps: float = 1e-12) -> Var:
    """`x / sqrt(max(sum(x * x), eps))` over these axes."""
    return native.l2_normalize(x, axes, eps)


def normalize(x: Operand, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Var:
    """`x` over its p-norm along `dim`, which counts as at least `eps`."""
    return native.normalize(x, p, dim, eps)


def local_response_norm(
    x: Operand, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Var:
    """`x / (k + alpha * mean(x * x)) ** beta`, with a mean over `size` channels around each."""
    return native.local_response_norm(x, size, alpha, beta, k)


def layer_norm(
    x: Operand,
    normalized_shape: Shape,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Var:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last axes."""
    return native.layer_norm(x, normalized_shape, weight, bias, eps)


def rms_norm(
    x: Operand, normalized_shape: Shape, weight: Operand | None = None, eps: float = 2.0**-23
) -> Var:
    """`x / sqrt(mean(x * x) + eps) * weight` over the last axes."""
    return native.rms_norm(x, normalized_shape, weight, eps)


def group_norm(
    x: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Var:
    """Standardise each group of channels in each sample, then scale and shift each channel."""
    return native.group_norm(x, num_groups, weight, bias, eps)


def instance_norm(
    x: Operand, *, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Var:
    """Standardise each channel of each sample, then scale and shift it."""
    return native.instance_norm(x, weight, bias, eps)


def batch_norm(
    x: Operand,
    running_mean: Operand,
    running_var: Operand,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Var:
    """Standardise each channel by its running statistics, then scale and shift it.

    Training mode uses those of the batch, and moves the running ones towards them by `momentum`.
    """
    return native.batch_norm(x, running_mean, running_var, weight, bias, momentum, eps)


def scaled_dot_product_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    window_size: tuple[int | None, int | None] = (None, None),
) -> Var:
    """`softmax(scale * query @ key.mT + attn_mask) @ value`, over the last two axes.

    A bool mask is true where a query may look, and one that may look nowhere gives zeros. The
    keys and values may have fewer heads, along the third last axis, than the queries.

    With a `softcap`, scores become `softcap * tanh(score / softcap)` ahead of the mask.
    `window_size` limits how many keys a query sees before its own position, and how many after it.
    """
    return native.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=attn_mask,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        softcap=softcap,
        window_size=window_size,
    )


def multi_head_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    num_heads: int,
    *,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    past: tuple[Operand, Operand] | None = None,
    rotary_base: float | None = None,
    rotary_interleaved: bool = False,
    rotary_dim: int | None = None,
    positions: Operand | None = None,
    softcap: float | None = None,
    window_size: tuple[int | None, int | None] = (None, None),
) -> tuple[Var, tuple[Var, Var]]:
    """Attention over projections that are `[batch, length, heads * depth]`.

    It gives a result of that form, and the `[batch, heads, length, depth]` keys and values with the
    new ones after those in `past`. Causal queries, windows and rotary positions follow the past
    too. The keys and values may have fewer heads.
    """
    return native.multi_head_attention(
        query,
        key,
        value,
        num_heads,
        attn_mask=attn_mask,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        past=past,
        rotary_base=rotary_base,
        rotary_interleaved=rotary_interleaved,
        rotary_dim=rotary_dim,
        positions=positions,
        softcap=softcap,
        window_size=window_size,
    )


def rotary_embedding(
    x: Operand,
    positions: Operand | None = None,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
    dim: int | None = None,
) -> Var:
    """Turn pairs of the features of `[..., length, depth]` by angles that grow with the position.

    The positions are `[length]` or `[batch, length]`, and by default count from 0. A pair is one
    feature from each half of the first `dim`, or with `interleaved` two neighbours. The angles are
    never computed in a half type.
    """
    if positions is None:
        positions = native.arange(0, as_var(x).size(-2), 1)
    return native.rotary_embedding(x, positions, base=base, interleaved=interleaved, dim=dim)


def timestep_embedding(
    t: Operand,
    dim: int,
    flip_sin_to_cos: bool = False,
    downscale_freq_shift: float = 1.0,
    scale: float = 1.0,
    max_period: float = 10000,
    dtype: DTypeLike = "float32",
) -> Var:
    """The `[n, dim]` sines and cosines of `n` diffusion timesteps, as in diffusers.

    All of it is computed in float32, with one cast to `dtype` at the end.
    """
    return native.timestep_embedding(
        t,
        dim,
        flip_sin_to_cos=flip_sin_to_cos,
        downscale_freq_shift=downscale_freq_shift,
        scale=scale,
        max_period=max_period,
        dtype=dtype,
    )


def mse_loss(input: Operand, target: Operand, *, reduction: str = "mean") -> Var:
    """`(input - target) ** 2`. The reduction is "mean", "sum" or "none"."""
    return native.mse_loss(input, target, reduction)


def l1_loss(input: Operand, target: Operand, *, reduction: str = "mean") -> Var:
    """`abs(input - target)`."""
    return native.l1_loss(input, target, reduction)


def binary_cross_entropy(input: Operand, target: Operand, *, reduction: str = "mean") -> Var:
    """The cross entropy of probabilities, whose logarithms count as at least -100."""
    return native.binary_cross_entropy(input, target, reduction)


def binary_cross_entropy_with_logits(
    input: Operand, target: Operand, *, pos_weight: Operand | None = None, reduction: str = "mean"
) -> Var:
    """`binary_cross_entropy` of the sigmoid of `input`, without overflow."""
    return native.binary_cross_entropy_with_logits(input, target, pos_weight, reduction)


def cross_entropy(
    input: Operand,
    target: Operand,
    *,
    weight: Operand | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Var:
    """The cross entropy of logits, which are `[classes]` or `[batch, classes, ...]`.

    The target holds class indices and lacks the classes' axis, or holds probabilities and has it.
    """
    return native.cross_entropy(
        input,
        target,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


def nll_loss(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Var:
    """As `cross_entropy`, for an input that holds the logarithms of probabilities."""
    return native.nll_loss(
        input, target, weight=weight, ignore_index=ignore_index, reduction=reduction
    )


def _each(x: Operand, sizes: PerAxis) -> Sequence[int]:
    return sizes if isinstance(sizes, Sequence) else (sizes,) * (as_var(x).ndim - 2)


_P = ParamSpec("_P")
_R = TypeVar("_R")


def _over(
    count: int, general: Callable[Concatenate[Operand, _P], _R]
) -> Callable[Concatenate[Operand, _P], _R]:
    """The form of an operation for a fixed number of image axes."""

    @functools.wraps(general)
    def fixed(x: Operand, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        if as_var(x).ndim != count + 2:
            name = f"{general.__name__}{count}d"
            raise ModelError(f"{name} needs a batch, channels and {count} more axes: {as_var(x)}")
        return general(x, *args, **kwargs)

    return fixed


conv1d = _over(1, conv)
conv2d = _over(2, conv)
conv3d = _over(3, conv)
conv_transpose1d = _over(1, conv_transpose)
conv_transpose2d = _over(2, conv_transpose)
conv_transpose3d = _over(3, conv_transpose)
max_pool1d = _over(1, max_pool)
max_pool2d = _over(2, max_pool)
max_pool3d = _over(3, max_pool)
avg_pool1d = _over(1, avg_pool)
avg_pool2d = _over(2, avg_pool)
avg_pool3d = _over(3, avg_pool)
adaptive_avg_pool1d = _over(1, adaptive_avg_pool)
adaptive_avg_pool2d = _over(2, adaptive_avg_pool)
adaptive_avg_pool3d = _over(3, adaptive_avg_pool)
max_pool1d_with_indices = _over(1, max_pool_with_indices)
max_pool2d_with_indices = _over(2, max_pool_with_indices)
max_pool3d_with_indices = _over(3, max_pool_with_indices)
max_unpool1d = _over(1, max_unpool)
max_unpool2d = _over(2, max_unpool)
max_unpool3d = _over(3, max_unpool)
lp_pool1d = _over(1, lp_pool)
lp_pool2d = _over(2, lp_pool)
lp_pool3d = _over(3, lp_pool)
