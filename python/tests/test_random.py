"""ONNX's random operators. Their numbers are fixed, so these tests do not fail by chance."""

import numpy as np
import pytest
from models import parse
from numpy.typing import NDArray

import tenfuse

N = 40_000


def draw(node: str, x: object = 0.0) -> NDArray[np.float64]:
    given = np.array(x, np.float32)
    shape = ", ".join(map(str, given.shape))
    model = parse(f"(float{f'[{shape}]' if shape else ''} x) => (y) {{ y = {node} }}")
    return tenfuse.onnx_backend.run_model(model, [given])[0].astype(np.float64)


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        (f"RandomUniform<shape = [{N}], low = 1.0, high = 4.0>()", 2.5, 0.75**0.5),
        ("RandomUniformLike<dtype = 11>(x)", 0.5, 12**-0.5),
        (f"RandomNormal<shape = [{N}], mean = 3.0, scale = 2.0>()", 3, 2),
        ("RandomNormalLike<dtype = 10>(x)", 0, 1),
        ("Bernoulli<dtype = 9>(x)", 0.2, 0.4),
    ],
)
def test_moments(node: str, mean: float, deviation: float) -> None:
    y = draw(node, np.full(N, 0.2))
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.02 * deviation)


def test_rounding_never_reaches_the_upper_end() -> None:
    assert draw(f"RandomUniform<shape = [{N}], dtype = 16>()").max() < 1


def test_multinomial() -> None:
    logits = [[-np.inf, 900, 900 + np.log(3), -np.inf], [0, 0, 0, 0]]
    y = draw(f"Multinomial<sample_size = {N}>(x)", logits)
    shares = (y[..., None] == np.arange(4)).mean(1)
    np.testing.assert_allclose(shares, [[0, 0.25, 0.75, 0], [0.25] * 4], atol=0.01)
    assert shares[0, 0] == shares[0, 3] == 0


def test_dropout_follows_its_mode() -> None:
    model = parse("(float[n] x, float p, bool on) => (y, kept) { y, kept = Dropout(x, p, on) }")
    rep, x = tenfuse.onnx_backend.prepare(model), np.ones(N, np.float32)
    y, kept = rep.run([x, np.float32(0.75), np.True_])
    assert abs(kept.mean() - 0.25) < 0.01
    np.testing.assert_array_equal(y, kept * 4)
    y, kept = rep.run([x, np.float32(0.75), np.False_])
    assert kept.all()
    np.testing.assert_array_equal(y, x)


def test_calls_differ_and_sessions_repeat() -> None:
    model = parse("""() => (a, b, c, d) {
        a = RandomUniform<shape = [4]>()
        b = RandomUniform<shape = [4]>()
        c = RandomUniform<shape = [4], seed = 1.0>()
        d = RandomUniform<shape = [4], seed = 2.0>()
    }""")
    sessions = [tenfuse.InferenceSession(model) for _ in range(2)]
    assert sessions[0].get_inputs() == sessions[0].get_overridable_initializers() == []
    first, second = (np.array([s.run(None, {}) for _ in range(3)]) for s in sessions)
    assert len(np.unique(first)) == first.size
    np.testing.assert_array_equal(first, second)


def test_each_iteration_draws_afresh() -> None:
    model = parse("""(int64 trips, bool flag) => (y) {
        y = Loop(trips, "") <body = outer (int64 i, bool on) => (go, rows) {
            go = Identity(on)
            rows = Loop(trips, "") <body = inner (int64 j, bool still) => (again, row) {
                again = Identity(still)
                row = If(flag) <then_branch = a () => (p) { p = RandomNormal<shape = [2]>() },
                                else_branch = b () => (q) { q = RandomUniform<shape = [2]>() }>
            }>
        }>
    }""")
    module, inputs = tenfuse.compile(model, "cpu"), {"trips": np.array(3), "flag": np.True_}
    assert len(np.unique([module.run(inputs)["y"] for _ in range(2)])) == 2 * 3 * 3 * 2
