//! Cutting tensors apart and joining them.

use tenfuse_ir::BinaryOp::{Add, Div, Max, Min, Mul, Sub};
use tenfuse_ir::graph::Span;
use tenfuse_ir::{Builder, CompareOp, Condition, DType, Op, Result, Size, UnaryOp, Value, ensure};

use super::{rank, with_size};
use crate::call::{self, Call, required};
use crate::fold::{BEYOND, Entry, Folder, measure_all};

pub(super) fn concat(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let parts = n.variadic()?;
    let axis = call::axis(required("axis", n.int("axis")?)?, rank(b, parts[0]))?;
    b.concat(&parts, axis)
}

pub(super) fn slice(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let listed = n.optional(3).and_then(|axes| b[axes].ty.count().as_usize());
    if n.opset >= 10 {
        [1, 2, 4].into_iter().try_for_each(|at| n.presume_len(b, at, listed.unwrap_or(1)))?;
    }
    let fixed_steps = n.is_constant(b, 4)?;
    if n.opset >= 10 && !(fixed_steps && n.knows(b, &[1, 2])?) {
        return slice_by_data(b, n, x);
    }
    let starts = required("starts", n.moved_sizes(b, "starts", 10, 1)?)?;
    let ends = required("ends", n.moved_sizes(b, "ends", 10, 2)?)?;
    let count = starts.len();
    let axes = n.moved_integers(b, "axes", 10, 3)?.unwrap_or_else(|| (0..count as i64).collect());
    let steps = n.integers(b, 4)?.unwrap_or_else(|| vec![1; count]);
    let alike = [ends.len(), axes.len(), steps.len()] == [count; 3];
    ensure!(alike, Model, "the starts, ends, axes and steps differ in number");
    ensure!(!steps.contains(&0), Model, "a step is 0");

    let shape = b.shape(x);
    n.folder().note_extents(shape);
    let whole: Vec<Span> = shape.iter().map(|size| Span::new(0, size)).collect();
    let mut spans = whole.clone();
    for (at, axis) in call::axes(&axes, shape.len())?.into_iter().enumerate() {
        spans[axis] = span(n.folder(), &shape[axis], &starts[at], &ends[at], steps[at]);
    }
    if spans == whole { Ok(x) } else { b.add(Op::Slice(spans), &[x]) }
}

/// A slice whose bounds or steps are only known when the model runs.
fn slice_by_data(b: &mut Builder, n: &mut Call, mut x: Value) -> Result<Value> {
    let (starts, ends) = (n.entries(b, 1)?, n.entries(b, 2)?);
    let count = starts.len();
    let axes = n.integers(b, 3)?.unwrap_or_else(|| (0..count as i64).collect());
    let steps = n
        .optional(4)
        .map_or(Ok(vec![Entry::Known(Size::ONE.into()); count]), |_| n.entries(b, 4))?;
    let alike = [ends.len(), axes.len(), steps.len()] == [count; 3];
    ensure!(alike, Model, "the starts, ends, axes and steps differ in number");
    let fixed = |entry: &Entry| match entry {
        Entry::Known(ratio) => ratio.whole(),
        Entry::Data(_) => None,
    };
    for (at, axis) in call::axes(&axes, rank(b, x))?.into_iter().enumerate() {
        let size = b.shape(x)[axis].clone();
        let fixed_step = fixed(&steps[at])
            .and_then(|step| step.as_const())
            .map(|step| step.clamp(-BEYOND, BEYOND));
        ensure!(fixed_step != Some(0), Model, "a step is 0");
        if let (Some(start), Some(end), Some(step)) =
            (fixed(&starts[at]), fixed(&ends[at]), fixed_step)
        {
            x = b.slice(x, axis, span(n.folder(), &size, &start, &end, step))?;
            continue;
        }
        let [start, end, step] = [&starts[at], &ends[at], &steps[at]].map(|entry| entry.integer(b));
        let (bounds, step) = ([start?, end?], step?);
        let parts = computed_span(b, &size, bounds, step)?;
        let sizes = measure_all(b, &parts)?;
        x = match fixed_step {
            Some(step) => {
                b.slice(x, axis, Span::new(sizes[0].clone(), sizes[1].clone()).step_by(step))?
            }
            None => {
                b.require(Condition::at_most(1, &sizes[2]), "a step is 0")?;
                let positions = b.add(Op::Iota(sizes[1].clone()), &[])?;
                let offsets = b.binary(Mul, positions, step)?;
                let positions = b.binary(Add, offsets, parts[0])?;
                b.take(x, positions, axis)?
            }
        };
    }
    Ok(x)
}

