//! Attention, rotary embeddings and updates of a cache.

use tenfuse_ir::BinaryOp::Add;
use tenfuse_ir::UnaryOp::{Sqrt, Tanh};
use tenfuse_ir::graph::Span;
use tenfuse_ir::{
    Builder, Composite, Condition, DType, Op, Real, ReduceOp, Result, Size, Value, bail, ensure,
};

use super::formula::formula;
use super::index::{along_axis, as_indices};
use super::pad::pad_axis;
use super::shape::{Repeated, repeat};
use super::{dimensions, rank};
use crate::call::{Call, required};
use crate::tensor;

/// From `[batch, length, heads * depth]` to `[batch, heads, length, depth]`.
pub(super) fn split_heads(b: &mut Builder, x: Value, heads: usize) -> Result<Value> {
    let [batch, length, width] = dimensions(b, x)?;
    b.require(Condition::equal(width.modulo(heads), 0), "the heads do not divide the width")?;
    let x = b.reshape(x, &[batch, length, heads.into(), width.floor_div(heads)])?;
    b.permute(x, &[0, 2, 1, 3])
}

pub(super) fn join_heads(b: &mut Builder, x: Value) -> Result<Value> {
    let [batch, heads, length, depth] = dimensions(b, x)?;
    let x = b.permute(x, &[0, 2, 1, 3])?;
    b.reshape(x, &[batch, length, heads * depth])
}

/// Repeats each head, along axis 1, until there are `heads`.
pub(super) fn share_heads(b: &mut Builder, x: Value, heads: &Size) -> Result<Value> {
    let (own, mut factors) = (b.shape(x)[1].clone(), vec![Size::ONE; rank(b, x)]);
    if own == *heads {
        return Ok(x);
    }
    b.require(Condition::at_most(1, &own), "there are no heads")?;
    b.require(Condition::equal(heads.modulo(&own), 0), "the heads do not form equal groups")?;
    factors[1] = heads.floor_div(own);
    repeat(b, x, &factors, Repeated::EachElement)
}

/// What is added to the scores. It broadcasts to `[batch, heads, queries, keys]`.
pub(super) struct Mask {
    dtype: DType,
    bias: Option<Value>,
    /// Whether some query may be left with no key.
    may_hide_all: bool,
}

impl Mask {
    pub fn new(dtype: DType) -> Self {
        Self { dtype, bias: None, may_hide_all: false }
    }

    pub fn add(&mut self, b: &mut Builder, bias: Value) -> Result<()> {
        let bias = b.cast(bias, self.dtype)?;
        self.bias = Some(self.bias.map_or(Ok(bias), |before| b.binary(Add, before, bias))?);
        self.may_hide_all = true;
        Ok(())
    }

    /// Adds `penalty` where `visible` does not hold.
    pub fn penalise(&mut self, b: &mut Builder, visible: Value, penalty: f64) -> Result<()> {
        let zero = crate::item::zeros(b, self.dtype, &[])?;
        let bias = formula(b, [zero, visible], |[zero, visible]| zero.unless(!visible, penalty))?;
        self.add(b, bias)
    }

    /// Hides the keys that lie further than `reach` before or after a query's position.
    pub fn band(
        &mut self,
        b: &mut Builder,
        positions: Value,
        keys: &Size,
        reach: [Option<i64>; 2],
    ) -> Result<()> {
        let keys = b.add(Op::Iota(keys.clone()), &[])?;
        for (side, reach) in [-1.0, 1.0].into_iter().zip(reach) {
            let Some(reach) = reach else { continue };
            let visible = formula(b, [keys, positions], |[keys, positions]| {
                ((keys - positions) * side).at_most(reach as f64)
            })?;
            self.penalise(b, visible, f64::NEG_INFINITY)?;
        }
        Ok(())
    }
}

/// The position of each of `len` queries among the keys, as a column that starts at `first`.
pub(super) fn query_positions(b: &mut Builder, len: &Size, first: Value) -> Result<Value> {
    let rows = b.positions(&[len.clone(), Size::ONE], 0)?;
    b.binary(Add, rows, first)
}

/// How scores are formed.
#[derive(Default)]
pub(super) struct Scoring {
    /// The default is one over the root of the depth.
    pub scale: Option<f64>,
    /// If it is positive, scores are squeezed to within it by a tanh.
    pub cap: f64,
    /// Whether the softmax is computed in f64.
    pub precise: bool,
    /// The stage to report: the products, the capped ones, the masked ones or the weights.
    pub reported: Option<usize>,
}

