"""ONNX's own node tests."""

import numpy as np
import onnx
import pytest
from standard import GAPS, PAGE, node_tests, page

import tenfuse

# The expected results of these are one generator's numbers.
DRAWN = ("test_bernoulli", "test_training_dropout")
# Half types are computed in float32 and rounded once, where the reference rounds each step.
HALF_STEPS = {"float16": 2**-9, "bfloat16": 2**-6}


def array(x: object) -> np.typing.NDArray[np.generic]:
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


@pytest.mark.parametrize("name", node_tests())
def test_node(name: str) -> None:
    model, test = node_tests()[name]
    assert test.data_sets
    for inputs, outputs in test.data_sets:
        arrays = [array(x) for x in inputs]
        if name in GAPS:
            # A gap that has closed must leave node_gaps.txt.
            with pytest.raises(tenfuse.UnsupportedError):
                tenfuse.onnx_backend.run_model(model, arrays)
            return
        results = tenfuse.onnx_backend.run_model(model, arrays)
        for got, want in zip(results, map(array, outputs), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if name.startswith(DRAWN) and "zero_ratio" not in name:
                continue
            if want.dtype.kind in "biu":
                np.testing.assert_array_equal(got, want)
                continue
            step, exact = HALF_STEPS.get(want.dtype.name, 0), want.astype(np.float64)
            # What is left of terms that cancel is in proportion to the largest result.
            largest = min(np.abs(exact[np.isfinite(exact)]).max(initial=1), 1000)
            atol = max(test.atol, step / 4, largest * 1e-6)
            np.testing.assert_allclose(got.astype(np.float64), exact, max(test.rtol, step), atol)


def test_each_gap_is_a_test() -> None:
    assert node_tests().keys() >= GAPS


def test_the_table_is_current() -> None:
    assert PAGE.read_text() == page(), "run python/tests/standard.py"
