//! Rearranging, joining and cutting tensors.

use tenfuse_ops::view::{self, completed};
use tenfuse_ops::{Repeated, repeat, reversed, with_axis};

use super::prelude::*;
use super::promote::common;
use super::{Axes, cast};

functions! {
    /// The same elements under another shape, in which one size may be -1.
    reshape(x, shape: &[Size]) = build([x], |b, [x]| {
        let shape = completed(shape, &b[x].ty.count())?;
        b.reshape(x, &shape).map_err(|error| error.at(format_args!("to {shape:?}")))
    });
    /// Merges the axes from `start` to `end`, both included.
    flatten(x, start: i64, end: i64) = build([x], |b, [x]| {
        let mut shape = b.shape(x).to_vec();
        shape.resize(shape.len().max(1), Size::ONE);
        let (start, end) = (axis(start, shape.len())?, axis(end, shape.len())?);
        ensure!(start <= end, Model, "axis {start} comes after axis {end}");
        let merged = shape.drain(start..=end).product();
        shape.insert(start, merged);
        b.reshape(x, &shape)
    });
    /// Splits an axis into several, of which one may have the size -1.
    unflatten(x, position: i64, sizes: &[Size]) = {
        let (shape, at) = (x.shape()?, axis(position, x.rank()?)?);
        Ok(reshape(x, &[&shape[..at], &completed(sizes, &shape[at])?, &shape[at + 1..]].concat()))
    };
    /// Inserts an axis of size 1.
    unsqueeze(x, position: i64) =
        build([x], |b, [x]| with_axis(b, x, axis(position, rank(b, x) + 1)?));
    /// Removes axes, which must have size 1.
    squeeze(x, axes: impl Into<Axes>) =
        build([x], |b, [x]| view::squeeze(b, x, &axes.into().within(rank(b, x))?));
    /// Reorders the axes: axis `i` of the result is axis `order[i]` of `x`.
    permute(x, order: &[i64]) = build([x], |b, [x]| {
        let order = order.iter().map(|&at| axis(at, rank(b, x)));
        b.permute(x, &order.collect::<Result<Vec<_>>>()?)
    });
    /// Swaps two axes.
    transpose(x, first: i64, second: i64) = build([x], |b, [x]| {
        let rank = rank(b, x);
        let mut order = Vec::from_iter(0..rank);
        order.swap(axis(first, rank)?, axis(second, rank)?);
        b.permute(x, &order)
    });
    /// Repeats axes of size 1 up to a shape, aligning the last axes.
    broadcast_to(x, shape: &[Size]) = build([x], |b, [x]| {
        b.broadcast_to(x, shape).map_err(|error| error.at(format_args!("to {shape:?}")))
    });
    /// As [`broadcast_to`], where -1 keeps a size.
    expand(x, shape: &[Size]) = {
        let mut shape = shape.to_vec();
        let pairs = shape.iter_mut().rev().zip(x.shape()?.into_iter().rev());
        pairs.filter(|(size, _)| **size == -1).for_each(|(size, own)| *size = own);
        Ok(broadcast_to(x, &shape))
    };
    /// Repeats the whole of `x` along each of its last axes.
    tile(x, repeats: &[Size]) = build([x], |b, [x]| {
        let rank = rank(b, x).max(repeats.len());
        let padded = |sizes: &[Size]| [&vec![Size::ONE; rank - sizes.len()], sizes].concat();
        let x = b.reshape(x, &padded(b.shape(x)))?;
        repeat(b, x, &padded(repeats), Repeated::Whole)
    });
    /// Repeats each element along an axis.
    repeat_interleave(x, repeats: impl Into<Size>, position: i64) = build([x], |b, [x]| {
        let mut factors = vec![Size::ONE; rank(b, x)];
        factors[axis(position, rank(b, x))?] = repeats.into();
        repeat(b, x, &factors, Repeated::EachElement)
    });
    /// Reverses axes.
    flip(x, axes: impl Into<Axes>) = build([x], |b, [x]| {
        let axes = axes.into().within(rank(b, x))?;
        axes.into_iter().try_fold(x, |x, at| reversed(b, x, at))
    });
    /// Moves the elements of an axis forwards, and those that leave its end to its start.
    roll(x, shift: impl Into<Size>, position: i64) =
        build([x], |b, [x]| view::roll(b, x, axis(position, rank(b, x))?, &shift.into()));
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

functions! {
    /// `length` neighbouring positions of an axis, which must all exist.
    narrow(x, position: i64, start: impl Into<Size>, length: impl Into<Size>) =
        build([x], |b, [x]| {
            let (at, start) = (axis(position, rank(b, x))?, start.into());
            let from_end = start.as_const().is_some_and(|start| start < 0);
            let start = if from_end { start + &b.shape(x)[at] } else { start };
            b.slice(x, at, Span::new(start, length))
        });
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
