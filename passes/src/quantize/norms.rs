//! Folding batch norms into the convolutions before them, ahead of rounding the filters.

use tenfuse_ir::formula::formula;
use tenfuse_ir::{BinaryOp, Composite, Graph, Op, Result, Scalar, Size, UnaryOp};

use super::keep::Keep;
use crate::fixed::fixed_values;
use crate::pattern::Pattern;
use crate::rewrite::{rewrite, users};

/// Moves a batch norm's factor into the filters, and applies the norm to the bias alone. Nothing is
/// evaluated, so the weights keep their names. A kept norm stays.
///
/// ```text
/// y = batch_norm (conv(x, w) + c), g, b, m, v   =>
/// y = conv(x, w * g / sqrt(v + eps)) + batch_norm c, g, b, m, v
/// ```
pub(super) fn fold_batch_norms(graph: &Graph, keep: &Keep) -> Result<Graph> {
    let (fixed, users) = (fixed_values(graph), users(graph));
    rewrite(graph, |b, site| {
        let (op, inputs) = (&site.node.op, &site.node.inputs);
        let Op::Composite(Composite::BatchNorm { epsilon, .. }) = op else { return Ok(None) };
        if inputs[1..].iter().chain([&site.value]).any(|&x| keep.holds(graph, x)) {
            return Ok(None);
        }
        let sums = graph.either_way(inputs[0], BinaryOp::Add);
        let biased = sums.map(|(conv, bias)| (conv, Some(graph.unbroadcast(bias))));
        let found = biased.chain([(inputs[0], None)]).find(|&(conv, bias)| {
            matches!(graph[conv].op, Op::Conv(_))
                && (users[conv], users[inputs[0]]) == (1, 1)
                && inputs[1..].iter().chain(&bias).all(|&parameter| fixed[parameter])
                && fixed[graph[conv].inputs[1]]
        });
        let Some((conv, bias)) = found else { return Ok(None) };
        let [x, filters] = [0, 1].map(|operand| site.copy_of(graph[conv].inputs[operand]));
        let (dtype, rank) = (site.node.ty.dtype, site.node.ty.rank());

        let mut channels = vec![Size::ONE; rank];
        channels[1] = site.node.ty.shape[1].clone();
        let mut shift = b.full(&channels, Scalar::from_int(dtype, 0))?;
        if let Some(bias) = bias {
            shift = b.binary(BinaryOp::Add, shift, site.copy_of(bias))?;
        }
        let shift = b.add(op.clone(), &[&[shift], &site.inputs[1..]].concat())?;

        let (scale, variance) =
            (b.along(site.inputs[1], 0, rank)?, b.along(site.inputs[4], 0, rank)?);
        let filters = formula(b, [filters, scale, variance], |operands| {
            let [filters, scale, variance] = operands.map(|x| x.cast(dtype.computed()));
            (filters * (scale / (variance + epsilon.0).map(UnaryOp::Sqrt))).cast(dtype)
        })?;
        b.set_origin(graph[conv].origin.clone());
        let convolved = b.copy(&graph[conv], &[x, filters]);
        b.set_origin(site.node.origin.clone());
        b.binary(BinaryOp::Add, convolved, shift).map(Some)
    })
}
