"""`ops.compute` and `ops.reduce`: their values, what they become, and what they refuse."""

import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from traced import Array, assert_close, evaluate, normal

import tenfuse
from tenfuse import Spec, nn, ops
from tenfuse.ops import compute, reduce, where


class Plain:
    """The same notation on arrays, one element at a time."""

    @staticmethod
    def compute(shape: Any, element: Callable[..., Any]) -> Array:
        points = itertools.product(*map(range, shape))
        return np.array([element(*at) for at in points], np.float64).reshape(shape)

    @classmethod
    def reduce(cls, op: str, sizes: Any, element: Callable[..., Any]) -> Any:
        return getattr(np, op)(cls.compute(sizes, element))

    exp, maximum, minimum = np.exp, np.maximum, np.minimum

    @staticmethod
    def where(condition: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        return yes() if condition else no()


class Traced:
    compute, reduce, exp, maximum, minimum = compute, reduce, ops.exp, ops.maximum, ops.minimum

    @staticmethod
    def where(condition: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        return where(condition, yes(), no())


def matmul(o: Any, a: Any, b: Any) -> Any:
    (m, k), n = a.shape, b.shape[1]
    return o.compute((m, n), lambda i, j: o.reduce("sum", (k,), lambda r: a[i, r] * b[r, j]))


def scaled_batches(o: Any, a: Any, b: Any, s: Any) -> Any:
    (batch, m, k), n = a.shape, b.shape[1]
    return o.compute(
        (n, batch, m),
        lambda j, t, i: o.reduce("sum", (k,), lambda r: a[t, i, r] * b[t, j, r] * s[r] * 0.5),
    )


def matrix_vector(o: Any, a: Any, x: Any) -> Any:
    return o.compute(a.shape[:1], lambda i: o.reduce("sum", x.shape, lambda r: a[i, r] * x[r]))


def conv(o: Any, x: Any, w: Any) -> Any:
    (batch, channels, height, width), filters = x.shape, w.shape[0]
    return o.compute(
        (batch, filters, height - 2, width - 2),
        lambda n, f, i, j: o.reduce(
            "sum", (channels, 3, 3), lambda c, p, q: x[n, c, i + p, j + q] * w[f, c, p, q]
        ),
    )


def padded_conv(o: Any, x: Any, w: Any) -> Any:
    (height, width, channels), filters = x.shape, w.shape[3]

    def pixel(i: Any, j: Any, c: Any) -> Any:
        inside = (i >= 0) & (i < height) & (j >= 0) & (j <= width - 1)
        return o.where(inside, lambda: x[i, j, c], lambda: 0.0)

    return o.compute(
        (height, width, filters),
        lambda i, j, f: o.reduce(
            "sum", (3, 3, channels), lambda p, q, c: w[p, q, c, f] * pixel(i + p - 1, j + q - 1, c)
        ),
    )


def mirrored_depthwise(o: Any, x: Any, w: Any) -> Any:
    return o.compute(
        (3, (x.shape[1] - 5) // 2 + 1),
        lambda c, i: o.reduce("sum", (3,), lambda p: x[c, 2 * i + 4 - 2 * p] * w[c, p]),
    )


def softmax(o: Any, x: Any) -> Any:
    m, n = x.shape
    top = o.compute((m,), lambda i: o.reduce("max", (n,), lambda r: x[i, r]))
    return o.compute(
        (m, n),
        lambda i, j: (
            o.exp(x[i, j] - top[i]) / o.reduce("sum", (n,), lambda r: o.exp(x[i, r] - top[i]))
        ),
    )


def stencil(o: Any, x: Any) -> Any:
    return o.compute(
        (x.shape[0] - 2, x.shape[1] - 2),
        lambda i, j: (
            x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2] - 4 * x[i + 1, j + 1]
        ),
    )


def ratios(o: Any, x: Any) -> Any:
    return o.compute(x.shape, lambda i: o.where(i == 0, lambda: x[i], lambda: x[i] / x[i - 1]))


def distances(o: Any, a: Any, b: Any) -> Any:
    return o.compute(
        (a.shape[0], b.shape[0]),
        lambda i, j: o.reduce("min", a.shape[1:], lambda r: a[i][r] + b[j][r]),
    )


def triangle(o: Any, x: Any) -> Any:
    return o.compute(
        x.shape,
        lambda i: o.reduce("prod", x.shape, lambda r: o.where(r <= i, lambda: x[r], lambda: 1.0)),
    )


def nested(o: Any, x: Any) -> Any:
    m, n = x.shape
    return o.compute((m, n), lambda i, j: o.compute((n,), lambda r: x[i, r] * r)[n - 1 - j])


# The function, the shapes of its operands, and the operation that it must become, if any.
CASES: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]], str]] = {
    "matmul": (matmul, [(4, 5), (5, 6)], "dot"),
    "scaled_batches": (scaled_batches, [(2, 4, 5), (2, 6, 5), (5,)], "dot"),
    "matrix_vector": (matrix_vector, [(4, 5), (5,)], "dot"),
    "conv": (conv, [(2, 4, 5, 6), (7, 4, 3, 3)], "conv"),
    "padded_conv": (padded_conv, [(5, 6, 4), (3, 3, 4, 2)], "conv"),
    "mirrored_depthwise": (mirrored_depthwise, [(3, 10), (3, 3)], "conv"),
    "softmax": (softmax, [(4, 5)], ""),
    "stencil": (stencil, [(5, 6)], ""),
    "ratios": (ratios, [(5,)], ""),
    "distances": (distances, [(4, 5), (6, 5)], ""),
    "triangle": (triangle, [(5,)], ""),
    "nested": (nested, [(4, 5)], ""),
    "transpose": (lambda o, x: o.compute(x.shape[::-1], lambda i, j: x[j, i]), [(4, 5)], ""),
    "last_column": (lambda o, x: o.compute(x.shape[:1], lambda i: x[i, -1]), [(4, 5)], ""),
    "diagonal": (lambda o, x: o.compute((3,), lambda i: x[i, 2 - i]), [(3, 3)], ""),
    "rows": (
        lambda o, x, y: o.compute((3, y.shape[0]), lambda i, j: x[i * y.shape[0] + j] * y[j]),
        [(13,), (4,)],
        "",
    ),
    "three_steps": (
        lambda o, x: o.compute((2, 3, 2), lambda i, j, k: x[5 * i + j - 2 * k + 2]),
        [(10,)],
        "",
    ),
    "pool": (
        lambda o, x: o.compute(
            (x.shape[0] // 2,), lambda i: o.reduce("max", (2,), lambda r: x[2 * i + r])
        ),
        [(9,)],
        "",
    ),
    "unused": (
        lambda o, x: o.compute((2, 4), lambda i, j: o.reduce("sum", (5,), lambda r: x[j] * x[0])),
        [(4,)],
        "",
    ),
    "total": (lambda o, x: o.reduce("sum", x.shape, lambda i, j: x[i, j] * x[i, j]), [(4, 5)], ""),
    "clamped": (
        lambda o, x: o.compute(x.shape, lambda i, j: x[o.maximum(i - 1, 0), j]),
        [(4, 5)],
        "gather",
    ),
    "wrapped": (
        lambda o, x: o.compute(x.shape, lambda i: x[(i + 2) % x.shape[0]]),
        [(5,)],
        "gather",
    ),
    "any_diagonal": (lambda o, x: o.compute(x.shape[:1], lambda i: x[i, i]), [(4, 4)], "gather"),
}


def traced(name: str) -> tenfuse.Graph:
    """A case in float64, where each size but 3 is a symbol."""
    function, shapes, _ = CASES[name]
    specs = {
        f"x{at}": Spec([n if n == 3 else f"n{n}" for n in shape], "float64")
        for at, shape in enumerate(shapes)
    }
    return tenfuse.trace(lambda *inputs: function(Traced, *inputs), **specs)


def operands(name: str) -> dict[str, Array]:
    rng = np.random.default_rng(0)
    return {f"x{at}": rng.uniform(0.5, 2, shape) for at, shape in enumerate(CASES[name][1])}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_those_of_plain_loops(name: str) -> None:
    function, inputs = CASES[name][0], operands(name)
    graph = tenfuse.grad(traced(name), of="y", wrt=list(inputs), cotangent="g")
    expected, rng = function(Plain, *inputs.values()), np.random.default_rng(1)
    weights = rng.standard_normal(np.shape(expected))
    outputs = tenfuse.compile(graph, "cpu").run({**inputs, "g": weights})
    assert_close(outputs["y"], expected, 1e-12)
    for key, x in inputs.items():
        step = 1e-6 * rng.standard_normal(x.shape)
        up, down = (function(Plain, *{**inputs, key: x + way * step}.values()) for way in (1, -1))
        change = np.sum(outputs[f"dy_d{key}"] * step)
        np.testing.assert_allclose(change, np.sum((up - down) * weights) / 2, rtol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_what_it_becomes_and_that_it_saves(name: str, tmp_path: Path) -> None:
    graph, path = traced(name), tmp_path / "model.tfir"
    graph.save(path)
    used = set(re.findall(r"= (dot|conv|gather) ", live(path.read_text())))
    assert used == {CASES[name][2]} - {""}
    again, inputs = tenfuse.compile(tenfuse.load(path), "interp"), operands(name)
    assert_close(again.run(inputs)["y"], CASES[name][0](Plain, *inputs.values()), 1e-12)


def live(text: str) -> str:
    """The lines of text IR that the output needs."""
    needed, kept = set[str](), []
    for line in reversed(text.splitlines()):
        names = re.findall(r'%(?:"[^"]*"|[\w.]+)', line)
        if line.startswith("output") or (names and names[0] in needed):
            needed.update(names)
            kept.append(line)
    return "\n".join(kept)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("softmax", [(8, 64)]), ("stencil", [(9, 9)]), ("matmul", [(8, 9), (9, 7)])],
)
def test_it_fuses_into_one_kernel(name: str, shapes: list[tuple[int, ...]]) -> None:
    inputs = {f"x{at}": normal(*shape) for at, shape in enumerate(shapes)}
    specs = {key: Spec([f"n{n}" for n in x.shape]) for key, x in inputs.items()}
    graph = tenfuse.trace(lambda *x: ops.relu(CASES[name][0](Traced, *x)), **specs)
    rows = json.loads(tenfuse.compile(graph, "cpu").profile(inputs).to_json())["rows"]
    assert sum(row["kind"] == "kernel" for row in rows) == 1


