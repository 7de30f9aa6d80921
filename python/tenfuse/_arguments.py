"""Checks on the arguments that gradients, training and adapters share."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Real

from ._arrays import kind
from ._errors import InputError
from ._graph import Graph, Source, load
from ._module import is_within


def as_graph(graph: Graph | Source) -> Graph:
    return graph if isinstance(graph, Graph) else load(graph)


def check_name(role: str, name: object) -> None:
    if not isinstance(name, str):
        raise InputError(f"{role} must be a name, not {kind(name)}")


def as_names(role: str, names: str | Iterable[str]) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in listed:
        check_name(f"each of {role}", name)
    return [str(name) for name in listed]


def as_number(role: str, value: object) -> float | None:
    if value is not None and not isinstance(value, Real):
        raise InputError(f"{role} must be a number or None, not {kind(value)}")
    return None if value is None else float(value)


def as_count(role: str, value: int, least: int = 0) -> int:
    if not is_within(value, least, 2**64 - 1):
        raise InputError(f"{role} must be an integer from {least} to below 2**64, not {value!r}")
    return int(value)
