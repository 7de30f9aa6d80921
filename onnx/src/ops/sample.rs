//! Reading an image between its pixels, at coordinates that depend on data.

use tenfuse_ir::{Builder, Result, Value, bail};
use tenfuse_ops::resize::Mode;
use tenfuse_ops::sample::{Outside, RoiAlign};
use tenfuse_ops::window::with_bias;
use tenfuse_ops::{self as ops};

use super::window::read_geometry;
use crate::call::{Call, positive};

pub(super) fn grid_sample(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let names = if n.opset < 20 { ["bilinear", "bicubic"] } else { ["linear", "cubic"] };
    let modes = [(names[0], Mode::Linear), ("nearest", Mode::Nearest), (names[1], Mode::Cubic)];
    let (mode, aligned) = (n.choice("mode", &modes)?, n.flag("align_corners", false)?);
    let mirror = Outside::Mirror(if aligned { 0.0 } else { 0.5 });
    let outsides = [("zeros", Outside::Zeros), ("border", Outside::Border), ("reflection", mirror)];
    let outside = n.choice("padding_mode", &outsides)?;
    ops::sample::grid_sample(b, n.operands()?, mode, outside, aligned)
}

pub(super) fn affine_grid(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let sizes = n.sizes(b, 1)?;
    ops::sample::affine_grid(b, n.operand(0)?, &sizes, n.flag("align_corners", false)?)
}

pub(super) fn roi_align(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let mappings = [("half_pixel", true), ("output_half_pixel", false)];
    let centred = n.opset >= 16 && n.choice("coordinate_transformation_mode", &mappings)?;
    let is_mean = n.choice("mode", &[("avg", true), ("max", false)])?;
    let (scale, ratio) = (n.float("spatial_scale", 1.0)?, n.count_or_zero("sampling_ratio")?);
    let bins = [n.count("output_height")?, n.count("output_width")?].map(|x| x.unwrap_or(1));
    ops::sample::roi_align(b, n.operands()?, &RoiAlign { bins, scale, ratio, centred, is_mean })
}

pub(super) fn deform_conv(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let operands @ [x, weights, _] = n.operands()?;
    let geometry = read_geometry(b, n, x, Some(weights))?;
    let groups = [n.count("group")?, n.count("offset_group")?].map(|count| count.unwrap_or(1));
    let y = ops::sample::deform_conv(b, operands, n.optional(4), &geometry, groups)?;
    with_bias(b, y, n.optional(3))
}

pub(super) fn max_roi_pool(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let Some(&[rows, columns]) = n.ints("pooled_shape")?.as_deref() else {
        bail!(Model, "pooled_shape must have 2 entries")
    };
    let bins = [positive("pooled_shape", rows)?, positive("pooled_shape", columns)?];
    ops::sample::max_roi_pool(b, n.operands()?, bins, n.float("spatial_scale", 1.0)?)
}
