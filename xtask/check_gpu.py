#!/usr/bin/env python3
"""Test and time tenfuse on this machine's GPU, in under 8 minutes.

Needs Python 3.10 with PyTorch, NumPy and ml_dtypes, and the rest of the bundle beside this file.
Exits with 0 if every answer is right, whatever the speed.
"""

from __future__ import annotations

import argparse
import importlib.util
import io
import json
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gpu import suite
from gpu.jobs import BUNDLE, TENFUSE, Ended, Job, run
from gpu.results import NAMES, Record, Results, report

# The simulator is slow, so it gets these groups, and the CPU gets them all.
REHEARSED = ("movement", "training")
SANITIZED = {"memcheck": ("movement", "contractions"), "racecheck": ("reductions",)}

# In the order of their value, each with the share that it may use of the time that is left.
SHARES = {
    "numeric": 0.4,
    "cpu": 0.5,
    "eager": 0.35,
    "compiled": 0.25,
    "exchange": 0.35,
    "quantised": 0.4,
    "training": 0.35,
    "cublaslt": 0.35,
    "tiles": 0.7,
    "memcheck": 0.6,
    "racecheck": 1.0,
}
# These must end in time. The others must only find nothing wrong.
ESSENTIAL = ("numeric", "eager")
# Where pip puts NVRTC and cuBLASLt, for CUDA 13 and 12.
PIP_LIBRARIES = (
    ("cu13/lib/libnvrtc.so.13", "cu13/lib/libcublasLt.so.13"),
    ("cuda_nvrtc/lib/libnvrtc.so.12", "cublas/lib/libcublasLt.so.12"),
)
# What tenfuse prints when it gives up on cuBLASLt.
FELL_BACK = "in place of cuBLASLt"


def compilers() -> Iterator[dict[str, str]]:
    """The libraries to try: PyTorch's own copies, and then whatever tenfuse finds."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit(f"{sys.executable} has no PyTorch")
    if "TENFUSE_NVRTC" not in os.environ:
        for libraries in PIP_LIBRARIES:
            nvrtc, blas = (Path(torch.origin).parent.parent / "nvidia" / x for x in libraries)
            if nvrtc.exists():
                chosen = os.environ.get("TENFUSE_CUBLASLT", str(blas) if blas.exists() else "")
                yield {"TENFUSE_NVRTC": str(nvrtc), "TENFUSE_CUBLASLT": chosen}
    yield {}


def find_device(deadline: float) -> str:
    """Describes the GPU, and settles on an NVRTC that works with it."""
    for variables in compilers():
        targets = run([*TENFUSE, "targets"], deadline, variables).log
        device = re.search(r"^cuda\s+available\s+(.*)", targets, re.MULTILINE)
        if device is not None:
            os.environ.update(variables)
            return device[1]
    sys.exit(f"tenfuse cannot use a GPU here:\n{targets}")


def program(module: str, stage: str, folder: str, rehearsal: bool) -> list[str]:
    words = [sys.executable, "-m", f"gpu.{module}", stage, folder, f"{folder}/findings"]
    return words + ["--rehearse"] * rehearsal


def follow(
    module: str, stage: str, rehearsal: bool, deadline: float, note: Callable[[str, Record], None]
) -> Ended:
    """Runs a stage in a process of its own, and notes each finding as it comes."""
    with tempfile.TemporaryDirectory() as folder:
        path, taken = Path(folder, "findings"), 0
        path.touch()

        def collect() -> None:
            nonlocal taken
            # What follows the last line break is empty, or is still being written.
            for line in path.read_text().split("\n")[taken:-1]:
                note(*json.loads(line))
                taken += 1

        return run(program(module, stage, folder, rehearsal), deadline, {}, collect)


@contextmanager
def precompiling(is_wanted: bool) -> Iterator[None]:
    """Lets torch.compile fill its cache, which takes minutes, while nothing is being timed."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(program("measure", "compiled", folder, False), {}) if is_wanted else None
        try:
            yield
        finally:
            if job is not None:
                job.end()


def try_out(results: Results, stage: str, rehearsal: bool, deadline: float) -> Record:
    if stage == "cublaslt" and ", and cuBLASLt" not in results.facts["device"]:
        return {"result": "skipped", "detail": "cuBLASLt is not installed"}
    answers = []

    def note(name: str, record: Record) -> None:
        answers.append(record["right"])
        results.checks[name] = record
        results.save()

    ended = follow("checks", stage, rehearsal, deadline, note)
    is_wrong = ended.status or not all(answers) or FELL_BACK in ended.log
    result = "failed" if is_wrong else "out of time" if ended.status is None else "passed"
    if is_wrong:
        print(ended.log[-3000:])
    detail = f"{sum(answers)} of {len(answers)} checks"
    return {"result": result, "detail": detail, "log": ended.log[-20000:]}


