//! Reducing a graph to what fusion and the target can handle.

use tenfuse_ir::graph::{ConvSpec, WindowSpec};
use tenfuse_ir::{
    BinaryOp, Builder, Claim, DType, Graph, Op, ReduceOp, Result, Scalar, Size, Target, Value,
};

use crate::anchors::{facts, split_mask};
use crate::convolutions::as_float_images;
use crate::pattern::Pattern;
use crate::rewrite::rewrite;
use crate::widened::widen_constant;

/// With no more outputs than this in a group, a copy of the windows is not read often enough to pay
/// for making it.
const FEW_OUTPUTS: i64 = 3;

/// Inlines composites, and spells out the contractions that the target has no routine for. What
/// remains of dot, conv and attention becomes an anchor. Empty tensors become constants, so that
/// no kernel has an extent of a constant 0.
///
/// ```text
/// y = softmax x           =>   e = exp(x - max(x)); y = e * (1 / sum(e))
/// y = dot a, b   (f16)    =>   y = cast(dot(cast a, cast b))     if the target claims only f32
/// y = dot a, b   (i32)    =>   y = sum(broadcast a * broadcast b)
/// ```
pub(crate) fn legalize(graph: &Graph, target: &dyn Target) -> Result<Graph> {
    let mut graph = step(graph, target)?;
    // A decomposition may use simpler composites and contractions, but never itself.
    while graph.nodes().any(|(value, _)| !is_legal(&graph, value, target)) {
        graph = step(&graph, target)?;
    }
    Ok(graph)
}

/// Whether a value is a contraction that the target has a routine for, in this type.
pub(crate) fn is_claimed(graph: &Graph, value: Value, dtype: DType, target: &dyn Target) -> bool {
    let claim = facts(&graph[value].op).and_then(|anchor| (anchor.claim)(graph, value, dtype));
    claim.is_some_and(|claim| target.claims(claim))
}

fn is_empty(graph: &Graph, value: Value) -> bool {
    graph.shape(value).contains(&Size::ZERO)
}

fn is_legal(graph: &Graph, value: Value, target: &dyn Target) -> bool {
    let node = &graph[value];
    if is_empty(graph, value) {
        return matches!(node.op, Op::Input(_)) || graph.splat(value).is_some();
    }
    let has_empty_operand = node.inputs.iter().any(|&input| is_empty(graph, input));
    match &node.op {
        Op::Conv(spec) if spec.strides.len() != 2 => false,
        op if let Some(anchor) = facts(op) => {
            // An attention's mask is added in the wide type.
            let ((operands, mask), dtype) = (split_mask(node), node.ty.dtype);
            let one_type = operands.iter().all(|&operand| graph.dtype(operand) == dtype)
                && mask.is_none_or(|mask| [dtype, dtype.computed()].contains(&graph.dtype(mask)));
            !has_empty_operand
                && (anchor.is_coded || one_type)
                && is_claimed(graph, value, node.ty.dtype, target)
        }
        Op::Composite(_) => false,
        Op::Reduce(..) => !has_empty_operand && graph[node.inputs[0]].ty != node.ty,
        _ => true,
    }
}

fn step(graph: &Graph, target: &dyn Target) -> Result<Graph> {
    rewrite(graph, |b, site| {
        if is_legal(graph, site.value, target) {
            return Ok(None);
        }
        let (op, ty, inputs) = (&site.node.op, &site.node.ty, site.inputs);
        let has_empty_operand = inputs.iter().any(|&input| is_empty(b, input));
        let claimed = |dtype| is_claimed(graph, site.value, dtype, target);
        let zero = Scalar::from_f64(ty.dtype, 0.0);
        match op {
            _ if is_empty(graph, site.value) => b.full(&ty.shape, zero),
            Op::Reduce(op, _) if has_empty_operand => b.full(&ty.shape, op.identity(ty.dtype)),
            Op::Reduce(..) => Ok(inputs[0]),
            Op::Conv(_) if has_empty_operand && !is_empty(b, inputs[1]) => {
                convolve_padding(b, inputs[1], &ty.shape)
            }
            Op::Dot | Op::Conv(_) if has_empty_operand => b.full(&ty.shape, zero),
            Op::Conv(spec) if spec.strides.len() < 2 && claimed(ty.dtype) => {
                return as_float_images(b, spec, inputs, &ty.shape);
            }
            Op::Composite(composite) if !ty.dtype.is_half() || !claimed(DType::F32) => {
                composite.expand(b, inputs)
            }
            _ if ty.dtype.is_half() => {
                let wide = inputs.iter().map(|&input| widen(b, input));
                let wide: Vec<Value> = wide.collect::<Result<_>>()?;
                let result = b.add(op.clone(), &wide)?;
                b.cast(result, ty.dtype)
            }
            Op::Conv(spec) => {
                let has_products = target.claims(Claim::MatMul(ty.dtype));
                spell_conv(b, spec, inputs, &ty.shape, has_products)
            }
            _ => spell_dot(b, inputs, &ty.shape),
        }
        .map(Some)
    })
}

