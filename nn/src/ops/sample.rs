//! Reading an image at coordinates that depend on data.

use tenfuse_ops::resize::Mode;
use tenfuse_ops::sample::{self, Outside};
use tenfuse_ops::window::with_bias;

use super::Interpolation;
use super::linear::same_type;
use super::prelude::*;
use super::promote::in_reals;
use super::window::{ConvOptions, geometry};

/// What [`grid_sample`] finds beyond an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GridPadding {
    /// Zeros.
    Zeros,
    /// The nearest pixel.
    Border,
    /// The mirror image.
    Reflection,
}

options! {
    /// The method of [`grid_sample`].
    GridOptions {
        /// The kernel. Both nearest modes round a coordinate, and ties to the even pixel.
        mode: Interpolation = Interpolation::Linear,
        /// What lies beyond the image.
        padding_mode: GridPadding = GridPadding::Zeros,
        /// Whether -1 and 1 are the centres of the outermost pixels, and not their outer edges.
        align_corners: bool = false,
    }
}

/// Reads `[batch, channels, image..]` at the points of a `[batch, points.., axes]` grid. A point's
/// coordinates run from -1 to 1, and that along the image's last axis comes first.
#[track_caller]
pub fn grid_sample(x: impl Into<Var>, grid: impl Into<Var>, options: &GridOptions) -> Var {
    step("grid_sample", [x.into(), grid.into()], |[x, grid]| {
        ensure!(grid.dtype()?.is_float(), Model, "the grid must hold floats");
        let mode = match options.mode {
            Interpolation::Nearest | Interpolation::NearestExact => Mode::Nearest,
            Interpolation::Linear => Mode::Linear,
            Interpolation::Cubic => Mode::Cubic,
        };
        let aligned = options.align_corners;
        let outside = match options.padding_mode {
            GridPadding::Zeros => Outside::Zeros,
            GridPadding::Border => Outside::Border,
            GridPadding::Reflection => Outside::Mirror(if aligned { 0.0 } else { 0.5 }),
        };
        build([x, grid], |b, both| sample::grid_sample(b, both, mode, outside, aligned))
    })
}

functions! {
    /// The grid with which [`grid_sample`] applies the `[batch, axes, axes + 1]` affine maps, and gives a
    /// result of this `[batch, channels, image..]` size.
    affine_grid(theta, size: &[Size], align_corners: bool) = {
        ensure!(size.len() > 2, Model, "{size:?} is not a batch, channels and an image");
        in_reals(theta, |b, theta| sample::affine_grid(b, theta, size, align_corners))
    };
}

/// A [`conv`](super::conv) whose taps are moved, as torchvision's `deform_conv2d`, for any number of axes.
///
/// The offsets are `[batch, sets * taps * axes, result..]`, where each set serves an equal share of the
/// channels. The mask is `[batch, sets * taps, result..]`, and weighs the taps.
#[track_caller]
pub fn deform_conv(
    x: impl Into<Var>,
    offset: impl Into<Var>,
    weight: impl Into<Var>,
    bias: Option<Var>,
    mask: Option<Var>,
    options: &ConvOptions,
) -> Var {
    step("deform_conv", [x.into(), offset.into(), weight.into()], |[x, offset, weight]| {
        same_type(x, bias.iter().chain(&mask).chain([offset, weight]))?;
        ensure!(x.dtype()?.is_float(), Model, "the input must hold floats");
        ensure!(options.output_padding == 0.into(), Model, "it takes no output padding");
        let geometry = geometry(x, weight.shape()?.into_iter().skip(2).collect(), options)?;
        let per_set = geometry.window.iter().product::<Size>() * geometry.image.len();
        let count = |all: Size, each: Size| {
            (each != 0).then(|| all.exact_div(&each))??.as_usize().filter(|&count| count > 0)
        };
        let Some(groups) = count(x.size(1), weight.size(1)) else {
            bail!(Model, "the input's channels are not a fixed multiple of the weight's")
        };
        let Some(sets) = count(offset.size(1), per_set.clone()) else {
            bail!(Model, "the offset's channels are not a fixed multiple of {per_set}")
        };
        let (bias, mask) = (optional(&bias)?, optional(&mask)?);
        build([x, weight, offset], |b, operands| {
            let y = sample::deform_conv(b, operands, mask, &geometry, [groups, sets])?;
            with_bias(b, y, bias)
        })
    })
}
