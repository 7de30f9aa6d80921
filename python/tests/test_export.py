"""ONNX export. The fuzzers in `fuzz` cover each primitive, and run exports on ONNX Runtime."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from traced import Array, assert_close, normal

import tenfuse
from tenfuse import Spec, Var, nn, ops

ROOT = Path(__file__).parents[2]
ENCODER = ROOT / "examples/encoder.tfir"
TOKENS = {"input_ids": np.arange(10).reshape(2, 5), "attention_mask": np.ones((2, 5), np.int64)}
SIZES = {"Constant", "Shape"}

Export = Callable[..., onnx.ModelProto]


@pytest.fixture
def export(tmp_path: Path) -> Export:
    """Saves a graph, checks the file, and compares its answers with the graph's."""

    def run(graph: tenfuse.Graph, *calls: dict[str, Array], within: float = 2e-5) -> Any:
        graph.save(tmp_path / "m.onnx")
        model = onnx.load(tmp_path / "m.onnx")
        onnx.checker.check_model(model, full_check=True)
        assert [(x.domain, x.version) for x in model.opset_import] == [("", 21)]
        before, after = tenfuse.compile(graph, "cpu"), tenfuse.compile(model, "cpu")
        for inputs in calls:
            wanted, found = before.run(inputs), after.run(inputs)
            assert list(found) == list(wanted)
            assert_close(list(found.values()), list(wanted.values()), within)
        return model

    return run


def operators(model: onnx.ModelProto) -> list[str]:
    return [node.op_type for node in model.graph.node if node.op_type not in SIZES]


def parse(text: str) -> tenfuse.Graph:
    return tenfuse.load(
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> m {text}')
    )


def test_names_and_sizes_survive(export: Export) -> None:
    graph = tenfuse.load(ENCODER)
    model = export(graph, TOKENS, {name: x[:1, :2] for name, x in TOKENS.items()})
    assert [x.dim_param for x in model.graph.input[0].type.tensor_type.shape.dim] == [
        "batch",
        "length",
    ]
    assert {x.name for x in model.graph.initializer} == {x.name for x in graph.weights}
    product = next(node for node in model.graph.node if node.name == "query.product")
    assert (product.op_type, product.input[1]) == ("MatMul", "query.weight")
    assert "Expand" not in operators(model)
    assert [node.op_type for node in model.graph.node].count("Shape") <= 2
    theirs = ReferenceEvaluator(model).run(None, TOKENS)
    assert_close(theirs, list(tenfuse.compile(graph).run(TOKENS).values()), 1e-4)


def test_a_default_stays_and_an_input_may_be_an_output(export: Export) -> None:
    graph = parse("""
        (float[n] x, float[1] k) => (float[n] y, float[n] z, float[n] x) <float[1] k = {3}>
        { y = Mul(x, k) z = Identity(y) }
    """)
    export(graph, {"x": normal(4)}, {"x": normal(4), "k": normal(1)})


def test_an_output_cannot_hide_an_input(tmp_path: Path) -> None:
    graph = tenfuse.trace(lambda x: {"x": x + 1}, x=Spec((2,)))
    with pytest.raises(tenfuse.UnsupportedError, match="name of input 'x'"):
        graph.save(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "node",
    [
        "Conv<pads = [1, 0, 0, 1], strides = [2, 1]>(x, w, c)",
        "MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(x)",
        "AveragePool<kernel_shape = [2, 3]>(x)",
        "GlobalAveragePool(x)",
        "BatchNormalization(x, c, c, c, c)",
        "InstanceNormalization(x, c, c)",
        "HardSwish(x)",
        "HardSigmoid(x)",
        "LeakyRelu(x)",
        "Gelu(x)",
        "Atan(x)",
        "Softplus(x)",
        "Softmax<axis = 0>(x)",
        "Gather<axis = 1>(x, at)",
        'Resize(x, "", scales)',
        'Resize<mode = "linear">(x, "", scales)',
        'Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, "", scales)',
    ],
)
# A pool presumes that its window fits the image.
@pytest.mark.filterwarnings("ignore:.*Pool.*the import presumed")
def test_an_operator_comes_back_as_itself(export: Export, node: str) -> None:
    graph = parse(f"""
        (float[n, 2, h, v] x) => (float[?, ?, ?, ?] y)
        <float[2, 2, 1, 1] w = {{1, 2, 3, 4}}, float[2] c = {{1, 2}}, int64[3] at = {{1, -1, 0}},
         float[4] scales = {{1, 1, 2, 3}}>
        {{ y = {node} }}
    """)
    found = operators(export(graph, {"x": normal(3, 2, 5, 4)}))
    assert found[-1] == node.replace("<", "(").split("(")[0]
    assert len(found) == 1 or ("linear" in node and "Gather" not in found)


