//! Giving convolutions the forms that targets have routines for.

use tenfuse_ir::graph::{ConvSpec, WindowSpec};
use tenfuse_ir::spell::pad::pad_axis;
use tenfuse_ir::{Graph, Op, Result, Size};

use crate::layout::row_major;
use crate::rewrite::rewrite;
use crate::simplify::materialize;
use crate::views::{address, positions, pull_to_base};

/// Makes a convolution in three dimensions one in two, for which targets have routines. Each plane
/// of the result joins the batch, and the planes that it sees join the channels.
///
/// ```text
/// y = conv x[n, c, d, h, w], k[o, c, 3, 3, 3]   =>   conv x[n*d, 3*c, h, w], k[o, 3*c, 3, 3]
/// ```
pub(crate) fn flatten_volumes(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| {
        let (Op::Conv(spec), [n, o, d, h, w]) = (&site.node.op, &site.node.ty.shape[..]) else {
            return Ok(None);
        };
        let (image, filter) = (b.shape(site.inputs[0]).to_vec(), b.shape(site.inputs[1]).to_vec());
        let (groups, channels, size) = (Size::from(spec.groups), &filter[1], &filter[2]);
        let x = pad_axis(b, site.inputs[0], 2, spec.padding[0].clone(), 0.0)?;
        let (stride, dilation) = (spec.strides[0], spec.dilations[0]);
        let planes = WindowSpec::new(2, size.clone(), stride, dilation);
        let x = b.add(Op::Window(planes), &[x])?;
        let x =
            b.reshape(x, &[n, &groups, channels, d, &image[3], &image[4], size].map(Size::clone))?;
        let x = b.permute(x, &[0, 3, 1, 6, 2, 4, 5])?;
        let joined = size * channels;
        let x = b.reshape(x, &[n * d, groups * &joined, image[3].clone(), image[4].clone()])?;
        let k = b.permute(site.inputs[1], &[0, 2, 1, 3, 4])?;
        let k = b.reshape(k, &[o, &joined, &filter[3], &filter[4]].map(Size::clone))?;
        let flat = ConvSpec::new(
            spec.padding[1..].into(),
            spec.strides[1..].into(),
            spec.dilations[1..].into(),
            spec.groups,
        );
        let y = b.add(Op::Conv(flat), &[x, k])?;
        let y = b.reshape(y, &[n, d, o, h, w].map(Size::clone))?;
        b.permute(y, &[0, 2, 1, 3, 4]).map(Some)
    })
}

/// Rearranges, once, the weights of a convolution that are a view of a constant which no strides
/// describe. They could not be packed otherwise.
///
/// ```text
/// y = conv x, reshape(permute k)   =>   y = conv x, constant
/// ```
pub(crate) fn gather_weights(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| {
        let (Op::Conv(_), &[x, weights]) = (&site.node.op, site.inputs) else { return Ok(None) };
        let (base, coords) = pull_to_base(b, weights, positions(b.shape(weights)));
        let index = address(b.shape(base), &row_major(coords.len()), &coords);
        let strided = (0..b[weights].ty.rank() as u32).all(|axis| index.stride(axis).is_some());
        let Some(tensor) = (!strided).then(|| materialize(b, weights)).flatten() else {
            return Ok(None);
        };
        let weights = b.add(Op::Constant(tensor), &[])?;
        Ok(Some(b.copy(site.node, &[x, weights])))
    })
}
