//! Rearranging and cutting tensors.

use crate::create::steps_within;
use crate::prelude::*;

/// No axis is this long, so a bound or a step beyond it means the same as this one. Exporters
/// write the limits of int64 for "to the end", which would overflow in arithmetic.
pub const BEYOND: i64 = 1 << 48;

/// Replaces a size of -1 with what makes `count` elements.
pub fn completed(shape: &[Size], count: &Size) -> Result<Vec<Size>> {
    let open = shape.iter().filter(|&size| *size == -1).count();
    ensure!(open <= 1, Model, "{shape:?} has more than one -1");
    let known: Size = shape.iter().filter(|&size| *size != -1).product();
    ensure!(open == 0 || known != 0, Model, "the -1 in {shape:?} could be any size");
    let rest = || count.exact_div(&known).unwrap_or_else(|| count.floor_div(&known));
    Ok(shape.iter().map(|size| if *size == -1 { rest() } else { size.clone() }).collect())
}

/// Replaces whichever of these rank-0 i64 sizes is -1 by what makes `count` elements. The other sizes
/// of the shape multiply to `rest`.
pub fn completed_values(
    b: &mut Builder,
    sizes: &mut [Value],
    rest: &Size,
    count: &Size,
) -> Result<()> {
    // With one -1 among them the product is negative, and with two the quotient is.
    let start = b.size_value(&-rest, DType::I64)?;
    let others = combined(b, Mul, &[&[start], &*sizes].concat())?;
    for size in sizes {
        *size = formula(b, [*size], |[size]| {
            size.unless(size.equals(-1.0), size.like(count) / others)
        })?;
    }
    Ok(())
}

/// Removes axes, which must have size 1.
pub fn squeeze(b: &mut Builder, x: Value, axes: &[usize]) -> Result {
    for &axis in axes {
        let size = b.shape(x)[axis].clone();
        b.require(Condition::equal(size, 1), "the axis to squeeze has another size")?;
    }
    without_axes(b, x, axes)
}

/// Cuts an axis into parts of these lengths, which must add up to it.
pub fn split(b: &mut Builder, x: Value, axis: usize, lengths: &[Size]) -> Result<Vec<Value>> {
    let whole = Condition::equal(lengths.iter().sum::<Size>(), &b.shape(x)[axis]);
    b.require(whole, "the parts do not add up to the axis")?;
    let mut end = Size::ZERO;
    let parts = lengths.iter().map(|len| {
        let next = &end + len;
        b.slice(x, axis, Span::new(std::mem::replace(&mut end, next), len))
    });
    parts.collect()
}

/// Moves the elements of an axis forwards, and those that leave its end to its start.
pub fn roll(b: &mut Builder, x: Value, axis: usize, shift: &Size) -> Result {
    let shape = b.shape(x).to_vec();
    let moved = shift.modulo(&shape[axis]);
    let parts = split(b, x, axis, &[&shape[axis] - &moved, moved])?;
    let rolled = b.concat(&[parts[1], parts[0]], axis)?;
    b.reshape(rolled, &shape)
}

/// An axis, and what tells that a size is not negative where the algebra alone cannot.
pub struct Extent<'a>(pub &'a Size, pub &'a dyn Fn(&Size) -> bool);

impl Extent<'_> {
    /// A position that counts from the end if it is negative.
    pub fn position(&self, given: &Size) -> Size {
        match given.as_const() {
            Some(BEYOND..) => self.0.clone(),
            Some(far) if far <= -BEYOND => Size::from(-1),
            _ if self.1(given) => given.clone(),
            _ => given + self.0 * given.less(0),
        }
    }

    /// `max(size, 0)`.
    pub fn raised(&self, size: Size) -> Size {
        if self.1(&size) { size } else { size.maximum(0) }
    }

    /// The span from the position `start` up to `end`, as far as it lies within the axis.
    ///
    /// A bound is clamped only on the side where it matters: on the other, the span is empty anyway.
    /// That gives `x[1:]` and `x[:-1]` the same expression for their length.
    pub fn span(&self, start: Size, end: Size, step: i64) -> Span {
        let step = step.clamp(-BEYOND, BEYOND);
        let start = if step > 0 { self.raised(start) } else { start.minimum(self.0 - 1) };
        let distance =
            if step > 0 { end.minimum(self.0) - &start } else { &start - end.maximum(-1) };
        Span::new(start, self.raised(distance).ceil_div(step.abs())).step_by(step)
    }
}

