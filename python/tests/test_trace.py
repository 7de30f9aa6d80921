"""Tracing: errors, control flow, and calling graphs."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from traced import assert_close, evaluate, normal

import tenfuse
from tenfuse import Spec, Var, nn, ops

ROWS = Spec(("n", 3))


def test_a_shape_error_is_raised_at_its_line_and_the_trace_can_go_on() -> None:
    def function(a: Var, b: Var) -> Var:
        line = inspect.stack()[0].lineno + 2
        with pytest.raises(tenfuse.ModelError) as raised:
            a + b
        assert str(raised.value).startswith(f"{__file__}:{line}: add(f32[n, 3], f32[4])")
        return a[:, 1:] * a.shape[0]

    graph = tenfuse.trace(function, b=Spec((4,)), a=ROWS)
    assert [(port.name, port.shape) for port in graph.outputs] == [("y", ("n", 2))]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "has no value while tracing"),
        (lambda x: range(x.shape[0]), "the size n has no value"),
        (lambda x: np.asarray(x), "has no value while tracing"),
        (lambda x: (x, x), "returns a tensor or a dict"),
        (lambda x: {"y": "text"}, "output 'y': expected a tensor"),
        (lambda x: x[:, 3], "index 3 is out of range for axis 1"),
        (lambda x: x[0, 0, 0], "too many"),
        (lambda x: x[1.5], "expected a size, not 1.5"),
        (lambda x: x[x], "indices must be integers"),
        (lambda x: x.sum(2), "has no axis 2"),
        (lambda x: x.sum((1, -1)), "axis 1 is listed twice"),
        (lambda x: x.reshape(-1, -1), "more than one -1"),
        (lambda x: x.to("f16"), "not an element type"),
        (lambda x: x.to("uint8") + 300, "300 is out of range for u8"),
        (lambda x: x.to("float16").masked_fill(x > 0, -1e9), "out of range for f16"),
        (lambda x: x @ x.T.to("float16"), "differ in type"),
        (lambda x: nn.Sequential(nn.Linear(4, 2))(x), r"linear\(f32\[n, 3\], f32\[2, 4\]\) in '0'"),
        (lambda x: ops.mse_loss(x, x[:, :1]), "the target has the wrong shape"),
        (lambda x: ops.timestep_embedding(x[0], 2), "a divisor of 0"),
        (lambda x: ops.conv1d(x, x), "needs a batch, channels"),
        (lambda x: ops.pad(x, (1, 1), "mirror"), "not one of constant, reflect"),
        (lambda x: ops.zeros(("m",)), "no input gives a value"),
        (lambda x: ops.cond(x > 0, lambda: x, lambda: x), "must be one bool"),
        (lambda x: ops.cond(True, lambda: x, lambda: x[0]), "one branch gives"),
        (lambda x: ops.cond(True, lambda: x, lambda: (x, x)), "differ in form"),
        (lambda x: ops.while_loop(lambda i: i < 3, lambda i: i / 2, (0,)), "the body gives"),
    ],
)
def test_refusals(function: Callable[..., Any], message: str) -> None:
    with pytest.raises(tenfuse.Error, match=message):
        tenfuse.trace(function, x=ROWS)


def test_values_stay_within_their_trace_and_their_body() -> None:
    leaked: list[Var] = []

    def leak(x: Var) -> Var:
        leaked.append(-x)
        return x

    with pytest.raises(tenfuse.ModelError, match="a body that has ended"):
        tenfuse.trace(lambda x: ops.checkpoint(leak, x) + leaked[0], x=ROWS)
    with pytest.raises(tenfuse.InputError, match="only within a traced function"):
        leaked[0] + 1


def test_an_exception_passes_through_bodies_unchanged() -> None:
    with pytest.raises(KeyError, match="absent"):
        tenfuse.trace(lambda x: ops.cond(True, lambda: x, lambda: {"a": x}["absent"]), x=ROWS)


@pytest.mark.parametrize("target", ["cpu", "interp"])
@pytest.mark.parametrize("sign", [1, -1])
def test_branches_close_over_values_and_parameters(target: str, sign: int) -> None:
    layer, x = nn.Linear(3, 3), abs(normal(4, 3)) * sign
    state = layer.state_dict()

    def function(x: Var) -> Any:
        doubled = x * 2
        both = ops.cond(
            x.sum() > 0, lambda: {"a": layer(x)}, lambda: {"a": doubled[doubled[:, 0] < -1]}
        )
        return both["a"] + 1

    expected = x @ state["weight"].T + state["bias"] if sign > 0 else 2 * x[x[:, 0] < -0.5]
    assert_close(evaluate(function, x, fixed={3}, target=target), expected + 1)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_loop_can_grow_what_it_carries(steps: int) -> None:
    layer, x = nn.Linear(3, 3, bias=False), normal(2, 3)

    def function(x: Var, steps: Var) -> Any:
        def body(i: Var, rows: Var) -> Any:
            return i + 1, ops.cat([rows, layer(rows[-1:]) + x[i % 2]])

        return ops.while_loop(lambda i, rows: i < steps, body, (0, x))

    rows = x
    for i in range(steps):
        rows = np.concatenate([rows, rows[-1:] @ layer.weight.numpy().T + x[i % 2]])
    assert_close(evaluate(function, x, np.array(steps), fixed={3}), [steps, rows])


def test_a_checkpoint_changes_neither_values_nor_gradients() -> None:
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Softplus(), nn.Linear(4, 1)), normal(5, 3)
    results = []
    for function in (model, lambda x: ops.checkpoint(model, x)):
        graph = tenfuse.grad(tenfuse.trace(function, x=ROWS), of="y", wrt=["x", "0.weight"])
        results.append(list(tenfuse.compile(graph, "cpu").run({"x": x}).values()))
    assert_close(results[1], results[0])


def test_gradients_stop_where_they_are_told_to() -> None:
    table = nn.Embedding(3, 2, padding_idx=1)
    graph = tenfuse.trace(lambda i: table(i) + table(i).detach(), i=Spec(("n",), "int64"))
    module = tenfuse.compile(tenfuse.grad(graph, of="y", wrt=["weight"]), "cpu")
    outputs = module.run({"i": np.array([1, 2, 2])})
    assert outputs["y"][0].tolist() == [0, 0]
    assert outputs["dy_dweight"].tolist() == [[0, 0], [0, 0], [2, 2]]


def test_gradients_are_finite_at_the_edges() -> None:
    def function(x: Var) -> Var:
        logits = ops.binary_cross_entropy_with_logits(x, ops.ones_like(x), reduction="sum")
        edges = x.norm() + x.std() + ops.binary_cross_entropy(x, ops.zeros_like(x))
        return logits + edges + ops.elu(x + 1000).sum()

    graph = tenfuse.grad(tenfuse.trace(function, x=ROWS), of="y", wrt=["x"])
    gradient = tenfuse.compile(graph, "cpu").run({"x": np.zeros((2, 3), np.float32)})["dy_dx"]
    assert_close(gradient, np.full((2, 3), 1 - 0.5))


def test_a_called_graph_keeps_its_weights_and_its_guards(tfir: Callable[[str], Path]) -> None:
    text = """%x = input : f32[rows, 3]
        %table = weight 2.0 : f32[4, 3]
        %used = slice %table, len=[rows, 3]
        %y = mul %x, %used
        output %y"""
    body, twin, head = tenfuse.load(tfir(text)), tenfuse.load(tfir(text)), nn.Linear(3, 1)
    graph = tenfuse.trace(lambda x: head(twin({"x": body(x=body(x[1:])["y"])["y"]})["y"]), x=ROWS)
    assert {port.name for port in graph.weights} == {"table", "graph.table", "weight", "bias"}
    module, x, state = tenfuse.compile(graph, "cpu"), normal(5, 3), head.state_dict()
    assert_close(module.run({"x": x})["y"], 8 * x[1:] @ state["weight"].T + state["bias"])
    with pytest.raises(tenfuse.InputError, match="out of range"):
        module.run({"x": normal(6, 3)})
    with pytest.raises(tenfuse.ModelError, match="there is no input 'z', only x"):
        tenfuse.trace(lambda x: body(z=x), x=ROWS)


@pytest.mark.parametrize("target", ["cpu", "interp"])
def test_a_called_graph_keeps_its_control_flow(target: str) -> None:
    def inner(x: Var) -> Any:
        kept = x[x > 0]
        return ops.cond(kept.shape[0] > 2, lambda: kept * x.shape[0], lambda: ops.ones_like(x))

    graph, x = tenfuse.trace(inner, x=Spec(("n",))), np.array([1, -1, 2], np.float32)
    got = evaluate(lambda x: [graph(x)["y"], graph(ops.cat([x, x]))["y"]], x, target=target)
    assert_close(got, [np.ones(3), np.array([6, 12, 6, 12])])
