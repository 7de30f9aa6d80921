"""Saving and pickling."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import Write, affine, parse

import tenfuse

DENSE = """
%x = input : f32[n, 8]
%w = weight normal(1, 1.0) : f32[8, 8]
%y = matmul %x, %w
output %y
"""
SUM = "(float[m, n] x, int64[k] axes) => (float[a, b] y) { y = ReduceSum(x, axes) }"
X = {"x": np.linspace(0, 1, 16, dtype=np.float32).reshape(2, 8)}


def test_a_saved_module_keeps_its_precision_unless_told_otherwise(
    tfir: Write, tmp_path: Path
) -> None:
    path = tmp_path / "m.tfx"
    module = tenfuse.compile(tfir(DENSE), "cpu", precision="bf16")
    module.save(path)
    rounded, exact = module.run(X)["y"], tenfuse.compile(tfir(DENSE), "cpu").run(X)["y"]
    assert not np.array_equal(rounded, exact)
    for source in (path, path.read_bytes()):
        np.testing.assert_array_equal(tenfuse.compile(source, "cpu").run(X)["y"], rounded)
        session = tenfuse.InferenceSession(source, providers=["CPUExecutionProvider"])
        np.testing.assert_array_equal(session.run(None, X)[0], rounded)
    np.testing.assert_array_equal(tenfuse.compile(path, "cpu", precision="f32").run(X)["y"], exact)
    with pytest.raises(tenfuse.ModelError, match="truncated"):
        tenfuse.load(path.read_bytes()[:-1])


def test_a_pickle_works_in_another_process_without_the_files(tfir: Write) -> None:
    path = tfir(DENSE)
    module = tenfuse.compile(path, "cpu", precision="f16")
    path.unlink()
    script = """if True:
        import pickle, sys
        module, inputs = pickle.load(sys.stdin.buffer)
        pickle.dump(module.run(inputs), sys.stdout.buffer)
    """
    answer = subprocess.check_output(
        [sys.executable, "-c", script], input=pickle.dumps((module, X))
    )
    np.testing.assert_array_equal(pickle.loads(answer)["y"], module.run(X)["y"])


@pytest.mark.parametrize("target", ["cpu", "interp"])
def test_copies_keep_the_ports_the_defaults_and_the_target(target: str) -> None:
    graph = tenfuse.load(affine())
    for module in (
        tenfuse.compile(copy.deepcopy(graph), target),
        copy.deepcopy(tenfuse.compile(graph, target)),
    ):
        assert (module.inputs, module.outputs) == (graph.inputs, graph.outputs)
        assert module.device == target
        assert module.run({"x": np.ones((1, 2), np.float32)})["y"].tolist() == [[12, 22]]


def test_a_deferred_model_is_saved_with_its_source(tmp_path: Path) -> None:
    onnx.save(parse(SUM), tmp_path / "m.onnx")
    graph = tenfuse.load(tmp_path / "m.onnx")
    graph.save(tmp_path / "m.tfx")
    for module in (tenfuse.compile(tmp_path / "m.tfx"), tenfuse.compile(parse(SUM))):
        for axis in (0, 1):
            got = copy.deepcopy(module).run({**X, "axes": np.array([axis])})["y"]
            np.testing.assert_allclose(got, X["x"].sum(axis, keepdims=True), rtol=1e-6)
    with pytest.raises(tenfuse.UnsupportedError, match="specialise"):
        graph.specialize(X).save(tmp_path / "partly.tfx")
