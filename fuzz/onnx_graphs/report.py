"""Summing up a run."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from . import schemas
from .check import Failure, Outcome


class Report:
    def __init__(self, outcomes: Iterable[Outcome] = ()) -> None:
        self.seeds = self.runs = self.crashes = 0
        self.operators: Counter[str] = Counter()
        self.differences: Counter[str] = Counter()
        self.failures: dict[str, dict[int, Failure]] = defaultdict(dict)
        for outcome in outcomes:
            self.add(outcome)

    def add(self, outcome: Outcome) -> None:
        self.seeds += 1
        self.runs += outcome.runs
        self.crashes += outcome.crashes_reference
        self.operators.update(outcome.operators)
        self.differences.update(outcome.differences)
        if outcome.failure:
            self.failures[outcome.failure.kind][outcome.seed] = outcome.failure

    def absent(self) -> list[str]:
        """The operators that were in no graph."""
        return [name for name in schemas.OPERATORS if not self.operators[name]]

    def coverage(self) -> str:
        counts = ", ".join(f"{name} {self.operators[name]}" for name in schemas.OPERATORS)
        return f"Graphs with each operator: {counts}"

    def faults(self) -> str:
        """The seeds of each kind of failure, and the shortest example."""
        parts = []
        for kind, failures in sorted(self.failures.items()):
            seed = min(failures, key=lambda seed: len(failures[seed].details))
            seeds = ",".join(map(str, sorted(failures)))
            parts.append(f"== {kind}\nSeeds {seeds}. Seed {seed}:\n{failures[seed].details}\n")
        return "\n".join(parts)

    def summary(self) -> str:
        failed = sum(map(len, self.failures.values()))
        lines = [f"{count:6} as listed: {row}" for row, count in self.differences.most_common()]
        lines.append(
            f"Of {self.seeds} graphs, ONNX Runtime crashed on {self.crashes} and ran {self.runs}. "
            f"Of those, {failed} failed."
        )
        return "\n".join(lines)
