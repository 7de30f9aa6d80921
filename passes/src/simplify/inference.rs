//! Layers whose training-time machinery is dead weight in inference.

use tenfuse_ir::{BinaryOp, Builder, CompareOp, Composite, Graph, Op, ReduceOp, Result, Value};

use crate::pattern::Pattern;
use crate::rewrite::rewrite;

/// Turns normalisation layers into a bare normalisation and a multiply-add, and drops dropout. A
/// batch norm's factor and shift then fold to constants, and from there into a convolution.
///
/// ```text
/// y = batch_norm x, g, b, m, v   =>   k = g / sqrt(v + eps); y = x * k + (b - m * k)
/// y = layer_norm x, g, b         =>   y = (standardize x) * g + b
/// y = dropout x                  =>   y = x
/// ```
///
/// It also shortens two spellings that are as they are only for the sake of their gradients:
///
/// ```text
/// y = select(6 <= x, 6, relu x)  =>   y = clip x, 0, 6
/// y = clip x, low, inf           =>   y = max x, low
/// ```
pub(crate) fn simplify_inference(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| match &site.node.op {
        Op::Composite(
            layer @ (Composite::Dropout(_)
            | Composite::StopGradient
            | Composite::BatchNorm { .. }
            | Composite::LayerNorm(..)
            | Composite::RmsNorm(..)
            | Composite::InstanceNorm(_)
            | Composite::GroupNorm(..)),
        ) => layer.expand(b, site.inputs).map(Some),
        Op::Composite(Composite::Clip) => one_sided(b, site.inputs),
        Op::Select => capped_relu(b, site.inputs).transpose(),
        _ => Ok(None),
    })
}

fn one_sided(b: &mut Builder, inputs: &[Value]) -> Result<Option<Value>> {
    let &[x, low, high] = inputs else { return Ok(None) };
    let is_open = |bound: Value, op: ReduceOp| {
        b.shape(bound).is_empty() && b.splat(bound) == Some(op.identity(b.dtype(x)))
    };
    match (is_open(low, ReduceOp::Max), is_open(high, ReduceOp::Min)) {
        (false, true) => b.binary(BinaryOp::Max, x, low).map(Some),
        (true, false) => b.binary(BinaryOp::Min, x, high).map(Some),
        _ => Ok(None),
    }
}

fn capped_relu(b: &mut Builder, inputs: &[Value]) -> Option<Result<Value>> {
    let &[condition, top, relu] = inputs else { return None };
    let (Op::Compare(CompareOp::Le), &[limit, x]) = (&b[condition].op, &b[condition].inputs[..])
    else {
        return None;
    };
    let top = b.float(top).filter(|&top| top > 0.0 && b.float(limit) == Some(top))?;
    (b[relu].op == Op::Composite(Composite::Relu) && b[relu].inputs == [x]).then(|| {
        let operands = [x, b.number(x, 0.0), b.number(x, top)];
        b.composite(Composite::Clip, &operands)
    })
}
