"""Time each case of the zoo with and without tuning, in turns in one process.

    python tune.py [MODEL[:CASE]...] [--zoo FOLDER] [--threads N] [--turns N] [--seconds S]

Each case is tuned afresh, for its own sizes. The gain is the median over the turns of the default's
time divided by the tuned one's. The exit status is 1 if tuning changes an answer by more than
rounding does, or makes a case slower by more than the noise.
"""

from __future__ import annotations

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import tenfuse

from common import MODEL_TOLERANCE, ZOO, Tensors, read_npz, relative_error, zoo_cases
from duel import timed

SLACK = 1.03  # two compilations of the same file differ by about this much
TURN_SECONDS = 0.1


def sizes_of(graph: tenfuse.Graph, inputs: Tensors) -> dict[str, int]:
    given = [port for port in graph.inputs if port.name in inputs]
    pairs = (x for port in given for x in zip(port.shape, inputs[port.name].shape, strict=True))
    # A size such as `past + length` follows from the others.
    return {name: size for name, size in pairs if isinstance(name, str) and name.isidentifier()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="MODEL[:CASE]")
    parser.add_argument("--zoo", type=Path, default=ZOO)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=30, help="the budget for each case")
    parser.add_argument("--tolerance", type=float, default=MODEL_TOLERANCE)
    args = parser.parse_args()

    print("| Case | Default, ms | Tuned, ms | Gain | Contractions changed | Tuning, s |")
    print("|---|--:|--:|--:|--:|--:|")
    gains, is_wrong = [], False
    for folder, case in zoo_cases(args.zoo, args.cases):
        graph, inputs = tenfuse.load(folder / "model.onnx"), read_npz(folder / f"{case}.inputs.npz")
        how = tenfuse.TuneOptions(seconds=args.seconds, sizes=sizes_of(graph, inputs), cache=False)
        modules = [tenfuse.compile(graph, args.target, args.threads, tune=x) for x in (False, how)]
        times: list[list[float]] = [[], []]
        for turn in range(args.turns):
            for side in (0, 1) if turn % 2 else (1, 0):
                times[side].append(timed(partial(modules[side].run, inputs), TURN_SECONDS) / 1e3)
        gains.append(median(default / tuned for default, tuned in zip(*times, strict=True)))
        report = modules[1].tuning or {"contractions": [], "seconds": 0}
        chosen = [entry["chosen"] != "default" for entry in report["contractions"]]
        print(
            f"| {folder.name}:{case} | {median(times[0]):.1f} | {median(times[1]):.1f} "
            f"| {gains[-1]:.2f} | {sum(chosen)} of {len(chosen)} | {report['seconds']:.1f} |",
            flush=True,
        )
        error = relative_error(modules[1].run(inputs), modules[0].run(inputs))
        if not error <= args.tolerance:
            print(f"{folder.name}:{case} differs by {error:.1e}", file=sys.stderr)
            is_wrong = True
    print(f"| Geometric mean | | | {geometric_mean(gains):.2f} | | |")
    return int(is_wrong or min(gains) < 1 / SLACK)


if __name__ == "__main__":
    sys.exit(main())
