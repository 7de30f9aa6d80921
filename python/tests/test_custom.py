"""Custom gradients, scans, random numbers, and functions as ONNX operators."""

import json
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from models import parse
from traced import Array, assert_close, evaluate, normal

import tenfuse
from tenfuse import Spec, nn, ops

VECTOR = Spec(("n",))
straight_round = ops.custom_gradient(ops.round, lambda inputs, outputs, cotangents: cotangents)
clipped = ops.custom_gradient(lambda x: x, lambda _x, _y, g: ops.clip(g[0], -1, 1))


def gradient(function: Callable[..., Any], x: Array, target: str = "cpu") -> Array:
    graph = tenfuse.grad(tenfuse.trace(function, x=VECTOR), of="y", wrt=["x"])
    return tenfuse.compile(graph, target).run({"x": x})["dy_dx"]


@pytest.mark.parametrize("target", ["cpu", "interp"])
def test_a_custom_gradient_replaces_the_usual_one(target: str) -> None:
    x = 3 * normal(6)
    assert_close(gradient(lambda x: straight_round(x) ** 2, x, target), 2 * np.round(x))
    # It sees the sum of all that uses its result.
    assert_close(
        gradient(lambda x: (y := clipped(x)) * y + y, x, target), np.clip(2 * x + 1, -1, 1)
    )
    looped = lambda x: ops.scan(lambda c, x: (c + straight_round(x), c), 0.0, x)[1]  # noqa: E731
    assert_close(gradient(looped, x, target), np.arange(5, -1, -1))
    assert_close(gradient(lambda x: ops.checkpoint(straight_round, x), x, target), np.ones(6))


def test_a_custom_gradient_saves_fuses_and_can_be_called(tmp_path: Path) -> None:
    graph, x = tenfuse.trace(lambda x: straight_round(x * 3) + 1, x=VECTOR), normal(5)
    graph.save(tmp_path / "model.tfir")
    assert (tmp_path / "model.tfir").read_text().startswith("tfir 2")
    called = tenfuse.trace(lambda x: graph(ops.concat([x, x]))["y"][:5], x=Spec(("m",)))
    for each in (tenfuse.load(tmp_path / "model.tfir"), pickle.loads(pickle.dumps(graph)), called):
        outputs = tenfuse.compile(tenfuse.grad(each, of="y", wrt=["x"])).run({"x": x})
        assert_close([outputs["y"], outputs["dy_dx"]], [np.round(x * 3) + 1, np.full(5, 3)])
    module = tenfuse.compile(tenfuse.grad(graph, of="y", wrt=["x"]), "cpu")
    rows = json.loads(module.profile({"x": x}).to_json())["rows"]
    assert "control" not in {row["kind"] for row in rows}


def test_a_custom_gradient_survives_a_change_of_precision() -> None:
    layer = nn.Linear(64, 64)
    twice = ops.custom_gradient(lambda x: (layer(x), x + 1), lambda _x, _y, g: 2 * g[1])
    graph = tenfuse.trace(lambda x: ops.add(*twice(x)) @ ops.ones((64, 64)), x=Spec((2, 64)))
    x = {"x": normal(2, 64)}
    expected = tenfuse.compile(graph).run(x)["y"]
    for changed, precision in [(graph, "f16"), (tenfuse.quantize(graph, "int4"), None)]:
        module = tenfuse.compile(changed, precision=precision)
        np.testing.assert_allclose(module.run(x)["y"], expected, atol=2)


def test_numbers_take_the_type_of_the_tensors() -> None:
    scaled = ops.custom_gradient(lambda x, s: x * s, lambda x, _y, g: (g[0] * x[1], None))
    function = lambda x: ops.scan(lambda c, v: (c + scaled(v, 0.1), None), 0.2, x)[0]  # noqa: E731
    graph = tenfuse.grad(tenfuse.trace(function, x=Spec((1,), "float64")), of="y", wrt=["x"])
    outputs = tenfuse.compile(graph).run({"x": np.ones(1)})
    assert (outputs["y"], outputs["dy_dx"]) == (0.2 + 0.1, 0.1)


