//! Sampling and rearranging images, and boxes.

use tenfuse::ops::{
    ConvOptions, GridOptions, GridPadding, Interpolation, PerAxis, RoiAlignOptions,
};
use tenfuse::{Size, Var};

use crate::nn::arguments::{arguments, word};
use crate::nn::table::table;

table! {
    grid_sample(
        x: Var, grid: Var;
        options: GridOptions { mode: Interpolation, padding_mode: GridPadding, align_corners: bool }
    ) -> Var;
    affine_grid(theta: Var, size: &Vec<Size>, align_corners: bool) -> Var;
    deform_conv(
        x: Var, offset: Var, weight: Var, bias: Option<Var>, mask: Option<Var>;
        options: ConvOptions { stride: PerAxis, padding: PerAxis, dilation: PerAxis }
    ) -> Var;

    unfold(
        x: Var, kernel_size: &Vec<usize>;
        options: ConvOptions { dilation: PerAxis, padding: PerAxis, stride: PerAxis }
    ) -> Var;
    fold(
        x: Var, output_size: &Vec<Size>, kernel_size: &Vec<usize>;
        options: ConvOptions { dilation: PerAxis, padding: PerAxis, stride: PerAxis }
    ) -> Var;
    pixel_shuffle(x: Var, upscale_factor: usize) -> Var;
    pixel_unshuffle(x: Var, downscale_factor: usize) -> Var;
    center_crop(x: Var, output_size: &Vec<Size>) -> Var;

    roi_align(
        x: Var, boxes: Var, output_size: PerAxis;
        options: RoiAlignOptions { spatial_scale: f64, sampling_ratio: Option<usize>, aligned: bool }
    ) -> Var;
    roi_pool(x: Var, boxes: Var, output_size: PerAxis, spatial_scale: f64) -> Var;
    nms(boxes: Var, scores: Var, iou_threshold: f64) -> Var;
    batched_nms(boxes: Var, scores: Var, idxs: Var, iou_threshold: f64) -> Var;
}

arguments! {
    GridPadding: "str" = |value| word(value, &[
        ("zeros", GridPadding::Zeros),
        ("border", GridPadding::Border),
        ("reflection", GridPadding::Reflection),
    ]);
}
