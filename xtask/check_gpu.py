#!/usr/bin/env python3
"""Test and time tenfuse on this machine's GPU, in under 8 minutes.

Needs PyTorch, and the rest of the bundle beside this file. Exits with 0 if every answer is right,
whatever the speed.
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
from functools import partial
from pathlib import Path

from gpu import suite
from gpu.jobs import BUNDLE, TENFUSE, run
from gpu.results import NAMES, Record, Results, report

# The simulator is slow, so it gets these groups, and the CPU gets them all.
REHEARSED = ("movement", "training")
SANITIZED = {"memcheck": ("movement", "contractions"), "racecheck": ("reductions",)}


def compilers() -> Iterator[dict[str, str]]:
    """The settings to try for NVRTC: PyTorch's own copies, and then whatever tenfuse finds."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        sys.exit(f"{sys.executable} has no PyTorch")
    if "TENFUSE_NVRTC" not in os.environ:
        for library in ("cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12"):
            path = Path(torch.origin).parent.parent / "nvidia" / library
            if path.exists():
                yield {"TENFUSE_NVRTC": str(path)}
    yield {}


def find_device(deadline: float) -> str:
    """Describes the GPU, and settles on an NVRTC that works with it."""
    for variables in compilers():
        targets = run([TENFUSE, "targets"], deadline, variables).log
        device = re.search(r"^cuda\s+available\s+(.*)", targets, re.MULTILINE)
        if device is not None:
            os.environ.update(variables)
            return device[1]
    sys.exit(f"tenfuse cannot use a GPU here:\n{targets}")


def measure(results: Results, stage: str, rehearsal: bool, deadline: float) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        path, taken = Path(folder, "findings"), 0
        path.touch()

        def collect() -> None:
            nonlocal taken
            # What follows the last line break is empty, or is still being written.
            for line in path.read_text().split("\n")[taken:-1]:
                name, record = json.loads(line)
                results.findings[name].update(record)
                results.save()
                taken += 1

        words = [sys.executable, "-m", "gpu.measure", stage, folder, str(path)]
        search = os.pathsep.join(filter(None, [str(BUNDLE), os.environ.get("PYTHONPATH")]))
        ended = run(words + ["--rehearse"] * rehearsal, deadline, {"PYTHONPATH": search}, collect)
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


def check(results: Results, deadline: float, rehearsal: bool, chosen: list[str]) -> bool:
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

    def numeric(stage: str, target: str, end: float) -> Record:
        is_limited = rehearsal and target == "cuda" and not chosen
        tests = {name: known[name] for name in REHEARSED} if is_limited else groups
        return suite.test(results, stage, tests, end, target)

    def sanitize(tool: str, end: float) -> Record:
        tests = {name: groups[name] for name in SANITIZED[tool] if name in groups}
        return suite.sanitize(results, tool, tests, end)

    # Each stage may use this share of the time that is left.
    stages: list[tuple[str, float, Callable[[float], Record]]] = [
        ("numeric suite", 0.5, partial(numeric, "numeric suite", "cuda")),
        ("against eager", 0.7, partial(measure, results, "eager", rehearsal)),
        ("memcheck", 0.3, partial(sanitize, "memcheck")),
        ("racecheck", 0.2, partial(sanitize, "racecheck")),
        ("torch.compile", 1.0, partial(measure, results, "compiled", rehearsal)),
    ]
    if rehearsal:
        stages.insert(1, ("on the CPU", 0.7, partial(numeric, "on the CPU", "cpu")))
    for name, share, stage in stages:
        now = time.monotonic()
        results.stages[name] = record = stage(now + share * (deadline - now))
        record["seconds"] = round(time.monotonic() - now, 1)
        results.save()
        print(f"{name}: {record['result']} ({record['detail']})")
    report(results.findings, rehearsal)

    # A sanitizer need not finish, and torch.compile says nothing of tenfuse's answers.
    return all(
        record["result"] != "failed" if name in SANITIZED else record["result"] == "passed"
        for name, record in results.stages.items()
        if name != "torch.compile"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--out", type=Path, metavar="DIR", help="the folder for results.json")
    place.add_argument("--output", type=Path, metavar="FILE", help="another path for that file")
    parser.add_argument("--seconds", type=float, default=450, help="the time budget")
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

    with tempfile.TemporaryDirectory() as scratch:
        # A rehearsal's times mean nothing, so they are kept only if a place is named.
        folder = options.out or Path(scratch if options.rehearse else ".")
        results = Results(options.output or folder / "results.json")
        deadline = time.monotonic() + options.seconds
        results.facts["passed"] = passed = check(results, deadline, options.rehearse, options.group)
        results.save()
    print("PASSED" if passed else "FAILED")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
