"""Activations, pooling and losses as modules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from .. import ops
from .._var import Operand, PerAxis, Var
from ._module import Module

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AvgPool1d", "AvgPool2d",
    "AvgPool3d", "BCELoss", "BCEWithLogitsLoss", "CELU", "CrossEntropyLoss", "Dropout", "ELU",
    "Flatten", "GELU", "GLU", "Hardshrink", "Hardsigmoid", "Hardswish", "Identity", "L1Loss",
    "LeakyReLU", "LocalResponseNorm", "LogSoftmax", "MSELoss", "MaxPool1d", "MaxPool2d",
    "MaxPool3d", "Mish", "NLLLoss", "PixelShuffle", "PixelUnshuffle", "ReLU", "ReLU6", "SELU",
    "SiLU", "Sigmoid", "Softmax", "Softplus", "Softshrink", "Softsign", "Tanh", "Threshold",
    "Upsample",
]  # fmt: skip


class ReLU(Module):
    """`ops.relu`."""

    def forward(self, x: Operand) -> Var:
        return ops.relu(x)


class ReLU6(Module):
    """`ops.relu6`."""

    def forward(self, x: Operand) -> Var:
        return ops.relu6(x)


class SiLU(Module):
    """`ops.silu`."""

    def forward(self, x: Operand) -> Var:
        return ops.silu(x)


class Mish(Module):
    """`ops.mish`."""

    def forward(self, x: Operand) -> Var:
        return ops.mish(x)


class Sigmoid(Module):
    """`ops.sigmoid`."""

    def forward(self, x: Operand) -> Var:
        return ops.sigmoid(x)


class Tanh(Module):
    """`ops.tanh`."""

    def forward(self, x: Operand) -> Var:
        return ops.tanh(x)


class Softplus(Module):
    """`ops.softplus`."""

    def forward(self, x: Operand) -> Var:
        return ops.softplus(x)


class Hardsigmoid(Module):
    """`ops.hardsigmoid`."""

    def forward(self, x: Operand) -> Var:
        return ops.hardsigmoid(x)


class Hardswish(Module):
    """`ops.hardswish`."""

    def forward(self, x: Operand) -> Var:
        return ops.hardswish(x)


@dataclass(eq=False)
class GELU(Module):
    """`ops.gelu`."""

    approximate: str = "none"

    def forward(self, x: Operand) -> Var:
        return ops.gelu(x, self.approximate)


@dataclass(eq=False)
class LeakyReLU(Module):
    """`ops.leaky_relu`."""

    negative_slope: float = 0.01

    def forward(self, x: Operand) -> Var:
        return ops.leaky_relu(x, self.negative_slope)


@dataclass(eq=False)
class ELU(Module):
    """`ops.elu`."""

    alpha: float = 1.0

    def forward(self, x: Operand) -> Var:
        return ops.elu(x, self.alpha)


class SELU(Module):
    """`ops.selu`."""

    def forward(self, x: Operand) -> Var:
        return ops.selu(x)


class Softsign(Module):
    """`ops.softsign`."""

    def forward(self, x: Operand) -> Var:
        return ops.softsign(x)


@dataclass(eq=False)
class CELU(Module):
    """`ops.celu`."""

    alpha: float = 1.0

    def forward(self, x: Operand) -> Var:
        return ops.celu(x, self.alpha)


@dataclass(eq=False)
class Softshrink(Module):
    """`ops.softshrink`."""

    lambd: float = 0.5

    def forward(self, x: Operand) -> Var:
        return ops.softshrink(x, self.lambd)


@dataclass(eq=False)
class Hardshrink(Module):
    """`ops.hardshrink`."""

    lambd: float = 0.5

    def forward(self, x: Operand) -> Var:
        return ops.hardshrink(x, self.lambd)


@dataclass(eq=False)
class Threshold(Module):
    """`ops.threshold`."""

    threshold: float
    value: float

    def forward(self, x: Operand) -> Var:
        return ops.threshold(x, self.threshold, self.value)


@dataclass(eq=False)
class GLU(Module):
    """`ops.glu`."""

    dim: int = -1

    def forward(self, x: Operand) -> Var:
        return ops.glu(x, self.dim)


@dataclass(eq=False)
class PixelShuffle(Module):
    """`ops.pixel_shuffle`."""

    upscale_factor: int

    def forward(self, x: Operand) -> Var:
        return ops.pixel_shuffle(x, self.upscale_factor)


@dataclass(eq=False)
class PixelUnshuffle(Module):
    """`ops.pixel_unshuffle`."""

    downscale_factor: int

    def forward(self, x: Operand) -> Var:
        return ops.pixel_unshuffle(x, self.downscale_factor)


@dataclass(eq=False)
class LocalResponseNorm(Module):
    """`ops.local_response_norm`."""

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def forward(self, x: Operand) -> Var:
        return ops.local_response_norm(x, self.size, self.alpha, self.beta, self.k)


@dataclass(eq=False)
class Softmax(Module):
    """`ops.softmax`."""

    dim: int = -1

    def forward(self, x: Operand) -> Var:
        return ops.softmax(x, self.dim)


@dataclass(eq=False)
class LogSoftmax(Module):
    """`ops.log_softmax`."""

    dim: int = -1

    def forward(self, x: Operand) -> Var:
        return ops.log_softmax(x, self.dim)


@dataclass(eq=False)
class Dropout(Module):
    """`ops.dropout`."""

    p: float = 0.5

    def forward(self, x: Operand) -> Var:
        return ops.dropout(x, self.p)


@dataclass(eq=False)
class Flatten(Module):
    """`ops.flatten`."""

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, x: Operand) -> Var:
        return ops.flatten(x, self.start_dim, self.end_dim)


class Identity(Module):
    """Gives its input."""

    def forward(self, x: Var) -> Var:
        return x


@dataclass(eq=False)
class Upsample(Module):
    """`ops.interpolate`."""

    size: PerAxis | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None

    def forward(self, x: Operand) -> Var:
        return ops.interpolate(x, self.size, self.scale_factor, self.mode, self.align_corners)


@dataclass(eq=False)
class _MaxPool(Module):
    _function: ClassVar[Callable[..., Var]]
    kernel_size: PerAxis
    stride: PerAxis | None = None
    padding: PerAxis = 0
    dilation: PerAxis = 1
    ceil_mode: bool = field(default=False, kw_only=True)

    def forward(self, x: Operand) -> Var:
        return type(self)._function(
            x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )


class MaxPool1d(_MaxPool):
    """`ops.max_pool` over one axis."""

    _function = ops.max_pool1d


class MaxPool2d(_MaxPool):
    """`ops.max_pool` over two axes."""

    _function = ops.max_pool2d


class MaxPool3d(_MaxPool):
    """`ops.max_pool` over three axes."""

    _function = ops.max_pool3d


@dataclass(eq=False)
class _AvgPool(Module):
    _function: ClassVar[Callable[..., Var]]
    kernel_size: PerAxis
    stride: PerAxis | None = None
    padding: PerAxis = 0
    ceil_mode: bool = False
    count_include_pad: bool = True

    def forward(self, x: Operand) -> Var:
        return type(self)._function(
            x, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        )


class AvgPool1d(_AvgPool):
    """`ops.avg_pool` over one axis."""

    _function = ops.avg_pool1d


class AvgPool2d(_AvgPool):
    """`ops.avg_pool` over two axes."""

    _function = ops.avg_pool2d


class AvgPool3d(_AvgPool):
    """`ops.avg_pool` over three axes."""

    _function = ops.avg_pool3d


@dataclass(eq=False)
class _AdaptiveAvgPool(Module):
    _function: ClassVar[Callable[..., Var]]
    output_size: PerAxis

    def forward(self, x: Operand) -> Var:
        return type(self)._function(x, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`ops.adaptive_avg_pool` over one axis."""

    _function = ops.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`ops.adaptive_avg_pool` over two axes."""

    _function = ops.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`ops.adaptive_avg_pool` over three axes."""

    _function = ops.adaptive_avg_pool3d


