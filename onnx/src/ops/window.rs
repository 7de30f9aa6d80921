//! Convolution and pooling, which slide a window over the axes after the batch and the channels.

use tenfuse_ir::graph::Lookup;
use tenfuse_ir::spell::position_where;
pub(super) use tenfuse_ir::spell::window::with_bias;
use tenfuse_ir::spell::window::{AutoPad, Geometry, image};
use tenfuse_ir::{Builder, DType, Op, ReduceOp, Result, Size, UnaryOp, Value, ensure};

use super::formula::formula;
use super::index::as_indices;
use super::shape::without_axes;
use super::{rank, widened};
use crate::call::{Call, positive, required};
use crate::item::zeros;

/// Reads the attributes. The window is that of the `weights`, if there are any.
pub(super) fn read_geometry(
    b: &Builder,
    n: &mut Call,
    x: Value,
    weights: Option<Value>,
) -> Result<Geometry> {
    let image = image(b, x)?;
    let count = image.len();
    let declared: Option<Vec<Size>> =
        steps(n, "kernel_shape", count)?.map(|sizes| sizes.into_iter().map(Size::from).collect());
    let window = match weights {
        Some(weights) => {
            let (shape, ty) = (b.shape(weights), &b[weights].ty);
            ensure!(shape.len() == count + 2, Model, "weights {ty} do not fit {}", b[x].ty);
            let mut pairs = declared.iter().flatten().zip(&shape[2..]);
            let agree = pairs.all(|(declared, own)| declared == own || own.as_const().is_none());
            ensure!(agree, Model, "kernel_shape is not that of the weights, {ty}");
            shape[2..].to_vec()
        }
        None => required("kernel_shape", declared)?,
    };
    with_window(n, image, window)
}

/// Reads the attributes other than the window's size.
pub(super) fn with_window(n: &mut Call, image: Vec<Size>, window: Vec<Size>) -> Result<Geometry> {
    let count = image.len();
    let strides = steps(n, "strides", count)?.unwrap_or_else(|| vec![1; count]);
    let dilations = steps(n, "dilations", count)?.unwrap_or_else(|| vec![1; count]);
    let modes = [
        ("NOTSET", AutoPad::Explicit),
        ("VALID", AutoPad::Valid),
        ("SAME_UPPER", AutoPad::SameUpper),
        ("SAME_LOWER", AutoPad::SameLower),
    ];
    let auto_pad = n.choice("auto_pad", &modes)?;
    let pads = per_axis(n, "pads", 2 * count)?.unwrap_or_else(|| vec![0; 2 * count]);
    ensure!(pads.iter().all(|&pad| pad >= 0), Model, "the pads {pads:?} are negative");
    let one_way = auto_pad == AutoPad::Explicit || pads.iter().all(|&pad| pad == 0);
    ensure!(one_way, Model, "pads and auto_pad are both given");
    let pads = (0..count).map(|axis| (pads[axis].into(), pads[count + axis].into())).collect();
    Ok(Geometry { image, window, strides, dilations, auto_pad, pads })
}

fn per_axis(n: &mut Call, name: &str, count: usize) -> Result<Option<Vec<i64>>> {
    let values = n.ints(name)?.filter(|values| !values.is_empty());
    let fits = values.as_ref().is_none_or(|values| values.len() == count);
    ensure!(fits, Model, "{name} must have {count} entries");
    Ok(values)
}

fn steps(n: &mut Call, name: &str, count: usize) -> Result<Option<Vec<usize>>> {
    let steps = per_axis(n, name, count)?;
    steps.map(|steps| steps.into_iter().map(|x| positive(name, x)).collect()).transpose()
}

pub(super) fn conv(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, weights] = n.operands()?;
    let y = convolve(b, n, x, weights)?;
    with_bias(b, y, n.optional(2))
}

/// A convolution with the geometry that the node's attributes give.
pub(super) fn convolve(b: &mut Builder, n: &mut Call, x: Value, weights: Value) -> Result<Value> {
    let geometry = read_geometry(b, n, x, Some(weights))?;
    geometry.conv(b, [x, weights], n.count("group")?.unwrap_or(1))
}

pub(super) fn conv_transpose(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, weights] = n.operands()?;
    let geometry = read_geometry(b, n, x, Some(weights))?;
    let (count, groups) = (geometry.image.len(), n.count("group")?.unwrap_or(1));
    let extra = per_axis(n, "output_padding", count)?.unwrap_or_else(|| vec![0; count]);
    let wanted = per_axis(n, "output_shape", count)?;
    let y = geometry.conv_transpose(b, [x, weights], groups, &extra, wanted.as_deref())?;
    with_bias(b, y, n.optional(2))
}