@pytest.mark.parametrize("shapes", [[(0, 5), (5, 6)], [(4, 0), (0, 6)], [(1, 1), (1, 1)]])
@pytest.mark.parametrize("fixed", [(), range(9)])
def test_empty_and_single_axes(shapes: list[tuple[int, ...]], fixed: Any) -> None:
    a, b = (normal(*shape) for shape in shapes)
    assert_close(evaluate(lambda a, b: matmul(Traced, a, b), a, b, fixed=fixed), a @ b)


def test_parameters_indices_from_data_and_operations_on_rows() -> None:
    table, ids = nn.Embedding(7, 4), np.array([6, 0, 2])

    def function(ids: tenfuse.Var) -> tenfuse.Var:
        rows = table.weight
        return compute(
            (ids.shape[0], 4), lambda i, j: rows[ids[i], j] - rows[ids[i]].mean() + (i == j)
        )

    graph = tenfuse.trace(function, ids=Spec(("n",), "int64"))
    module, rows = tenfuse.compile(graph), table.weight.numpy()[ids]
    assert [port.name for port in graph.weights] == ["weight"]
    assert_close(module.run({"ids": ids})["y"], rows - rows.mean(1, keepdims=True) + np.eye(3, 4))
    for wrong in (7, -1):
        with pytest.raises(tenfuse.InputError, match=f"index {wrong} is out of range"):
            module.run({"ids": np.array([wrong])})


