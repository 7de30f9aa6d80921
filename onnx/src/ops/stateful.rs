//! Operators that carry a state along an axis, other than the recurrent networks.

use tenfuse_ops::stateful::LinearAttention;

use super::prelude::*;

pub fn causal_conv(b: &mut Builder, n: &mut Call) -> Result {
    let (x, past) = (n.operand(0)?, n.optional(3));
    filter(b, n, x, past).map(|results| n.give_all(&results))
}

/// ONNX Runtime's form, whose channels may be any number of axes after that of time.
pub fn causal_conv_in_any_layout(b: &mut Builder, n: &mut Call) -> Result {
    n.unused(&[
        ("ndim", 1),
        ("state_window", 0),
        ("state_length", 0),
        ("state_channels_last", -1),
        ("state_update_capacity", 0),
        ("input_channels", 0),
        ("input_channel_offset", 0),
    ])?;
    if !n.flag("channels_last", false)? {
        return causal_conv(b, n);
    }
    let channels_first = |b: &mut Builder, x: Value| {
        let [batch, length, channels @ ..] = b.shape(x) else {
            bail!(Model, "{} has no axis of time", b[x].ty)
        };
        let x = b.reshape(x, &[batch.clone(), length.clone(), channels.iter().product()])?;
        b.transpose(x)
    };
    let given = n.operand(0)?;
    let past = n.optional(3).map(|past| channels_first(b, past)).transpose()?;
    let x = channels_first(b, given)?;
    let [y, present] = filter(b, n, x, past)?.map(|y| {
        let y = b.transpose(y)?;
        b.reshape(y, &[&b.shape(y)[..2], &b.shape(given)[2..]].concat())
    });
    Ok(n.give_all(&[y?, present?]))
}

/// The result and the next state of a causal convolution, with channels first.
fn filter(b: &mut Builder, n: &mut Call, x: Value, past: Option<Value>) -> Result<[Value; 2]> {
    let (operands, dilation) = ([x, n.operand(1)?], n.count("dilation")?.unwrap_or(1));
    let gated = n.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let [y, present] = ops::stateful::causal_conv(b, operands, [n.optional(2), past], dilation)?;
    let y = if gated { ops::activation::swish(b, y, 1.0)? } else { y };
    Ok([b.cast(y, b.dtype(x))?, present])
}

pub fn linear_attention(b: &mut Builder, n: &mut Call) -> Result {
    let (queries, keys) = (n.required_count("q_num_heads")?, n.required_count("kv_num_heads")?);
    let values = n.count_or_zero("v_num_heads")?.unwrap_or(keys);
    attend_linearly(b, n, [queries, keys, values])
}

/// ONNX Runtime's form, in which the keys have as many heads as the queries' depth implies.
pub fn linear_attention_by_widths(b: &mut Builder, n: &mut Call) -> Result {
    n.unused(&[("state_window", 0)])?;
    let (queries, values) = (n.required_count("q_num_heads")?, n.required_count("kv_num_heads")?);
    let [query, key] = n.operands()?.map(|x| dimensions(b, x).map(|[_, _, width]| width));
    let keys = (key? * queries).exact_div(&query?.maximum(1)).and_then(|heads| heads.as_usize());
    // A rule that has no use for the decay or the rate may still be given them.
    n.optional(4);
    n.optional(5);
    attend_linearly(b, n, [queries, keys.filter(|&heads| heads > 0).unwrap_or(values), values])
}

fn attend_linearly(b: &mut Builder, n: &mut Call, heads: [usize; 3]) -> Result {
    let rules = [
        ("gated_delta", (true, true)),
        ("linear", (false, false)),
        ("gated", (true, false)),
        ("delta", (false, true)),
    ];
    let (decays, corrects) = n.choice("update_rule", &rules)?;
    // This is a hint for a schedule, with no effect on the result.
    n.int("chunk_size")?;
    let attention = LinearAttention {
        heads,
        decay: decays.then(|| n.operand(4)).transpose()?,
        rate: corrects.then(|| n.operand(5)).transpose()?,
        past: n.optional(3),
        scale: Some(n.float("scale", 0.0)?).filter(|&scale| scale != 0.0),
        keeps_states: n.wants(2),
    };
    let results = attention.apply(b, n.operands()?)?;
    Ok(n.give_all(&results))
}
