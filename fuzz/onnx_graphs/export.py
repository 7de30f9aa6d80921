"""An engine that imports a model, exports it again, and runs that on ONNX Runtime."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import tenfuse

from .reference import Reference
from .values import Array, Unfit


def exported(model: onnx.ModelProto, level: int) -> Callable[[dict[str, Any]], dict[str, Array]]:
    graph = tenfuse.load(model.SerializeToString())

    def run(feeds: dict[str, Any]) -> dict[str, Array]:
        with tempfile.TemporaryDirectory() as folder:
            if not _serves(graph, feeds, Path(folder, "model.tfir")):
                return tenfuse.compile(graph, "interp").run(feeds)
            graph.save(Path(folder, "model.onnx"))
            again = onnx.load(Path(folder, "model.onnx"))
        try:
            onnx.checker.check_model(again, full_check=True)
            results = Reference(again).run(feeds)
        except (Unfit, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            # ONNX Runtime has no Erf for f64, which GELU then needs.
            if "implementation for Erf" in str(error):
                return tenfuse.compile(again, "interp").run(feeds)
            raise tenfuse.Error(f"the export is refused: {error}") from error
        return {output.name: x for output, x in zip(again.graph.output, results, strict=True)}

    return run


def _serves(graph: tenfuse.Graph, feeds: dict[str, Any], scratch: Path) -> bool:
    """Whether a call needs no variant. Like ONNX, text holds only the graph's first import."""
    try:
        graph.save(scratch)
        tenfuse.compile(scratch, "interp").run(feeds)
    except tenfuse.Error:
        return False
    return True
