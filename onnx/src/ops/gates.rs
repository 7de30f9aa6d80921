//! The small fused steps that LLM exporters write around linear attention and residual streams.

use tenfuse_ops::activation::swish;
use tenfuse_ops::gates;

use super::prelude::*;

/// `x` with the last axis split into `num_branches` streams, unless it has an axis for them already.
fn streams(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let Some(count) = n.count_or_zero("num_branches")? else {
        ensure!(rank(b, x) > 1, Model, "{} has no axis of branches", b[x].ty);
        return Ok(x);
    };
    let last = ops::axis(-1, rank(b, x))?;
    let (outer, width) = (&b.shape(x)[..last], b.shape(x)[last].floor_div(count));
    b.reshape(x, &[outer, &[count.into(), width]].concat())
}

/// A gate for each stream, or for each element of one, in a shape that broadcasts to the `streams`.
fn per_stream(b: &mut Builder, gate: Value, streams: Value) -> Result {
    let (mut shape, last) = (b.shape(streams).to_vec(), rank(b, streams) - 1);
    if rank(b, gate) == last {
        shape[last] = b.shape(gate)[last - 1].floor_div(shape[last - 1].maximum(1));
        return b.reshape(gate, &shape);
    }
    ensure!(rank(b, gate) == last + 1, Model, "the gates {} do not fit the streams", b[gate].ty);
    Ok(gate)
}

fn shaped_like(b: &mut Builder, y: Value, x: Value) -> Result {
    let shape = b.shape(x).to_vec();
    b.reshape(y, &shape)
}

pub fn rms_norm(b: &mut Builder, n: &mut Call) -> Result {
    let by_swish =
        n.choice("activation", &[("silu", true), ("swish", true), ("sigmoid", false)])?;
    gates::gated_rms_norm(b, n.operands()?, n.float("epsilon", 1e-5)?, by_swish)
}

pub fn add(b: &mut Builder, n: &mut Call) -> Result {
    let [x, y, gate] = n.operands()?;
    gates::add_gated(b, x, [y, gate])
}

pub fn scaled_silu(b: &mut Builder, n: &mut Call) -> Result {
    let (x, alpha) = (n.operand(0)?, n.float("alpha", 1.0)?);
    let factor = match n.optional(1) {
        Some(factor) => single(b, factor)?,
        None => b.scalar(Scalar::from_f64(DType::F32, alpha)),
    };
    gates::times(b, x, factor).and_then(|x| swish(b, x, 1.0))
}

pub fn linear_attention(b: &mut Builder, n: &mut Call) -> Result {
    let rate = n.optional(3);
    if n.wants(1) {
        n.give(1, b.unary(UnaryOp::Sigmoid, required("b", rate)?)?);
    }
    gates::decay(b, n.operands()?)
}

pub fn branchwise_norm(b: &mut Builder, n: &mut Call) -> Result {
    let x = streams(b, n)?;
    let y = gates::norm_by_stream(b, x, n.optional(1), n.float("epsilon", 1e-5)?)?;
    shaped_like(b, y, n.operand(0)?)
}

pub fn pre_mix(b: &mut Builder, n: &mut Call) -> Result {
    let x = streams(b, n)?;
    let gate = per_stream(b, n.operand(1)?, x)?;
    gates::merge_streams(b, [x, gate], n.float("reduction_scale", 1.0)?)
}

pub fn post_mix(b: &mut Builder, n: &mut Call) -> Result {
    let x = streams(b, n)?;
    let gate = per_stream(b, n.operand(2)?, x)?;
    let y = gates::feed_streams(b, [x, n.operand(1)?, gate], n.optional(3))?;
    shaped_like(b, y, n.operand(0)?)
}
