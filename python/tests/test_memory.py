"""Running short of memory."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import DOUBLE, Build, parse

import tenfuse

# Does the work in a child for each of several limits on the address space. A limit lies halfway
# between multiples of the weight's size, so that it is an allocation of that size which fails.
SQUEEZE = """
import os, pickle, resource, sys
import tenfuse

path, work, size = sys.argv[1], sys.argv[2], int(sys.argv[3])
graph = tenfuse.load(path) if "graph" in work else None
for weights in (0.5, 1.5, 2.5, 8.5):
    if not os.fork():
        held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (held + int(weights * size),) * 2)
        try:
            eval(work)
            print("done", flush=True)
        except tenfuse.OutOfMemoryError:
            print("refused", flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""
SHAPE = (2048, 2048)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("raw", "work"),
    [
        (False, "tenfuse.load(path)"),
        (True, "tenfuse.load(path, own_weights=True)"),
        (True, "tenfuse.compile(path, 'cpu', threads=1)"),
        (True, "graph.__reduce__()"),
    ],
)
def test_a_weight_that_does_not_fit_is_an_error(tmp_path: Path, raw: bool, work: str) -> None:
    model = parse("(float[n, 2048] x) => (float[n, 2048] y) { y = MatMul(x, w) }")
    values = np.random.default_rng(0).random(SHAPE, np.float32)
    weight = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, SHAPE, values, raw)
    model.graph.initializer.append(weight)
    onnx.save(model, tmp_path / "m.onnx")
    command = [sys.executable, "-c", SQUEEZE, str(tmp_path / "m.onnx"), work, str(values.nbytes)]
    quiet = {**os.environ, "MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, env=quiet)
    assert ended.returncode == 0, ended.stderr
    results = ended.stdout.split()
    assert (results[0], results[-1], len(results)) == ("refused", "done", 4)


def test_a_call_keeps_to_its_memory_limit(build: Build) -> None:
    module, inputs = build(DOUBLE), {"x": np.ones((100, 100), np.float32)}
    for run in (module.run, module.carry({}).run):
        with pytest.raises(tenfuse.OutOfMemoryError, match="limit of 39999"):
            run(inputs, memory_limit=39_999)
        assert (run(inputs, memory_limit=100_000)["y"] == 2).all()
        with pytest.raises(tenfuse.InputError, match="memory_limit"):
            run(inputs, memory_limit=-1)
    module.release_memory()
    assert (module.run(inputs)["y"] == 2).all()
