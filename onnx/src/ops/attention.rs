//! Attention, rotary embeddings and updates of a cache.

use tenfuse_ops::attention::{
    Mask, Scoring, attend_by_heads, join_heads, split_heads, with_past, write_cache,
};
use tenfuse_ops::pad::pad_axis;

use super::prelude::*;

pub fn attention(b: &mut Builder, n: &mut Call) -> Result {
    let mut operands: [Value; 3] = n.operands()?;
    let is_flat = rank(b, operands[0]) == 3;
    for (x, name) in operands.iter_mut().zip(["q_num_heads", "kv_num_heads", "kv_num_heads"]) {
        let heads = n.count(name)?;
        if is_flat {
            *x = split_heads(b, *x, required(name, heads)?)?;
        }
        let [_, own, _, _] = dimensions(b, *x)?;
        if let Some(heads) = heads {
            b.require(Condition::equal(own, heads), "the number of heads is not as declared")?;
        }
    }
    let ([query, key, value], past) = (operands, [n.optional(4), n.optional(5)]);
    let new = b.shape(key)[2].clone();
    let [key, value] = with_past(b, [key, value], past)?;
    n.give(1, key);
    n.give(2, value);
    let ([batch, _, queries, _], keys) = (dimensions(b, query)?, b.shape(key)[2].clone());

    let mut mask = Mask::new(b.dtype(query));
    let mut first = b.size_value(&(&keys - new), DType::I64)?;
    let lengths = n.optional(6);
    if let Some(lengths) = lengths {
        ensure!(past[0].is_none(), Model, "nonpad_kv_seqlen cannot be combined with past keys");
        let lengths = b.conform(lengths, &[batch], "there is not one length per sample")?;
        let lengths = b.along(lengths, 0, 4)?;
        first = ops::with_size(b, BinaryOp::Sub, lengths, &queries)?;
        mask.limit(b, lengths, &keys, f64::NEG_INFINITY)?;
    }
    let mut reach = [None; 2];
    for (reach, name) in reach.iter_mut().zip(["left_window_size", "right_window_size"]) {
        *reach = n.int(name)?.filter(|&size| size != -1);
        ensure!(reach.is_none_or(|size| size >= 0), Model, "{name} is less than -1");
    }
    if n.flag("is_causal", false)? {
        reach[1] = Some(0);
    }
    mask.band(b, first, [&queries, &keys], reach)?;
    // A band that is open to the left always holds the first key.
    mask.may_hide_all = lengths.is_some() || reach[0].is_some();
    if let Some(mut given) = n.optional(3) {
        // From opset 24 a short mask hides the keys beyond it, where before it had to broadcast.
        if let Some(last) = rank(b, given).checked_sub(1).filter(|_| n.opset >= 24) {
            let missing = &keys - &b.shape(given)[last];
            b.require(Condition::at_most(0, &missing), "the mask is longer than the keys")?;
            let hidden = if b.dtype(given) == DType::Bool { 0.0 } else { f64::NEG_INFINITY };
            given = pad_axis(b, given, last, (Size::ZERO, missing), hidden)?;
        }
        mask.add(b, given)?;
    }

    let stage = n.int("qk_matmul_output_mode")?.unwrap_or(0);
    ensure!((0..4).contains(&stage), Model, "qk_matmul_output_mode cannot be {stage}");
    let scoring = Scoring {
        scale: n.optional_float("scale")?.map(f64::from),
        cap: n.float("softcap", 0.0)?,
        precise: n.int("softmax_precision")?.map(tensor::dtype).transpose()? == Some(DType::F64),
        reported: n.wants(3).then_some(stage as usize),
        ..Scoring::default()
    };
    let (result, scores) = attend_by_heads(b, [query, key, value], &mask, &scoring)?;
    scores.into_iter().for_each(|scores| n.give(3, scores));
    if is_flat { join_heads(b, result) } else { Ok(result) }
}

/// Rotates `[batch, heads, length, depth]` by tables that broadcast to `[batch, length, width / 2]`.
pub fn rotate(
    b: &mut Builder,
    x: Value,
    tables: [Value; 2],
    width: &Size,
    interleaved: bool,
) -> Result {
    let ([batch, _, length, _], half) = (dimensions(b, x)?, width.floor_div(2));
    let [cos, sin] = tables.map(|table| {
        let table = b.broadcast_to(table, &[batch.clone(), length.clone(), half.clone()])?;
        ops::with_axis(b, table, 1)
    });
    ops::encoding::rotate(b, x, [cos?, sin?], width, interleaved)
}

pub fn rotary_embedding(b: &mut Builder, n: &mut Call) -> Result {
    let [mut x, mut cos, mut sin] = n.operands()?;
    let (is_flat, heads) = (rank(b, x) == 3, n.count_or_zero("num_heads")?);
    if is_flat {
        x = split_heads(b, x, required("num_heads", heads)?)?;
    }
    if let Some(positions) = n.optional(3) {
        (cos, sin) = (b.take(cos, positions, 0)?, b.take(sin, positions, 0)?);
    }
    let [.., depth] = dimensions::<4>(b, x)?;
    let width = n.count_or_zero("rotary_embedding_dim")?.map_or(depth, Size::from);
    let turned = rotate(b, x, [cos, sin], &width, n.flag("interleaved", false)?)?;
    if is_flat { join_heads(b, turned) } else { Ok(turned) }
}

pub fn tensor_scatter(b: &mut Builder, n: &mut Call) -> Result {
    let [cache, update] = n.operands()?;
    let axis = n.axis(-2, rank(b, cache))?;
    ensure!(axis > 0, Model, "the axis cannot be that of the batch");
    let starts = n.optional(2).map_or_else(|| zeros(b, DType::I64, &[]), Ok)?;
    let wraps = n.choice("mode", &[("linear", false), ("circular", true)])?;
    write_cache(b, [cache, update, starts], axis, wraps)
}
