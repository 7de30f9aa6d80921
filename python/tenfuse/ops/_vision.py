"""Sampling and rearranging images, and boxes as in torchvision."""

from __future__ import annotations

from collections.abc import Sequence

from .._native import ops as native
from .._var import Operand, PerAxis, Shape, Size, Var, as_var
from ._layers import _over

__all__ = [
    "affine_grid", "batched_nms", "center_crop", "deform_conv", "deform_conv2d", "fold",
    "grid_sample", "nms", "pixel_shuffle", "pixel_unshuffle", "roi_align", "roi_pool", "unfold",
]  # fmt: skip


def grid_sample(
    x: Operand,
    grid: Operand,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Var:
    """Read `[batch, channels, *image]` at the points of a `[batch, *points, axes]` grid.

    A point's coordinates run from -1 to 1, and that along the image's last axis comes first. The
    mode is "bilinear", "nearest" or "bicubic", and the padding "zeros", "border" or "reflection".
    """
    return native.grid_sample(
        x, grid, mode=mode, padding_mode=padding_mode, align_corners=bool(align_corners)
    )


def affine_grid(theta: Operand, size: Shape, align_corners: bool | None = None) -> Var:
    """The grid with which `grid_sample` applies `[batch, axes, axes + 1]` affine maps.

    The size is that of the sampled result, `[batch, channels, *image]`.
    """
    return native.affine_grid(theta, size, bool(align_corners))


def deform_conv(
    x: Operand,
    offset: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: Operand | None = None,
) -> Var:
    """A `conv` whose taps are moved by offsets, and weighed by a mask.

    The offsets are `[batch, sets * taps * axes, *result]` and the mask is
    `[batch, sets * taps, *result]`, where each set serves an equal share of the channels.
    """
    return native.deform_conv(
        x, offset, weight, bias, mask, stride=stride, padding=padding, dilation=dilation
    )


def unfold(
    x: Operand,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Var:
    """The windows that a `conv` would read, as `[batch, channels * taps, windows]`.

    One size stands for a square.
    """
    window = kernel_size if isinstance(kernel_size, Sequence) else (kernel_size,) * 2
    return native.unfold(x, window, dilation=dilation, padding=padding, stride=stride)


def fold(
    x: Operand,
    output_size: Sequence[int | Size] | int | Size,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Var:
    """The transpose of `unfold`: add windows into an image. One size stands for a square."""
    image = output_size if isinstance(output_size, Sequence) else (output_size,) * 2
    window = kernel_size if isinstance(kernel_size, Sequence) else (kernel_size,) * len(image)
    return native.fold(x, image, window, dilation=dilation, padding=padding, stride=stride)


def pixel_shuffle(x: Operand, upscale_factor: int) -> Var:
    """From `[..., channels * r * r, height, width]` to `[..., channels, height * r, width * r]`."""
    return native.pixel_shuffle(x, upscale_factor)


def pixel_unshuffle(x: Operand, downscale_factor: int) -> Var:
    """The inverse of `pixel_shuffle`."""
    return native.pixel_unshuffle(x, downscale_factor)


def center_crop(x: Operand, output_size: Shape) -> Var:
    """Crop the last axes about their centres, or pad with zeros those that are too short.

    One size that is not in a sequence stands for a square.
    """
    if isinstance(output_size, (int, str, Size)):
        output_size = (output_size,) * 2
    return native.center_crop(x, output_size)


def roi_align(
    x: Operand,
    boxes: Operand | Sequence[Operand],
    output_size: PerAxis,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Var:
    """Cut regions of `[batch, channels, height, width]` into bins, each a mean of samples.

    The boxes are rows of `image, x1, y1, x2, y2`, or for each image a tensor of the last four.
    They get no gradient. A ratio that is not positive takes one sample for each pixel.
    """
    return native.roi_align(
        x,
        _regions(boxes),
        output_size,
        spatial_scale=spatial_scale,
        sampling_ratio=sampling_ratio if sampling_ratio > 0 else None,
        aligned=aligned,
    )


def roi_pool(
    x: Operand, boxes: Operand | Sequence[Operand], output_size: PerAxis, spatial_scale: float = 1.0
) -> Var:
    """As `roi_align`, but a bin is the maximum of whole pixels."""
    return native.roi_pool(x, _regions(boxes), output_size, spatial_scale)


def nms(boxes: Operand, scores: Operand, iou_threshold: float) -> Var:
    """Non-maximum suppression, in float32: the positions of the boxes to keep, best first.

    A box is a row of `x1, y1, x2, y2`. It is dropped if its intersection over union with a better
    one that is kept exceeds the threshold, or if its score is minus infinity.
    """
    return native.nms(boxes, scores, iou_threshold)


def batched_nms(boxes: Operand, scores: Operand, idxs: Operand, iou_threshold: float) -> Var:
    """As `nms`, but boxes whose classes in `idxs` differ leave each other alone."""
    return native.batched_nms(boxes, scores, idxs, iou_threshold)


def _regions(boxes: Operand | Sequence[Operand]) -> Operand:
    if not isinstance(boxes, Sequence):
        return boxes
    # A half type would round the position of an image in a large batch.
    wide = (x if x.dtype.itemsize > 2 else x.to("float32") for x in map(as_var, boxes))
    return native.concat([native.pad(x, (1, 0), "constant", at) for at, x in enumerate(wide)], 0)


deform_conv2d = _over(2, deform_conv)
