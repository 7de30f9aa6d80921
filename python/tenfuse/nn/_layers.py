"""Layers with parameters, which the extension module makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from .. import _native, ops
from .._errors import InputError
from .._native import layers
from .._var import Operand, Parameter, PerAxis, Var
from ._module import Module

__all__ = [
    "BatchNorm", "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "Conv1d", "Conv2d", "Conv3d",
    "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d", "Embedding", "GroupNorm", "LayerNorm",
    "Linear", "RMSNorm", "TimestepEmbedding", "Timesteps",
]  # fmt: skip


def initialize(module: Module, members: _native._Members) -> None:
    """Give a module the parameters of a new layer. Any layers within that are linear."""
    for path, native in members:
        child, _, name = path.rpartition(".")
        owner = vars(module).setdefault(child, object.__new__(Linear)) if child else module
        setattr(owner, name, Parameter._of(native))


class Linear(Module):
    """`ops.linear`, with a weight of `[out_features, in_features]`."""

    weight: Parameter
    bias: Parameter | None = None

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        initialize(self, layers.Linear(in_features, out_features, bias))

    @property
    def in_features(self) -> int:
        """The width of the input."""
        return int(self.weight.shape[1])

    @property
    def out_features(self) -> int:
        """The width of the result."""
        return int(self.weight.shape[0])

    def forward(self, x: Operand) -> Var:
        return ops.linear(x, self.weight, self.bias)


class Embedding(Module):
    """`ops.embedding`. The row at `padding_idx` starts as zeros, and gets no gradient."""

    weight: Parameter

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        initialize(self, layers.Embedding(num_embeddings, embedding_dim, padding_idx))
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_idx

    def forward(self, x: Operand) -> Var:
        return ops.embedding(x, self.weight, self.padding_idx)


class _Conv(Module):
    _make: ClassVar[Callable[[int, int, PerAxis, int, bool], _native._Members]]
    weight: Parameter
    bias: Parameter | None = None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        initialize(self, type(self)._make(in_channels, out_channels, kernel_size, groups, bias))
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.stride, self.padding, self.dilation = stride, padding, dilation

    def forward(self, x: Operand) -> Var:
        geometry = self.stride, self.padding, self.dilation
        return ops.conv(x, self.weight, self.bias, *geometry, self.groups)


class _ConvTranspose(Module):
    _make: ClassVar[Callable[[int, int, PerAxis, int, bool], _native._Members]]
    weight: Parameter
    bias: Parameter | None = None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
    ) -> None:
        initialize(self, type(self)._make(in_channels, out_channels, kernel_size, groups, bias))
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.output_padding = output_padding

    def forward(self, x: Operand) -> Var:
        geometry = self.stride, self.padding, self.output_padding
        return ops.conv_transpose(x, self.weight, self.bias, *geometry, self.groups, self.dilation)


class Conv1d(_Conv):
    """`ops.conv` over one axis."""

    _make = layers.Conv1d


class Conv2d(_Conv):
    """`ops.conv` over two axes."""

    _make = layers.Conv2d


class Conv3d(_Conv):
    """`ops.conv` over three axes."""

    _make = layers.Conv3d


class ConvTranspose1d(_ConvTranspose):
    """`ops.conv_transpose` over one axis."""

    _make = layers.ConvTranspose1d


class ConvTranspose2d(_ConvTranspose):
    """`ops.conv_transpose` over two axes."""

    _make = layers.ConvTranspose2d


class ConvTranspose3d(_ConvTranspose):
    """`ops.conv_transpose` over three axes."""

    _make = layers.ConvTranspose3d


class _Normalization(Module):
    weight: Parameter | None = None
    bias: Parameter | None = None

    def _initialize(self, members: _native._Members, eps: float, affine: bool) -> None:
        initialize(self, members)
        self.eps = eps
        if not affine:
            self.weight = self.bias = None


class LayerNorm(_Normalization):
    """`ops.layer_norm` over last axes of this shape."""

    def __init__(
        self,
        normalized_shape: PerAxis,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self._initialize(layers.LayerNorm(normalized_shape), eps, elementwise_affine)
        self.normalized_shape = normalized_shape
        if not bias:
            self.bias = None

    def forward(self, x: Operand) -> Var:
        return ops.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Normalization):
    """`ops.rms_norm` over last axes of this shape. The default `eps` is that of float32."""

    def __init__(
        self, normalized_shape: PerAxis, eps: float = 2.0**-23, elementwise_affine: bool = True
    ) -> None:
        self._initialize(layers.RMSNorm(normalized_shape), eps, elementwise_affine)
        self.normalized_shape = normalized_shape

    def forward(self, x: Operand) -> Var:
        return ops.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Normalization):
    """`ops.group_norm`."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        self._initialize(layers.GroupNorm(num_groups, num_channels), eps, affine)
        self.num_groups = num_groups

    def forward(self, x: Operand) -> Var:
        return ops.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class BatchNorm(_Normalization):
    """`ops.batch_norm`, for any number of image axes."""

    running_mean: Parameter
    running_var: Parameter
    num_batches_tracked: Parameter

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True
    ) -> None:
        self._initialize(layers.BatchNorm(num_features), eps, affine)
        self.momentum = momentum

    def forward(self, x: Operand) -> Var:
        operands = self.running_mean, self.running_var, self.weight, self.bias
        return ops.batch_norm(x, *operands, momentum=self.momentum, eps=self.eps)


BatchNorm1d = BatchNorm2d = BatchNorm3d = BatchNorm


class Timesteps(Module):
    """`ops.timestep_embedding`, computed in float32 and cast to the type that `to` last set."""

    result_type: Parameter
    """An empty buffer, through which `to` reaches the type of the result."""

    def __init__(
        self,
        num_channels: int,
        flip_sin_to_cos: bool = False,
        downscale_freq_shift: float = 1.0,
        scale: float = 1.0,
        max_period: float = 10000,
    ) -> None:
        initialize(self, layers.Timesteps(num_channels))
        self.num_channels, self.flip_sin_to_cos = num_channels, flip_sin_to_cos
        self.downscale_freq_shift, self.scale = downscale_freq_shift, scale
        self.max_period = max_period

    def forward(self, timesteps: Operand) -> Var:
        form = self.flip_sin_to_cos, self.downscale_freq_shift, self.scale, self.max_period
        return ops.timestep_embedding(timesteps, self.num_channels, *form, self.result_type.dtype)


class TimestepEmbedding(Module):
    """Linear, SiLU and Linear on the result of `Timesteps`, named as in diffusers."""

    linear_1: Linear
    cond_proj: Linear | None = None
    linear_2: Linear

    def __init__(
        self, in_channels: int, time_embed_dim: int, *, cond_proj_dim: int | None = None
    ) -> None:
        initialize(self, layers.TimestepEmbedding(in_channels, time_embed_dim, cond_proj_dim))

    def forward(self, sample: Operand, condition: Operand | None = None) -> Var:
        """Add the projection of any condition first."""
        if condition is not None:
            if self.cond_proj is None:
                raise InputError("a condition needs a TimestepEmbedding with a cond_proj_dim")
            sample = sample + self.cond_proj(condition)
        hidden = self.linear_1(ops.cast(sample, self.linear_1.weight.dtype))
        result: Var = self.linear_2(ops.silu(hidden))
        return result
