"""Both front ends give PyTorch's values and gradients at kinks, ties and infinities.

The expected numbers were computed by PyTorch 2.14, but for the gradient of clip at its bounds:
see docs/numerics.md. The gradient is that of the sum of the result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from models import parse

import tenfuse
from tenfuse import ops

INF, NAN = np.inf, np.nan
SIXTH = "<alpha = 0.16666667, beta = 0.5>"
SEEN = [[True, True], [False, False]]
BLIND = "mask = Constant <value = bool[2, 2] {1, 1, 0, 0}> ()"

# The ONNX nodes from x to y, the same as a function, x, y and the gradient.
Case = tuple[str, Callable[[Any], Any], Any, Any, Any]
CASES: dict[str, Case] = {
    "relu": ("y = Relu(x)", ops.relu, [-INF, 0, INF], [0, 0, INF], [0, 0, 1]),
    "softsign": ("y = Softsign(x)", ops.softsign, [-1, 0, 3], [-0.5, 0, 0.75], [0.25, 1, 0.0625]),
    "leaky_relu": (
        "y = LeakyRelu <alpha = 0.25> (x)",
        lambda x: ops.leaky_relu(x, 0.25),
        [-INF, 0, INF],
        [-INF, 0, INF],
        [0.25, 0.25, 1],
    ),
    "prelu": (
        "y = PRelu(x, slope)",
        lambda x: ops.leaky_relu(x, 0.25),
        [-1, 0, 1],
        [-0.25, 0, 1],
        [0.25, 0.25, 1],
    ),
    "elu": (
        "y = Elu <alpha = 2.0> (x)",
        lambda x: ops.elu(x, 2.0),
        [-INF, 0, 200, INF],
        [-2, 0, 200, INF],
        [0, 2, 1, 1],
    ),
    "softplus": (
        "y = Softplus(x)",
        ops.softplus,
        [-INF, 0, 200, INF],
        [0, 0.6931472, 200, INF],
        [0, 0.5, 1, 1],
    ),
    "mish": ("y = Mish(x)", ops.mish, [-200, 0, 200], [0, 0, 200], [0, 0.6, 1]),
    "hardsigmoid": (
        f"y = HardSigmoid {SIXTH} (x)",
        ops.hardsigmoid,
        [-INF, -3, 0, 3, INF],
        [0, 0, 0.5, 1, 1],
        [0, 0, 0.1666667, 0, 0],
    ),
    "hardswish": (
        "y = HardSwish(x)",
        ops.hardswish,
        [-4, -3, 0, 3, 4],
        [0, 0, 0, 3, 4],
        [0, 0, 0.5, 1, 1],
    ),
    "clip": (
        "y = Clip(x, zero, one)",
        lambda x: ops.clip(x, 0, 1),
        [-INF, 0, 1, INF],
        [0, 0, 1, 1],
        [0, 1, 1, 0],
    ),
    "clip_min": (
        "y = Clip(x, zero)",
        lambda x: ops.clip(x, 0, None),
        [-INF, 0, INF],
        [0, 0, INF],
        [0, 1, 1],
    ),
    "clip_max": (
        "y = Clip(x, , one)",
        lambda x: ops.clip(x, None, 1),
        [-INF, 1, INF],
        [-INF, 1, 1],
        [1, 1, 0],
    ),
    "maximum": (
        "y = Max(x, zero)",
        lambda x: ops.maximum(x, 0),
        [-INF, 0, INF],
        [0, 0, INF],
        [0, 0.5, 1],
    ),
    "abs": ("y = Abs(x)", ops.abs, [-INF, 0, INF], [INF, 0, INF], [-1, 0, 1]),
    "sign": ("y = Sign(x)", ops.sign, [-INF, 0, INF], [-1, 0, 1], [0, 0, 0]),
    "remainder": ("y = Mod(x, two)", lambda x: x % 2.0, [-3, -2, 0, 3], [1, 0, 0, 1], [1, 1, 1, 1]),
    "amax": (
        "y = ReduceMax(x, last)",
        lambda x: ops.amax(x, -1, True),
        [[1, 1], [-INF, -INF]],
        [[1], [-INF]],
        [[0.5, 0.5], [0.5, 0.5]],
    ),
    "norm": (
        "y = ReduceL2(x, last)",
        lambda x: ops.norm(x, dim=-1, keepdim=True),
        [[0, 0], [3, 4]],
        [[0], [5]],
        [[0, 0], [0.6, 0.8]],
    ),
    "logsumexp": (
        "y = ReduceLogSumExp(x, last)",
        lambda x: ops.logsumexp(x, -1, True),
        [[500, 500], [-INF, 0]],
        [[500.6931], [0]],
        [[0.5, 0.5], [0, 1]],
    ),
    "softmax": (
        "s = Softmax(x) y = Mul(s, s)",
        lambda x: ops.softmax(x, -1) ** 2,
        [500, 500, -INF],
        [0.25, 0.25, 0],
        [0, 0, 0],
    ),
    "max_pool": (
        "y = MaxPool <kernel_shape = [2]> (x)",
        lambda x: ops.max_pool1d(x, 2, 1),
        [[[1, 1, 1]]],
        [[[1, 1]]],
        [[[1, 1, 0]]],
    ),
    "cross_entropy": (
        "y = SoftmaxCrossEntropyLoss(x, labels)",
        lambda x: ops.cross_entropy(x, np.array([0, 1])),
        [[0, -INF], [500, 500]],
        0.3465736,
        [[0, 0], [0.25, -0.25]],
    ),
    "blind_query": (
        f"{BLIND} y = Attention(x, x, x, mask)",
        lambda x: ops.scaled_dot_product_attention(x, x, x, np.array(SEEN)),
        [[[[1], [2]]]],
        [[[[1.731059], [0]]]],
        [[[[0.2689414], [0.9276705]]]],
    ),
    "blind_query_spelled_out": (
        f"{BLIND} y = Attention <softmax_precision = 11> (x, x, x, mask)",
        lambda x: ops.scaled_dot_product_attention(x, x, x, np.array(SEEN), dropout_p=0.1),
        [[[[1], [2]]]],
        [[[[1.731059], [0]]]],
        [[[[0.2689414], [0.9276705]]]],
    ),
}


def constant(name: str, values: object, kind: str = "float") -> str:
    """A node that gives a number or an array."""
    array = np.array(values)
    text = ", ".join(str(x).lower() for x in array.ravel())
    return f"{name} = Constant <value = {kind}{list(array.shape) or ''} {{{text}}}> ()"


CONSTANTS = [
    constant("zero", 0.0),
    constant("one", 1.0),
    constant("two", 2.0),
    constant("slope", [0.25]),
    constant("last", [-1], "int64"),
    constant("labels", [0, 1], "int64"),
]


def graph(front_end: str, case: Case) -> tenfuse.Graph:
    """The case as one front end spells it."""
    nodes, function, x, y, _ = case
    if front_end == "nn":
        return tenfuse.trace(function, x=tenfuse.Spec(np.shape(x)))
    given, result = (f"float{list(np.shape(it)) or ''}" for it in (x, y))
    model = parse(f"({given} x) => ({result} y) {{ {' '.join(CONSTANTS)} {nodes} }}")
    model.opset_import[0].version = 23
    return tenfuse.load(model)


@pytest.mark.parametrize("target", ["cpu", "interp"])
@pytest.mark.parametrize("front_end", ["onnx", "nn"])
@pytest.mark.parametrize("name", CASES)
def test_pytorchs_value_and_gradient(name: str, front_end: str, target: str) -> None:
    *_, x, y, gradient = CASES[name]
    model, inputs = graph(front_end, CASES[name]), {"x": np.array(x, np.float32)}
    alone = tenfuse.compile(model, target).run(inputs)
    both = tenfuse.compile(tenfuse.grad(model, of="y", wrt=["x"]), target).run(inputs)
    for got, expected in [(alone["y"], y), (both["y"], y), (both["dy_dx"], gradient)]:
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "function", "x", "in_onnx", "in_nn"),
    [
        ("y = Sign(x)", ops.sign, [NAN], [NAN], [0.0]),
        ("y = ThresholdedRelu(x)", lambda x: ops.threshold(x, 1, 0), [NAN], [0.0], [NAN]),
        ("y = Mod(x, two)", lambda x: x % 2.0, [-4.0], [0.0], [-0.0]),
    ],
)
def test_onnx_keeps_the_values_of_its_reference(
    nodes: str, function: Callable[[Any], Any], x: Any, in_onnx: Any, in_nn: Any
) -> None:
    for front_end, expected in [("onnx", in_onnx), ("nn", in_nn)]:
        module = tenfuse.compile(graph(front_end, (nodes, function, x, expected, None)), "cpu")
        assert repr(module.run({"x": np.array(x, np.float32)})["y"].tolist()) == repr(expected)


@pytest.mark.parametrize("front_end", ["onnx", "nn"])
def test_a_negative_class_does_not_count_from_the_end(front_end: str) -> None:
    nodes = constant("wrong", [-1], "int64") + " y = SoftmaxCrossEntropyLoss(x, wrong)"
    case = (nodes, lambda x: ops.cross_entropy(x, np.array([-1])), [[1, 2]], 0, None)
    with pytest.raises(tenfuse.Error, match="index -1 is out of range"):
        tenfuse.compile(graph(front_end, case), "cpu").run({"x": np.ones((1, 2), np.float32)})


@pytest.mark.parametrize("front_end", ["onnx", "nn"])
def test_attention_refuses_bools(front_end: str) -> None:
    def function(x: Any) -> Any:
        return ops.scaled_dot_product_attention(x > 0, x > 0, x > 0, is_causal=True)

    nodes = "b = Cast <to = 9> (x) y = Attention <is_causal = 1> (b, b, b)"
    with pytest.raises(tenfuse.ModelError, match="attention does not apply to bool"):
        graph(front_end, (nodes, function, [[[[1], [2]]]], 0, None))
