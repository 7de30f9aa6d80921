//! Products and convolutions of 8-bit integers, and of the floats that they stand for.

use tenfuse_ir::graph::{ConvSpec, Span};
use tenfuse_ir::{
    BinaryOp, Builder, Composite, DType, Graph, Op, Result, Scalar, Size, Tensor, Value,
};

use super::{centred, dequantized, viewed_like};
use crate::convolutions::as_images;
use crate::layout::row_major;
use crate::pattern::Pattern;
use crate::views::{address, is_steady, positions, pull_to_base};

/// No sum of this many products of 9-bit differences overflows an i32.
const MOST_TERMS: i64 = i32::MAX as i64 / (255 * 255);
/// The product of two scales up to this, times any sum, is finite.
const LARGEST_SCALE: f64 = 1e14;
/// How many pads may lie between a dequantised value and its reader.
const MOST_PADS: usize = 4;

/// Whether the zero points of an [`Composite::IntegerDot`] stay the same along each sum.
pub(crate) fn has_steady_zeros(graph: &Graph, inputs: &[Value]) -> bool {
    let rank = graph[inputs[0]].ty.rank();
    is_steady(graph, inputs[2], &[rank - 1]) && is_steady(graph, inputs[3], &[rank - 2])
}

/// Whether the input of an [`Composite::IntegerConv`] in two dimensions has one zero point, and the
/// weights one for each output channel.
pub(crate) fn has_channel_zeros(graph: &Graph, inputs: &[Value]) -> bool {
    graph[inputs[0]].ty.rank() == 4
        && is_steady(graph, inputs[2], &[0, 1, 2, 3])
        && is_steady(graph, inputs[3], &[1, 2, 3])
}

/// The one element that a value repeats, with rank 0.
fn uniform(b: &mut Builder, value: Value) -> Result<Option<Value>> {
    let base = b.base(value);
    (b[base].ty.count() == 1).then(|| b.reshape(base, &[])).transpose()
}

/// A value without its repetitions along `axes`, if it is steady along them. It still broadcasts
/// to its old shape.
fn narrowed(b: &mut Builder, mut value: Value, axes: &[usize]) -> Result<Option<Value>> {
    if let Some(element) = uniform(b, value)? {
        return Ok(Some(element));
    }
    let is_filled = |axis: &usize| Size::ONE.at_most(&b.shape(value)[*axis]);
    if !is_steady(b, value, axes) || !axes.iter().all(is_filled) {
        return Ok(None);
    }
    for &axis in axes {
        value = b.slice(value, axis, Span::new(0, 1))?;
    }
    listed(b, value).transpose().map(|vector| vector.or(Some(value)))
}

/// A view of a constant that has one long axis, as a constant itself. It is read here directly,
/// since constant folding would make a tensor as large as the weights for each view on the way.
fn listed(b: &mut Builder, value: Value) -> Option<Result<Value>> {
    let (tensor, ty) = (b.viewed_constant(value)?.clone(), b[value].ty.clone());
    let (shape, count) = (ty.static_shape()?, ty.count().as_usize()?);
    let axis = shape.iter().position(|&size| size == count)?;
    let (base, coords) = pull_to_base(b, value, positions(&ty.shape));
    let index = address(b.shape(base), &row_major(coords.len()), &coords);
    if tensor.len() == count && index == positions(&ty.shape)[axis] {
        return Some(b.reshape(base, &ty.shape));
    }
    let all: Vec<Scalar> = tensor.scalars().collect();
    let element = |at: usize| {
        let index = index.evaluate(&|atom| atom.is_position().then_some(at as i64))?;
        all.get(usize::try_from(index).ok()?).copied()
    };
    let elements: Vec<Scalar> = (0..count).map(element).collect::<Option<_>>()?;
    Some(Tensor::from_scalars(ty.dtype, &shape, elements).and_then(|x| b.add(Op::Constant(x), &[])))
}

/// A value that is `(codes - zero) * scale`, or as an i32 just the difference. Each part has its shape.
#[derive(Clone, Copy)]
struct Affine {
    codes: Value,
    zero: Value,
    scale: Option<Value>,
}

impl Affine {
    fn of(b: &mut Builder, value: Value, pads: usize) -> Result<Option<Self>> {
        let base = b.base(value);
        let found = match (b[base].op.clone(), b.dtype(base)) {
            (op @ Op::Pad(_), _) if pads > 0 => Self::padded(b, op, base, pads)?,
            (_, DType::I32) => {
                centred(b, base)?.map(|[codes, zero]| Self { codes, zero, scale: None })
            }
            _ => match dequantized(b, base).filter(|&(_, scale)| is_moderate(b, scale)) {
                Some((steps, scale)) => {
                    centred(b, steps)?.map(|[codes, zero]| Self { codes, zero, scale: Some(scale) })
                }
                None => None,
            },
        };
        let Some(Self { codes, zero, scale }) = found else { return Ok(None) };
        let scale = scale.map(|scale| viewed_like(b, value, scale)).transpose()?;
        Ok(Some(Self {
            codes: viewed_like(b, value, codes)?,
            zero: viewed_like(b, value, zero)?,
            scale,
        }))
    }

