"""The stand-ins for ONNX Runtime and for `onnx.backend`."""

import json
import pickle
import queue
import threading
from pathlib import Path
from typing import Any

import numpy as np
import onnx.helper
import pytest
from models import affine, parse
from numpy.testing import assert_array_equal

import tenfuse as ort
from tenfuse import onnx_backend
from tenfuse.capi import onnxruntime_pybind11_state as faults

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
        ({"sess_options": ort.SessionOptions(optimized_model_filepath="a")}, "optimized_model"),
        ({"providers": [(CPU, {"fast_math": 1})]}, "fast_math"),
        ({"providers": [CPU], "provider_options": [{"fast_math": 1}]}, "fast_math"),
        ({"read_config_from_model": True}, "read_config_from_model"),
    ],
)
def test_options_without_a_counterpart_are_refused(arguments: dict[str, Any], name: str) -> None:
    with pytest.raises(ort.UnsupportedError, match=name):
        ort.InferenceSession(MODEL, **arguments)


def test_unknown_settings_are_refused() -> None:
    with pytest.raises(ort.UnsupportedError, match="denormal"):
        ort.SessionOptions().add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(AttributeError, match="terminated"):
        ort.RunOptions().terminated = True  # type: ignore[attr-defined]


def test_bad_calls_are_named() -> None:
    session = ort.InferenceSession(MODEL)
    with pytest.raises(ort.InputError, match="no output 'q'"):
        session.run(["q"], {"x": X})
    with pytest.raises(ort.InputError, match="'x' cannot be converted"):
        session.run(None, {"x": [[1, 2], [3]]})


@pytest.mark.parametrize(
    ("providers", "options"),
    [(7, None), ([3], None), ([(CPU,)], None), ([(CPU, 1)], None), ([CPU], {"a": 1}), ([CPU], [1])],
)
def test_malformed_providers_are_named(providers: Any, options: Any) -> None:
    with pytest.raises(faults.InvalidArgument, match="provider"):
        ort.InferenceSession(MODEL, None, providers, options)


def test_settings_for_its_own_machinery_are_accepted() -> None:
    options = ort.SessionOptions(intra_op_num_threads=-1)
    options.add_session_config_entry("session.load_model_format", "ONNX")
    options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    others: dict[str, Any] = {"disabled_optimizers": ["GeluFusion"], "read_config_from_model": 0}
    session = ort.InferenceSession(MODEL, options, [CPU], [{"device_id": 0}], **others)
    assert_array_equal(session.run(["y"], {"x": X, "bias": None}), [2 * X + [10, 20]])
    with pytest.raises(ort.UnsupportedError, match="load_model_format"):
        options.add_session_config_entry("session.load_model_format", "ORT")


def test_an_output_that_is_listed_twice_keeps_both_places() -> None:
    model = affine()
    model.graph.output.insert(0, model.graph.output[1])
    session = ort.InferenceSession(model)
    assert [output.name for output in session.get_outputs()] == ["z", "y", "z"]
    assert_array_equal(session.run(None, {"x": X}), [-X, 2 * X + [10, 20], -X])


def test_a_call_in_the_background() -> None:
    session, results = ort.InferenceSession(MODEL), queue.Queue[Any]()
    session.run_async(["z"], {"x": X}, lambda *given: results.put(given), 7)
    (z,), *rest = results.get()
    assert_array_equal(z, -X)
    assert rest == [7, ""]
    session.run_async(None, {}, lambda *given: results.put(given), 8)
    outputs, _, error = results.get()
    assert outputs == []
    assert "missing input 'x'" in error
    with pytest.raises(faults.InvalidArgument, match="no output 'q'"):
        session.run_async(["q"], {"x": X}, print, 9)


def test_faults_have_both_kinds_of_class(tmp_path: Path) -> None:
    session = ort.InferenceSession(MODEL)
    inconsistent = parse("(float[2] x, float[3] y) => (z) { z = Add(x, y) }")
    unknown = parse("(string[2] x) => (y) { y = StringNormalizer(x) }")
    for call, theirs, ours in [
        (lambda: ort.InferenceSession(tmp_path / "no.onnx"), faults.NoSuchFile, ort.FileError),
        (lambda: ort.InferenceSession(MODEL[:40]), faults.InvalidProtobuf, ort.ModelError),
        (lambda: ort.InferenceSession(inconsistent), faults.InvalidGraph, ort.ModelError),
        (lambda: ort.InferenceSession(unknown), faults.NotImplemented, ort.UnsupportedError),
        (lambda: session.run(None, {"x": X[0]}), faults.InvalidArgument, ort.InputError),
    ]:
        with pytest.raises(theirs) as caught:
            call()
        assert isinstance(caught.value, ours)
        assert not isinstance(caught.value, faults.Fail)