def test_several_values_and_a_second_derivative() -> None:
    def backward(inputs: Any, outputs: Any, cotangents: Any) -> Any:
        return 10 * outputs[0] * cotangents[0] + cotangents[2], None

    both = ops.custom_gradient(lambda x, k: (ops.exp(x), k + 1, x), backward)
    first = tenfuse.grad(tenfuse.trace(lambda x: both(x, 3)[0], x=VECTOR), of="y", wrt=["x"])
    x = normal(4)
    outputs = tenfuse.compile(tenfuse.grad(first, of="dy_dx", wrt=["x"])).run({"x": x})
    assert_close([outputs["dy_dx"], outputs["ddy_dx_dx"]], [10 * np.exp(x), 100 * np.exp(x)])


def test_what_forward_closes_over_trains_as_usual() -> None:
    layer = nn.Linear(3, 1, bias=False)

    def backward(_inputs: Any, _outputs: Any, cotangents: Any) -> Any:
        # Control flow, a weight and dropout, which training mode must leave alone.
        flowing = ops.dropout(cotangents[0], 0.5) @ layer.weight
        return ops.cond(flowing.sum() > 1e9, lambda: flowing, lambda: -flowing)

    reversing = ops.custom_gradient(layer, backward)
    graph, x = tenfuse.trace(lambda x: reversing(x).sum(), x=Spec((2, 3))), normal(2, 3)
    (name,), weight = graph.parameters, layer.weight.numpy()
    outputs = tenfuse.compile(tenfuse.grad(graph, of="y", wrt=["x", name])).run({"x": x})
    assert_close([outputs["dy_dx"], outputs[f"dy_d{name}"]], [-weight.repeat(2, 0), x.sum(0)[None]])
    trainer = tenfuse.Trainer(graph, tenfuse.optim.SGD(lr=1.0))
    before, after = (trainer.step({"x": x})["y"] for _ in range(2))
    assert_close(before - after, np.sum(x.sum(0) ** 2))


@pytest.mark.parametrize("target", ["cpu", "interp"])
@pytest.mark.parametrize("length", [0, 1, 5])
def test_scan(length: int, target: str) -> None:
    xs, first = normal(length, 3), normal(3)
    totals = np.cumsum(np.concatenate([first[None], xs]), 0)
    function = lambda first, xs: ops.scan(lambda c, x: (c + x, c), first, xs)  # noqa: E731
    assert_close(evaluate(function, first, xs, target=target), [totals[-1], totals[:-1]])


def test_scan_takes_trees_a_length_and_a_direction() -> None:
    def function(a: tenfuse.Var, b: tenfuse.Var) -> Any:
        def body(carry: Any, x: Any) -> Any:
            total = carry["total"] + x[0] * x[1]
            return {"total": total, "count": carry["count"] + 1}, (total, None)

        last, (totals, _) = ops.scan(body, {"total": 0.0, "count": 0}, (a, b), reverse=True)
        return last["count"], totals, ops.scan(lambda c, _: (c * 2, c), 1, length=a.shape[0])[1]

    a, b = normal(4), normal(4) + 1
    assert_close(evaluate(function, a, b), [4, np.cumsum((a * b)[::-1])[::-1], [1, 2, 4, 8]])


