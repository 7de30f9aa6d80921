"""The command line."""

import argparse
import os
import sys

from .check import on_tenfuse
from .export import exported
from .report import Report
from .workers import check_all

#: A run of so many seeds must meet every operator.
LONG = 5000


def _seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        start, _, end = part.partition("..")
        seeds += range(int(start), int(end or int(start) + 1))
    return seeds


def main() -> int:
    parser = argparse.ArgumentParser("cargo xtask fuzz-onnx", description="See docs/testing.md.")
    parser.add_argument("--seeds", type=_seeds, default="0..52000", help="such as 0..100,252")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many processes")
    parser.add_argument("--export", action="store_true", help="run each model's export instead")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    report = Report()
    for outcome in check_all(
        options.seeds, options.jobs, exported if options.export else on_tenfuse
    ):
        if outcome.failure:
            print(f"seed {outcome.seed}: {outcome.failure.kind}", file=sys.stderr)
        report.add(outcome)
        if report.seeds % 1000 == 0:
            print(report.summary().splitlines()[-1], file=sys.stderr)
    print(report.faults(), report.coverage(), report.summary(), sep="\n")
    absent = report.absent() if report.seeds >= LONG else []
    if absent:
        print(f"These operators were in no graph: {', '.join(absent)}")
    return 1 if report.failures or absent or not report.runs else 0


if __name__ == "__main__":
    sys.exit(main())
