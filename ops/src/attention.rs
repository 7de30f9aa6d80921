//! Attention, and updates of its cache.

use crate::activation::scaled_tanh;
use crate::pad::pad_axis;
use crate::prelude::*;

/// From `[batch, length, heads * depth]` to `[batch, heads, length, depth]`.
pub fn split_heads(b: &mut Builder, x: Value, heads: usize) -> Result {
    let [batch, length, width] = dimensions(b, x)?;
    b.require(Condition::equal(width.modulo(heads), 0), "the heads do not divide the width")?;
    let x = b.reshape(x, &[batch, length, heads.into(), width.floor_div(heads)])?;
    b.permute(x, &[0, 2, 1, 3])
}

/// The inverse of [`split_heads`].
pub fn join_heads(b: &mut Builder, x: Value) -> Result {
    let [batch, heads, length, depth] = dimensions(b, x)?;
    let x = b.permute(x, &[0, 2, 1, 3])?;
    b.reshape(x, &[batch, length, heads * depth])
}

/// Repeats each head, along the third last axis, until there are `heads`.
pub fn share_heads(b: &mut Builder, x: Value, heads: &Size) -> Result {
    let (at, mut factors) = (axis(-3, rank(b, x))?, vec![Size::ONE; rank(b, x)]);
    let own = b.shape(x)[at].clone();
    if own == *heads {
        return Ok(x);
    }
    b.require(Condition::at_most(1, &own), "there are no heads")?;
    b.require(Condition::equal(heads.modulo(&own), 0), "the heads do not form equal groups")?;
    factors[at] = heads.floor_div(own);
    repeat(b, x, &factors, Repeated::EachElement)
}

/// What is added to the scores. It broadcasts to `[batch.., queries, keys]`.
pub struct Mask {
    dtype: DType,
    /// The sum of what has been added so far.
    pub bias: Option<Value>,
    /// Whether some query may be left with no key.
    pub may_hide_all: bool,
}

impl Mask {
    /// One that hides nothing, for scores of this type.
    pub fn new(dtype: DType) -> Self {
        Self { dtype, bias: None, may_hide_all: false }
    }

    /// Adds numbers, or takes in bools that are true where a query may look.
    pub fn add(&mut self, b: &mut Builder, bias: Value) -> Result<()> {
        if b.dtype(bias) == DType::Bool {
            return self.penalise(b, bias, f64::NEG_INFINITY);
        }
        let bias = b.cast(bias, self.dtype)?;
        self.bias = Some(self.bias.map_or(Ok(bias), |before| b.binary(Add, before, bias))?);
        self.may_hide_all = true;
        Ok(())
    }

    /// Adds `penalty` where `visible` is not positive.
    pub fn penalise(&mut self, b: &mut Builder, visible: Value, penalty: f64) -> Result<()> {
        ensure!(self.dtype.is_float(), Model, "attention does not apply to {}", self.dtype);
        let zero = zeros(b, self.dtype, &[])?;
        let bias = formula(b, [zero, visible], |[zero, visible]| {
            let visible = if visible.is(DType::Bool) { visible } else { visible.above(0.0) };
            zero.unless(!visible, penalty)
        })?;
        self.add(b, bias)
    }

    /// Adds `penalty` to the keys beyond each sample's length, given as `[batch, 1, 1, 1]`.
    pub fn limit(
        &mut self,
        b: &mut Builder,
        lengths: Value,
        keys: &Size,
        penalty: f64,
    ) -> Result<()> {
        let operands = [iota(b, keys)?, lengths];
        let visible = formula(b, operands, |[at, length]| at.below(length.cast(DType::I64)))?;
        self.penalise(b, visible, penalty)
    }

