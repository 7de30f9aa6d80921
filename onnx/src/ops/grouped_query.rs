//! GroupQueryAttention, in which each sample's cache is filled from the start and has its own length.

use tenfuse_ops::attention::{
    Mask, Scoring, attend_by_heads, extend_cache, first_new, join_heads, replace_hidden,
    split_heads,
};
use tenfuse_ops::bits::{Digits, Packing};
use tenfuse_ops::encoding::counted_from;
use tenfuse_ops::quantize::{dequantize, quantize, quantize_nibbles};
use tenfuse_ops::sliding::{SlidingCache, columns_from};

use super::prelude::*;
use super::transformers::{rotate_at, scoring, thirds};

pub fn attention(b: &mut Builder, n: &mut Call) -> Result {
    let mut operands = heads(b, n)?;
    let ([batch, heads, length, _], dtype) = (dimensions(b, operands[0])?, b.dtype(operands[0]));
    let per_sample = |b: &mut Builder, x| {
        let x = as_indices(b, x)?;
        b.reshape(x, &[batch.clone(), Size::ONE, Size::ONE, Size::ONE])
    };
    let (last, total) = (per_sample(b, n.operand(5)?)?, n.size(b, 6)?);
    let counts = b.binary_with(BinaryOp::Add, last, 1.0)?;
    let starts = match n.optional(16) {
        Some(new) => per_sample(b, new).and_then(|new| b.binary(BinaryOp::Sub, counts, new))?,
        None => first_new(b, last, &length)?,
    };
    rotate(b, n, &mut operands[..2], starts, &total)?;

    // From here on, positions count from the first row of the cache.
    let window = n.int("local_window_size")?.filter(|&size| size >= 0);
    let (mut sliding, mut keys, mut bias) = (None, total, n.optional(10));
    let (mut first, mut ends) = (starts, counts);
    if n.is_one("sliding_window_cache")? {
        let [_, _, capacity, _] = dimensions(b, n.operand(3)?)?;
        keys = &capacity + &length;
        let window = positive("local_window_size", window.unwrap_or(-1))?;
        let cache = SlidingCache::new(b, capacity, window)?;
        let dropped = cache.dropped(b, starts)?;
        first = b.binary(BinaryOp::Sub, starts, dropped)?;
        ends = b.binary(BinaryOp::Sub, counts, dropped)?;
        bias = bias.map(|bias| columns_from(b, bias, dropped, &keys)).transpose()?;
        sliding = Some((cache, dropped));
    }
    let new = b.shape(operands[1])[2].clone();
    let held = if_equal(b, [&new, &length], first, ends)?;
    for (index, x) in operands.iter_mut().enumerate().skip(1) {
        let coding = Coding::read(b, n, index, *x)?;
        let new = coding.map_or(Ok(*x), |coding| coding.encode(b, *x))?;
        let [batch, heads, _, depth] = dimensions(b, new)?;
        let empty = [batch, heads, Size::ZERO, depth];
        let past = n.optional(index + 2).map_or_else(|| zeros(b, b.dtype(new), &empty), Ok)?;
        let rows = extend_cache(b, [past, new, held], &keys)?;
        let present = match &sliding {
            Some((cache, dropped)) => cache.kept(b, rows, [*dropped, counts])?,
            None => rows,
        };
        n.give(index, present);
        let rows = b.slice(rows, 2, Span::new(0, &keys))?;
        *x = coding.map_or(Ok(rows), |coding| coding.decode(b, rows, *x))?;
    }

    let mut mask = Mask::new(dtype);
    let reach = [window.map(|size| size - 1), n.flag("causal", true)?.then_some(0)];
    mask.band(b, first, [&length, &keys], reach)?;
    mask.limit(b, ends, &keys, f64::NEG_INFINITY)?;
    bias.into_iter().try_for_each(|bias| mask.add(b, bias))?;
    let sinks = match (n.optional(11), n.is_one("smooth_softmax")?) {
        (Some(sinks), _) => {
            let sinks = b.conform(sinks, &[heads], "there is not one sink per head")?;
            Some(b.along(sinks, 0, 3)?)
        }
        (None, is_smooth) => is_smooth.then(|| b.number(operands[0], 0.0)),
    };
    let reported = match n.int("qk_output")?.unwrap_or(0) {
        0 => None,
        step @ (1 | 2) => Some(step as usize + 1).filter(|_| n.wants(3) && sliding.is_none()),
        other => bail!(Model, "qk_output cannot be {other}"),
    };
    let scoring = Scoring { cap: n.float("softcap", 0.0)?, sinks, reported, ..scoring(n)? };
    let (result, scores) = attend_by_heads(b, operands, &mask, &scoring)?;
    if let Some(scores) = scores {
        n.give(3, replace_hidden(b, scores, 0.0)?);
    }
    join_heads(b, result)
}

