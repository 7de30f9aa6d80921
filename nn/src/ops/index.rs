//! NumPy's indexing, gathers and scatters.

use std::ops::{Range, RangeFrom, RangeFull, RangeTo};

use tenfuse_ir::graph::{Lookup, Span};
use tenfuse_ir::spell::{self, along_axis};
use tenfuse_ir::{Condition, DType, Op, ReduceOp, Result, Size, ensure};

use super::promote::implicit;
use super::{arange, broadcast_to, cast, flatten, reshape, squeeze, stack, unsqueeze};
use crate::step::{axis, build, builder, step, values};
use crate::var::Var;

/// One entry of a subscript. Numbers, ranges and tensors convert to it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Index {
    /// One position, which removes the axis.
    At(Size),
    /// `start:end:step`, with bounds that are clamped to the axis.
    Slice(Option<Size>, Option<Size>, i64),
    /// A new axis of size 1.
    NewAxis,
    /// All the axes that no other entry takes.
    Ellipsis,
    /// Integer positions along one axis, or a bool mask over as many as it has.
    Tensor(Var),
}

macro_rules! conversions {
    ($($from:ty => |$value:pat_param| $index:expr,)+) => {$(
        impl From<$from> for Index {
            fn from($value: $from) -> Self {
                $index
            }
        }
    )+};
}

conversions! {
    i64 => |at| Self::At(at.into()),
    RangeFull => |_| Self::Slice(None, None, 1),
    Range<i64> => |range| Self::Slice(Some(range.start.into()), Some(range.end.into()), 1),
    RangeFrom<i64> => |range| Self::Slice(Some(range.start.into()), None, 1),
    RangeTo<i64> => |range| Self::Slice(None, Some(range.end.into()), 1),
    &Var => |var| Self::Tensor(var.clone()),
}

/// No axis is this long, so a larger bound or step means the same, and could overflow.
const FAR: i64 = 1 << 48;

/// A position that counts from the end if it is negative.
fn from_start(position: &Size, size: &Size) -> Size {
    match position.as_const() {
        Some(FAR..) => size.clone(),
        Some(far) if far <= -FAR => Size::from(-1),
        _ if position.is_nonnegative() => position.clone(),
        _ => position + size * position.less(0),
    }
}

/// Each bound is clamped only on the side where it matters: on the other, the span is empty anyway.
fn span(size: &Size, [start, end]: [&Option<Size>; 2], step: i64) -> Result<Span> {
    ensure!(step != 0, Model, "a slice's step is 0");
    let [start, end] = [start, end].map(|bound| Some(from_start(bound.as_ref()?, size)));
    let step = step.clamp(-FAR, FAR);
    let (start, distance) = if step > 0 {
        let start = start.map_or(Size::ZERO, |start| start.maximum(0));
        (start.clone(), end.map_or(size.clone(), |end| end.minimum(size)) - start)
    } else {
        let start = start.map_or(size - 1, |start| start.minimum(size - 1));
        (start.clone(), start - end.map_or((-1).into(), |end| end.maximum(-1)))
    };
    Ok(Span::new(start, distance.maximum(0).ceil_div(step.abs())).step_by(step))
}

/// `x[subscript]`, as in NumPy. A position out of range fails the call.
#[track_caller]
pub fn index(x: impl Into<Var>, subscript: &[Index]) -> Var {
    step("index", [x.into()], |[x]| subscripted(x.clone(), subscript))
}

