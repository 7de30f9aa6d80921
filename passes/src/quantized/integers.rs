//! Products and convolutions of 8-bit integers.

use tenfuse_ir::graph::{ConvSpec, WindowSpec};
use tenfuse_ir::{Builder, Composite, Graph, Op, Result, Size, Value, limits};

use super::centred;
use crate::pattern::Pattern;
use crate::views::{positions, pull_to_base};

/// Whether the zero points of an [`Composite::IntegerDot`] stay the same along each sum.
pub(crate) fn has_steady_zeros(graph: &Graph, inputs: &[Value]) -> bool {
    let rank = graph[inputs[0]].ty.rank();
    is_steady(graph, inputs[2], rank - 1) && is_steady(graph, inputs[3], rank - 2)
}

fn is_steady(graph: &Graph, value: Value, axis: usize) -> bool {
    let (_, coords) = pull_to_base(graph, value, positions(graph.shape(value)));
    !coords.iter().any(|coord| coord.uses_axis(axis as u32))
}

pub(super) fn integer_dot(
    b: &mut Builder,
    left: [Value; 2],
    right: [Value; 2],
) -> Result<Option<Value>> {
    let inputs = [left[0], right[0], left[1], right[1]];
    has_steady_zeros(b, &inputs).then(|| b.composite(Composite::IntegerDot, &inputs)).transpose()
}

/// Multiplies `[batch * positions, channels * window]` by `[channels * window, outputs]`.
pub(super) fn integer_conv(
    b: &mut Builder,
    spec: &ConvSpec,
    inputs: &[Value],
    shape: &[Size],
) -> Result<Option<Value>> {
    let (Some([x, zero]), Some(weights)) = (centred(b, inputs[0])?, centred(b, inputs[1])?) else {
        return Ok(None);
    };
    let (zero, rank, filter) = (b.base(zero), shape.len(), b.shape(inputs[1]).to_vec());
    if spec.groups != 1 || b[zero].ty.count() != 1 || 2 * rank - 2 > limits::AXES {
        return Ok(None);
    }
    // Padding with the zero point adds nothing to a sum.
    let zero = b.reshape(zero, &[])?;
    let padding = [&[Default::default(), Default::default()], &spec.padding[..]].concat();
    let mut x = b.add(Op::Pad(padding), &[x, zero])?;
    for (axis, size) in filter[2..].iter().enumerate() {
        let (stride, dilation) = (spec.strides[axis], spec.dilations[axis]);
        let window = WindowSpec::new(axis + 2, size.clone(), stride, dilation);
        x = b.add(Op::Window(window), &[x])?;
    }
    let order: Vec<usize> = [0].into_iter().chain(2..rank).chain([1]).collect();
    let x = b.permute(x, &[order.clone(), (rank..2 * rank - 2).collect()].concat())?;
    let last: Vec<Size> = order.iter().map(|&axis| shape[axis].clone()).collect();
    let depth: Size = filter[1..].iter().product();
    let rows = [last[..rank - 1].iter().product(), depth.clone()];
    let left = [b.reshape(x, &rows)?, b.broadcast_to(zero, &rows)?];
    let [codes, zeros] = weights.map(|operand| {
        let matrix = b.reshape(operand, &[filter[0].clone(), depth.clone()])?;
        b.transpose(matrix)
    });
    let Some(product) = integer_dot(b, left, [codes?, zeros?])? else { return Ok(None) };
    let product = b.reshape(product, &last)?;
    let back: Vec<usize> = [0, rank - 1].into_iter().chain(1..rank - 1).collect();
    b.permute(product, &back).map(Some)
}
