"""Where tenfuse may differ from ONNX Runtime. Each case names its row in docs/onnx.md."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from .node import Node
from .values import Array


class Use:
    """One result of a node in one call. It is the one `at` that place among those with names."""

    def __init__(self, node: Node, call: int, results: list[Any], at: int) -> None:
        self.name, self.version, self.get = node.name, node.version, node.get
        self.operands: dict[int, Any] = {at: x.data[call] for at, x in node.operands.items()}
        self.is_nested = node.scope.depth > 0
        self.at, self.y = at, results[at]

    @property
    def x(self) -> Array:
        first: Array = self.operands[0]
        return first

    def is_dilated(self, window: Any) -> bool:
        return bool(((np.array(window) - 1) * (np.array(self.get("dilations", 1)) - 1)).any())

    def pads_itself(self, mode: str) -> bool:
        return mode in self.get("auto_pad", "")

    def room(self) -> Array:
        """By how much each padded axis is longer than a pool's window."""
        window = np.array(self.get("kernel_shape"))
        pads = np.reshape(self.get("pads", [0] * 2 * len(window)), (2, -1)).sum(0)
        return np.asarray(self.x.shape[2:] + pads - (window - 1) * self.get("dilations", 1) - 1)


Predicate = Callable[[Use], object]
LISTED: list[tuple[list[str], str, Predicate]] = []


def listed(operators: str, row: str) -> Callable[[Predicate], Predicate]:
    def register(predicate: Predicate) -> Predicate:
        LISTED.append((operators.split(), row, predicate))
        return predicate

    return register


def has_listed(operator: str) -> bool:
    return any(operator in names for names, _, _ in LISTED)


def row_for(use: Use) -> str | None:
    return next((row for names, row, holds in LISTED if use.name in names and holds(use)), None)


@listed("AffineGrid", "AffineGrid with `align_corners` on an axis of size 1")
def _single_corner(use: Use) -> object:
    return use.get("align_corners") and 1 in use.operands[1][2:]


@listed("Attention", "Attention's masked scores")
def _masked_scores(use: Use) -> object:
    return use.get("qk_matmul_output_mode") == 2 and (use.y == np.finfo(use.y.dtype).min).any()


@listed("Col2Im", "Col2Im with dilations, in one or three dimensions")
def _dilated_columns(use: Use) -> object:
    return len(use.operands[1]) != 2 and use.is_dilated(use.operands[2])


@listed("ConvTranspose", "ConvTranspose with SAME")
def _transposed_same(use: Use) -> object:
    sizes = use.x.shape[2:] * np.array(use.get("strides", 1))
    is_same = use.pads_itself("SAME") and not use.get("output_shape")
    return is_same and list(sizes) != list(use.y.shape[2:])


@listed("Dropout", "Dropout's mask before opset 12")
def _old_mask(use: Use) -> object:
    return use.version < 12 and use.at == 1


@listed("GRU LSTM RNN", "A recurrent sample of length 0")
def _no_steps(use: Use) -> object:
    is_empty = not use.x.shape[use.get("layout")] or 0 in use.operands.get(4, [])
    return is_empty and use.y.ndim == 3 and (5 in use.operands or 6 in use.operands)


@listed("MeanVarianceNormalization", "MeanVarianceNormalization of equal elements")
def _no_variance(use: Use) -> object:
    return use.version >= 9 and np.isnan(use.y).any()


@listed("NonZero", "NonZero of a scalar")
def _scalar(use: Use) -> object:
    return use.x.ndim == 0


@listed("Resize", "Resize with a negative axis and `keep_aspect_ratio_policy`")
def _negative_axis(use: Use) -> object:
    keeps = use.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    return keeps and min(use.get("axes", [0])) < 0


@listed("Squeeze", "Squeeze with an empty list of axes")
def _no_axes(use: Use) -> object:
    return 1 in use.operands and not use.operands[1].size and 1 in use.x.shape


POOLS = "AveragePool LpPool MaxPool"


@listed("Attention", "Attention with `is_causal`, one query and several new keys")
def _one_query(use: Use) -> object:
    return use.get("is_causal") and use.x.shape[-2] == 1 and use.operands[1].shape[-2] > 1


@listed("DFT", "An inverse one-sided DFT with too many frequencies, or too few")
def _unfit_frequencies(use: Use) -> object:
    axis = int(use.operands.get(2, -2)) if use.version >= 20 else use.get("axis", 1)
    is_real = use.get("inverse") and use.get("onesided")
    return is_real and use.x.shape[axis] != use.y.shape[axis] // 2 + 1


@listed("ConvInteger MatMulInteger QLinearConv QLinearMatMul", "An integer product of no terms")
def _no_terms(use: Use) -> object:
    return use.x.shape[1 if "Conv" in use.name else -1] == 0


