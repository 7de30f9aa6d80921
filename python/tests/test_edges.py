"""Rare forms that ONNX Runtime runs, such as empty axes, and sizes that seldom vary."""

from typing import Any

import numpy as np
import pytest
from models import parse
from traced import Array, assert_close, normal

import tenfuse


@pytest.fixture(params=["cpu", "interp"])
def compiled(request: pytest.FixtureRequest) -> Any:
    """From the text of a graph to a function that gives its one output."""

    def make(graph: str) -> Any:
        module = tenfuse.compile(parse(graph), request.param)
        return lambda **feeds: module.run(feeds)["y"]

    return make


def ones(*shape: int) -> Array:
    return np.ones(shape, np.float32)


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "LpPool"])
def test_a_pool_may_have_no_windows(compiled: Any, pool: str) -> None:
    node = f"y = {pool} <kernel_shape = [4, 1], strides = [2, 1]> (x)"
    run = compiled(f"(float[1, 1, h, 2] x) => (float[] y) {{ {node} }}")
    rows = [run(x=ones(1, 1, height, 2)).shape[2] for height in [6, 3, 2, 1, 4]]
    assert rows == [2, 0, 0, 0, 1]
    fixed = compiled(f"(float[1, 1, 3, 2] x) => (float[] y) {{ {node} }}")
    assert fixed(x=ones(1, 1, 3, 2)).shape == (1, 1, 0, 2)
    with pytest.raises(tenfuse.Error, match="larger than its padded input"):
        run(x=ones(1, 1, 0, 2))


@pytest.mark.parametrize(
    ("node", "shape", "expected"),
    [
        ("y = LRN <size = 3> (x)", (1, 0, 2, 2), ones(1, 0, 2, 2)),
        (
            "w = Constant <value = float[1, 1, 3, 2] {1, 1, 1, 1, 1, 1}> ()"
            "y = ConvTranspose <strides = [2, 2]> (x, w)",
            (1, 1, 0, 2),
            0 * ones(1, 1, 1, 4),
        ),
        ("y = DFT(x)", (1, 2, 0, 1), ones(1, 2, 0, 2)),
        ("i = ArgMax <keepdims = 0> (x) y = Cast <to = 1> (i)", (0, 0, 2, 2), ones(0, 2, 2)),
        (
            "box = Constant <value = float[1, 5] {0, 0, 0, 1, 1}> ()"
            "y = MaxRoiPool <pooled_shape = [1, 2]> (x, box)",
            (1, 2, 3, 0),
            0 * ones(1, 2, 1, 2),
        ),
    ],
)
def test_an_axis_may_be_empty(compiled: Any, node: str, shape: Any, expected: Array) -> None:
    run = compiled(f"(float[a, b, c, d] x) => (float[] y) {{ {node} }}")
    np.testing.assert_array_equal(run(x=ones(*shape)), expected, strict=True)


@pytest.mark.parametrize("groups", [1, 2])
def test_an_integer_convolution_of_no_channels_is_zero(compiled: Any, groups: int) -> None:
    run = compiled(f"""(uint8[1, c, 4, 4] x, int8[2, k, 3, 3] w) => (int32[] y) <uint8 z = {{3}}>
        {{ y = ConvInteger <group = {groups}, pads = [1, 1, 1, 1]> (x, w, z) }}""")
    y = run(x=np.ones((1, 0, 4, 4), np.uint8), w=np.ones((2, 0, 3, 3), np.int8))
    np.testing.assert_array_equal(y, np.zeros((1, 2, 4, 4), np.int32), strict=True)


def test_a_vector_may_multiply_matrices_with_scales_of_their_own(compiled: Any) -> None:
    run = compiled("""(uint8[1] x) => (uint8[] y) <float one = {1}, uint8 zero = {0},
        uint8[2, 1, 1] w = {1, 1}, float[2, 1, 1] scales = {2, 3}, uint8[2, 1, 1] zeros = {0, 0}>
        { y = QLinearMatMul(x, one, zero, w, scales, zeros, one, zero) }""")
    assert run(x=np.uint8([5])).tolist() == [[10], [15]]


def test_a_signal_may_turn_out_real_or_complex(compiled: Any) -> None:
    run, x = compiled("(float[2, 5, parts] x) => (float[] y) { y = DFT(x) }"), normal(2, 5, 2)
    for given, signal in [(x, x[..., 0] + 1j * x[..., 1]), (x[..., :1], x[..., 0])]:
        spectrum = np.fft.fft(signal)
        assert_close(run(x=given), np.stack([spectrum.real, spectrum.imag], -1))
    with pytest.raises(tenfuse.InputError, match="not real or complex"):
        run(x=normal(2, 5, 3))