def test_a_pt2_file(export: Export) -> None:
    export(tenfuse.load(ROOT / "tenfuse/tests/models/exported.pt2"), {"x": normal(3, 2)})


def test_loops_and_sizes_from_data(export: Export) -> None:
    def function(x: Var) -> dict[str, Var]:
        last, each = ops.scan(lambda carry, row: (carry * row + 1, carry), x.sum(0), x)
        return {"last": last, "each": each, "where": ops.nonzero(x > 0)}

    model = export(
        tenfuse.trace(function, x=Spec(("n", "m"))), {"x": normal(4, 3)}, {"x": normal(0, 3)}
    )
    assert "Loop" in operators(model)


def test_a_trained_graph_and_its_gradients(export: Export) -> None:
    layers = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    )
    graph = tenfuse.trace(
        lambda x, label: ops.cross_entropy(layers(x), label),
        x=Spec(("n", 2, 6, 6)),
        label=Spec(("n",), "int64"),
    )
    batch = {"x": normal(4, 2, 6, 6), "label": np.array([0, 2, 1, 2])}
    trainer = tenfuse.Trainer(graph, tenfuse.optim.SGD(lr=0.1))
    trainer.step(batch)
    stored = export(trainer.graph(), batch).graph.initializer
    assert len(stored) == 4
    for tensor in stored:
        assert (onnx.numpy_helper.to_array(tensor) == trainer.weights()[tensor.name]).all()
    export(tenfuse.grad(trainer.graph(), of="y", wrt=["x", *(x.name for x in stored)]), batch)


def test_buffers_and_constants_are_still_not_trained(export: Export, tmp_path: Path) -> None:
    (tmp_path / "m.tfir").write_text("""tfir 2
        %x = input : f32[300]
        %w = weight normal(1, 1) : f32[300]
        %table = weight normal(2, 1), buffer=true : f32[300]
        %fixed = constant normal(3, 1) : f32[300]
        %parts = concat %x, %w, %table, %fixed, 0
        output y = %parts
    """)
    again = tenfuse.load(export(tenfuse.load(tmp_path / "m.tfir"), {"x": normal(300)}))
    assert list(tenfuse.Trainer(again, tenfuse.optim.SGD(lr=1)).weights()) == ["w"]


def test_int8_products(export: Export) -> None:
    model = export(tenfuse.quantize(ENCODER, "int8"), TOKENS, within=1e-4)
    assert {"QuantizeLinear", "MatMulInteger"} <= set(operators(model))


def test_int4_products(export: Export) -> None:
    layer = nn.Linear(256, 255)
    graph = tenfuse.quantize(tenfuse.trace(layer, x=Spec(("n", 2, 256))), "int4")
    # Rounding the activations leaves these as they are.
    model = export(graph, {"x": np.sign(normal(3, 2, 256))})
    assert operators(model)[-3:] == ["DequantizeLinear", "MatMul", "Add"]
    assert onnx.TensorProto.INT4 in [x.data_type for x in model.graph.initializer]


