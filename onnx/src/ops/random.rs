//! Operators that draw random numbers.

use tenfuse_ops::random::Source;

use super::prelude::*;
use crate::proto;

/// Whether a node could need the call's draw.
pub(crate) fn may_draw(node: &proto::Node) -> bool {
    match node.op_type.as_str() {
        "Dropout" => node.input.get(2).is_some_and(|mode| !mode.is_empty()),
        name => name.starts_with("Random") || matches!(name, "Bernoulli" | "Multinomial"),
    }
}

fn source(b: &mut Builder, n: &mut Call) -> Result<Source> {
    let seed = n.optional_float("seed")?.map(f32::to_bits);
    n.source(b, seed)
}

/// The type of the result: from attributes, or else `like` the operand.
fn result(b: &Builder, n: &mut Call, like: bool) -> Result<TensorType> {
    let (shape, dtype) = if like {
        let x = n.operand(0)?;
        (b.shape(x).to_vec(), b.dtype(x))
    } else {
        let shape = required("shape", n.ints("shape")?)?;
        ensure!(shape.iter().all(|&size| size >= 0), Model, "the shape cannot be {shape:?}");
        (shape.into_iter().map(Size::from).collect(), DType::F32)
    };
    Ok(TensorType::new(n.int("dtype")?.map_or(Ok(dtype), tensor::dtype)?, shape))
}

pub fn uniform(b: &mut Builder, n: &mut Call, like: bool) -> Result {
    let ty = result(b, n, like)?;
    source(b, n)?.uniform(b, &ty, n.float("low", 0.0)?, n.float("high", 1.0)?)
}

pub fn normal(b: &mut Builder, n: &mut Call, like: bool) -> Result {
    let ty = result(b, n, like)?;
    source(b, n)?.normal(b, &ty, n.float("mean", 0.0)?, n.float("scale", 1.0)?)
}

pub fn bernoulli(b: &mut Builder, n: &mut Call) -> Result {
    let (drawn, ty) = (source(b, n)?.bernoulli(b, n.operand(0)?)?, result(b, n, true)?);
    b.cast(drawn, ty.dtype)
}

pub fn multinomial(b: &mut Builder, n: &mut Call) -> Result {
    let samples = n.count("sample_size")?.unwrap_or(1);
    let chosen = source(b, n)?.choose_by_logits(b, n.operand(0)?, samples.into())?;
    b.cast(chosen, n.int("dtype")?.map_or(Ok(DType::I32), tensor::dtype)?)
}

pub fn dropout(b: &mut Builder, n: &mut Call) -> Result {
    let (x, stated) = (n.operand(0)?, n.float("ratio", 0.5)?);
    let (shape, dtype) = (b.shape(x).to_vec(), b.dtype(x));
    let ratio = n.optional(1).unwrap_or_else(|| b.scalar(Scalar::from_f64(DType::F64, stated)));
    let seed = n.int("seed")?.map(|seed| (seed ^ (seed >> 32)) as u32);
    let is_off = n.is_constant(b, 2)? && n.integers(b, 2)?.is_none_or(|mode| mode == [0]);
    if is_off {
        if n.wants(1) {
            let mask = if n.opset < 10 { dtype } else { DType::Bool };
            n.give(1, b.full(&shape, Scalar::from_int(mask, 1))?);
        }
        let known = match &b[ratio].op {
            Op::Weight { tensor, .. } => tensor.scalars().next(),
            _ => b.splat(ratio),
        };
        return b.composite(Composite::Dropout(Real(known.map_or(stated, Scalar::to_f64))), &[x]);
    }
    let (ratio, training) = (single(b, ratio)?, single(b, n.operand(2)?)?);
    let none = b.number(ratio, 0.0);
    let ratio = b.select(training, ratio, none)?;
    let results = n.source(b, seed)?.dropout(b, x, ratio)?;
    Ok(n.give_all(&results))
}
