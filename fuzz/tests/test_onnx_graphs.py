"""A short run of the differential fuzzer, and faults that it must find."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from onnx_graphs import schemas
from onnx_graphs.check import check, on_tenfuse
from onnx_graphs.differences import LISTED
from onnx_graphs.export import exported
from onnx_graphs.generate import generate
from onnx_graphs.node import HINTS
from onnx_graphs.report import Report
from onnx_graphs.values import Array
from onnx_graphs.workers import check_all

import onnx
import tenfuse

Run = Callable[[dict[str, Any]], dict[str, Array]]


def test_a_few_hundred_models_agree() -> None:
    report = Report(check_all(range(300), jobs=2))
    assert not report.failures, report.faults()
    assert report.runs > 280


def test_their_exports_agree() -> None:
    report = Report(check_all(range(200), jobs=2, engine=exported))
    assert not report.failures, report.faults()
    assert report.runs > 180


def test_a_wrong_export_is_found(monkeypatch: pytest.MonkeyPatch) -> None:
    save = tenfuse.Graph.save

    def spoil(graph: tenfuse.Graph, path: Path) -> None:
        save(graph, path)
        if path.suffix == ".onnx":
            model = onnx.load(path)
            for node in model.graph.node:
                node.op_type = node.op_type.replace("Sigmoid", "Tanh")
            onnx.save(model, path)

    monkeypatch.setattr(tenfuse.Graph, "save", spoil)
    assert Report(check(seed, exported) for seed in seeds_for("Sigmoid")[:3]).failures


def test_every_operator_has_a_hint() -> None:
    assert set(HINTS) == set(schemas.OPERATORS)


def test_every_difference_has_its_row() -> None:
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text()
    rows = re.findall(r"^\| (.*?) \|", page, re.MULTILINE)
    assert [row for _, row, _ in LISTED if row not in rows] == []


def seeds_for(operator: str) -> range:
    names = list(schemas.OPERATORS)
    return range(names.index(operator), 6 * len(names), len(names))


def test_a_seed_decides_the_model() -> None:
    with np.errstate(all="ignore"):
        one, same, other = (generate(seeds_for("Gather")[at])[0].model for at in (0, 0, 1))
    assert one == same != other


def spoiled(spoil: Callable[[Array], Array], model: onnx.ModelProto, level: int) -> Run:
    run = on_tenfuse(model, level)
    return lambda feeds: {name: spoil(y) for name, y in run(feeds).items()}


def refusing(model: onnx.ModelProto, level: int) -> Run:
    raise tenfuse.UnsupportedError("node 'y1' is planted")


def crashing(model: onnx.ModelProto, level: int) -> Run:
    os._exit(1)


@pytest.mark.parametrize(
    ("engine", "kind"),
    [
        (partial(spoiled, lambda y: y * np.float32(1.0001) if y.dtype == "f4" else y), "elements"),
        (partial(spoiled, lambda y: y[None]), "another shape"),
        (partial(spoiled, lambda y: y.astype(np.complex64)), "another type"),
        (refusing, "node _ is planted"),
    ],
)
def test_a_planted_fault_is_found(engine: Any, kind: str) -> None:
    report = Report(check(seed, engine) for seed in seeds_for("Sigmoid")[:3])
    assert report.failures and all(name.endswith(kind) for name in report.failures)
    assert "opset_import" in report.faults()


def test_a_crash_does_not_end_the_run() -> None:
    seeds = seeds_for("Sigmoid")[:2]
    report = Report(check_all(seeds, jobs=1, engine=crashing))
    assert list(report.failures["a crash"]) == list(seeds)
