"""Operators whose node tests are too few or too small."""

from typing import Any

import numpy as np
import onnx
import pytest
from models import parse
from numpy.typing import NDArray
from onnx import helper
from onnx.reference import ReferenceEvaluator

import tenfuse
from tenfuse.onnx_backend import run_node

BLOCKS = {
    **{"q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24)},
    **{"q8_0": (32, 34), "q8_1": (32, 36), "iq4_nl": (32, 18), "mxfp4": (32, 17)},
    **{"q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176)},
    **{"q6_k": (256, 210), "q8_k": (256, 292), "iq4_xs": (256, 136), "tq2_0": (256, 66)},
    **{"q1_0": (128, 18), "q2_0": (64, 18)},
}


def noise(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_near(got: NDArray[Any], want: NDArray[Any]) -> None:
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


def pairs(x: NDArray[Any]) -> NDArray[np.float32]:
    return np.stack([x.real, x.imag], -1).astype(np.float32)


@pytest.mark.parametrize("name", BLOCKS)
def test_packed_blocks(name: str) -> None:
    elements, size = BLOCKS[name]
    x = np.random.default_rng(size).integers(0, 256, 6 * size, np.uint8)
    shape = [3, 2 * elements]
    node = helper.make_node("DequantizePacked", ["x"], ["y"], format=f"gguf:{name}", shape=shape)
    with np.errstate(all="ignore"):
        want: Any = ReferenceEvaluator(node).run(None, {"x": x})
    np.testing.assert_allclose(run_node(node, [x])[0], want[0], rtol=1e-5)


# One product; two factors; three; a prime; and a length that is known only in the call.
@pytest.mark.parametrize("declared", ["250", "400", "20000", "1009", "n"])
def test_transforms_of_any_length(declared: str) -> None:
    inputs = f"float[2, {declared}, 2] z, float[2, {declared}, 1] x"
    model = parse(f"""({inputs}) => (f, b, half, back) {{
        f = DFT(z)
        b = DFT<inverse = 1>(z)
        half = DFT<onesided = 1>(x)
        back = DFT<onesided = 1, inverse = 1>(half)
    }}""")
    module = tenfuse.compile(model, "cpu")
    for n in (2, 13, 500, 30011) if declared == "n" else (int(declared),):
        z, x = noise(2, n) + 1j * noise(n, 2).T, noise(2, n)
        got = module.run({"z": pairs(z), "x": x[..., None]})
        assert_near(got["f"], pairs(np.fft.fft(z)))
        assert_near(got["b"], pairs(np.fft.ifft(z)))
        assert_near(got["half"], pairs(np.fft.rfft(x)))
        assert_near(got["back"][..., 0], np.fft.irfft(np.fft.rfft(x)))


def test_stft_of_a_signal_without_its_last_axis() -> None:
    x, window = noise(2, 900), noise(512)
    (got,) = run_node(helper.make_node("STFT", ["x", "step", "w"], ["y"]), [x, 128, window])
    frames = np.lib.stride_tricks.sliding_window_view(x, 512, axis=1)[:, ::128]
    assert_near(got, pairs(np.fft.rfft(frames * window)))


def test_max_roi_pool() -> None:
    x = np.arange(40, dtype=np.float32).reshape(2, 1, 4, 5)
    regions = np.array([[0, 0, 0, 8, 6], [1, 1, 1, 5, 3], [0, 6, 4, 16, 6]], np.float32)
    node = helper.make_node("MaxRoiPool", ["x", "r"], ["y"], pooled_shape=[2, 2], spatial_scale=0.5)
    (got,) = run_node(node, [x, regions])
    assert got.reshape(3, 4).tolist() == [[7, 9, 17, 19], [27, 28, 32, 33], [14, 0, 19, 0]]


CONSTANTS = {
    "x": noise(1, 2, 4, 4),
    "k": noise(2, 2, 1, 1),
    "m": noise(4, 4),
    "v": noise(4),
    "p": (noise(1, 2, 4, 4) * 30 + 128).astype(np.uint8),
    "q": (noise(4, 4) * 30 + 128).astype(np.uint8),
    "s": np.float32(0.031),
    "t": np.float32(0.0137),
    "z": np.uint8(120),
    "ids": np.array([[3, 0, 1]], np.int32),
    "mask": noise(4) > 0,
}
REALS = "a = DequantizeLinear(p, s, z) b = DequantizeLinear(q, t, z)"
CODES = "y = QuantizeLinear(c, s, z)"
PRODUCT = (
    "i = MatMulInteger(d, q, e, z) f = Cast<to = 1>(i) g = Mul(f, r) h = Mul(g, t) y = Add(h, v)"
)


@pytest.mark.parametrize(
    ("fused", "spelled"),
    [
        ("QLinearAdd(p, s, z, q, t, z, s, z)", f"{REALS} c = Add(a, b) {CODES}"),
        ("QLinearMul(p, s, z, q, t, z, s, z)", f"{REALS} c = Mul(a, b) {CODES}"),
        ("QLinearSigmoid(p, s, z, s, z)", f"{REALS} c = Sigmoid(a) {CODES}"),
        ("QLinearSoftmax<opset = 13>(p, s, z, s, z)", f"{REALS} c = Softmax(a) {CODES}"),
        ("QLinearGlobalAveragePool(p, s, z, s, z)", f"{REALS} c = GlobalAveragePool(a) {CODES}"),
        ("QLinearWhere(mask, p, s, z, q, t, z, s, z)", f"{REALS} c = Where(mask, a, b) {CODES}"),
        (
            "QLinearConcat<axis = 1>(s, z, q, t, z, q, t, z)",
            f"{REALS} c = Concat<axis = 1>(b, b) {CODES}",
        ),
        ("QGemm<transB = 1>(q, t, z, q, t, z)", f"{REALS} y = Gemm<transB = 1>(b, b)"),
        ("DynamicQuantizeMatMul(x, q, t, z, v)", f"d, r, e = DynamicQuantizeLinear(x) {PRODUCT}"),
        (
            "MatMulIntegerToFloat(p, q, s, t, z, z, v)",
            f"d = Identity(p) r = Identity(s) e = Identity(z) {PRODUCT}",
        ),
        ("FusedMatMul<transA = 1, alpha = 2.0>(m, m)", "y = Gemm<transA = 1, alpha = 2.0>(m, m)"),
        ('FusedGemm<activation = "Tanh">(m, m, v)', "a = Gemm(m, m, v) y = Tanh(a)"),
        (
            'FusedConv<activation = "LeakyRelu", activation_params = [0.5]>(x, k, "", x)',
            "a = Conv(x, k) b = Add(a, x) y = LeakyRelu<alpha = 0.5>(b)",
        ),
        (
            'EmbedLayerNormalization<epsilon = 1e-5>(ids, "", m, m, "", v, v, "", ids)',
            "a = Gather(m, ids) b = Add(a, a) y = LayerNormalization(b, v, v)",
        ),
    ],
)
def test_fused_operators_mean_their_spelling(fused: str, spelled: str) -> None:
    results = []
    for nodes in (f"y = com.microsoft.{fused}", spelled):
        model = parse(f"() => (y) {{ {nodes} }}")
        for name, value in CONSTANTS.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        results.append(tenfuse.onnx_backend.run_model(model, [])[0])
    assert_near(*results)


def test_gathering_from_blocks() -> None:
    packed = np.arange(48, dtype=np.uint8).reshape(3, 16) * 5
    scales, picks = noise(3, 2), np.array([[2, 0]])
    node = helper.make_node(
        "GatherBlockQuantized", ["w", "i", "s"], ["y"], domain="com.microsoft", block_size=16
    )
    model = helper.make_model(helper.make_graph([node], "g", [], [onnx.ValueInfoProto(name="y")]))
    for name, value in {"w": packed, "i": picks, "s": scales}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    codes = np.stack([packed % 16, packed // 16], -1).reshape(3, 32)
    want = (codes - 8.0) * scales.repeat(16, 1)
    assert_near(tenfuse.onnx_backend.run_model(model, [])[0], want[picks])


@pytest.mark.parametrize("signed", [False, True])
def test_gathering_from_blocks_of_4_bit_integers(signed: bool) -> None:
    codes = np.arange(96).reshape(3, 32) * 7 % 16 - 8 * signed
    scales, picks = noise(3, 2), np.array([[2, 0]])
    node = helper.make_node(
        "GatherBlockQuantized", ["w", "i", "s"], ["y"], domain="com.microsoft", block_size=16
    )
    kind = onnx.TensorProto.INT4 if signed else onnx.TensorProto.UINT4
    tables = [helper.make_tensor("w", kind, codes.shape, codes.ravel().tolist())]
    tables.append(onnx.numpy_helper.from_array(scales, "s"))
    inputs = [helper.make_tensor_value_info("i", onnx.TensorProto.INT64, picks.shape)]
    graph = helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name="y")], tables)
    got = tenfuse.onnx_backend.run_model(helper.make_model(graph), [picks])[0]
    assert_near(got, (codes * scales.repeat(16, 1))[picks])


def test_repeating_rows_as_pytorch_exports_it() -> None:
    model = parse("""(float[n, 2] x, int64[n] times) => (y)
        <int64[1] one = {1}, int64[1] two = {2}> {
        n = Shape(times)
        ones = Expand(one, n)
        counts = SplitToSequence(times, ones)
        rows = SplitToSequence(x, ones)
        none = SequenceEmpty()
        all = Loop(n, "", none) <body = step (int64 i, bool on, done) => (go, more) {
            go = Identity(on)
            count = SequenceAt(counts, i)
            row = SequenceAt(rows, i)
            shape = Concat<axis = 0>(count, two)
            copies = Expand(row, shape)
            more = SequenceInsert(done, copies)
        }>
        y = ConcatFromSequence<axis = 0>(all)
    }""")
    module = tenfuse.compile(model, "cpu")
    for n in (3, 60):
        x, times = noise(n, 2), np.arange(n) % 3
        assert_near(module.run({"x": x, "times": times})["y"], x.repeat(times, 0))


def test_splitting_by_a_list_of_any_length() -> None:
    model = parse("""(float[2, n] x, int64[k] lens, int64 i) => (y) {
        parts = SplitToSequence<axis = 1>(x, lens)
        y = SequenceAt(parts, i)
    }""")
    rep, x, lens = tenfuse.onnx_backend.prepare(model), noise(2, 6), np.array([2, 0, 3, 1, 0])
    for i, want in enumerate(np.split(x, lens.cumsum()[:-1], 1)):
        np.testing.assert_array_equal(rep.run([x, lens, np.array(i)])[0], want)
    for wrong in ([2, 3], [7, -1]):
        with pytest.raises(tenfuse.InputError):
            rep.run([x, np.array(wrong), np.array(0)])
