"""Compare each file that quantized.py has built with the f32 model that it came from.

    python sources.py [NAME...] [--zoo DIR] [--turns N]

It prints the first output's relative error in tenfuse and in ONNX Runtime, and how many times as
fast as the f32 model the file is in tenfuse. It fails if our error is over 1.1 times theirs.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from statistics import median

import quantized
import race
from common import ZOO, read_npz, relative_error, zoo_cases
from quantizer import turn

THREADS = len(os.sched_getaffinity(0))


def compare(folder: Path, case: str, turns: int) -> bool:
    source = quantized.source_of(quantized.RECIPES[folder.name][0])
    exact, ours = (race.tenfuse()(str(x / "model.onnx"), THREADS) for x in (source, folder))
    theirs = race.onnxruntime()(str(folder / "model.onnx"), 1)
    inputs = read_npz(folder / f"{case}.inputs.npz")
    first = dict([next(iter(exact(inputs).items()))])
    error, peer = (relative_error(run(inputs), first) for run in (ours, theirs))
    speed = median(turn(exact, inputs) / turn(ours, inputs) for _ in range(turns))
    label = f"{folder.name}:{case}"
    print(f"{label:24} error {error:.4f}   ONNX Runtime's {peer:.4f}   speed {speed:.2f}")
    return error <= 1.1 * peer


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare quantised files with their sources.")
    parser.add_argument("cases", nargs="*", metavar="MODEL[:CASE]")
    parser.add_argument("--zoo", type=Path, default=ZOO.with_name("quantized"))
    parser.add_argument("--turns", type=int, default=11)
    args = parser.parse_args()
    results = [compare(*case, args.turns) for case in zoo_cases(args.zoo, args.cases)]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
