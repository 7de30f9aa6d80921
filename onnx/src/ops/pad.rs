//! Padding, which may also crop.

use tenfuse_ops::Edges;
use tenfuse_ops::pad::{Mode, pad_from_within, pad_or_crop};

use super::prelude::*;

/// Beyond this many terms in their product, the padded sizes are measured. Amounts that depend on data
/// give each axis five.
const MOST_TERMS: usize = 625;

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
    let padding = simplified(b, x, padding)?;
    match mode {
        Some(mode) => pad_from_within(b, x, &padding, mode),
        None => {
            let fill = single(b, fill)?;
            pad_or_crop(b, x, fill, &padding)
        }
    }
}

/// The same amounts, spelled so that the number of padded elements is not too long an expression.
fn simplified(b: &mut Builder, x: Value, mut padding: Vec<Edges>) -> Result<Vec<Edges>> {
    let axes = b.shape(x).iter().zip(&padding);
    let padded = Vec::from_iter(axes.map(|(size, (before, after))| size + before + after));
    if padded.iter().map(|size| size.terms().len()).fold(1, usize::saturating_mul) > MOST_TERMS {
        let values = padded.iter().map(|size| b.size_value(size, DType::I64));
        let values: Vec<Value> = values.collect::<Result<_>>()?;
        for (axis, size) in ops::measure_all(b, &values)?.into_iter().enumerate() {
            padding[axis].1 = size - &b.shape(x)[axis] - &padding[axis].0;
        }
    }
    Ok(padding)
}

pub fn center(b: &mut Builder, n: &mut Call) -> Result {
    let (x, sizes) = (n.operand(0)?, n.sizes(b, 1)?);
    let axes = call::axes_or_all(n.ints("axes")?, rank(b, x))?;
    ensure!(sizes.len() == axes.len(), Model, "there is not one size for each axis");
    axes.into_iter()
        .zip(&sizes)
        .try_fold(x, |x, (axis, to)| ops::pad::centre(b, x, axis, to, false))
}