@dataclass(eq=False, kw_only=True)
class MSELoss(Module):
    """`ops.mse_loss`."""

    reduction: str = "mean"

    def forward(self, input: Operand, target: Operand) -> Var:
        return ops.mse_loss(input, target, reduction=self.reduction)


@dataclass(eq=False, kw_only=True)
class L1Loss(Module):
    """`ops.l1_loss`."""

    reduction: str = "mean"

    def forward(self, input: Operand, target: Operand) -> Var:
        return ops.l1_loss(input, target, reduction=self.reduction)


@dataclass(eq=False, kw_only=True)
class BCELoss(Module):
    """`ops.binary_cross_entropy`."""

    reduction: str = "mean"

    def forward(self, input: Operand, target: Operand) -> Var:
        return ops.binary_cross_entropy(input, target, reduction=self.reduction)


@dataclass(eq=False, kw_only=True)
class BCEWithLogitsLoss(Module):
    """`ops.binary_cross_entropy_with_logits`."""

    reduction: str = "mean"
    pos_weight: Operand | None = None

    def forward(self, input: Operand, target: Operand) -> Var:
        return ops.binary_cross_entropy_with_logits(
            input, target, reduction=self.reduction, pos_weight=self.pos_weight
        )


@dataclass(eq=False, kw_only=True)
class CrossEntropyLoss(Module):
    """`ops.cross_entropy`."""

    weight: Operand | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0

    def forward(self, input: Operand, target: Operand) -> Var:
        return ops.cross_entropy(
            input,
            target,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


@dataclass(eq=False, kw_only=True)
class NLLLoss(Module):
    """`ops.nll_loss`."""

    weight: Operand | None = None
    ignore_index: int = -100
    reduction: str = "mean"

    def forward(self, input: Operand, target: Operand) -> Var:
        return ops.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )
