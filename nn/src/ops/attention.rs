//! Attention.

use tenfuse_ir::{Composite, DType, Real, Result, Size, ensure, error};

use super::create::diagonals;
use super::linear::same_type;
use super::{
    RotaryOptions, arange, cast, concat, dropout, flatten, isnan, le, matmul, repeat_interleave,
    rotary_embedding, softmax, transpose, unflatten, r#where,
};
use crate::options::options;
use crate::step::{build, several, step, try_step, values};
use crate::var::Var;

options! {
    /// What attention may see, and how it weighs it.
    AttentionOptions {
        /// Broadcasts to `[batch.., queries, keys]`: bools, which are true where a query may look, or
        /// floats to add to the scores. A query that may look nowhere gives zeros.
        mask: Option<Var> = None,
        /// Whether a query sees no later key.
        is_causal: bool = false,
        /// The factor on the scores, which by default is `1 / sqrt(depth)`.
        scale: Option<f64> = None,
        /// The share of the weights that training mode drops.
        dropout: f64 = 0.0,
    }
}

/// `softmax(scale * query key' + mask) value`, over the last two axes.
///
/// The keys and values may have fewer heads, along the third last axis, than the queries.
#[track_caller]
pub fn scaled_dot_product_attention(
    query: impl Into<Var>,
    key: impl Into<Var>,
    value: impl Into<Var>,
    options: &AttentionOptions,
) -> Var {
    let operands = [query.into(), key.into(), value.into()];
    step("scaled_dot_product_attention", operands, |all| attend(all, options, &Size::ZERO))
}

/// Repeats each head of `x` for the queries that share it.
fn shared_heads(x: &Var, query: &Var) -> Result<Var> {
    let heads = |x: &Var| x.shape().ok()?.iter().nth_back(2)?.as_usize();
    Ok(match (heads(x), heads(query)) {
        (Some(own), Some(wanted)) if own > 1 && wanted > own && wanted % own == 0 => {
            repeat_interleave(x, wanted / own, -3)
        }
        _ => x.clone(),
    })
}

/// A mask as what to add to the scores.
pub(crate) fn additive(mask: &Var, dtype: DType) -> Result<Var> {
    if mask.dtype()? == DType::Bool {
        return Ok(r#where(mask, cast(0, dtype), f64::NEG_INFINITY));
    }
    ensure!(mask.dtype()?.is_float(), Model, "a mask must hold bools or floats, not be {mask}");
    Ok(cast(mask, dtype))
}

/// The first query is at position `offset` among the keys.
fn attend(
    [query, key, value]: [&Var; 3],
    options: &AttentionOptions,
    offset: &Size,
) -> Result<Var> {
    same_type(query, [key, value])?;
    let (key, value) = (&shared_heads(key, query)?, &shared_heads(value, query)?);
    let (dtype, queries, keys, depth) =
        (query.dtype()?, query.size(-2), key.size(-2), query.size(-1));
    let scale = options.scale.or_else(|| Some((depth.as_usize()? as f64).sqrt().recip()));
    let scale = scale.ok_or_else(|| error!(Model, "give a scale, since the depth varies"))?;
    let mut mask = options.mask.as_ref().map(|mask| additive(mask, dtype)).transpose()?;
    if options.is_causal {
        let seen = le(diagonals(queries.clone(), keys.clone()), offset);
        mask = Some(r#where(seen, mask.unwrap_or_else(|| cast(0, dtype)), f64::NEG_INFINITY));
    }
    let zero_nan = options.mask.is_some();
    if options.dropout != 0.0 {
        // Without the dropout, which inference removes, the compiler knows this as attention.
        let scores = matmul(query, transpose(key, -2, -1)) * scale;
        let weights = softmax(mask.iter().fold(scores, |scores, mask| scores + mask), -1);
        let weights = if zero_nan { r#where(isnan(&weights), 0, &weights) } else { weights };
        return Ok(matmul(dropout(weights, options.dropout), value));
    }

    let (width, mask) = (value.size(-1), values(&mask)?);
    let tails = [[&queries, &depth], [&keys, &depth], [&keys, &width]].map(|x| x.map(Size::clone));
    let shapes = [query.shape()?, key.shape()?, value.shape()?];
    ensure!(shapes.iter().all(|shape| shape.len() >= 2), Model, "each operand needs two axes");
    let batches = shapes.each_ref().map(|shape| &shape[..shape.len() - 2]);
    build([query, key, value], |b, given| {
        let batch =
            batches.iter().try_fold(Vec::new(), |all, own| b.broadcast_shapes(&all, own))?;
        let mut operands = Vec::new();
        for ((x, own), tail) in given.into_iter().zip(batches).zip(&tails) {
            let complaint = "the keys do not match the queries or the values";
            let x = b.conform(x, &[own, tail].concat(), complaint)?;
            operands.push(b.broadcast_to(x, &[&batch[..], tail].concat())?);
        }
        let scores = [&batch[..], &[queries, keys]].concat();
        for mask in mask {
            let place = format!("the mask is {:?} and the scores are {scores:?}", b.shape(mask));
            operands.push(b.broadcast_to(mask, &scores).map_err(|error| error.at(place))?);
        }
        b.composite(Composite::Attention { scale: Real(scale), zero_nan }, &operands)
    })
}

/// The keys and the values so far, each `[batch, heads, length, depth]`.
pub type KeyValueCache = [Var; 2];

options! {
    /// The extras of [`multi_head_attention`].
    HeadOptions {
        /// The mask, scale and dropout. Causal queries come after the cached keys.
        attention: AttentionOptions = AttentionOptions::new(),
        /// The keys and values of earlier calls.
        past: Option<KeyValueCache> = None,
        /// A rotary embedding for the queries and the new keys.
        rotary: Option<RotaryOptions> = None,
        /// Their positions, which by default follow those of the cached keys.
        positions: Option<Var> = None,
    }
}

/// Attention over projections that are `[batch, length, heads * depth]`, with a result of that form.
/// The keys and values may have fewer heads. It also gives the cache, with the new ones appended.
#[track_caller]
pub fn multi_head_attention(
    query: impl Into<Var>,
    key: impl Into<Var>,
    value: impl Into<Var>,
    heads: usize,
    options: &HeadOptions,
) -> (Var, KeyValueCache) {
    let [query, key, value] = &[query.into(), key.into(), value.into()];
    let results = try_step("multi_head_attention", &[query, key, value], || {
        let split = |x: &Var, sizes: [Size; 2]| {
            ensure!(x.rank()? == 3, Model, "{x} is not [batch, length, features]");
            Ok(transpose(unflatten(x, 2, &sizes), 1, 2))
        };
        let mut query = split(query, [heads.into(), (-1).into()])?;
        let mut key = split(key, [(-1).into(), query.size(3)])?;
        let mut value = split(value, [key.size(1), (-1).into()])?;
        let offset = options.past.as_ref().map_or(Size::ZERO, |[keys, _]| keys.size(2));
        if let Some(rotary) = &options.rotary {
            [query, key] = [query, key].map(|x| {
                let following = || arange(&offset, &offset + x.size(2), 1);
                rotary_embedding(&x, options.positions.clone().unwrap_or_else(following), rotary)
            });
        }
        if let Some([keys, values]) = options.past.clone() {
            same_type(&key, [&keys, &values])?;
            (key, value) = (concat(&[keys, key], 2), concat(&[values, value], 2));
        }
        let result = attend([&query, &key, &value], &options.attention, &offset)?;
        Ok(vec![flatten(transpose(result, 1, 2), 2, 3), key, value])
    });
    let [result, keys, values] = several(results);
    (result, [keys, values])
}
