//! The operators of ONNX Runtime's own domain that published transformers use.

use tenfuse_ir::graph::{BlockMatrix, BlockSpec};
use tenfuse_ops::attention::{
    Mask, Scoring, attend_by_heads, extend_cache, first_new, join_heads, split_heads, with_past,
};
use tenfuse_ops::bits::packed_zeros;
use tenfuse_ops::encoding::counted_from;

use super::attention::rotate;
use super::prelude::*;

/// Consecutive parts of the last axis.
fn thirds(b: &mut Builder, x: Value, widths: [Size; 3]) -> Result<[Value; 3]> {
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
    if !centres {
        return b.composite(Composite::RmsNorm(axes, epsilon), &[sum, scale]);
    }
    let operands: Vec<Value> = [sum, scale].into_iter().chain(n.optional(3)).collect();
    b.composite(Composite::LayerNorm(axes, epsilon), &operands)
}

/// A product with weights that are packed into bytes, with a scale for each block of a column.
pub fn matmul_n_bits(b: &mut Builder, n: &mut Call) -> Result {
    let [x, packed, scales] = n.operands()?;
    let [depth, columns, block] = ["K", "N", "block_size"].map(|name| n.required_count(name));
    let (depth, columns, block, bits) = (depth?, columns?, block?, n.count("bits")?.unwrap_or(4));
    ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "weights of {bits} bits are not supported");
    ensure!(b.dtype(packed) == DType::U8, Model, "{} are not packed weights", b[packed].ty);
    let dtype = b.dtype(x);
    ensure!(dtype.computed() == DType::F32, Model, "the input cannot be {dtype}");
    // The level is the least precision that the input may have. Only 8 bits are faster than f32.
    let level = n.int("accuracy_level")?.unwrap_or(0);
    ensure!((0..=4).contains(&level), Model, "accuracy_level is {level}, and not from 0 to 4");
    n.unused(&[("weight_prepacked", 0)])?;
    let (spec, blocks) = (BlockSpec::new(bits, block).rounding(level == 4), depth.div_ceil(block));
    let by_column = |b: &mut Builder, x, len: Size| b.reshape(x, &[columns.into(), len]);
    let zero = n.optional(3).map(|zero| match b.dtype(zero) {
        DType::U8 => packed_zeros(b, zero, bits, [columns, blocks]),
        _ => by_column(b, zero, blocks.into()),
    });
    let zero = zero.transpose()?;
    let codes = by_column(b, packed, Size::from(blocks) * block.div_ceil(8 / bits))?;
    let scale = by_column(b, scales, blocks.into())?;
    let product = BlockMatrix { spec, depth, codes, scale, zero }.product(b, x)?;
    plus(b, product, n.optional(5))
}

/// Rotates by the rows of the tables at `[batch, length]` positions.
fn rotate_at(
    b: &mut Builder,
    x: Value,
    [cos, sin, positions]: [Value; 3],
    width: Option<usize>,
    interleaved: bool,
) -> Result {
    let [_, half] = dimensions(b, cos)?;
    let width = width.map_or(half * 2, Size::from);
    let [cos, sin] = [cos, sin].map(|table| {
        let table = b.slice(table, 1, Span::new(0, width.floor_div(2)))?;
        b.take(table, positions, 0)
    });
    rotate(b, x, [cos?, sin?], &width, interleaved)
}

pub fn rotary_embedding(b: &mut Builder, n: &mut Call) -> Result {
    let [mut x, positions, cos, sin] = n.operands()?;
    n.unused(&[("is_packed_batching", 0)])?;
    ensure!(n.float("scale", 1.0)? == 1.0, Unsupported, "a scale is not supported");
    let (heads, width) = (n.count_or_zero("num_heads")?, n.count_or_zero("rotary_embedding_dim")?);
    let is_flat = rank(b, x) == 3;
    if is_flat {
        let [_, half] = dimensions(b, cos)?;
        let implied = b.shape(x)[2].exact_div(&(half * 2).maximum(1)).and_then(|x| x.as_usize());
        let implied = implied.filter(|&heads| heads > 0 && width.is_none());
        x = split_heads(b, x, required("num_heads", heads.or(implied))?)?;
    }
    let ([_, _, length, _], mut positions) = (dimensions(b, x)?, as_indices(b, positions)?);
    if rank(b, positions) < 2 || b[positions].ty.count() == 1 {
        let start = single(b, positions)?;
        positions = counted_from(b, start, &length)?;
    }
    let turned = rotate_at(b, x, [cos, sin, positions], width, n.flag("interleaved", false)?)?;
    if is_flat { join_heads(b, turned) } else { Ok(turned) }
}

