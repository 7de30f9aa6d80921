"""ONNX Runtime's I/O binding, with memory on the GPU."""

import numpy as np
import pytest
from models import written
from numpy.testing import assert_array_equal
from other_library import Buffer, WithDLPack, counted

import tenfuse
from tenfuse import OrtValue

X = np.arange(6, dtype=np.float32)
MODEL = written("(float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Add(x, x) }")


def session(provider="CUDAExecutionProvider"):
    return tenfuse.InferenceSession(MODEL, providers=[provider])


def test_bound_addresses_are_read_and_written_on_the_device():
    gpu, x, y = session(), Buffer(X), Buffer(X)
    binding = gpu.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [6], x.address)
    binding.bind_output("y", "cuda", 0, np.float32, [6], y.address)
    binding.bind_output("z", "cuda")
    binding.synchronize_inputs()
    gpu.run_with_iobinding(binding)
    with counted() as counts:
        gpu.run_with_iobinding(binding)
    assert (counts["to_device"], counts["to_host"]) == (0, 0)
    assert_array_equal(y.stream.read(y.address, 6), -X)
    z = binding.get_outputs()[1]
    assert (z.device_name(), z.shape(), z.tensor_size_in_bytes()) == ("cuda", [6], 24)
    assert_array_equal(y.stream.read(z.data_ptr(), 6), 2 * X)
    assert_array_equal(binding.copy_outputs_to_cpu(), [-X, 2 * X])


def test_values_move_between_the_host_and_the_device():
    gpu, x = session(), OrtValue.ortvalue_from_shape_and_type([6], np.float32, "cuda")
    binding, on_host = gpu.io_binding(), OrtValue.ortvalue_from_numpy(X.copy())
    x.update_inplace(OrtValue.from_dlpack(WithDLPack(X)))
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", on_host)
    binding.bind_ortvalue_output("z", x)
    gpu.run_with_iobinding(binding)
    assert_array_equal([on_host.numpy(), x.numpy()], [-X, 2 * X])
    x.update_inplace(X + 1)
    assert_array_equal(gpu.run(["y"], {"x": x})[0], -X - 1)


def test_memory_on_another_device_is_refused():
    with pytest.raises(tenfuse.InputError, match="on cuda:1, but the session runs on cuda:0"):
        session().io_binding().bind_input("x", "cuda", 1, np.float32, [6], 256)
    with pytest.raises(tenfuse.InputError, match="on cuda:0, but the module runs on cpu"):
        session("CPUExecutionProvider").run(None, {"x": OrtValue.ortvalue_from_numpy(X, "cuda")})
