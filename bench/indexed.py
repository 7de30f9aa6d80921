"""Operators written by index notation, which `workloads.py` times."""

from __future__ import annotations

from tenfuse import Var, ops
from tenfuse.ops import compute, reduce


def matmul(x: Var, w: Var) -> Var:
    (rows, inner), columns = x.shape, w.shape[1]
    return compute(
        (rows, columns), lambda i, j: reduce("sum", (inner,), lambda r: x[i, r] * w[r, j])
    )


def conv(x: Var, w: Var) -> Var:
    (batch, channels, height, width), filters = x.shape, w.shape[0]
    return compute(
        (batch, filters, height - 2, width - 2),
        lambda n, f, i, j: reduce(
            "sum", (channels, 3, 3), lambda c, p, q: x[n, c, i + p, j + q] * w[f, c, p, q]
        ),
    )


def softmax(x: Var) -> Var:
    def element(i: Var, j: Var) -> Var:
        top = reduce("max", x.shape[1:], lambda r: x[i, r])
        return ops.exp(x[i, j] - top) / reduce("sum", x.shape[1:], lambda r: ops.exp(x[i, r] - top))

    return compute(x.shape, element)


def stencil(x: Var) -> Var:
    def element(i: Var, j: Var) -> Var:
        return x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2] - 4 * x[i + 1, j + 1]

    return compute((x.shape[0] - 2, x.shape[1] - 2), element)
