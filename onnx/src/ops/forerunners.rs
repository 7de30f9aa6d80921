//! Operators that ONNX Runtime defined for converters before the standard had them, or in its place.

use tenfuse_ir::graph::WindowSpec;

use super::prelude::*;
use super::{create, pad, sample, window};

/// Applies a standard operator as it is in one opset, whichever the model has.
fn as_in(b: &mut Builder, n: &mut Call, opset: i64, operator: Import) -> Result {
    n.opset = opset;
    operator(b, n)
}

pub fn grid_sample(b: &mut Builder, n: &mut Call) -> Result {
    as_in(b, n, 16, sample::grid_sample)
}

/// The amounts may be a matrix of one row.
pub fn pad(b: &mut Builder, n: &mut Call) -> Result {
    let operands = [Some(n.operand(0)?), Some(ops::flat(b, n.operand(1)?)?), n.optional(2)];
    n.restate(&operands)?;
    as_in(b, n, 11, pad::pad)
}

/// The step may be left out.
pub fn range(b: &mut Builder, n: &mut Call) -> Result {
    let [start, limit] = n.operands()?;
    let step = n.optional(2).unwrap_or_else(|| b.number(start, 1.0));
    n.restate(&[start, limit, step].map(Some))?;
    create::range(b, n)
}

/// The elements keep their order, and their first positions are not among the results.
pub fn unique(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    dimensions::<1>(b, x)?;
    let [elements, _, places, counts] = ops::select::unique(b, x, 0, false)?;
    Ok(n.give_all(&[elements, places, counts]))
}

pub fn expand_dims(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let Some(&[axis]) = n.integers(b, 1)?.as_deref() else { bail!(Model, "it needs one axis") };
    ops::with_axis(b, x, ops::axis(axis, rank(b, x) + 1)?)
}

pub fn unfold(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let axis = ops::axis(n.int("dim")?.unwrap_or(-1), rank(b, x))?;
    let (size, step) = (n.required_count("size")?, n.count("step")?.unwrap_or(1));
    b.require(Condition::at_most(size, &b.shape(x)[axis]), "the window is longer than the axis")?;
    b.add(Op::Window(WindowSpec::new(axis, size.into(), step, 1)), &[x])
}

/// Its pads are an operand, before the bias.
pub fn conv_transpose(b: &mut Builder, n: &mut Call) -> Result {
    let [x, weights] = n.operands()?;
    let (mut geometry, pads) = (window::read_geometry(b, n, x, Some(weights))?, n.sizes(b, 2)?);
    let count = geometry.image.len();
    ensure!(pads.len() == 2 * count, Model, "{pads:?} are not two pads for each axis");
    geometry.pads = pads.iter().cloned().zip(pads[count..].iter().cloned()).collect();
    let extra = n.ints("output_padding")?.unwrap_or_else(|| vec![0; count]);
    ensure!(extra.len() == count, Model, "output_padding must have {count} entries");
    let groups = n.count("group")?.unwrap_or(1);
    let y = geometry.conv_transpose(b, [x, weights], groups, &extra, None)?;
    ops::window::with_bias(b, y, n.optional(3))
}

pub fn matmul_of_shorts(b: &mut Builder, n: &mut Call) -> Result {
    let [x, y] = n.operands()?.map(|x| {
        ensure!(b.dtype(x) == DType::I16, Unsupported, "{} is not i16", b[x].ty);
        b.cast(x, DType::I32)
    });
    b.matmul(x?, y?)
}

pub fn distances(b: &mut Builder, n: &mut Call) -> Result {
    let has_root = n.choice("metric", &[("sqeuclidean", false), ("euclidean", true)])?;
    let squares = ops::linear::squared_distances(b, n.operands()?)?;
    if has_root { b.unary(UnaryOp::Sqrt, squares) } else { Ok(squares) }
}
