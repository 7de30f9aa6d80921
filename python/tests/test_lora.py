"""Low-rank adapters, on float and quantised matrices."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest

import tenfuse
from tenfuse import Spec, Trainer, nn, ops, optim

RANDOM = np.random.default_rng(0)
X, TARGET = (RANDOM.standard_normal((2, 6, size), np.float32) for size in (40, 16))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        nn.manual_seed(2)
        self.up, self.down = nn.Linear(40, 64), nn.Linear(64, 16)

    def forward(self, x):
        return self.down(ops.tanh(self.up(x)))


def traced():
    return tenfuse.trace(Net(), x=Spec(("n", 6, 40), "float32"))


def parsed(body, ports="(float[n, 6, 40] x) => (float[n, 6, 16] y)", names=(), **weights):
    head = f'<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]> g {ports}'
    model = onnx.parser.parse_model(f"{head} {{ {body} }}")
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    for node in model.graph.node:
        node.name = f"/net/{node.output[0]}/{node.op_type}"
    for node, name in zip(model.graph.node, names, strict=False):
        node.name = name
    return tenfuse.load(model)


def codes(*shape):
    return RANDOM.integers(-60, 60, shape, np.int8)


def dynamic():
    layer = """{0}q, {0}s, {0}z = DynamicQuantizeLinear({0})
        {1} = MatMulInteger({0}q, w{1}, {0}z)
        {1}f = Cast<to = 1>({1})
        {1}s = Mul({0}s, step)
        {2} = Mul({1}f, {1}s) """
    body = layer.format("x", "up", "h") + layer.format("h", "down", "y")
    return parsed(body, wup=codes(40, 64), wdown=codes(64, 16), step=np.float32(0.004))


def static():
    layer = """{0}q = QuantizeLinear({0}, scale, zero)
        {0}d = DequantizeLinear({0}q, scale, zero)
        {1}w = DequantizeLinear(w{1}, step)
        {1} = MatMul({0}d, {1}w) """
    body = layer.format("x", "up") + layer.format("up", "down") + "y = Identity(down)"
    numbers = {"step": np.float32(0.004), "scale": np.float32(0.025), "zero": np.uint8(128)}
    return parsed(body, wup=codes(40, 64), wdown=codes(64, 16), **numbers)


def in_blocks():
    layer = "{1} = com.microsoft.MatMulNBits<K = {2}, N = {3}, block_size = 32>({0}, w{1}, s{1}) "
    body = layer.format("x", "up", 40, 64) + layer.format("up", "down", 64, 16)
    weights = {}
    for name, rows in (("up", 64), ("down", 16)):
        weights[f"w{name}"] = RANDOM.integers(0, 256, (rows, 2, 16), np.uint8)
        weights[f"s{name}"] = np.full(2 * rows, 0.03, np.float32)
    return parsed(body + "y = Identity(down)", **weights)


def on_the_left():
    body = """t = Transpose<perm = [0, 2, 1]>(x)
        up = MatMul(a, t)
        down = MatMul(b, up)
        y = Transpose<perm = [0, 2, 1]>(down)"""
    a, b = (RANDOM.standard_normal(size, np.float32) / 8 for size in ((64, 40), (16, 64)))
    return parsed(body, a=a, b=b)


MODELS = {
    "float": traced,
    "int4": lambda: tenfuse.quantize(traced(), "int4"),
    "int8": lambda: tenfuse.quantize(traced(), "int8"),
    "dynamic": dynamic,
    "static": static,
    "blocks": in_blocks,
    "left": on_the_left,
}


def answer(graph):
    return tenfuse.compile(graph).run({"x": X})["y"]


def trained(graph, steps=10):
    def forward(x, target):
        y = graph(x)["y"]
        return {"y": y, "loss": ops.mse_loss(y, target)}

    specs = {"x": Spec(("n", 6, 40), "float32"), "target": Spec(("n", 6, 16), "float32")}
    trainer = Trainer(tenfuse.trace(forward, **specs), optim.Adam(lr=0.01))
    return trainer, trainer.fit([{"x": X, "target": TARGET}] * steps)


@pytest.mark.parametrize("kind", MODELS)
def test_adapters_train_save_load_and_merge(kind, tmp_path):
    base = MODELS[kind]()
    adapted = tenfuse.lora(base, ["up", "*down*"], rank=4, alpha=6)
    # The rounding of activations to eight bits is all that may differ.
    close = 1e-5 if kind in ("float", "blocks", "left") else 0.06
    np.testing.assert_allclose(answer(adapted), answer(base), atol=close)

    trainer, losses = trained(adapted)
    assert losses[-1] < 0.7 * losses[0]
    shapes = {port.name.removeprefix("net."): port.shape for port in trainer.parameters}
    assert shapes == {
        "up.lora_A.weight": (4, 40),
        "up.lora_B.weight": (64, 4),
        "down.lora_A.weight": (4, 64),
        "down.lora_B.weight": (16, 4),
    }
    assert np.abs(next(x for name, x in trainer.weights().items() if "up.lora_B" in name)).min() > 0

    want = trainer.predict({"x": X})["y"]
    tenfuse.save_lora(trainer.graph(), tmp_path / "adapter")
    loaded = tenfuse.load_lora(base, tmp_path / "adapter")
    np.testing.assert_allclose(answer(loaded), want, atol=1e-5)
    merged = tenfuse.merge_lora(loaded)
    assert not any("lora" in port.name for port in merged.weights)
    np.testing.assert_allclose(answer(merged), want, atol=close)


def test_the_term_and_the_files_are_those_of_peft(tmp_path):
    trainer, _ = trained(tenfuse.lora(traced(), "down", rank=2, alpha=3, dropout=0.25), 3)
    weights, net = trainer.weights(), Net().state_dict()
    first, second = weights["down.lora_A.weight"], weights["down.lora_B.weight"]
    hidden = np.tanh(X @ net["up.weight"].T + net["up.bias"])
    want = hidden @ (net["down.weight"] + 1.5 * second @ first).T + net["down.bias"]
    np.testing.assert_allclose(trainer.predict({"x": X})["y"], want, atol=1e-5)

    trainer.graph().save(tmp_path / "model.tfx")
    tenfuse.save_lora(tmp_path / "model.tfx", tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    wanted = {"r": 2, "lora_alpha": 3, "lora_dropout": 0.25, "target_modules": ["down"]}
    assert config.items() >= wanted.items()
    assert (
        b"base_model.model.down.lora_A.weight"
        in (tmp_path / "adapter_model.safetensors").read_bytes()
    )
    merged = tenfuse.merge_lora(trainer.graph())
    assert {port.name: port.shape for port in merged.weights} == {
        k: x.shape for k, x in net.items()
    }
    assert len(Trainer(merged, optim.SGD()).parameters) == 4


def test_merging_leaves_a_tied_embedding_alone():
    body = """rows = Gather(table, ids)
        turned = Transpose(table)
        head = MatMul(rows, turned)
        y = Mul(head, head)"""
    table = RANDOM.standard_normal((5, 3), np.float32)
    graph = tenfuse.lora(parsed(body, "(int64[n] ids) => (float[n, 5] y)", table=table), "head")
    trainer, batch = Trainer(graph, optim.Adam(lr=0.1)), {"ids": np.arange(5)}
    trainer.fit([batch] * 2)
    merged = tenfuse.merge_lora(trainer.graph())
    assert {port.name for port in merged.weights} == {"table", "net.head.weight"}
    got = tenfuse.compile(merged).run(batch)["y"]
    np.testing.assert_allclose(got, trainer.evaluate(batch)["y"], rtol=1e-4, atol=1e-6)


SQUARE = "(float[n, 8] x) => (float[n, 8] y)"
TWICE = "h = MatMul(x, w) y = MatMul(h, w)"
BRANCHES = """total = ReduceSum<keepdims = 0>(x)  c = Greater(total, total)
    y = If(c) <then_branch = a() => (float[n, 8] p) { ["/fc/MatMul"] p = MatMul(x, w) },
               else_branch = b() => (float[n, 8] q) { ["/fc/MatMul"] q = MatMul(x, v) }>"""


@pytest.mark.parametrize(
    ("body", "names", "modules"),
    [
        (TWICE, ["/fc/MatMul", "/fc_1/MatMul"], {"fc"}),
        ("h = MatMul(x, w) y = MatMul(h, v)", ["/fc/MatMul", "/fc_1/MatMul"], {"fc", "fc_1"}),
        (TWICE, ["/net/net.0/MatMul", "/net/net.1/MatMul"], {"net.0", "net.1"}),
        ("h = MatMul(x, w) y = Gemm<transB = 1>(h, w)", ["a", "b"], {"w", "w.1"}),
        ("h = MatMul(row, w) y = Add(x, h)", ["/fc/MatMul"], {"fc"}),
        (BRANCHES, [], {"fc", "fc.1"}),
    ],
)
def test_each_module_has_one_adapter_and_merges_it(body, names, modules):
    w, v = RANDOM.standard_normal((2, 8, 8), np.float32)
    adapted = tenfuse.lora(parsed(body, SQUARE, names, w=w, v=v, row=w[:1]), "*", rank=2)
    trainer, batch = Trainer(adapted, optim.Adam(lr=0.1)), {"x": v}
    assert {port.name.partition(".lora_")[0] for port in trainer.parameters} == modules
    trainer.fit([batch] * 2)
    got = tenfuse.compile(tenfuse.merge_lora(trainer.graph())).run(batch)["y"]
    np.testing.assert_allclose(got, trainer.evaluate(batch)["y"], atol=1e-3)


def test_batch_norms_stay_as_they_are_beside_adapters():
    model = nn.Sequential(nn.Linear(40, 8), nn.BatchNorm1d(8))
    graph = tenfuse.lora(tenfuse.trace(model, x=Spec(("n", 40), "float32")), "0")
    assert Trainer(graph, optim.SGD()).weights().keys() == {"0.lora_A.weight", "0.lora_B.weight"}


def test_mistakes_are_named(tmp_path):
    adapted = tenfuse.lora(traced(), "up")
    for call, words in [
        (lambda: tenfuse.lora(traced(), ["up", "*q_proj*"]), "no linear layer '\\*q_proj\\*'"),
        (lambda: tenfuse.lora(traced(), []), "at least one layer"),
        (lambda: tenfuse.lora(traced(), "up", rank=0), "rank"),
        (lambda: tenfuse.lora(adapted, "down"), "adapters already"),
        (lambda: tenfuse.merge_lora(traced()), "no adapters"),
    ]:
        with pytest.raises(tenfuse.InputError, match=words):
            call()
    tenfuse.save_lora(adapted, tmp_path)
    with pytest.raises(tenfuse.InputError, match="no linear layer 'up'"):
        tenfuse.load_lora(dynamic(), tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"use_dora": True}))
    with pytest.raises(tenfuse.UnsupportedError, match="use_dora"):
        tenfuse.load_lora(traced(), tmp_path)
