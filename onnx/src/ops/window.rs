//! Convolution and pooling, which slide a window over the axes after the batch and the channels.

use tenfuse_ir::BinaryOp::{Add, Div};
use tenfuse_ir::graph::{ConvSpec, Lookup, Span, WindowSpec};
use tenfuse_ir::{
    Builder, Condition, DType, Op, ReduceOp, Result, Scalar, Size, UnaryOp, Value, ensure,
};

use super::formula::formula;
use super::index::as_indices;
use super::pad::pad_or_crop;
use super::reduce::position_where;
use super::shape::without_axes;
use super::slice::reversed;
use super::{dimensions, rank, widened};
use crate::call::{Call, positive, required};
use crate::item::zeros;

type Padding = Vec<(Size, Size)>;

#[derive(Clone, Copy, PartialEq)]
enum AutoPad {
    Explicit,
    Valid,
    /// An odd amount has its larger half at the end.
    SameUpper,
    SameLower,
}

/// The attributes that convolution and pooling share, with one entry for each image axis.
pub(super) struct Geometry {
    pub image: Vec<Size>,
    pub window: Vec<Size>,
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    auto_pad: AutoPad,
    pads: Padding,
}

impl Geometry {
    /// Reads the attributes. The window is that of the `weights`, if there are any.
    pub fn read(b: &Builder, n: &mut Call, x: Value, weights: Option<Value>) -> Result<Self> {
        let image = image(b, x)?;
        let count = image.len();
        let declared: Option<Vec<Size>> = steps(n, "kernel_shape", count)?
            .map(|sizes| sizes.into_iter().map(Size::from).collect());
        let window = match weights {
            Some(weights) => {
                let (shape, ty) = (b.shape(weights), &b[weights].ty);
                ensure!(shape.len() == count + 2, Model, "weights {ty} do not fit {}", b[x].ty);
                let mut pairs = declared.iter().flatten().zip(&shape[2..]);
                let agree =
                    pairs.all(|(declared, own)| declared == own || own.as_const().is_none());
                ensure!(agree, Model, "kernel_shape is not that of the weights, {ty}");
                shape[2..].to_vec()
            }
            None => required("kernel_shape", declared)?,
        };
        Self::with_window(n, image, window)
    }

    /// Reads the attributes other than the window's size.
    fn with_window(n: &mut Call, image: Vec<Size>, window: Vec<Size>) -> Result<Self> {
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
        Ok(Self { image, window, strides, dilations, auto_pad, pads })
    }

    fn axes(&self) -> std::ops::Range<usize> {
        0..self.image.len()
    }

    fn is_same(&self) -> bool {
        matches!(self.auto_pad, AutoPad::SameUpper | AutoPad::SameLower)
    }

    /// How many positions a window reaches across.
    pub fn span(&self, axis: usize) -> Size {
        (&self.window[axis] - 1) * self.dilations[axis] + 1
    }

    fn halves(&self, total: Size) -> (Size, Size) {
        let (less, more) = (total.floor_div(2), &total - total.floor_div(2));
        if self.auto_pad == AutoPad::SameUpper { (less, more) } else { (more, less) }
    }

    pub fn padding(&self) -> Padding {
        if !self.is_same() {
            return self.pads.clone();
        }
        let same = |axis: usize| {
            let (size, stride, span) = (&self.image[axis], self.strides[axis], self.span(axis));
            let total = (size.ceil_div(stride) - 1) * stride + &span - size;
            self.halves(if Size::from(stride).at_most(span) { total } else { total.maximum(0) })
        };
        self.axes().map(same).collect()
    }

    /// The padding, with more at the end in `ceil_mode`: enough for a last window that overhangs,
    /// but not for one that would start beyond the image.
    fn pool_padding(&self, n: &mut Call) -> Result<Padding> {
        let mut padding = self.padding();
        if n.flag("ceil_mode", false)? && self.auto_pad == AutoPad::Explicit {
            for (axis, (before, after)) in padding.iter_mut().enumerate() {
                let (stride, span) = (self.strides[axis], self.span(axis));
                let most = (&*after + stride - 1).minimum(&span - 1);
                let unused = (&self.image[axis] + &*before + &most - span).modulo(stride);
                *after = (most - unused.as_const().unwrap_or(0)).maximum(&*after);
            }
        }
        Ok(padding)
    }

