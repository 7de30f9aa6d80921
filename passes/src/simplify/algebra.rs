//! Identities that hold for every value, NaN, infinity and the sign of zero included.

use tenfuse_ir::{
    BinaryOp, Builder, DType, Graph, Op, Result, Scalar, Size, UnaryOp, Value, unlisted,
};

use crate::pattern::Pattern;
use crate::rewrite::rewrite;

/// Removes no-ops, merges views, and moves elementwise work ahead of broadcasts. `x * 0`, `x - x`
/// and `x + 0` are left alone for floats, and a division becomes a product only where that is exact.
///
/// ```text
/// y = reshape (reshape x)     =>   y = reshape x
/// y = pow x, 2                =>   y = mul x, x
/// y = exp (broadcast x)       =>   y = broadcast (exp x)
/// ```
pub(crate) fn algebra(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| {
        let (op, shape) = (&site.node.op, &site.node.ty.shape);
        if op.is_view() {
            view(b, op, site.inputs[0], shape)
        } else if op.is_elementwise() {
            elementwise(b, op, site.inputs, shape)
        } else {
            Ok(None)
        }
    })
}

fn view(b: &mut Builder, op: &Op, x: Value, shape: &[Size]) -> Result<Option<Value>> {
    let inner = b[x].inputs.first().copied();
    let keeps_shape = b.shape(x) == shape;
    match (op, &b[x].op, inner) {
        (Op::Reshape(_) | Op::Broadcast(_), ..) if keeps_shape => Ok(Some(x)),
        (Op::Slice(spans), ..) if keeps_shape && spans.iter().all(|span| span.step == 1) => {
            Ok(Some(x))
        }
        (Op::Reshape(_), Op::Reshape(_), Some(inner)) => b.reshape(inner, shape).map(Some),
        (Op::Broadcast(_), Op::Broadcast(_), Some(inner)) => b.broadcast_to(inner, shape).map(Some),
        (Op::Permute(outer), Op::Permute(first), Some(inner)) => {
            let order: Vec<usize> = outer.iter().map(|&axis| first[axis]).collect();
            b.permute(inner, &order).map(Some)
        }
        (_, Op::Broadcast(_), _) => b.splat(x).map(|fill| b.full(shape, fill)).transpose(),
        _ => Ok(None),
    }
}

fn elementwise(
    b: &mut Builder,
    op: &Op,
    inputs: &[Value],
    shape: &[Size],
) -> Result<Option<Value>> {
    if let Some(value) = identity(b, op, inputs)? {
        return Ok(Some(value));
    }
    let sources: Vec<Value> = inputs.iter().map(|&input| b.unbroadcast(input)).collect();
    let narrowest = shape.iter().enumerate().map(|(axis, size)| {
        let repeated = sources.iter().all(|&source| b.shape(source)[axis] == 1);
        if repeated { Size::ONE } else { size.clone() }
    });
    let narrowest: Vec<Size> = narrowest.collect();
    if narrowest == shape {
        return Ok(None);
    }
    let operands = sources.iter().map(|&source| b.broadcast_to(source, &narrowest));
    let operands: Vec<Value> = operands.collect::<Result<_>>()?;
    let small = match identity(b, op, &operands)? {
        Some(value) => value,
        None => b.add(op.clone(), &operands)?,
    };
    b.broadcast_to(small, shape).map(Some)
}

fn identity(b: &mut Builder, op: &Op, inputs: &[Value]) -> Result<Option<Value>> {
    Ok(match (op, inputs) {
        (&Op::Unary(op @ (UnaryOp::Neg | UnaryOp::Not)), &[x]) => b.unary_of(x, op),
        (&Op::Cast(dtype), &[x]) if b.dtype(x) == dtype => Some(x),
        // Widening a half type loses nothing, so narrowing it again gives it back.
        (&Op::Cast(dtype), &[x]) if dtype.is_half() && b[x].op == Op::Cast(DType::F32) => {
            Some(b[x].inputs[0]).filter(|&original| b.dtype(original) == dtype)
        }
        (Op::Select, &[condition, yes, no]) => {
            b.splat(condition).map(|holds| if holds.bits() != 0 { yes } else { no })
        }
        (&Op::Binary(op), &[x, y]) => match (b.splat(x), b.splat(y)) {
            (_, Some(right)) if is_neutral(op, right) => Some(x),
            (Some(left), _) if is_neutral(op, left) && commutes(op) => Some(y),
            (None, Some(right)) => cheaper(b, op, x, right)?,
            _ => None,
        },
        _ => None,
    })
}

fn commutes(op: BinaryOp) -> bool {
    !matches!(op, BinaryOp::Sub | BinaryOp::Div | BinaryOp::Rem | BinaryOp::Pow)
}

/// Whether `x op number` is `x`.
#[deny(clippy::wildcard_enum_match_arm)]
fn is_neutral(op: BinaryOp, number: Scalar) -> bool {
    let is = |value: f64| number == Scalar::from_f64(number.dtype(), value);
    match op {
        BinaryOp::Add => is(-0.0),
        BinaryOp::Sub | BinaryOp::Or | BinaryOp::Xor => is(0.0),
        BinaryOp::Mul | BinaryOp::Div | BinaryOp::Pow => is(1.0),
        BinaryOp::And => number.dtype() == DType::Bool && is(1.0),
        BinaryOp::Rem | BinaryOp::Max | BinaryOp::Min => false,
        other => unlisted(other),
    }
}

/// A cheaper way to compute `x op number`.
fn cheaper(b: &mut Builder, op: BinaryOp, x: Value, number: Scalar) -> Result<Option<Value>> {
    let (dtype, number) = (number.dtype(), number.to_f64());
    let is_power_of_two = number.is_normal() && number.to_bits() << 12 == 0;
    let has_reciprocal = Scalar::from_f64(dtype, number.recip()).to_f64() == number.recip();
    match op {
        BinaryOp::Pow if number == 2.0 => b.binary(BinaryOp::Mul, x, x).map(Some),
        BinaryOp::Pow if number == 3.0 => {
            let square = b.binary(BinaryOp::Mul, x, x)?;
            b.binary(BinaryOp::Mul, square, x).map(Some)
        }
        BinaryOp::Div if dtype.is_float() && is_power_of_two && has_reciprocal => {
            b.binary_with(BinaryOp::Mul, x, number.recip()).map(Some)
        }
        _ => Ok(None),
    }
}
