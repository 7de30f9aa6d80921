//! Giving convolutions the forms that targets have routines for.

use tenfuse_ir::graph::{ConvSpec, WindowSpec};
use tenfuse_ir::{Builder, Graph, Op, Result, Size, Value};
use tenfuse_ops::pad::pad_or_crop;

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
        let (Op::Conv(spec), shape @ [_, _, _, _, _]) = (&site.node.op, &site.node.ty.shape[..])
        else {
            return Ok(None);
        };
        as_float_images(b, spec, site.inputs, shape)
    })
}

/// [`as_images`] for an [`Op::Conv`].
pub(crate) fn as_float_images(
    b: &mut Builder,
    spec: &ConvSpec,
    inputs: &[Value],
    shape: &[Size],
) -> Result<Option<Value>> {
    let zero = b.number(inputs[0], 0.0);
    as_images(b, spec, [inputs[0], inputs[1]], zero, shape, |b, spec, inputs| {
        b.add(Op::Conv(spec), &inputs)
    })
}

/// A convolution in up to three dimensions with a result of this shape, made from one in two that
/// `convolve` builds. Padding is the rank-0 `fill`.
pub(crate) fn as_images(
    b: &mut Builder,
    spec: &ConvSpec,
    [x, k]: [Value; 2],
    fill: Value,
    shape: &[Size],
    convolve: impl FnOnce(&mut Builder, ConvSpec, [Value; 2]) -> Result<Value>,
) -> Result<Option<Value>> {
    let (image, filter, mut spec) = (b.shape(x).to_vec(), b.shape(k).to_vec(), spec.clone());
    let [n, o, d, h, w] = shape else {
        let Some(missing) = 4usize.checked_sub(shape.len()) else { return Ok(None) };
        let [x, k] = [(x, image), (k, filter)].map(|(operand, mut shape)| {
            shape.splice(2..2, vec![Size::ONE; missing]);
            b.reshape(operand, &shape)
        });
        spec.padding.splice(..0, vec![Default::default(); missing]);
        spec.strides.splice(..0, vec![1; missing]);
        spec.dilations.splice(..0, vec![1; missing]);
        let y = convolve(b, spec, [x?, k?])?;
        return b.reshape(y, shape).map(Some);
    };
    let (groups, channels, size) = (Size::from(spec.groups), &filter[1], &filter[2]);
    let mut padding = vec![Default::default(); 5];
    padding[2] = spec.padding.remove(0);
    let x = pad_or_crop(b, x, fill, &padding)?;
    let planes = WindowSpec::new(2, size.clone(), spec.strides.remove(0), spec.dilations.remove(0));
    let x = b.add(Op::Window(planes), &[x])?;
    let x =
        b.reshape(x, &[n, &groups, channels, d, &image[3], &image[4], size].map(Size::clone))?;
    let x = b.permute(x, &[0, 3, 1, 6, 2, 4, 5])?;
    let joined = size * channels;
    let x = b.reshape(x, &[n * d, groups * &joined, image[3].clone(), image[4].clone()])?;
    let k = b.permute(k, &[0, 2, 1, 3, 4])?;
    let k = b.reshape(k, &[o, &joined, &filter[3], &filter[4]].map(Size::clone))?;
    let y = convolve(b, spec, [x, k])?;
    let y = b.reshape(y, &[n, d, o, h, w].map(Size::clone))?;
    b.permute(y, &[0, 2, 1, 3, 4]).map(Some)
}

/// Rearranges, once, the weights of a convolution that are a view of a constant which no strides
/// describe. They could not be packed otherwise.
///
/// ```text
/// y = conv x, reshape(permute k)   =>   y = conv x, constant
/// ```
pub(crate) fn gather_weights(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| {
        let (Some(_), &[_, weights, ..]) = (site.node.op.conv_spec(), site.inputs) else {
            return Ok(None);
        };
        let (base, coords) = pull_to_base(b, weights, positions(b.shape(weights)));
        let index = address(b.shape(base), &row_major(coords.len()), &coords);
        let strided = (0..b[weights].ty.rank() as u32).all(|axis| index.stride(axis).is_some());
        let Some(tensor) = (!strided).then(|| materialize(b, weights)).flatten() else {
            return Ok(None);
        };
        let mut inputs = site.inputs.to_vec();
        inputs[1] = b.add(Op::Constant(tensor), &[])?;
        Ok(Some(b.copy(site.node, &inputs)))
    })
}
