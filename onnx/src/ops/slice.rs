//! Cutting tensors apart and joining them.

use tenfuse_ir::graph::Span;
use tenfuse_ir::{Builder, Condition, Op, Result, Size, Value, ensure};

use super::rank;
use crate::call::{self, Call, required};
use crate::fold::Folder;

/// No axis is this long, so a bound or a step beyond it means the same as this one. Exporters
/// write the limits of int64 for "to the end", which would overflow in arithmetic.
const BEYOND: i64 = 1 << 48;

pub(super) fn concat(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let parts = n.variadic()?;
    let axis = call::axis(required("axis", n.int("axis")?)?, rank(b, parts[0]))?;
    b.concat(&parts, axis)
}

pub(super) fn slice(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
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
    Span { start, step, len: nonnegative(distance).ceil_div(step.abs()) }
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

/// `x` with one axis in reverse order.
pub(super) fn reversed(b: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let len = b.shape(x)[axis].clone();
    if len == 1 { Ok(x) } else { b.slice(x, axis, Span { start: &len - 1, step: -1, len }) }
}