def test_the_gradient_of_a_scan_reaches_what_it_closes_over() -> None:
    def function(x: tenfuse.Var) -> Any:
        last, ys = ops.scan(lambda c, v: (ops.tanh(c * x[0] + v), c * v), x[1], x)
        return last + ys.sum()

    x = normal(6).astype(np.float64)
    graph = tenfuse.grad(tenfuse.trace(function, x=Spec(("n",), "float64")), of="y", wrt=["x"])
    run = tenfuse.compile(graph, "cpu").run
    steps = [run({"x": x + step})["y"] - run({"x": x - step})["y"] for step in 1e-6 * np.eye(6)]
    assert_close(run({"x": x})["dy_dx"], np.array(steps) / 2e-6, 1e-7)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (ops.custom_gradient(ops.exp, lambda x, y, g: (g[0], g[0])), "2 gradients for 1 inputs"),
        (ops.custom_gradient(ops.exp, lambda x, y, g: g[0].sum()), r"as the gradient of f32\[n\]"),
        (lambda x: ops.scan(lambda c, v: (ops.cat([c, c]), v), ops.ones((2,)), x), "shape of the"),
        (lambda x: ops.scan(lambda c, v: (c + v, v), 0, x), "unlike what it takes"),
        (lambda x: ops.scan(lambda c, v: c + v, 0.0, x), "a carry and a result"),
        (
            lambda x: ops.scan(lambda c, v: (c, v), 0.0, (ops.ones((2,)), ops.ones((3,)))),
            "differ in length",
        ),
        (lambda x: ops.scan(lambda c, v: (c, x[x > v]), 0.0, x), "cannot be stacked"),
        (lambda x: ops.scan(lambda c, v: (c, c), x), "no length"),
        (lambda x: ops.scan(lambda c, v: (c, v), 0.0, x[0]), "no axis to scan"),
    ],
)
def test_refusals(function: Callable[..., Any], message: str) -> None:
    with pytest.raises(tenfuse.Error, match=message):
        tenfuse.trace(function, x=VECTOR)


def test_random_numbers_have_their_distributions() -> None:
    def function(p: tenfuse.Var) -> Any:
        many = ops.broadcast_to(p, (20000, 3))
        drawn = ops.rand((20000,)), ops.randn_like(many), ops.bernoulli(many)
        return *drawn, ops.multinomial(p, 20000, replacement=True), ops.multinomial(many, 2)

    p = np.array([0.25, 0.0, 0.75], np.float32)
    uniform, gaussian, coins, classes, pairs = evaluate(function, p, fixed=[3])
    assert uniform.min() >= 0 and uniform.max() < 1
    moments = [uniform.mean(), uniform.var(), gaussian.mean(), gaussian.var()]
    np.testing.assert_allclose(moments, [1 / 2, 1 / 12, 0, 1], atol=0.02)
    for shares in (coins.mean(0), np.bincount(classes) / 20000, np.bincount(pairs[:, 0]) / 20000):
        np.testing.assert_allclose(shares, p, atol=0.02)
    assert (np.sort(pairs) == [0, 2]).all()
    for wrong in ([1, -1, 1], [1, np.nan, 1], [0, 0, 1]):
        with pytest.raises(tenfuse.InputError, match="a weight is negative or not finite, or too"):
            evaluate(lambda p: ops.multinomial(p, 2), np.array(wrong, np.float32))


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize("weight", [1e-310, 1e308])
def test_a_class_without_weight_is_never_drawn(weight: float, replacement: bool) -> None:
    weights = np.tile([0, weight, weight, 0], (50, 1))
    drawn = evaluate(lambda p: ops.multinomial(p, 2, replacement=replacement), weights)
    assert set(drawn.flat) == {1, 2}


def test_no_two_uses_iterations_or_calls_draw_alike() -> None:
    inner = tenfuse.trace(lambda x: ops.rand_like(x), x=VECTOR)

    def function(x: tenfuse.Var) -> Any:
        scanned = ops.scan(lambda c, _: (c, ops.checkpoint(ops.rand, (2,))), 0, length=3)[1]
        more = lambda i, rows: (i + 1, ops.cat([rows, ops.rand((2,))]))  # noqa: E731
        _, looped = ops.while_loop(lambda i, _: i < 3, more, (0, ops.rand((2,))))
        return ops.cat([scanned.flatten(), looped, ops.rand((2,)), inner(x)["y"], inner(x)["y"]])

    module, x = tenfuse.compile(tenfuse.trace(function, x=VECTOR)), {"x": normal(2)}
    first, second = (module.run(x)["y"] for _ in range(2))
    assert len({*first, *second}) == 40
    assert_close(module.run({**x, "tenfuse.draw": np.array(0)})["y"], first, 0)