pub(super) fn max_pool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let geometry = read_geometry(b, n, x, None)?;
    let (padding, axes) =
        (geometry.pool_padding(n.flag("ceil_mode", false)?), geometry.window_axes());
    let (windows, max) = geometry.maxima(b, x, &padding)?;
    let column_major = n.flag("storage_order", false)?;
    if n.wants(1) {
        let shape = b.shape(x).to_vec();
        let positions = b.add(Op::Iota(shape.iter().product()), &[])?;
        let positions = b.reshape(positions, &shape)?;
        let positions =
            geometry.windows(b, positions, &padding, ReduceOp::Min.identity(DType::I64))?;
        let first = position_where(b, windows, max, positions, ReduceOp::Min, &axes)?;
        let first = if column_major { by_columns(b, first, &shape[2..])? } else { first };
        n.give(1, without_axes(b, first, &axes)?);
    }
    without_axes(b, max, &axes)
}

/// Converts row-major positions to those in which the image's axes count in reverse order.
fn by_columns(b: &mut Builder, positions: Value, image: &[Size]) -> Result<Value> {
    let count = |sizes: &[Size]| sizes.iter().product::<Size>();
    formula(b, [positions], |[at]| {
        image.iter().enumerate().fold(at - at % &count(image), |sum, (axis, size)| {
            sum + at / &count(&image[axis + 1..]) % size * &count(&image[..axis])
        })
    })
}

pub(super) fn average_pool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let geometry = read_geometry(b, n, x, None)?;
    let padding = geometry.pool_padding(n.flag("ceil_mode", false)?);
    // The padding that counts as elements. The specification leaves open whether that includes the
    // overhang of `ceil_mode`. Its tests count it, but only cover dilated windows. Plain windows
    // come from frameworks that have no dilated average and do not count it.
    let dilated = geometry.dilations.iter().any(|&dilation| dilation > 1);
    let counted = match n.flag("count_include_pad", false)? {
        true if dilated => padding.clone(),
        true => geometry.padding(),
        false => vec![(Size::ZERO, Size::ZERO); padding.len()],
    };
    geometry.average_pool(b, x, &padding, &counted)
}

pub(super) fn global_average_pool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let axes: Vec<usize> = (2..rank(b, x)).collect();
    b.mean(x, &axes)
}

pub(super) fn global_max_pool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let axes: Vec<usize> = (2..rank(b, x)).collect();
    b.composite(tenfuse_ir::Composite::FirstMax(axes), &[x])
}

/// The p-norm of what `sums` adds up.
fn norms(
    b: &mut Builder,
    n: &mut Call,
    sums: &dyn Fn(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let p = n.count("p")?.unwrap_or(2) as f64;
    widened(b, n.operand(0)?, |b, x| {
        ensure!(b.dtype(x).is_float(), Model, "it does not apply to {}", b[x].ty);
        let powers = formula(b, [x], |[x]| x.map(UnaryOp::Abs).pow(p))?;
        let sums = sums(b, powers)?;
        formula(b, [sums], |[sums]| sums.pow(p.recip()))
    })
}

pub(super) fn lp_pool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let geometry = read_geometry(b, n, x, None)?;
    let padding = geometry.pool_padding(n.flag("ceil_mode", false)?);
    norms(b, n, &|b, x| geometry.sums(b, x, &padding))
}

pub(super) fn global_lp_pool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    norms(b, n, &|b, x| b.reduce(ReduceOp::Sum, x, &Vec::from_iter(2..rank(b, x))))
}

/// The indices count through the whole of the result.
pub(super) fn max_unpool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, indices] = n.operands()?;
    let (geometry, pooled) = (read_geometry(b, n, x, None)?, b.shape(x).to_vec());
    ensure!(geometry.auto_pad == AutoPad::Explicit, Model, "it takes no auto_pad");
    let image = geometry.pads.iter().enumerate().map(|(axis, (before, after))| {
        (&geometry.image[axis] - 1) * geometry.strides[axis] + geometry.span(axis) - before - after
    });
    let shape = match n.optional(2) {
        Some(_) => n.sizes(b, 2)?,
        None => pooled[..2].iter().cloned().chain(image).collect(),
    };
    let indices = as_indices(b, indices)?;
    let indices = b.conform(indices, &pooled, "there is not one index for each element")?;
    let empty = zeros(b, b.dtype(x), &[shape.iter().product()])?;
    let flat = b.add(Op::Scatter(vec![Lookup::Indexed], None), &[empty, x, indices])?;
    b.reshape(flat, &shape)
}
