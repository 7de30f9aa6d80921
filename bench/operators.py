"""Time every operator that tenfuse imports beside ONNX Runtime, and check its answers.

A ratio above 1 means that tenfuse is ahead. It fails on a wrong answer, and if an operator that
the importer knows has fewer than two cases.
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from pathlib import Path

import duel
import operator_cases
from cases import MICROSOFT

IMPORTER = Path(__file__).resolve().parent.parent / "onnx/src"
# The files with a table of operators, and the domain of the names in each.
TABLES = {
    "ops/table.rs": "",
    "ops/sequence.rs": "",
    "operator.rs": "",
    "ops/microsoft.rs": f"{MICROSOFT}.",
}


def imported() -> set[str]:
    """The operators that the importer's tables match on."""
    names: set[str] = set()
    for file, domain in TABLES.items():
        source = (IMPORTER / file).read_text()
        found = re.findall(r'"((?:[a-z]+\.)*[A-Z]\w*)"(?=\s+(?:\||=>)|\)\n})', source)
        if not found:
            raise SystemExit(f"{IMPORTER / file} no longer has a table of operators")
        names.update(domain + name for name in found)
    return names


def main() -> int:
    cases = sorted(operator_cases.every(), key=lambda case: case.name)
    counts = Counter(case.name for case in cases)
    if lacking := sorted(name for name in imported() if counts[name] < 2):
        raise SystemExit(f"operator_cases needs two cases for each of: {', '.join(lacking)}")
    return duel.main(__doc__, cases, seconds=0.03)


if __name__ == "__main__":
    sys.exit(main())
