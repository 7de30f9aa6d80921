"""Operators on 8-bit integers equal the interpreter, at each instruction set."""

import platform
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tenfuse

SETS = {
    "x86_64": ["avx512-vnni", "avx512", "avx2-vnni", "avx2"],
    "aarch64": ["neon-dot", "neon"],
}.get(platform.machine(), []) + ["portable"]
SEEDS = range(4)


class Model:
    """Builds a model from seeded codes, scales and zero points."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = [np.uint8, np.int8][seed % 2]
        self.nodes, self.constants, self.feeds = [], [], {}

    def size(self, most):
        return int(self.rng.integers(1, most + 1))

    def codes(self, shape, dtype=None):
        limits = np.iinfo(dtype or self.dtype)
        return self.rng.integers(limits.min, limits.max + 1, shape).astype(limits.dtype)

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def code(self, scale, shape=(), dtype=None, whole=False):
        """A scale and a zero point. A whole scale is a power of two, whose sums are exact."""
        factors = 2.0 ** self.rng.integers(-1, 1, shape) if whole else self.rng.uniform(1, 2, shape)
        scales = np.asarray(scale * factors, np.float32)
        return [self.constant(scales), self.constant(np.asarray(self.codes(shape, dtype)))]

    def input(self, *shape, **options):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.codes(shape)
        return [name, *self.code(1 / 32, **options)]

    def weights(self, shape, axis, **options):
        dtype = self.rng.choice([np.int8, np.uint8])
        channels = (shape[axis],) if self.rng.random() < 0.7 else ()
        codes = self.constant(self.codes(shape, dtype))
        return [codes, *self.code(1 / 256, channels, dtype, **options)]

    def node(self, operator, *inputs, **attributes):
        domain, _, name = operator.rpartition(".")
        result = f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(name, inputs, [result], domain=domain, **attributes))
        return result

    def real(self, triple, **attributes):
        return self.node("DequantizeLinear", *triple, **attributes)

    def window(self, rank):
        return {
            "pads": [self.size(3) - 1 for _ in range(2 * rank)],
            "strides": [self.size(3) for _ in range(rank)],
        }

    def proto(self):
        """The model, whose output is its last node's."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        output = helper.make_empty_tensor_value_info(self.nodes[-1].output[0])
        graph = helper.make_graph(self.nodes, "main", inputs, [output], self.constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets)


@pytest.fixture
def check(monkeypatch, tmp_path, seed):
    """Checks a model's result, and for one seed the operations that it is optimised to."""

    def check(model, has=(), lacks=()):
        onnx.save(model.proto(), path := tmp_path / "model.onnx")
        if seed == 0:
            command = [sys.executable, "-m", "tenfuse", "compile", path, "--emit", "optimized"]
            optimized = subprocess.check_output(command, text=True)
            assert all(f"= {op} " in optimized for op in has), optimized
            assert not any(f"= {op} " in optimized for op in lacks), optimized
        graph = tenfuse.load(path.read_bytes())
        [want] = tenfuse.compile(graph, "interp").run(model.feeds).values()
        assert len(np.unique(want)) > min(want.size // 8, 8)
        for name in SETS:
            monkeypatch.setenv("TENFUSE_ISA", name)
            [got] = tenfuse.compile(graph, "cpu").run(model.feeds).values()
            np.testing.assert_array_equal(got, want, err_msg=name, strict=True)

    return check


# The dimensions, the groups, and each group's inputs and outputs.
FILTERS = [(2, 1, 3, 40), (2, 1, 12, 19), (2, 3, 4, 5), (2, 24, 1, 1), (1, 5, 1, 2), (3, 2, 2, 3)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("rank", "groups", "inputs", "outputs"), FILTERS)
def test_convolutions(check, seed, rank, groups, inputs, outputs):
    m = Model(seed)
    x = m.input(m.size(2), groups * inputs, *(4 + m.size(4) for _ in range(rank)))
    w = m.weights([groups * outputs, inputs, *(m.size(3) for _ in range(rank))], 0)
    bias = m.constant(m.rng.integers(-999, 999, groups * outputs, np.int32))
    m.node("QLinearConv", *x, *w, *m.code(0.2), bias, group=groups, **m.window(rank))
    check(m, has=["integer_conv"])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(("rank", "groups", "inputs", "outputs"), FILTERS)
def test_dequantised_convolutions(check, seed, operator, rank, groups, inputs, outputs):
    m = Model(seed)
    x = m.input(m.size(2), groups * inputs, *(4 + m.size(3) for _ in range(rank)), whole=True)
    axis = int(operator == "ConvTranspose")
    shape = [groups * inputs, outputs] if axis else [groups * outputs, inputs]
    w = m.weights(shape + [m.size(4) for _ in range(rank)], axis, whole=True)
    y = m.node(operator, m.real(x), m.real(w, axis=axis), group=groups, **m.window(rank))
    m.node("QuantizeLinear", y, *m.code(1 / 8, whole=True))
    check(m, has=["integer_conv"], lacks=["conv"])


@pytest.mark.parametrize("seed", SEEDS)
def test_products(check, seed):
    for form in ["operator", "gemm", "dequantised"]:
        m, whole = Model(seed), form == "dequantised"
        depth, width = m.size(70), 8 + m.size(70)
        x = m.input(*[2] * (form != "gemm"), m.size(20), depth, whole=whole)
        w, result = m.weights([depth, width], 1, whole=whole), m.code(1 / 4, whole=whole)
        if form == "operator":
            m.node("QLinearMatMul", *x, *w, *result)
        elif form == "gemm":
            m.node("com.microsoft.QGemm", *x, *w, "", *result)
        else:
            m.node("QuantizeLinear", m.node("MatMul", m.real(x), m.real(w)), *result)
        check(m, has=["integer_dot"], lacks=["dot"])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "operator",
    ["Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu"],
)
def test_other_operators(check, seed, operator):
    m, name = Model(seed), f"com.microsoft.QLinear{operator}"
    shape = [2, 20 + m.size(20), 3 + m.size(30), 3 + m.size(30)]
    x = m.input(*shape)
    if operator in ("Add", "Mul"):
        m.node(name, *x, *m.input(*shape), *m.code(0.1))
    elif operator == "Concat":
        m.node(name, *m.code(0.03), *x, *m.input(*shape), axis=1)
    elif operator == "AveragePool":
        m.node(name, *x, *x[1:], kernel_shape=[3, 3], **m.window(2))
    elif operator == "Sigmoid":
        m.node(name, *x, m.code(1 / 300)[0], m.constant(np.array(np.iinfo(m.dtype).min, m.dtype)))
    else:
        m.node(name, *x, m.code(0.03)[0], x[2])
    check(m, lacks=["sigmoid"])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_maximum_stays_on_codes(check, seed):
    m = Model(seed)
    x = m.input(2, m.size(40), 3 + m.size(9), 3 + m.size(9))
    pooled = m.node("MaxPool", m.real(x), kernel_shape=[3, 3], **m.window(2))
    m.node("QuantizeLinear", m.node("Transpose", pooled), *x[1:])
    check(m, lacks=["cast"])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_gate_on_one_tensor_is_one_table(check, seed):
    m = Model(seed)
    x, inner = m.real(m.input(3, 200 + m.size(99))), m.code(1 / 128)
    gate = m.real([m.node("QuantizeLinear", m.node("Sigmoid", x), *inner), *inner])
    m.node("QuantizeLinear", m.node("Mul", x, gate), *m.code(0.02))
    check(m, has=["gather"], lacks=["sigmoid", "mul"])
