//! The operators of ONNX Runtime's own domain that published transformers use.

use tenfuse_ops::attention::{
    Mask, Scoring, attend_by_heads, follow_beams, join_heads, replace_hidden, split_heads,
    with_past, write_cache,
};
use tenfuse_ops::encoding::{by_stream, counted_from};

use super::attention::rotate;
use super::prelude::*;

/// Consecutive parts of the last axis.
pub fn thirds(b: &mut Builder, x: Value, widths: [Size; 3]) -> Result<[Value; 3]> {
    let parts = ops::view::split(b, x, 2, &widths).map_err(|e| e.at("queries, keys and values"))?;
    Ok([parts[0], parts[1], parts[2]])
}

pub fn gelu(b: &mut Builder, n: &mut Call, composite: Composite) -> Result {
    let x = plus(b, n.operand(0)?, n.optional(1))?;
    b.composite(composite, &[x])
}

pub fn skip_norm(b: &mut Builder, n: &mut Call, centres: bool) -> Result {
    let [x, skip, scale] = n.operands()?;
    let sum = plus(b, x, Some(skip))?;
    let sum = plus(b, sum, n.optional(if centres { 4 } else { 3 }))?;
    n.give(3, sum);
    let axes = vec![ops::axis(-1, rank(b, x))?];
    let epsilon = Real(n.float("epsilon", 1e-12)?);
    if n.wants(1) || n.wants(2) {
        let wide = b.cast(sum, b.dtype(sum).computed())?;
        let [mean, factor] = if centres {
            ops::normalize::statistics(b, wide, &axes, epsilon.0)?
        } else {
            let factor = ops::normalize::reciprocal_rms(b, wide, &axes, epsilon.0)?;
            let shape = b.shape(factor).to_vec();
            [zeros(b, DType::F32, &shape)?, factor]
        };
        n.give(1, b.cast(mean, DType::F32)?);
        n.give(2, b.cast(factor, DType::F32)?);
    }
    if !centres {
        return b.composite(Composite::RmsNorm(axes, epsilon), &[sum, scale]);
    }
    let operands: Vec<Value> = [sum, scale].into_iter().chain(n.optional(3)).collect();
    b.composite(Composite::LayerNorm(axes, epsilon), &operands)
}

/// Rotates by the rows of the tables at `[batch, length]` positions.
pub fn rotate_at(
    b: &mut Builder,
    x: Value,
    [cos, sin, positions]: [Value; 3],
    width: Option<usize>,
    interleaved: bool,
) -> Result {
    let [_, half] = dimensions(b, cos)?;
    let width = width.map_or(half * 2, Size::from);
    let [cos, sin] = [cos, sin].map(|table| {
        // ONNX Runtime reads a table that is wider than the rotation as if it had shorter rows.
        let ([rows, own], used) = (dimensions(b, table)?, width.floor_div(2));
        let mut table = table;
        if own != used {
            table = ops::flat(b, table)?;
            table = b.slice(table, 0, Span::new(0, &rows * &used))?;
            table = b.reshape(table, &[rows, used])?;
        }
        b.take(table, positions, 0)
    });
    rotate(b, x, [cos?, sin?], &width, interleaved)
}

/// `x` in heads. If it is flat and their number is left out, each is as wide as a table's rotation.
fn in_heads(b: &mut Builder, n: &mut Call, [x, table]: [Value; 2], width: Option<usize>) -> Result {
    let heads = n.count_or_zero("num_heads")?;
    if rank(b, x) != 3 {
        return Ok(x);
    }
    let [_, half] = dimensions(b, table)?;
    let implied = b.shape(x)[2].exact_div(&(half * 2).maximum(1)).and_then(|x| x.as_usize());
    let implied = implied.filter(|&heads| heads > 0 && width.is_none());
    split_heads(b, x, required("num_heads", heads.or(implied))?)
}