    /// Pads `x`, and adds an axis at the end that runs within the window for each image axis.
    fn windows(&self, b: &mut Builder, x: Value, padding: &Padding, fill: Scalar) -> Result<Value> {
        let mut x = pad_image(b, x, padding, fill)?;
        for axis in self.axes() {
            let (size, stride) = (self.window[axis].clone(), self.strides[axis]);
            let spec = WindowSpec { axis: axis + 2, size, stride, dilation: self.dilations[axis] };
            x = b.add(Op::Window(spec), &[x])?;
        }
        Ok(x)
    }

    /// The axes that [`Geometry::windows`] adds.
    fn window_axes(&self) -> Vec<usize> {
        self.axes().map(|axis| 2 + self.image.len() + axis).collect()
    }

    fn sums(&self, b: &mut Builder, x: Value, padding: &Padding) -> Result<Value> {
        let windows = self.windows(b, x, padding, Scalar::from_int(b.dtype(x), 0))?;
        let sums = b.reduce(ReduceOp::Sum, windows, &self.window_axes())?;
        without_axes(b, sums, &self.window_axes())
    }
}

fn image(b: &Builder, x: Value) -> Result<Vec<Size>> {
    ensure!(rank(b, x) > 2, Model, "{} has no axes after the batch and the channels", b[x].ty);
    Ok(b.shape(x)[2..].to_vec())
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

fn pad_image(b: &mut Builder, x: Value, padding: &[(Size, Size)], fill: Scalar) -> Result<Value> {
    let (fill, none) = (b.scalar(fill), (Size::ZERO, Size::ZERO));
    pad_or_crop(b, x, fill, &[&[none.clone(), none], padding].concat())
}

pub(super) fn with_bias(b: &mut Builder, x: Value, bias: Option<Value>) -> Result<Value> {
    let Some(bias) = bias else { return Ok(x) };
    let (channels, rank) = (b.shape(x)[1].clone(), rank(b, x));
    let bias = b.conform(bias, &[channels], "there is not one bias per output channel")?;
    let bias = b.along(bias, 1, rank)?;
    b.binary(Add, x, bias)
}

pub(super) fn conv(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, weights] = n.operands()?;
    let y = convolve(b, n, x, weights)?;
    with_bias(b, y, n.optional(2))
}

/// A convolution with the geometry that the node's attributes give.
pub(super) fn convolve(b: &mut Builder, n: &mut Call, x: Value, weights: Value) -> Result<Value> {
    let geometry = Geometry::read(b, n, x, Some(weights))?;
    let (padding, groups) = (geometry.padding(), n.count("group")?.unwrap_or(1));
    let Geometry { strides, dilations, .. } = geometry;
    b.add(Op::Conv(ConvSpec { padding, strides, dilations, groups }), &[x, weights])
}

/// A convolution, by the mirrored weights, of the image with zeros between its elements.
pub(super) fn conv_transpose(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, weights] = n.operands()?;
    let geometry = Geometry::read(b, n, x, Some(weights))?;
    let (count, groups) = (geometry.image.len(), n.count("group")?.unwrap_or(1));
    let extra = per_axis(n, "output_padding", count)?.unwrap_or_else(|| vec![0; count]);
    let wanted = per_axis(n, "output_shape", count)?;
    let edges = geometry.axes().map(|axis| {
        let (size, stride) = (&geometry.image[axis], geometry.strides[axis]);
        let reach = geometry.span(axis) - 1;
        let full = (size - 1) * stride + &reach + 1 + extra[axis];
        let (before, after) = match &wanted {
            // A shape that is larger than the full result grows at the end.
            Some(wanted) if (&full + 1).at_most(wanted[axis]) => (Size::ZERO, full - wanted[axis]),
            Some(wanted) => geometry.halves(full - wanted[axis]),
            None if geometry.is_same() => geometry.halves(full - size * stride),
            None => geometry.pads[axis].clone(),
        };
        // Spreading leaves `stride - 1` zeros after the last element.
        (&reach - before, reach - after + extra[axis] - (stride - 1))
    });
    let edges: Padding = edges.collect();

    let x = spread(b, x, &geometry.strides)?;
    let cuts: Padding = edges.iter().map(|(a, b)| (a.minimum(0), b.minimum(0))).collect();
    let x = pad_image(b, x, &cuts, Scalar::from_int(b.dtype(x), 0))?;
    let padding = edges.iter().map(|(a, b)| (a.maximum(0), b.maximum(0))).collect();
    let weights = mirrored(b, weights, groups)?;
    let spec = ConvSpec { padding, strides: vec![1; count], dilations: geometry.dilations, groups };
    let y = b.add(Op::Conv(spec), &[x, weights])?;
    with_bias(b, y, n.optional(2))
}

