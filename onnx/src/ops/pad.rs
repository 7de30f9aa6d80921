//! Padding, which may also crop.

use tenfuse_ops::pad::{Mode, pad_from_within, pad_or_crop};

use super::prelude::*;

pub fn pad(b: &mut Builder, n: &mut Call) -> Result {
    use Mode::*;
    let x = n.operand(0)?;
    let modes = [
        ("constant", None),
        ("reflect", Some(Reflect)),
        ("edge", Some(Edge)),
        ("wrap", Some(Wrap)),
    ];
    let mode = n.choice("mode", &modes)?;
    let name = if n.opset < 2 { "paddings" } else { "pads" };
    let amounts = required(name, n.moved_sizes(b, name, 11, 1)?)?;
    let fill = match n.opset {
        ..11 => b.number(x, n.float("value", 0.0)?),
        _ => n.optional(2).unwrap_or_else(|| b.number(x, 0.0)),
    };
    let axes = call::axes_or_all(n.integers(b, 3)?, rank(b, x))?;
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

pub fn center(b: &mut Builder, n: &mut Call) -> Result {
    let (x, sizes) = (n.operand(0)?, n.sizes(b, 1)?);
    let axes = call::axes_or_all(n.ints("axes")?, rank(b, x))?;
    ensure!(sizes.len() == axes.len(), Model, "there is not one size for each axis");
    axes.into_iter()
        .zip(&sizes)
        .try_fold(x, |x, (axis, to)| ops::pad::centre(b, x, axis, to, false))
}
