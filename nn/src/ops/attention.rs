//! Attention.

use tenfuse_ops::attention::{self, Mask, Scoring};

use super::linear::same_type;
use super::prelude::*;
use super::{RotaryOptions, arange, concat, rotary_embedding, transpose, unflatten};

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
        /// A bound on the scores, which become `softcap * tanh(score / softcap)` ahead of the mask.
        softcap: Option<f64> = None,
        /// How many keys a query sees before its own position, and how many after it.
        window: [Option<usize>; 2] = [None, None],
    }
}

functions! {
    /// `softmax(scale * query key' + mask) value`, over the last two axes.
    ///
    /// The keys and values may have fewer heads, along the third last axis, than the queries.
    scaled_dot_product_attention(query, key, value, options: &AttentionOptions) =
        attend([query, key, value], options, &Size::ZERO);
}

/// The sum of masks, as what to add to scores of this type.
pub(crate) fn combined_mask(masks: &[Var], dtype: DType) -> Result<Mask> {
    let mut all = Mask::new(dtype);
    for (mask, value) in masks.iter().zip(values(masks)?) {
        let fits = mask.dtype()? == DType::Bool || mask.dtype()?.is_float();
        ensure!(fits, Model, "a mask must hold bools or floats, not be {mask}");
        builder(|b| all.add(b, value))?;
    }
    Ok(all)
}

/// The first query is at position `offset` among the keys.
fn attend(
    operands @ [query, key, value]: [&Var; 3],
    options: &AttentionOptions,
    offset: &Size,
) -> Result<Var> {
    same_type(query, [key, value])?;
    let cap = options.softcap.unwrap_or(0.0);
    let is_valid = options.softcap.is_none() || (cap > 0.0 && cap.is_finite());
    ensure!(is_valid, Model, "softcap must be positive and finite, not {cap}");
    let [before, after] = options.window.map(|keys| Some(keys?.try_into().unwrap_or(i64::MAX)));
    let reach = [before, if options.is_causal { Some(0) } else { after }];
    let mut mask = combined_mask(options.mask.as_slice(), query.dtype()?)?;
    let (queries, keys) = (query.size(-2), key.size(-2));
    let heads = operands.map(|x| x.shape().ok()?.iter().nth_back(2)?.as_usize());
    build(operands, |b, mut operands| {
        for (x, own) in operands.iter_mut().zip(heads) {
            // One head, or as many as the queries have, is a matter of broadcasting.
            if let (Some(own @ 2..), Some(all)) = (own, heads[0])
                && all > own
            {
                *x = attention::share_heads(b, *x, &all.into())?;
            }
        }
        if reach != [None, None] {
            let first = b.size_value(offset, DType::I64)?;
            mask.band(b, first, [&queries, &keys], reach)?;
            // A band that is open to the left always holds the first key.
            mask.may_hide_all = options.mask.is_some() || before.is_some();
        }
        let scoring =
            Scoring { scale: options.scale, cap, dropout: options.dropout, ..Scoring::default() };
        Ok(attention::attend(b, operands, &mask, &scoring)?.0)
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
        Ok(vec![build([&result], |b, [x]| attention::join_heads(b, x))?, key, value])
    });
    let [result, keys, values] = several(results);
    (result, [keys, values])
}
