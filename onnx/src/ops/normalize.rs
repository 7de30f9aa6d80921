//! Softmax, the normalisations and the classification losses.

use tenfuse_ops::loss::{Classes, Reduction};
use tenfuse_ops::{Repeated, repeat};

use super::prelude::*;

pub fn softmax(b: &mut Builder, n: &mut Call, composite: fn(Vec<usize>) -> Composite) -> Result {
    let x = n.operand(0)?;
    b.composite(composite(softmax_axes(n, rank(b, x))?), &[x])
}

fn softmax_axes(n: &mut Call, rank: usize) -> Result<Vec<usize>> {
    Ok(if n.opset < 13 { (n.axis(1, rank)?..rank).collect() } else { vec![n.axis(-1, rank)?] })
}

pub fn hardmax(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    ops::normalize::hardmax(b, x, &softmax_axes(n, rank(b, x))?)
}

/// The settings of a loss, and its two operands.
fn classes(b: &mut Builder, n: &mut Call) -> Result<(Classes, Value, Value)> {
    let (x, labels) = (n.operand(0)?, as_indices(b, n.operand(1)?)?);
    ensure!(rank(b, x) >= 2, Model, "{} has no axis of classes", b[x].ty);
    let choices = [("mean", Reduction::Mean), ("sum", Reduction::Sum), ("none", Reduction::None)];
    let (reduction, ignored) = (n.choice("reduction", &choices)?, n.int("ignore_index")?);
    Ok((Classes { weight: n.optional(2), ignored, reduction, smoothing: 0.0 }, x, labels))
}

pub fn negative_log_likelihood(b: &mut Builder, n: &mut Call) -> Result {
    let (classes, x, labels) = classes(b, n)?;
    classes.negative_log_likelihood(b, x, labels)
}

pub fn cross_entropy(b: &mut Builder, n: &mut Call) -> Result {
    let (classes, x, labels) = classes(b, n)?;
    Ok(n.give_all(&classes.cross_entropy(b, x, labels)?))
}

pub fn mean_variance(b: &mut Builder, n: &mut Call) -> Result {
    let (x, epsilon) = (n.operand(0)?, n.float("epsilon", 1e-9)?);
    let axes = ops::axes(&n.ints("axes")?.unwrap_or_else(|| vec![0, 2, 3]), rank(b, x))?;
    let axes = if axes.is_empty() { (0..rank(b, x)).collect() } else { axes };
    ops::normalize::mean_variance(b, x, &axes, epsilon)
}

fn epsilon(n: &mut Call) -> Result<Real> {
    n.float("epsilon", 1e-5).map(Real)
}

/// The type that a node asks its statistics to be computed in.
fn stash_type(n: &mut Call) -> Result<DType> {
    tensor::dtype(n.int("stash_type")?.unwrap_or(1))
}

/// Applies a composite, which computes in f32 at least, in f64 if `stash` asks for that.
fn stashed(b: &mut Builder, op: Composite, operands: &[Value], stash: DType) -> Result {
    if stash != DType::F64 {
        return b.composite(op, operands);
    }
    let wide: Vec<Value> = operands.iter().map(|&x| b.cast(x, stash)).collect::<Result<_>>()?;
    let result = b.composite(op, &wide)?;
    b.cast(result, b.dtype(operands[0]))
}

/// An operand with one element for each channel of `x`, in the precision that `x` is computed in.
fn per_channel(b: &mut Builder, x: Value, operand: Value) -> Result {
    let Some(channels) = b.shape(x).get(1).cloned() else {
        bail!(Model, "{} has no axis of channels", b[x].ty)
    };
    let operand = b.conform(operand, &[channels], "there is not one parameter per channel")?;
    let dtype = b.dtype(x).computed();
    if b.dtype(operand).computed() == dtype { Ok(operand) } else { b.cast(operand, dtype) }
}

pub fn batch(b: &mut Builder, n: &mut Call) -> Result {
    let momentum = n.float("momentum", 0.9)?;
    let mut operands: [Value; 5] = n.operands()?;
    let shape = b.shape(operands[0]).to_vec();
    // Without `spatial`, each element of a sample is a channel.
    if let [len, rest @ ..] = &shape[..]
        && (!n.flag("spatial", true)? || rest.is_empty())
    {
        operands[0] = b.reshape(operands[0], &[len.clone(), rest.iter().product()])?;
        for operand in &mut operands[1..] {
            *operand = b.reshape(*operand, &[b[*operand].ty.count()])?;
        }
    }
    for index in 1..operands.len() {
        operands[index] = per_channel(b, operands[0], operands[index])?;
    }
    if n.flag("training_mode", false)? {
        let running = [operands[3], operands[4]];
        let statistics = ops::normalize::batch_statistics(b, operands[0], running, momentum)?;
        operands[3..].copy_from_slice(&statistics[..2]);
        for at in [1, 2] {
            let dtype = b.dtype(n.operand(at + 2)?);
            n.give(at, b.cast(statistics[at + 1], dtype)?);
        }
    }
    let layer = Composite::BatchNorm { epsilon: epsilon(n)?, momentum: Real(1.0 - momentum) };
    let result = b.composite(layer, &operands)?;
    b.reshape(result, &shape)
}

