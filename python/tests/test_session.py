"""The stand-ins for ONNX Runtime and for `onnx.backend`."""

from typing import Any

import numpy as np
import onnx.helper
import pytest
from models import affine
from numpy.testing import assert_array_equal

import tenfuse as ort
from tenfuse import onnx_backend

X = np.array([[1, 2]], np.float32)
MODEL = affine().SerializeToString()
CPU = "CPUExecutionProvider"


def test_an_ordinary_script_runs() -> None:
    ort.set_default_logger_severity(3)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(MODEL, sess_options=options, providers=[CPU])
    assert session.get_providers() == [CPU] == ort.get_available_providers()[-1:]
    (x,) = session.get_inputs()
    assert (x.name, x.type, x.shape) == ("x", "tensor(float)", ["batch", 2])
    assert [output.name for output in session.get_outputs()] == ["y", "z"]
    assert [bias.name for bias in session.get_overridable_initializers()] == ["bias"]
    assert_array_equal(session.run(None, {"x": X}), [[[12, 24]], -X])
    assert_array_equal(session.run(["z", "y"], {"x": X}, ort.RunOptions()), [-X, [[12, 24]]])
    assert_array_equal(session.run(["y"], {"x": [[1, 2]], "bias": [0.5, 0]}), [[[2.5, 4]]])


def test_deterministic_compute_runs_on_the_cpu() -> None:
    session = ort.InferenceSession(MODEL, ort.SessionOptions(use_deterministic_compute=True))
    assert session.get_providers() == [CPU]
    assert_array_equal(session.run(["z"], {"x": X}), [-X])


def test_metadata_is_read() -> None:
    about = ort.InferenceSession(MODEL).get_modelmeta()
    assert (about.producer_name, about.domain, about.version) == ("maker", "example", 7)
    assert (about.description, about.graph_name) == ("about", "affine")
    assert about.custom_metadata_map == {"labels": "cat,dog"}


def test_an_absent_provider_is_skipped_with_a_warning() -> None:
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider"):
        session = ort.InferenceSession(MODEL, providers=["CoreMLExecutionProvider"])
    assert session.get_providers() == [CPU]


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"sess_options": ort.SessionOptions(enable_profiling=True)}, "enable_profiling"),
        ({"sess_options": ort.SessionOptions(optimized_model_filepath="a")}, "optimized_model"),
        ({"providers": [(CPU, {"fast_math": 1})]}, "fast_math"),
        ({"providers": [CPU], "provider_options": [{"fast_math": 1}]}, "fast_math"),
        ({"disabled_optimizers": ["GeluFusion"]}, "disabled_optimizers"),
    ],
)
def test_options_without_a_counterpart_are_refused(arguments: dict[str, Any], name: str) -> None:
    with pytest.raises(ort.UnsupportedError, match=name):
        ort.InferenceSession(MODEL, **arguments)


def test_unknown_settings_are_refused() -> None:
    with pytest.raises(ort.UnsupportedError, match="denormal"):
        ort.SessionOptions().add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(AttributeError, match="terminate"):
        ort.RunOptions().terminate = True  # type: ignore[attr-defined]


def test_bad_calls_are_named() -> None:
    session = ort.InferenceSession(MODEL)
    with pytest.raises(ort.InputError, match="no output 'q'"):
        session.run(["q"], {"x": X})
    with pytest.raises(ort.InputError, match="'x' cannot be converted"):
        session.run(None, {"x": [[1, 2], [3]]})


def test_the_backend_takes_inputs_in_every_form() -> None:
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA:999")
    assert not onnx_backend.supports_device("INTERP")
    prepared = onnx_backend.prepare(affine(), "CPU")
    assert_array_equal(prepared.run(X), [[[12, 24]], -X])
    assert_array_equal(prepared.run([X])[0], [[12, 24]])
    assert_array_equal(prepared.run({"x": X})[0], [[12, 24]])
    assert_array_equal(prepared.run([X, X[0]])[0], 3 * X)
    with pytest.raises(ort.InputError, match="got 3"):
        prepared.run([X, X, X])


def test_the_backend_runs_one_node() -> None:
    node = onnx.helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    assert_array_equal(onnx_backend.run_node(node, [X, np.array([1])]), [[3]])
