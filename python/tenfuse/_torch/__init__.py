"""PyTorch as a front end. It is imported only when one of these modules is used."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

from .._errors import InputError, UnsupportedError
from .._graph import Graph, load


def from_torch(module: Any, example_inputs: Any, dynamic_shapes: Any = None) -> Graph:
    """Export a `torch.nn.Module` and open the result, as `load` opens a `.pt2` file.

    The graph has copies of the weights, under their names in the module.

    Args:
        module: The module, in the mode that it should run in.
        example_inputs: A tensor, a tuple of positional arguments, or a dict of keyword arguments.
        dynamic_shapes: The sizes that vary, as `torch.export.export` takes them.
    """
    try:
        from torch import export, nn
    except ImportError as error:
        raise UnsupportedError("from_torch needs PyTorch: pip install torch") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"the module must be a torch.nn.Module, not {type(module).__name__}")
    if isinstance(example_inputs, Mapping):
        args, kwargs = (), dict(example_inputs)
    else:
        several = isinstance(example_inputs, (tuple, list))
        args, kwargs = tuple(example_inputs) if several else (example_inputs,), {}
    program = export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    program.example_inputs = None  # They would be pickled, and are never read.
    archive = io.BytesIO()
    export.save(program, archive)
    return load(archive.getvalue())