SCALED = """(float[n, 3] x) => (float[?, 3] y) {
    d = Concat<axis = 0>(x, x)
    [mine] y = my.domain.Op<alpha = 2.5>(d)
}"""


def test_a_function_gives_an_operator_its_meaning(tmp_path: Path) -> None:
    onnx.save(parse(SCALED), tmp_path / "model.onnx")
    with pytest.raises(tenfuse.UnsupportedError, match=r"my\.domain\.Op"):
        tenfuse.load(tmp_path / "model.onnx")
    operators, x = {"my.domain::Op": lambda x, *, alpha: straight_round(x) * alpha}, normal(2, 3)
    for source in (tmp_path / "model.onnx", parse(SCALED)):
        graph = pickle.loads(pickle.dumps(tenfuse.load(source, operators=operators)))
        module = tenfuse.compile(tenfuse.grad(graph, of="y", wrt=["x"]), "cpu")
        outputs = module.run({"x": x})
        assert_close(outputs["y"], np.round(np.concatenate([x, x])) * 2.5)
        assert_close(outputs["dy_dx"], np.full((2, 3), 5))
    rows = json.loads(module.profile({"x": x}).to_json())["rows"]
    assert any(node.startswith("mine@test_custom.py") for row in rows for node in row["nodes"])


def test_operators_see_every_kind_of_attribute_and_work_in_loops() -> None:
    model = parse("""(float[n] x, int64 trips) => (float[n] y, float[?] z) {
        y = Loop(trips, , x) <body = step (int64 i, bool on, float[n] a) => (bool go, float[n] b) {
            go = Identity(on)
            b = Relu(a)
        }>
        w, z = my.Both<i = 2, s = "é", many = [1, 2], fs = [0.5], ss = ["a"],
                       t = float[1] {7}>(x, , y)
    }""")

    def both(x: Any, absent: Any, y: Any, **attributes: Any) -> Any:
        table = attributes.pop("t")
        assert absent is None
        assert attributes == {"i": 2, "s": "é", "many": [1, 2], "fs": [0.5], "ss": ["a"]}
        return x, (y + table)[x > 0]

    def relu(x: Any) -> Any:
        return ops.scan(lambda c, v: (c, v + 1), 0, x)[1]

    graph, x = tenfuse.load(model, operators={"my::Both": both, "Relu": relu}), normal(5)
    outputs = tenfuse.compile(graph).run({"x": x, "trips": np.array(3)})
    assert_close([outputs["y"], outputs["z"]], [x + 3, x[x > 0] + 10])


def test_an_operator_serves_a_deferred_model() -> None:
    model = parse(
        "(float[n] x, int64[1] axes) => (float[?, ?] y) { u = Unsqueeze(x, axes) y = my.Op(u) }"
    )
    graph, x = tenfuse.load(model, operators={"my.Op": lambda x: x + x.shape[0]}), normal(4)
    for axis, expected in [(0, x[None] + 1), (1, x[:, None] + 4)]:
        assert_close(tenfuse.compile(graph).run({"x": x, "axes": np.array([axis])})["y"], expected)
    with pytest.raises(tenfuse.UnsupportedError, match="specialise"):
        pickle.dumps(graph)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x, "node 'mine'.*unexpected keyword argument 'alpha'"),
        (lambda x, alpha: x @ x.T[:2], "node 'mine'.*test_custom.py.*inner sizes"),
        (lambda x, alpha: (), "node 'mine'.*no output"),
        (lambda x, alpha: "text", "node 'mine'.*expected a tensor"),
        (lambda x, alpha: ops.rand_like(x), "node 'mine'.*random"),
        (3, "maps a name"),
    ],
)
def test_a_faulty_operator_is_named(function: Any, message: str) -> None:
    with pytest.raises(tenfuse.Error, match=message):
        tenfuse.load(parse(SCALED), operators={"my.domain::Op": function})
