"""Sampling, boxes and patches, against NumPy or a few numbers from PyTorch 2.14 and torchvision."""

from typing import Any

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from traced import assert_close, evaluate, normal

import tenfuse
from tenfuse import Spec, nn, ops

IMAGE = normal(2, 4, 7, 9)
RAMP = np.arange(32, dtype=np.float32).reshape(2, 1, 4, 4)


def test_an_affine_grid_can_mirror_an_image() -> None:
    theta = np.float32([[[-1, 0, 0], [0, 1, 0]]] * 2)

    def mirrored(x: Any) -> list[Any]:
        ways = [("bilinear", False), ("bicubic", True), ("nearest", False)]
        return [
            ops.grid_sample(x, ops.affine_grid(theta, x.shape, aligned), mode, "zeros", aligned)
            for mode, aligned in ways
        ]

    assert_close(evaluate(mirrored, IMAGE, fixed={2}), [IMAGE[..., ::-1]] * 3)


def test_what_lies_beyond_an_image() -> None:
    grid, modes = np.float32([[[[1.75, -0.75]]]] * 2), ("zeros", "border", "reflection")
    got = evaluate(lambda x: [ops.grid_sample(x, grid, padding_mode=m) for m in modes], RAMP)
    assert_close([y.ravel() for y in got], [[0, 0], [3, 19], [2, 18]])


def test_the_slope_at_a_pixel_is_that_towards_the_next() -> None:
    row = np.float32([[[[1, 2, 7]]]])
    graph = tenfuse.trace(
        lambda at: ops.grid_sample(row, at, align_corners=True), at=Spec((1, 1, 1, 2))
    )
    module = tenfuse.compile(tenfuse.grad(graph, of="y", wrt=["at"]), "cpu")
    assert_close(module.run({"at": np.zeros((1, 1, 1, 2), "f")})["dy_dat"].ravel(), [5, 0])


def test_whole_offsets_move_a_convolution() -> None:
    weight, bias = normal(6, 2, 2, 3), normal(6)
    offset, mask = np.zeros((2, 24, 6, 7), "f"), np.full((2, 12, 6, 7), 0.5, "f")
    offset[:, 1::2] = 1

    def both(x: Any) -> list[Any]:
        moved = ops.conv2d(ops.pad(x, (-1, 1)) / 2, weight, bias, groups=2)
        return [ops.deform_conv2d(x, offset, weight, bias, mask=mask), moved]

    assert_close(*evaluate(both, IMAGE, fixed={4}))


def test_regions() -> None:
    def pooled(x: Any, rois: Any) -> list[Any]:
        listed = ops.roi_align(x, [rois[:0, 1:], rois[:, 1:]], (1, 2), 0.5, 2, aligned=True)
        return [ops.roi_align(x, rois, (1, 2), 0.5), listed, ops.roi_pool(x, rois, (1, 2), 0.5)]

    got = evaluate(pooled, RAMP, np.float32([[1, 2, 2, 6, 6]]))
    assert_close([y.ravel() for y in got], [[25.5, 26.5], [23, 24], [30, 31]])


@pytest.mark.parametrize(("count", "kept", "by_class"), [(4, [1, 2], [1, 2, 0]), (0, [], [])])
def test_suppression(count: int, kept: list[int], by_class: list[int]) -> None:
    boxes = np.float32([[0, 0, 4, 4], [0, 0, 4, 5], [-9, -9, -5, -5], [0, 1, 4, 5]])
    scores, classes = np.float32([-3, 2, 1, 0]), np.array([-7, 10**9, -7, 10**9])
    got = evaluate(
        lambda b, s, c: [ops.nms(b, s, 0.5), ops.batched_nms(b, s, c, 0.5)],
        *(x[:count] for x in (boxes, scores, classes)),
    )
    assert [y.tolist() for y in got] == [kept, by_class]


