"""What has been found so far: the file that holds it, the goals, and the table."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Found = Iterator[tuple[str, Record]]

BANDWIDTH_GOAL = 0.85
MEMORY_BOUND = ("bias+GELU", "layer norm", "softmax")
BERT, RESNET = WHOLE_CALL = ("BERT-base", "ResNet-50")
NAMES = (*MEMORY_BOUND, "matmul f32", "matmul f16", *WHOLE_CALL)
# The case of the sweep that gives the tiles' speeds, for each type.
LARGE_PRODUCT = "{} large"
# In the order of `SPEEDS` in backend-cuda/src/contractions/tiling.rs.
TILES = ("128x128", "128x64", "128x32", "64x64", "32x32")


class Results:
    """Keeps the file up to date, so that a run that is cut short leaves all that it found."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.facts: Record = {}
        self.stages: dict[str, Record] = {}
        self.findings: dict[str, Record] = {name: {} for name in (*NAMES, "copy")}
        self.checks: dict[str, Record] = {}

    def save(self) -> None:
        whole: Record = {
            "stages": self.stages,
            "findings": self.findings,
            "goals": goals(self.findings),
        }
        whole.update(checks=self.checks, defaults=defaults(self.checks))
        draft = self.path.with_name(self.path.name + ".part")
        draft.write_text(json.dumps({**self.facts, **whole}, indent=1) + "\n")
        draft.replace(self.path)


def share_of_copy(findings: dict[str, Record], name: str) -> float | None:
    case, copy = findings[name], findings["copy"].get("bytes_per_second")
    if name not in MEMORY_BOUND or not case.get("tenfuse_us") or not copy:
        return None
    return float(case["bytes"] * 1e6 / case["tenfuse_us"] / copy)


def goals(findings: dict[str, Record]) -> dict[str, bool | None]:
    """Whether each goal is met, or None where there is no right answer with a time."""

    def timed(*names: str) -> bool:
        return all(
            findings[name].get("right") and findings[name].get("tenfuse_us") for name in names
        )

    def beats(name: str, peer: str) -> bool | None:
        case = findings[name]
        return (
            case["tenfuse_us"] < case[f"{peer}_us"]
            if timed(name) and f"{peer}_us" in case
            else None
        )

    bandwidth = None
    if timed(*MEMORY_BOUND) and "bytes_per_second" in findings["copy"]:
        shares = [share_of_copy(findings, name) or 0 for name in MEMORY_BOUND]
        bandwidth = min(shares) >= BANDWIDTH_GOAL
    return {
        f"fused memory-bound kernels reach {BANDWIDTH_GOAL:.0%} of copy bandwidth": bandwidth,
        "BERT-base at batch 1 beats PyTorch eager": beats(BERT, "eager"),
        **{
            f"{name} at batch 1 beats torch.compile": beats(name, "compiled") for name in WHOLE_CALL
        },
    }


def defaults(checks: dict[str, Record]) -> dict[str, str]:
    """The back end's estimates as the sweep finds them: a line of Rust for each file."""
    cases = [checks.get(LARGE_PRODUCT.format(dtype), {}) for dtype in ("f32", "f16")]
    if not all(case.get("right") for case in cases):
        return {}
    times = [case["candidates"] for case in cases]
    # A GPU may have too little shared memory for a tile, which is then never chosen.
    units = [next(each[tile] for tile in TILES if tile in each) for each in times]
    speeds = [
        [round(unit / each.get(tile, unit), 2) for unit, each in zip(units, times)]
        for tile in TILES
    ]
    lines = {"tiling.rs": f"const SPEEDS: [[f64; 2]; {len(TILES)}] = {speeds};"}
    if "cuBLASLt" in times[1]:
        lines["plain.rs"] = f"const GAIN: f64 = {units[1] / times[1]['cuBLASLt']:.2f};"
    return lines


def report(results: Results, rehearsal: bool) -> None:
    """Prints the table and the goals. A rehearsal works them out, but hides what they come to."""
    findings = results.findings

    def figure(value: float | None, style: str) -> str:
        text = "-" if value is None else format(value, style)
        return "*" if rehearsal and value is not None else text

    row = "{:12}{:>14}{:>12}{:>12}{:>12}{:>9}  {}".format
    print("\n" + row("", "timed", "tenfuse us", "eager us", "compiled us", "of copy", "answer"))
    for name in NAMES:
        case = findings[name]
        times = [figure(case.get(f"{who}_us"), ".1f") for who in ("tenfuse", "eager", "compiled")]
        answer = "-"
        if "right" in case:
            answer = f"{'right' if case['right'] else 'WRONG'} (error {case['error']:.1e})"
        timed = "host to host" if name in WHOLE_CALL else "on the device"
        print(row(name, timed, *times, figure(share_of_copy(findings, name), ".0%"), answer))
    bandwidth = findings["copy"].get("bytes_per_second")
    print(f"\ncopy bandwidth: {figure(bandwidth and bandwidth / 1e9, '.0f')} GB/s")
    for goal, met in goals(findings).items():
        print(f"{goal}: {'not measured' if met is None or rehearsal else 'yes' if met else 'NO'}")
    for name, case in findings.items():
        for key in sorted(case.keys() & {"eager_failure", "compiled_failure"}):
            print(f"{name}: {key.replace('_', ' ')}: {case[key]}")

    print()
    for name, case in results.checks.items():
        details = [
            f"{key.replace('_', ' ')} {figure(value, '.4g') if isinstance(value, float) else value}"
            for key, value in case.items()
            if key not in ("right", "candidates")
        ]
        print(f"{name:32}{'right' if case['right'] else 'WRONG'}  {', '.join(details)}")
    for file, line in defaults(results.checks).items():
        print(
            f"\nTo paste into backend-cuda/src/contractions/{file}:\n{'*' if rehearsal else line}"
        )
