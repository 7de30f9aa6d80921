"""Inputs and outputs that stay on the GPU, and the order of the streams that touch them."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from models import written
from numpy.testing import assert_array_equal
from other_library import Buffer, Stream, WithDLPack, WithInterface, counted, header

import tenfuse
from tenfuse import Spec, ops

X = np.arange(24, dtype=np.float32).reshape(6, 4)
ROWS = Spec(("n", 4), "float32")


def centred(x):
    return 2 * x - x.sum(0)


def centring(target="cuda"):
    """Two kernels, and no index to check."""
    return tenfuse.compile(tenfuse.trace(lambda x: 2 * x - ops.sum(x, 0), x=ROWS), target, None, 0)


@pytest.fixture(scope="module")
def module():
    return centring()


@pytest.fixture(scope="module")
def lookup():
    def look_up(x, ids):
        rows = ops.embedding(ids, x)
        return {"rows": rows, "total": ops.sum(rows, 0)}

    return tenfuse.compile(tenfuse.trace(look_up, x=ROWS, ids=Spec(("k",), "int64")), "cuda")


@pytest.mark.parametrize("producer", [WithDLPack, WithInterface])
@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("own_stream", [False, True])
def test_an_input_is_read_after_its_producer_has_written_it(module, producer, offset, own_stream):
    stream = Stream() if own_stream else None
    y = module.run({"x": producer(X, offset=offset)}, stream=stream)["y"]
    assert_array_equal(y, centred(X))


def test_a_producer_that_hides_its_stream_is_read_too_early(module):
    x = WithInterface(X)
    del x.__cuda_array_interface__["stream"]
    assert np.isnan(module.run({"x": x})["y"]).all()


def test_inputs_on_several_streams_are_all_waited_for(lookup):
    ids = np.array([5, 0, 5])
    outputs = lookup.run({"x": WithInterface(X), "ids": WithInterface(ids)})
    assert_array_equal(outputs["rows"], X[ids])


def test_a_call_on_the_device_copies_nothing_and_still_checks_indices(lookup):
    def run(ids):
        inputs = {"x": WithDLPack(X), "ids": WithDLPack(np.array(ids))}
        with counted() as counts:
            outputs = lookup.run(inputs, device_outputs=True)
        return outputs["total"].numpy(), counts

    for ids in ([1, 2], [0, 4], [3, 3]):
        total, counts = run(ids)
        assert_array_equal(total, X[ids].sum(0))
    assert (counts["to_device"], counts["to_host"], counts["waits"]) == (0, 0, 1)
    with pytest.raises(tenfuse.InputError, match="77"):
        lookup.run({"x": X, "ids": np.array([77])}, device_outputs=True, stream=Stream())
    assert_array_equal(run([5, 5])[0], 2 * X[5])


def test_host_copies_are_staged_and_waited_for_once(lookup):
    ids = np.arange(40_000) % 6
    for _ in range(4):
        with counted() as counts:
            outputs = lookup.run({"x": X, "ids": ids})
    assert_array_equal(outputs["rows"], X[ids])
    assert (counts["pageable"], counts["waits"]) == (0, 1)
    assert counts["to_device"] == X.nbytes + ids.nbytes


def test_a_copy_may_be_larger_than_the_staging_memory():
    graph = tenfuse.trace(lambda x: x[::4_000_000], x=Spec(("n",), "int32"))
    x, module = np.arange(40_000_000, dtype=np.int32), tenfuse.compile(graph, "cuda")
    assert_array_equal(module.run({"x": x})["y"], x[::4_000_000])
    assert_array_equal(tenfuse.OrtValue.ortvalue_from_numpy(x, "cuda").numpy(), x)


def test_calls_on_a_stream_neither_wait_nor_allocate(module):
    stream = Stream()
    y, expected = WithDLPack(X, stream), X
    for _ in range(6):
        with counted() as counts:
            y = module.run({"x": y}, device_outputs=True, stream=stream)["y"]
        expected = centred(expected)
    assert (counts["waits"], counts["allocations"], counts["replays"]) == (0, 0, 1)
    assert_array_equal(y.numpy(), expected)


def test_many_outputs_that_were_held_together_serve_again(module):
    for _ in range(2):
        with counted() as counts:
            held = [module.run({"x": X}, device_outputs=True) for _ in range(5)]
        del held
    assert counts["allocations"] == 0


def test_a_call_follows_the_one_on_another_stream_whose_working_memory_it_takes(module):
    streams = Stream(), Stream()
    first, second = (module.run({"x": X}, device_outputs=True, stream=x)["y"] for x in streams)
    capsule = first.__dlpack__(stream=streams[0].cuda_stream)
    assert_array_equal(second.numpy(), centred(X))
    assert_array_equal(Stream().read(header(capsule).data, X.shape), centred(X))


def test_a_consumer_waits_for_an_output(module):
    def output():
        return module.run({"x": X}, device_outputs=True, stream=Stream())["y"]

    consumer, y = Stream(), output()
    assert (y.shape, y.dtype, y.device, y.__dlpack_device__()) == (
        X.shape,
        X.dtype,
        "cuda:0",
        (2, 0),
    )
    capsule = y.__dlpack__(stream=consumer.cuda_stream, max_version=(1, 0))
    del y
    seen = header(capsule)
    assert (seen.shape[:2], seen.strides[:2], seen.dtype[:]) == ([6, 4], [4, 1], [2, 32, 1, 0])
    assert_array_equal(consumer.read(seen.data, X.shape), centred(X))
    y = output()
    assert_array_equal(Stream().read(y.__cuda_array_interface__["data"][0], X.shape), centred(X))
    assert_array_equal(np.from_dlpack(output(), device="cpu"), centred(X))


@pytest.mark.parametrize("next_use", ["call", "free"])
def test_an_output_outlives_the_work_that_a_consumer_has_queued(next_use):
    module, consumer = centring(), Stream()
    capsule = module.run({"x": X}, device_outputs=True)["y"].__dlpack__(stream=consumer.cuda_stream)
    kept = Buffer(X, consumer)
    consumer.copy(kept.address, header(capsule).data, X.nbytes)
    del capsule
    if next_use == "call":
        module.run({"x": -X}, device_outputs=True)
    else:
        del module
    assert_array_equal(consumer.read(kept.address, X.shape), centred(X))


@pytest.mark.parametrize("reader", ["host", "call", "consumer", "copy"])
@pytest.mark.parametrize("is_default", [False, True])
def test_what_a_consumer_writes_is_seen(module, reader, is_default):
    y, writer = module.run({"x": X}, device_outputs=True)["y"], Stream()
    writer.cuda_stream = 1 if is_default else writer.cuda_stream
    capsule = y.__dlpack__(stream=writer.cuda_stream)
    writer.write(header(capsule).data, X)
    if reader == "host":
        assert_array_equal(y.numpy(), X)
    elif reader == "call":
        assert_array_equal(module.run({"x": y})["y"], centred(X))
    elif reader == "consumer":
        other = Stream()
        capsule = y.__dlpack__(stream=other.cuda_stream)
        assert_array_equal(other.read(header(capsule).data, X.shape), X)
    else:
        copy = tenfuse.OrtValue.ortvalue_from_numpy(-X, "cuda")
        copy.update_inplace(tenfuse.OrtValue(y))
        assert_array_equal(copy.numpy(), X)


def test_an_output_outlives_its_module_and_an_input_is_let_go():
    x = WithInterface(X)
    y, alive = centring().run({"x": x}, device_outputs=True, stream=x.stream)["y"], weakref.ref(x)
    del x
    gc.collect()
    assert_array_equal(y.numpy(), centred(X))
    assert alive() is None


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,)])
def test_types_and_shapes_survive_both_protocols(dtype, shape):
    x = np.ones(shape, dtype)
    value = tenfuse.OrtValue.ortvalue_from_numpy(x, "cuda")
    copy = tenfuse.compile(tenfuse.trace(lambda x: x, x=Spec(shape, x.dtype.name)), "cuda")
    y = copy.run({"x": value}, device_outputs=True)["y"]
    view = type("View", (), {"__cuda_array_interface__": y.__cuda_array_interface__})()
    assert_array_equal(copy.run({"x": view})["y"], x, strict=True)


def test_what_cannot_be_read_is_refused(module):
    elsewhere, on_host, masked = WithDLPack(X), WithInterface(X), WithInterface(X)
    elsewhere.ordinal = 1
    on_host.__cuda_array_interface__["data"] = X.ctypes.data, False
    masked.__cuda_array_interface__["mask"] = masked
    for x, complaint in [
        (elsewhere, "'x' is on cuda:1, but the module runs on cuda:0"),
        (on_host, "not an address on any CUDA device"),
        (masked, "mask"),
        (WithDLPack(X.T), "contiguous"),
        (WithInterface(X.T), "contiguous"),
        (WithInterface(X.astype(np.complex64)), "c8"),
        (WithDLPack(X.astype(np.float64)), "f64"),
    ]:
        with pytest.raises(tenfuse.InputError, match=complaint):
            module.run({"x": x})
    with pytest.raises(tenfuse.InputError, match="on cuda:0, but the module runs on cpu"):
        centring("cpu").run({"x": WithDLPack(X)})
    with pytest.raises(tenfuse.InputError, match="stream"):
        module.run({"x": X}, stream="default")
    with pytest.raises(TypeError, match="numpy"):
        np.asarray(module.run({"x": X}, device_outputs=True)["y"])


def test_a_state_and_a_profile_take_device_arrays(module):
    state = module.carry({"y": "x"})
    assert state.run({"x": WithDLPack(X)}, device_outputs=True, stream=Stream()) == {}
    state.run({})
    assert_array_equal(state.get("x"), centred(centred(X)))
    assert "reduce" in repr(module.profile({"x": WithDLPack(X)}))


def test_a_graph_whose_ranks_depend_on_values_takes_them_too():
    model = written("(float[n, 4] x, int64[k] s) => (float[] y) { y = Reshape(x, s) }")
    shape = WithDLPack(np.array([2, 3, 4]))
    y = tenfuse.compile(model, "cuda").run({"x": WithDLPack(X), "s": shape}, device_outputs=True)
    assert_array_equal(y["y"].numpy(), X.reshape(2, 3, 4))
