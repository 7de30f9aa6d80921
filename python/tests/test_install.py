"""`install_as_onnxruntime`. It changes the process, so each test has one of its own."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import tenfuse


def run(folder: Path, script: str) -> None:
    paths = [str(folder), str(Path(tenfuse.__file__).parents[1])]
    start = f"import sys; sys.path[:0] = {paths!r}; import tenfuse\n"
    subprocess.run([sys.executable, "-c", start + textwrap.dedent(script)], check=True)


@pytest.fixture
def installed(tmp_path: Path) -> Path:
    """A folder with a mock of the real package."""
    (tmp_path / "onnxruntime").mkdir()
    (tmp_path / "onnxruntime/__init__.py").write_text("class InferenceSession: ...")
    (tmp_path / "onnxruntime/quantization.py").write_text("from . import InferenceSession")
    return tmp_path


def test_imports_give_ours(tmp_path: Path) -> None:
    script = """
        import importlib.metadata, importlib.util
        tenfuse.install_as_onnxruntime()
        import onnxruntime
        tenfuse.install_as_onnxruntime()
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf
        from onnxruntime.transformers.io_binding_helper import TypeHelper

        assert onnxruntime is sys.modules["onnxruntime"]
        assert onnxruntime.InferenceSession is InferenceSession is tenfuse.InferenceSession
        assert onnxruntime.capi.onnxruntime_pybind11_state.InvalidProtobuf is InvalidProtobuf
        assert issubclass(InvalidProtobuf, tenfuse.ModelError)
        assert TypeHelper.ort_type_to_numpy_type("tensor(double)").__name__ == "float64"
        assert importlib.util.find_spec("onnxruntime")
        assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
        assert not list(importlib.metadata.distributions(name="onnxruntime-gpu"))
    """
    run(tmp_path, script)


def test_the_real_packages_tools_use_ours(installed: Path) -> None:
    script = """
        tenfuse.install_as_onnxruntime()
        from onnxruntime.quantization import InferenceSession
        assert InferenceSession is tenfuse.InferenceSession
    """
    run(installed, script)


def test_it_is_refused_once_the_real_one_is_imported(installed: Path) -> None:
    script = """
        import onnxruntime, pytest
        with pytest.raises(tenfuse.Error, match="onnxruntime is already imported"):
            tenfuse.install_as_onnxruntime()
        assert sys.modules["onnxruntime"] is onnxruntime
    """
    run(installed, script)
