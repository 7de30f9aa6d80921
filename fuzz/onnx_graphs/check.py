"""Comparing the two engines on one seed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import tenfuse

from .generate import generate
from .reference import Reference
from .scope import Case, Draft
from .values import CALLS, F64, Array, Unfit, Value

#: A result may be off by this many times the estimate of its noise.
MARGIN = 4

#: Takes a model and a level of optimisation, and gives a function from inputs to outputs.
Engine = Callable[[onnx.ModelProto, int], Callable[[dict[str, Any]], dict[str, Array]]]


def on_tenfuse(model: onnx.ModelProto, level: int) -> Callable[[dict[str, Any]], dict[str, Array]]:
    return tenfuse.compile(model.SerializeToString(), "cpu", 1, level).run


@dataclass
class Failure:
    #: What the failures of one kind share: the operator, and the message without its particulars.
    kind: str
    details: str


@dataclass
class Outcome:
    seed: int
    #: Whether ONNX Runtime runs the model. If not, nothing else is set.
    runs: bool = False
    operators: set[str] = field(default_factory=set)
    #: The rows of the listed differences that showed.
    differences: set[str] = field(default_factory=set)
    failure: Failure | None = None
    crashes_reference: bool = False


def check(
    seed: int, engine: Engine = on_tenfuse, before_tenfuse: Callable[[], None] = lambda: None
) -> Outcome:
    with np.errstate(all="ignore"):
        try:
            case, draft = generate(seed)
            # A session may change its own initializers, as it does for a batch norm that trains.
            expected = [Reference(case.model).run(case.feeds(call)) for call in CALLS]
        except Unfit:
            return Outcome(seed)
        before_tenfuse()
        outcome = Outcome(seed, True, set(case.operators))
        level = draft.dice.choice([0, 1, 2, 3, 3, 3, 3, 3])
        comparison = _Comparison(engine, level, draft, outcome.differences)
        outcome.failure = comparison.failure(case, expected)
        # A node that also fails by itself makes a shorter report.
        for step in draft.steps if outcome.failure else []:
            if all(x.kind != "sequence" for x in step.inputs + step.outputs):
                expected = [[x.data[call] for x in step.outputs] for call in CALLS]
                if failure := comparison.failure(step, expected):
                    outcome.failure = failure
                    break
        return outcome


@dataclass
class _Comparison:
    engine: Engine
    level: int
    draft: Draft
    differences: set[str]

    def failure(self, case: Case, expected: list[list[Any]]) -> Failure | None:
        call = 0
        try:
            run = self.engine(case.model, self.level)
            for call in CALLS:
                given = run(case.feeds(call))
                for output, wanted in zip(case.outputs, expected[call], strict=True):
                    found = given[output.name]
                    if not (fault := _fault(output, found, wanted)):
                        continue
                    if row := self.draft.excused.get((output.name, call)):
                        self.differences.add(row)
                        continue
                    nodes = case.model.graph.node
                    source = next(x.op_type for x in nodes if output.name in x.output)
                    source = case.operators[0] if len(case.operators) == 1 else f"up to {source}"
                    details = (
                        f"{output.name}, whose noise is {output.noise:.1e}, is\n{_show(found)}"
                    )
                    details += f"\nwhere ONNX Runtime gives\n{_show(wanted)}"
                    return self._report(case, call, f"{source}: {fault}", details)
        except tenfuse.Error as error:
            message = re.sub(r"'[^']*'|\w*\[[^\]]*\]|\(.*\)|\w*\d\w*", "_", str(error))
            source = case.operators[0] if len(case.operators) == 1 else "graph"
            return self._report(case, call, f"{source}: {message[:150]}", repr(error))
        return None

    def _report(self, case: Case, call: int, kind: str, details: str) -> Failure:
        feeds = [f"{name} = {_show(x)}" for name, x in case.feeds(call).items()]
        text = onnx.printer.to_text(case.model)
        return Failure(kind, "\n".join([text, f"At -O{self.level}, with", *feeds, details]))


def _show(x: Array) -> str:
    elements = np.array2string(x.ravel(), 200, 7, threshold=48, edgeitems=12, separator=",")
    return f"{x.dtype}{list(x.shape)} {elements.replace(' ', '')}"


def _fault(output: Value, found: Array, wanted: Array) -> str | None:
    if found.dtype != wanted.dtype:
        return "another type"
    if found.shape != wanted.shape:
        return "another shape"
    if output.noise == np.inf:
        return None
    agrees = (found == wanted) | ((found != found) & (wanted != wanted))
    if output.noise:
        agrees |= np.abs(found.astype(F64) - wanted) <= MARGIN * output.noise
    return None if agrees.all() else f"other {wanted.dtype} elements"