pub fn instance(b: &mut Builder, n: &mut Call) -> Result {
    let [x, scale, bias] = n.operands()?;
    let operands = [x, per_channel(b, x, scale)?, per_channel(b, x, bias)?];
    b.composite(Composite::InstanceNorm(epsilon(n)?), &operands)
}

pub fn group(b: &mut Builder, n: &mut Call) -> Result {
    let [x, scale, bias] = n.operands()?;
    let groups = n.required_count("num_groups")?;
    let mut parameter = |mut operand| {
        // Before opset 21 there is one for each group.
        if n.opset < 21 && rank(b, x) > 1 && b.shape(operand) == [Size::from(groups)] {
            let members = b.shape(x)[1].floor_div(groups);
            operand = repeat(b, operand, &[members], Repeated::EachElement)?;
        }
        per_channel(b, x, operand)
    };
    let operands = [x, parameter(scale)?, parameter(bias)?];
    stashed(b, Composite::GroupNorm(groups, epsilon(n)?), &operands, stash_type(n)?)
}

fn trailing_axes(b: &Builder, n: &mut Call, x: Value) -> Result<Vec<usize>> {
    Ok((n.axis(-1, rank(b, x))?..rank(b, x)).collect())
}

pub fn layer(b: &mut Builder, n: &mut Call) -> Result {
    let [mut x, scale] = n.operands()?;
    // Before the standard had it, ONNX Runtime's gave the type of the scale.
    let dtype = b.dtype(if n.opset < 17 { scale } else { x });
    if b.dtype(x) != dtype {
        x = b.cast(x, dtype.computed())?;
    }
    let (axes, epsilon, stash) = (trailing_axes(b, n, x)?, epsilon(n)?, stash_type(n)?);
    if n.wants(1) || n.wants(2) {
        let wide = b.cast(x, stash.computed())?;
        let [mean, inverse] = ops::normalize::statistics(b, wide, &axes, epsilon.0)?;
        n.give(1, b.cast(mean, stash)?);
        n.give(2, b.cast(inverse, stash)?);
    }
    let operands: Vec<Value> = [x, scale].into_iter().chain(n.optional(2)).collect();
    let result = stashed(b, Composite::LayerNorm(axes, epsilon), &operands, stash)?;
    b.cast(result, dtype)
}

/// The result has the type of the scale.
pub fn rms(b: &mut Builder, n: &mut Call) -> Result {
    let [x, scale] = n.operands()?;
    let norm = Composite::RmsNorm(trailing_axes(b, n, x)?, epsilon(n)?);
    let dtype = b.dtype(scale);
    let x = if b.dtype(x) == dtype { x } else { b.cast(x, dtype.computed())? };
    let result = stashed(b, norm, &[x, scale], stash_type(n)?)?;
    b.cast(result, dtype)
}

/// ONNX Runtime's form, which also gives what it multiplies by.
pub fn simplified(b: &mut Builder, n: &mut Call) -> Result {
    if n.wants(1) {
        let (x, stash) = (n.operand(0)?, stash_type(n)?);
        let (axes, wide) = (trailing_axes(b, n, x)?, b.cast(x, stash.computed())?);
        let inverse = ops::normalize::reciprocal_rms(b, wide, &axes, epsilon(n)?.0)?;
        n.give(1, b.cast(inverse, stash)?);
    }
    rms(b, n)
}

pub fn lp(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let axis = n.axis(-1, rank(b, x))?;
    let norm = match n.int("p")?.unwrap_or(2) {
        1 => ops::reduce::sum_of_magnitudes,
        2 => ops::reduce::length,
        p => bail!(Model, "p must be 1 or 2, not {p}"),
    };
    ops::normalize::over_norm(b, x, |b, x| norm(b, x, &[axis]))
}

pub fn local_response(b: &mut Builder, n: &mut Call) -> Result {
    let size = n.required_count("size")?;
    let factors = [n.float("alpha", 1e-4)?, n.float("beta", 0.75)?, n.float("bias", 1.0)?];
    ops::normalize::local_response(b, n.operand(0)?, [(size - 1) / 2, size / 2], factors)
}