/// The queries, and the new keys and values, in heads. A layer that shares another's cache has no new
/// ones.
fn heads(b: &mut Builder, n: &mut Call) -> Result<[Value; 3]> {
    // These concern only the weights of a norm, which are refused.
    for name in ["qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"] {
        n.optional_float(name)?;
    }
    let (heads, shared) = (n.required_count("num_heads")?, n.required_count("kv_num_heads")?);
    let (first, counts) = (n.operand(0)?, [heads, shared, shared]);
    let [_, length, whole] = dimensions(b, first)?;
    let mut operands = match n.optional(1) {
        Some(_) => n.operands()?,
        None => thirds(b, first, counts.map(|count| whole.floor_div(heads + 2 * shared) * count))?,
    };
    let [_, new, _] = dimensions(b, operands[1])?;
    let all_or_none = Condition::equal(&new * (&length - &new), 0);
    b.require(all_or_none, "there is not a key for each query")?;
    for ((x, count), length) in operands.iter_mut().zip(counts).zip([&length, &new, &new]) {
        let [batch, _, width] = dimensions(b, *x)?;
        *x = b.conform(*x, &[batch, length.clone(), width], "there is not a value for each key")?;
        *x = split_heads(b, *x, count)?;
    }
    Ok(operands)
}

fn rotate(
    b: &mut Builder,
    n: &mut Call,
    operands: &mut [Value],
    starts: Value,
    total: &Size,
) -> Result<()> {
    let (tables, given) = ([n.optional(7), n.optional(8)], n.optional(9));
    let interleaved = n.is_one("rotary_interleaved")?;
    if !n.is_one("do_rotary")? {
        return Ok(());
    }
    let [Some(cos), Some(sin)] = tables else { bail!(Model, "do_rotary needs the tables") };
    let length = b.shape(operands[0])[2].clone();
    let positions = match given {
        None => counted_from(b, starts, &length)?,
        Some(given) => {
            let given = as_indices(b, given)?;
            let given = b.slice(given, 1, Span::new(0, &length))?;
            if n.optional(16).is_some() { given } else { in_prompt(b, given, &length, total)? }
        }
    };
    for x in operands {
        let positions = b.slice(positions, 1, Span::new(0, &b.shape(*x)[2]))?;
        *x = rotate_at(b, *x, [cos, sin, positions], None, interleaved)?;
    }
    Ok(())
}

/// In a first prompt, which has no past, every sample counts on from the first position that is given.
fn in_prompt(b: &mut Builder, given: Value, length: &Size, total: &Size) -> Result {
    let all = ops::flat(b, given)?;
    let first = b.slice(all, 0, Span::new(0, 1))?;
    let counted = counted_from(b, first, length)?;
    if_equal(b, [length, total], counted, given)
}

/// `yes` if two sizes are equal in a call, and else `no`.
fn if_equal(b: &mut Builder, sizes: [&Size; 2], yes: Value, no: Value) -> Result {
    if sizes[0] == sizes[1] {
        return Ok(yes);
    }
    let [one, other] = sizes.map(|size| b.size_value(size, DType::I64));
    let are_equal = b.compare(tenfuse_ir::CompareOp::Eq, one?, other?)?;
    b.select(are_equal, yes, no)
}

/// How a quantised cache holds keys or values: as i8, or as pairs of 4-bit codes around 8.
#[derive(Clone, Copy)]
struct Coding {
    scale: Value,
    zero: Value,
    packing: Option<Packing>,
}

impl Coding {
    /// That of `x`, which is the operand at `index`.
    fn read(b: &mut Builder, n: &mut Call, index: usize, x: Value) -> Result<Option<Self>> {
        let kinds = [("NONE", None), ("PER_TENSOR", Some(false)), ("PER_CHANNEL", Some(true))];
        let kind = n.choice(if index == 1 { "k_quant_type" } else { "v_quant_type" }, &kinds)?;
        let bits = n.int("kv_cache_bit_width")?.unwrap_or(0);
        let Some(per_channel) = kind else { return Ok(None) };
        ensure!(matches!(bits, 4 | 8), Model, "kv_cache_bit_width cannot be {bits}");
        let [_, heads, _, depth] = dimensions(b, x)?;
        let shape = if per_channel { vec![heads, Size::ONE, depth] } else { Vec::new() };
        let scale = b.reshape(n.operand(index + 11)?, &shape)?;
        let pairs = Packing { group: Digits { radix: 16, count: 1 }, word: DType::U8, axis: 3 };
        let (dtype, zero) = if bits == 4 { (DType::U8, 8) } else { (DType::I8, 0) };
        let zero = b.scalar(Scalar::from_int(dtype, zero));
        Ok(Some(Self { scale, zero, packing: (bits == 4).then_some(pairs) }))
    }

    fn encode(self, b: &mut Builder, x: Value) -> Result {
        let x = b.cast(x, b.dtype(self.scale))?;
        let Some(packing) = self.packing else { return quantize(b, x, self.scale, self.zero) };
        quantize_nibbles(b, x, self.scale, self.zero).and_then(|codes| packing.pack(b, codes))
    }

    /// Gives rows with the type and the depth of those of `like`.
    fn decode(self, b: &mut Builder, rows: Value, like: Value) -> Result {
        let depth = b.shape(like)[3].clone();
        let codes = self.packing.map_or(Ok(rows), |packing| packing.unpack(b, rows, &depth))?;
        dequantize(b, codes, self.scale, Some(self.zero), b.dtype(like))
    }
}
