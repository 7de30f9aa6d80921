"""Measures how the cost of a graph grows with its number of nodes.

    python bench/scaling.py target/release/tenfuse [KIND ...]

Each kind of graph is written at two sizes, as text IR or as ONNX. The time is the user CPU time of
`tenfuse run` on one thread: loading, compiling, one call and dropping. The exit status is 1 if ten
times the nodes take more than 15 times as long.
"""

from __future__ import annotations

import argparse
import resource
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MOST_GROWTH = 15
Lines = Iterator[str]


def chain(count: int) -> Lines:
    for i in range(count):
        yield f"%v{i + 1} = {('tanh', 'neg', 'sin')[i % 3]} %v{i}"
    yield f"output %v{count}"


def weights(count: int) -> Lines:
    for i in range(count // 4):
        yield f"%w{i} = weight normal({i}, 0.1) : f32[8, 8]"
        yield f"%d{i} = matmul %v{i}, %w{i}"
        yield f"%a{i} = relu %d{i}"
        yield f"%v{i + 1} = add %a{i}, %v{i}"
    yield f"output %v{count // 4}"


def views(count: int) -> Lines:
    for i in range(count // 2):
        yield f"%t{i} = transpose %v{i}"
        spans = ("[8, n], start=[7, 0], step=[-1, 1]", "[n, 8], start=[0, 7], step=[1, -1]")
        yield f"%v{i + 1} = slice %t{i}, len={spans[i % 2]}"
    yield f"output %v{count // 2}"


def read_views(count: int) -> Lines:
    yield "%s0 = abs %v0"
    for i in range(count // 2):
        yield f"%v{i + 1} = slice %v{i}, len=[n, 8], start=[0, 7], step=[1, -1]"
        yield f"%s{i + 1} = add %s{i}, %v{i + 1}"
    yield f"output %s{count // 2}"


def shuffles(count: int) -> Lines:
    yield "%s0 = input : f32[6, 35]"
    for i in range(count // 3):
        yield f"%r{i} = reshape %s{i}, {('[10, 21]', '[14, 15]', '[6, 35]')[i % 3]}"
        yield f"%t{i} = transpose %r{i}"
        yield f"%s{i + 1} = {'neg' if i < count // 6 else 'recall'} %t{i}"
    yield f"output %s{count // 3}"


def ports(count: int) -> Lines:
    for i in range(count // 2):
        yield f"%x{i} = input : f32[n, 8]\n%y{i} = exp %x{i}\noutput %y{i}"


def symbols(count: int) -> Lines:
    for i in range(count // 2):
        yield f"%x{i} = input : f32[n{i}, 8]\n%y{i} = softmax %x{i}, [1]\noutput %y{i}"


def fan(count: int) -> Lines:
    for i in range(count // 3):
        yield f"%a{i} = mul %v0, {i}\n%b{i} = softmax %a{i}, [1]\n%v{i + 1} = add %v{i}, %b{i}"
    yield f"output %v{count // 3}"


def concat(count: int) -> Lines:
    for i in range(count):
        yield f"%v{i + 1} = softmax %v{i}, [{i % 2}]"
    yield f"%all = concat {', '.join(f'%v{i}' for i in range(count))}, 0\noutput %all"


def branches(count: int) -> Lines:
    yield "%c = input : bool[]"
    for i in range(count // 6):
        yield f"%i{i} = if %c, %v{i}, yes{i}, no{i} : f32[n, 8]\n%v{i + 1} = result %i{i}, 0"
    yield f"output %v{count // 6}"
    for i in range(count // 6):
        for name, op in (("yes", "sin"), ("no", "cos")):
            yield f"function {name}{i}\n%x = input : f32[m, 8]\n%y = {op} %x\noutput %y"


class Model:
    """An ONNX graph under construction, with the input `x`."""

    def __init__(self) -> None:
        self.graph = helper.make_graph([], "scaling", [], [])
        self.input("x", "n")

    def input(self, name: str, rows: str) -> str:
        self.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows, 8]))
        return name

    def constant(self, value: Any) -> str:
        name = f"k{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def node(self, op: str, *operands: str, **attributes: Any) -> str:
        name = f"v{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op, operands, [name], **attributes))
        return name


def onnx_weights(m: Model, count: int) -> Lines:
    x, random = "x", np.random.default_rng(0)
    for _ in range(count // 4):
        weight = m.constant(random.normal(0, 0.1, (8, 8)).astype(np.float32))
        x = m.node("Add", m.node("Relu", m.node("MatMul", x, weight)), x)
    yield x


def onnx_views(m: Model, count: int) -> Lines:
    x, backwards = "x", [m.constant([bound]) for bound in (-1, -9, 0, -1)]
    for _ in range(count // 3):
        x = m.node("Transpose", m.node("Slice", m.node("Transpose", x), *backwards))
    yield x


def onnx_symbols(m: Model, count: int) -> Lines:
    for i in range(count // 2):
        yield m.node("Softmax", m.input(f"x{i}", f"n{i}"))


def onnx_concat(m: Model, count: int) -> Lines:
    parts = ["x"]
    for _ in range(count):
        parts.append(m.node("Tanh", parts[-1]))
    yield m.node("Concat", *parts, axis=0)


def onnx_shapes(m: Model, count: int) -> Lines:
    x, first, rest = "x", m.constant([0]), m.constant([8])
    for _ in range(count // 5):
        rows = m.node("Gather", m.node("Shape", x), first)
        x = m.node("Tanh", m.node("Reshape", x, m.node("Concat", rows, rest, axis=0)))
    yield x


def onnx_branches(m: Model, count: int) -> Lines:
    def branch(op: str, x: str) -> onnx.GraphProto:
        result = onnx.ValueInfoProto(name=op + x)
        return helper.make_graph([helper.make_node(op, [x], [op + x])], op, [], [result])

    x, condition = "x", m.node("Cast", m.node("ReduceSum", "x"), to=TensorProto.BOOL)
    for _ in range(count // 3):
        x = m.node("If", condition, then_branch=branch("Sin", x), else_branch=branch("Cos", x))
    yield x


def onnx_slices(m: Model, count: int) -> Lines:
    x, rest = "x", [m.constant([bound]) for bound in (1, 2**63 - 1, 0)]
    for _ in range(count // 2):
        x = m.node("Tanh", m.node("Slice", x, *rest))
    yield x


def onnx_measures(m: Model, count: int) -> Lines:
    x = m.node("Reshape", "x", m.constant([-1]))
    for _ in range(count // 2):
        x = m.node("Compress", x, m.node("Cast", x, to=TensorProto.BOOL))
    yield x


TEXT: list[Callable[..., Lines]]
TEXT = [chain, weights, views, read_views, shuffles, ports, symbols, fan, concat, branches]
ONNX: list[Callable[..., Lines]] = [
    onnx_weights,
    onnx_views,
    onnx_symbols,
    onnx_concat,
    onnx_shapes,
    onnx_branches,
    onnx_slices,
    onnx_measures,
]


def write(kind: Callable[..., Lines], count: int, folder: Path) -> Path:
    if kind in TEXT:
        path = folder / "model.tfir"
        path.write_text("\n".join(["tfir 1", "%v0 = input : f32[n, 8]", *kind(count)]))
    else:
        m, path = Model(), folder / "model.onnx"
        m.graph.output.extend([onnx.ValueInfoProto(name=name) for name in kind(m, count)])
        onnx.save(helper.make_model(m.graph, opset_imports=[helper.make_opsetid("", 18)]), path)
    return path


def seconds(binary: str, model: Path, limit: float) -> float:
    """The user CPU time of one run, which is infinite if it does not end within the limit."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    command = [binary, "run", str(model), "--target", "cpu", "--threads", "1"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=limit, check=False)
    except subprocess.TimeoutExpired:
        return float("inf")
    if done.returncode != 0:
        raise SystemExit(f"{done.stderr}\nthe exit status is {done.returncode}")
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before


def main() -> None:
    kinds = {kind.__name__: kind for kind in TEXT + ONNX}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="a release build of the command line")
    parser.add_argument("kinds", nargs="*", help=f"any of {', '.join(kinds)}")
    parser.add_argument("--nodes", type=int, default=100_000, help="the larger size")
    parser.add_argument("--limit", type=float, default=120, help="the most seconds for a run")
    args = parser.parse_intermixed_args()
    print(f"| Graph | {args.nodes // 10:,} nodes, s | {args.nodes:,} nodes, s | Ratio |")
    print("|---|--:|--:|--:|")
    linear = True
    with tempfile.TemporaryDirectory() as folder:
        for name in args.kinds or kinds:
            model = write(kinds[name], args.nodes // 10, Path(folder))
            small = float(np.median([seconds(args.binary, model, args.limit) for _ in range(3)]))
            large = seconds(args.binary, write(kinds[name], args.nodes, Path(folder)), args.limit)
            print(f"| {name} | {small:.2f} | {large:.2f} | {large / small:.1f} |", flush=True)
            linear &= large / small <= MOST_GROWTH
    raise SystemExit(0 if linear else 1)


if __name__ == "__main__":
    main()
