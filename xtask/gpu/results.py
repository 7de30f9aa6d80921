"""What has been found so far: the file that holds it, the goals, and the table."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]

BANDWIDTH_GOAL = 0.85
MEMORY_BOUND = ("bias+GELU", "layer norm", "softmax")
BERT, RESNET = WHOLE_CALL = ("BERT-base", "ResNet-50")
NAMES = (*MEMORY_BOUND, "matmul f32", "matmul f16", *WHOLE_CALL)


class Results:
    """Keeps the file up to date, so that a run that is cut short leaves all that it found."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.facts: Record = {}
        self.stages: dict[str, Record] = {}
        self.findings: dict[str, Record] = {name: {} for name in (*NAMES, "copy")}

    def save(self) -> None:
        whole = {"stages": self.stages, "findings": self.findings, "goals": goals(self.findings)}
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

    bandwidth = faster = None
    if timed(*MEMORY_BOUND) and "bytes_per_second" in findings["copy"]:
        shares = [share_of_copy(findings, name) or 0 for name in MEMORY_BOUND]
        bandwidth = min(shares) >= BANDWIDTH_GOAL
    if timed(BERT):
        faster = findings[BERT]["tenfuse_us"] < findings[BERT]["eager_us"]
    return {
        f"fused memory-bound kernels reach {BANDWIDTH_GOAL:.0%} of copy bandwidth": bandwidth,
        "BERT-base at batch 1 beats PyTorch eager": faster,
    }


def report(findings: dict[str, Record], rehearsal: bool) -> None:
    """Prints the table and the goals. A rehearsal works them out, but hides what they come to."""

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
