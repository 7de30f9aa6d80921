//! Operators that make tensors from attributes, sizes and positions.

use tenfuse_ir::BinaryOp::{Add, And, Div, Max, Mul, Sub};
use tenfuse_ir::graph::Span;
use tenfuse_ir::{
    Builder, CompareOp, Condition, DType, Op, Result, Scalar, Size, Tensor, UnaryOp, Value, bail,
    ensure,
};

use super::formula::formula;
use super::slice::steps_within;
use super::{rank, single, widened, with_size};
use crate::call::Call;
use crate::fold::measure_all;
use crate::tensor;

pub(super) fn constant(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let tensor = if let Some(tensor) = n.tensor("value")? {
        tensor
    } else if let Some(value) = n.int("value_int")? {
        Tensor::new(&[], vec![value])?
    } else if let Some(values) = n.ints("value_ints")? {
        Tensor::new(&[values.len()], values)?
    } else if let Some(value) = n.optional_float("value_float")? {
        Tensor::new(&[], vec![value])?
    } else if let Some(values) = n.floats("value_floats")? {
        Tensor::new(&[values.len()], values)?
    } else {
        bail!(Unsupported, "only a dense constant of numbers is supported")
    };
    b.add(Op::Constant(tensor), &[])
}

pub(super) fn constant_of_shape(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let shape = n.sizes(b, 0)?;
    let fill = n.tensor("value")?.unwrap_or_else(|| Scalar::from_f64(DType::F32, 0.0).into());
    match fill.scalars().next() {
        Some(value) if fill.len() == 1 => b.full(&shape, value),
        _ => bail!(Model, "the value must be one element, not {}", fill.ty()),
    }
}

pub(super) fn range(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [start, _, step] = n.operands()?;
    // The type to add half steps in, which is always f32 here.
    n.int("stash_type")?;
    let len = match n.knows(b, &[0, 1])? && n.is_constant(b, 2)? {
        true => range_length(b, n)?,
        false => measured_length(b, n)?,
    };
    let iota = b.add(Op::Iota(len), &[])?;
    let (start, step) = (single(b, start)?, single(b, step)?);
    let is = |value, number| b.splat(value).is_some_and(|scalar| scalar.to_f64() == number);
    let (from_zero, by_one) = (is(start, 0.0), is(step, 1.0));
    widened(b, start, |b, start| {
        let (iota, step) = (b.cast(iota, b.dtype(start))?, b.cast(step, b.dtype(start))?);
        let offsets = if by_one { iota } else { b.binary(Mul, iota, step)? };
        if from_zero { Ok(offsets) } else { b.binary(Add, offsets, start) }
    })
}

fn range_length(b: &mut Builder, n: &mut Call) -> Result<Size> {
    let Some(step) = n.constant(b, 2)?.scalars().next().filter(|step| step.to_f64() != 0.0) else {
        bail!(Model, "the step is 0")
    };
    if step.dtype().is_float()
        && n.is_constant(b, 0)?
        && n.is_constant(b, 1)?
        && let (start, limit) = (n.constant(b, 0)?, n.constant(b, 1)?)
        && let (Some(start), Some(limit)) = (start.scalars().next(), limit.scalars().next())
    {
        let span = Scalar::from_f64(step.dtype().computed(), limit.to_f64() - start.to_f64());
        let len = (span.to_f64() / step.to_f64()).ceil();
        ensure!(len.is_finite(), Model, "a range cannot run from {start} to {limit} by {step}");
        return Ok((len.max(0.0) as i64).into());
    }
    let (span, step) = (n.size(b, 1)? - n.size(b, 0)?, n.size(b, 2)?);
    let len = if step.is_nonnegative() { span.ceil_div(step) } else { (-span).ceil_div(-step) };
    Ok(if n.folder().is_nonnegative(&len) { len } else { len.maximum(0) })
}

