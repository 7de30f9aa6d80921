//! Operators that carry a state along an axis, other than the recurrent networks.

use tenfuse_ops::stateful::LinearAttention;

use super::prelude::*;

pub fn causal_conv(b: &mut Builder, n: &mut Call) -> Result {
    let (operands @ [x, _], dilation) = (n.operands()?, n.count("dilation")?.unwrap_or(1));
    let gated = n.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let [y, present] =
        ops::stateful::causal_conv(b, operands, [n.optional(2), n.optional(3)], dilation)?;
    n.give(1, present);
    let y = if gated { ops::activation::swish(b, y, 1.0)? } else { y };
    b.cast(y, b.dtype(x))
}

pub fn linear_attention(b: &mut Builder, n: &mut Call) -> Result {
    let rules = [
        ("gated_delta", (true, true)),
        ("linear", (false, false)),
        ("gated", (true, false)),
        ("delta", (false, true)),
    ];
    let (decays, corrects) = n.choice("update_rule", &rules)?;
    // This is a hint for a schedule, with no effect on the result.
    n.int("chunk_size")?;
    let query_heads = n.required_count("q_num_heads")?;
    let key_heads = n.required_count("kv_num_heads")?;
    let heads = n.count_or_zero("v_num_heads")?.unwrap_or(key_heads);
    let attention = LinearAttention {
        heads: [query_heads, key_heads, heads],
        decay: decays.then(|| n.operand(4)).transpose()?,
        rate: corrects.then(|| n.operand(5)).transpose()?,
        past: n.optional(3),
        scale: Some(n.float("scale", 0.0)?).filter(|&scale| scale != 0.0),
        keeps_states: n.wants(2),
    };
    let results = attention.apply(b, n.operands()?)?;
    Ok(n.give_all(&results))
}
