//! Layers whose training-time machinery is dead weight in inference.

use tenfuse_ir::{Composite, Graph, Op, Result};

use crate::rewrite::rewrite;

/// Turns normalisation layers into a bare normalisation and a multiply-add, and drops dropout. A
/// batch norm's factor and shift then fold to constants, and from there into a convolution.
///
/// ```text
/// y = batch_norm x, g, b, m, v   =>   k = g / sqrt(v + eps); y = x * k + (b - m * k)
/// y = layer_norm x, g, b         =>   y = (standardize x) * g + b
/// y = dropout x                  =>   y = x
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
        _ => Ok(None),
    })
}
