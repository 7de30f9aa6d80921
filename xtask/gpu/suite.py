"""The numeric suite, alone and under compute-sanitizer.

A fault on a GPU fails every later call of its process, so each group of tests has its own.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence

from .jobs import NUMERIC, Ended, run, run_all
from .results import Record, Results

Groups = Mapping[str, Sequence[str]]

# Each random graph costs runs of NVRTC. These are the seeds that the simulator checks too.
SEEDS = {"TENFUSE_TEST_SEEDS": "0..30", "TENFUSE_TEST_GRADIENT_SEEDS": "0..2"}

# Opens the device and allocates. If the sanitizer objects to that, the fault is not tenfuse's.
PROBE = """
import ctypes as c
cuda, context = c.CDLL("libcuda.so.1"), c.c_void_p()
raise SystemExit(bool(
    cuda.cuInit(0)
    or cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0)
    or cuda.cuCtxSetCurrent(context)
    or cuda.cuMemAlloc_v2(c.byref(c.c_uint64()), c.c_size_t(256))
))
"""


def list_groups(deadline: float) -> Groups:
    """The names of the tests in each module of the suite."""
    listed = run([NUMERIC, "--list"], deadline)
    groups: dict[str, list[str]] = {}
    for test, group in re.findall(r"^((\w+)::\S+): test$", listed.log, re.MULTILINE):
        groups.setdefault(group, []).append(test)
    if listed.status != 0 or not groups:
        sys.exit(f"the numeric suite does not start here:\n{listed.log}")
    return groups


def outcome(ended: Ended, count: int) -> Record:
    """How a group of `count` tests went."""
    # A sanitizer writes into the middle of lines, so the suite's own total comes first.
    total = re.search(r"test result: \w+\. (\d+) passed", ended.log)
    passed = int(total[1]) if total else len(re.findall(r"\.\.\. ok$", ended.log, re.MULTILINE))
    faults = r"FAILED|={9} (Invalid|Error|Program hit)"
    if ended.status is None and not re.search(faults, ended.log):
        result = "out of time"
    else:
        result = "passed" if ended.status == 0 and passed == count else "failed"
    # The first fault is the cause, and the summary is at the end.
    log = ended.log if len(ended.log) < 40000 else f"{ended.log[:20000]}\n...\n{ended.log[-20000:]}"
    return {"result": result, "passed": passed, "tests": count, "log": log}


def test(
    results: Results,
    stage: str,
    groups: Groups,
    deadline: float,
    target: str = "cuda",
    wrapper: Sequence[str] = (),
) -> Record:
    records: dict[str, Record] = {}
    results.stages[stage] = {"result": "running", "groups": records}

    def note(group: str, ended: Ended) -> None:
        records[group] = record = outcome(ended, len(groups[group]))
        results.save()
        print(f"  {group}: {record['result']} ({record['passed']} of {record['tests']})")
        if record["result"] == "failed":
            print(record["log"][-3000:])

    # The largest start first. At least two run at once, so that one that hangs holds up no other.
    order = sorted(groups, key=lambda group: -len(groups[group]))
    at_once = min(max(2, len(os.sched_getaffinity(0)) // 2), 8)
    suite = [*wrapper, str(NUMERIC), "--test-threads=4", "--color=never", "--exact"]
    commands = {group: [*suite, *groups[group]] for group in order}
    variables = {name: os.environ.get(name, seeds) for name, seeds in SEEDS.items()}
    run_all(commands, deadline, at_once, note, {**variables, "TENFUSE_TEST_TARGETS": target})

    seen = {record["result"] for record in records.values()}
    result = next((worst for worst in ("failed", "out of time") if worst in seen), "passed")
    passed, count = (sum(record[key] for record in records.values()) for key in ("passed", "tests"))
    return {"result": result, "detail": f"{passed} of {count} tests passed", "groups": records}


def sanitize(results: Results, tool: str, groups: Groups, deadline: float) -> Record:
    places = [os.environ.get("PATH", ""), "/usr/local/cuda/bin", "/opt/cuda/bin"]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(places))
    if program is None:
        return {"result": "skipped", "detail": "compute-sanitizer is not installed"}
    if not groups:
        return {"result": "skipped", "detail": "none of its groups was chosen"}
    sanitizer = [program, "--tool", tool, "--error-exitcode", "1"]
    # A test asks for more memory than there is. tenfuse itself reports a call that fails.
    sanitizer += ["--report-api-errors", "no"]
    probe = run([*sanitizer, sys.executable, "-c", PROBE], deadline)
    if probe.status is None:
        return {"result": "out of time", "detail": "compute-sanitizer did not start"}
    if probe.status != 0 or "not supported" in probe.log:
        detail = "compute-sanitizer does not work here"
        return {"result": "skipped", "detail": detail, "log": probe.log}
    return test(results, tool, groups, deadline, wrapper=sanitizer)
