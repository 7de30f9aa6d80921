//! Convolution and pooling, which slide a window over the axes after the batch and the channels.

use tenfuse_ir::graph::ConvSpec;

use crate::pad::pad_or_crop;
use crate::prelude::*;

/// The amounts before and after each image axis.
pub type Padding = Vec<Edges>;

/// How the padding is chosen.
#[derive(Clone, Copy, PartialEq)]
pub enum AutoPad {
    /// It is given.
    Explicit,
    /// There is none.
    Valid,
    /// Enough for one window per stride. An odd amount has its larger half at the end.
    SameUpper,
    /// The same, with the larger half at the start.
    SameLower,
}

/// The attributes that convolution and pooling share, with one entry for each image axis.
pub struct Geometry {
    /// The size of the image.
    pub image: Vec<Size>,
    /// The size of the window.
    pub window: Vec<Size>,
    /// The step between windows.
    pub strides: Vec<usize>,
    /// The step within a window.
    pub dilations: Vec<usize>,
    /// How the padding is chosen.
    pub auto_pad: AutoPad,
    /// The padding, if it is explicit.
    pub pads: Padding,
}

impl Geometry {
    pub(crate) fn axes(&self) -> std::ops::Range<usize> {
        0..self.image.len()
    }

    pub(crate) fn is_same(&self) -> bool {
        matches!(self.auto_pad, AutoPad::SameUpper | AutoPad::SameLower)
    }

    /// How many positions a window reaches across.
    pub fn span(&self, axis: usize) -> Size {
        (&self.window[axis] - 1) * self.dilations[axis] + 1
    }

    pub(crate) fn halves(&self, total: Size) -> Edges {
        let (less, more) = (total.floor_div(2), &total - total.floor_div(2));
        if self.auto_pad == AutoPad::SameUpper { (less, more) } else { (more, less) }
    }

    /// The padding, however it is chosen.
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
    pub fn pool_padding(&self, ceil_mode: bool) -> Padding {
        let mut padding = self.padding();
        if ceil_mode && self.auto_pad == AutoPad::Explicit {
            for (axis, (before, after)) in padding.iter_mut().enumerate() {
                let (stride, span) = (self.strides[axis], self.span(axis));
                let most = (&*after + stride - 1).minimum(&span - 1);
                let unused = (&self.image[axis] + &*before + &most - span).modulo(stride);
                *after = (most - unused.as_const().unwrap_or(0)).maximum(&*after);
            }
        }
        padding
    }

    /// By how much each padded axis is longer than a window, which may be negative.
    pub fn room(&self, padding: &Padding) -> Vec<Size> {
        let axes = padding.iter().enumerate();
        axes.map(|(at, (before, after))| &self.image[at] + before + after - self.span(at)).collect()
    }

    /// Pads `x`, and adds an axis at the end that runs within the window for each image axis.
    pub fn windows(&self, b: &mut Builder, x: Value, padding: &Padding, fill: Scalar) -> Result {
        let mut x = pad_image(b, x, padding, fill)?;
        for axis in self.axes() {
            let (size, stride) = (self.window[axis].clone(), self.strides[axis]);
            let spec = WindowSpec::new(axis + 2, size, stride, self.dilations[axis]);
            x = b.add(Op::Window(spec), &[x])?;
        }
        Ok(x)
    }

    /// The axes that [`Geometry::windows`] adds.
    pub fn window_axes(&self) -> Vec<usize> {
        self.axes().map(|axis| 2 + self.image.len() + axis).collect()
    }

    /// The sum of each window.
    pub fn sums(&self, b: &mut Builder, x: Value, padding: &Padding) -> Result {
        let windows = self.windows(b, x, padding, Scalar::from_int(b.dtype(x), 0))?;
        reduced(b, ReduceOp::Sum, windows, &self.window_axes())
    }

    /// Correlates an image with `[outputs, channels / groups, window..]`.
    pub fn conv(&self, b: &mut Builder, operands: [Value; 2], groups: usize) -> Result {
        let (strides, dilations) = (self.strides.clone(), self.dilations.clone());
        b.add(Op::Conv(ConvSpec::new(self.padding(), strides, dilations, groups)), &operands)
    }
}

/// The sizes after the batch and the channels.
pub fn image(b: &Builder, x: Value) -> Result<Vec<Size>> {
    ensure!(rank(b, x) > 2, Model, "{} has no axes after the batch and the channels", b[x].ty);
    Ok(b.shape(x)[2..].to_vec())
}

/// Adds one value for each channel.
pub fn with_bias(b: &mut Builder, x: Value, bias: Option<Value>) -> Result {
    let Some(bias) = bias else { return Ok(x) };
    let (channels, rank) = (b.shape(x)[1].clone(), rank(b, x));
    let bias = b.conform(bias, &[channels], "there is not one bias per output channel")?;
    let bias = b.along(bias, 1, rank)?;
    b.binary(Add, x, bias)
}

pub(crate) fn pad_image(b: &mut Builder, x: Value, padding: &[Edges], fill: Scalar) -> Result {
    let (fill, none) = (b.scalar(fill), Edges::default());
    pad_or_crop(b, x, fill, &[&[none.clone(), none], padding].concat())
}
