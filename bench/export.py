"""Export each zoo model again, and compare it with its original in ONNX Runtime.

    python export.py [MODEL[:CASE]...] [--turns N]

The exports must pass onnx.checker, give the same answers, and take at most 1.15 times as long.
The models minilm+tuned, minilm+int8, minilm+int4 and resnet50+int8 are changed first, and their
answers are compared with tenfuse's. Times are the least processor time on one thread, in
alternating turns.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime as ort
import tenfuse

from common import MODEL_TOLERANCE, ZOO, Tensors, read_npz, relative_error, zoo_cases

SLOWEST = 1.15
CHANGED = ["minilm+tuned", "minilm+int8", "minilm+int4", "resnet50+int8"]
# A code that rounds the other way moves the answers far more than a float's last bit does.
QUANTISED_TOLERANCE = 0.1


def tuned(graph: tenfuse.Graph, inputs: Tensors) -> tenfuse.Graph:
    """The model after a few steps that shrink its first output."""
    specs = {x.name: tenfuse.Spec(x.shape, x.dtype) for x in graph.inputs}
    name = graph.outputs[0].name

    def loss(*values: tenfuse.Var) -> dict[str, tenfuse.Var]:
        y = graph(**dict(zip(specs, values, strict=True)))[name]
        return {"loss": (y * y).mean(), name: y}

    trainer = tenfuse.Trainer(tenfuse.trace(loss, **specs), tenfuse.optim.AdamW(lr=1e-4))
    for _ in range(3):
        trainer.step(inputs)
    return trainer.graph()


def changed(graph: tenfuse.Graph, change: str, inputs: Tensors) -> tenfuse.Graph:
    if change == "tuned":
        return tuned(graph, inputs)
    is_image = any(x.ndim == 4 for x in inputs.values())
    scheme: Any = change
    return tenfuse.quantize(graph, scheme, [inputs] if is_image else None)


def session(path: Path) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"])


def milliseconds(model: Any, inputs: Tensors) -> float:
    start = time.process_time()
    model.run(None, inputs)
    return 1e3 * (time.process_time() - start)


def compare(name: str, turns: int) -> bool:
    model, _, case = name.partition(":")
    model, _, change = model.partition("+")
    cases = zoo_cases(ZOO, [f"{model}:{case}"])
    folder = cases[0][0]
    graph = tenfuse.load(folder / "model.onnx")
    if change:
        cases = cases[:1]
        graph = changed(graph, change, read_npz(folder / f"{cases[0][1]}.inputs.npz"))
    with tempfile.TemporaryDirectory() as scratch:
        graph.save(Path(scratch, "model.onnx"))
        onnx.checker.check_model(Path(scratch, "model.onnx"), full_check=True)
        original, export = session(folder / "model.onnx"), session(Path(scratch, "model.onnx"))
    passes = True
    for _, case in cases:
        inputs = read_npz(folder / f"{case}.inputs.npz")
        wanted = (
            tenfuse.compile(graph, "cpu").run(inputs)
            if change
            else read_npz(folder / f"{case}.expected.npz")
        )
        names = [output.name for output in export.get_outputs()]
        error = relative_error(dict(zip(names, export.run(None, inputs), strict=True)), wanted)
        times = [[milliseconds(x, inputs) for x in (original, export)] for _ in range(turns)]
        before, after = map(min, zip(*times, strict=True))
        tolerance = QUANTISED_TOLERANCE if change.startswith("int") else MODEL_TOLERANCE
        passes &= error <= tolerance and after <= SLOWEST * before
        figures = f"{before:.1f} | {after:.1f} | {after / before:.2f} | {error:.0e}"
        print(f"| {name.partition(':')[0]} | {case} | {figures} |", flush=True)
    return passes


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare exports with their originals.")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--turns", type=int, default=9)
    args = parser.parse_args()
    names = args.models or [*sorted({folder.name for folder, _ in zoo_cases(ZOO, [])}), *CHANGED]
    print("| Model | Case | Original, ms | Export, ms | Ratio | Error |\n|---|---|--:|--:|--:|--:|")
    failed = [name for name in names if not compare(name, args.turns)]
    if failed:
        print(f"too slow or wrong: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