def test_index_tuples_may_have_any_length(compiled: Any) -> None:
    x = normal(3, 4)
    gather = compiled("(float[3, 4] x, int64[1, k] at) => (float[] y) { y = GatherND(x, at) }")
    assert_close(gather(x=x, at=np.array([[2, 1]])), x[2:, 1])
    assert_close(gather(x=x, at=np.array([[2]])), x[2:])
    scatter = compiled("""(float[3, 4] x, int64[1, k] at, float[1, 4] row) => (float[] y)
        { y = ScatterND(x, at, row) }""")
    assert_close(scatter(x=x, at=np.array([[2]]), row=x[:1]), x[[0, 1, 0]])
    with pytest.raises(tenfuse.InputError, match="wrong length"):
        scatter(x=x, at=np.array([[2, 1]]), row=x[:1])


def test_a_condition_may_be_longer_than_its_axis(compiled: Any) -> None:
    run = compiled("(float[n] x, bool[m] keep) => (float[] y) { y = Compress(x, keep) }")
    assert run(x=np.float32([1, 2]), keep=np.array([False, True, True])).tolist() == [2]


def test_an_axis_may_be_listed_twice(compiled: Any) -> None:
    run = compiled("""(float[2, 3] x) => (float[] y) <int64[2] axes = {1, -1}>
        { sums = ReduceSum(x, axes) y = Squeeze(sums, axes) }""")
    assert run(x=ones(2, 3)).tolist() == [3, 3]


def test_a_simplified_norm_gives_its_factor(compiled: Any) -> None:
    run = compiled("""(float[n, 2] x) => (float[] y) <float[2] scale = {1, 2}>
        { z, y = SimplifiedLayerNormalization <epsilon = 0.0> (x, scale) }""")
    assert_close(run(x=np.float32([[1, 7], [2, 2]])), np.float32([[0.2], [0.5]]))


def test_a_layer_norm_of_an_old_opset_gives_the_type_of_its_scale() -> None:
    model = parse("""(float[2] x) => (double[] y) <double[2] scale = {1, 2}>
        { y = LayerNormalization <epsilon = 0.0> (x, scale) }""")
    model.opset_import[0].version = 16
    y = tenfuse.compile(model, "cpu").run({"x": np.float32([1, 3])})["y"]
    np.testing.assert_array_equal(y, np.float64([-1, 2]), strict=True)


def test_an_input_may_broadcast_to_its_slopes(compiled: Any) -> None:
    run = compiled("(float[n] x, float[m] slope) => (float[] y) { y = PRelu(x, slope) }")
    assert run(x=-ones(2), slope=np.float32([3])).tolist() == [-3, -3]
    assert run(x=-ones(1), slope=np.float32([3, 4])).tolist() == [-3, -4]


def test_a_vector_of_scales_may_turn_out_to_have_one(compiled: Any) -> None:
    run = compiled("(float[2] x, float[n] scale) => (uint8[] y) { y = QuantizeLinear(x, scale) }")
    assert run(x=np.float32([2, 4]), scale=np.float32([2])).tolist() == [1, 2]


def test_many_axes_may_keep_their_aspect_ratio(compiled: Any) -> None:
    run = compiled("""(float[a, b, c, d, e] x, int64[5] to) => (float[] y)
        { y = Resize <keep_aspect_ratio_policy = "not_smaller"> (x, "", "", to) }""")
    assert run(x=ones(1, 2, 3, 2, 1), to=np.array([1, 3, 6, 2, 1])).shape == (2, 4, 6, 4, 2)


def test_a_transposed_convolution_may_crop_or_grow_to_its_shape(compiled: Any) -> None:
    run = compiled("""(float[1, 1, a, b, c] x, float[1, 1, 2, 1, 1] w, float[1] z) => (float[] y)
        { y = ConvTranspose <output_shape = [4, 1, 1], strides = [2, 3, 1], dilations = [1, 2, 1]>
            (x, w, z) }""")
    feeds = {"w": np.float32([1, 2]).reshape(1, 1, 2, 1, 1), "z": np.float32([0])}
    assert run(x=ones(1, 1, 3, 1, 1), **feeds).ravel().tolist() == [2, 1, 2, 1]
    assert run(x=ones(1, 1, 1, 1, 1), **feeds).ravel().tolist() == [1, 2, 0, 0]


def test_an_axis_that_turns_out_to_keep_its_size_is_not_shifted(compiled: Any) -> None:
    run = compiled("""(float[n] x, int64[1] to) => (float[] y) { y = Resize <mode = "linear",
        coordinate_transformation_mode = "tf_half_pixel_for_nn"> (x, "", "", to) }""")
    assert run(x=np.float32([1, 3]), to=np.array([2])).tolist() == [1, 3]


@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_every_axis_may_have_pads_from_data(compiled: Any, mode: Any) -> None:
    run = compiled(f"""(float[a, b, c, d, e] x, int64[10] pads) => (float[] y)
        {{ y = Pad <mode = "{mode}"> (x, pads) }}""")
    x, pads = normal(2, 1, 3, 2, 2), np.array([1, 0, -1, 2, 0, 0, 1, 0, 0, -1])
    expected = np.pad(x[:, :, 1:, :, :1], pads.clip(0).reshape(2, 5).T, mode)
    np.testing.assert_array_equal(run(x=x, pads=pads), expected, strict=True)