def test_calibrated_convolutions(export: Export) -> None:
    layers = nn.Sequential(nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3))
    inputs = {"x": normal(1, 32, 6, 6)}
    graph = tenfuse.quantize(tenfuse.trace(layers, x=Spec(("n", 32, 6, 6))), "int8", [inputs])
    found = operators(export(graph, inputs))
    assert set(found) <= {"QuantizeLinear", "DequantizeLinear", "Conv", "Relu", "Reshape", "Expand"}
    assert found.count("DequantizeLinear") >= 4


def test_dynamic_quantisation(export: Export) -> None:
    graph = parse("""
        (float[n, 2] x) => (float[n, 2] y) <int8[2, 2] w = {1, -2, 3, 4}>
        { q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z)
          f = Cast<to = 1>(p) y = Mul(f, s) }
    """)
    found = operators(export(graph, {"x": normal(3, 2)}))
    assert found == ["DynamicQuantizeLinear", "MatMulInteger", "Cast", "Mul"]


@pytest.mark.parametrize("op", ["MatMulInteger", "ConvInteger"])
@pytest.mark.parametrize(("most", "dtype"), [(64, "INT8"), (65, "UINT8")])
@pytest.mark.parametrize("zeros", ["", ", a, b"])
def test_wide_signed_weights_are_shifted(
    export: Export, op: str, most: int, dtype: str, zeros: str
) -> None:
    graph = parse(f"""
        (uint8[n, 1, 2] x) => (int32[n, 1, 1] y)
        <int8[{"1, 1, 2" if op == "ConvInteger" else "2, 1"}] w = {{-64, {most}}},
         uint8 a = {{3}}, int8 b = {{-5}}>
        {{ y = {op}(x, w {zeros}) }}
    """)
    model = export(graph, {"x": np.array([[[255, 254]], [[0, 9]]], np.uint8)})
    typed = onnx.shape_inference.infer_shapes(model).graph
    types = {x.name: x.type.tensor_type.elem_type for x in typed.value_info}
    types |= {x.name: x.data_type for x in typed.initializer}
    [product] = [node for node in typed.node if node.op_type == op]
    assert onnx.TensorProto.DataType.Name(types[product.input[1]]) == dtype


def test_a_lost_presumption_is_a_warning(tmp_path: Path) -> None:
    text = "(float[a, b] x) => (float[] y) { [drop] y = Squeeze(x) }"
    source, path = tmp_path / "source.onnx", tmp_path / "m.onnx"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["":21]> m {text}'), source)
    with pytest.warns(RuntimeWarning, match=r"node 'drop' \(Squeeze\): the import presumed"):
        tenfuse.load(source).save(path)
    tenfuse.load(source).save(tmp_path / "m.tfx")
    line = [sys.executable, "-m", "tenfuse", "compile", str(source), "-o", str(path)]
    assert b"warning: node 'drop'" in subprocess.run(line, capture_output=True, check=True).stderr


def test_adapters(export: Export) -> None:
    layers, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)), {"x": normal(4, 8)}
    base = tenfuse.trace(lambda x: (layers(x) ** 2).sum(), x=Spec(("n", 8)))
    trainer = tenfuse.Trainer(tenfuse.lora(base, "*.weight", 2), tenfuse.optim.SGD(lr=0.01))
    trainer.step(x)
    assert tenfuse.compile(trainer.graph()).run(x)["y"] != tenfuse.compile(base).run(x)["y"]
    stored = export(trainer.graph(), x, {"x": normal(1, 8)}).graph.initializer
    assert set(trainer.weights()) < {tensor.name for tensor in stored}


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_gradient_of_attention(export: Export, is_causal: bool) -> None:
    def loss(q: Var, k: Var, v: Var) -> Var:
        return (ops.scaled_dot_product_attention(q, k, v, is_causal=is_causal) ** 2).sum()

    rows = Spec((1, 2, "n", 8))
    graph = tenfuse.grad(tenfuse.trace(loss, q=rows, k=rows, v=rows), of="y", wrt=["q", "k", "v"])
    calls = [dict(zip("qkv", normal(3, 1, 2, n, 8), strict=True)) for n in (5, 70)]
    export(graph, *calls, within=1e-4)
