"""Operations along time."""

from __future__ import annotations

from .._native import ops as native
from .._var import Operand, Var

__all__ = ["causal_conv1d", "linear_attention", "reverse_sequence"]


def reverse_sequence(x: Operand, lengths: Operand, time_dim: int = 0, batch_dim: int = 1) -> Var:
    """Reverse the first `lengths` steps of each sample, and leave the rest in place."""
    return native.reverse_sequence(x, lengths, time_dim, batch_dim)


def causal_conv1d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    past: Operand | None = None,
    dilation: int = 1,
) -> tuple[Var, Var]:
    """Filter each channel of `[batch, channels, length]` by weights that reach only backwards.

    The weight is `[channels, taps]` or `[channels, 1, taps]`. `past` holds the
    `(taps - 1) * dilation` steps before the first, by default zeros, and the second result is the
    next call's.
    """
    return native.causal_conv1d(x, weight, bias, past=past, dilation=dilation)


def linear_attention(
    query: Operand,
    key: Operand,
    value: Operand,
    num_heads: int,
    *,
    num_key_heads: int | None = None,
    num_value_heads: int | None = None,
    decay: Operand | None = None,
    beta: Operand | None = None,
    past: Operand | None = None,
    scale: float | None = None,
    every_state: bool = False,
) -> tuple[Var, Var]:
    """Attention with a state of a fixed size, over `[batch, length, heads * depth]`.

    The state is `[batch, heads, depth, width]`, and starts as `past` or as zeros. For each head, a
    step does this, where the lines with `decay` and `beta` apply only if those are given:

        state *= exp(decay)  # One for each head, or for each of its rows.
        value = beta * (value - key @ state)
        state += outer(key, value)
        result = scale * query @ state

    It gives the results and the last state, or with `every_state` all of them along axis 1. By
    default the keys have as many heads as the queries, and the values as the keys.
    """
    return native.linear_attention(
        query,
        key,
        value,
        num_heads,
        num_key_heads=num_key_heads,
        num_value_heads=num_value_heads,
        decay=decay,
        beta=beta,
        past=past,
        scale=scale,
        every_state=every_state,
    )