/// Follows each element of an image with `stride - 1` zeros along each axis.
fn spread(b: &mut Builder, x: Value, strides: &[usize]) -> Result<Value> {
    let (mut split, mut joined) = (b.shape(x)[..2].to_vec(), b.shape(x)[..2].to_vec());
    let mut gaps = Padding::new();
    for (size, &stride) in b.shape(x)[2..].iter().zip(strides) {
        split.extend([size.clone(), Size::ONE]);
        gaps.extend([(Size::ZERO, Size::ZERO), (Size::ZERO, (stride - 1).into())]);
        joined.push(size * stride);
    }
    let x = b.reshape(x, &split)?;
    let x = pad_image(b, x, &gaps, Scalar::from_int(b.dtype(x), 0))?;
    b.reshape(x, &joined)
}

/// Swaps the inputs and outputs within each group of weights, and reverses the window.
fn mirrored(b: &mut Builder, weights: Value, groups: usize) -> Result<Value> {
    let shape = b.shape(weights).to_vec();
    let divisible = Condition::equal(shape[0].modulo(groups), 0);
    b.require(divisible, "the input channels leave a remainder over the groups")?;
    let inputs = shape[0].floor_div(groups);
    let weights = b.reshape(weights, &[&[groups.into(), inputs.clone()], &shape[1..]].concat())?;
    let order: Vec<usize> = [0, 2, 1].into_iter().chain(3..=shape.len()).collect();
    let weights = b.permute(weights, &order)?;
    let weights = b.reshape(weights, &[&[&shape[1] * groups, inputs], &shape[2..]].concat())?;
    (2..shape.len()).try_fold(weights, |weights, axis| reversed(b, weights, axis))
}

pub(super) fn max_pool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let geometry = Geometry::read(b, n, x, None)?;
    let (padding, axes) = (geometry.pool_padding(n)?, geometry.window_axes());
    let windows = geometry.windows(b, x, &padding, ReduceOp::Max.identity(b.dtype(x)))?;
    let max = b.reduce(ReduceOp::Max, windows, &axes)?;
    let column_major = n.flag("storage_order", false)?;
    if n.wants(1) {
        let positions = flat_positions(b, x, column_major)?;
        let positions =
            geometry.windows(b, positions, &padding, ReduceOp::Min.identity(DType::I64))?;
        let first = position_where(b, windows, max, positions, ReduceOp::Min, &axes)?;
        n.give(1, without_axes(b, first, &axes)?);
    }
    without_axes(b, max, &axes)
}

/// The serial number of each element of `x`, whose image axes may count in reverse order.
fn flat_positions(b: &mut Builder, x: Value, column_major: bool) -> Result<Value> {
    let mut order: Vec<usize> = (0..rank(b, x)).collect();
    if column_major {
        order[2..].reverse();
    }
    let shape: Vec<Size> = order.iter().map(|&axis| b.shape(x)[axis].clone()).collect();
    let positions = b.add(Op::Iota(shape.iter().product()), &[])?;
    let positions = b.reshape(positions, &shape)?;
    b.permute(positions, &order)
}