/// A convolution of nothing but padding: 0, or NaN for a filter with a weight that is not finite.
fn convolve_padding(b: &mut Builder, weights: Value, shape: &[Size]) -> Result<Value> {
    let terms = b.binary_with(BinaryOp::Mul, weights, 0.0)?;
    let sums = b.reduce(ReduceOp::Sum, terms, &Vec::from_iter(1..shape.len()))?;
    let sums = b.along(sums, 1, shape.len())?;
    b.broadcast_to(sums, shape)
}

/// Casts to f32 beneath any broadcast, so that a weight is converted once and not once per batch.
fn widen(b: &mut Builder, value: Value) -> Result<Value> {
    if b.viewed_constant(value).is_some() {
        return widen_constant(b, value);
    }
    let Op::Broadcast(shape) = b[value].op.clone() else { return b.cast(value, DType::F32) };
    let wide = b.cast(b[value].inputs[0], DType::F32)?;
    b.broadcast_to(wide, &shape)
}

fn with_unit_axis(b: &mut Builder, value: Value, axis: usize) -> Result<Value> {
    let mut shape = b.shape(value).to_vec();
    shape.insert(axis, Size::ONE);
    b.reshape(value, &shape)
}

fn spell_dot(b: &mut Builder, inputs: &[Value], shape: &[Size]) -> Result<Value> {
    let rank = shape.len();
    let left = with_unit_axis(b, inputs[0], rank)?;
    let right = with_unit_axis(b, inputs[1], rank - 2)?;
    let products = b.binary(BinaryOp::Mul, left, right)?;
    let sums = b.reduce(ReduceOp::Sum, products, &[rank - 1])?;
    b.reshape(sums, shape)
}

/// Sums over `[batch, group, output, channel, image.., window..]`, or multiplies the weights of
/// each group by a copy of its windows, if the target `has_products` and that is worth the copy.
fn spell_conv(
    b: &mut Builder,
    spec: &ConvSpec,
    inputs: &[Value],
    shape: &[Size],
    has_products: bool,
) -> Result<Value> {
    let filter = b.shape(inputs[1]).to_vec();
    let (window, groups) = (&filter[2..], Size::from(spec.groups));
    let zero = b.number(inputs[0], 0.0);
    let padding = [&[Default::default(), Default::default()], &spec.padding[..]].concat();
    let mut x = b.add(Op::Pad(padding), &[inputs[0], zero])?;
    for (axis, size) in window.iter().enumerate() {
        let (stride, dilation) = (spec.strides[axis], spec.dilations[axis]);
        let window = WindowSpec::new(axis + 2, size.clone(), stride, dilation);
        x = b.add(Op::Window(window), &[x])?;
    }
    let outputs = filter[0].floor_div(&groups);
    if has_products && !outputs.at_most(FEW_OUTPUTS) {
        let (rank, batch) = (window.len(), shape[0].clone());
        let leading = [batch.clone(), groups.clone(), filter[1].clone()];
        let x = b.reshape(x, &[&leading, &shape[2..], window].concat())?;
        let order = [0, 1, 2].into_iter().chain(3 + rank..3 + 2 * rank).chain(3..3 + rank);
        let x = b.permute(x, &order.collect::<Vec<_>>())?;
        let [terms, pixels]: [Size; 2] = [&filter[1..], &shape[2..]].map(|of| of.iter().product());
        let x = b.reshape(x, &[batch.clone(), groups.clone(), terms.clone(), pixels])?;
        let w =
            b.reshape(inputs[1], &[Size::ONE, groups.clone(), outputs.clone(), terms.clone()])?;
        let w = b.broadcast_to(w, &[batch, groups, outputs, terms])?;
        let y = b.add(Op::Dot, &[w, x])?;
        return b.reshape(y, shape);
    }
    let leading = [shape[0].clone(), groups.clone(), Size::ONE, filter[1].clone()];
    let x = b.reshape(x, &[&leading, &shape[2..], window].concat())?;
    let leading = [Size::ONE, groups, outputs, filter[1].clone()];
    let w =
        b.reshape(inputs[1], &[&leading, &vec![Size::ONE; window.len()][..], window].concat())?;
    let products = b.binary(BinaryOp::Mul, x, w)?;
    let axes: Vec<usize> = [3].into_iter().chain(4 + window.len()..4 + 2 * window.len()).collect();
    let sums = b.reduce(ReduceOp::Sum, products, &axes)?;
    b.reshape(sums, shape)
}
