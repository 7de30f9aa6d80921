//! Padding, which may also crop.

use crate::prelude::*;

/// Which of its own elements an axis is lengthened with.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// Its mirror image, in which the edge is not repeated.
    Reflect,
    /// The one at the edge.
    Edge,
    /// Those at the other end.
    Wrap,
}

/// Removes elements where an amount is negative, and then repeats some where it is positive.
pub fn pad_from_within(b: &mut Builder, x: Value, padding: &[Edges], mode: Mode) -> Result {
    // Along the last axis each element would be looked up, where three pieces are plain copies.
    if let Some((last, outer)) = padding.split_last()
        && let Some(pieces) = pieces(b, x, outer.len(), last, mode)?
    {
        let pieces = pieces.into_iter().map(|piece| looked_up(b, piece, outer, mode));
        let pieces: Vec<Value> = pieces.collect::<Result<_>>()?;
        return b.concat(&pieces, outer.len());
    }
    looked_up(b, x, padding, mode)
}

/// The views that make a lengthened axis, if the amounts are fixed and neither goes round it again.
fn pieces(
    b: &mut Builder,
    x: Value,
    axis: usize,
    amounts: &Edges,
    mode: Mode,
) -> Result<Option<Vec<Value>>> {
    let (Some(before), Some(after)) = (amounts.0.as_usize(), amounts.1.as_usize()) else {
        return Ok(None);
    };
    let (size, most) = (b.shape(x)[axis].clone(), Size::from(before.max(after)));
    let needed = match mode {
        Mode::Reflect => &most + 1,
        Mode::Edge => Size::ONE,
        Mode::Wrap => most.clone(),
    };
    if most == 0 || !needed.at_most(&size) {
        return Ok(None);
    }
    let spans = match mode {
        Mode::Reflect => {
            [Span::new(before, before), Span::new(&size - 2, after)].map(|span| span.step_by(-1))
        }
        Mode::Edge => [Span::new(0, 1), Span::new(&size - 1, 1)],
        Mode::Wrap => [Span::new(&size - before, before), Span::new(0, after)],
    };
    let (mut pieces, mut shape) = (vec![x], b.shape(x).to_vec());
    for (at, (span, len)) in spans.into_iter().zip([before, after]).enumerate() {
        if len > 0 {
            shape[axis] = len.into();
            let edge = b.slice(x, axis, span)?;
            pieces.insert(at * pieces.len(), b.broadcast_to(edge, &shape)?);
        }
    }
    Ok(Some(pieces))
}

/// Pads the first axes, for any amounts.
fn looked_up(b: &mut Builder, mut x: Value, padding: &[Edges], mode: Mode) -> Result {
    // One axis at a time, since a size that is cropped and not yet extended is a long expression.
    for (axis, (before, after)) in padding.iter().enumerate() {
        let mut own = vec![Edges::default(); axis];
        own.push((before.clone(), after.clone()));
        x = crop(b, x, &own)?;
        x = extend(b, x, axis, (before.maximum(0), after.maximum(0)), mode)?;
    }
    Ok(x)
}

/// Adds `fill` where an amount is positive, and removes elements where it is negative.
pub fn pad_or_crop(b: &mut Builder, x: Value, fill: Value, padding: &[Edges]) -> Result {
    let added = padding.iter().map(|(before, after)| (before.maximum(0), after.maximum(0)));
    let added: Vec<Edges> = added.collect();
    let grows = added.iter().any(|(before, after)| *before != 0 || *after != 0);
    let x = if grows { b.add(Op::Pad(added), &[x, fill])? } else { x };
    crop(b, x, padding)
}

/// As [`pad_or_crop`], before and after one axis.
pub fn pad_axis(b: &mut Builder, x: Value, axis: usize, amounts: Edges, fill: f64) -> Result {
    let (mut padding, fill) = (vec![Edges::default(); rank(b, x)], b.number(x, fill));
    padding[axis] = amounts;
    pad_or_crop(b, x, fill, &padding)
}

/// `x`, with one row of zeros along an axis if it has none.
pub fn never_empty(b: &mut Builder, x: Value, axis: usize) -> Result {
    let missing = Size::ONE - b.shape(x)[axis].minimum(1);
    pad_axis(b, x, axis, (Size::ZERO, missing), 0.0)
}

/// Crops an axis or pads it with zeros, about its centre. An odd amount has its larger half at the end.
/// A crop that would start between two elements starts at the first, or if `to_even` at the even one.
pub fn centre(b: &mut Builder, x: Value, axis: usize, to: &Size, to_even: bool) -> Result {
    let mut shape = b.shape(x).to_vec();
    let kept = shape[axis].minimum(to);
    let cut = &shape[axis] - &kept;
    let start = if to_even { &cut + cut.floor_div(2).modulo(2) } else { cut }.floor_div(2);
    let x = b.slice(x, axis, Span::new(start, &kept))?;
    let before = (to - &kept).floor_div(2);
    let x = pad_axis(b, x, axis, (before.clone(), to - kept - before), 0.0)?;
    shape[axis] = to.clone();
    b.reshape(x, &shape)
}

/// Applies the negative amounts only.
pub(crate) fn crop(b: &mut Builder, mut x: Value, padding: &[Edges]) -> Result {
    for (axis, (before, after)) in padding.iter().enumerate() {
        // Spelled so that the maxima cancel against those of the padding that was added.
        let (start, cut) = (before.maximum(0) - before, after.maximum(0) - after);
        let len = &b.shape(x)[axis] - &start - cut;
        x = b.slice(x, axis, Span::new(start, len))?;
    }
    Ok(x)
}

/// Lengthens an axis with its own elements.
fn extend(b: &mut Builder, x: Value, axis: usize, (before, after): Edges, mode: Mode) -> Result {
    if before == 0 && after == 0 {
        return Ok(x);
    }
    let (size, before) = (b.shape(x)[axis].clone(), &before);
    b.require(Condition::at_most(1, &size), "an empty axis has nothing to pad with")?;
    let (positions, last) = (iota(b, &size + before + after)?, &(&size - 1));
    let indices = formula(b, [positions], |[at]| match mode {
        // A negative remainder counts from the end, as it should.
        Mode::Wrap => (at - before) % &size,
        Mode::Reflect => -((at - before).map(Abs) % &(last * 2).maximum(1) - last).map(Abs) + last,
        Mode::Edge => (at - before).max(0.0).min(last),
    })?;
    b.take(x, indices, axis)
}