/// Attention on `[batch, heads, length, depth]`, and the reported scores. A query that sees no key
/// gives zeros.
pub(super) fn attend(
    b: &mut Builder,
    [mut query, key, value]: [Value; 3],
    mask: &Mask,
    scoring: &Scoring,
) -> Result<(Value, Option<Value>)> {
    let [batch, heads, queries, depth] = dimensions(b, query)?;
    let ([_, _, keys, _], [.., width]) = (dimensions(b, key)?, dimensions::<4>(b, value)?);
    let dtype = b.dtype(query);
    let mut fit = |x, last: &Size| {
        let x = share_heads(b, x, &heads)?;
        let shape = [&batch, &heads, &keys, last].map(Size::clone);
        b.conform(x, &shape, "the keys and values do not fit the queries")
    };
    let (key, value) = (fit(key, &depth)?, fit(value, &width)?);
    let scale = scoring.scale.or(depth.as_const().map(|depth| (depth as f64).sqrt().recip()));
    if scale.is_none() {
        query = formula(b, [query], |[query]| query / query.like(&depth).map(Sqrt))?;
    }
    let (scale, shape) = (scale.unwrap_or(1.0), [batch, heads, queries, keys]);
    let bias = mask.bias.map(|bias| b.broadcast_to(bias, &shape)).transpose()?;
    let blind = mask.bias.filter(|_| mask.may_hide_all).map(|bias| {
        let last: Vec<usize> = rank(b, bias).checked_sub(1).into_iter().collect();
        formula(b, [bias], |[bias]| bias.reduce(ReduceOp::Max, &last).equals(f64::NEG_INFINITY))
    });
    let blind = blind.transpose()?;
    let blanked = |b: &mut Builder, x| match blind {
        Some(blind) => {
            let shape = b.shape(x).to_vec();
            let blind = b.broadcast_to(blind, &shape)?;
            formula(b, [x, blind], |[x, blind]| x.unless(blind, 0.0))
        }
        None => Ok(x),
    };
    if scoring.cap <= 0.0 && !scoring.precise && scoring.reported.is_none() {
        let operands: Vec<Value> = [query, key, value].into_iter().chain(bias).collect();
        let attention = Composite::Attention { scale: Real(scale), zero_nan: false };
        let result = b.composite(attention, &operands)?;
        return Ok((blanked(b, result)?, None));
    }

    let wide = dtype.computed();
    let (query, key, value) = (b.cast(query, wide)?, b.cast(key, wide)?, b.cast(value, wide)?);
    let key = b.transpose(key)?;
    let products = b.add(Op::Dot, &[query, key])?;
    let products = super::scaled(b, products, scale)?;
    let capped = match scoring.cap {
        cap if cap > 0.0 => formula(b, [products], |[x]| (x / cap).map(Tanh) * cap)?,
        _ => products,
    };
    let masked = match bias {
        Some(bias) => formula(b, [capped, bias], |[x, bias]| x + bias.cast(wide))?,
        None => capped,
    };
    let weights = b.cast(masked, if scoring.precise { DType::F64 } else { wide })?;
    let weights = b.composite(Composite::Softmax(vec![3]), &[weights])?;
    let weights = b.cast(weights, wide)?;
    let weights = blanked(b, weights)?;
    let result = b.add(Op::Dot, &[weights, value])?;
    let stages = [products, capped, masked, weights];
    let reported = scoring.reported.map(|stage| b.cast(stages[stage], dtype)).transpose()?;
    Ok((b.cast(result, dtype)?, reported))
}

/// Puts the past keys and values, if there are any, before the new ones.
pub(super) fn with_past(
    b: &mut Builder,
    [key, value]: [Value; 2],
    past: [Option<Value>; 2],
) -> Result<[Value; 2]> {
    match past {
        [Some(keys), Some(values)] => {
            Ok([b.concat(&[keys, key], 2)?, b.concat(&[values, value], 2)?])
        }
        [None, None] => Ok([key, value]),
        _ => bail!(Model, "past keys and past values must be given together"),
    }
}

