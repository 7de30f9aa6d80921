"""Gradients."""

from __future__ import annotations

from collections.abc import Iterable

from ._arguments import as_graph, as_names, check_name
from ._graph import Graph, Source


def grad(
    graph: Graph | Source, of: str, wrt: str | Iterable[str], *, cotangent: str | None = None
) -> Graph:
    """Give a graph one more output, "d{of}_d{name}", for each input or weight that `wrt` names.

    A name that is an integer, or that `of` does not depend on, gets zeros. The result can be
    differentiated again.

    Args:
        graph: A graph, or anything that `load` takes.
        of: The output to differentiate. It is summed unless it is a scalar.
        wrt: The names of inputs and weights.
        cotangent: The name for a new input, of the type of `of`, that weighs its elements. The
            results are then vector-Jacobian products.
    """
    check_name("of", of)
    if cotangent is not None:
        check_name("cotangent", cotangent)
    return Graph(as_graph(graph)._native.grad(of, as_names("wrt", wrt), cotangent))