/// Each token has a position in time, height and width, and each of those turns some frequencies.
pub fn rotary_by_stream(b: &mut Builder, n: &mut Call) -> Result {
    let ([given, positions, cos, sin], width) =
        (n.operands()?, n.count_or_zero("rotary_embedding_dim")?);
    // This changes nothing in ONNX Runtime.
    n.int("is_packed_batching")?;
    let x = in_heads(b, n, [given, cos], width)?;
    let [batch, _, length, depth] = dimensions(b, x)?;
    let positions =
        b.conform(positions, &[3.into(), batch, length], "each token needs 3 positions")?;
    let counts = required("mrope_section", n.ints("mrope_section")?)?;
    let counts: Option<Vec<_>> =
        counts.iter().map(|&x| u16::try_from(x).ok().map(usize::from)).collect();
    let Some(&[t, h, w]) = counts.as_deref() else {
        bail!(Model, "mrope_section must be 3 counts")
    };
    let width = width.map_or(depth, Size::from);
    b.require(
        Condition::equal(&width, 2 * (t + h + w)),
        "mrope_section does not fill the rotation",
    )?;
    let (layout, scale) = (n.int("mrope_layout")?.unwrap_or(0), n.float("scale", 1.0)?);
    ensure!(matches!(layout, 0 | 1), Model, "mrope_layout cannot be {layout}");
    let [cos, sin] = [cos, sin].map(|table| {
        dimensions::<2>(b, table)?;
        let waves = b.take(table, positions, 0)?;
        by_stream(b, waves, [t, h, w], layout == 1).and_then(|waves| scaled(b, waves, scale))
    });
    let turned = rotate(b, x, [cos?, sin?], &width, n.is_one("interleaved")?)?;
    if rank(b, given) == 3 { join_heads(b, turned) } else { Ok(turned) }
}

pub fn rotary_embedding(b: &mut Builder, n: &mut Call) -> Result {
    let [mut x, positions, cos, sin] = n.operands()?;
    // Neither changes ONNX Runtime's result.
    n.int("is_packed_batching")?;
    n.optional_float("scale")?;
    let (is_flat, width) = (rank(b, x) == 3, n.count_or_zero("rotary_embedding_dim")?);
    x = in_heads(b, n, [x, cos], width)?;
    let ([_, _, length, _], mut positions) = (dimensions(b, x)?, as_indices(b, positions)?);
    if rank(b, positions) < 2 || b[positions].ty.count() == 1 {
        let start = single(b, positions)?;
        positions = counted_from(b, start, &length)?;
    }
    let turned = rotate_at(b, x, [cos, sin, positions], width, n.is_one("interleaved")?)?;
    if is_flat { join_heads(b, turned) } else { Ok(turned) }
}

pub fn scoring(n: &mut Call) -> Result<Scoring> {
    let scale = n.optional_float("scale")?.filter(|&scale| scale != 0.0).map(f64::from);
    Ok(Scoring { scale, ..Scoring::default() })
}

/// What Attention and MultiHeadAttention share, from the heads on. `new` keys are not from the past.
fn attend_padded(
    b: &mut Builder,
    n: &mut Call,
    operands: [Value; 3],
    new: &Size,
    [padding, bias]: [Option<Value>; 2],
) -> Result {
    let ([batch, _, queries, _], keys) =
        (dimensions(b, operands[0])?, b.shape(operands[1])[2].clone());
    let (mut mask, penalty) =
        (Mask::new(b.dtype(operands[0])), n.float("mask_filter_value", -1e4)?);
    if let Some(padding) = padding {
        match rank(b, padding) {
            1 => {
                // Lengths may be followed by starts, or by two lists of offsets that repeat them.
                let len = b.shape(padding)[0].clone();
                let misfit = (&len - &batch) * (&len - &batch * 2) * (&len - &batch * 3 - 2);
                b.require(Condition::equal(misfit, 0), "the mask does not fit the batch")?;
                mask.limit_both_ends(b, padding, [&batch, &keys], penalty)?;
            }
            rank @ (2 | 3) => {
                let mut shape = b.shape(padding).to_vec();
                shape.splice(1..1, vec![Size::ONE; 4 - rank]);
                let padding = b.reshape(padding, &shape)?;
                mask.penalise(b, padding, penalty)?;
            }
            rank => bail!(Unsupported, "a mask of rank {rank} is not supported"),
        }
    }
    if n.is_one("unidirectional")? {
        mask.causal_until_last(b, &(&keys - new), [&queries, &keys])?;
    }
    bias.into_iter().try_for_each(|bias| mask.add(b, bias))?;
    let scoring = Scoring { reported: n.wants(3).then_some(2), ..scoring(n)? };
    let (result, scores) = attend_by_heads(b, operands, &mask, &scoring)?;
    if let Some(scores) = scores {
        n.give(3, replace_hidden(b, scores, f32::MIN.into())?);
    }
    join_heads(b, result)
}

