"""Checking and timing small models in tenfuse and ONNX Runtime, and listing the worst."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np

from cases import Case
from common import Tensors, read_npz, relative_error

# Below this, a call's time is mostly the cost of making it.
NOTICEABLE_US = 50
# A case under this ratio is timed again, in case something else had the processor.
DOUBTFUL = 1.0

# Runs a model for some seconds, and gives its outputs and its median time in microseconds.
Engine = Callable[[bytes, Tensors, float], tuple[Tensors, float]]


@dataclass
class Figures:
    name: str
    shapes: str
    tenfuse_us: float
    onnxruntime_us: float

    def ratio(self) -> float:
        return self.onnxruntime_us / self.tenfuse_us

    def __str__(self) -> str:
        times = f"{self.tenfuse_us:10.1f} {self.onnxruntime_us:12.1f} {self.ratio():6.2f}"
        return f"{self.name:48} {self.shapes:30} {times}"


HEADING = f"{'':79} tenfuse us  the peer us  ratio"


def timed(call: Callable[[], object], seconds: float) -> float:
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 3:
        call()
        times.append(time.perf_counter() - start)
    return median(times) * 1e6


def peer(threads: int) -> Engine:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    def run(model: bytes, inputs: Tensors, seconds: float) -> tuple[Tensors, float]:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        # The session ends with this call, so that its idle threads do not spin in tenfuse's turn.
        session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, session.run(names, inputs), strict=True))
        return outputs, timed(lambda: session.run(names, inputs), seconds)

    return run


def package(threads: int) -> Engine:
    import tenfuse

    def run(model: bytes, inputs: Tensors, seconds: float) -> tuple[Tensors, float]:
        module = tenfuse.compile(model, target="cpu", threads=threads)
        return module.run(inputs), timed(lambda: module.run(inputs), seconds)

    return run


def command_line(binary: Path, threads: int) -> Engine:
    def run(model: bytes, inputs: Tensors, seconds: float) -> tuple[Tensors, float]:
        with tempfile.TemporaryDirectory() as name:
            path, given, taken = (Path(name, x) for x in ("model.onnx", "in.npz", "out.npz"))
            path.write_bytes(model)
            np.savez(given, allow_pickle=False, **inputs)

            def call(command: str, *more: str | Path) -> str:
                line = [binary, command, path, "--inputs", given, "--target", "cpu", *more]
                words = [*map(str, line), "--threads", str(threads)]
                done = subprocess.run(words, capture_output=True, text=True, check=False)
                if done.returncode:
                    raise RuntimeError(done.stderr.strip() or f"status {done.returncode}")
                return done.stdout

            call("run", "--output", taken)
            figures = json.loads(call("bench", "--json", "--seconds", str(seconds)))
            return read_npz(taken), figures["median_ms"] * 1e3

    return run


def check(case: Case, got: Tensors, want: Tensors) -> None:
    for name, expected in want.items():
        ours = got[name]
        if (ours.dtype, ours.shape) != (expected.dtype, expected.shape):
            raise ValueError(f"{name} is {ours.dtype}{ours.shape}, not as the peer's")
        allowed = case.allowed_error(expected.dtype)
        if case.random:
            ours, expected = (np.array([x.mean(), x.std()]) for x in (ours, expected))
            allowed = 0.05
        if not (error := relative_error({name: ours}, {name: expected})) <= allowed:
            raise ValueError(f"{name} is wrong, with a relative error of {error:.1e}")


def measure(case: Case, ours: Engine, theirs: Engine, seconds: float) -> Figures:
    own_model, peer_model, inputs = case.build()
    want, peer_us = theirs(peer_model, inputs, seconds)
    got, own_us = ours(own_model, inputs, seconds)
    check(case, got, want)
    # A cliff needs no second opinion, and is slow to give one.
    if own_us > NOTICEABLE_US and DOUBTFUL / 4 < peer_us / own_us < DOUBTFUL:
        peer_us = min(peer_us, theirs(peer_model, inputs, seconds)[1])
        own_us = min(own_us, ours(own_model, inputs, seconds)[1])
    return Figures(case.name, case.label(), own_us, peer_us)


def main(description: str | None, cases: Sequence[Case], seconds: float) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("patterns", nargs="*", metavar="REGEX", help="only names that match one")
    parser.add_argument("--binary", type=Path, help="time this program, and not the package")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=seconds, help="for each case and engine")
    parser.add_argument("--worst", type=int, default=30, help="how many to list at the end")
    parser.add_argument("--least", type=float, default=0.0, help="fail on a ratio under this")
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    args = parser.parse_args()
    chosen = [x for x in cases if re.search("|".join(args.patterns), x.name)]
    if not chosen:
        parser.error("no name matches")
    ours = command_line(args.binary, args.threads) if args.binary else package(args.threads)
    theirs = peer(args.threads)

    rows, failures = [], []
    print(HEADING)
    for case in chosen:
        try:
            rows.append(measure(case, ours, theirs, args.seconds))
            print(rows[-1], flush=True)
        except Exception as error:  # each engine has classes of its own
            failures.append(f"{case.name} {case.label()} failed: {str(error)[:300]}")
            print(failures[-1], flush=True)
    if args.out:
        args.out.write_text(json.dumps([asdict(row) for row in rows], indent=1))

    ranked = sorted((row for row in rows if row.tenfuse_us > NOTICEABLE_US), key=Figures.ratio)
    print(
        f"\nThe worst of those over {NOTICEABLE_US} us:", HEADING, *ranked[: args.worst], sep="\n"
    )
    if rows:
        mean = geometric_mean(row.ratio() for row in rows)
        print(f"\nONNX Runtime / tenfuse over {len(rows)} cases: mean {mean:.2f}")
    print(*failures, sep="\n")
    return int(bool(failures) or any(row.ratio() < args.least for row in ranked))
