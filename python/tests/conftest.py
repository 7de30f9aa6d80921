"""Fixtures that the tests share."""

from collections.abc import Callable
from pathlib import Path

import pytest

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