    /// As [`Mask::limit`], for a vector that starts with each sample's length. If it has just two
    /// entries for each, the rest are the first keys that count.
    pub fn limit_both_ends(
        &mut self,
        b: &mut Builder,
        bounds: Value,
        [batch, keys]: [&Size; 2],
        penalty: f64,
    ) -> Result<()> {
        let ([len], bounds) = (dimensions(b, bounds)?, as_indices(b, bounds)?);
        let [ends, starts] = [Size::ZERO, &len - batch].map(|at| {
            b.slice(bounds, 0, Span::new(at, batch)).and_then(|part| b.along(part, 0, 4))
        });
        let operands = [iota(b, keys)?, starts?, ends?];
        let visible = formula(b, operands, |[at, start, end]| {
            let start = start.unless(at.like(&len).differs(&(batch * 2)), 0.0);
            at.at_least(start) & at.below(end)
        })?;
        self.penalise(b, visible, penalty)
    }

    /// Hides the keys after each query but the last, which sees them all. The first query stands at
    /// the position `first` among the keys.
    pub fn causal_until_last(
        &mut self,
        b: &mut Builder,
        first: &Size,
        [queries, keys]: [&Size; 2],
    ) -> Result<()> {
        let operands = [b.positions(&[queries.clone(), Size::ONE], 0)?, iota(b, keys)?];
        let visible = formula(b, operands, |[row, key]| {
            key.at_most(row + first) | row.equals(&(queries - 1))
        })?;
        self.add(b, visible)
    }

    /// Hides the keys that lie further than `reach` before or after a query. The first query stands
    /// at the i64 position `first` among the keys.
    pub fn band(
        &mut self,
        b: &mut Builder,
        first: Value,
        [queries, keys]: [&Size; 2],
        reach: [Option<i64>; 2],
    ) -> Result<()> {
        let (rows, keys) = (b.positions(&[queries.clone(), Size::ONE], 0)?, iota(b, keys)?);
        for (side, reach) in [-1.0, 1.0].into_iter().zip(reach) {
            let Some(reach) = reach else { continue };
            let visible = formula(b, [keys, rows], |[keys, rows]| {
                ((keys - (rows + first)) * side).at_most(reach as f64)
            })?;
            self.penalise(b, visible, f64::NEG_INFINITY)?;
        }
        Ok(())
    }
}

/// How scores are formed.
#[derive(Default)]
pub struct Scoring {
    /// The default is one over the root of the depth.
    pub scale: Option<f64>,
    /// If it is positive, scores are squeezed to within it by a tanh.
    pub cap: f64,
    /// Whether the softmax is computed in f64.
    pub precise: bool,
    /// A further score for each query, which takes its share of the softmax and weighs no value. It
    /// broadcasts to `[batch.., queries, 1]`.
    pub sinks: Option<Value>,
    /// The share of the weights that training mode drops.
    pub dropout: f64,
    /// The step to report: the products, the capped ones, the masked ones or the weights.
    pub reported: Option<usize>,
}

/// [`attend`] on `[batch, heads, length, depth]`, where the keys and values may have fewer heads.
pub fn attend_by_heads(
    b: &mut Builder,
    [query, key, value]: [Value; 3],
    mask: &Mask,
    scoring: &Scoring,
) -> Result<(Value, Option<Value>)> {
    let [batch, heads, ..] = dimensions::<4>(b, query)?;
    let [key, value] = [key, value].map(|x| {
        let ([_, _, keys, last], x) = (dimensions(b, x)?, share_heads(b, x, &heads)?);
        b.conform(x, &[batch.clone(), heads.clone(), keys, last], MISFIT)
    });
    attend(b, [query, key?, value?], mask, scoring)
}

const MISFIT: &str = "the keys do not match the queries or the values";

