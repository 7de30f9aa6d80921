//! NumPy's indexing, gathers and scatters.

use std::ops::{Range, RangeFrom, RangeFull, RangeTo};

use tenfuse_ops::index::Places;
use tenfuse_ops::numbered;
use tenfuse_ops::view::Extent;

use super::prelude::*;
use super::promote::implicit;
use super::{broadcast_to, flatten, reshape, squeeze, stack, unsqueeze};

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

conversions! { Index:
    |at: i64| Self::At(at.into()),
    |_: RangeFull| Self::Slice(None, None, 1),
    |range: Range<i64>| Self::Slice(Some(range.start.into()), Some(range.end.into()), 1),
    |range: RangeFrom<i64>| Self::Slice(Some(range.start.into()), None, 1),
    |range: RangeTo<i64>| Self::Slice(None, Some(range.end.into()), 1),
    |var: &Var| Self::Tensor(var.clone()),
}

fn span(size: &Size, [start, end]: [&Option<Size>; 2], step: i64) -> Result<Span> {
    ensure!(step != 0, Model, "a slice's step is 0");
    let axis = Extent(size, &Size::is_nonnegative);
    let whole = if step > 0 { [Size::ZERO, size.clone()] } else { [size - 1, (-1).into()] };
    let bound = |given: &Option<Size>, at: usize| {
        given.as_ref().map_or(whole[at].clone(), |x| axis.position(x))
    };
    Ok(axis.span(bound(start, 0), bound(end, 1), step))
}

functions! {
    /// `x[subscript]`, as in NumPy. A position out of range fails the call.
    index(x, subscript: &[Index]) = subscripted(x.clone(), subscript);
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
    let start = Extent(size, &Size::is_nonnegative).position(position);
    let complaint = format!("index {position} is out of range for axis {at}");
    let slice = build([x], |b, [x]| {
        b.require(Condition::at_most(0, &start), &complaint)?;
        b.require(Condition::at_most(&start + 1, size), &complaint)?;
        b.slice(x, at, Span::new(start, 1))
    })?;
    Ok(squeeze(slice, at as i64))
}

/// Looks up some axes in tensors that broadcast, whose axes go to `place` among those that remain.
fn looked_up(x: &Var, tensors: &[(usize, Var)], place: usize) -> Result<Var> {
    let indices = values(tensors.iter().map(|(_, indices)| indices))?;
    let given: Vec<_> = tensors.iter().map(|&(axis, _)| axis).zip(indices).collect();
    build([x], |b, [x]| Places::by_axis(b, x, &given, place)?.gather(b, x))
}

/// For each axis, the positions at which `x` is not zero.
fn coordinates(x: &Var) -> Result<Vec<Var>> {
    build_all([x], |b, [x]| tenfuse_ops::select::nonzero(b, x))
}

functions! {
    /// The coordinates of the elements that are not zero, one in each row.
    nonzero(x) = Ok(stack(&coordinates(x)?, 1));
    /// A copy of `x` in which `x[subscript]` is replaced by `values`, or has them added.
    index_put(x, subscript: &[Index], values, accumulate: bool) = {
        let ty = x.ty()?;
        let places = index(build([], |b, []| numbered(b, &ty.shape))?, subscript);
        let values = broadcast_to(implicit(values, ty.dtype)?, &places.shape()?);
        let flat = build([&flatten(x, 0, -1), &values, &places], |b, [x, values, places]| {
            Places::flat(places).scatter(b, [x, values], accumulate.then_some(ReduceOp::Sum))
        })?;
        Ok(reshape(flat, &ty.shape))
    };
    /// Picks slices along an axis, which the axes of `indices` replace.
    index_select(x, position: i64, indices) =
        build([x, indices], |b, [x, indices]| b.take(x, indices, axis(position, rank(b, x))?));
    /// Picks one element along an axis for each of the `indices`, which have the rank of `x`.
    gather(x, position: i64, indices) = build([x, indices], |b, [x, indices]| {
        Places::along(b, x, axis(position, rank(b, x))?, indices)?.gather(b, x)
    });
}

fn scattered(
    [x, indices, values]: [&Var; 3],
    position: i64,
    write: impl FnOnce(&Places, &mut Builder, [Value; 2]) -> Result<Value>,
) -> Result<Var> {
    let values = broadcast_to(implicit(values, x.dtype()?)?, &indices.shape()?);
    build([x, indices, &values], |b, [x, indices, values]| {
        write(&Places::along(b, x, axis(position, rank(b, x))?, indices)?, b, [x, values])
    })
}

functions! {
    /// A copy of `x` with `values` put where [`gather`] would read them from.
    scatter(x, position: i64, indices, values) =
        scattered([x, indices, values], position, |at, b, both| at.scatter(b, both, None));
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
    step("scatter_add", operands, |all| {
        scattered(all, position, |at, b, both| at.scatter(b, both, Some(ReduceOp::Sum)))
    })
}

/// How [`scatter_reduce`] combines the values that go to one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScatterReduction {
    /// Into their sum.
    Sum,
    /// Into their product.
    Prod,
    /// Into their mean, which integers round down.
    Mean,
    /// Into the largest.
    Max,
    /// Into the smallest.
    Min,
}

/// As [`scatter`], but combines the values that go to one place, and if `include_self` what is there.
#[track_caller]
pub fn scatter_reduce(
    x: impl Into<Var>,
    position: i64,
    indices: impl Into<Var>,
    values: impl Into<Var>,
    reduction: ScatterReduction,
    include_self: bool,
) -> Var {
    step("scatter_reduce", [x.into(), indices.into(), values.into()], |all| {
        scattered(all, position, |at, b, [x, values]| {
            let op = match reduction {
                ScatterReduction::Sum => ReduceOp::Sum,
                ScatterReduction::Prod => ReduceOp::Prod,
                ScatterReduction::Mean => return at.scatter_mean(b, [x, values], include_self),
                ScatterReduction::Max => ReduceOp::Max,
                ScatterReduction::Min => ReduceOp::Min,
            };
            let x = if include_self { x } else { at.clear(b, x, op)? };
            at.scatter(b, [x, values], Some(op))
        })
    })
}
