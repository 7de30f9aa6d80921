"""The model that a seed decides."""

import numpy as np
import onnx
from onnx import numpy_helper

from . import schemas
from .hints.containers import observe
from .scope import Case, Dice, Draft, Scope, declare, names_read, outline
from .step import any_operator, grow
from .values import CALLS, Dim, Value, require


def generate(seed: int) -> tuple[Case, Draft]:
    dice, operators = Dice(seed), schemas.OPERATORS
    # The seeds take the operators in turn, each at any of its versions.
    subject = list(operators)[seed % len(operators)]
    opset = dice.choice(dice.choice(list(operators[subject].values())))
    draft = Draft(dice, opset, dice.choice([0, 0, 0.15]), np.random.default_rng(seed))
    scope, count = Scope(draft), dice.choice([1, 2, 2, 3, 3, 4, 5, 8])
    place = dice.randrange(count)
    for at in range(count):
        if at == place:
            grow(scope, subject, tries=12)
        else:
            grow(scope, any_operator(scope))
    for sequence in [x for x in scope.results if x.kind == "sequence"]:
        observe(scope, sequence)

    read = names_read(scope.nodes)
    tensors = [x for x in scope.results if x.kind == "tensor"]
    outputs = [x for x in tensors if x.name not in read or dice.chance(0.25)]
    require(outputs)
    inputs = [x for x in draft.inputs if x.name in read]
    names = [step.operators[0] for step in draft.steps]
    # ONNX Runtime sizes a Scan's results by the declarations, so those must be true.
    declared = [_declare_input(dice, x, may_lie="Scan" not in names) for x in inputs]
    for x in [x for x in inputs if _may_have_default(x) and dice.chance(0.05)]:
        scope.initializers.append(numpy_helper.from_array(x.data[0], x.name))
        # The first call leaves it out.
        inputs[inputs.index(x)] = Value(x.name, x.dtype, [None, *x.data[1:]])
    graph = scope.graph(declared, [_declare_output(draft, x) for x in outputs])
    return Case(names, draft.model(graph), inputs, outputs), draft


def _may_have_default(x: Value) -> bool:
    return x.kind == "tensor" and x.rank is not None


def _declare_output(draft: Draft, x: Value) -> onnx.ValueInfoProto:
    is_agreed = len(draft.undisputed(x)) == len(CALLS)
    return declare(x, outline(x) if is_agreed and draft.dice.chance(0.4) else None)


def _declare_input(dice: Dice, x: Value, may_lie: bool) -> onnx.ValueInfoProto:
    if x.rank is None or dice.chance(0.02):
        return declare(x, None)
    if x.kind == "optional":
        return declare(x, [None] * x.rank)

    if x.shape == [Dim.of(1)] and dice.chance(0.03) and may_lie:
        return declare(x, [])

    def spelled(size: Dim) -> str | int | None:
        if size.is_fixed and dice.chance(0.9):
            return size.least
        if dice.chance(0.7):
            return "n" + "_".join(map(str, size.each))
        # Writers also give one name to sizes that differ.
        return dice.choice([None] * 8 + ["?", "None", "n", "n"])

    return declare(x, [spelled(size) for size in x.shape])
