//! Padding, which may also crop.

use tenfuse_ir::graph::Span;
use tenfuse_ir::spell::pad::{Mode, pad_from_within};
pub(super) use tenfuse_ir::spell::pad::{pad_axis, pad_or_crop};
use tenfuse_ir::{Builder, Result, Size, Value, ensure};

use super::{rank, single};
use crate::call::{self, Call, required};

pub(super) fn pad(b: &mut Builder, n: &mut Call) -> Result<Value> {
    use Mode::*;
    let x = n.operand(0)?;
    let modes = [
        ("constant", None),
        ("reflect", Some(Reflect)),
        ("edge", Some(Edge)),
        ("wrap", Some(Wrap)),
    ];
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
    match mode {
        Some(mode) => pad_from_within(b, x, &padding, mode),
        None => {
            let fill = single(b, fill)?;
            pad_or_crop(b, x, fill, &padding)
        }
    }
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
