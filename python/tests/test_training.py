"""Gradients and training, through the Python API."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import tenfuse
from tenfuse import Spec, nn, ops

FINETUNE = Path(__file__).parents[2] / "examples" / "finetune.py"
EXPORTED = Path(__file__).parents[2] / "tenfuse" / "tests" / "models" / "exported.onnx"
X = np.array([[0.5, -1.0, 2.0], [3.0, 0.25, -0.5]], np.float32)
ROWS = Spec(("n", 3), "float32")


def run(graph, **inputs):
    return tenfuse.compile(graph, "cpu").run(inputs)


def imported(text):
    return tenfuse.load(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {text}'))


def slopes(graph, x):
    return run(tenfuse.grad(graph, "y", "x"), x=np.array(x, np.float32))["dy_dx"].tolist()


def test_a_gradient_can_be_differentiated_again():
    graph = tenfuse.trace(lambda x, b: (x + b) ** 3, x=ROWS, b=Spec((3,), "float32"))
    graph = tenfuse.grad(tenfuse.grad(graph, of="y", wrt=["x", "b"]), of="dy_dx", wrt="x")
    outputs = run(graph, x=X, b=np.zeros(3, np.float32))
    assert list(outputs) == ["y", "dy_dx", "dy_db", "ddy_dx_dx"]
    np.testing.assert_allclose(outputs["dy_db"], (3 * X**2).sum(0), rtol=1e-6)
    np.testing.assert_allclose(outputs["ddy_dx_dx"], 6 * X, rtol=1e-6)


@pytest.mark.parametrize(("make", "value"), [(ops.zeros, 0), (ops.ones, 1)])
def test_zeros_and_ones_of_a_static_or_computed_shape(make, value):
    def two_by_three():
        return ops.full((2,), 2) + ops.arange(2)

    for shape in (lambda x: (2, 3), lambda x: x.shape, lambda x: two_by_three()):
        graph = tenfuse.trace(lambda x, shape=shape: make(shape(x)) * x, x=Spec((2, 3), "float32"))
        gradient = run(tenfuse.grad(graph, "y", ["x"]), x=X)["dy_dx"]
        np.testing.assert_array_equal(gradient, np.full((2, 3), value, np.float32), strict=True)


@pytest.mark.parametrize("rank", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_shape_operand_gets_integer_zeros_of_its_own_shape(rank, dtype):
    def forward(shape, x):
        return ops.zeros(shape) * x + ops.ones(shape) * x + ops.full(shape, x * 2)

    graph = tenfuse.trace(forward, shape=Spec((rank,), dtype), x=Spec((), "float32"))
    module = tenfuse.compile(tenfuse.grad(graph, "y", ["shape", "x"]), "cpu")
    for sizes in ([2, 3, 1, 5], [0, 4, 2, 2]):
        shape = np.array(sizes[:rank], dtype)
        outputs = module.run({"shape": shape, "x": np.array(1, np.float32)})
        np.testing.assert_array_equal(outputs["dy_dshape"], np.zeros_like(shape), strict=True)
        assert outputs["y"].shape == tuple(shape)
        assert outputs["dy_dx"] == 3 * shape.prod()


def test_the_like_forms_do_not_depend_on_their_operand():
    def forward(x, fill):
        return ops.zeros_like(x) + ops.ones_like(x) + ops.full_like(x, fill)

    graph = tenfuse.trace(forward, x=ROWS, fill=Spec((), "float32"))
    outputs = run(tenfuse.grad(graph, "y", ["x", "fill"]), x=X, fill=np.array(2, np.float32))
    np.testing.assert_array_equal(outputs["dy_dx"], np.zeros_like(X), strict=True)
    assert outputs["dy_dfill"] == X.size


def test_a_checkpoint_region_gives_the_same_gradient_in_less_memory():
    blocks = [nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16)) for _ in range(6)]
    model = nn.ModuleList(blocks)
    x = {"x": np.random.default_rng(0).normal(size=(512, 16)).astype(np.float32)}

    def gradients(region):
        def forward(x):
            for block in model:
                x = x + region(block, x)
            return x

        graph = tenfuse.trace(forward, x=Spec(("n", 16), "float32"))
        names = [weight.name for weight in graph.weights]
        module = tenfuse.compile(tenfuse.grad(graph, "y", names), "cpu")
        peak = re.search(r'"peak_bytes":\s*(\d+)', module.profile(x).to_json())
        return module.run(x), int(peak[1])

    (plain, most), (again, least) = gradients(lambda f, x: f(x)), gradients(ops.checkpoint)
    assert least < most / 2
    for name, expected in plain.items():
        np.testing.assert_allclose(again[name], expected, atol=1e-4 * abs(expected).max())


def test_a_region_can_be_differentiated_many_times():
    inputs = {name: np.array(2, np.float32) for name in "abcde"}
    graph = tenfuse.trace(
        lambda a, b, c, d, e: ops.checkpoint(lambda: a * b * c * d * e),
        **dict.fromkeys(inputs, Spec((), "float32")),
    )
    for name in inputs:
        graph = tenfuse.grad(graph, "y", name)
    assert list(run(graph, **inputs).values()) == [32, 16, 16, 16, 16, 16]


def once(body, start):
    return ops.while_loop(lambda i, z: i < 1, lambda i, z: (i + 1, body(z)), (0, start))[1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.where(x > 0, ops.checkpoint(ops.sqrt, x), 0),
        lambda x: ops.checkpoint(lambda root: ops.where(x > 0, root, 0), ops.sqrt(x)),
        lambda x: ops.cond(x[0] > 0, lambda root: root, lambda _: ops.relu(x) / 4, (ops.sqrt(x),)),
        lambda x: ops.where(x > 0, once(ops.sqrt, x), 0),
        lambda x: once(lambda root: ops.where(x > 0, root, 0), ops.sqrt(x)),
    ],
)
def test_a_choice_not_taken_contributes_nothing_across_regions(function):
    assert slopes(tenfuse.trace(function, x=Spec((3,), "float32")), [-1, 0, 4]) == [0, 0, 0.25]


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (ops.relu6, [0, 1, 6], [0, 1, 0]),
        (ops.hardsigmoid, [-3, 0, 3], [0, 1 / 6, 0]),
        (ops.hardswish, [-3, 0, 3], [0, 0.5, 1]),
    ],
)
def test_bounded_activations_are_flat_from_their_bounds_on(function, x, expected):
    assert slopes(tenfuse.trace(function, x=Spec((3,), "float32")), x) == pytest.approx(expected)


@pytest.mark.parametrize("operator", ["Sign", "ReduceL2"])
def test_imported_kinks_at_zero(operator):
    graph = imported(f"g (float[2] x) => (float[m] y) {{ y = {operator}(x) }}")
    assert slopes(graph, [0, 0]) == [0, 0]


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = LpPool<kernel_shape=[2]>(x)", [0, 0, 0.6, 0.8]),
        ("y = LpPool<kernel_shape=[2], p=1>(x)", [0, 0, 1, 1]),
        ("y = LpPool<kernel_shape=[2], p=3>(x)", [0, 0, 9 / 91 ** (2 / 3), 16 / 91 ** (2 / 3)]),
        ("y = LpPool<kernel_shape=[1], p=3, pads=[1, 1]>(x)", [0, 0, 1, 1]),
        ("y = GlobalLpPool(x)", [0, 0, 0.6, 0.8]),
        (
            "h = Cast<to=10>(x) n = GlobalLpPool<p=1>(h) m = GlobalLpPool(n) y = Cast<to=1>(m)",
            [0, 0, 1, 1],
        ),
        ("y = ReduceL2<axes=[0]>(x)", [0, 0, 1, 1]),
        ("y = MeanVarianceNormalization<axes=[2]>(x)", [0, 0, 0, 0]),
        ("y = LpNormalization<p=1>(x)", [0, 0, 0, 0]),
        # PyTorch's exporters spell out the norms of other orders.
        (
            "p = Constant<value_float=4.0>() q = Reciprocal(p) w = Pow(x, p) "
            "a = Constant<value_ints=[2]>() s = ReduceSum(w, a) y = Pow(s, q)",
            [0, 0, 27 / 337**0.75, 64 / 337**0.75],
        ),
    ],
)
def test_every_norm_has_a_gradient_of_zero_at_zero(nodes, expected):
    graph = imported(f"g (float[1, 2, 2] x) => (float[a, b, c] y) {{ {nodes} }}")
    graph = tenfuse.grad(tenfuse.grad(graph, "y", "x"), "dy_dx", "x")
    outputs = run(graph, x=np.array([[[0, 0], [3, 4]]], np.float32))
    np.testing.assert_allclose(outputs["dy_dx"].ravel(), expected, atol=1e-5)
    assert np.isfinite(outputs["ddy_dx_dx"]).all()


@pytest.mark.parametrize(
    "norm", [ops.norm, ops.std, lambda x: (abs(x) ** 3).sum() ** (1 / 3), lambda x: ops.norm(x[0])]
)
def test_a_traced_norm_has_a_gradient_of_zero_at_zero(norm):
    assert slopes(tenfuse.trace(norm, x=Spec((2,), "float32")), [0, 0]) == [0, 0]


def test_a_root_that_is_not_a_norm_is_still_steep_at_zero():
    graph = tenfuse.trace(lambda x: (x**3).sum() ** 0.25, x=Spec((2,), "float32"))
    assert slopes(graph, [-1, 1]) == [np.inf, np.inf]


def test_a_model_exported_in_training_mode_keeps_its_running_statistics():
    graph = imported("""
        g (float[n, 1] x) => (float[n, 1] y)
        <float[1] scale = {1}, float[1] bias = {0}, float[1] mean = {0}, float[1] var = {1}> {
            y, m, v = BatchNormalization<training_mode=1, momentum=0.5>(x, scale, bias, mean, var)
        }""")
    trainer = tenfuse.Trainer(graph, tenfuse.optim.SGD(lr=1), target="cpu")
    assert [port.name for port in trainer.parameters] == ["scale", "bias"]
    y = trainer.step({"x": np.array([[2], [6]], np.float32)})["y"]
    np.testing.assert_allclose(y, [[-1], [1]], atol=1e-5)
    weights = {name: value.item() for name, value in trainer.weights().items()}
    assert weights == pytest.approx({"scale": 1, "bias": -2, "mean": 2, "var": 4.5})


def test_a_running_statistic_that_is_also_a_bias_is_refused():
    graph = imported("""
        g (float[n, 1] x) => (float[n, 1] y)
        <float[1] scale = {2}, float[1] zero = {0}, float[1] var = {1}> {
            y = BatchNormalization(x, scale, zero, zero, var)
        }""")
    with pytest.raises(tenfuse.ModelError, match="'zero' is both a running statistic"):
        tenfuse.Trainer(graph, tenfuse.optim.SGD())


def test_weights_that_nothing_reads_are_not_trained():
    graph = imported("""
        g (float[1, 1, 2] x) => (float[1, 1, 4] y)
        <float[3] scales = {1, 1, 2}, float[1] unused = {1}, float[1] gain = {2}> {
            wide = Resize(x, "", scales)
            y = Mul(wide, gain)
        }""")
    trainer = tenfuse.Trainer(graph, tenfuse.optim.AdamW(), target="cpu")
    assert [port.name for port in trainer.parameters] == ["gain"]


def trained(graph, **choice):
    trainer = tenfuse.Trainer(graph, tenfuse.optim.SGD(), target="cpu", **choice)
    return {port.name for port in trainer.parameters}


def test_an_export_that_lists_its_initializers_as_inputs_trains_only_parameters(tmp_path):
    model = onnx.load(EXPORTED)
    expected = trained(model) - {"gain"}
    assert "val_0" in expected and "mask" not in expected
    names = {initializer.name for initializer in model.graph.initializer if initializer.dims}
    model.graph.input.extend(value for value in model.graph.value_info if value.name in names)
    tenfuse.load(model).save(tmp_path / "model.tfx")
    for graph in (model, tmp_path / "model.tfx"):
        assert trained(graph, frozen="gain") == expected
        assert trained(graph, parameters="fc.weight") == {"val_0"}


def test_an_export_without_its_signature_loses_no_parameter():
    model = onnx.load(EXPORTED)
    expected = trained(model)
    del model.graph.metadata_props[:]
    assert expected <= trained(model) and not {"mask", "offset"} & trained(model)
    assert trained(model, parameters="fc.weight") == {"val_0"}


@pytest.mark.parametrize("factor", [0.7, 0.29, 1.3, 1 / 3, 1.5])
def test_interpolation_scales_a_size_as_pytorch_does(factor):
    def scaled(size):
        spec = Spec((1, 1, size), "float32")
        graph = tenfuse.trace(lambda x: ops.interpolate(x, scale_factor=factor), x=spec)
        return tenfuse.compile(tenfuse.grad(graph, "y", "x"), "cpu")

    symbolic = scaled("n")
    for n in (9, 90, 100):
        for module in (symbolic, scaled(n)):
            outputs = module.run({"x": np.ones((1, 1, n), np.float32)})
            assert outputs["y"].size == outputs["dy_dx"].sum() == int(n * factor)


def test_a_module_trains_and_takes_its_weights_back(tmp_path):
    model = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1))
    model = nn.Sequential(model, nn.Linear(16, 2))
    graph = tenfuse.trace(
        lambda x, label: ops.cross_entropy(model(x), label), x=ROWS, label=Spec(("n",), "int64")
    )
    x = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    batch = {"x": x, "label": (x[:, 0] > x[:, 1]).astype(np.int64)}
    batch["label"][::8] = -100
    trainer = tenfuse.Trainer(graph, tenfuse.optim.SGD(lr=0.1, momentum=0.9), target="cpu")
    losses = [trainer.step(batch)["y"] for _ in range(60)]
    assert losses[-1] < losses[0] / 4
    assert "0.1.running_var" not in [port.name for port in trainer.parameters]

    trainer.save_checkpoint(tmp_path / "run.safetensors")
    expected = trainer.step(batch, lr=0.01)["y"]
    trainer.load_checkpoint(tmp_path / "run.safetensors")
    assert (trainer.steps, trainer.step(batch)["y"]) == (60, expected)

    model.load_state_dict(trainer.weights())
    logits = run(tenfuse.trace(model, x=ROWS), x=x)["y"]
    assert np.mean(logits.argmax(1) == (x[:, 0] > x[:, 1])) > 0.9


def test_only_trainable_parameters_are_trained_unless_others_are_named(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(np.array(2, np.float32))
            self.fixed = nn.Parameter(X[0], requires_grad=False)
            self.register_buffer("table", X[1])

        def forward(self, x):
            return x * self.gain * self.fixed + self.table

    tenfuse.trace(Model(), x=ROWS).save(tmp_path / "model.tfir")
    for named, expected in [(None, "gain"), ("fixed", "fixed")]:
        trainer = tenfuse.Trainer(tmp_path / "model.tfir", tenfuse.optim.SGD(), parameters=named)
        assert [port.name for port in trainer.parameters] == [expected]
    assert trained(tmp_path / "model.tfir", parameters="*") == {"gain", "fixed"}
    assert trained(tmp_path / "model.tfir", parameters="table") == {"table"}


def test_a_module_can_be_kept_in_f32_by_its_path():
    model = nn.Sequential(nn.Sequential(nn.Linear(3, 64)), nn.Linear(64, 64))
    graph = tenfuse.trace(model, x=ROWS)

    def result(*kept):
        return tenfuse.compile(graph, "cpu", precision="f16", keep_f32=kept).run({"x": X})["y"]

    exact = run(graph, x=X)["y"]
    assert np.array_equal(result("0", "1"), exact) and np.array_equal(result("*"), exact)
    assert not np.array_equal(result("0"), exact)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda g: tenfuse.grad(g, "y", ["z"]), "no input or weight 'z'"),
        (lambda g: tenfuse.grad(g, "y", [1]), "must be a name"),
        (lambda g: tenfuse.grad(g, None, ["x"]), "must be a name"),
        (lambda g: tenfuse.Trainer(g, "adam"), "one of tenfuse.optim"),
        (lambda g: tenfuse.Trainer(g, tenfuse.optim.SGD(lr="fast")), "lr must be like"),
        (lambda g: tenfuse.Trainer(g, tenfuse.optim.Adam(betas=(0.9,))), "betas must be like"),
        (lambda g: tenfuse.Trainer(g, tenfuse.optim.Adam(lr=-1)), "learning rate"),
        (lambda g: tenfuse.Trainer(g, tenfuse.optim.Adam(), seed=-1), "seed"),
        (lambda g: tenfuse.Trainer(g, tenfuse.optim.Adam(), "cost"), "no output 'cost'"),
    ],
)
def test_bad_arguments_are_named(attempt, message):
    with pytest.raises(tenfuse.InputError, match=message):
        attempt(tenfuse.trace(nn.Linear(3, 1), x=ROWS))


def test_the_fine_tuning_example_learns(tmp_path):
    example = runpy.run_path(str(FINETUNE))
    words = ["[PAD]", "[CLS]", "[SEP]", "the", "was", "really", "not", "never", "very"]
    words += example["THINGS"] + example["PRAISE"] + example["COMPLAINT"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    layers = nn.ModuleList([nn.Embedding(len(words), 16), nn.Linear(16, 32)])

    def encoder(input_ids, attention_mask, token_type_ids):
        x = layers[0](input_ids)
        return {"last_hidden_state": ops.gelu(layers[1](x + x.sum(1, keepdim=True)))}

    rows = Spec(("b", "s"), "int64")
    graph = tenfuse.trace(encoder, input_ids=rows, attention_mask=rows, token_type_ids=rows)
    graph.save(tmp_path / "encoder.tfir")
    arguments = ["--model=encoder.tfir", "--vocabulary=vocab.txt", "--steps=400", "--rate=0.02"]
    printed = subprocess.check_output(
        [sys.executable, FINETUNE, *arguments], cwd=tmp_path, text=True
    )
    assert int(re.search(r"on seen adjectives: \d+% before, (\d+)% after", printed)[1]) >= 95
