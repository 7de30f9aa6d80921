//! Boxes, as in torchvision. A box is `x1, y1, x2, y2`, and a region is the position of its image in the
//! batch followed by a box. Neither gets a gradient.

use tenfuse_ops::sample::{self, RoiAlign};
use tenfuse_ops::{dimensions, flat, select};

use super::prelude::*;
use super::{PerAxis, cast, stop_gradient};

options! {
    /// The method of [`roi_align`].
    RoiAlignOptions {
        /// The factor from the regions' coordinates to the image's.
        spatial_scale: f64 = 1.0,
        /// The samples along each side of a bin. By default there is one for each pixel.
        sampling_ratio: Option<usize> = None,
        /// Whether whole coordinates are the edges of pixels, and not their centres.
        aligned: bool = false,
    }
}

/// The rows and the columns of bins, if `x` can be pooled into any.
fn bins(x: &Var, output_size: &PerAxis) -> Result<[usize; 2]> {
    ensure!(x.dtype()?.is_float(), Model, "the input must hold floats");
    let bins = output_size.each("output size", 2, 1)?;
    Ok([bins[0], bins[1]])
}

functions! {
    /// Cuts `[count, 5]` regions of `[batch, channels, height, width]` into bins, each the mean of a grid
    /// of interpolated samples. A region is the position of its image in the batch, and then `x1, y1, x2,
    /// y2`.
    roi_align(x, regions, output_size: impl Into<PerAxis>, options: &RoiAlignOptions) = {
        let &RoiAlignOptions { spatial_scale: scale, sampling_ratio: ratio, aligned } = options;
        ensure!(ratio != Some(0), Model, "sampling_ratio cannot be 0");
        let bins = bins(x, &output_size.into())?;
        let how = RoiAlign { bins, scale, ratio, centred: aligned, is_mean: true };
        build([x, &stop_gradient(regions)], |b, [x, regions]| {
            let [count, _] = dimensions(b, regions)?;
            let regions = b.conform(regions, &[count, 5.into()], "a region has five numbers")?;
            let owners = b.slice(regions, 1, Span::new(0, 1))?;
            let owners = flat(b, owners)?;
            let operands = [x, b.slice(regions, 1, Span::new(1, 4))?, b.cast(owners, DType::I64)?];
            sample::roi_align(b, operands, &how)
        })
    };
    /// As [`roi_align`], but a bin is the maximum of whole pixels.
    roi_pool(x, regions, output_size: impl Into<PerAxis>, spatial_scale: f64) = {
        let bins = bins(x, &output_size.into())?;
        build([x, regions], |b, both| sample::max_roi_pool(b, both, bins, spatial_scale))
    };
}

fn suppressed([boxes, scores]: [&Var; 2], classes: Option<Var>, overlap: f64) -> Result<Var> {
    ensure!((0.0..=1.0).contains(&overlap), Model, "iou_threshold cannot be {overlap}");
    let classes = optional(&classes)?;
    build([&cast(boxes, DType::F32), &cast(scores, DType::F32)], |b, both| {
        select::best_boxes(b, both, classes, overlap)
    })
}

functions! {
    /// Non-maximum suppression, in f32: the positions of the `[n, 4]` boxes to keep, best first.
    ///
    /// A box is `x1, y1, x2, y2`. It is dropped if its intersection over union with a better one that is
    /// kept exceeds `iou_threshold`, or if its score is minus infinity.
    nms(boxes, scores, iou_threshold: f64) = suppressed([boxes, scores], None, iou_threshold);
}

/// As [`nms`], but boxes of different `[n]` classes leave each other alone.
#[track_caller]
pub fn batched_nms(
    boxes: impl Into<Var>,
    scores: impl Into<Var>,
    classes: impl Into<Var>,
    iou_threshold: f64,
) -> Var {
    step(
        "batched_nms",
        [boxes.into(), scores.into(), classes.into()],
        |[boxes, scores, classes]| {
            suppressed([boxes, scores], Some(classes.clone()), iou_threshold)
        },
    )
}