def test_what_libraries_read(tmp_path: Path) -> None:
    path = tmp_path / "m.onnx"
    path.write_bytes(MODEL)
    session = ort.InferenceSession(path, providers=[CPU], provider_options=[{}])
    assert (session._model_path, session._model_bytes) == (str(path), None)
    assert (session._providers, session._provider_options) == ([CPU], {CPU: {}})
    assert session.get_provider_options() == {CPU: {}}
    session = ort.InferenceSession(MODEL)
    assert (session._model_path, session._model_bytes) == (None, MODEL)


def test_providers_can_be_set_again() -> None:
    session = ort.InferenceSession(MODEL, providers=[CPU])
    for providers, options in [([CPU], [{}]), (None, None), ([CPU], None)]:
        session.set_providers(providers, options)
        assert_array_equal(session.run(["z"], {"x": X}), [-X])
    with pytest.raises(faults.NotImplemented, match="fast_math"):
        session.set_providers([(CPU, {"fast_math": 1})])
    assert session.get_providers() == [CPU]


def shapes(session: ort.InferenceSession) -> list[Any]:
    return [it.shape for it in session.get_inputs() + session.get_outputs()]


SIZES = """(float[n, ?] x) => (float[foo, bar] a, b, float[?, ?] c) {
    a = Abs(x)
    b = Relu(x)
    c = Concat<axis = 0>(x, x)
}"""


def test_sizes_are_reported_as_onnx_runtime_reports_them() -> None:
    session = ort.InferenceSession(parse(SIZES))
    assert shapes(session) == [["n", None], ["foo", "bar"], ["n", None], [None, None]]


def test_size_overrides_are_reported_and_checked() -> None:
    model, options = parse(SIZES), ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    options.add_free_dimension_override_by_name("absent", 7)
    assert shapes(ort.InferenceSession(model, options)) == [
        [3, None],
        [3, "bar"],
        [3, None],
        [6, None],
    ]
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    sizes[1].denotation = "DATA_FEATURE"
    options.add_free_dimension_override_by_denotation("data_feature", 2)
    session = ort.InferenceSession(model, options)
    assert shapes(session) == [[3, 2], [3, 2], [3, 2], [6, 2]]
    assert session.run(None, {"x": X.repeat(3, 0)})[2].shape == (6, 2)
    with pytest.raises(faults.InvalidArgument, match="'x' has 1 along axis 0.* with 3"):
        session.run(None, {"x": X})
    sizes[1].dim_value = 5
    with pytest.raises(faults.InvalidArgument, match=r"DATA_FEATURE.*\[2, 5\]"):
        ort.InferenceSession(model, options)
    with pytest.raises(ort.InputError, match="not -1"):
        options.add_free_dimension_override_by_name("n", -1)


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
@pytest.mark.parametrize(
    "failing",
    [
        "z = Gather(x, i)",
        "g = Gather(x, i) z = NonZero(g)",
        """n = Size(i) z = Loop(n, , x) <body = b (int64 k, bool c, float[?] v) => (d, w) {
            d = Identity(c) g = Gather(v, i) w = Add(v, g)
        }>""",
    ],
    ids=["plain", "measured", "loop"],
)
@pytest.mark.parametrize("kept", ["y = Neg(x)", "p = Neg(x) y = Unsqueeze(p, axes)"])
def test_only_the_outputs_asked_for_are_computed(failing: str, kept: str, level: str) -> None:
    inputs = "(float[n] x, int64[1] i, int64[1] axes)"
    element = "int64" if "NonZero" in failing else "float"
    model = parse(f"{inputs} => (float[] y, {element}[] z) {{ {failing} {kept} }}")
    options = ort.SessionOptions(graph_optimization_level=ort.GraphOptimizationLevel[level])
    session = ort.InferenceSession(model, options)
    feed = {"x": X[0], "i": [9], "axes": [0]}
    assert_array_equal(session.run(["y"], feed)[0].ravel(), [-1, -2])
    for names in (["z"], None):
        with pytest.raises(faults.InvalidArgument, match="9"):
            session.run(names, feed)


def test_an_output_keeps_the_nodes_that_only_give_it_a_size() -> None:
    session = ort.InferenceSession(
        parse("""(float[n] x) => (a, b, c) {
            a = NonZero(x)
            found = NonZero(a)
            shape = Shape(found)
            b = ConstantOfShape(shape)
            c = Neg(x)
        }""")
    )
    assert session.run(["b"], {"x": [1, 0, 2, 3]})[0].shape == (2, 2)


