"""Fixtures that the tests share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from models import Check, written

import tenfuse


@pytest.fixture
def tfir(tmp_path: Path) -> Callable[[str], Path]:
    """Writes text IR to a file."""

    def write(text: str) -> Path:
        path = tmp_path / "model.tfir"
        path.write_text("tfir 1\n" + text)
        return path

    return write


@pytest.fixture(params=["cpu", "interp"])
def build(
    request: pytest.FixtureRequest, tfir: Callable[[str], Path]
) -> Callable[[str], tenfuse.Module]:
    """Compiles text IR, for each target in turn."""
    return lambda text: tenfuse.compile(tfir(text), request.param, threads=2)


@pytest.fixture(params=[("cpu", 3), ("cpu", 0), ("interp", 3)], ids=str)
def check(request: pytest.FixtureRequest) -> Check:
    """Compiles a model once. Each call is the inputs in order; the last may be left out."""

    def run(model: Any, expected: Callable[..., Any], *calls: Any, tolerance: float = 1e-5) -> None:
        target, level = request.param
        model = written(model) if isinstance(model, str) else model
        module = tenfuse.compile(model, target, opt_level=level, threads=1)
        for call in calls:
            arrays = [np.asarray(x) for x in (call if isinstance(call, tuple) else [call])]
            outputs = module.run({module.inputs[at].name: x for at, x in enumerate(arrays)})
            with np.errstate(all="ignore"):
                wanted = expected(*arrays)
            wanted = wanted if isinstance(wanted, tuple) else (wanted,)
            for got, want in zip(outputs.values(), wanted, strict=True):
                assert got.shape == np.shape(want)
                if got.dtype.kind == "f":
                    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
                else:
                    np.testing.assert_array_equal(got, want)

    return run
