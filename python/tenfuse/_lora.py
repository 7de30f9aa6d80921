"""Low-rank adapters."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ._arguments import as_count, as_graph, as_names, as_number
from ._errors import InputError
from ._graph import Graph, Source, as_path


def lora(
    graph: Graph | Source,
    targets: str | Iterable[str],
    rank: int = 8,
    alpha: float = 16,
    *,
    dropout: float = 0.0,
    seed: int = 0,
) -> Graph:
    """Put a low-rank adapter beside some matrices, quantised or not. Only those are then trainable.

    Args:
        graph: A graph, or anything that `load` takes.
        targets: Patterns for weights, nodes or modules, such as "*.mlp.*", or the ends of modules'
            paths, such as "q_proj". One that fits no product with a fixed matrix is an error.
        rank: The rank of each adapter.
        alpha: Each adapter's term is multiplied by this over the rank.
        dropout: The share of each adapter's input that training drops.
        seed: Seeds the first values.
    """
    strength, share = as_number("alpha", alpha), as_number("dropout", dropout)
    if strength is None or share is None:
        raise InputError("alpha and dropout must be numbers, not None")
    names, size = as_names("targets", targets), as_count("rank", rank, 1)
    return Graph(as_graph(graph)._native.lora(names, size, strength, share, as_count("seed", seed)))


def merge_lora(graph: Graph | Source) -> Graph:
    """Add each adapter into its matrix. A quantised matrix becomes a float one."""
    return Graph(as_graph(graph)._native.merge_lora())


def save_lora(graph: Graph | Source, folder: str | os.PathLike[str]) -> None:
    """Write a graph's adapters to a folder, in the two files that PEFT loads."""
    as_graph(graph)._native.save_lora(as_path(folder))


def load_lora(graph: Graph | Source, folder: str | os.PathLike[str]) -> Graph:
    """Give a graph the adapters in a folder that `save_lora` or PEFT wrote."""
    return Graph(as_graph(graph)._native.load_lora(as_path(folder)))