def test_any_number_of_choices_of_outputs_work() -> None:
    names = [f"y{n}" for n in range(11)]
    nodes = " ".join(f"{b} = Add({a}, x)" for a, b in zip(["x", *names], names, strict=False))
    session = ort.InferenceSession(parse(f"(float x) => ({', '.join(names)}) {{ {nodes} }}"))
    assert [session.run([name], {"x": np.float32(1)})[0] for name in names] == [*range(2, 13)]


def test_choices_of_outputs_share_one_sequence_of_random_numbers() -> None:
    model = parse("() => (a, b) { a = RandomUniform<shape = [4]>() b = Neg(a) }")
    whole, part = ort.InferenceSession(model), ort.InferenceSession(model)
    expected = [whole.run(None, {})[0] for _ in range(2)]
    assert_array_equal([part.run(["a"], {})[0], -part.run(["b"], {})[0]], expected)


def test_some_outputs_can_be_asked_for_after_the_file_changes(tmp_path: Path) -> None:
    path = tmp_path / "m.onnx"
    model = parse("(float[n] x) => (y, z) { y = Add(x, w) z = Neg(x) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(50000, np.float32), "w"))
    onnx.save(model, path)
    session = ort.InferenceSession(path)
    path.write_bytes(b"")
    assert (session.run(["y"], {"x": [1]})[0] == 2).all()


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_terminate_stops_calls_until_it_is_cleared(on_main_thread: bool) -> None:
    session = ort.InferenceSession(
        parse("""(int64 n, float x) => (y) {
            y = Loop(n, , x) <body = b (int64 k, bool c, float v) => (d, w) {
                d = Identity(c) w = Cos(v)
            }>
        }""")
    )
    options, messages, ended = ort.RunOptions(), [], threading.Event()

    def run() -> None:
        try:
            session.run(None, {"n": np.int64(2**62), "x": np.float32(0)}, options)
        except faults.Fail as error:
            messages.append(str(error))
        finally:
            ended.set()

    def stop() -> None:
        while not options._running and not ended.wait(0.001):
            pass
        options.terminate = True

    here, there = (run, stop) if on_main_thread else (stop, run)
    thread = threading.Thread(target=there)
    thread.start()
    here()
    thread.join()
    run()
    assert ["terminate" in message for message in messages] == [True, True]
    options.terminate = False
    assert session.run(None, {"n": np.int64(1), "x": np.float32(0)}, options) == [1]


def test_run_entries_are_kept() -> None:
    key, options = "memory.enable_memory_arena_shrinkage", ort.RunOptions()
    with pytest.raises(ort.InputError, match="has not been added"):
        options.get_run_config_entry(key)
    options.add_run_config_entry(key, "cpu:0")
    assert pickle.loads(pickle.dumps(options)).get_run_config_entry(key) == "cpu:0"
    assert_array_equal(ort.InferenceSession(MODEL).run(["z"], {"x": X}, options), [-X])


def test_a_profile_holds_each_call(tmp_path: Path) -> None:
    options = ort.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    model = affine()
    for node in model.graph.node:
        node.name = node.output[0]
    session = ort.InferenceSession(model, options, [CPU])
    for _ in range(2):
        assert_array_equal(session.run(["z"], {"x": X}), [-X])
    path = Path(session.end_profiling())
    assert list(tmp_path.glob("p_*.json")) == [path]
    events = json.loads(path.read_text())
    call = [("Session", "model_run"), ("Node", "z_kernel_time")]
    start = ("Session", "session_initialization")
    assert [(event["cat"], event["name"]) for event in events] == [start, *call, *call]
    assert events[-1]["args"]["provider"] == CPU
    assert session.end_profiling() == ort.InferenceSession(MODEL).end_profiling() == ""


def test_a_session_pickles() -> None:
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 1)
    session = pickle.loads(pickle.dumps(ort.InferenceSession(MODEL, options)))
    assert shapes(session) == [[1, 2]] * 3
    assert_array_equal(session.run(["z"], {"x": X}), [-X])


def test_the_first_releases_pickles_open() -> None:
    options = ort.SessionOptions.__new__(ort.SessionOptions)
    options.__setstate__((None, {"intra_op_num_threads": 1}))
    session = ort.InferenceSession.__new__(ort.InferenceSession)
    session.__setstate__({"_module": ort.compile(MODEL), "_options": options})
    assert shapes(session) == [["batch", 2]] * 3
    assert_array_equal(session.run(["z"], {"x": X}), [-X])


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
