//! The decompositions of attention and of its gradient.

use super::{Builder, Composite, Op, Value};
use crate::BinaryOp::{Add, Mul};
use crate::formula::formula;
use crate::{CompareOp, Real, ReduceOp, Result, Size};

/// `softmax(scale * query key' + mask)`, for no mask or one.
pub(super) fn weights(
    b: &mut Builder,
    [query, key]: [Value; 2],
    mask: &[Value],
    scale: Real,
    zero_nan: bool,
) -> Result<Value> {
    let key = b.transpose(key)?;
    let scores = b.add(Op::Dot, &[query, key])?;
    let mut scores = b.binary_with(Mul, scores, scale.0)?;
    for &mask in mask {
        scores = b.add(Op::Binary(Add), &[scores, mask])?;
    }
    let last = b[scores].ty.rank() - 1;
    let weights = b.composite(Composite::Softmax(vec![last]), &[scores])?;
    if !zero_nan {
        return Ok(weights);
    }
    let (nan, zero) = (b.compare(CompareOp::Ne, weights, weights)?, b.number(weights, 0.0));
    b.select(nan, zero, weights)
}

/// The result of a [`Composite::AttentionGradient`].
pub(super) fn gradients(
    b: &mut Builder,
    [query, key, value]: [Value; 3],
    [weights, g]: [Value; 2],
    scale: Real,
) -> Result<Value> {
    let last = b[weights].ty.rank() - 1;
    let across = b.transpose(value)?;
    let slopes = b.add(Op::Dot, &[g, across])?;
    let slopes = b.add(Op::Binary(Mul), &[slopes, weights])?;
    let slopes = formula(b, [slopes, weights], |[slopes, weights]| {
        (slopes - weights * slopes.reduce(ReduceOp::Sum, &[last])) * scale.0
    })?;
    let products = [[slopes, key], [b.transpose(slopes)?, query], [b.transpose(weights)?, g]];
    let widest = b.shape(query)[last].maximum(&b.shape(value)[last]);
    let parts = products.iter().map(|factors| {
        let part = b.add(Op::Dot, factors)?;
        let mut padding = vec![(Size::ZERO, Size::ZERO); last + 1];
        padding[last].1 = &widest - &b.shape(part)[last];
        if padding[last].1 == 0 {
            return Ok(part);
        }
        let zero = b.number(part, 0.0);
        b.add(Op::Pad(padding), &[part, zero])
    });
    let parts: Vec<Value> = parts.collect::<Result<_>>()?;
    b.add(Op::Concat(last - 1), &parts)
}
