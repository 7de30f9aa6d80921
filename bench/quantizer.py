"""Compare tenfuse's quantiser with ONNX Runtime's tools, by size, speed and loss.

    python quantizer.py [resnet50] [minilm] [smollm] [--threads N] [--turns N]

Both calibrate on the same inputs. The loss is the relative error from the f32 model on other
inputs, and ONNX Runtime runs its own files for it. tenfuse runs every file for the times, in turns.
The exit status is 1 if our int8 loses more than either of ONNX Runtime's recipes, or is slower,
or if SmolLM2 in int4 takes over 10 s to make or over a fifth of the space.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import tenfuse

import quantized
import race
import zoo
from common import Tensors, read_npz, relative_error

SLACK = 1.03  # two runs of the same file differ by about this much


@dataclass
class Task:
    """The first of the unseen inputs is also timed."""

    calibration: list[Tensors] | None
    unseen: list[Tensors]
    recipe: Callable[[bool], quantized.Recipe] | None  # given whether weights have only 7 bits


def resnet50() -> Task:
    pictures = [{"pixel_values": zoo.images(1, 224, 224, seed).numpy()} for seed in range(100, 148)]
    seen = pictures[:16]
    return Task(seen, pictures[16:], lambda narrow: quantized.static(quantized.QDQ, seen, narrow))


def minilm() -> Task:
    tokenize = zoo.tokenizer("Xenova/all-MiniLM-L6-v2")
    texts = [" ".join(zoo.SENTENCES), *zoo.SENTENCES]
    options = {"truncation": True, "max_length": 128, "return_token_type_ids": True}
    unseen = [dict(tokenize(text, return_tensors="np", **options)) for text in texts]
    return Task(None, unseen, quantized.dynamic)


def smollm() -> Task:
    """decode.py compares this one with llama.cpp."""
    case = quantized.source_of("smollm") / "prefill64.inputs.npz"
    return Task(None, [read_npz(case)], None)


TASKS = {task.__name__: task for task in (resnet50, minilm, smollm)}


def write_files(
    source: Path, task: Task, folder: Path, threads: int
) -> dict[str, tuple[Path, float]]:
    """Each quantised file, and the seconds that making it took."""

    def ours(scheme: str, full_range: bool = False) -> quantized.Recipe:
        def write(source: Path, path: Path) -> None:
            data = task.calibration
            tenfuse.quantize(source, scheme, data, full_range=full_range, threads=threads).save(
                path
            )

        return write

    schemes = ["int8"] if task.calibration else ["int8", "int4"]
    recipes = {f"tenfuse {scheme}": (ours(scheme), "tfx") for scheme in schemes}
    if task.recipe:
        recipes["tenfuse full range"] = (ours("int8", full_range=True), "tfx")
        recipes |= {f"onnxruntime {n}-bit": (task.recipe(n == 7), "onnx") for n in (7, 8)}
    files = {"f32": (source, 0.0)}
    for name, (recipe, extension) in recipes.items():
        start, path = time.perf_counter(), folder / f"{name}.{extension}"
        recipe(source, path)
        files[name] = (path, time.perf_counter() - start)
    return files


def turn(run: race.Run, inputs: Tensors) -> float:
    times: list[float] = []
    while sum(times) < race.TURN_SECONDS:
        start = time.perf_counter()
        run(inputs)
        times.append(time.perf_counter() - start)
    return median(times)


def compare(model: str, threads: int, turns: int) -> bool:
    """Print a row for each file, and say whether our int8 is at least as good."""
    task, source = TASKS[model](), quantized.source_of(model) / "model.onnx"
    with tempfile.TemporaryDirectory() as folder:
        files = write_files(source, task, Path(folder), threads)
        runs = {name: race.tenfuse()(str(path), threads) for name, (path, _) in files.items()}
        first = next(iter(runs["f32"](task.unseen[0])))
        exact = [{first: runs["f32"](inputs)[first]} for inputs in task.unseen]
        losses = {}
        for name, (path, _) in files.items():
            is_theirs = name.startswith("onnxruntime")
            run = race.onnxruntime()(str(path), 1) if is_theirs else runs[name]
            losses[name] = float(np.mean(list(map(relative_error, map(run, task.unseen), exact))))
        taken = [[turn(run, task.unseen[0]) for run in runs.values()] for _ in range(turns)]
        times = dict(zip(runs, np.median(taken, 0), strict=True))
        sizes = {}
        for name, (path, seconds) in files.items():
            size = sizes[name] = sum(x.stat().st_size for x in path.parent.glob(f"{path.name}*"))
            print(
                f"{model:9} {name:18} {size / 2**20:6.1f} MiB {times[name] * 1e3:8.2f} ms   "
                f"loss {losses[name]:.4f}   made in {seconds:4.1f} s",
                flush=True,
            )
    if not task.recipe:
        return files["tenfuse int4"][1] < 10 and sizes["tenfuse int4"] < sizes["f32"] / 5
    peers = [name for name in files if name.startswith("onnxruntime")]
    return all(
        losses["tenfuse int8"] <= losses[peer] and times["tenfuse int8"] <= SLACK * times[peer]
        for peer in peers
    )


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare two quantisers.")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(TASKS))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--turns", type=int, default=11)
    args = parser.parse_args()
    if unknown := [name for name in args.models if name not in TASKS]:
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(TASKS)}")
    logging.disable(logging.WARNING)  # ONNX Runtime's tools give advice for every node
    results = [compare(model, args.threads, args.turns) for model in args.models or TASKS]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
