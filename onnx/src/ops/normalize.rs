//! Softmax and the normalisations.

use tenfuse_ir::BinaryOp::{Add, Div, Mul, Pow, Sub};
use tenfuse_ir::graph::WindowSpec;
use tenfuse_ir::{
    Builder, CompareOp, Composite, DType, Op, Real, ReduceOp, Result, Scalar, Size, UnaryOp, Value,
    bail, ensure,
};

use super::formula::formula;
use super::pad::pad_or_crop;
use super::shape::{Repeated, repeat, without_axes};
use super::{rank, reduce, scaled, widened};
use crate::call::{self, Call, required};
use crate::tensor;

pub(super) fn softmax(
    b: &mut Builder,
    n: &mut Call,
    composite: fn(Vec<usize>) -> Composite,
) -> Result<Value> {
    let x = n.operand(0)?;
    b.composite(composite(softmax_axes(n, rank(b, x))?), &[x])
}

fn softmax_axes(n: &mut Call, rank: usize) -> Result<Vec<usize>> {
    Ok(if n.opset < 13 { (n.axis(1, rank)?..rank).collect() } else { vec![n.axis(-1, rank)?] })
}

/// 1 at the first maximum, and 0 elsewhere.
pub(super) fn hardmax(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let (dtype, shape, axes) = (b.dtype(x), b.shape(x).to_vec(), softmax_axes(n, rank(b, x))?);
    let mut within = vec![Size::ONE; shape.len()];
    axes.iter().for_each(|&axis| within[axis] = shape[axis].clone());
    let positions = b.add(Op::Iota(within.iter().product()), &[])?;
    let (positions, max) = (b.reshape(positions, &within)?, b.reduce(ReduceOp::Max, x, &axes)?);
    let first = reduce::position_where(b, x, max, positions, ReduceOp::Min, &axes)?;
    formula(b, [positions, first], |[positions, first]| positions.equals(first).cast(dtype))
}

/// The mean and the biased variance.
fn moments(b: &mut Builder, x: Value, axes: &[usize]) -> Result<[Value; 2]> {
    let mean = b.mean(x, axes)?;
    let centred = b.binary(Sub, x, mean)?;
    let squares = b.binary(Mul, centred, centred)?;
    Ok([mean, b.mean(squares, axes)?])
}

/// Here the epsilon is added after the root.
pub(super) fn mean_variance(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (x, epsilon) = (n.operand(0)?, n.float("epsilon", 1e-9)?);
    let axes = call::axes(&n.ints("axes")?.unwrap_or_else(|| vec![0, 2, 3]), rank(b, x))?;
    let axes = if axes.is_empty() { (0..rank(b, x)).collect() } else { axes };
    widened(b, x, |b, x| {
        let [mean, variance] = moments(b, x, &axes)?;
        formula(b, [x, mean, variance], |[x, mean, v]| {
            (x - mean) / (v.map(UnaryOp::Sqrt) + epsilon)
        })
    })
}

fn epsilon(n: &mut Call) -> Result<Real> {
    n.float("epsilon", 1e-5).map(Real)
}

/// The type that a node asks its statistics to be computed in.
fn stash_type(n: &mut Call) -> Result<DType> {
    tensor::dtype(n.int("stash_type")?.unwrap_or(1))
}

/// Applies a composite, which computes in f32 at least, in f64 if `stash` asks for that.
fn stashed(b: &mut Builder, op: Composite, operands: &[Value], stash: DType) -> Result<Value> {
    if stash != DType::F64 {
        return b.composite(op, operands);
    }
    let wide: Vec<Value> = operands.iter().map(|&x| b.cast(x, stash)).collect::<Result<_>>()?;
    let result = b.composite(op, &wide)?;
    b.cast(result, b.dtype(operands[0]))
}

/// An operand with one element for each channel of `x`, in the precision that `x` is computed in.
fn per_channel(b: &mut Builder, x: Value, operand: Value) -> Result<Value> {
    let Some(channels) = b.shape(x).get(1).cloned() else {
        bail!(Model, "{} has no axis of channels", b[x].ty)
    };
    let operand = b.conform(operand, &[channels], "there is not one parameter per channel")?;
    let dtype = b.dtype(x).computed();
    if b.dtype(operand).computed() == dtype { Ok(operand) } else { b.cast(operand, dtype) }
}

