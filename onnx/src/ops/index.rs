//! Gathers and scatters.

use tenfuse_ir::graph::{Lookup, Span};
use tenfuse_ir::{Builder, DType, Op, ReduceOp, Result, Size, Value, bail, ensure};

use super::rank;
use super::shape::without_axes;
use crate::call::Call;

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

fn as_indices(b: &mut Builder, indices: Value) -> Result<Value> {
    ensure!(b.dtype(indices).is_integer(), Model, "{} cannot be indices", b[indices].ty);
    b.cast(indices, DType::I64)
}

/// The lookups that index one axis, and follow the indices' own position along the others.
pub(super) fn along_axis(axis: usize, rank: usize) -> Vec<Lookup> {
    (0..rank)
        .map(|other| if other == axis { Lookup::Indexed } else { Lookup::Along(other) })
        .collect()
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
    let reductions = [
        ("none", None),
        ("add", Some(ReduceOp::Sum)),
        ("mul", Some(ReduceOp::Prod)),
        ("max", Some(ReduceOp::Max)),
        ("min", Some(ReduceOp::Min)),
    ];
    let reduction = n.choice("reduction", &reductions)?;
    let shape = b.shape(indices[0]).to_vec();
    let updates = b.conform(n.operand(2)?, &shape, "the updates do not match the indices")?;
    b.add(Op::Scatter(lookups, reduction), &[&[x, updates], indices].concat())
}
