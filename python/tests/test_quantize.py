"""Quantising traced and ONNX models."""

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

import tenfuse
from tenfuse import Spec, Var, nn, ops


def normal(seed: int, *shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def loss(original: tenfuse.Graph, quantized: tenfuse.Graph, x: NDArray[Any]) -> float:
    want, got = (tenfuse.compile(graph).run({"x": x})["y"] for graph in (original, quantized))
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.pool, self.up = nn.MaxPool2d(3, 2, 1), nn.ConvTranspose2d(16, 4, 4, 2, 1)
        self.head = nn.Linear(8, 8)
        self.last = nn.Linear(256, 40)

    def forward(self, x: Var) -> Var:
        x = self.up(self.pool(ops.relu(self.norm(self.stem(x)))))
        y: Var = self.last(self.head(x).reshape(-1, 256))
        return y


@pytest.fixture
def net() -> tenfuse.Graph:
    model = Net()
    return tenfuse.trace(lambda x: model(x), x=Spec(("n", 3, 8, 8), "float32"))


def codes(graph: tenfuse.Graph) -> set[str]:
    return {w.name.removesuffix(".codes") for w in graph.weights if w.name.endswith(".codes")}


def test_a_traced_net_is_calibrated_by_a_loader_that_reuses_its_array(net: tenfuse.Graph) -> None:
    def loader() -> Iterator[dict[str, object]]:
        batch = np.zeros((4, 3, 8, 8), np.float32)
        for seed in range(4):
            batch[:] = normal(seed, *batch.shape)
            yield {"x": batch}
        batch[:] = 0

    quantized = tenfuse.quantize(net, "int8", loader())
    assert codes(quantized) == {"stem.weight", "up.weight", "last.weight"}
    assert 0 < loss(net, pickle.loads(pickle.dumps(quantized)), normal(9, 2, 3, 8, 8)) < 0.03


def test_a_module_or_a_weight_can_be_kept(net: tenfuse.Graph) -> None:
    assert codes(tenfuse.quantize(net, "int4", keep=["stem", "*st.weight"])) == {"up.weight"}
    assert codes(tenfuse.quantize(net, "int4", keep="up.*")) == {"stem.weight", "last.weight"}


def test_an_array_that_a_trace_closes_over_is_quantised() -> None:
    w = normal(0, 64, 512)
    original = tenfuse.trace(lambda x: x @ w, x=Spec(("n", 64), "float32"))
    quantized = tenfuse.quantize(original, "int4")
    assert len(pickle.dumps(quantized)) < w.nbytes / 6
    assert 0.01 < loss(original, quantized, normal(1, 5, 64)) < 0.1


def test_an_onnx_model_lists_its_losses() -> None:
    weights = [numpy_helper.from_array(normal(n, 64, 64) * 10**n, f"w{n}") for n in (0, 2)]
    nodes = [helper.make_node("Gemm", ["x", w.name], [f"by_{w.name}"], transB=1) for w in weights]
    nodes.append(helper.make_node("Add", ["by_w0", "by_w2"], ["y"]))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 64]) for name in "xy")
    model = helper.make_model(helper.make_graph(nodes, "two", [x], [y], weights))
    given = normal(3, 4, 64)
    losses = tenfuse.check_quantized(model, "int4", {"x": given})
    assert [layer.weight for layer in losses.layers] == ["w2", "w0"]
    expected = loss(tenfuse.load(model), tenfuse.quantize(model, "int4"), given)
    assert losses.errors == {"y": pytest.approx(expected, rel=1e-3)}
    assert "node 'by_w2' (Gemm), weight 'w2' in 4 bits" in repr(losses)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"scheme": "fp8"}, "no quantisation scheme 'fp8'"),
        ({"scheme": 8}, "the scheme must be a name"),
        ({"calibration": []}, "the calibration data is empty"),
        ({"calibration": {"x": normal(0, 1, 3, 8, 8)}}, "a dict of inputs for each call"),
        ({"calibration": [normal(0, 1, 3, 8, 8)]}, "sample 1: the inputs must be a dict"),
        ({"calibration": [{"x": normal(0, 3, 8, 8)}]}, "sample 1: input 'x'"),
        ({"calibration": [{"x": normal(0, 1, 3, 8, 8) * np.inf}]}, "'x' is not finite"),
        ({"keep": ["steam"]}, "no node or weight matches 'steam'"),
        ({"keep": [3]}, "each of keep must be a name"),
        ({"keep": "*"}, "nothing to quantise"),
        ({"block_size": -32}, "a positive multiple of 32"),
        ({"block_size": 48}, "a positive multiple of 32, not 48"),
        ({"threads": 0}, "threads must be a positive integer"),
    ],
)
def test_bad_arguments_are_named(net: tenfuse.Graph, arguments: dict[str, Any], words: str) -> None:
    with pytest.raises(tenfuse.InputError, match=words):
        tenfuse.quantize(net, **{"scheme": "int8", **arguments})