pub(super) fn batch(b: &mut Builder, n: &mut Call) -> Result<Value> {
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
        let axes: Vec<usize> = (0..rank(b, operands[0])).filter(|&axis| axis != 1).collect();
        let wide = b.dtype(operands[0]).computed();
        let x = b.cast(operands[0], wide)?;
        for (index, moment) in (3..).zip(moments(b, x, &axes)?) {
            let (moment, dtype) = (without_axes(b, moment, &axes)?, b.dtype(n.operand(index)?));
            let running = formula(b, [operands[index], moment], |[old, new]| {
                (old.cast(wide) * momentum + new * (1.0 - momentum)).cast(dtype)
            })?;
            n.give(index - 2, running);
            // A choice that is never taken tells a trainer which weight holds the running statistic.
            let always = b.scalar(Scalar::from_int(DType::Bool, 1));
            let stored = b.cast(operands[index], wide)?;
            operands[index] = b.select(always, moment, stored)?;
        }
    }
    let layer = Composite::BatchNorm { epsilon: epsilon(n)?, momentum: Real(1.0 - momentum) };
    let result = b.composite(layer, &operands)?;
    b.reshape(result, &shape)
}

pub(super) fn instance(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, scale, bias] = n.operands()?;
    let operands = [x, per_channel(b, x, scale)?, per_channel(b, x, bias)?];
    b.composite(Composite::InstanceNorm(epsilon(n)?), &operands)
}

pub(super) fn group(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, scale, bias] = n.operands()?;
    let groups = required("num_groups", n.count("num_groups")?)?;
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

pub(super) fn layer(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, scale] = n.operands()?;
    let (axes, epsilon, stash) = (trailing_axes(b, n, x)?, epsilon(n)?, stash_type(n)?);
    if n.wants(1) || n.wants(2) {
        let wide = b.cast(x, stash.computed())?;
        let [mean, variance] = moments(b, wide, &axes)?;
        let padded = b.binary_with(Add, variance, epsilon.0)?;
        let (one, deviation) = (b.number(wide, 1.0), b.unary(UnaryOp::Sqrt, padded)?);
        let inverse = b.binary(Div, one, deviation)?;
        n.give(1, b.cast(mean, stash)?);
        n.give(2, b.cast(inverse, stash)?);
    }
    let operands: Vec<Value> = [x, scale].into_iter().chain(n.optional(2)).collect();
    stashed(b, Composite::LayerNorm(axes, epsilon), &operands, stash)
}

/// The result has the type of the scale.
pub(super) fn rms(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, scale] = n.operands()?;
    let norm = Composite::RmsNorm(trailing_axes(b, n, x)?, epsilon(n)?);
    let dtype = b.dtype(scale);
    let x = if b.dtype(x) == dtype { x } else { b.cast(x, dtype.computed())? };
    let result = stashed(b, norm, &[x, scale], stash_type(n)?)?;
    b.cast(result, dtype)
}

/// `x` over its norm, and 0 where that is 0. There is no epsilon.
pub(super) fn lp(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let axis = n.axis(-1, rank(b, x))?;
    let norm = match n.int("p")?.unwrap_or(2) {
        1 => reduce::sum_of_magnitudes,
        2 => reduce::length,
        p => bail!(Model, "p must be 1 or 2, not {p}"),
    };
    widened(b, x, |b, x| {
        let (norm, zero) = (norm(b, x, &[axis])?, b.number(x, 0.0));
        let vanishes = b.compare(CompareOp::Eq, norm, zero)?;
        let quotient = b.binary(Div, x, norm)?;
        b.select(vanishes, zero, quotient)
    })
}

pub(super) fn local_response(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (x, size) = (n.operand(0)?, required("size", n.count("size")?)?);
    let (alpha, beta) = (n.float("alpha", 1e-4)?, n.float("beta", 0.75)?);
    let (bias, rank) = (n.float("bias", 1.0)?, rank(b, x));
    ensure!(rank > 1, Model, "{} has no axis of channels", b[x].ty);
    widened(b, x, |b, x| {
        let mut padding = vec![(Size::ZERO, Size::ZERO); rank];
        padding[1] = (((size - 1) / 2).into(), (size / 2).into());
        let (squares, zero) = (b.binary(Mul, x, x)?, b.number(x, 0.0));
        let padded = pad_or_crop(b, squares, zero, &padding)?;
        let spec = WindowSpec::new(1, size.into(), 1, 1);
        let windows = b.add(Op::Window(spec), &[padded])?;
        let sums = b.reduce(ReduceOp::Sum, windows, &[rank])?;
        let sums = without_axes(b, sums, &[rank])?;
        let base = scaled(b, sums, alpha / size as f64)?;
        let base = b.binary_with(Add, base, bias)?;
        let divisor = b.binary_with(Pow, base, beta)?;
        b.binary(Div, x, divisor)
    })
}