pub(super) fn average_pool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let geometry = Geometry::read(b, n, x, None)?;
    let padding = geometry.pool_padding(n)?;
    // The padding that counts as elements. The specification leaves open whether that includes the
    // overhang of `ceil_mode`. Its tests count it, but only cover dilated windows. Plain windows
    // come from frameworks that have no dilated average and do not count it.
    let dilated = geometry.dilations.iter().any(|&dilation| dilation > 1);
    let counted = match n.flag("count_include_pad", false)? {
        true if dilated => padding.clone(),
        true => geometry.padding(),
        false => vec![(Size::ZERO, Size::ZERO); padding.len()],
    };
    widened(b, x, |b, x| {
        let sums = geometry.sums(b, x, &padding)?;
        let counts = if counted == padding {
            b.size_value(&geometry.window.iter().product(), b.dtype(x))?
        } else {
            let (mut shape, mut rest) = (vec![Size::ONE; 2], Padding::new());
            for (axis, (before, after)) in counted.iter().enumerate() {
                shape.push(&geometry.image[axis] + before + after);
                rest.push((&padding[axis].0 - before, &padding[axis].1 - after));
            }
            let ones = b.full(&shape, Scalar::from_int(b.dtype(x), 1))?;
            geometry.sums(b, ones, &rest)?
        };
        b.binary(Div, sums, counts)
    })
}

pub(super) fn global_average_pool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let axes: Vec<usize> = (2..rank(b, x)).collect();
    b.mean(x, &axes)
}

pub(super) fn global_max_pool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let axes: Vec<usize> = (2..rank(b, x)).collect();
    b.reduce(ReduceOp::Max, x, &axes)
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
    let geometry = Geometry::read(b, n, x, None)?;
    let padding = geometry.pool_padding(n)?;
    norms(b, n, &|b, x| geometry.sums(b, x, &padding))
}

pub(super) fn global_lp_pool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    norms(b, n, &|b, x| b.reduce(ReduceOp::Sum, x, &Vec::from_iter(2..rank(b, x))))
}

/// The indices count through the whole of the result.
pub(super) fn max_unpool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, indices] = n.operands()?;
    let (geometry, pooled) = (Geometry::read(b, n, x, None)?, b.shape(x).to_vec());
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

/// Col2Im: adds each element of each window to the pixel that it would have been read from.
pub(super) fn fold(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (x, image, window) = (n.operand(0)?, n.sizes(b, 1)?, n.sizes(b, 2)?);
    ensure!(image.len() == window.len(), Model, "the image and the block differ in rank");
    let ([batch, rows, places], geometry) =
        (dimensions(b, x)?, Geometry::with_window(n, image, window)?);
    let (taps, pixels): (Size, Size) =
        (geometry.window.iter().product(), geometry.image.iter().product());
    b.require(Condition::at_most(1, &taps), "the block is empty")?;
    // The padding's share goes to one spare pixel, the last.
    let indices = b.add(Op::Iota(pixels.clone()), &[])?;
    let indices = b.reshape(indices, &[&[Size::ONE, Size::ONE], &geometry.image[..]].concat())?;
    let indices =
        geometry.windows(b, indices, &geometry.padding(), Scalar::from_int(DType::I64, -1))?;
    let indices = b.reshape(indices, &[places.clone(), taps.clone()])?;
    let (indices, outer) = (b.transpose(indices)?, [batch, rows.floor_div(&taps)]);
    let layout = [&outer[..], &[taps, places]].concat();
    let (x, indices) = (b.reshape(x, &layout)?, b.broadcast_to(indices, &layout)?);
    let sums = widened(b, x, |b, x| {
        let empty = zeros(b, b.dtype(x), &[&outer[..], &[&pixels + 1]].concat())?;
        let lookups = vec![Lookup::Along(0), Lookup::Along(1), Lookup::Indexed];
        b.add(Op::Scatter(lookups, Some(ReduceOp::Sum)), &[empty, x, indices])
    })?;
    let sums = b.slice(sums, 2, Span::new(0, pixels))?;
    b.reshape(sums, &[&outer[..], &geometry.image].concat())
}