/// `softmax(scale * query key' + mask) value`, and the reported scores. The axes before the last two
/// broadcast. A query that sees no key gives zeros.
pub fn attend(
    b: &mut Builder,
    mut operands: [Value; 3],
    mask: &Mask,
    scoring: &Scoring,
) -> Result<(Value, Option<Value>)> {
    let (shapes, dtype) = (operands.map(|x| b.shape(x).to_vec()), b.dtype(operands[0]));
    let [[.., queries, depth], [.., keys, _], [.., _, width]] = shapes.each_ref().map(|x| &x[..])
    else {
        bail!(Model, "each operand needs two axes")
    };
    let batches = shapes.each_ref().map(|shape| &shape[..shape.len() - 2]);
    let batch = batches.iter().try_fold(Vec::new(), |all, own| b.broadcast_shapes(&all, own))?;
    let tails = [[queries, depth], [keys, depth], [keys, width]].map(|tail| tail.map(Size::clone));
    for ((x, own), tail) in operands.iter_mut().zip(batches).zip(&tails) {
        *x = b.conform(*x, &[own, tail].concat(), MISFIT)?;
        *x = b.broadcast_to(*x, &[&batch[..], tail].concat())?;
    }
    let scale = scoring.scale.or(depth.as_const().map(|depth| (depth as f64).sqrt().recip()));
    if scale.is_none() {
        operands[0] = formula(b, [operands[0]], |[query]| query / query.like(depth).map(Sqrt))?;
    }
    let (scale, shape) =
        (scale.unwrap_or(1.0), [&batch[..], &[queries.clone(), keys.clone()]].concat());
    let bias = mask.bias.map(|bias| {
        let place = format!("the mask is {:?} and the scores are {shape:?}", b.shape(bias));
        b.broadcast_to(bias, &shape).map_err(|error| error.at(place))
    });
    let bias = bias.transpose()?;
    let zero_if_blind = |b: &mut Builder, x: Value, dtype: DType| {
        let Some(bias) = mask.bias.filter(|_| mask.may_hide_all) else { return b.cast(x, dtype) };
        let last = Vec::from_iter(rank(b, bias).checked_sub(1));
        formula(b, [x, bias], |[x, bias]| {
            x.unless(bias.reduce(ReduceOp::Max, &last).equals(f64::NEG_INFINITY), 0.0).cast(dtype)
        })
    };
    let blanked = |b: &mut Builder, x: Value| zero_if_blind(b, x, dtype);
    let &Scoring { cap, precise, sinks, dropout, reported, .. } = scoring;
    if cap <= 0.0 && !precise && sinks.is_none() && dropout == 0.0 && reported.is_none() {
        let attention = Composite::Attention { scale: Real(scale), zero_nan: false };
        let result = b.composite(attention, &[&operands, bias.as_slice()].concat())?;
        return Ok((blanked(b, result)?, None));
    }

    let wide = dtype.computed();
    let [query, key, value] = operands.map(|x| b.cast(x, wide));
    let key = b.transpose(key?)?;
    let products = b.add(Op::Dot, &[query?, key])?;
    let products = scaled(b, products, scale)?;
    let capped = if cap > 0.0 { scaled_tanh(b, products, cap, cap.recip())? } else { products };
    let bias = bias.map(|bias| b.cast(bias, wide)).transpose()?;
    let masked = plus(b, capped, bias)?;
    // The weights of a query that sees no key would be NaN, and so would the gradient of each value.
    let finite = mask.bias.map(|bias| zero_if_blind(b, bias, wide)).transpose()?;
    let weights = plus(b, capped, finite)?;
    let weights = b.cast(weights, if precise { DType::F64 } else { wide })?;
    let weights = match sinks {
        Some(sinks) => softmax_with_sinks(b, weights, sinks)?,
        None => b.composite(Composite::Softmax(vec![shape.len() - 1]), &[weights])?,
    };
    let weights = b.cast(weights, wide)?;
    // Without the dropout, which inference removes, the compiler knows this as attention.
    let kept = b.composite(Composite::Dropout(Real(dropout)), &[weights])?;
    let result = b.add(Op::Dot, &[if dropout == 0.0 { weights } else { kept }, value?])?;
    let reported = reported.map(|step| match [products, capped, masked].get(step) {
        Some(&scores) => b.cast(scores, dtype),
        None => blanked(b, weights),
    });
    Ok((blanked(b, result)?, reported.transpose()?))
}

