//! Cutting tensors apart and joining them.

use tenfuse_ops::view::{BEYOND, Extent};

use super::prelude::*;
use crate::fold::{Entry, Folder};

pub fn concat(b: &mut Builder, n: &mut Call) -> Result {
    let parts = n.variadic()?;
    let axis = ops::axis(required("axis", n.int("axis")?)?, rank(b, parts[0]))?;
    joined(b, n, &parts, axis)
}

pub fn joined(b: &mut Builder, n: &mut Call, parts: &[Value], axis: usize) -> Result {
    // As in ONNX Runtime, a part of length 0 need not agree with the others. What a loop collects
    // in no iterations may well not.
    for &part in
        parts.iter().filter(|&&part| rank(b, part) == rank(b, parts[0])).collect::<Vec<_>>()
    {
        let [first, own] = [parts[0], part].map(|x| b.shape(x).to_vec());
        let others =
            first.iter().zip(&own).enumerate().filter(|&(at, (x, y))| at != axis && x != y);
        let apart: Size = others.clone().map(|(_, (x, y))| x.maximum(y) - x.minimum(y)).sum();
        let is_plain = Condition::at_most(
            apart.minimum(1),
            b[parts[0]].ty.count().minimum(b[part].ty.count()),
        );
        let complaint = "an empty tensor differs in size from those that it is joined to";
        let mut usual = vec![is_plain];
        // If data decide which is empty, the other sizes may be compared before that is known.
        if !n.folder().follows_from_inputs(&usual[0].right) {
            usual = others.map(|(_, (x, y))| Condition::equal(x, y)).collect();
        }
        for condition in usual.into_iter().filter(|_| apart != 0) {
            if !n.presumes(b, condition, complaint)? {
                return ops::view::concat_unless_empty(b, parts, axis);
            }
        }
    }
    b.concat(parts, axis)
}

pub fn slice(b: &mut Builder, n: &mut Call) -> Result {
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
    for (at, axis) in ops::axes(&axes, shape.len())?.into_iter().enumerate() {
        spans[axis] = span(n.folder(), &shape[axis], &starts[at], &ends[at], steps[at]);
    }
    if spans == whole { Ok(x) } else { b.add(Op::Slice(spans), &[x]) }
}

/// A slice whose bounds or steps are only known when the model runs.
fn slice_by_data(b: &mut Builder, n: &mut Call, mut x: Value) -> Result {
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
    for (at, axis) in ops::axes(&axes, rank(b, x))?.into_iter().enumerate() {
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
        x = ops::view::slice_by_values(b, x, axis, [start?, end?, step?], fixed_step)?;
    }
    Ok(x)
}

/// Unlike in NumPy, a start before the axis is its first position even if the step is negative.
fn span(folder: &Folder, size: &Size, start: &Size, end: &Size, step: i64) -> Span {
    let axis = Extent(size, &|size| folder.is_nonnegative(size));
    axis.span(axis.raised(axis.position(start)), axis.position(end), step)
}

pub fn split(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let axis = n.axis(0, rank(b, x))?;
    let (size, count) = (b.shape(x)[axis].clone(), n.result_count().max(1));
    let declared = n.count("num_outputs")?.unwrap_or(count);
    // In opset 1 the lengths are either an attribute or an operand.
    let since = if n.opset < 2 && n.optional(1).is_some() { 1 } else { 13 };
    let lengths = match n.moved_sizes(b, "split", since, 1)? {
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
    Ok(n.give_all(&ops::view::split(b, x, axis, &lengths)?))
}
