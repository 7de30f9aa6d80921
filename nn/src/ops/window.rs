//! Convolution and pooling, over the axes after the batch and the channels.

use tenfuse_ops::window::{AutoPad, Geometry, Padding, with_bias};
use tenfuse_ops::{pool, reduce};

use super::linear::same_type;
use super::prelude::*;
use super::promote::in_reals;

/// A number for each image axis: an array of them, or one for all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PerAxis(Vec<usize>);

conversions! { PerAxis:
    |all: usize| Self(vec![all]),
    <const N> |each: [usize; N]| Self(each.into()),
    |each: Vec<usize>| Self(each),
}

impl PerAxis {
    /// The numbers for `count` axes, which must be at least `least`.
    pub(crate) fn each(&self, name: &str, count: usize, least: usize) -> Result<Vec<usize>> {
        let each = if let [all] = self.0[..] { vec![all; count] } else { self.0.clone() };
        ensure!(each.len() == count, Model, "the {name} {each:?} is not for {count} axes");
        let valid = each.iter().all(|value| (least..=i32::MAX as usize).contains(value));
        ensure!(valid, Model, "the {name} cannot be {each:?}");
        Ok(each)
    }
}

options! {
    /// The geometry of a convolution.
    ConvOptions {
        /// The step between windows.
        stride: PerAxis = 1.into(),
        /// The zeros on each side.
        padding: PerAxis = 0.into(),
        /// Whether to pad so that there is one window for each stride, with any odd zero at the end.
        same_padding: bool = false,
        /// The step within a window.
        dilation: PerAxis = 1.into(),
        /// What a transposed convolution adds to the end of each axis.
        output_padding: PerAxis = 0.into(),
    }
}

options! {
    /// The geometry of pooling.
    PoolOptions {
        /// The step between windows, which by default is their size.
        stride: Option<PerAxis> = None,
        /// The padding on each side, which is at most half a window.
        padding: PerAxis = 0.into(),
        /// The step within a window.
        dilation: PerAxis = 1.into(),
        /// Whether a last window may overhang.
        ceil_mode: bool = false,
        /// Whether an average counts the padding as elements.
        count_include_pad: bool = true,
    }
}

pub(super) fn geometry(x: &Var, window: Vec<Size>, options: &ConvOptions) -> Result<Geometry> {
    let (shape, count) = (x.shape()?, window.len());
    let fits = count > 0 && shape.len() == count + 2;
    ensure!(fits, Model, "the input must have a batch, channels and {} more axes", count.max(1));
    geometry_of(shape[2..].into(), window, options)
}

/// The image and the window have a size for each axis.
pub(super) fn geometry_of(
    image: Vec<Size>,
    window: Vec<Size>,
    options: &ConvOptions,
) -> Result<Geometry> {
    let count = window.len();
    let pads = options.padding.each("padding", count, 0)?;
    let one_way = !options.same_padding || pads.iter().all(|&pad| pad == 0);
    ensure!(one_way, Model, "padding and same_padding are both given");
    Ok(Geometry {
        image,
        window,
        strides: options.stride.each("stride", count, 1)?,
        dilations: options.dilation.each("dilation", count, 1)?,
        auto_pad: if options.same_padding { AutoPad::SameUpper } else { AutoPad::Explicit },
        pads: pads.into_iter().map(|pad| (pad.into(), pad.into())).collect(),
    })
}

fn convolved(
    [x, weight]: [&Var; 2],
    bias: Option<Var>,
    groups: usize,
    options: &ConvOptions,
    transposed: bool,
) -> Result<Var> {
    same_type(x, bias.iter().chain([weight]))?;
    ensure!(groups > 0, Model, "there must be at least one group");
    let geometry = geometry(x, weight.shape()?.into_iter().skip(2).collect(), options)?;
    let extra = options.output_padding.each("output padding", geometry.image.len(), 0)?;
    let extra: Vec<i64> = extra.into_iter().map(|extra| extra as i64).collect();
    let applies = transposed || extra.iter().all(|&extra| extra == 0);
    ensure!(applies, Model, "only a transposed convolution has output padding");
    let bias = optional(&bias)?;
    build([x, weight], |b, operands| {
        let y = match transposed {
            true => geometry.conv_transpose(b, operands, groups, &extra, None)?,
            false => geometry.conv(b, operands, groups)?,
        };
        with_bias(b, y, bias)
    })
}