/// The softmax of the last axis, whose denominator also has the exponential of a sink.
fn softmax_with_sinks(b: &mut Builder, scores: Value, sinks: Value) -> Result {
    let (last, sinks) = ([rank(b, scores) - 1], b.cast(sinks, b.dtype(scores))?);
    formula(b, [scores, sinks], |[x, sink]| {
        let top = x.reduce(ReduceOp::Max, &last).max(sink);
        let top = top.with(|b, top| b.composite(Composite::StopGradient, &[top]));
        let powers = (x - top).map(Exp);
        powers / (powers.reduce(ReduceOp::Sum, &last) + (sink - top).map(Exp))
    })
}

/// Masked scores, with `fill` for those of hidden keys.
pub fn replace_hidden(b: &mut Builder, scores: Value, fill: f64) -> Result {
    formula(b, [scores], |[x]| x.unless(x.equals(f64::NEG_INFINITY), fill))
}

/// Puts the past keys and values, if there are any, before the new ones.
pub fn with_past(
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

/// Writes `update` along an axis of `cache`, from a start for each sample.
pub fn write_cache(
    b: &mut Builder,
    [cache, update, starts]: [Value; 3],
    axis: usize,
    wraps: bool,
) -> Result {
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

/// Where each sample's `new` keys start, given the i64 position of its last. A prompt may be padded at
/// its end, and then starts at 0.
pub fn first_new(b: &mut Builder, last: Value, new: &Size) -> Result {
    formula(b, [last], |[last]| (last + 1.0 - new).max(0.0))
}

/// Writes `[batch, heads, length, depth]` after what each sample has in `past`, which is lengthened to
/// `total` if need be.
pub fn extend_cache(b: &mut Builder, [past, new, starts]: [Value; 3], total: &Size) -> Result {
    let [_, _, held, _] = dimensions(b, past)?;
    let places = b.positions(&[held.clone(), Size::ONE], 0)?;
    // What lies beyond a sample's length may be anything, and 0 times NaN is not 0.
    let past = formula(b, [past, places], |[x, at]| x.unless(at.at_least(starts), 0.0))?;
    let cache = pad_axis(b, past, 2, (Size::ZERO, total.maximum(&held) - &held), 0.0)?;
    write_cache(b, [cache, new, starts], 2, false)
}

/// How many ones each row of a `[batch, length]` mask has, as i32.
pub fn lengths_of(b: &mut Builder, mask: Value) -> Result {
    let ones = formula(b, [mask], |[x]| x.equals(1.0).cast(DType::I32))?;
    reduced(b, ReduceOp::Sum, ones, &[1])
}

/// A `[samples * beams, heads, length, depth]` cache as each beam sees it. Its first `held` rows are those
/// of the beams that `[samples, beams, at least held]` origins name, and the rest are its own.
pub fn follow_beams(b: &mut Builder, cache: Value, origins: Value, held: &Size) -> Result {
    let (shape, [samples, beams, room]) = (dimensions::<4>(b, cache)?, dimensions(b, origins)?);
    let ([rows, _, length, _], origins) = (&shape, as_indices(b, origins)?);
    b.require(Condition::equal(samples * &beams, rows), "the beams do not fit the batch")?;
    let origins = b.reshape(origins, &[rows.clone(), Size::ONE, room, Size::ONE])?;
    let origins = b.slice(origins, 2, Span::new(0, held))?;
    let origins = pad_axis(b, origins, 2, (Size::ZERO, length - held), 0.0)?;
    let [row, at] = [0, 2].map(|axis| b.positions(&shape, axis));
    let sources = formula(b, [origins, row?, at?], |[origin, row, at]| {
        // A beam that does not exist must fail the call, and not read another sample.
        let is_stray = origin.below(0.0) | origin.at_least(&beams);
        (row - row % &beams + origin).unless(is_stray, rows).unless(at.at_least(held), row)
    })?;
    let sources = b.broadcast_to(sources, &shape)?;
    b.add(Op::Gather(along_axis(0, 4)), &[cache, sources])
}