def measure(results: Results, stage: str, rehearsal: bool, deadline: float) -> Record:
    def note(name: str, record: Record) -> None:
        results.findings[name].update(record)
        results.save()

    ended = follow("measure", stage, rehearsal, deadline, note)
    version = re.search(r"^PyTorch (\S+)$", ended.log, re.MULTILINE)
    if version is not None:
        results.facts["torch"] = version[1]
    cases = [results.findings[name] for name in NAMES]
    if stage == "eager":
        done = [bool(case.get("right")) and "kernels" in case for case in cases]
    else:
        done = ["compiled_us" in case for case in cases]
    result = "passed" if all(done) else "out of time" if ended.status is None else "failed"
    if result == "failed":
        print(ended.log[-3000:])
    detail = f"{sum(done)} of {len(done)} models"
    return {"result": result, "detail": detail, "log": ended.log[-20000:]}


def check(
    results: Results, deadline: float, rehearsal: bool, only: list[str] | None, chosen: list[str]
) -> bool:
    if rehearsal and "TENFUSE_NVRTC" in os.environ:
        # The simulator's one library stands in for both.
        os.environ["TENFUSE_CUBLASLT"] = os.environ["TENFUSE_NVRTC"]
    device = find_device(deadline)
    if "Simulated" in device and not rehearsal:
        sys.exit("This is the simulator, and not a GPU. Pass --rehearse.")
    print(device)
    results.facts.update(device=device, rehearsal=rehearsal)
    results.save()

    known = suite.list_groups(deadline)
    for name in sorted(set(chosen) - set(known)):
        sys.exit(f"the suite has no group '{name}'; it has {', '.join(known)}")
    groups = {name: known[name] for name in chosen or known}

    names = [name for name in SHARES if (name in only if only else rehearsal or name != "cpu")]

    def stage(name: str, end: float) -> Record:
        if name == "numeric":
            tests = {x: known[x] for x in REHEARSED} if rehearsal and not chosen else groups
            with precompiling("compiled" in names and not rehearsal):
                return suite.test(results, name, tests, end)
        if name == "cpu":
            return suite.test(results, name, groups, end, "cpu")
        if name in SANITIZED:
            tests = {group: groups[group] for group in SANITIZED[name] if group in groups}
            return suite.sanitize(results, name, tests, end)
        return (measure if name in ("eager", "compiled") else try_out)(
            results, name, rehearsal, end
        )

    for name in names:
        now, share = time.monotonic(), 1 if name == names[-1] else SHARES[name]
        results.stages[name] = record = stage(name, now + share * (deadline - now))
        record["seconds"] = round(time.monotonic() - now, 1)
        results.save()
        print(f"{name}: {record['result']} ({record['detail']})")
    report(results, rehearsal)

    def is_good(name: str, result: str) -> bool:
        is_needed = name in ESSENTIAL or (rehearsal and name not in SANITIZED)
        # torch.compile says nothing of tenfuse's answers.
        return name == "compiled" or (result == "passed" if is_needed else result != "failed")

    late = [name for name in names if results.stages[name]["result"] == "out of time"]
    if late:
        print("\nTo finish, run again with", *(f"--stage {name}" for name in late))
    return all(is_good(name, results.stages[name]["result"]) for name in names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--out", type=Path, metavar="DIR", help="the folder for results.json")
    place.add_argument("--output", type=Path, metavar="FILE", help="another path for that file")
    parser.add_argument("--seconds", type=float, help="the time budget, by default 450 on a GPU")
    parser.add_argument(
        "--stage",
        action="append",
        choices=SHARES,
        help="run only this stage; may be repeated",
    )
    parser.add_argument(
        "--group",
        action="append",
        default=[],
        help="run only this group of the numeric suite; may be repeated",
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="for the simulator: tiny sizes, PyTorch on the CPU, and no figures",
    )
    options = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    # An exit, unlike the signal's default, ends the programs that are running.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(BUNDLE), os.environ.get("PYTHONPATH")])
    )

    with tempfile.TemporaryDirectory() as scratch:
        # A rehearsal's times mean nothing, so they are kept only if a place is named.
        folder = options.out or Path(scratch if options.rehearse else ".")
        results = Results(options.output or folder / "results.json")
        deadline = time.monotonic() + (options.seconds or (7200 if options.rehearse else 450))
        passed = check(results, deadline, options.rehearse, options.stage, options.group)
        results.facts["passed"] = passed
        results.save()
    print("PASSED" if passed else "FAILED")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