def test_pooling_and_unpooling() -> None:
    def pooled(x: Any) -> list[Any]:
        top, at = ops.max_pool2d_with_indices(x, 2)
        back = ops.max_unpool2d(top, at, 2, output_size=x.shape)
        return [top, at, back, ops.lp_pool2d(x, 3, 2)]

    top, at, back, norms = evaluate(pooled, IMAGE)
    windows = sliding_window_view(IMAGE, (2, 2), (2, 3))[:, :, ::2, ::2]
    assert_close([top, norms], [windows.max((4, 5)), (abs(windows) ** 3).sum((4, 5)) ** (1 / 3)])
    picked = np.take_along_axis(IMAGE.reshape(2, 4, -1), at.reshape(2, 4, -1), 2)
    assert_close([picked, back], [top.reshape(2, 4, -1), IMAGE * np.isin(IMAGE, top)])
    with pytest.raises(tenfuse.InputError, match="out of range"):
        evaluate(lambda x, at: ops.max_unpool2d(x, at, 2), top, np.full_like(at, 48))


def test_fold_adds_up_what_unfold_gives() -> None:
    def both(x: Any) -> list[Any]:
        columns = ops.unfold(x, (2, 3), stride=(1, 3))
        return [columns, ops.fold(columns, x.shape[2:], (2, 3), stride=(1, 3))]

    windows = sliding_window_view(IMAGE, (2, 3), (2, 3))[:, :, :, ::3].transpose(0, 1, 4, 5, 2, 3)
    overlaps = np.array([1, 2, 2, 2, 2, 2, 1])[:, None]
    assert_close(evaluate(both, IMAGE), [windows.reshape(2, 24, 18), IMAGE * overlaps])


def test_shuffling_and_cropping() -> None:
    def moved(x: Any) -> list[Any]:
        shuffled = nn.PixelShuffle(2)(x)
        return [shuffled, nn.PixelUnshuffle(2)(shuffled[0]), ops.center_crop(x, (4, 12))]

    shuffled = IMAGE.reshape(2, 2, 2, 7, 9).transpose(0, 3, 1, 4, 2).reshape(2, 1, 14, 18)
    cropped = np.pad(IMAGE[:, :, 2:6], [(0, 0)] * 3 + [(1, 2)])
    assert_close(evaluate(moved, IMAGE), [shuffled, IMAGE[0], cropped])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.grid_sample(x, x), "the grid does not fit"),
        (lambda x: ops.affine_grid(x, (2, 4)), "not a batch, channels and an image"),
        (lambda x: ops.deform_conv2d(x, x, normal(1, 4, 3, 3)), "multiple of 18"),
        (lambda x: ops.deform_conv2d(x, x, normal(1, 0, 1, 1)), "multiple of the weight's"),
        (lambda x: ops.roi_align(x, x[0, 0], 2), "a region has five numbers"),
        (lambda x: ops.roi_pool(x, x[0, 0, :, :5], 0), "the output size cannot be"),
        (lambda x: ops.nms(x[0, 0], x[0, 0, 0], 0.5), "not one box per score"),
        (lambda x: ops.lp_pool(x, 0, 2), "p must be positive"),
        (lambda x: ops.max_unpool(x, x[0].to("int64"), 2), "not one index for each element"),
        (lambda x: ops.unfold(x, 0), "is empty"),
        (lambda x: ops.unfold(x[0], 2), "must have a batch"),
        (lambda x: ops.fold(x[0], (5, 5), 1), "not one column for each window"),
        (lambda x: ops.fold(x[0], (5, 5), (1,)), "does not fit the image"),
        (lambda x: ops.pixel_shuffle(x, 3), "in squares of 3 by 3"),
        (lambda x: ops.pixel_unshuffle(x, 0), "the factor cannot be 0"),
        (lambda x: ops.center_crop(x[0, 0, 0], 2), "more sizes than there are axes"),
    ],
)
def test_a_bad_argument_is_refused(function: Any, message: str) -> None:
    with pytest.raises(tenfuse.ModelError, match=message):
        tenfuse.trace(function, x=Spec(IMAGE.shape))
