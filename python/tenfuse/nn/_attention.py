"""Attention layers.

Each gives its result and a cache: the keys and the values, as `[batch, heads, length, depth]`, with
the new ones after those that `past` held.
"""

from __future__ import annotations

from .. import ops
from .._errors import UnsupportedError
from .._native import layers
from .._native import ops as native
from .._var import Operand, Parameter, Var
from ._layers import Linear, initialize
from ._module import Module

__all__ = ["GroupedQueryAttention", "MultiheadAttention"]


class MultiheadAttention(Module):
    """PyTorch's multi-head attention. It gives the cache in place of the attention weights.

    Tensors are `[length, batch, embed_dim]`, or with `batch_first` `[batch, length, embed_dim]`.
    """

    in_proj_weight: Parameter
    in_proj_bias: Parameter | None = None
    out_proj: Linear

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        batch_first: bool = False,
    ) -> None:
        initialize(self, layers.MultiheadAttention(embed_dim, num_heads, bias))
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.dropout, self.batch_first = dropout, batch_first

    def forward(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        key_padding_mask: Operand | None = None,
        *,
        need_weights: bool = False,
        attn_mask: Operand | None = None,
        is_causal: bool = False,
        past: tuple[Operand, Operand] | None = None,
    ) -> tuple[Var, tuple[Var, Var]]:
        """As in PyTorch's module, a bool mask is true where a query may *not* look."""
        if need_weights:
            raise UnsupportedError("attention does not keep its weights; leave out need_weights")
        if not self.batch_first:
            query, key, value = (ops.transpose(x, 0, 1) for x in (query, key, value))
        layer = self.in_proj_weight, self.in_proj_bias, self.num_heads, self.dropout
        result, keys, values = native.MultiheadAttention(
            query,
            key,
            value,
            *layer,
            key_padding_mask=key_padding_mask,
            attn_mask=attn_mask,
            is_causal=is_causal,
            past=past,
        )
        result = self.out_proj(result)
        return result if self.batch_first else ops.transpose(result, 0, 1), (keys, values)


class GroupedQueryAttention(Module):
    """Self-attention on `[batch, length, embed_dim]`, in which heads share their keys and values.

    The parameters are named as in Llama's checkpoints, and `rotary_base` turns on its rotary
    embedding.
    """

    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    o_proj: Linear

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_kv_heads: int,
        *,
        head_dim: int | None = None,
        bias: bool = False,
        dropout: float = 0.0,
        rotary_base: float | None = None,
    ) -> None:
        depth = embed_dim // max(num_heads, 1) if head_dim is None else head_dim
        initialize(
            self, layers.GroupedQueryAttention(embed_dim, num_heads, num_kv_heads, depth, bias)
        )
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, depth
        self.dropout, self.rotary_base = dropout, rotary_base

    def forward(
        self,
        x: Operand,
        *,
        attn_mask: Operand | None = None,
        is_causal: bool = False,
        past: tuple[Operand, Operand] | None = None,
        positions: Operand | None = None,
    ) -> tuple[Var, tuple[Var, Var]]:
        """The options are those of `ops.multi_head_attention`."""
        result, cache = ops.multi_head_attention(
            self.q_proj(x),
            self.k_proj(x),
            self.v_proj(x),
            self.num_heads,
            attn_mask=attn_mask,
            dropout_p=self.dropout,
            is_causal=is_causal,
            past=past,
            rotary_base=self.rotary_base,
            positions=positions,
        )
        return self.o_proj(result), cache
