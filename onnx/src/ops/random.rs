//! Operators that draw random numbers.

use std::f64::consts::TAU;

use tenfuse_ir::UnaryOp::{Cos, Exp, Log1p, Sqrt};
use tenfuse_ir::graph::Lookup;
use tenfuse_ir::{
    Builder, Composite, Condition, DType, Op, Real, ReduceOp, Result, Scalar, Size, Value, ensure,
};

use super::formula::formula;
use super::{dimensions, single};
use crate::call::{Call, required};
use crate::item::zeros;
use crate::{proto, tensor};

/// The most steps of Multinomial's search.
const MOST_CLASS_BITS: u32 = 32;

/// Whether a node could need the call's draw.
pub(crate) fn may_draw(node: &proto::Node) -> bool {
    match node.op_type.as_str() {
        "Dropout" => node.input.get(2).is_some_and(|mode| !mode.is_empty()),
        name => name.starts_with("Random") || matches!(name, "Bernoulli" | "Multinomial"),
    }
}

/// `N` tensors of uniform numbers, in f32 unless `dtype` is wider. Nodes with the same seed get the
/// same ones.
fn draw<const N: usize>(
    b: &mut Builder,
    n: &mut Call,
    seed: Option<u32>,
    (shape, dtype): (&[Size], DType),
) -> Result<[Value; N]> {
    ensure!(dtype.is_float(), Model, "it needs floats, not {dtype}");
    let (draw, first) = (n.draw(b)?, seed.map_or_else(|| n.unseeded_stream(), u64::from));
    let mut drawn = [draw; N];
    for (part, value) in (0..).zip(&mut drawn) {
        *value = b.uniform(draw, first ^ (part << 63), shape, dtype.computed())?;
    }
    Ok(drawn)
}

fn seed(n: &mut Call) -> Result<Option<u32>> {
    Ok(n.optional_float("seed")?.map(f32::to_bits))
}

/// The shape and element type of the result: from attributes, or else `like` the operand.
fn result(b: &Builder, n: &mut Call, like: bool) -> Result<(Vec<Size>, DType)> {
    let (shape, dtype) = if like {
        let x = n.operand(0)?;
        (b.shape(x).to_vec(), b.dtype(x))
    } else {
        let shape = required("shape", n.ints("shape")?)?;
        ensure!(shape.iter().all(|&size| size >= 0), Model, "the shape cannot be {shape:?}");
        (shape.into_iter().map(Size::from).collect(), DType::F32)
    };
    Ok((shape, n.int("dtype")?.map_or(Ok(dtype), tensor::dtype)?))
}

pub(super) fn uniform(b: &mut Builder, n: &mut Call, like: bool) -> Result<Value> {
    let ((shape, dtype), seed) = (result(b, n, like)?, seed(n)?);
    let (low, high) = (n.float("low", 0.0)?, n.float("high", 1.0)?);
    let drawn = draw(b, n, seed, (&shape, dtype))?;
    formula(b, drawn, |[share]| {
        // Rounding can reach the upper end, which is outside the range.
        let x = (share * (high - low) + low).cast(dtype);
        x.unless(x.cast(dtype.computed()).equals(high), low)
    })
}

/// By the Box-Muller transform.
pub(super) fn normal(b: &mut Builder, n: &mut Call, like: bool) -> Result<Value> {
    let ((shape, dtype), seed) = (result(b, n, like)?, seed(n)?);
    let (mean, scale) = (n.float("mean", 0.0)?, n.float("scale", 1.0)?);
    let drawn = draw(b, n, seed, (&shape, dtype))?;
    formula(b, drawn, |[tail, turn]| {
        let radius = ((-tail).map(Log1p) * -2.0).map(Sqrt);
        (radius * (turn * TAU).map(Cos) * scale + mean).cast(dtype)
    })
}

pub(super) fn bernoulli(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (p, (shape, dtype), seed) = (n.operand(0)?, result(b, n, true)?, seed(n)?);
    let ([share], wide) = (draw(b, n, seed, (&shape, b.dtype(p)))?, b.dtype(p).computed());
    formula(b, [share, p], |[share, p]| share.below(p.cast(wide)).cast(dtype))
}