    /// Padding a value with zeros pads its codes with the zero point.
    fn padded(b: &mut Builder, pad: Op, value: Value, pads: usize) -> Result<Option<Self>> {
        let (x, fill, shape) = (b[value].inputs[0], b[value].inputs[1], b.shape(value).to_vec());
        if !b.splat(fill).is_some_and(|fill| fill.to_f64() == 0.0) {
            return Ok(None);
        }
        let Some(Self { codes, zero, scale }) = Self::of(b, x, pads - 1)? else { return Ok(None) };
        let scale = scale.map(|scale| uniform(b, scale)).transpose()?;
        let (Some(zero), None | Some(Some(_))) = (uniform(b, zero)?, scale) else {
            return Ok(None);
        };
        Ok(Some(Self {
            codes: b.add(pad, &[codes, zero])?,
            zero: b.broadcast_to(zero, &shape)?,
            scale: scale.flatten().map(|scale| b.broadcast_to(scale, &shape)).transpose()?,
        }))
    }

    /// Both factors of a contraction, whose sums have this many terms.
    fn pair(b: &mut Builder, inputs: &[Value], terms: &Size) -> Result<Option<[Self; 2]>> {
        // A sum of integers wraps as it should, but one of floats must not.
        if b.dtype(inputs[0]) != DType::I32 && !terms.at_most(MOST_TERMS) {
            return Ok(None);
        }
        let Some(left) = Self::of(b, inputs[0], MOST_PADS)? else { return Ok(None) };
        Ok(Self::of(b, inputs[1], MOST_PADS)?.map(|right| [left, right]))
    }
}

fn is_moderate(graph: &Graph, scale: Value) -> bool {
    let moderate = |scale: f64| scale.abs() <= LARGEST_SCALE;
    graph.viewed_constant(scale).is_some_and(|all| all.scalars().all(|x| moderate(x.to_f64())))
}

/// The scales of both factors, without the axes along which each must be steady. Integers have none.
fn scales(
    b: &mut Builder,
    factors: [Affine; 2],
    axes: [&[usize]; 2],
) -> Result<Option<Option<[Value; 2]>>> {
    let [Some(left), Some(right)] = factors.map(|factor| factor.scale) else {
        return Ok(Some(None));
    };
    let both = narrowed(b, left, axes[0])?.zip(narrowed(b, right, axes[1])?);
    Ok(both.map(|(left, right)| Some([left, right])))
}

/// Sums of products of codes, as the floats that they stand for.
fn rescaled(b: &mut Builder, sums: Value, scales: Option<[Value; 2]>) -> Result<Value> {
    let Some([left, right]) = scales else { return Ok(sums) };
    let (factor, shape) = (b.binary(BinaryOp::Mul, left, right)?, b.shape(sums).to_vec());
    let (sums, factor) = (b.cast(sums, DType::F32)?, b.broadcast_to(factor, &shape)?);
    b.binary(BinaryOp::Mul, sums, factor)
}

/// The product of two factors in i32 or f32, if both are made of 8-bit codes.
pub(super) fn integer_dot(b: &mut Builder, factors: [Value; 2]) -> Result<Option<Value>> {
    let last = b[factors[0]].ty.rank() - 1;
    let terms = b.shape(factors[0])[last].clone();
    let Some(pair @ [left, right]) = Affine::pair(b, &factors, &terms)? else { return Ok(None) };
    let inputs = [left.codes, right.codes, left.zero, right.zero];
    let scales = scales(b, pair, [&[last], &[last - 1]])?;
    let Some(scales) = scales.filter(|_| has_steady_zeros(b, &inputs)) else { return Ok(None) };
    let sums = b.composite(Composite::IntegerDot, &inputs)?;
    rescaled(b, sums, scales).map(Some)
}

/// The same for a convolution whose result has this shape.
pub(super) fn integer_conv(
    b: &mut Builder,
    spec: &ConvSpec,
    inputs: &[Value],
    shape: &[Size],
) -> Result<Option<Value>> {
    let terms: Size = b.shape(inputs[1])[1..].iter().product();
    let Some(pair @ [x, weights]) = Affine::pair(b, inputs, &terms)? else { return Ok(None) };
    let all: Vec<usize> = (0..shape.len()).collect();
    let (Some(zero), Some(zeros), Some(mut scales)) = (
        uniform(b, x.zero)?,
        narrowed(b, weights.zero, &all[1..])?,
        scales(b, pair, [&all, &all[1..]])?,
    ) else {
        return Ok(None);
    };
    let sums =
        as_images(b, spec, [x.codes, weights.codes], zero, shape, |b, spec, [x, weights]| {
            let ([image, filter], zeros) =
                ([x, weights].map(|of| b.shape(of).to_vec()), b.along(zeros, 0, 4)?);
            let inputs =
                [x, weights, b.broadcast_to(zero, &image)?, b.broadcast_to(zeros, &filter)?];
            b.composite(Composite::IntegerConv(spec), &inputs)
        })?;
    if let Some([_, by_channel]) = &mut scales {
        *by_channel = b.along(*by_channel, 1, shape.len())?;
    }
    sums.map(|sums| rescaled(b, sums, scales)).transpose()
}