pub fn attention(b: &mut Builder, n: &mut Call) -> Result {
    n.unused(&[("do_rotary", 0)])?;
    n.int("rotary_embedding_dim")?;
    let shares = n.flag("past_present_share_buffer", false)? && n.optional(4).is_some();
    ensure!(!shares, Unsupported, "past_present_share_buffer is not supported");
    let (heads, [x, weights]) = (n.required_count("num_heads")?, n.operands()?);
    let projected = b.matmul(x, weights)?;
    let projected = plus(b, projected, n.optional(2))?;
    let [_, length, whole] = dimensions(b, projected)?;
    let width = |width| positive("qkv_hidden_sizes", width).map(Size::from);
    let widths = match n.ints("qkv_hidden_sizes")?.as_deref() {
        None => [(); 3].map(|()| whole.floor_div(3)),
        Some(&[query, key, value]) => [width(query)?, width(key)?, width(value)?],
        Some(_) => bail!(Model, "qkv_hidden_sizes must have 3 entries"),
    };
    let [query, key, value] = thirds(b, projected, widths)?.map(|x| split_heads(b, x, heads));
    let past = [0, 1].map(|half| {
        let half = n.optional(4).map(|past| b.slice(past, 0, Span::new(half, 1))).transpose()?;
        half.map(|half| without_axes(b, half, &[0])).transpose()
    });
    let [past_keys, past_values] = past;
    let [key, value] = with_past(b, [key?, value?], [past_keys?, past_values?])?;
    if n.wants(1) {
        n.give(1, stack(b, &[key, value], 0)?);
    }
    let masks = [n.optional(3), n.optional(5)];
    attend_padded(b, n, [query?, key, value], &length, masks)
}

pub fn multi_head_attention(b: &mut Builder, n: &mut Call) -> Result {
    let heads = n.required_count("num_heads")?;
    ensure!(n.optional(2).is_some(), Unsupported, "packed keys and values are not supported");
    let (mut operands, mut start): ([Value; 3], _) = (n.operands()?, Size::ZERO);
    for (index, x) in operands.iter_mut().enumerate() {
        // Keys and values that come in heads are from a cache, and have had their bias.
        if index == 0 || rank(b, *x) != 4 {
            let [_, _, width] = dimensions(b, *x)?;
            let bias = n.optional(3).map(|all| b.slice(all, 0, Span::new(&start, &width)));
            *x = plus(b, *x, bias.transpose()?)?;
            (*x, start) = (split_heads(b, *x, heads)?, start + width);
        }
    }
    let ([query, key, value], new) = (operands, b.shape(operands[1])[2].clone());
    let (mut cache, past) = ([key, value], [n.optional(6), n.optional(7)]);
    // Only a cache with spare room is shared between beams. Others are reordered by the caller.
    let origins = n.optional(9);
    if let ([Some(keys), Some(values)], Some(_)) = (past, n.optional(8)) {
        // The cache has spare room, after this many keys.
        let held = n.size(b, 8)?;
        let start = b.size_value(&held, DType::I64)?;
        for (index, (x, past)) in cache.iter_mut().zip([keys, values]).enumerate() {
            let whole = write_cache(b, [past, *x, start], 2, false)?;
            n.give(1 + index, whole);
            *x = b.slice(whole, 2, Span::new(0, &held + &new))?;
            if let Some(origins) = origins {
                *x = follow_beams(b, *x, origins, &held)?;
            }
        }
    } else {
        cache = with_past(b, cache, past)?;
        n.give(1, cache[0]);
        n.give(2, cache[1]);
    }
    let [key, value] = cache;
    let masks = [n.optional(4), n.optional(5)];
    attend_padded(b, n, [query, key, value], &new, masks)
}

/// MultiHeadAttention with its operands in another order.
pub fn decoder_attention(b: &mut Builder, n: &mut Call) -> Result {
    // The operands and the results that are there say all that these do.
    n.int("past_present_share_buffer")?;
    n.int("output_qk")?;
    n.optional(8);
    let operands = [0, 1, 2, 10, 3, 4, 5, 6, 7, 9].map(|index| n.optional(index));
    n.restate(&operands)?;
    multi_head_attention(b, n)
}

/// The sum of BERT's embeddings, normalised. Its second result is the length of each sample's mask.
pub fn embed_and_normalize(b: &mut Builder, n: &mut Call) -> Result {
    let tokens = n.operand(0)?;
    let [batch, length] = dimensions(b, tokens)?;
    let positions = n.optional(8).map_or_else(|| ops::iota(b, length), Ok)?;
    let (words, places) = (b.take(n.operand(2)?, tokens, 0)?, b.take(n.operand(3)?, positions, 0)?);
    let segments = n.optional(1).map(|at| b.take(n.operand(4)?, at, 0)).transpose()?;
    let sum = ops::combined(b, BinaryOp::Add, &[&[words, places], segments.as_slice()].concat())?;
    // This says only whether the model reads the lengths.
    n.int("mask_index_type")?;
    let lengths = match n.optional(7) {
        Some(mask) => ops::attention::lengths_of(b, mask)?,
        None => zeros(b, DType::I32, &[batch])?,
    };
    n.give(1, lengths);
    n.give(2, sum);
    let norm = Composite::LayerNorm(vec![2], Real(n.float("epsilon", 1e-12)?));
    b.composite(norm, &[sum, n.operand(5)?, n.operand(6)?])
}
