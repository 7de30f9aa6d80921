"""Loading, compiling, carrying and profiling."""

import csv
import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from models import DOUBLE, Build, Write, affine
from numpy.testing import assert_array_equal

import tenfuse

X = np.array([[1, 2]], np.float32)


def test_every_kind_of_source_is_taken(tmp_path: Path) -> None:
    model, path = affine(), tmp_path / "modèle.onnx"
    data = model.SerializeToString()
    path.write_bytes(data)
    for source in (model, data, bytearray(data), path, str(path), tenfuse.load(path)):
        outputs = tenfuse.compile(source, "cpu").run({"x": X})
        assert list(outputs) == ["y", "z"]
        assert_array_equal(outputs["y"], [[12, 24]])


def test_ports_describe_the_model() -> None:
    graph = tenfuse.load(affine())
    module = tenfuse.compile(graph, "cpu")
    described = [(port.name, port.dtype.name, port.shape, port.optional) for port in graph.inputs]
    assert described == [("x", "float32", ("batch", 2), False), ("bias", "float32", (2,), True)]
    assert (module.inputs, module.outputs, module.device) == (graph.inputs, graph.outputs, "cpu")
    assert "x: float32['batch', 2]" in repr(module)


def test_each_fault_has_its_class(tmp_path: Path, tfir: Write) -> None:
    with pytest.raises(tenfuse.FileError, match="absent.onnx"):
        tenfuse.load(tmp_path / "absent.onnx")
    with pytest.raises(tenfuse.ModelError, match="truncated"):
        tenfuse.load(affine().SerializeToString()[:60])
    with pytest.raises(tenfuse.InputError, match="GraphProto"):
        tenfuse.load(affine().graph)
    with pytest.raises(tenfuse.DeviceError):
        tenfuse.compile(affine(), "cuda:999")
    with pytest.raises(tenfuse.InputError, match="precision"):
        tenfuse.compile(affine(), precision="f8")
    with pytest.raises(tenfuse.InputError, match="no node 'absent'"):
        tenfuse.compile(affine(), precision="f16", keep_f32=["absent"])
    with pytest.raises(tenfuse.InputError, match="list of names"):
        tenfuse.compile(affine(), precision="f16", keep_f32="y")
    with pytest.raises(tenfuse.OutOfMemoryError):
        huge = np.broadcast_to(np.float32(1), (2**28, 2**28))
        tenfuse.compile(tfir(DOUBLE), "cpu").run({"x": huge})
    model = affine()
    model.graph.node[0].op_type = "Unheard"
    with pytest.raises(tenfuse.UnsupportedError, match="Unheard") as caught:
        tenfuse.load(model)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), tenfuse.Error)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("target", "tpu"),
        ("target", None),
        ("threads", 0),
        ("threads", -1),
        ("threads", 1.5),
        ("opt_level", 4),
        ("opt_level", "3"),
    ],
)
def test_bad_options_are_named(option: str, value: Any) -> None:
    with pytest.raises(tenfuse.InputError, match=option):
        tenfuse.compile(affine(), **{option: value})


def test_a_state_carries_values(build: Build) -> None:
    module = build("""
        %past = input : f32[m, 2]
        %x = input : f32[n, 2]
        %present = concat %past, %x, 0
        %y = neg %present
        output %present
        output %y
    """)
    state = module.carry({"present": "past"})
    state.run({"past": X[:0], "x": X})
    with pytest.raises(tenfuse.InputError):
        state.run({"x": X.T})
    state.get("past")[...] = 0
    outputs = state.run({"x": 2 * X})
    assert list(outputs) == ["y"]
    assert_array_equal(outputs["y"], [[-1, -2], [-2, -4]])
    assert_array_equal(state.get("past"), [[1, 2], [2, 4]])
    state.reset()
    with pytest.raises(tenfuse.InputError, match="missing input 'past'"):
        state.run({"x": X})
    with pytest.raises(tenfuse.InputError, match="no output 'past'"):
        module.carry({"past": "present"})


def test_a_state_does_not_keep_the_callers_array(build: Build) -> None:
    state = build("%x = input : f32[1, 2]\noutput y = %x").carry({"y": "x"})
    x = X.copy()
    state.run({"x": x})
    x[...] = 0
    assert_array_equal(state.get("x"), X)


def test_a_profile_has_every_format() -> None:
    profile = tenfuse.compile(affine(), "cpu").profile({"x": X})
    rows = json.loads(profile.to_json())["rows"]
    kernel = next(row["name"] for row in rows if row["kind"] == "kernel")
    assert kernel in [row["name"] for row in csv.DictReader(profile.to_csv().splitlines())]
    assert kernel in json.dumps(json.loads(profile.to_trace()))
    assert kernel in str(profile)


def test_a_profile_adds_rows_up() -> None:
    profile = tenfuse.compile(affine(), "cpu").profile({"x": X})
    rows, groups = (json.loads(x.to_json())["rows"] for x in (profile, profile.group_by("kind")))
    assert {"shape", "copy"} < {group["name"] for group in groups}
    assert sum(group["calls"] for group in groups) == sum(row["calls"] for row in rows)
    with pytest.raises(tenfuse.InputError, match="choose kind, operator or module"):
        profile.group_by("layer")