pub(super) fn attention(b: &mut Builder, n: &mut Call) -> Result<Value> {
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
        let (lengths, all) = (b.along(lengths, 0, 4)?, b.add(Op::Iota(keys.clone()), &[])?);
        first = formula(b, [lengths], |[lengths]| lengths - &queries)?;
        let visible = formula(b, [all, lengths], |[all, lengths]| all.below(lengths))?;
        mask.penalise(b, visible, f64::NEG_INFINITY)?;
    }
    let mut reach = [None; 2];
    for (reach, name) in reach.iter_mut().zip(["left_window_size", "right_window_size"]) {
        *reach = n.int(name)?.filter(|&size| size != -1);
        ensure!(reach.is_none_or(|size| size >= 0), Model, "{name} is less than -1");
    }
    if n.flag("is_causal", false)? {
        reach[1] = Some(0);
    }
    let positions = query_positions(b, &queries, first)?;
    mask.band(b, positions, &keys, reach)?;
    // A band that is open to the left always holds the first key.
    mask.may_hide_all = lengths.is_some() || reach[0].is_some();
    if let Some(mut given) = n.optional(3) {
        let is_bool = b.dtype(given) == DType::Bool;
        // From opset 24 a short mask hides the keys beyond it, where before it had to broadcast.
        if let Some(last) = rank(b, given).checked_sub(1).filter(|_| n.opset >= 24) {
            let missing = &keys - &b.shape(given)[last];
            b.require(Condition::at_most(0, &missing), "the mask is longer than the keys")?;
            let hidden = if is_bool { 0.0 } else { f64::NEG_INFINITY };
            given = pad_axis(b, given, last, (Size::ZERO, missing), hidden)?;
        }
        if is_bool { mask.penalise(b, given, f64::NEG_INFINITY)? } else { mask.add(b, given)? }
    }

    let stage = n.int("qk_matmul_output_mode")?.unwrap_or(0);
    ensure!((0..4).contains(&stage), Model, "qk_matmul_output_mode cannot be {stage}");
    let scoring = Scoring {
        scale: n.optional_float("scale")?.map(f64::from),
        cap: n.float("softcap", 0.0)?,
        precise: n.int("softmax_precision")?.map(tensor::dtype).transpose()? == Some(DType::F64),
        reported: n.wants(3).then_some(stage as usize),
    };
    let (result, scores) = attend(b, [query, key, value], &mask, &scoring)?;
    scores.into_iter().for_each(|scores| n.give(3, scores));
    if is_flat { join_heads(b, result) } else { Ok(result) }
}

/// Turns pairs among the first `width` elements of each head of `[batch, heads, length, depth]`.
/// The cosines and sines broadcast to `[batch, length, width / 2]`.
pub(super) fn rotate(
    b: &mut Builder,
    x: Value,
    [cos, sin]: [Value; 2],
    width: &Size,
    interleaved: bool,
) -> Result<Value> {
    let [batch, heads, length, depth] = dimensions(b, x)?;
    b.require(Condition::equal(width.modulo(2), 0), "an odd number of elements cannot pair up")?;
    let (half, dtype) = (width.floor_div(2), b.dtype(x));
    let mut table = |table| {
        let table = b.broadcast_to(table, &[batch.clone(), length.clone(), half.clone()])?;
        b.reshape(table, &[batch.clone(), Size::ONE, length.clone(), half.clone()])
    };
    let (cos, sin) = (table(cos)?, table(sin)?);
    let (step, second) = if interleaved { (2, Size::ONE) } else { (1, half.clone()) };
    let mut part = |start| b.slice(x, 3, Span::new(start, half.clone()).step_by(step));
    let (operands, mut parts) = ([part(Size::ZERO)?, part(second)?, cos, sin], Vec::new());
    for is_first in [true, false] {
        parts.push(formula(b, operands, |terms| {
            let [x, y, cos, sin] = terms.map(|term| term.cast(dtype.computed()));
            if is_first { x * cos - y * sin } else { x * sin + y * cos }.cast(dtype)
        })?);
    }
    if interleaved {
        let pairs = super::stack(b, &parts, 4)?;
        parts = vec![b.reshape(pairs, &[batch, heads, length, width.clone()])?];
    }
    if depth != *width {
        parts.push(b.slice(x, 3, Span::new(width, &depth - width))?);
    }
    let joined = b.concat(&parts, 3)?;
    let shape = b.shape(x).to_vec();
    b.reshape(joined, &shape)
}

pub(super) fn rotary_embedding(b: &mut Builder, n: &mut Call) -> Result<Value> {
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

/// Writes `update` along an axis of `cache`, from a start for each sample.
pub(super) fn write_cache(
    b: &mut Builder,
    [cache, update, starts]: [Value; 3],
    axis: usize,
    wraps: bool,
) -> Result<Value> {
    let mut shape = b.shape(cache).to_vec();
    let (rank, room) = (shape.len(), shape[axis].clone());
    shape[axis] = b.shape(update).get(axis).cloned().unwrap_or_default();
    let update = b.conform(update, &shape, "the update does not fit the cache")?;
    b.require(Condition::at_most(&shape[axis], &room), "the update is longer than the cache")?;
    let starts = as_indices(b, starts)?;
    let (starts, steps) = (b.along(starts, 0, rank)?, b.positions(&shape, axis)?);
    let places = formula(b, [starts, steps], |[starts, steps]| match wraps {
        true => (starts + steps) % &room,
        false => starts + steps,
    })?;
    let places = b.conform(places, &shape, "there is not one start per sample")?;
    b.add(Op::Scatter(along_axis(axis, rank), None), &[cache, update, places])
}

pub(super) fn tensor_scatter(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [cache, update] = n.operands()?;
    let axis = n.axis(-2, rank(b, cache))?;
    ensure!(axis > 0, Model, "the axis cannot be that of the batch");
    let starts = n.optional(2).map_or_else(|| crate::item::zeros(b, DType::I64, &[]), Ok)?;
    let wraps = n.choice("mode", &[("linear", false), ("circular", true)])?;
    write_cache(b, [cache, update, starts], axis, wraps)
}
