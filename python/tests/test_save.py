"""Saving and pickling."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from language import llama_weights, write_llama, write_safetensors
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


def test_text_replaces_only_its_own_weights(tmp_path: Path) -> None:
    weights, text = write_llama(tmp_path) / "model.safetensors", tmp_path / "model.tfir"
    # A small file would be read, and not mapped.
    write_safetensors(weights, llama_weights() | {"rotary_emb.inv_freq": np.zeros(2**16, "f4")})
    before, graph = weights.read_bytes(), tenfuse.Generator(tmp_path, target="interp").graph
    for _ in range(2):
        graph.save(tmp_path / "own.tfir")
    with pytest.raises(tenfuse.InputError, match=r"would replace .*model\.safetensors"):
        tenfuse.load(tmp_path / "own.tfir").save(text)
    text.write_text("tfir 1" + DENSE)
    with pytest.raises(tenfuse.InputError, match="not its own"):
        graph.save(text)
    for name in ("model.txt", "model.safetensors"):
        line = ["compile", f"{tmp_path}/own.tfir", "--emit", "graph", "-o", f"{tmp_path}/{name}"]
        done = subprocess.run([sys.executable, "-m", "tenfuse", *line], capture_output=True)
        assert (done.returncode, b"weights" in done.stderr) == (1, True)
    assert weights.read_bytes() == before
    (tmp_path / "shards.safetensors.index.json").touch()
    with pytest.raises(tenfuse.InputError, match=r"index\.json"):
        graph.save(tmp_path / "shards.tfir")
