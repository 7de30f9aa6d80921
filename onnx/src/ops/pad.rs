//! Padding, which may also crop.

use tenfuse_ir::BinaryOp::{Add, Max, Min, Rem, Sub};
use tenfuse_ir::graph::Span;
use tenfuse_ir::{Builder, Condition, Op, Result, Size, UnaryOp, Value, ensure};

use super::{rank, single, with_size};
use crate::call::{self, Call, required};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Constant,
    Reflect,
    Edge,
    Wrap,
}

pub(super) fn pad(b: &mut Builder, n: &mut Call) -> Result<Value> {
    use Mode::*;
    let x = n.operand(0)?;
    let modes = [("constant", Constant), ("reflect", Reflect), ("edge", Edge), ("wrap", Wrap)];
    let mode = n.choice("mode", &modes)?;
    let amounts = required("pads", n.moved_sizes(b, "pads", 11, 1)?)?;
    let fill = match n.opset {
        ..11 => b.number(x, n.float("value", 0.0)?),
        _ => n.optional(2).unwrap_or_else(|| b.number(x, 0.0)),
    };
    let axes = match n.integers(b, 3)? {
        Some(axes) => call::axes(&axes, rank(b, x))?,
        None => (0..rank(b, x)).collect(),
    };
    ensure!(amounts.len() == 2 * axes.len(), Model, "{amounts:?} are not two pads for each axis");
    let mut padding = vec![(Size::ZERO, Size::ZERO); rank(b, x)];
    for (at, &axis) in axes.iter().enumerate() {
        padding[axis] = (amounts[at].clone(), amounts[at + axes.len()].clone());
    }
    if mode == Constant {
        let fill = single(b, fill)?;
        return pad_or_crop(b, x, fill, &padding);
    }
    let mut x = crop(b, x, &padding)?;
    for (axis, (before, after)) in padding.iter().enumerate() {
        x = extend(b, x, axis, &before.maximum(0), &after.maximum(0), mode)?;
    }
    Ok(x)
}

/// CenterCropPad. An odd amount has its larger half at the end.
pub(super) fn center(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (mut x, sizes) = (n.operand(0)?, n.sizes(b, 1)?);
    let axes = match n.ints("axes")? {
        Some(axes) => call::axes(&axes, rank(b, x))?,
        None => (0..rank(b, x)).collect(),
    };
    ensure!(sizes.len() == axes.len(), Model, "there is not one size for each axis");
    let mut shape = b.shape(x).to_vec();
    for (axis, to) in axes.into_iter().zip(sizes) {
        let kept = shape[axis].minimum(&to);
        x = b.slice(x, axis, Span::new((&shape[axis] - &kept).floor_div(2), &kept))?;
        let before = (&to - &kept).floor_div(2);
        x = pad_axis(b, x, axis, (before.clone(), &to - kept - before), 0.0)?;
        shape[axis] = to;
    }
    b.reshape(x, &shape)
}

/// Adds `fill` where an amount is positive, and removes elements where it is negative.
pub(super) fn pad_or_crop(
    b: &mut Builder,
    x: Value,
    fill: Value,
    padding: &[(Size, Size)],
) -> Result<Value> {
    let added = padding.iter().map(|(before, after)| (before.maximum(0), after.maximum(0)));
    let added: Vec<(Size, Size)> = added.collect();
    let grows = added.iter().any(|(before, after)| *before != 0 || *after != 0);
    let x = if grows { b.add(Op::Pad(added), &[x, fill])? } else { x };
    crop(b, x, padding)
}

/// As [`pad_or_crop`], before and after one axis.
pub(super) fn pad_axis(
    b: &mut Builder,
    x: Value,
    axis: usize,
    amounts: (Size, Size),
    fill: f64,
) -> Result<Value> {
    let (mut padding, fill) = (vec![(Size::ZERO, Size::ZERO); rank(b, x)], b.number(x, fill));
    padding[axis] = amounts;
    pad_or_crop(b, x, fill, &padding)
}

/// Applies the negative amounts only.
fn crop(b: &mut Builder, mut x: Value, padding: &[(Size, Size)]) -> Result<Value> {
    for (axis, (before, after)) in padding.iter().enumerate() {
        // Spelled so that the maxima cancel against those of the padding that was added.
        let (start, cut) = (before.maximum(0) - before, after.maximum(0) - after);
        let len = &b.shape(x)[axis] - &start - cut;
        x = b.slice(x, axis, Span::new(start, len))?;
    }
    Ok(x)
}

/// Lengthens an axis with its own elements.
fn extend(
    b: &mut Builder,
    x: Value,
    axis: usize,
    before: &Size,
    after: &Size,
    mode: Mode,
) -> Result<Value> {
    if *before == 0 && *after == 0 {
        return Ok(x);
    }
    let size = b.shape(x)[axis].clone();
    b.require(Condition::at_most(1, &size), "an empty axis has nothing to pad with")?;
    let positions = b.add(Op::Iota(&size + before + after), &[])?;
    let positions = with_size(b, Sub, positions, before)?;
    let last = &size - 1;
    let indices = match mode {
        // A negative remainder counts from the end, as it should.
        Mode::Wrap => with_size(b, Rem, positions, &size)?,
        Mode::Reflect => {
            let distance = b.unary(UnaryOp::Abs, positions)?;
            let phase = with_size(b, Rem, distance, &(&last * 2).maximum(1))?;
            let offset = with_size(b, Sub, phase, &last)?;
            let offset = b.unary(UnaryOp::Abs, offset)?;
            let offset = b.unary(UnaryOp::Neg, offset)?;
            with_size(b, Add, offset, &last)?
        }
        Mode::Edge | Mode::Constant => {
            let raised = b.binary_with(Max, positions, 0.0)?;
            with_size(b, Min, raised, &last)?
        }
    };
    b.take(x, indices, axis)
}