fn subscripted(mut x: Var, subscript: &[Index]) -> Result<Var> {
    let mut taken = 0;
    for entry in subscript {
        taken += match entry {
            Index::NewAxis | Index::Ellipsis => 0,
            Index::Tensor(mask) if mask.dtype()? == DType::Bool => mask.rank()?,
            _ => 1,
        };
    }
    let ellipses = subscript.iter().filter(|entry| matches!(entry, Index::Ellipsis)).count();
    ensure!(ellipses <= 1, Model, "a subscript can have only one ellipsis");
    ensure!(taken <= x.rank()?, Model, "the subscript has {taken} indices, which is too many");
    let skipped = x.rank()? - taken;
    // Beside a tensor, a number counts as one too, which can change where the result's axes go.
    let has_tensor = subscript.iter().any(|entry| matches!(entry, Index::Tensor(_)));
    let picks = |entry: &Index| matches!(entry, Index::At(_) | Index::Tensor(_));
    let adjacent = subscript.chunk_by(|a, b| picks(a) == picks(b)).filter(|run| picks(&run[0]));
    let adjacent = adjacent.count() == 1;

    let (mut at, mut tensors) = (0, Vec::new());
    for entry in subscript {
        match entry {
            Index::Ellipsis => at += skipped,
            Index::NewAxis => (x, at) = (unsqueeze(&x, at as i64), at + 1),
            Index::Slice(start, end, step) => {
                let span = span(&x.shape()?[at], [start, end], *step)?;
                (x, at) = (build([&x], |b, [x]| b.slice(x, at, span))?, at + 1);
            }
            Index::At(position) if !has_tensor => x = single(&x, at, position)?,
            Index::At(position) => {
                tensors.push((at, position.into()));
                at += 1;
            }
            Index::Tensor(mask) if mask.dtype()? == DType::Bool => {
                let sizes = x.shape()?[at..at + mask.rank()?].to_vec();
                ensure!(!sizes.is_empty(), Model, "a mask must have axes");
                let complaint = "the mask does not have the shape of what it selects from";
                let mask = build([mask], |b, [mask]| b.conform(mask, &sizes, complaint))?;
                tensors.extend((at..).zip(coordinates(&mask)?));
                at += sizes.len();
            }
            Index::Tensor(positions) => {
                tensors.push((at, positions.clone()));
                at += 1;
            }
        }
    }
    match tensors.first() {
        Some(&(first, _)) => looked_up(&x, &tensors, if adjacent { first } else { 0 }),
        None => Ok(x),
    }
}

fn single(x: &Var, at: usize, position: &Size) -> Result<Var> {
    let size = &x.shape()?[at];
    let start = from_start(position, size);
    let complaint = format!("index {position} is out of range for axis {at}");
    let slice = build([x], |b, [x]| {
        b.require(Condition::at_most(0, &start), &complaint)?;
        b.require(Condition::at_most(&start + 1, size), &complaint)?;
        b.slice(x, at, Span::new(start, 1))
    })?;
    Ok(squeeze(slice, at as i64))
}

fn positions(indices: &Var) -> Result<Var> {
    ensure!(indices.dtype()?.is_integer(), Model, "indices must be integers, not {indices}");
    Ok(cast(indices, DType::I64))
}

/// Looks up some axes in tensors that broadcast, whose axes go to `place` among those that remain.
fn looked_up(x: &Var, tensors: &[(usize, Var)], place: usize) -> Result<Var> {
    let indices = tensors.iter().map(|(_, indices)| positions(indices));
    let indices = values(&indices.collect::<Result<Vec<_>>>()?)?;
    build([x], |b, [x]| {
        let mut picks = Vec::new();
        for &each in &indices {
            let own = b.shape(each).to_vec();
            picks = b.broadcast_shapes(&picks, &own)?;
        }
        let (mut kept, mut lookups) = (Vec::new(), Vec::new());
        for (at, size) in b.shape(x).iter().enumerate() {
            if tensors.iter().any(|(indexed, _)| *indexed == at) {
                lookups.push(Lookup::Indexed);
            } else {
                let shift = if kept.len() < place { 0 } else { picks.len() };
                lookups.push(Lookup::Along(kept.len() + shift));
                kept.push(size.clone());
            }
        }
        let shape = [&kept[..place], &picks, &kept[place..]].concat();
        let mut operands = vec![x];
        for each in indices {
            let aligned = [b.shape(each), &vec![Size::ONE; kept.len() - place]].concat();
            let each = b.reshape(each, &aligned)?;
            operands.push(b.broadcast_to(each, &shape)?);
        }
        b.add(Op::Gather(lookups), &operands)
    })
}

