"""Files that are looser than the standard, or in its old and rare forms."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from traced import Array, assert_close, normal

import tenfuse
from tenfuse import nn

X = normal(2, 3, 4, 5)
ROW = np.array([1, 2, 3], np.float32)


def model(nodes: str, opset: int = 22, x: str = "[n, 3, 4, 5]", **stored: Any) -> onnx.ModelProto:
    """From x to y. Each keyword is an initializer."""
    text = f'<ir_version: 10, opset_import: ["" : {opset}]> main (float{x} x) => (float y)'
    made = onnx.parser.parse_model(f"{text} {{ {nodes} }}")
    made.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), k) for k, v in stored.items()
    )
    return made


def run(source: Any, x: Array = X) -> Array:
    return tenfuse.compile(source, "cpu").run({"x": x})["y"]


def standardised(axes: Any) -> Array:
    return (X - X.mean(axes, keepdims=True)) / X.std(axes, keepdims=True)


CHANNELS = ROW[:, None, None]
OLD: list[tuple[int, str, Any]] = [
    (1, "y = Relu <consumed_inputs = [0]> (x)", np.maximum(X, 0)),
    (6, "y = Add <broadcast = 1, axis = 1> (x, row)", X + CHANNELS),
    (6, "c = Greater <broadcast = 1, axis = 1> (x, row) y = Cast <to = 1> (c)", X > CHANNELS),
    (6, "y = Mul(x, x)", X * X),
    (6, "y = PRelu(x, row)", np.where(X > 0, X, X * CHANNELS)),
    (1, "y = Reshape <shape = [0, -1]> (x)", X.reshape(2, 60)),
    (1, "y = Concat(x, x)", np.concatenate([X, X], 1)),
    (1, 'y = Cast <to = "INT32"> (x)', X.astype(np.int32)),
    (1, "y = Pad <paddings = [0, 0, 0, 1, 0, 0, 0, 0]> (x)", np.pad(X, [(0, 0)] * 3 + [(1, 0)])),
    (1, "y = Tile(x, two, two)", np.tile(X, (1, 1, 2, 1))),
    (1, "a, y = Split <axis = 1> (x, parts)", X[:, 1:]),
    (1, "y = GlobalLpPool <p = 1.0> (x)", abs(X).sum((2, 3), keepdims=True)),
    (1, "y = Upsample <height_scale = 2.0, width_scale = 1.0> (x)", X.repeat(2, 2)),
    (1, "y = Selu(x)", 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X))),
    (6, "y = Dropout <is_test = 1> (x)", X),
    (6, "y = BatchNormalization <is_test = 1, epsilon = 0.0> (x, row, row, row, row)",
     (X - CHANNELS) * np.sqrt(CHANNELS) + CHANNELS),
    (8, "y = ImageScaler <scale = 2.0, bias = [1.0, 2.0, 3.0]> (x)", 2 * X + CHANNELS),
    (8, "y = Affine <alpha = 2.0, beta = 0.5> (x)", 2 * X + 0.5),
    (8, "y = Scale <scale = 3.0> (x)", 3 * X),
    (8, "y = ScaledTanh <alpha = 2.0, beta = 0.5> (x)", 2 * np.tanh(X / 2)),
    (8, "y = ParametricSoftplus <alpha = 2.0, beta = 0.5> (x)", 2 * np.log1p(np.exp(X / 2))),
    (8, "y = Crop <border = [1, 0, 2, 1]> (x)", X[..., :3, 1:3]),
    (8, "y = Crop <border = [1, 2, 0, 0], scale = [1, 3]> (x)", X[..., 2:3, 1:4]),
    (9, "y = DynamicSlice(x, starts, parts)", X[:1, 1:2]),
    (8, "y = MeanVarianceNormalization(x)", standardised((0, 2, 3))),
    (8, "y = MeanVarianceNormalization <across_channels = 1> (x)", standardised(None)),
    (8, "y = MeanVarianceNormalization <normalize_variance = 0> (x)",
     X - X.mean((0, 2, 3), keepdims=True)),
]  # fmt: skip


@pytest.mark.parametrize(("opset", "nodes", "expected"), OLD, ids=[case[1] for case in OLD])
def test_old_operators(opset: int, nodes: str, expected: Array) -> None:
    assert_close(run(model(nodes, opset, row=ROW, two=2, parts=[1, 2], starts=[0, 1])), expected)


def test_an_old_operand_that_does_not_fit_is_refused() -> None:
    with pytest.raises(tenfuse.ModelError, match="does not fit"):
        tenfuse.load(model("y = Add <broadcast = 1, axis = 3> (x, m)", 6, m=normal(5, 2)))
    with pytest.raises(tenfuse.UnsupportedError, match="'broadcast' is not supported in opset 7"):
        tenfuse.load(model("y = Add <broadcast = 1> (x, x)", 7))


@pytest.mark.parametrize("name", ["None", "N/A", "?", "unk", "NULL"])
def test_a_placeholder_ties_no_sizes(name: str) -> None:
    assert_close(run(model("y = Neg(x)", x=f'["{name}", 3, "{name}", "{name}"]')), -X)


@pytest.mark.parametrize(("loose", "strict"), [("", "NOTSET"), ("same_upper", "SAME_UPPER")])
def test_a_mode_in_any_case(loose: str, strict: str) -> None:
    pool = 'y = MaxPool <kernel_shape = [2, 2], auto_pad = "{}"> (x)'
    assert_close(run(model(pool.format(loose))), run(model(pool.format(strict))))


def test_the_last_initializer_of_a_name_counts() -> None:
    twice = model("y = Mul(x, w)", w=np.float32(2))
    twice.graph.initializer.append(numpy_helper.from_array(np.array(3, np.float32), "w"))
    assert_close(run(twice), 3 * X)


def test_an_external_length_of_0_is_the_whole_tensor(tmp_path: Path) -> None:
    made = model("y = Mul(x, w)", w=normal(5))
    (weight,) = made.graph.initializer
    (tmp_path / "w.bin").write_bytes(weight.raw_data)
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="w.bin")
    weight.external_data.add(key="length", value="0")
    (tmp_path / "model.onnx").write_bytes(made.SerializeToString())
    assert_close(run(tmp_path / "model.onnx"), X * normal(5))


def with_sparse(indices: Any, as_node: bool) -> onnx.ModelProto:
    made = model("y = Mul(x, w)")
    values = numpy_helper.from_array(np.array([2, 3], np.float32), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [4, 5])
    if as_node:
        made.graph.node.append(helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        made.graph.sparse_initializer.append(sparse)
    return made


@pytest.mark.parametrize("as_node", [False, True])
def test_sparse_tensors(as_node: bool) -> None:
    dense = np.zeros((4, 5), np.float32)
    dense[0, 1], dense[3, 2] = 2, 3
    for indices in ([1, 17], [[0, 1], [3, 2]]):
        assert_close(run(with_sparse(indices, as_node)), X * dense)
    for wrong in ([1, 20], [-1, 2], [[0, 5], [1, 1]], [1, 2, 3], [0.5, 1.0]):
        with pytest.raises(tenfuse.ModelError, match="sparse"):
            tenfuse.load(with_sparse(wrong, as_node))


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float8_e4m3fn"])
def test_narrow_codes_can_be_moved(dtype: str) -> None:
    codes = np.arange(10).reshape(5, 2) % 8 - (0 if dtype == "uint4" else 4)
    nodes = """t = Transpose(w) c = Concat <axis = 0> (t, t) s = Shape(c) r = Reshape(c, s)
        d = DequantizeLinear(r, scale) f = Cast <to = 1> (r) e = Add(d, f) y = Mul(x, e)"""
    made = model(nodes, w=codes.astype(getattr(ml_dtypes, dtype)), scale=np.float32(0.5))
    assert_close(run(made), X * np.concatenate([codes.T, codes.T]) * 1.5)


FLOATS = {17: "e4m3fn", 18: "e4m3fnuz", 19: "e5m2", 20: "e5m2fnuz"}


@pytest.mark.parametrize("code", FLOATS)
@pytest.mark.parametrize("saturate", [0, 1])
def test_every_8_bit_float_and_every_tie(code: int, saturate: int) -> None:
    dtype = getattr(ml_dtypes, f"float8_{FLOATS[code]}")
    every = np.arange(256, dtype=np.uint8).view(dtype)
    exact = every.astype(np.float32)
    np.testing.assert_array_equal(run(model("y = Cast <to = 1> (w)", w=every)), exact)

    steps = np.unique(exact[np.isfinite(exact)])
    ties = (steps[1:] + steps[:-1]) / 2
    beyond = np.outer([1, -1], [1.01, 1.04, 1.08, 1.2, 1e20, np.inf, np.nan]) * steps[-1]
    around = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([steps, ties, *around, beyond.ravel()]).astype(np.float32)
    expected = (np.clip(x, steps[0], steps[-1]) if saturate else x).astype(dtype).astype(np.float32)
    cast = f"c = Cast <to = {code}, saturate = {saturate}> (x) y = Cast <to = 1> (c)"
    np.testing.assert_array_equal(run(model(cast, x="[n]"), x), expected)
    pair = f"c = QuantizeLinear <saturate = {saturate}> (x, s, z) y = DequantizeLinear(c, s, z)"
    made = model(pair, x="[n]", s=np.float32(2), z=np.zeros((), dtype))
    np.testing.assert_array_equal(run(made, 2 * x), 2 * expected)


def test_a_narrow_type_is_refused_where_it_has_no_meaning() -> None:
    stored = {"a": np.zeros(2, ml_dtypes.float8_e5m2), "b": np.zeros(2, ml_dtypes.int4)}
    for nodes, message in [
        ("y = Neg(a)", "8-bit floats can only be moved"),
        ("y = Identity(b)", "4-bit elements can only be moved"),
        ("y = Concat <axis = 0> (a, b)", "differ in type"),
    ]:
        with pytest.raises(tenfuse.Error, match=message):
            tenfuse.load(model(nodes, **stored))


def write_shard(path: Path, name: str, x: Array) -> None:
    entry = {"dtype": "F32", "shape": x.shape, "data_offsets": [0, x.nbytes]}
    header = json.dumps({name: entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + x.tobytes())


@pytest.mark.parametrize(("to", "wanted"), [(22, [2, 2, -2, -7, 7]), (21, [2, 2, 14, 9, 7])])
def test_a_cast_to_four_bits_rounds_and_wraps(to: int, wanted: list[int]) -> None:
    made = model(f"a = Cast <to = {to}> (x) y = Cast <to = 1> (a)", x="[n]")
    assert run(made, np.array([1.5, 2.5, -1.6, 9, -9], np.float32)).tolist() == wanted


def test_eight_bit_floats_are_filled_and_tested() -> None:
    made = model(
        """
        s = Shape(x)  full = ConstantOfShape <value = float8e5m2[1] {64}> (s)
        two = Cast <to = 1> (full)
        a = Cast <to = 19, saturate = 0> (x)  nan = IsNaN(a)  inf = IsInf(a)  bad = Or(nan, inf)
        y = Where(bad, two, x)""",
        x="[n]",
    )
    assert run(made, np.array([1, 1e6, np.nan], np.float32)).tolist() == [1, 2, 2]


def test_shards_beside_text(tmp_path: Path) -> None:
    text, index = tmp_path / "m.tfir", tmp_path / "m.safetensors.index.json"
    tenfuse.load(model("y = Add(x, w)", w=(w := normal(40, 3, 4, 5)))).save(text)
    text.with_suffix(".safetensors").rename(tmp_path / "1.safetensors")
    index.write_text(json.dumps({"weight_map": {"w": "1.safetensors"}}))
    assert_close(run(text, X[:1]), X[:1] + w)
    with pytest.raises(tenfuse.ModelError, match="an index of safetensors files"):
        tenfuse.load(index)


def test_a_sharded_checkpoint(tmp_path: Path) -> None:
    layer, index = nn.Linear(3, 2), tmp_path / "model.safetensors.index.json"
    write_shard(tmp_path / "1.safetensors", "weight", normal(2, 3))
    write_shard(tmp_path / "2.safetensors", "bias", normal(2))
    places = {"weight": "1.safetensors", "bias": "2.safetensors"}
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}), "utf-8-sig")
    layer.load_state_dict(index)
    assert_close(list(layer.state_dict().values()), [normal(2, 3), normal(2)])
    for bias, message in [
        ("1.safetensors", "lacks 'bias'"),
        ("3.safetensors", "3.safetensors"),
        ("../2.safetensors", "outside the index's folder"),
        (2, "not a safetensors index"),
    ]:
        index.write_text(json.dumps({"weight_map": {**places, "bias": bias}}))
        with pytest.raises(tenfuse.Error, match=message):
            layer.load_state_dict(index)


def test_8_bit_floats_pass_through_branches_and_loops() -> None:
    nodes = """c = Cast <to = 17> (x) any = ReduceMax <keepdims = 0> (x) is = Cast <to = 9> (any)
        p = If(is) <then_branch = a () => (r) { r = Transpose(c) },
                    else_branch = b () => (s) { s = Transpose(c) }>
        last, each = Loop(two, "", p) <body = b (i, go, old) => (on, new, seen)
            { on = Identity(go) new = Identity(old) seen = Identity(old) }>
        y = Cast <to = 1> (each)"""
    rounded = X.astype(ml_dtypes.float8_e4m3fn).astype(np.float32).T
    assert_close(run(model(nodes, two=2)), np.stack([rounded] * 2))
