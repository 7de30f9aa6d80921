"""Adding one node to a graph, once ONNX Runtime has run it by itself."""

import math
from functools import cache

from onnx import helper

from . import rounding, schemas
from .differences import Use, has_listed, row_for
from .node import HINTS, Hint, Node, Trait
from .reference import Reference
from .scope import MOST_ELEMENTS, Case, Scope, declare, names_read, outline
from .values import CALLS, Value, require

#: Graphs nest this deep.
MOST_DEPTH = 2
NESTING = ("If", "Loop", "Scan", "SequenceMap")


@cache
def _plain(opset: int) -> list[str]:
    """The operators that take nearly any value, and that most passes work on."""
    return [x for x in schemas.BY_OPSET[opset] if HINTS[x][1] & (Trait.TOTAL | Trait.DYADIC)]


def any_operator(scope: Scope) -> str:
    dice, names = scope.draft.dice, list(schemas.BY_OPSET[scope.draft.opset])
    if scope.depth < MOST_DEPTH and dice.chance(0.1):
        return dice.choice([name for name in NESTING if name in names])
    if scope.pool and scope.pool[-1].kind == "sequence" and dice.chance(0.6):
        return dice.choice([name for name in names if "Sequence" in name])
    if dice.chance(0.3):
        names = _plain(scope.draft.opset)
    return dice.choice([x for x in names if scope.depth < MOST_DEPTH or x not in NESTING])


def grow(scope: Scope, operator: str, tries: int = 3, hint: Hint | None = None) -> list[Value]:
    """Adds a node of this operator and returns its results, or none if no try was fit."""
    schema = schemas.BY_OPSET[scope.draft.opset].get(operator)
    usual, traits = HINTS[operator]
    if not schema:
        return []
    takes_sequence = schema.inputs and schema.inputs[0].name == "input_sequence"
    if takes_sequence and not any(x.kind == "sequence" for x in scope.pool):
        grow(scope, scope.draft.dice.choice(["SequenceConstruct", "SplitToSequence"]))
    for _ in range(tries):
        with scope.attempt():
            return _add(Node(scope, schema, traits), hint or usual)
    return []


def _add(node: Node, hint: Hint) -> list[Value]:
    scope, draft = node.scope, node.scope.draft
    first_node, first_initializer = len(scope.nodes), len(scope.initializers)
    hint(node)
    if not node.results:
        node.emit()

    # The node's own model takes constant data as inputs too, so that they can be shaken.
    nodes = scope.nodes[first_node:]
    read = names_read(nodes)
    constants = [x for x in scope.constants if not x.is_setting]
    known = {x.name: x for x in draft.inputs + constants + scope.pool if x.name in read}
    inputs = list(known.values())
    graph = helper.make_graph(
        [x for x in nodes if x.output[0] not in known],
        node.name,
        [declare(x, outline(x)) for x in inputs],
        [helper.make_empty_tensor_value_info(name) for name in node.results],
        [x for x in scope.initializers[first_initializer:] if x.name not in known],
    )
    step = Case([node.name], draft.model(graph), inputs, [])
    session = Reference(step.model)
    given = [session.run(step.feeds(call)) for call in CALLS]
    drifts = any(x.drifts for x in inputs)
    for at, (name, spelling) in enumerate(zip(node.results, session.types(), strict=True)):
        dtype = schemas.element(spelling)
        assert dtype is not None, f"{node.name} gives {spelling}"
        result = Value(name, dtype, [results[at] for results in given], drifts=drifts)
        result.kind = "sequence" if spelling.startswith("seq") else "tensor"
        require(all(x.size <= MOST_ELEMENTS and x.ndim <= 6 for x in result.arrays))
        require(result.is_tame or Trait.COMPOUNDS not in node.traits)
        step.outputs.append(result)
        step.model.graph.output[at].CopyFrom(declare(result, None))

    # A predicate sees only a loop's first iteration, and so cannot judge what changes.
    require(not drifts or node.name in NESTING or not has_listed(node.name))
    for at, result in enumerate(step.outputs):
        rows = {(result.name, call): row_for(Use(node, call, given[call], at)) for call in CALLS}
        draft.excused |= {place: row for place, row in rows.items() if row}
    rounding.estimate(node, session, inputs, step.outputs)
    draft.steps.append(step)
    for result in step.outputs:
        # Nothing may depend on a result that is random or in dispute.
        is_sound = result.noise < math.inf and len(draft.undisputed(result)) == len(CALLS)
        scope.pool += [result] * is_sound
        scope.results += [result] * (is_sound or result.kind == "tensor")
    return step.outputs