def test_an_index_that_may_not_fit_is_checked_on_each_call() -> None:
    function = lambda x, y: compute(x.shape, lambda i: x[i] + y[2 * i])  # noqa: E731
    module = tenfuse.compile(tenfuse.trace(function, x=Spec(("n",)), y=Spec(("m",))))
    assert_close(module.run({"x": normal(3), "y": normal(5)})["y"], normal(3) + normal(5)[::2])
    assert module.run({"x": normal(0), "y": normal(0)})["y"].shape == (0,)
    with pytest.raises(tenfuse.InputError, match="out of range"):
        module.run({"x": normal(3), "y": normal(4)})


GUARDED: list[tuple[Callable[..., Any], list[float] | None]] = [
    (lambda x, ids, i: where(i >= 0, where(i < 3, x[i + 1], 0), 0), [2, 3, 4, 0]),
    (lambda x, ids, i: where(i >= 1, x[(i - 1) // 2], 0), [0, 1, 1, 2]),
    (lambda x, ids, i: where(i < 2, x[2 * i + 1], 0), [2, 4, 0, 0]),
    (lambda x, ids, i: where((i == 1) | (i == 3), x[i - 1], 0), [0, 1, 0, 3]),
    (lambda x, ids, i: where(ids[i] >= 0, x[ids[i]], 0), [4, 0, 2, 0]),
    (lambda x, ids, i: where(i + ids[0] < 4, x[i + ids[0]], 0), [4, 0, 0, 0]),
    (
        lambda x, ids, i: (y := x[2 * i - 4], where(i == 2, y, 0) + where(i == 3, y, 0))[1],
        [0, 0, 1, 3],
    ),
    (lambda x, ids, i: where(i >= 10**10, x[i - 10**10], 5), [5, 5, 5, 5]),
    (
        lambda x, ids, i: reduce("sum", (2,), lambda r: where(r < i, x[(i - 1) // 1], 0)),
        [0, 1, 4, 6],
    ),
    (lambda x, ids, i: where(i > 0, x[i - 2], 0), None),
    (lambda x, ids, i: where(i > 0, 0, x[i - 1]), None),
    (lambda x, ids, i: where((i > 0) | (x[i] > 0), x[i - 1], 0), None),
    (lambda x, ids, i: where(ids[i] > -2, x[ids[i]], 0), None),
]


@pytest.mark.parametrize(("element", "expected"), GUARDED)
@pytest.mark.parametrize("fixed", [(), [4]])
def test_only_a_read_that_is_chosen_must_be_in_range(
    element: Any, expected: Any, fixed: Any
) -> None:
    def run() -> Any:
        x, ids = np.array([1, 2, 3, 4], np.float32), np.array([3, -1, 1, -7])
        function = lambda x, ids: compute(x.shape, lambda i: element(x, ids, i))  # noqa: E731
        return evaluate(function, x, ids, fixed=fixed)

    if expected is None:
        with pytest.raises(tenfuse.InputError, match="index -1 is out of range"):
            run()
    else:
        assert_close(run(), expected)


def test_an_empty_index_of_a_sliding_subscript() -> None:
    def function(x: tenfuse.Var, w: tenfuse.Var) -> tenfuse.Var:
        return compute((2,), lambda i: reduce("sum", w.shape, lambda r: x[i + r] * w[r]))

    assert_close(evaluate(function, normal(3), normal(0), fixed=[0, 3]), [0, 0])
    with pytest.raises(tenfuse.InputError, match="has an empty index"):
        evaluate(function, normal(3), normal(0))


@pytest.mark.parametrize("target", ["cpu", "interp"])
def test_narrow_types_are_summed_in_wider_ones(target: str) -> None:
    total = lambda x: reduce("sum", x.shape, lambda r: x[r])  # noqa: E731
    assert evaluate(total, np.full(4, 100, np.uint8), target=target) == 400

    def scaled(a: tenfuse.Var, b: tenfuse.Var) -> tenfuse.Var:
        return compute((2, 2), lambda i, j: reduce("sum", (2,), lambda r: a[i, r] * b[j, r] * 1024))

    a, b = np.full((2, 2), 256, np.float16), np.full((2, 2), 2**-10, np.float16)
    assert (evaluate(scaled, a, b, target=target) == 512).all()


def leaks(x: tenfuse.Var) -> tenfuse.Var:
    kept = []
    return compute(
        x.shape, lambda i: reduce("sum", (2,), lambda r: kept.append(r) or x[i]) + kept[0]
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: compute(x.shape, lambda i: x[i - 1]), "runs from -1 to n - 2, which is out of"),
        (lambda x: compute(x.shape, lambda i: x[i + 1]), "runs from 1 to n, which is out of"),
        (lambda x: compute(x.shape, lambda i: ops.dropout(x[i], 0.5)), "dropout does not apply"),
        (lambda x: compute(x.shape, lambda i: where(i > 0, y := x[i - 1], 0) + y), "out of range"),
        (lambda x: compute(x.shape, lambda i: x[i] + x), r"one element, not f32\[n\]"),
        (lambda x: compute(x.shape, lambda i, j: x[i]), "must take 1 indices"),
        (lambda x: compute((-1,), lambda i: 1.0), "negative"),
        (
            lambda x: compute(x.shape, lambda i: reduce("sum", (i,), lambda r: x[r])),
            "depend on data",
        ),
        (lambda x: compute(x.shape, lambda i: ops.argsort(x * i)[0]), "argsort does not apply"),
        (lambda x: compute(x.shape, lambda i: ops.rand(())), "random numbers outside"),
        (lambda x: reduce("mean", x.shape, lambda i: x[i]), "'mean' is not one of sum"),
        (leaks, "outside the function that it was given to"),
    ],
)
def test_refusals(function: Callable[..., Any], message: str) -> None:
    with pytest.raises(tenfuse.Error, match=message):
        tenfuse.trace(function, x=Spec(("n",)))