/// As [`span`], on rank-0 values: the start, the length, and the magnitude of the step.
fn computed_span(
    b: &mut Builder,
    size: &Size,
    bounds: [Value; 2],
    step: Value,
) -> Result<[Value; 3]> {
    let zero = b.number(step, 0.0);
    let backwards = b.compare(CompareOp::Lt, step, zero)?;
    let (shift, extent) = (b.cast(backwards, DType::I64)?, b.size_value(size, DType::I64)?);
    let (lowest, highest) = (b.unary(UnaryOp::Neg, shift)?, b.binary(Sub, extent, shift)?);
    let [start, end] = [(bounds[0], zero), (bounds[1], lowest)].map(|(bound, lowest)| {
        let (negative, from_end) =
            (b.compare(CompareOp::Lt, bound, zero)?, with_size(b, Add, bound, size)?);
        let position = b.select(negative, from_end, bound)?;
        let raised = b.binary(Max, position, lowest)?;
        b.binary(Min, raised, highest)
    });
    let (start, end, magnitude) = (start?, end?, b.unary(UnaryOp::Abs, step)?);
    let distance = b.binary(Sub, end, start)?;
    let len = steps_within(b, distance, step)?;
    Ok([b.binary(Max, start, zero)?, len, magnitude])
}

/// How many steps start before a distance is covered: the quotient rounded up, and at least 0.
pub(super) fn steps_within(b: &mut Builder, distance: Value, step: Value) -> Result<Value> {
    let whole = b.binary(Div, distance, step)?;
    let (covered, zero) = (b.binary(Mul, whole, step)?, b.number(step, 0.0));
    let left = b.binary(Sub, distance, covered)?;
    let (forwards, backwards) =
        (b.compare(CompareOp::Lt, zero, left)?, b.compare(CompareOp::Lt, left, zero)?);
    let rising = b.compare(CompareOp::Lt, zero, step)?;
    let short = b.select(rising, forwards, backwards)?;
    let extra = b.cast(short, b.dtype(step))?;
    let count = b.binary(Add, whole, extra)?;
    b.binary(Max, count, zero)
}

/// The positions from `start` up to `end` that lie within an axis.
///
/// A bound is clamped only on the side where it matters: on the other, the span is empty anyway.
/// That gives `x[1:]` and `x[:-1]` the same expression for their length.
fn span(folder: &Folder, size: &Size, start: &Size, end: &Size, step: i64) -> Span {
    let position = |bound: &Size| match bound.as_const() {
        Some(BEYOND..) => size.clone(),
        Some(bound) if bound <= -BEYOND => Size::from(-1),
        _ if folder.is_nonnegative(bound) => bound.clone(),
        _ => bound + size * bound.less(0),
    };
    let nonnegative =
        |size: Size| if folder.is_nonnegative(&size) { size } else { size.maximum(0) };
    let step = step.clamp(-BEYOND, BEYOND);
    let (start, distance) = if step > 0 {
        let start = nonnegative(position(start));
        (start.clone(), position(end).minimum(size) - start)
    } else {
        let start = nonnegative(position(start)).minimum(size - 1);
        (start.clone(), start - position(end).maximum(-1))
    };
    Span::new(start, nonnegative(distance).ceil_div(step.abs())).step_by(step)
}

pub(super) fn split(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let axis = n.axis(0, rank(b, x))?;
    let (size, count) = (b.shape(x)[axis].clone(), n.result_count().max(1));
    let declared = n.count("num_outputs")?.unwrap_or(count);
    let lengths = match n.moved_sizes(b, "split", 13, 1)? {
        Some(lengths) => lengths,
        None if n.opset < 18 => vec![size.floor_div(count); count],
        None => {
            let mut lengths = vec![size.ceil_div(count); count];
            lengths[count - 1] = &size - &lengths[0] * (count - 1);
            lengths
        }
    };
    let fits = lengths.len() == count && declared == count;
    ensure!(fits, Model, "the number of parts is not the number of results, {count}");
    let total: Size = lengths.iter().sum();
    b.require(Condition::equal(total, size), "the parts do not add up to the axis")?;

    let (mut start, mut parts) = (Size::ZERO, Vec::new());
    for (index, len) in lengths.into_iter().enumerate() {
        parts.push(b.slice(x, axis, Span::new(&start, &len))?);
        n.give(index, parts[index]);
        start = start + len;
    }
    Ok(parts[0])
}