/// A slice whose start, end and step are rank-0 i64 values, within [`BEYOND`]. It is a view if the step
/// is also `known`. A start before the axis is its first position, whichever way the step goes.
pub fn slice_by_values(
    b: &mut Builder,
    x: Value,
    axis: usize,
    [start, end, step]: [Value; 3],
    known: Option<i64>,
) -> Result {
    let size = &b.shape(x)[axis].clone();
    let [start, end] = [(start, 0.0), (end, -1.0)].map(|(bound, least)| {
        formula(b, [bound, step], |[at, step]| {
            let backwards = step.below(0.0).cast(DType::I64);
            at.unless(at.below(0.0), at + size)
                .max(backwards * least)
                .min(at.like(size) - backwards)
        })
    });
    let len = formula(b, [start.clone()?, end?, step], |[start, end, step]| {
        steps_within(end - start, step)
    })?;
    let (start, stride) = (formula(b, [start?], |[at]| at.max(0.0))?, b.unary(Abs, step)?);
    let sizes = measure_all(b, &[start, len, stride])?;
    if let Some(step) = known {
        return b.slice(x, axis, Span::new(&sizes[0], &sizes[1]).step_by(step));
    }
    b.require(Condition::at_most(1, &sizes[2]), "a step is 0")?;
    let positions = crate::create::range(b, [start, step], sizes[1].clone())?;
    b.take(x, positions, axis)
}

fn shuffle(
    b: &mut Builder,
    x: Value,
    split: [&Size; 6],
    order: [usize; 6],
    joined: [Size; 4],
) -> Result {
    let x = b.reshape(x, &split.map(Size::clone))?;
    let x = b.permute(x, &order)?;
    b.reshape(x, &joined)
}

/// Deals the channels of `[batch, channels, ..]` so that neighbours come from different groups.
pub fn shuffle_channels(b: &mut Builder, x: Value, groups: usize) -> Result {
    let shape = b.shape(x).to_vec();
    let [batch, channels, rest @ ..] = &shape[..] else { bail!(Model, "there are no channels") };
    let split = [batch.clone(), groups.into(), channels.floor_div(groups), rest.iter().product()];
    let x = b.reshape(x, &split)?;
    let x = b.permute(x, &[0, 2, 1, 3])?;
    b.reshape(x, &shape)
}

/// Moves the channels of `[batch, channels, height, width]` into squares of this side. The channels of
/// a square are neighbours if `adjacent`.
pub fn depth_to_space(b: &mut Builder, x: Value, side: &Size, adjacent: bool) -> Result {
    let [batch, channels, height, width] = dimensions(b, x)?;
    let depth = channels.floor_div(side * side);
    let joined = [batch.clone(), depth.clone(), &height * side, &width * side];
    if adjacent {
        shuffle(b, x, [&batch, &depth, side, side, &height, &width], [0, 1, 4, 2, 5, 3], joined)
    } else {
        shuffle(b, x, [&batch, side, side, &depth, &height, &width], [0, 3, 4, 1, 5, 2], joined)
    }
}

/// The inverse of [`depth_to_space`].
pub fn space_to_depth(b: &mut Builder, x: Value, side: &Size, adjacent: bool) -> Result {
    let [batch, channels, height, width] = dimensions(b, x)?;
    let (rows, columns) = (height.floor_div(side), width.floor_div(side));
    let joined = [batch.clone(), &channels * side * side, rows.clone(), columns.clone()];
    let order = if adjacent { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    shuffle(b, x, [&batch, &channels, &rows, side, &columns, side], order, joined)
}

/// Joins tensors along an axis. Those of length 0 may have any sizes along the others, and so may
/// all if none has elements.
pub fn concat_unless_empty(b: &mut Builder, parts: &[Value], axis: usize) -> Result {
    let shapes = Vec::from_iter(parts.iter().map(|&part| b.shape(part).to_vec()));
    let fits = shapes.iter().all(|shape| axis < shape.len() && shape.len() == shapes[0].len());
    ensure!(fits, Model, "the operands must have one rank, and an axis {axis}");
    let mut any = parts.iter().map(|&part| b[part].ty.count()).sum::<Size>().minimum(1);
    // Every size below would repeat that sum, so it is measured.
    if any.as_const().is_none() {
        let value = b.size_value(&any, DType::I64)?;
        any = measure_all(b, &[value])?.remove(0).minimum(1);
    }
    let counts = |shape: &[Size]| shape[axis].minimum(&any);
    let none = Size::ONE - shapes.iter().map(|shape| counts(shape)).sum::<Size>().minimum(1);
    let largest = |(at, first): (usize, &Size)| {
        shapes.iter().fold(first * &none, |most, shape| most.maximum(&shape[at] * counts(shape)))
    };
    let mut common = Vec::from_iter(shapes[0].iter().enumerate().map(largest));
    let mut fitted = Vec::new();
    for (&part, shape) in parts.iter().zip(&shapes) {
        common[axis] = shape[axis].clone();
        for (own, size) in shape.iter().zip(&common) {
            let agrees = Condition::equal(own * counts(shape), size * counts(shape));
            b.require(agrees, "the tensors to join differ in size")?;
        }
        fitted.push(b.reshape(part, &common)?);
    }
    b.concat(&fitted, axis)
}
