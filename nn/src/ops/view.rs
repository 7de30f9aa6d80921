//! Rearranging, joining and cutting tensors.

use tenfuse_ir::graph::Span;
use tenfuse_ir::{Result, Size, ensure};
use tenfuse_ops::view::{self, completed};
use tenfuse_ops::{Repeated, rank, repeat, reversed};

use super::promote::common;
use super::{Axes, cast};
use crate::step::{axis, build, build_all, node, step, try_step, values};
use crate::var::Var;

/// The same elements under another shape, in which one size may be -1.
#[track_caller]
pub fn reshape(x: impl Into<Var>, shape: &[Size]) -> Var {
    node("reshape", [x.into()], |b, [x]| {
        let shape = completed(shape, &b[x].ty.count())?;
        b.reshape(x, &shape).map_err(|error| error.at(format_args!("to {shape:?}")))
    })
}

/// Merges the axes from `start` to `end`, both included.
#[track_caller]
pub fn flatten(x: impl Into<Var>, start: i64, end: i64) -> Var {
    node("flatten", [x.into()], |b, [x]| {
        let mut shape = b.shape(x).to_vec();
        shape.resize(shape.len().max(1), Size::ONE);
        let (start, end) = (axis(start, shape.len())?, axis(end, shape.len())?);
        ensure!(start <= end, Model, "axis {start} comes after axis {end}");
        let merged = shape.drain(start..=end).product();
        shape.insert(start, merged);
        b.reshape(x, &shape)
    })
}

/// Splits an axis into several, of which one may have the size -1.
#[track_caller]
pub fn unflatten(x: impl Into<Var>, position: i64, sizes: &[Size]) -> Var {
    step("unflatten", [x.into()], |[x]| {
        let (shape, at) = (x.shape()?, axis(position, x.rank()?)?);
        Ok(reshape(x, &[&shape[..at], &completed(sizes, &shape[at])?, &shape[at + 1..]].concat()))
    })
}

/// Inserts an axis of size 1.
#[track_caller]
pub fn unsqueeze(x: impl Into<Var>, position: i64) -> Var {
    node("unsqueeze", [x.into()], |b, [x]| {
        let mut shape = b.shape(x).to_vec();
        shape.insert(axis(position, shape.len() + 1)?, Size::ONE);
        b.reshape(x, &shape)
    })
}

/// Removes axes, which must have size 1.
#[track_caller]
pub fn squeeze(x: impl Into<Var>, axes: impl Into<Axes>) -> Var {
    node("squeeze", [x.into()], |b, [x]| view::squeeze(b, x, &axes.into().within(rank(b, x))?))
}

/// Reorders the axes: axis `i` of the result is axis `order[i]` of `x`.
#[track_caller]
pub fn permute(x: impl Into<Var>, order: &[i64]) -> Var {
    node("permute", [x.into()], |b, [x]| {
        let order = order.iter().map(|&at| axis(at, rank(b, x)));
        b.permute(x, &order.collect::<Result<Vec<_>>>()?)
    })
}

/// Swaps two axes.
#[track_caller]
pub fn transpose(x: impl Into<Var>, first: i64, second: i64) -> Var {
    node("transpose", [x.into()], |b, [x]| {
        let rank = rank(b, x);
        let mut order = Vec::from_iter(0..rank);
        order.swap(axis(first, rank)?, axis(second, rank)?);
        b.permute(x, &order)
    })
}

/// Repeats axes of size 1 up to a shape, aligning the last axes.
#[track_caller]
pub fn broadcast_to(x: impl Into<Var>, shape: &[Size]) -> Var {
    node("broadcast_to", [x.into()], |b, [x]| {
        b.broadcast_to(x, shape).map_err(|error| error.at(format_args!("to {shape:?}")))
    })
}

/// As [`broadcast_to`], where -1 keeps a size.
#[track_caller]
pub fn expand(x: impl Into<Var>, shape: &[Size]) -> Var {
    step("expand", [x.into()], |[x]| {
        let mut shape = shape.to_vec();
        let pairs = shape.iter_mut().rev().zip(x.shape()?.into_iter().rev());
        pairs.filter(|(size, _)| **size == -1).for_each(|(size, own)| *size = own);
        Ok(broadcast_to(x, &shape))
    })
}

