//! Gathers and scatters.

use tenfuse_ir::graph::{Lookup, Span};
pub(super) use tenfuse_ir::spell::along_axis;
use tenfuse_ir::{Builder, DType, Op, ReduceOp, Result, Scalar, Size, Value, bail, ensure};

use super::formula::formula;
use super::rank;
use super::shape::without_axes;
use crate::call::{self, Call};

pub(super) fn gather(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, indices] = n.operands()?;
    let axis = n.axis(0, rank(b, x))?;
    // One constant index that is provably in range is a view.
    let index = b.splat(indices).filter(|_| rank(b, indices) == 0).and_then(|x| x.to_int());
    if let (Some(index), Some(size)) = (index, b.shape(x)[axis].as_const())
        && (-i128::from(size)..size.into()).contains(&index)
    {
        let row = b.slice(x, axis, Span::new((index as i64).rem_euclid(size), 1))?;
        return without_axes(b, row, &[axis]);
    }
    b.take(x, indices, axis)
}

pub(super) fn as_indices(b: &mut Builder, indices: Value) -> Result<Value> {
    ensure!(b.dtype(indices).is_integer(), Model, "{} cannot be indices", b[indices].ty);
    b.cast(indices, DType::I64)
}

fn elements(b: &mut Builder, n: &mut Call) -> Result<(Value, Vec<Lookup>, Value)> {
    let [x, indices] = n.operands()?;
    let count = rank(b, x);
    ensure!(rank(b, indices) == count, Model, "the indices do not have the data's rank, {count}");
    Ok((x, along_axis(n.axis(0, count)?, count), as_indices(b, indices)?))
}

pub(super) fn gather_elements(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (x, lookups, indices) = elements(b, n)?;
    b.add(Op::Gather(lookups), &[x, indices])
}

pub(super) fn scatter_elements(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (x, lookups, indices) = elements(b, n)?;
    scatter(b, n, x, lookups, &[indices])
}

/// The lookups and index operands for tuples of indices, which follow `batch` shared axes.
fn tuples(
    b: &mut Builder,
    x: Value,
    tuples: Value,
    batch: usize,
) -> Result<(Vec<Lookup>, Vec<Value>)> {
    let (data, shape) = (b.shape(x).to_vec(), b.shape(tuples).to_vec());
    let Some((width, outer)) = shape.split_last() else { bail!(Model, "the indices have rank 0") };
    let Some(width) = width.as_usize() else {
        bail!(Unsupported, "the last axis of the indices must have a fixed size")
    };
    let fits = batch <= outer.len() && width > 0 && batch + width <= data.len();
    ensure!(fits, Model, "cannot index {} with {}", b[x].ty, b[tuples].ty);
    let inner = &data[batch + width..];
    let lookups = (0..batch)
        .map(Lookup::Along)
        .chain((0..width).map(|_| Lookup::Indexed))
        .chain((0..inner.len()).map(|axis| Lookup::Along(outer.len() + axis)));

    let tuples = as_indices(b, tuples)?;
    let indices = (0..width).map(|column| {
        let column = b.slice(tuples, outer.len(), Span::new(column, 1))?;
        let column = b.reshape(column, &[outer, &vec![Size::ONE; inner.len()]].concat())?;
        b.broadcast_to(column, &[outer, inner].concat())
    });
    Ok((lookups.collect(), indices.collect::<Result<_>>()?))
}

pub(super) fn gather_nd(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, indices] = n.operands()?;
    let batch = n.int("batch_dims")?.unwrap_or(0);
    ensure!((0..rank(b, x) as i64).contains(&batch), Model, "batch_dims cannot be {batch}");
    let (lookups, indices) = tuples(b, x, indices, batch as usize)?;
    b.add(Op::Gather(lookups), &[&[x], &indices[..]].concat())
}

pub(super) fn scatter_nd(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, indices] = n.operands()?;
    let (lookups, indices) = tuples(b, x, indices, 0)?;
    scatter(b, n, x, lookups, &indices)
}

fn scatter(
    b: &mut Builder,
    n: &mut Call,
    x: Value,
    lookups: Vec<Lookup>,
    indices: &[Value],
) -> Result<Value> {
    let is_bool = b.dtype(x) == DType::Bool;
    let reductions = [
        ("none", None),
        ("add", Some(if is_bool { ReduceOp::Max } else { ReduceOp::Sum })),
        ("mul", Some(if is_bool { ReduceOp::Min } else { ReduceOp::Prod })),
        ("max", Some(ReduceOp::Max)),
        ("min", Some(ReduceOp::Min)),
    ];
    let shape = b.shape(indices[0]).to_vec();
    let updates = b.conform(n.operand(2)?, &shape, "the updates do not match the indices")?;
    if n.string("reduction")? == Some("mean") {
        return scatter_mean(b, [x, updates], &lookups, indices);
    }
    let reduction = n.choice("reduction", &reductions)?;
    b.add(Op::Scatter(lookups, reduction), &[&[x, updates], indices].concat())
}

/// The mean of each element and its updates, which integers round down. Every term is divided
/// before the sum, which therefore cannot overflow.
fn scatter_mean(
    b: &mut Builder,
    terms: [Value; 2],
    lookups: &[Lookup],
    indices: &[Value],
) -> Result<Value> {
    let dtype = b.dtype(terms[0]);
    ensure!(
        dtype != DType::Bool && b.dtype(terms[1]) == dtype,
        Model,
        "cannot average these types"
    );
    let wide = match dtype {
        _ if dtype.is_float() => dtype.computed(),
        _ if dtype.is_signed() => DType::I64,
        _ => DType::U64,
    };
    let sum = |b: &mut Builder, [x, updates]: [Result<Value>; 2]| {
        b.add(
            Op::Scatter(lookups.into(), Some(ReduceOp::Sum)),
            &[&[x?, updates?], indices].concat(),
        )
    };
    let shapes = terms.map(|x| b.shape(x).to_vec());
    let ones = shapes.map(|shape| b.full(&shape, Scalar::from_int(DType::I64, 1)));
    let counts = sum(b, ones)?;
    let counts = b.cast(counts, wide)?;
    let own = b.add(Op::Gather(lookups.into()), &[&[counts], indices].concat())?;
    let pairs = [[terms[0], counts], [terms[1], own]];
    let quotients = pairs.map(|pair| formula(b, pair, |[x, count]| x.cast(wide) / count));
    let mut mean = sum(b, quotients)?;
    if dtype.is_integer() {
        let rests = pairs.map(|pair| formula(b, pair, |[x, count]| x.cast(wide) % count));
        let rest = sum(b, rests)?;
        mean = formula(b, [mean, rest, counts], |[mean, rest, count]| {
            mean + rest / count - (rest % count).below(0.0).cast(wide)
        })?;
    }
    b.cast(mean, dtype)
}

pub(super) fn reverse_sequence(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, lengths] = n.operands()?;
    let given = [n.int("batch_axis")?.unwrap_or(1), n.int("time_axis")?.unwrap_or(0)];
    let (shape, axes) = (b.shape(x).to_vec(), call::axes(&given, rank(b, x))?);
    let lengths = as_indices(b, lengths)?;
    let lengths =
        b.conform(lengths, &shape[axes[0]..=axes[0]], "there is not one length per sample")?;
    let (lengths, times) = (b.along(lengths, axes[0], shape.len())?, b.positions(&shape, axes[1])?);
    let sources = formula(b, [times, lengths], |[t, end]| t.unless(t.below(end), end - 1.0 - t))?;
    b.add(Op::Gather(along_axis(axes[1], shape.len())), &[x, sources])
}
