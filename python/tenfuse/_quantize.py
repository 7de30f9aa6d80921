"""Quantising models, and measuring what that loses."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from . import _native
from ._arguments import as_graph, as_names, check_name
from ._arrays import kind, lend
from ._errors import InputError
from ._graph import Graph, Source
from ._module import compile_options, is_within, terms


def quantize(
    graph: Graph | Source,
    scheme: str,
    calibration: Iterable[Mapping[str, object]] | None = None,
    keep: str | Iterable[str] = (),
    *,
    block_size: int | None = None,
    full_range: bool = False,
    threads: int | None = None,
    progress: bool = True,
) -> Graph:
    """Store the weights of products, convolutions and embeddings as small integers.

    The result has the same outputs, and runs, saves and compiles like any other graph.

    Args:
        graph: A graph, or anything that `load` takes.
        scheme: "int8", or "int4", which leaves 8 bits to the weights that would lose most.
        calibration: Typical inputs, as a dict for each call. With them, convolutions get 8-bit
            activations and multiply integers. Products do so without any data.
        keep: Patterns for the names of nodes and weights that stay as they are. "*" stands for
            any text and "?" for any character. A pattern that matches nothing is an error.
        block_size: How many weights of a row share a scale: a multiple of 32. The default is 32,
            or for "int8" the whole row, unless the model generates text.
        full_range: Whether weights with a scale for each row or filter use all eight bits. Seven
            are 1.5 times as fast on x86 processors without VNNI.
        threads: The most CPU threads to use, as for `compile`. The result does not depend on it.
        progress: Whether to show a bar, if standard error is a terminal.
    """
    native = as_graph(graph)._native
    quantization = _quantization(
        scheme, calibration, keep, block_size, full_range, threads, progress
    )
    return Graph(quantization.apply(native, terms(None)))


@dataclass(frozen=True, kw_only=True)
class LayerLoss:
    """What one product, convolution or embedding loses."""

    node: str
    op: str
    weight: str
    bits: int
    error: float
    """The relative error in the model's outputs if this layer alone is quantised."""


class Losses:
    """What `check_quantized` found. Printing it lists the outputs and the worst layers."""

    def __init__(self, native: _native._Losses, /) -> None:
        self._errors, self._layers, self._text = native

    @property
    def errors(self) -> dict[str, float]:
        """Each output's relative error, with every layer quantised."""
        return dict(self._errors)

    @property
    def layers(self) -> tuple[LayerLoss, ...]:
        """The layers, from the one that loses most."""
        return tuple(
            LayerLoss(node=node, op=op, weight=weight, bits=bits, error=error)
            for node, op, weight, bits, error in self._layers
        )

    def __repr__(self) -> str:
        return self._text.rstrip()


def check_quantized(
    graph: Graph | Source,
    scheme: str,
    inputs: Mapping[str, object],
    calibration: Iterable[Mapping[str, object]] | None = None,
    keep: str | Iterable[str] = (),
    *,
    block_size: int | None = None,
    full_range: bool = False,
    target: str = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> Losses:
    """Quantise a graph as `quantize` does, and compare the result with the original on `inputs`.

    The layers are ranked by what each does to the outputs, which shows what to `keep`. The model
    runs once for each layer, so small inputs are best.
    """
    native, options = as_graph(graph)._native, compile_options(target, threads, None)
    quantization = _quantization(
        scheme, calibration, keep, block_size, full_range, threads, progress
    )
    return Losses(quantization.check(native, lend(inputs), options, terms(None)))


def _quantization(
    scheme: str,
    calibration: Iterable[Mapping[str, object]] | None,
    keep: str | Iterable[str],
    block_size: int | None,
    full_range: bool,
    threads: int | None,
    progress: bool,
) -> _native.Quantization:
    check_name("the scheme", scheme)
    compile_options("cpu", threads, None)  # It checks the threads.
    if block_size is not None and not is_within(block_size, 0, sys.maxsize):
        raise InputError(f"block_size must be a positive multiple of 32, not {block_size!r}")
    patterns = as_names("keep", keep)
    samples = None if calibration is None else _samples(calibration)
    form = (block_size, bool(full_range))
    return _native.Quantization(scheme, samples, patterns, form, threads, bool(progress))


def _samples(calibration: Iterable[Mapping[str, object]]) -> list[list[_native._Given]]:
    if isinstance(calibration, (Mapping, str, bytes)) or not isinstance(calibration, Iterable):
        raise InputError(
            f"calibration must be an iterable with a dict of inputs for each call, "
            f"not {kind(calibration)}"
        )
    samples = []
    for number, sample in enumerate(calibration, 1):
        try:
            given = lend(sample)
        except InputError as error:
            raise InputError(f"calibration sample {number}: {error}") from error
        # A loader may fill the same arrays again for its next batch.
        samples.append([(name, dtype, shape, x.copy()) for name, dtype, shape, x in given])
    return samples