/// Repeats the whole of `x` along each of its last axes.
#[track_caller]
pub fn tile(x: impl Into<Var>, repeats: &[Size]) -> Var {
    node("tile", [x.into()], |b, [x]| {
        let rank = rank(b, x).max(repeats.len());
        let padded = |sizes: &[Size]| [&vec![Size::ONE; rank - sizes.len()], sizes].concat();
        let x = b.reshape(x, &padded(b.shape(x)))?;
        repeat(b, x, &padded(repeats), Repeated::Whole)
    })
}

/// Repeats each element along an axis.
#[track_caller]
pub fn repeat_interleave(x: impl Into<Var>, repeats: impl Into<Size>, position: i64) -> Var {
    node("repeat_interleave", [x.into()], |b, [x]| {
        let mut factors = vec![Size::ONE; rank(b, x)];
        factors[axis(position, rank(b, x))?] = repeats.into();
        repeat(b, x, &factors, Repeated::EachElement)
    })
}

/// Reverses axes.
#[track_caller]
pub fn flip(x: impl Into<Var>, axes: impl Into<Axes>) -> Var {
    node("flip", [x.into()], |b, [x]| {
        let axes = axes.into().within(rank(b, x))?;
        axes.into_iter().try_fold(x, |x, at| reversed(b, x, at))
    })
}

/// Moves the elements of an axis forwards, and those that leave its end to its start.
#[track_caller]
pub fn roll(x: impl Into<Var>, shift: impl Into<Size>, position: i64) -> Var {
    node("roll", [x.into()], |b, [x]| view::roll(b, x, axis(position, rank(b, x))?, &shift.into()))
}

/// Joins tensors along an axis.
#[track_caller]
pub fn concat(parts: &[Var], position: i64) -> Var {
    let parts: Vec<&Var> = parts.iter().collect();
    let join = || {
        ensure!(!parts.is_empty(), Model, "there is nothing to join");
        let (dtype, at) = (common(&parts)?, axis(position, parts[0].rank()?)?);
        let parts = values(&parts.iter().map(|&part| cast(part, dtype)).collect::<Vec<_>>())?;
        build([], |b, []| b.concat(&parts, at))
    };
    try_step("concat", &parts, join).unwrap_or_else(Var::failed)
}

/// Joins tensors of one shape along a new axis.
#[track_caller]
pub fn stack(parts: &[Var], position: i64) -> Var {
    let raised = || parts.iter().map(|part| unsqueeze(part, position)).collect::<Vec<_>>();
    let join = || Ok(concat(&raised(), position));
    try_step("stack", &Vec::from_iter(parts), join).unwrap_or_else(Var::failed)
}

/// `length` neighbouring positions of an axis, which must all exist.
#[track_caller]
pub fn narrow(
    x: impl Into<Var>,
    position: i64,
    start: impl Into<Size>,
    length: impl Into<Size>,
) -> Var {
    node("narrow", [x.into()], |b, [x]| {
        let (at, start) = (axis(position, rank(b, x))?, start.into());
        let from_end = start.as_const().is_some_and(|start| start < 0);
        let start = if from_end { start + &b.shape(x)[at] } else { start };
        b.slice(x, at, Span::new(start, length))
    })
}

/// Cuts an axis into parts of these lengths, which must add up to it.
#[track_caller]
pub fn split(x: impl Into<Var>, lengths: &[Size], position: i64) -> Vec<Var> {
    let x = x.into();
    let parts = try_step("split", &[&x], || {
        build_all([&x], |b, [x]| view::split(b, x, axis(position, rank(b, x))?, lengths))
    });
    parts.unwrap_or_else(|error| vec![Var::failed(error); lengths.len()])
}

/// Cuts an axis into `count` parts of one length, except that the last ones may be shorter.
#[track_caller]
pub fn chunk(x: impl Into<Var>, count: usize, position: i64) -> Vec<Var> {
    let x = x.into();
    let parts = try_step("chunk", &[&x], || {
        ensure!(count > 0, Model, "there must be at least one part");
        let size = x.size(position);
        let edge = |at: usize| match at == count {
            true => size.clone(),
            false => (size.ceil_div(count) * at).minimum(&size),
        };
        Ok((0..count).map(|at| narrow(&x, position, edge(at), edge(at + 1) - edge(at))).collect())
    });
    parts.unwrap_or_else(|error| vec![Var::failed(error); count])
}
