//! Operators that make tensors from attributes, sizes and positions.

use tenfuse_ir::Tensor;

use super::prelude::*;
use crate::item::{Item, Narrow};

pub fn constant(b: &mut Builder, n: &mut Call) -> Result<Item> {
    let tensor = if let Some((tensor, code)) = n.stored()? {
        return Ok(Item::holding(b.add(Op::Constant(tensor), &[])?, Narrow::of(code.into())));
    } else if let Some(value) = n.int("value_int")? {
        Tensor::new(&[], vec![value])?
    } else if let Some(values) = n.ints("value_ints")? {
        Tensor::new(&[values.len()], values)?
    } else if let Some(value) = n.optional_float("value_float")? {
        Tensor::new(&[], vec![value])?
    } else if let Some(values) = n.floats("value_floats")? {
        Tensor::new(&[values.len()], values)?
    } else {
        bail!(Unsupported, "only a constant of numbers is supported")
    };
    b.add(Op::Constant(tensor), &[]).map(Item::Tensor)
}

pub fn constant_of_shape(b: &mut Builder, n: &mut Call) -> Result {
    let shape = n.sizes(b, 0)?;
    let fill = n.stored()?.map_or_else(|| Scalar::from_f64(DType::F32, 0.0).into(), |(x, _)| x);
    match fill.scalars().next() {
        Some(value) if fill.len() == 1 => b.full(&shape, value),
        _ => bail!(Model, "the value must be one element, not {}", fill.ty()),
    }
}

pub fn range(b: &mut Builder, n: &mut Call) -> Result {
    let [start, limit, step] = n.operands()?.map(|x| single(b, x));
    let (start, limit, step) = (start?, limit?, step?);
    // The type to add half steps in, which is always f32 here.
    n.int("stash_type")?;
    let len = match n.knows(b, &[0, 1])? && n.is_constant(b, 2)? {
        true => range_length(b, n)?,
        false => ops::create::measure_range(b, [start, limit, step])?,
    };
    ops::create::range(b, [start, step], len)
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

pub fn eye_like(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let (shape, dtype) =
        (dimensions(b, x)?, n.int("dtype")?.map_or(Ok(b.dtype(x)), tensor::dtype)?);
    ops::create::eye(b, &shape, n.int("k")?.unwrap_or(0), dtype)
}

pub fn triangle(b: &mut Builder, n: &mut Call) -> Result {
    let diagonal = match n.optional(1) {
        Some(diagonal) => single(b, diagonal)?,
        None => zeros(b, DType::I64, &[])?,
    };
    ops::create::triangle(b, n.operand(0)?, diagonal, n.flag("upper", true)?)
}

pub fn one_hot(b: &mut Builder, n: &mut Call) -> Result {
    let ([indices, _, values], depth) = (n.operands()?, n.size(b, 1)?);
    let axis = n.axis(-1, rank(b, indices) + 1)?;
    let hot = ops::create::one_hot(b, indices, axis, &depth, n.opset >= 11)?;
    let values = b.conform(values, &[2.into()], "the values are not a pair")?;
    let (off, on) = (b.slice(values, 0, Span::new(0, 1))?, b.slice(values, 0, Span::new(1, 1))?);
    b.select(hot, on, off)
}
