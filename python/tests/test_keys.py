"""Models that take ranks or axes from their inputs."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import parse

import tenfuse

SUM = """(float[m, n] x, int64[k] axes) => (float[a, b] y) { y = ReduceSum(x, axes) }"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.parametrize("target", ["cpu", "interp"])
def test_each_value_of_a_key_gets_its_own_program(target: str) -> None:
    module = tenfuse.compile(parse(SUM), target)
    assert module.device == target
    # The one array changes in place, which a cache that kept a view of it would miss.
    axes = np.zeros(1, np.int64)
    for axes[0] in (0, 1, 0):
        got = module.run({"x": X, "axes": axes})["y"]
        np.testing.assert_array_equal(got, X.sum(axes[0], keepdims=True))
    with pytest.raises(tenfuse.Error, match="no axis 5"):
        module.run({"x": X, "axes": np.array([5])})


def test_threads_may_use_more_values_than_are_kept() -> None:
    module = tenfuse.compile(parse(SUM), "cpu")
    choices = [[a] for a in range(-2, 2)] + [[a, b] for a in (0, -2) for b in (1, -1)]
    choices += [axes[::-1] for axes in choices[4:]]

    def check(axes: list[int]) -> None:
        got = module.run({"x": X, "axes": np.array(axes)})["y"]
        np.testing.assert_array_equal(got, X.sum(tuple(axes), keepdims=True))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, choices * 2))


def test_state_and_profile() -> None:
    module = tenfuse.compile(parse(SUM), "cpu")
    assert json.loads(module.profile({"x": X, "axes": np.array([0])}).to_json())["rows"]
    state = module.carry({"y": "x"})
    state.run({"x": X, "axes": np.array([0])})
    state.run({"axes": np.array([1])})
    assert state.get("x").tolist() == [[15]]


def test_specialize() -> None:
    graph = tenfuse.load(parse(SUM))
    fixed = graph.specialize({"axes": np.array([1])})
    assert (graph.is_deferred, fixed.is_deferred) == (True, False)
    assert ([port.name for port in fixed.inputs], fixed.outputs[0].shape) == (["x"], ("m", 1))


def test_a_key_within_a_loop_and_a_symbol_that_the_loop_inherits() -> None:
    graph = tenfuse.load(
        parse("""(float[m, n] x, int64 axis, int64 trips) => (float[m, n] y) {
            y = Loop(trips, "", x) <body = step (int64 i, bool on, float[m, n] s) => (go, t) {
                go = Identity(on)
                t = CumSum(s, axis)
            }>
        }""")
    )
    rest = {"axis": np.array(1), "trips": np.array(2)}
    for module, more in (graph, {"x": X}), (graph.specialize({"x": X}), {}):
        got = tenfuse.compile(module, "cpu").run(rest | more)["y"]
        np.testing.assert_array_equal(got, X.cumsum(1).cumsum(1))


def test_a_rank_that_depends_on_a_size() -> None:
    # This is how PyTorch exports `squeeze` on an axis of variable size.
    model = parse("""(float[m, n] x) => (float[k] y) <int64[1] one = {1}> {
        n = Shape<start = 1>(x)
        thin = Equal(n, one)
        y = If(thin) <then_branch = a () => (p) { p = Squeeze(x, one) },
                      else_branch = b () => (q) { q = Identity(x) }>
    }""")
    module = tenfuse.compile(model, "cpu")
    assert [module.run({"x": X[:, :n]})["y"].shape for n in (3, 1, 2)] == [(2, 3), (2,), (2, 2)]


def test_the_command_line(tmp_path: Path) -> None:
    onnx.save(parse(SUM), tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", x=X, axes=np.array([1]))
    for line, status, text in [
        ("run m.onnx --inputs in.npz", 0, "[3.0, 12.0]"),
        ("check m.onnx --inputs in.npz", 0, "every output is within"),
        ("inspect m.onnx --inputs in.npz", 0, "y: f32[m, 1]"),
        ("inspect m.onnx", 0, "each value of\n  input 'axes'"),
        ("run m.onnx", 1, "input 'axes', which cannot be guessed"),
        ("compile m.onnx --emit graph", 1, "input 'axes': specialise"),
    ]:
        command = [sys.executable, "-m", "tenfuse", *line.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert (done.returncode, text in done.stdout + done.stderr) == (status, True), done


def test_initializers_that_are_listed_as_inputs() -> None:
    model = parse("""(float[m, n] x, int64[1] axes = {1}, int64[1] shape = {-1}) => (float[k] y) {
        sums = ReduceSum(x, axes)
        y = Reshape(sums, shape)
    }""")
    session = tenfuse.InferenceSession(model)
    assert session.run(None, {"x": X})[0].tolist() == [3, 12]
    assert session.run(None, {"x": X, "axes": [0]})[0].tolist() == [3, 5, 7]