@listed("NegativeLogLikelihoodLoss ReduceMean SoftmaxCrossEntropyLoss", "The mean of no elements")
def _empty_mean(use: Use) -> object:
    return use.get("reduction", "mean") == "mean" and not use.x.size


@listed("OneHot", "OneHot of a negative index before opset 11")
def _negative_class(use: Use) -> object:
    return use.version < 11 and (use.x < 0).any()


@listed(POOLS, "Pooling with `auto_pad`")
def _automatic_padding(use: Use) -> object:
    window, strides = use.get("kernel_shape"), np.array(use.get("strides", 1))
    if use.pads_itself("SAME"):
        return use.is_dilated(window) or (strides > window).any()
    return use.pads_itself("VALID") and use.get("ceil_mode") and (use.room() % strides).any()


@listed(POOLS, "A pool's window that overhangs its padded input by less than a stride")
def _overhang(use: Use) -> object:
    room, strides = use.room(), np.array(use.get("strides", 1))
    is_short = ((-strides < room) & (room < 0)).any()
    return is_short and not use.get("ceil_mode") and not use.pads_itself("SAME")


@listed("AveragePool", "AveragePool with `ceil_mode`")
def _dilated_overhang(use: Use) -> object:
    is_dilated = max(use.get("dilations", [1])) > 1
    return use.get("ceil_mode") and use.get("count_include_pad") and is_dilated


@listed("Resize Upsample", "Resize of integers, unless it takes the nearest")
def _blended_integers(use: Use) -> object:
    return use.x.dtype.kind != "f" and use.get("mode", "nearest") != "nearest"


@listed("Resize Upsample", "Resize by scales that change no size")
def _same_sizes(use: Use) -> object:
    scales = use.operands.get(1 if use.version < 11 else 2, use.get("scales", []))
    stays = np.equal(use.x.shape, use.y.shape)
    if not len(scales) or not (stays.all() or use.get("antialias")):
        return False
    return (stays[list(use.get("axes", range(use.x.ndim)))] & (np.array(scales) != 1)).any()


@listed("Cast", "A cast to 4-bit integers")
def _nibble_ties(use: Use) -> object:
    return use.get("to") in (TensorProto.INT4, TensorProto.UINT4) and (use.x % 1 == 0.5).any()


@listed("Loop", "What a Loop collects in no iterations")
def _no_iterations(use: Use) -> object:
    return use.at >= len(use.get("body").input) - 2 and len(use.y) == 0


@listed("Loop", "A Loop with a count and no condition")
def _ignored_condition(use: Use) -> object:
    body = use.get("body")
    copies = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity"}
    condition = copies.get(body.output[0].name, body.output[0].name)
    return 1 not in use.operands and condition != body.input[1].name


@listed("ReduceLogSumExp", "ReduceLogSumExp of integers")
def _integer_powers(use: Use) -> object:
    return use.x.dtype.kind != "f"


@listed("SplitToSequence", "SplitToSequence with `split` and without `keepdims`")
def _dropped_axis(use: Use) -> object:
    return 1 in use.operands and use.operands[1].ndim == 0 and not use.get("keepdims", 1)


@listed("BatchNormalization", "BatchNormalization that trains, in a loop")
def _overwritten_statistics(use: Use) -> object:
    return use.is_nested and use.at > 0


@listed("Resize", "Resize with `tf_crop_and_resize`, along an axis that keeps its size")
def _uncropped(use: Use) -> object:
    if use.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        return False
    axes, (starts, ends) = use.get("axes", range(use.x.ndim)), use.operands[1].reshape(2, -1)
    stays = np.equal(use.x.shape, use.y.shape)[list(axes)]
    return (stays & ((starts != 0) | (ends != 1))).any()


@listed("Slice", "Slice backwards to the largest integer")
def _backwards_to_the_top(use: Use) -> object:
    is_largest = np.isin(use.operands.get(2, []), [2**31 - 1, 2**63 - 1])
    return (is_largest & (use.operands.get(4, 1) < 0)).any()


@listed("LayerNormalization", "LayerNormalization's statistics before opset 17")
def _lost_axes(use: Use) -> object:
    return use.version < 17 and use.y.ndim != use.x.ndim


@listed("Loop Scan", "A body that gives one of its own inputs")
def _passed_on(use: Use) -> object:
    body = use.get("body")
    inputs, outputs = [x.name for x in body.input], [x.name for x in body.output]
    if use.name == "Loop":
        return inputs[0] in outputs
    return set(inputs) & set(outputs)


@listed("GRU LSTM RNN", "A recurrent layer whose input has width 0")
def _no_features(use: Use) -> object:
    return use.x.shape[2] == 0
