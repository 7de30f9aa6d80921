//! Operators that keep some of their data, so that the size of the result depends on it.

use tenfuse_ops::flat;
use tenfuse_ops::select::positions_where;

use super::prelude::*;

pub fn non_zero(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    if rank(b, x) == 0 {
        let positions = positions_where(b, x)?;
        return zeros(b, DType::I64, &[Size::ZERO, b.shape(positions)[0].clone()]);
    }
    let rows = ops::select::nonzero(b, x)?;
    stack(b, &rows, 0)
}

/// The operand and the axis to select along, which without the attribute is all of it.
fn along_axis(b: &mut Builder, n: &mut Call) -> Result<(Value, usize)> {
    let x = n.operand(0)?;
    match n.int("axis")? {
        Some(axis) => Ok((x, ops::axis(axis, rank(b, x))?)),
        None => Ok((flat(b, x)?, 0)),
    }
}

pub fn compress(b: &mut Builder, n: &mut Call) -> Result {
    let ((x, axis), condition) = (along_axis(b, n)?, n.operand(1)?);
    ensure!(rank(b, condition) == 1, Model, "the condition is {}, not a vector", b[condition].ty);
    // As in ONNX Runtime, what a condition says beyond the axis does not count.
    let len = b.shape(condition)[0].minimum(&b.shape(x)[axis]);
    let condition = b.slice(condition, 0, Span::new(0, len))?;
    let positions = positions_where(b, condition)?;
    b.take(x, positions, axis)
}

pub fn suppress(b: &mut Builder, n: &mut Call) -> Result {
    let defaults = [(2, DType::I64, 0.0), (3, DType::F32, 0.0), (4, DType::F32, f64::NEG_INFINITY)];
    let [most, overlap, floor] = defaults.map(|(index, dtype, default)| match n.optional(index) {
        Some(limit) => single(b, limit),
        None => Ok(b.scalar(Scalar::from_f64(dtype, default))),
    });
    let (limits, centred) = ([most?, overlap?, floor?], n.flag("center_point_box", false)?);
    let columns = ops::select::suppress(b, n.operands()?, limits, centred)?;
    stack(b, &columns, 1)
}

pub fn unique(b: &mut Builder, n: &mut Call) -> Result {
    let (x, axis) = along_axis(b, n)?;
    let results = ops::select::unique(b, x, axis, n.flag("sorted", true)?)?;
    Ok(n.give_all(&results))
}