/// The length of a range that depends on data.
fn measured_length(b: &mut Builder, n: &mut Call) -> Result<Size> {
    let operands: [Value; 3] = n.operands()?;
    let is_float = b.dtype(operands[0]).is_float();
    let dtype = if is_float { b.dtype(operands[0]).computed() } else { DType::I64 };
    let [start, limit, step] = operands.map(|x| single(b, x).and_then(|x| b.cast(x, dtype)));
    let (distance, step) = (b.binary(Sub, limit?, start?)?, step?);
    let len = if is_float {
        let (distance, step) = (b.cast(distance, DType::F64)?, b.cast(step, DType::F64)?);
        let steps = b.binary(Div, distance, step)?;
        let steps = b.unary(UnaryOp::Ceil, steps)?;
        b.binary_with(Max, steps, 0.0)?
    } else {
        steps_within(b, distance, step)?
    };
    let (moves, is_number) = (b.cast(step, DType::Bool)?, b.compare(CompareOp::Eq, len, len)?);
    let (valid, zero) = (b.binary(And, moves, is_number)?, b.number(len, 0.0));
    let len = b.select(valid, len, zero)?;
    let sizes = measure_all(b, &[len, valid])?;
    b.require(Condition::equal(&sizes[1], 1), "the step is 0, or a bound is not a number")?;
    Ok(sizes[0].clone())
}

/// Column minus row, at each point of the last two axes of `x`.
fn diagonals(b: &mut Builder, x: Value, dtype: DType) -> Result<Value> {
    let Some(shape) = b.shape(x).last_chunk::<2>().cloned() else {
        bail!(Model, "{} is not a matrix", b[x].ty)
    };
    let (row, column) = (b.positions(&shape, 0)?, b.positions(&shape, 1)?);
    formula(b, [row, column], |[row, column]| column.cast(dtype) - row.cast(dtype))
}

pub(super) fn eye_like(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    ensure!(rank(b, x) == 2, Model, "{} is not a matrix", b[x].ty);
    let dtype = n.int("dtype")?.map_or(Ok(b.dtype(x)), tensor::dtype)?;
    let k = n.int("k")?.unwrap_or(0);
    // Narrower positions fill a vector with twice as many.
    let fits =
        i32::try_from(k).is_ok() && b.shape(x).iter().all(|n| n.at_most(i64::from(i32::MAX)));
    let positions = if fits { DType::I32 } else { DType::I64 };
    let (chosen, diagonals) = (b.size_value(&k.into(), positions)?, diagonals(b, x, positions)?);
    let eye = b.compare(CompareOp::Eq, diagonals, chosen)?;
    b.cast(eye, dtype)
}

pub(super) fn triangle(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let diagonals = diagonals(b, x, DType::I64)?;
    let edge = n.optional(1).unwrap_or_else(|| b.number(diagonals, 0.0));
    let edge = single(b, edge)?;
    let (low, high) = if n.flag("upper", true)? { (edge, diagonals) } else { (diagonals, edge) };
    let kept = b.compare(CompareOp::Le, low, high)?;
    let zero = b.number(x, 0.0);
    b.select(kept, x, zero)
}

pub(super) fn one_hot(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [indices, _, values] = n.operands()?;
    let depth = n.size(b, 1)?;
    let mut shape = b.shape(indices).to_vec();
    let axis = n.axis(-1, shape.len() + 1)?;
    shape.insert(axis, Size::ONE);
    let indices = b.reshape(indices, &shape)?;
    let mut indices = b.cast(indices, DType::I64)?;
    if n.opset >= 11 {
        let zero = b.number(indices, 0.0);
        let negative = b.compare(CompareOp::Lt, indices, zero)?;
        let from_end = with_size(b, Add, indices, &depth)?;
        indices = b.select(negative, from_end, indices)?;
    }
    shape[axis] = depth;
    let classes = b.positions(&shape, axis)?;
    let hot = b.compare(CompareOp::Eq, indices, classes)?;
    let values = b.conform(values, &[2.into()], "the values are not a pair")?;
    let (off, on) = (b.slice(values, 0, Span::new(0, 1))?, b.slice(values, 0, Span::new(1, 1))?);
    b.select(hot, on, off)
}
