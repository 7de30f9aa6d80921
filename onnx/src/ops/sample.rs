//! Reading an image between its pixels, at coordinates that depend on data.

use tenfuse_ops::resize::Mode;
use tenfuse_ops::sample::{Outside, RoiAlign};
use tenfuse_ops::window::with_bias;

use super::prelude::*;
use super::window::{read_geometry, with_pixels};

pub fn grid_sample(b: &mut Builder, n: &mut Call) -> Result {
    let names = if n.opset < 20 { ["bilinear", "bicubic"] } else { ["linear", "cubic"] };
    let modes = [(names[0], Mode::Linear), ("nearest", Mode::Nearest), (names[1], Mode::Cubic)];
    let (mode, aligned) = (n.choice("mode", &modes)?, n.flag("align_corners", false)?);
    let mirror = Outside::Mirror(if aligned { 0.0 } else { 0.5 });
    let outsides = [("zeros", Outside::Zeros), ("border", Outside::Border), ("reflection", mirror)];
    let outside = n.choice("padding_mode", &outsides)?;
    ops::sample::grid_sample(b, n.operands()?, mode, outside, aligned)
}

pub fn roi_align(b: &mut Builder, n: &mut Call) -> Result {
    let mappings = [("half_pixel", true), ("output_half_pixel", false)];
    let centred = n.opset >= 16 && n.choice("coordinate_transformation_mode", &mappings)?;
    let is_mean = n.choice("mode", &[("avg", true), ("max", false)])?;
    let (scale, ratio) = (n.float("spatial_scale", 1.0)?, n.count_or_zero("sampling_ratio")?);
    let bins = [n.count("output_height")?, n.count("output_width")?].map(|x| x.unwrap_or(1));
    ops::sample::roi_align(b, n.operands()?, &RoiAlign { bins, scale, ratio, centred, is_mean })
}

pub fn deform_conv(b: &mut Builder, n: &mut Call) -> Result {
    let operands @ [x, weights, _] = n.operands()?;
    let geometry = read_geometry(b, n, x, Some(weights))?;
    let groups = [n.count("group")?, n.count("offset_group")?].map(|count| count.unwrap_or(1));
    let y = ops::sample::deform_conv(b, operands, n.optional(4), &geometry, groups)?;
    with_bias(b, y, n.optional(3))
}

pub fn max_roi_pool(b: &mut Builder, n: &mut Call) -> Result {
    let Some(&[rows, columns]) = n.ints("pooled_shape")?.as_deref() else {
        bail!(Model, "pooled_shape must have 2 entries")
    };
    let bins = [positive("pooled_shape", rows)?, positive("pooled_shape", columns)?];
    let [x, regions] = n.operands()?;
    let x = with_pixels(b, n, x)?;
    ops::sample::max_roi_pool(b, [x, regions], bins, n.float("spatial_scale", 1.0)?)
}
