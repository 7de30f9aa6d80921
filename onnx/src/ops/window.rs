//! Convolution and pooling, which slide a window over the axes after the batch and the channels.

use tenfuse_ops::reduce::p_norm;
use tenfuse_ops::window::{AutoPad, Geometry, Padding, image, with_bias};

use super::prelude::*;

/// Reads the attributes. The window is that of the `weights`, if there are any.
pub fn read_geometry(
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
pub fn with_window(n: &mut Call, image: Vec<Size>, window: Vec<Size>) -> Result<Geometry> {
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

/// An image, with one row of zeros along any axis that has none.
pub fn with_pixels(b: &mut Builder, n: &mut Call, mut x: Value) -> Result {
    for (axis, size) in (2..).zip(image(b, x)?) {
        if !n.presumes(b, Condition::at_most(1, size), "the image is empty")? {
            x = ops::pad::never_empty(b, x, axis)?;
        }
    }
    Ok(x)
}

pub fn conv(b: &mut Builder, n: &mut Call) -> Result {
    let [x, weights] = n.operands()?;
    let y = convolve(b, n, x, weights)?;
    with_bias(b, y, n.optional(2))
}

/// A convolution with the geometry that the node's attributes give.
pub fn convolve(b: &mut Builder, n: &mut Call, x: Value, weights: Value) -> Result {
    let geometry = read_geometry(b, n, x, Some(weights))?;
    geometry.conv(b, [x, weights], n.count("group")?.unwrap_or(1))
}

pub fn conv_transpose(b: &mut Builder, n: &mut Call) -> Result {
    let [x, weights] = n.operands()?;
    let geometry = read_geometry(b, n, x, Some(weights))?;
    let (count, groups) = (geometry.image.len(), n.count("group")?.unwrap_or(1));
    let extra = per_axis(n, "output_padding", count)?.unwrap_or_else(|| vec![0; count]);
    let wanted = per_axis(n, "output_shape", count)?;
    let x = with_pixels(b, n, x)?;
    let y = geometry.conv_transpose(b, [x, weights], groups, &extra, wanted.as_deref())?;
    with_bias(b, y, n.optional(2))
}

pub fn col_to_im(b: &mut Builder, n: &mut Call) -> Result {
    let (x, image, window) = (n.operand(0)?, n.sizes(b, 1)?, n.sizes(b, 2)?);
    ensure!(image.len() == window.len(), Model, "the image and the block differ in rank");
    ops::overlap::fold(b, x, &with_window(n, image, window)?)
}

/// A pool's windows.
///
/// The formula gives none along an axis that is shorter than a window. The graph cannot hold that,
/// so such an axis is padded to fit one, and the result is cut back.
struct Pool {
    geometry: Geometry,
    padding: Padding,
    /// The axes that may be too short, and how many windows each really has.
    short: Vec<(usize, Size)>,
}

impl Pool {
    fn read(b: &mut Builder, n: &mut Call) -> Result<(Value, Self)> {
        const COMPLAINT: &str = "the window is larger than its padded input";
        let x = n.operand(0)?;
        let geometry = read_geometry(b, n, x, None)?;
        let (mut padding, mut short) =
            (geometry.pool_padding(n.flag("ceil_mode", false)?), Vec::new());
        for (axis, room) in geometry.room(&padding).into_iter().enumerate() {
            let (span, stride) = (geometry.span(axis), geometry.strides[axis]);
            if !n.presumes(b, Condition::at_most(&span, &span + &room), COMPLAINT)? {
                // Beyond this the formula is negative, however it is rounded.
                b.require(Condition::at_most(&span, &span + &room + (2 * stride - 1)), COMPLAINT)?;
                padding[axis].1 = &padding[axis].1 - room.minimum(0);
                short.push((axis + 2, (room.floor_div(stride) + 1).maximum(0)));
            }
        }
        Ok((x, Self { geometry, padding, short }))
    }

    fn cut_back(&self, b: &mut Builder, y: Value) -> Result {
        self.short.iter().try_fold(y, |y, (axis, count)| b.slice(y, *axis, Span::new(0, count)))
    }
}

pub fn max_pool(b: &mut Builder, n: &mut Call) -> Result {
    let (x, pool) = Pool::read(b, n)?;
    let [max, mut positions] = pool.geometry.max_pool(b, x, &pool.padding)?;
    if n.flag("storage_order", false)? {
        positions = ops::pool::by_columns(b, positions, &pool.geometry.image)?;
    }
    Ok(n.give_all(&[pool.cut_back(b, max)?, pool.cut_back(b, positions)?]))
}

pub fn average_pool(b: &mut Builder, n: &mut Call) -> Result {
    let (x, pool) = Pool::read(b, n)?;
    let Pool { geometry, padding, .. } = &pool;
    // The padding that counts as elements. The specification leaves open whether that includes the
    // overhang of `ceil_mode`. Its tests count it, but only cover dilated windows. Plain windows
    // come from frameworks that have no dilated average and do not count it.
    let dilated = geometry.dilations.iter().any(|&dilation| dilation > 1);
    let counted = match n.flag("count_include_pad", false)? {
        true if dilated => padding.clone(),
        true => geometry.padding(),
        false => vec![(Size::ZERO, Size::ZERO); padding.len()],
    };
    geometry.average_pool(b, x, padding, &counted).and_then(|y| pool.cut_back(b, y))
}

pub fn global_average_pool(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    b.mean(x, &Vec::from_iter(2..rank(b, x)))
}

fn power(n: &mut Call) -> Result<f64> {
    if n.opset < 2 { n.float("p", 2.0) } else { Ok(n.count("p")?.unwrap_or(2) as f64) }
}

pub fn lp_pool(b: &mut Builder, n: &mut Call) -> Result {
    let (x, pool) = Pool::read(b, n)?;
    let norms = p_norm(b, x, power(n)?, |b, x| pool.geometry.sums(b, x, &pool.padding))?;
    pool.cut_back(b, norms)
}

pub fn global_lp_pool(b: &mut Builder, n: &mut Call) -> Result {
    p_norm(b, n.operand(0)?, power(n)?, |b, x| {
        b.reduce(ReduceOp::Sum, x, &Vec::from_iter(2..rank(b, x)))
    })
}

/// The indices count through the whole of the result.
pub fn max_unpool(b: &mut Builder, n: &mut Call) -> Result {
    let [x, indices] = n.operands()?;
    let geometry = read_geometry(b, n, x, None)?;
    ensure!(geometry.auto_pad == AutoPad::Explicit, Model, "it takes no auto_pad");
    let shape = match n.optional(2) {
        Some(_) => n.sizes(b, 2)?,
        None => b.shape(x)[..2].iter().cloned().chain(geometry.unpooled()).collect(),
    };
    ops::pool::max_unpool(b, x, indices, &shape)
}