def test_a_scalar_input_may_only_work_as_a_vector(compiled: Any) -> None:
    run = compiled("(float[2] x, float s) => (float[] y) { y = Concat <axis = 0> (x, s) }")
    assert run(x=ones(2), s=np.float32([3])).tolist() == [1, 1, 3]
    with pytest.raises(tenfuse.Error, match="one rank"):
        run(x=ones(2), s=np.array(3, np.float32))
    with pytest.raises(tenfuse.ModelError, match="one rank"):
        compiled("(float[2, 2] x, float s) => (float[] y) { y = Concat <axis = 0> (x, s) }")


def test_a_body_that_never_runs_need_not_fit_the_sizes(compiled: Any) -> None:
    run = compiled("""(float[n] x, int64 count) => (float[] y) <int64[2] pads = {0, -2}> {
        y = Loop <body = step (int64 i, bool go) => (bool go, float[] row) { row = Pad(x, pads) }>
            (count, "") }""")
    assert run(x=ones(3), count=np.array(2)).shape == (2, 1)
    assert run(x=ones(1), count=np.array(0)).shape == (0, 0)


def test_one_rate_may_turn_out_to_serve_every_head() -> None:
    model = parse("""(float[1, 3, 4] x, float[1, 3, n] beta) => (float[] y) { y, state =
        LinearAttention <q_num_heads = 2, kv_num_heads = 2, update_rule = "delta">
            (x, x, x, "", "", beta) }""")
    model.opset_import[0].version = 27
    module, x, beta = tenfuse.compile(model, "cpu"), normal(1, 3, 4), normal(1, 3, 1)
    one, each = (module.run({"x": x, "beta": beta.repeat(k, 2)})["y"] for k in (1, 2))
    np.testing.assert_array_equal(one, each)


def test_data_may_decide_that_a_tensor_of_other_sizes_is_empty(compiled: Any) -> None:
    run = compiled("""(float[n, 2] x, float[k, m] other, bool[k] keep) => (float[] y)
        { some = Compress <axis = 0> (other, keep) y = Concat <axis = 0> (x, some) }""")
    assert run(x=ones(3, 2), other=ones(1, 2), keep=np.array([True])).shape == (4, 2)
    assert run(x=ones(3, 2), other=ones(1, 5), keep=np.array([False])).shape == (3, 2)
    with pytest.raises(tenfuse.InputError, match="differ in size"):
        run(x=ones(3, 2), other=ones(1, 5), keep=np.array([True]))


def test_tensors_that_are_all_empty_need_not_agree(compiled: Any) -> None:
    run = compiled("""(float[a, 2, k] x, float[b, 3, k] z) => (float[] y)
        { y = Concat <axis = 1> (x, z) }""")
    assert run(x=ones(4, 2, 0), z=ones(8, 3, 0)).shape == (4, 5, 0)
    with pytest.raises(tenfuse.InputError, match="differ in size"):
        run(x=ones(4, 2, 1), z=ones(8, 3, 1))


MIXED = """(float[n, 2] x, float s, float[k] v, int64 gone, int64 at) => (float[] y)
    { all = SequenceConstruct(s, x, v, v) rest = SequenceErase(all, gone) %s }"""
X, V = normal(3, 2), normal(4)
FEEDS = {"x": X, "s": np.array(5, np.float32), "v": V}


def test_a_packed_sequence_may_mix_ranks(compiled: Any) -> None:
    negate = "<body = each (float[] a) => (float[] b) { b = Neg(a) }>"
    run = compiled(MIXED % f"minus = SequenceMap {negate} (rest) y = SequenceAt(minus, at)")
    for at, expected in enumerate([FEEDS["s"], X, V]):
        y = run(**FEEDS, gone=np.array(3), at=np.array(at))
        np.testing.assert_array_equal(y, -expected, strict=True)


def test_only_tensors_of_one_rank_can_be_joined(compiled: Any) -> None:
    run = compiled(MIXED % "two = SequenceErase(rest, at) y = ConcatFromSequence <axis = 0> (two)")
    assert_close(run(**FEEDS, gone=np.array(0), at=np.array(0)), np.concatenate([V, V]))
    with pytest.raises(tenfuse.InputError, match="differ in rank"):
        run(**FEEDS, gone=np.array(0), at=np.array(2))


@pytest.mark.parametrize("sequence", ["all", "rest"])
def test_a_tensor_of_length_zero_joins_any(compiled: Any, sequence: str) -> None:
    run = compiled(f"""(float[n, 2] x, float[0, m] e, int64 gone) => (float[] y) {{
        all = SequenceConstruct(e, x, e) rest = SequenceErase(all, gone)
        y = ConcatFromSequence <axis = 0> ({sequence}) }}""")
    assert_close(run(x=X, e=ones(0, 5), gone=np.array(2)), X)
