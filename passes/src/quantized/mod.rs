//! Finding products of quantised operands, before constant folding widens their weights.

mod blocks;
mod integers;
mod lookups;
mod moves;
mod tables;

use tenfuse_ir::{BinaryOp, Builder, DType, Graph, Op, Result, Scalar, Value};

use self::blocks::block_dot;
pub(crate) use self::blocks::has_fixed_blocks;
pub(crate) use self::integers::{has_channel_zeros, has_steady_zeros};
use self::integers::{integer_conv, integer_dot};
use self::lookups::gather_codes;
pub(crate) use self::moves::move_codes;
pub(crate) use self::tables::tabulate;
use crate::contractions::merge_rows;
use crate::pattern::Pattern;
use crate::rewrite::rewrite;

/// Finds products and convolutions of 8-bit integers less their zero points, or of the floats that
/// those stand for, and products with constant weights that have a scale for each block of a column.
///
/// ```text
/// y = dot (i32(a) - i32(p)), (i32(b) - i32(q))         =>   y = integer_dot a, b, p, q
/// y = conv dequantize(a), dequantize(b)                =>   y = f32(integer_conv a, b, p, q) * s
/// y = dot x, f32(i32(w) - i32(z)) * repeat(s, 32)      =>   y = block_dot x, pairs(w), s, z
/// ```
pub(crate) fn recognize_quantized(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| {
        let (ty, inputs) = (&site.node.ty, site.inputs);
        let found = match (&site.node.op, ty.dtype) {
            (Op::Dot, DType::I32) => {
                let factors = merge_rows(b, inputs)?.unwrap_or([inputs[0], inputs[1]]);
                integer_dot(b, factors)?
            }
            (Op::Conv(spec), DType::I32 | DType::F32) => integer_conv(b, spec, inputs, &ty.shape)?,
            (Op::Dot, DType::F32) if is_dequantized(b, inputs[1]) => {
                let factors = merge_rows(b, inputs)?.unwrap_or([inputs[0], inputs[1]]);
                match integer_dot(b, factors)? {
                    None => block_dot(b, factors)?,
                    found => found,
                }
            }
            (Op::Dot, dtype) if dtype.is_half() => match uncast(b, inputs[1])? {
                Some(weights) if is_dequantized(b, weights) => {
                    let factors = [inputs[0], weights];
                    let factors = merge_rows(b, &factors)?.unwrap_or(factors);
                    block_dot(b, factors)?
                }
                _ => None,
            },
            (gather @ Op::Gather(_), _) => gather_codes(b, gather, inputs)?,
            _ => None,
        };
        found.map(|product| b.reshape(product, &ty.shape)).transpose()
    })
}

/// The views that lead from `value` down to its base, applied to another value of that one's shape.
pub(crate) fn viewed_like(b: &mut Builder, mut value: Value, other: Value) -> Result<Value> {
    let mut views = Vec::new();
    while b[value].op.is_view() {
        views.push(b[value].op.clone());
        value = b[value].inputs[0];
    }
    views.into_iter().rev().try_fold(other, |viewed, view| b.add(view, &[viewed]))
}

/// What a value is a cast of, beneath any views.
fn uncast(b: &mut Builder, value: Value) -> Result<Option<Value>> {
    let base = &b[b.base(value)];
    let operand = matches!(base.op, Op::Cast(_)).then(|| base.inputs[0]);
    operand.map(|x| viewed_like(b, value, x)).transpose()
}

/// The 8-bit integers that an i32 value is a cast of.
fn narrow(b: &mut Builder, value: Value) -> Result<Option<Value>> {
    Ok(uncast(b, value)?.filter(|&x| b.dtype(value) == DType::I32 && is_byte(b, x)))
}

/// The 8-bit codes and zero points of which an i32 value is the difference.
pub(crate) fn centred(b: &mut Builder, value: Value) -> Result<Option<[Value; 2]>> {
    if let Some(codes) = narrow(b, value)? {
        let (shape, zero) = (b.shape(codes).to_vec(), Scalar::from_int(b.dtype(codes), 0));
        return Ok(Some([codes, b.full(&shape, zero)?]));
    }
    let Some((codes, zero)) = b.binary_of(b.base(value), BinaryOp::Sub) else { return Ok(None) };
    match (narrow(b, codes)?, narrow(b, zero)?) {
        (Some(codes), Some(zero)) if b.dtype(codes) == b.dtype(zero) => {
            Ok(Some([viewed_like(b, value, codes)?, viewed_like(b, value, zero)?]))
        }
        _ => Ok(None),
    }
}

/// The integers and the scale, if a value is a view of the one cast to f32 times the other.
fn dequantized(graph: &Graph, value: Value) -> Option<(Value, Value)> {
    graph.either_way(graph.base(value), BinaryOp::Mul).find_map(|(steps, scale)| {
        let integers = *graph[steps].inputs.first()?;
        let fits = graph[steps].op == Op::Cast(DType::F32) && graph.dtype(integers) == DType::I32;
        fits.then_some((integers, scale))
    })
}

fn is_dequantized(graph: &Graph, value: Value) -> bool {
    dequantized(graph, value).is_some()
}

pub(crate) fn is_byte(graph: &Graph, value: Value) -> bool {
    matches!(graph.dtype(value), DType::U8 | DType::I8)
}