/// For each axis, the positions at which `x` is not zero.
fn coordinates(x: &Var) -> Result<Vec<Var>> {
    let (shape, flat) = (x.shape()?, values([x])?[0]);
    let rows = builder(|b| {
        let found = spell::positions_where(b, flat)?;
        spell::coordinates(b, found, &shape, 1)
    })?;
    rows.into_iter().map(|row| Ok(squeeze(crate::step::var(row)?, 0))).collect()
}

/// The coordinates of the elements that are not zero, one in each row.
#[track_caller]
pub fn nonzero(x: impl Into<Var>) -> Var {
    step("nonzero", [x.into()], |[x]| Ok(stack(&coordinates(x)?, 1)))
}

/// A copy of `x` in which `x[subscript]` is replaced by `values`, or has them added.
#[track_caller]
pub fn index_put(
    x: impl Into<Var>,
    subscript: &[Index],
    values: impl Into<Var>,
    accumulate: bool,
) -> Var {
    step("index_put", [x.into(), values.into()], |[x, values]| {
        let ty = x.ty()?;
        let places = index(reshape(arange(0, ty.count(), 1), &ty.shape), subscript);
        let values = broadcast_to(implicit(values, ty.dtype)?, &places.shape()?);
        let op = Op::Scatter(vec![Lookup::Indexed], accumulate.then_some(ReduceOp::Sum));
        let flat = build([&flatten(x, 0, -1), &values, &places], |b, all| b.add(op, &all))?;
        Ok(reshape(flat, &ty.shape))
    })
}

/// Picks slices along an axis, which the axes of `indices` replace.
#[track_caller]
pub fn index_select(x: impl Into<Var>, position: i64, indices: impl Into<Var>) -> Var {
    step("index_select", [x.into(), indices.into()], |[x, indices]| {
        build([x, indices], |b, [x, indices]| {
            b.take(x, indices, axis(position, spell::rank(b, x))?)
        })
    })
}

fn lookups(x: &Var, position: i64, indices: &Var) -> Result<Vec<Lookup>> {
    let rank = x.rank()?;
    ensure!(indices.rank()? == rank, Model, "the indices must have {rank} axes");
    Ok(along_axis(axis(position, rank)?, rank))
}

/// Picks one element along an axis for each of the `indices`, which have the rank of `x`.
#[track_caller]
pub fn gather(x: impl Into<Var>, position: i64, indices: impl Into<Var>) -> Var {
    step("gather", [x.into(), indices.into()], |[x, indices]| {
        let op = Op::Gather(lookups(x, position, indices)?);
        build([x, &positions(indices)?], |b, operands| b.add(op, &operands))
    })
}

fn scattered([x, indices, values]: [&Var; 3], position: i64, op: Option<ReduceOp>) -> Result<Var> {
    let op = Op::Scatter(lookups(x, position, indices)?, op);
    let values = broadcast_to(implicit(values, x.dtype()?)?, &indices.shape()?);
    build([x, &values, &positions(indices)?], |b, operands| b.add(op, &operands))
}

/// A copy of `x` with `values` put where [`gather`] would read them from.
#[track_caller]
pub fn scatter(
    x: impl Into<Var>,
    position: i64,
    indices: impl Into<Var>,
    values: impl Into<Var>,
) -> Var {
    step("scatter", [x.into(), indices.into(), values.into()], |all| scattered(all, position, None))
}

/// As [`scatter`], but adds the values.
#[track_caller]
pub fn scatter_add(
    x: impl Into<Var>,
    position: i64,
    indices: impl Into<Var>,
    values: impl Into<Var>,
) -> Var {
    let operands = [x.into(), indices.into(), values.into()];
    step("scatter_add", operands, |all| scattered(all, position, Some(ReduceOp::Sum)))
}
