"""`OrtValue` and `IOBinding`."""

import ml_dtypes
import numpy as np
import pytest
from models import affine
from numpy.testing import assert_array_equal

from tenfuse import InferenceSession, IOBinding, OrtValue
from tenfuse.capi import onnxruntime_pybind11_state as faults

X = np.array([[1, 2]], np.float32)


@pytest.fixture(scope="module")
def session() -> InferenceSession:
    return InferenceSession(affine())


def test_a_value_shares_its_arrays_memory() -> None:
    array = X.copy()
    value = OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([1, 2], "tensor(float)", 1)
    assert (value.device_name(), value.tensor_size_in_bytes()) == ("cpu", 8)
    assert value.data_ptr() == array.ctypes.data == OrtValue.from_dlpack(value).data_ptr()
    value.update_inplace(3 * X)
    assert_array_equal([array, value.numpy(), np.asarray(value)], [3 * X] * 3)
    with pytest.raises(faults.InvalidArgument, match=r"float32\[2\].*float32\[1, 2\]"):
        value.update_inplace(X[0])


def test_types_go_by_numpy_or_by_number() -> None:
    for element in (np.int64, 7):
        assert OrtValue.ortvalue_from_shape_and_type([2], element).numpy().dtype == np.int64
    one = OrtValue.ortvalue_from_numpy_with_onnx_type(np.array([0x3F80], np.uint16), 16).numpy()
    assert (one.dtype, one[0]) == (ml_dtypes.bfloat16, 1)


def test_values_go_in_and_out_of_calls(session: InferenceSession) -> None:
    feed = {"x": OrtValue.ortvalue_from_numpy(X)}
    assert_array_equal(session.run(["z"], feed), [-X])
    assert_array_equal(session.run_with_ort_values(None, feed)[1].numpy(), -X)


def test_outputs_come_in_the_order_of_binding_and_at_any_size(session: InferenceSession) -> None:
    binding = session.io_binding()
    binding.bind_output("z")
    binding.bind_output("y")
    for x in (X, X.repeat(3, 0), X[:0]):
        binding.bind_cpu_input("x", x)
        session.run_with_iobinding(binding)
        assert_array_equal(binding.copy_outputs_to_cpu(), [-x, 2 * x + [10, 20]])
    binding.clear_binding_inputs()
    with pytest.raises(faults.InvalidArgument, match="missing input 'x'"):
        session.run_with_iobinding(binding)


def test_one_address_may_be_both_an_input_and_an_output(session: InferenceSession) -> None:
    array, binding = X.copy(), IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, array.shape, array.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, array.shape, array.ctypes.data)
    for expected in ([[12, 24]], [[34, 68]]):
        session.run_with_iobinding(binding)
        assert_array_equal(array, expected)
    assert binding.get_outputs()[0].data_ptr() == array.ctypes.data


def test_an_output_that_does_not_fit_stops_all_writing(session: InferenceSession) -> None:
    y, z = (OrtValue.ortvalue_from_shape_and_type([n, 2], np.float32) for n in (1, 2))
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_ortvalue_output("y", y)
    binding.bind_ortvalue_output("z", z)
    with pytest.raises(faults.InvalidArgument, match=r"'z' is float32\[1, 2\].*float32\[2, 2\]"):
        session.run_with_iobinding(binding)
    assert not y.numpy().any()


def test_misuse_is_named(session: InferenceSession) -> None:
    binding, waiting = session.io_binding(), session.io_binding()
    waiting.bind_output("y")
    for call, message in [
        (lambda: binding.bind_cpu_input("q", X), "no input 'q'"),
        (lambda: binding.bind_output("q"), "no output 'q'"),
        (lambda: binding.bind_ortvalue_input("x", X), "must be a tenfuse.OrtValue"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, [1, 2], 0), "address of 8 bytes"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, [-1], 8), "list of sizes"),
        (lambda: binding.bind_input("x", "cpu", 0, 8, [1], 8), "not an element type"),
        (lambda: binding.bind_output("y", buffer_ptr=8), "element_type and a shape"),
        (lambda: session.run_with_iobinding(binding), "no output is bound"),
        (lambda: InferenceSession(affine()).run_with_iobinding(waiting), "this session"),
        (waiting.get_outputs, "'y' has no value"),
    ]:
        with pytest.raises(faults.InvalidArgument, match=message):
            call()
    with pytest.raises(faults.NotImplemented, match="'cuda'"):
        binding.bind_input("x", "cuda", 0, np.float32, [1, 2], 8)
