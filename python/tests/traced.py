"""Running a function through `trace`."""

from collections.abc import Callable, Container
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tenfuse

Array = NDArray[Any]


def normal(*shape: int) -> Array:
    """Seeded float32 values, which depend on the shape."""
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def evaluate(
    function: Callable[..., Any], *arrays: Array, fixed: Container[int] = (), target: str = "cpu"
) -> Any:
    """The result, or a list of them. Each size that is not `fixed` is traced as a symbol."""
    specs = {
        f"x{at}": tenfuse.Spec([n if n in fixed else f"n{n}" for n in x.shape], x.dtype)
        for at, x in enumerate(arrays)
    }

    def named(*inputs: tenfuse.Var) -> Any:
        result = function(*inputs)
        return dict(enumerate(result)) if isinstance(result, (tuple, list)) else result

    module = tenfuse.compile(tenfuse.trace(named, **specs), target, threads=1)
    outputs = module.run(dict(zip(specs, arrays, strict=True)))
    return outputs.get("y", list(outputs.values()))


def assert_close(actual: Any, expected: Any, tolerance: float = 2e-5) -> None:
    """Compares the shapes and the values of arrays, or of lists of them."""
    several = isinstance(actual, list)
    for got, wanted in zip(actual, expected, strict=True) if several else [(actual, expected)]:
        assert got.shape == np.shape(wanted)
        np.testing.assert_allclose(got.astype(np.float64), wanted, tolerance, tolerance)
