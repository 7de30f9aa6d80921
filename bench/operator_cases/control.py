"""Control flow, sequences and optionals, each between the tensors that a model takes and gives."""

from __future__ import annotations

from collections.abc import Iterator

from cases import Case, constant, floats, written

ROWS = "s = SplitToSequence<keepdims = 0>(x)"
STACK = "y = ConcatFromSequence<axis = 0, new_axis = 1>(t)"
TEXTS = {
    "If": """y = If(yes) <then_branch = a () => (float[?, ?] p) { p = Relu(x) },
        else_branch = b () => (float[?, ?] q) { q = Neg(x) }>""",
    "Loop": """y = Loop(count, yes, row) <body = b (int64 i, bool go, float[?] h)
        => (bool on, float[?] g) {
        on = Identity(go) r = Gather(x, i) s = Add(h, r) g = Tanh(s) }>""",
    "Scan": """y0, y1 = Scan(row, x) <num_scan_inputs = 1, body = b (float[?] h, float[?] r)
        => (float[?] g, float[?] o) { s = Add(h, r) g = Tanh(s) o = Identity(g) }>""",
    "SequenceMap": f"""{ROWS} t = SequenceMap(s)
        <body = b (float[?] r) => (float[?] o) {{ o = Relu(r) }}> {STACK}""",
    "SplitToSequence": """t = SplitToSequence<axis = 1>(x, count)
        y = ConcatFromSequence<axis = 1>(t)""",
    "ConcatFromSequence": f"t = SplitToSequence<keepdims = 0>(x) {STACK}",
    "SequenceAt": f"{ROWS} y = SequenceAt(s, place)",
    "SequenceLength": f"{ROWS} y = SequenceLength(s)",
    "SequenceErase": f"{ROWS} t = SequenceErase(s, place) {STACK}",
    "SequenceInsert": f"{ROWS} t = SequenceInsert(s, row, place) {STACK}",
    "SequenceConstruct": f"t = SequenceConstruct(x, x) {STACK}",
    "SequenceEmpty": f"s = SequenceEmpty() t = SequenceInsert(s, x) {STACK}",
    "Optional": "o = Optional(x) e = OptionalGetElement(o) y = Relu(e)",
    "OptionalGetElement": "o = Optional(x) y = OptionalGetElement(o)",
    "OptionalHasElement": "o = Optional(x) y = OptionalHasElement(o)",
}


def cases() -> Iterator[Case]:
    for rows, width in ((16, 16_384), (128, 512)):
        operands = {
            "x": floats(rows, width),
            "row": floats(width),
            "count": rows,
            "yes": constant(True).given(),
            "place": constant(3).given(),
        }
        yield from (written(name, text, **operands) for name, text in TEXTS.items())