functions! {
    /// Correlates `[batch, channels, image..]` with `[outputs, channels / groups, window..]`.
    conv(x, weight, bias: Option<Var>, groups: usize, options: &ConvOptions) =
        convolved([x, weight], bias, groups, options, false);
    /// The transpose of [`conv`]. The weight is `[channels, outputs / groups, window..]`.
    conv_transpose(x, weight, bias: Option<Var>, groups: usize, options: &ConvOptions) =
        convolved([x, weight], bias, groups, options, true);
}

fn pooling(x: &Var, window: &[usize], options: &PoolOptions) -> Result<(Geometry, Padding)> {
    let PoolOptions { stride, padding, dilation, ceil_mode, .. } = options.clone();
    let stride = stride.unwrap_or_else(|| window.to_vec().into());
    let steps = ConvOptions { stride, padding, dilation, ..ConvOptions::new() };
    let geometry = geometry(x, window.iter().map(|&size| size.into()).collect(), &steps)?;
    let mut pads = geometry.pads.iter().enumerate();
    let modest = pads.all(|(at, (pad, _))| (pad * 2).at_most(geometry.span(at)));
    ensure!(modest, Model, "the padding is more than half a window");
    let padding = geometry.pool_padding(ceil_mode);
    Ok((geometry, padding))
}

functions! {
    /// The maximum of each window, which has a size for each image axis.
    max_pool(x, window: &[usize], options: &PoolOptions) = {
        let (geometry, padding) = pooling(x, window, options)?;
        build([x], |b, [x]| Ok(geometry.max_pool(b, x, &padding)?[0]))
    };
}

/// [`max_pool`], and the row-major position of each maximum within its channel's image.
#[track_caller]
pub fn max_pool_with_indices(
    x: impl Into<Var>,
    window: &[usize],
    options: &PoolOptions,
) -> [Var; 2] {
    let x = &x.into();
    several(try_step("max_pool_with_indices", &[x], || {
        let (geometry, padding) = pooling(x, window, options)?;
        build_all([x], |b, [x]| {
            let [max, positions] = geometry.max_pool(b, x, &padding)?;
            Ok([max, pool::within_image(b, positions, &geometry.image)?])
        })
    }))
}

functions! {
    /// Puts the results of [`max_pool_with_indices`] back into an image of zeros. By default that is the
    /// smallest that would pool to `x`.
    max_unpool(x, indices, window: &[usize], image: Option<&[Size]>, options: &PoolOptions) = {
        let (geometry, _) = pooling(x, window, options)?;
        let image = image.map_or_else(|| geometry.unpooled().collect(), <[Size]>::to_vec);
        ensure!(image.len() == window.len(), Model, "{image:?} is not a size for each image axis");
        build([x, indices], |b, [x, indices]| pool::max_unpool_images(b, x, indices, &image))
    };
    /// The p-norm of each window, which has a size for each image axis.
    lp_pool(x, p: f64, window: &[usize], options: &PoolOptions) = {
        ensure!(p > 0.0 && p.is_finite(), Model, "p must be positive and finite, not {p}");
        let (geometry, padding) = pooling(x, window, options)?;
        in_reals(x, |b, x| reduce::p_norm(b, x, p, |b, x| geometry.sums(b, x, &padding)))
    };
    /// The mean of each window, which has a size for each image axis.
    avg_pool(x, window: &[usize], options: &PoolOptions) = {
        ensure!(x.dtype()?.is_float(), Model, "the input must hold floats");
        let (geometry, padding) = pooling(x, window, options)?;
        let counted = match options.count_include_pad {
            true => geometry.padding(),
            false => vec![(Size::ZERO, Size::ZERO); window.len()],
        };
        build([x], |b, [x]| geometry.average_pool(b, x, &padding, &counted))
    };
    /// The means of windows that cover the image evenly, so that it comes to have these sizes.
    adaptive_avg_pool(x, sizes: &[usize]) = {
        geometry(x, vec![Size::ONE; sizes.len()], &ConvOptions::new())?;
        in_reals(x, |b, x| pool::adaptive_average(b, x, sizes))
    };
}
