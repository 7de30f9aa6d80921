"""Products that go to cuBLASLt, here the simulator's stand-in, and what happens when it fails."""

import ctypes
import json
import os
import subprocess
import sys
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from other_library import DRIVER, Buffer, WithDLPack, counted

import tenfuse
from tenfuse import Spec, ops

ROWS, COLUMNS, DEPTH = 40, 24, 2048


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setenv("TENFUSE_CUBLASLT", os.environ["TENFUSE_NVRTC"])
    # With one multiprocessor, a product that is quick to simulate counts as large.
    monkeypatch.setenv("CUDA_SIM_PROCESSORS", "1")


def whole(*shape, dtype=np.float16):
    """Small whole numbers, so that every order of summing gives the same bits."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


W, X = whole(DEPTH, COLUMNS), whole(ROWS, DEPTH)


def product(a, b):
    return (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)


def compiled(function, **shapes):
    specs = {name: Spec(shape, "float16") for name, shape in shapes.items()}
    return tenfuse.compile(tenfuse.trace(function, **specs), "cuda")


def dense():
    return compiled(lambda x: x @ tenfuse.nn.Parameter(W), x=("n", DEPTH))


def run(module, **inputs):
    with counted() as counts:
        y = module.run(inputs)["y"]
    return y, counts["products"]


def command(folder, model, *words):
    (folder / "m.tfir").write_text(f"tfir 2\n{model}\noutput %y")
    words = [sys.executable, "-m", "tenfuse", *words, "m.tfir", "--target", "cuda"]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True)


def test_a_large_product_is_checked_once_and_a_small_one_stays_ours():
    module = dense()
    for rows, calls in [(8, 0), (ROWS, 2), (ROWS, 1), (ROWS + 3, 1), (8, 0)]:
        x = whole(rows, DEPTH)
        y, products = run(module, x=x)
        assert_array_equal(y, product(x, W))
        assert products == calls


@pytest.mark.parametrize("turns", ["", "a", "b", "y", "aby"])
def test_each_matrix_may_be_transposed(turns):
    def turn(name, x):
        return x.swapaxes(0, 1).copy() if name in turns else x

    def multiply(a, b):
        a, b = (ops.transpose(x, 0, 1) if n in turns else x for n, x in (("a", a), ("b", b)))
        return ops.transpose(a @ b, 0, 1) if "y" in turns else a @ b

    shapes = {"a": ("n", DEPTH), "b": (DEPTH, COLUMNS)}
    module = compiled(multiply, **{n: x[::-1] if n in turns else x for n, x in shapes.items()})
    y, products = run(module, a=turn("a", X), b=turn("b", W))
    assert_array_equal(y, turn("y", product(X, W)))
    assert products == 2


def test_a_batch_of_views_goes_only_if_it_is_aligned():
    def multiply(a, b):
        return a[:, :, 8 : 8 + DEPTH] @ b

    module = compiled(multiply, a=(2, "n", DEPTH + 16), b=(2, DEPTH, "m"))
    for columns, calls in [(COLUMNS, 2), (COLUMNS - 1, 0)]:
        a, b = whole(2, 20, DEPTH + 16), whole(2, DEPTH, columns)
        y, products = run(module, a=a, b=b)
        assert_array_equal(y, product(a[:, :, 8:-8], b))
        assert products == calls


@pytest.mark.parametrize(("padding", "calls"), [(0, 2), (1, 0)])
def test_a_convolution_goes_if_it_is_a_product(padding, calls):
    def convolve(x):
        filters = tenfuse.nn.Parameter(W.T.reshape(COLUMNS, DEPTH, 1, 1).copy())
        return ops.conv2d(ops.permute(x, (0, 3, 1, 2)), filters, padding=padding)

    x = X.reshape(1, 8, 5, DEPTH)
    y, products = run(compiled(convolve, x=("n", 8, 5, DEPTH)), x=x)
    edges = [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2]
    assert_array_equal(y, np.pad(product(x, W).transpose(0, 3, 1, 2), edges))
    assert products == calls


def layered():
    """Kernels on both sides of a product that has an epilogue."""

    def layers(x):
        hidden = ops.relu((x - ops.amax(x, 0)) @ tenfuse.nn.Parameter(W) + 3)
        return hidden - ops.amax(hidden, 0)

    hidden = np.maximum(product(X - X.max(0), W) + 3, 0)
    return compiled(layers, x=("n", DEPTH)), hidden - hidden.max(0)


def test_calls_go_between_graphs_and_copy_nothing():
    (module, expected), kept = layered(), []
    for _ in range(4):
        x = WithDLPack(X)
        with counted() as counts:
            kept.append(module.run({"x": x}, device_outputs=True)["y"])
        assert_array_equal(kept[-1].numpy(), expected)
    # The one launch is the epilogue's.
    assert (counts["products"], counts["replays"], counts["launches"]) == (1, 2, 1)
    assert (counts["to_device"], counts["to_host"], counts["waits"]) == (0, 0, 1)


@pytest.mark.parametrize(("fault", "first"), [("wrong", 0), ("wrong", np.nan), ("rough", 0)])
def test_a_wrong_answer_is_caught_whatever_comes_first(monkeypatch, fault, first):
    monkeypatch.setenv("CUDA_SIM_CUBLASLT", fault)
    module = dense()
    assert run(module, x=np.full_like(X, first))[1] == 1
    monkeypatch.delenv("CUDA_SIM_CUBLASLT")
    y, products = run(module, x=X)
    assert_array_equal(y, product(X, W))
    assert products == 0


@pytest.mark.parametrize("fault", ["start", "none", "error"])
def test_an_error_at_first_use_costs_only_the_library(monkeypatch, fault):
    monkeypatch.setenv("CUDA_SIM_CUBLASLT", fault)
    y, products = run(dense(), x=X)
    assert_array_equal(y, product(X, W))
    assert products == 0


def test_an_error_between_two_graphs_costs_only_the_library(monkeypatch):
    module, expected = layered()
    for fault, calls in [("", 2), ("", 1), ("", 1), ("error", 0), ("", 0)]:
        monkeypatch.setenv("CUDA_SIM_CUBLASLT", fault)
        y, products = run(module, x=X)
        assert_array_equal(y, expected)
        assert products == calls


@pytest.mark.parametrize("value", ["off", "/nowhere/libcublasLt.so"])
def test_it_need_not_be_there(monkeypatch, value):
    monkeypatch.setenv("TENFUSE_CUBLASLT", value)
    y, products = run(dense(), x=X)
    assert_array_equal(y, product(X, W))
    assert products == 0


@pytest.mark.parametrize(
    ("dtype", "flags", "goes"), [("bf16", [], True), ("f32", [], False), ("f32", ["--tf32"], True)]
)
def test_f32_goes_only_with_tf32_and_a_refusal_is_explained(
    tmp_path, monkeypatch, dtype, flags, goes
):
    model = f"%a = input : {dtype}[n, {DEPTH}]\n%b = input : {dtype}[{DEPTH}, {COLUMNS}]"
    words = f"{model}\n%y = matmul %a, %b", "run", "--dim", f"n={ROWS}", *flags
    assert "cuBLASLt" not in command(tmp_path, *words).stderr
    monkeypatch.setenv("CUDA_SIM_CUBLASLT", "wrong")
    assert ("elements were wrong" in command(tmp_path, *words).stderr) == goes


def test_tuning_may_choose_it_for_any_plain_product_in_full_f32(tmp_path, monkeypatch):
    monkeypatch.setenv("TENFUSE_CACHE", str(tmp_path))
    draw = np.random.default_rng(0).standard_normal
    w, x = draw((64, 8), np.float32), draw((3, 64), np.float32)
    graph = tenfuse.trace(lambda x: x @ tenfuse.nn.Parameter(w), x=Spec(x.shape, "float32"))
    report = tenfuse.compile(graph, "cuda", tune=True).tuning
    timed = {each["name"] for each in report["contractions"][0]["candidates"] if each["us"]}
    assert timed == {"default", "cuBLASLt", "matvec"}

    records = json.loads((tmp_path / "tuning.json").read_text())
    records[0]["choices"][0]["candidate"] = "cuBLASLt"
    (tmp_path / "tuning.json").write_text(json.dumps(records))
    y, products = run(tenfuse.compile(graph, "cuda", tune=True), x=x)
    np.testing.assert_allclose(y, x @ w, atol=1e-5)
    assert products == 2


def multiply_directly(pitch=16, offset=0, compute=68, reductions=2, rows=16, spare=4096):
    """Asks the stand-in for an f32 product of ones. Gives its first complaint, or the result."""
    handle, operation, wishes, a, d = (c_void_p() for _ in range(5))
    best, one, zero = (ctypes.c_uint64 * 12)(), byref(c_float(1)), byref(c_float(0))
    source = Buffer(np.ones((16, 16), np.float32), offset=offset)
    target, spare = (Buffer(np.zeros(n, np.float32), source.stream) for n in (256, spare // 4))
    x, y, stream = map(c_void_p, (source.address, target.address, source.stream.cuda_stream))
    calls = [
        ("Create", byref(handle)),
        ("MatrixLayoutCreate", byref(a), 0, c_size_t(16), c_size_t(16), c_int64(pitch)),
        ("MatrixLayoutCreate", byref(d), 0, c_size_t(rows), c_size_t(16), c_int64(16)),
        ("MatmulDescCreate", byref(operation), compute, 0),
        ("MatmulPreferenceCreate", byref(wishes)),
        ("MatmulPreferenceSetAttribute", wishes, 3, byref(ctypes.c_int(reductions)), c_size_t(4)),
        (
            "MatmulAlgoGetHeuristic",
            handle,
            operation,
            a,
            a,
            d,
            d,
            wishes,
            1,
            best,
            byref(c_int64()),
        ),
    ]
    for name, *arguments in calls:
        if getattr(DRIVER, f"cublasLt{name}")(*arguments):
            return name
    # As a caller that has promised less alignment would have it.
    best[1:5] = [16] * 4
    rest = best, c_void_p(spare.address), c_size_t(4096), stream
    if DRIVER.cublasLtMatmul(handle, operation, one, x, a, x, a, zero, y, d, y, d, *rest):
        return "Matmul"
    early = Buffer(np.zeros(1)).stream.read(target.address, 1)[0]
    return np.isnan(early), source.stream.read(target.address, 1)[0]


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ({}, (True, 16)),
        ({"compute": 64}, "MatmulDescCreate"),
        ({"pitch": 12}, "MatmulAlgoGetHeuristic"),
        ({"rows": 8}, "MatmulAlgoGetHeuristic"),
        ({"reductions": 7}, "MatmulAlgoGetHeuristic"),
        ({"offset": 8}, "Matmul"),
        ({"pitch": 20}, "Matmul"),
        ({"spare": 256}, "Matmul"),
    ],
)
def test_the_stand_in_runs_late_and_refuses_planted_faults(fault, outcome):
    assert multiply_directly(**fault) == outcome
