"""Arrays of every type and layout, on their way in and out."""

import ctypes
import gc
import itertools
import sys
import tracemalloc
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from models import DOUBLE, Build, Write
from numpy.testing import assert_array_equal

import tenfuse

X = np.arange(12, dtype=np.float32).reshape(3, 4)
TYPES = {"bool": "?", "bf16": ml_dtypes.bfloat16, "f16": "f2", "f32": "f4", "f64": "f8"}
TYPES |= {f"{sign}{8 * size}": f"{sign}{size}" for sign in "iu" for size in (1, 2, 4, 8)}
LAYOUTS = {
    "strided": X[:, ::2],
    "reversed": X[::-1],
    "fortran": np.asfortranarray(X),
    "swapped": X.astype(X.dtype.newbyteorder()),
    "read-only": np.frombuffer(X.tobytes(), np.float32).reshape(3, 4),
    "broadcast": np.broadcast_to(X[0], (3, 4)),
    "unaligned": np.frombuffer(b"." + X.tobytes(), np.float32, offset=1).reshape(3, 4),
    "empty": X[:0],
}


class Foreign:
    """An array from another library, which speaks only DLPack."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)


class ForeignBfloat16(Foreign):
    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.array.view(np.uint16).__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        # The type's code follows a pointer, the device and the rank, and 4 is bfloat.
        ctypes.c_uint8.from_address(tensor + ctypes.sizeof(ctypes.c_void_p) + 12).value = 4
        return capsule


def test_every_element_type_crosses_both_ways(build: Build) -> None:
    lines = [f"%x{t} = input : {t}[m, n]\noutput y{t} = %x{t}" for t in TYPES]
    module = build("\n".join(lines))
    arrays = {name: X.astype(np.dtype(dtype)) for name, dtype in TYPES.items()}
    outputs = module.run({f"x{name}": array for name, array in arrays.items()})
    for port, (name, array) in zip(module.outputs, arrays.items(), strict=True):
        assert outputs[f"y{name}"].dtype == port.dtype == array.dtype
        assert outputs[f"y{name}"].tobytes() == array.tobytes()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_taken(build: Build, layout: str) -> None:
    x = LAYOUTS[layout]
    assert_array_equal(build(DOUBLE).run({"x": x})["y"], 2 * x, strict=True)


def test_scalars_keep_rank_zero(build: Build) -> None:
    module = build("%x = input : i64[]\n%y = neg %x\noutput %y")
    for x in (np.int64(3), np.array(3, np.longlong), np.array(3, ">i8")):
        y = module.run({"x": x})["y"]
        assert (y.shape, y.item()) == ((), -3)


def test_dlpack_is_taken(build: Build) -> None:
    module = build(DOUBLE)
    for x in (X, X.T, LAYOUTS["read-only"]):
        assert_array_equal(module.run({"x": Foreign(x)})["y"], 2 * x)


def test_dlpack_of_bfloat16_is_taken(build: Build) -> None:
    x = ForeignBfloat16(X.astype(ml_dtypes.bfloat16).T)
    y = build(DOUBLE.replace("f32", "bf16")).run({"x": x})["y"]
    assert_array_equal(y.astype(np.float32), 2 * X.T)


def test_a_lazily_negated_tensor_keeps_its_sign(build: Build) -> None:
    class Negated(Foreign):
        def resolve_neg(self) -> Foreign:
            return Foreign(-self.array)

    assert_array_equal(build(DOUBLE).run({"x": Negated(X)})["y"], -2 * X)


def test_outputs_are_writable_and_share_nothing(build: Build) -> None:
    module = build("""
        %x = input : f32[m, n]
        %w = constant [1, 2] : f32[2]
        %y = neg %x
        output same = %x
        output fixed = %w
        output first = %y
        output second = %y
    """)
    earlier = module.run({"x": X})
    for array in earlier.values():
        array[...] = 99
    later = module.run({"x": X})
    for a, b in itertools.combinations([X, *earlier.values(), *later.values()], 2):
        assert not np.shares_memory(a, b)
    del module, earlier
    gc.collect()
    assert_array_equal(later["fixed"], [1, 2])
    assert_array_equal(later["second"], -X)


def test_numpy_copies_neither_contiguous_inputs_nor_outputs(tfir: Write) -> None:
    module = tenfuse.compile(tfir(DOUBLE), "cpu")
    x = np.ones((512, 512), np.float32)

    def peak(value: object) -> int:
        tracemalloc.start()
        module.run({"x": value})
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(x) < x.nbytes // 8
    assert peak(Foreign(x)) < x.nbytes // 8
    assert peak(x.T) >= x.nbytes


def test_inputs_are_released(build: Build) -> None:
    module, x = build(DOUBLE), X.copy()
    before = sys.getrefcount(x)
    module.run({"x": x})
    with pytest.raises(tenfuse.InputError):
        module.run({"x": x, "other": x})
    gc.collect()
    assert sys.getrefcount(x) == before


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ([X], "dict of arrays"),
        ({}, "missing input 'x'"),
        ({0: X}, "name must be a str"),
        ({"x": X, "q": X}, "no input 'q'"),
        ({"x": X.tolist()}, "'x' must be a NumPy array"),
        ({"x": X.astype(np.float64)}, "f64"),
        ({"x": X[0]}, "'x'"),
        ({"x": X.astype(object)}, "'x' holds object"),
        ({"x": X.astype(np.complex64)}, "'x' holds complex64"),
        ({"x": Foreign(X.astype(object))}, "'x' cannot be read"),
    ],
)
def test_bad_inputs_are_named(build: Build, inputs: Any, complaint: str) -> None:
    with pytest.raises(tenfuse.InputError, match=complaint):
        build(DOUBLE).run(inputs)
