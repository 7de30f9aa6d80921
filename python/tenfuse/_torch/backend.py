"""The `torch.compile` back end, which PyTorch finds through the package's entry point."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule

from .. import _native
from .._errors import InputError, UnsupportedError
from .serialize import target_name
from .split import Roles, Split

_DEFAULTS = {"freeze": False, "fallback": True, "tune": False}
_SEEN = "tenfuse.seen"
_warned: set[str] = set()


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile a graph that Dynamo has captured. docs/pytorch.md describes the options."""
    if mode not in (None, "default"):
        raise InputError(f"tenfuse has no mode {mode!r}; it has the options {list(_DEFAULTS)}")
    for name, value in (options or {}).items():
        if name not in _DEFAULTS or not isinstance(value, bool):
            raise InputError(
                f"tenfuse's options are the bools {list(_DEFAULTS)}, not {name}={value!r}"
            )
    chosen = _DEFAULTS | dict(options or {})
    freeze, fallback, tune = (bool(chosen[name]) for name in ("freeze", "fallback", "tune"))
    compiler = partial(_compile, freeze=freeze, fallback=fallback, tune=tune)
    compiled: Callable[..., Any] = aot_autograd(
        inference_compiler=partial(compiler, kind="inference"),
        fw_compiler=partial(compiler, kind="forward"),
        bw_compiler=partial(compiler, kind="backward"),
        partition_fn=_partition,
        decompositions=_decompositions(),
    )(module, example_inputs)
    return compiled


@cache
def _decompositions() -> dict[Any, Any]:
    """PyTorch's own ways to write the operators that the importer lacks in simpler ones."""
    table = {**decomposition_table, **core_aten_decompositions()}
    return {
        op: function
        for op, function in table.items()
        if op.namespace == "aten" and not _native.aten_knows(target_name(op))
    }


def _partition(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    """Chooses what the forward pass saves. Our attention's backward pass needs neither result."""
    target = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    for node in joint.graph.find_nodes(op="call_function", target=target):
        if all(x.meta["val"].device.type == "cpu" for x in node.all_input_nodes[:4]):
            node.args = (*node.args[:4], None, None, *node.args[6:])
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **settings)
    forward.meta[_SEEN] = settings["num_fwd_outputs"]
    return forward, backward


def _unchanging(example_inputs: Sequence[Any], kind: str) -> list[int]:
    """The positions of the weights that neither the graph nor an optimiser changes."""
    about = TracingContext.get().fw_metadata
    return [
        at
        for at in about.static_input_indices
        if isinstance(example_inputs[at], torch.Tensor)
        and all(isinstance(size, int) for size in example_inputs[at].shape)
        and not about.input_info[at].mutates_data
        and (kind == "inference" or not about.input_info[at].requires_grad)
    ]


def _compile(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    kind: str,
    freeze: bool,
    fallback: bool,
    tune: bool,
) -> Any:
    frozen = _unchanging(example_inputs, kind) if freeze and kind != "backward" else []
    seen = module.meta.get(_SEEN) if kind == "forward" else None
    split = Split(module, Roles(frozen=frozen, seen=seen, is_backward=kind == "backward"), tune)
    if split.refused and not fallback:
        listed = ", ".join(f"{name} ({reason})" for name, reason in split.refused.items())
        raise UnsupportedError(f"tenfuse cannot compile {listed}, and the fallback is off")
    for name, reason in split.refused.items():
        if name not in _warned:
            _warned.add(name)
            warnings.warn(f"tenfuse leaves {name} to PyTorch: {reason}", stacklevel=1)
    return make_boxed_func(split.module().forward)