/// A sample is the number of classes whose running total does not exceed a uniform share of the whole.
pub(super) fn multinomial(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (x, samples, seed) = (n.operand(0)?, n.count("sample_size")?.unwrap_or(1), seed(n)?);
    let dtype = n.int("dtype")?.map_or(Ok(DType::I32), tensor::dtype)?;
    let [batch, classes] = dimensions(b, x)?;
    b.require(Condition::at_most(1, &classes), "there are no classes")?;
    let most = Condition::at_most(&classes, 1i64 << MOST_CLASS_BITS);
    b.require(most, "there are more than 2^32 classes")?;
    let [share] = draw(b, n, seed, (&[batch.clone(), samples.into(), Size::ONE], DType::F64))?;
    let logits = b.reshape(x, &[batch.clone(), Size::ONE, classes.clone()])?;
    let weights = formula(b, [logits], |[logits]| {
        let logits = logits.cast(DType::F64);
        (logits - logits.reduce(ReduceOp::Max, &[2])).map(Exp)
    })?;
    let totals = b.add(Op::Scan(ReduceOp::Sum, 2), &[weights])?;
    let goal = formula(b, [totals, share], |[all, share]| share * all.reduce(ReduceOp::Max, &[2]))?;
    // A binary search for the first class whose total is beyond the goal.
    let (last, lookups) = (&classes - 1, [Lookup::Along(0), Lookup::Indexed]);
    let totals = b.reshape(totals, &[batch.clone(), classes.clone()])?;
    let mut chosen = zeros(b, DType::I64, &[batch.clone(), samples.into(), Size::ONE])?;
    let steps = (0..MOST_CLASS_BITS).rev().map(|bit| 1i64 << bit);
    for step in steps.filter(|&step| !classes.at_most(step)) {
        let probe = formula(b, [chosen], |[chosen]| (chosen + (step - 1) as f64).min(&last))?;
        let total = b.add(Op::Gather(lookups.into()), &[totals, probe])?;
        chosen = formula(b, [chosen, probe, total, goal], |[chosen, probe, total, goal]| {
            chosen.unless(total.at_most(goal), (probe + 1.0).min(&last))
        })?;
    }
    let chosen = b.cast(chosen, dtype)?;
    b.reshape(chosen, &[batch, samples.into()])
}

pub(super) fn dropout(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (x, stated) = (n.operand(0)?, n.float("ratio", 0.5)?);
    let (shape, dtype) = (b.shape(x).to_vec(), b.dtype(x));
    let ratio = n.optional(1).unwrap_or_else(|| b.scalar(Scalar::from_f64(DType::F64, stated)));
    let seed = n.int("seed")?.map(|seed| (seed ^ (seed >> 32)) as u32);
    let is_off = n.is_constant(b, 2)? && n.integers(b, 2)?.is_none_or(|mode| mode == [0]);
    if is_off {
        if n.wants(1) {
            let mask = if n.opset < 10 { dtype } else { DType::Bool };
            n.give(1, b.full(&shape, Scalar::from_int(mask, 1))?);
        }
        let known = match &b[ratio].op {
            Op::Weight { tensor, .. } => tensor.scalars().next(),
            _ => b.splat(ratio),
        };
        return b.composite(Composite::Dropout(Real(known.map_or(stated, Scalar::to_f64))), &[x]);
    }
    let (ratio, training) = (single(b, ratio)?, single(b, n.operand(2)?)?);
    let ([share], wide) = (draw(b, n, seed, (&shape, dtype))?, dtype.computed());
    let ratio = formula(b, [ratio, training], |[ratio, on]| ratio.cast(wide).unless(!on, 0.0))?;
    let kept = formula(b, [share, ratio], |[share, ratio]| share.at_least(ratio))?;
    n.give(1, kept);
    formula(b, [x, ratio, kept], |[x, ratio, kept]| {
        (x.cast(wide) / (-ratio + 1.0)).unless(!kept, 0.0).cast(dtype)
    })
}