fn scoring(n: &mut Call) -> Result<Scoring> {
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
                let lengths =
                    b.conform(padding, &[batch], "only a mask of lengths is supported")?;
                let lengths = b.along(lengths, 0, 4)?;
                mask.limit(b, lengths, &keys, penalty)?;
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
    if n.flag("unidirectional", false)? {
        b.require(Condition::equal(&queries, new), "causal attention needs a key for each query")?;
        let first = b.size_value(&(&keys - new), DType::I64)?;
        mask.band(b, first, [&queries, &keys], [None, Some(0)])?;
    }
    bias.into_iter().try_for_each(|bias| mask.add(b, bias))?;
    let (result, _) = attend_by_heads(b, operands, &mask, &scoring(n)?)?;
    join_heads(b, result)
}

pub fn attention(b: &mut Builder, n: &mut Call) -> Result {
    n.unused(&[("do_rotary", 0), ("past_present_share_buffer", 0), ("rotary_embedding_dim", 0)])?;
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
    let [key, value] = with_past(b, [key, value], [n.optional(6), n.optional(7)])?;
    n.give(1, key);
    n.give(2, value);
    let masks = [n.optional(4), n.optional(5)];
    attend_padded(b, n, [query, key, value], &new, masks)
}

/// Each sample's cache is filled from the start, and has its own length.
pub fn group_query_attention(b: &mut Builder, n: &mut Call) -> Result {
    n.unused(&[
        ("causal", 1),
        ("qk_output", 0),
        ("kv_cache_bit_width", 0),
        ("sliding_window_cache", 0),
    ])?;
    let smooth = n.int("smooth_softmax")?.is_some_and(|smooth| smooth > 0);
    ensure!(!smooth, Unsupported, "smooth_softmax is not supported");
    let heads = n.required_count("num_heads")?;
    let shared = n.required_count("kv_num_heads")?;
    let (first, counts) = (n.operand(0)?, [heads, shared, shared]);
    let [batch, length, whole] = dimensions(b, first)?;
    let mut operands = match n.optional(1) {
        Some(_) => n.operands()?,
        None => thirds(b, first, counts.map(|count| whole.floor_div(heads + 2 * shared) * count))?,
    };
    for (x, count) in operands.iter_mut().zip(counts) {
        *x = split_heads(b, *x, count)?;
        let fits = Condition::equal(&b.shape(*x)[2], &length);
        b.require(fits, "there is not a key for each query")?;
    }
    let (last, total) = (as_indices(b, n.operand(5)?)?, n.size(b, 6)?);
    let last = b.reshape(last, &[batch, Size::ONE, Size::ONE, Size::ONE])?;
    let starts = first_new(b, last, &length)?;
    let (tables, given) = ([n.optional(7), n.optional(8)], n.optional(9));
    let interleaved = n.flag("rotary_interleaved", false)?;
    if n.flag("do_rotary", false)? {
        let [Some(cos), Some(sin)] = tables else { bail!(Model, "do_rotary needs the tables") };
        let positions = given.map_or_else(|| counted_from(b, starts, &length), Ok)?;
        for x in &mut operands[..2] {
            *x = rotate_at(b, *x, [cos, sin, positions], None, interleaved)?;
        }
    }
    for (index, x) in operands.iter_mut().enumerate().skip(1) {
        let [batch, heads, _, depth] = dimensions(b, *x)?;
        let empty = [batch, heads, Size::ZERO, depth];
        let past = n.optional(index + 2).map_or_else(|| zeros(b, b.dtype(*x), &empty), Ok)?;
        *x = extend_cache(b, [past, *x, starts], &total)?;
        n.give(index, *x);
        *x = b.slice(*x, 2, Span::new(0, &total))?;
    }
    let window = n.int("local_window_size")?.filter(|&size| size != -1);
    let before = window.map(|size| positive("local_window_size", size).map(|_| size - 1));
    let mut mask = Mask::new(b.dtype(first));
    mask.band(b, starts, [&length, &total], [before.transpose()?, Some(0)])?;
    n.optional(10).into_iter().try_for_each(|bias| mask.add(b, bias))?;
    let scoring = Scoring { cap: n.float("softcap", 0.0)?, ..scoring(n)? };
    let (result, _) = attend_by_heads(b, operands, &mask, &scoring)?;
    join_heads(b, result)
}

/// The sum of BERT's embeddings, normalised. Its second result is the length of each sample's mask.
pub fn embed_and_normalize(b: &mut Builder, n: &mut Call) -> Result {
    let tokens = n.operand(0)?;
    let [batch, length] = dimensions(b, tokens)?;
    let positions = n.optional(8).map_or_else(|| ops::iota(b, length), Ok)?;
    let (words, places) = (b.take(n.operand(2)?, tokens, 0)?, b.take(n.operand(3)?, positions, 0)?);
    let mut sum = b.binary(BinaryOp::Add, words, places)?;
    if let Some(segments) = n.optional(1) {
        let segments = b.take(n.operand(4)?, segments, 0)?;
        sum = b.binary(BinaryOp::Add, sum, segments)?;
    }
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
