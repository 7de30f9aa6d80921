//! Resizing and sampling images.

use tenfuse_ops::resize::{Mapping, Method, Mode, Rounding, Stretch};
use tenfuse_ops::sample::{Outside, affine_grid, grid_sample};
use tenfuse_ops::scale::{Factor, scaled_sizes};

use super::derived::pullback;
use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    let kernels = ["nearest", "nearest_exact", "linear", "bilinear", "trilinear", "bicubic"];
    let kernel = name
        .trim_start_matches('_')
        .strip_prefix("upsample_")
        .and_then(|x| x.split(char::is_numeric).next());
    Some(match name {
        _ if kernel.is_some_and(|x| kernels.contains(&x)) && name.ends_with("_backward") => {
            |b, n| {
                let (g, shape) = (n.x()?, n.sizes(b, "input_size")?);
                let x = zeros(b, b.dtype(g), &shape)?;
                let gradient = pullback(b, g, [(x, true)], |b, [x]| upsample(b, n, x))?;
                n.give(gradient)
            }
        }
        _ if kernel.is_some_and(|x| kernels.contains(&x)) => {
            |b, n| n.typed(b, 0).and_then(|x| upsample(b, n, x))
        }
        "grid_sampler" | "grid_sampler_2d" | "grid_sampler_3d" => |b, n| {
            let both = [n.typed(b, 0)?, n.typed(b, 1)?];
            let aligned = n.flag("align_corners", false)?;
            let modes = [Mode::Linear, Mode::Nearest, Mode::Cubic];
            let beyond =
                [Outside::Zeros, Outside::Border, Outside::Mirror(if aligned { 0.0 } else { 0.5 })];
            let (mode, outside) =
                (n.int("interpolation_mode", 0)? as usize, n.int("padding_mode", 0)? as usize);
            let chosen = modes.into_iter().nth(mode).zip(beyond.into_iter().nth(outside));
            let (mode, outside) = chosen.ok_or_else(|| error!(Model, "the mode is not known"))?;
            grid_sample(b, both, mode, outside, aligned)
        },
        "affine_grid_generator" => |b, n| {
            let (theta, sizes) = (n.x()?, n.sizes(b, "size")?);
            ensure!(sizes.len() > 2, Model, "{sizes:?} is not a batch, channels and an image");
            affine_grid(b, theta, &sizes, n.flag("align_corners", false)?)
        },
        _ => return None,
    })
}

fn upsample(b: &mut Builder, n: &mut Call, x: Value) -> Result {
    let (aligned, antialias) = (n.flag("align_corners", false)?, n.name.contains("_aa"));
    let centres = if aligned { Mapping::AlignCorners } else { Mapping::HalfPixel };
    let (mode, mapping) = match n.name {
        name if name.contains("nearest_exact") => (Mode::Nearest, Mapping::TfHalfPixel),
        name if name.contains("nearest") => (Mode::Nearest, Mapping::Asymmetric),
        name if name.contains("cubic") => (Mode::Cubic, centres),
        _ => (Mode::Linear, centres),
    };
    ensure!(!(aligned && antialias), Unsupported, "antialias cannot align the corners");
    let cubic = if antialias { -0.5 } else { -0.75 };
    let (rounding, exclude_outside) = (Rounding::Down, antialias);
    let method =
        Method { mode, mapping, rounding, cubic, exclude_outside, antialias, extrapolation: 0.0 };

    let image = ops::window::image(b, x)?;
    let mut factors = n.list("scale_factors")?;
    factors.extend(
        ["scales", "scales_d", "scales_h", "scales_w"]
            .into_iter()
            .filter_map(|name| n.optional(name)),
    );
    let factors: Option<Vec<f64>> = factors.iter().map(Arg::constant).collect();
    let factors =
        factors.ok_or_else(|| error!(Unsupported, "the scale factors must be constant"))?;
    let factors: Vec<Factor> = factors.into_iter().map(Factor::of).collect::<Result<_>>()?;
    let mut sizes = n.sizes(b, "output_size")?;
    let scales = Vec::from_iter(factors.iter().map(|factor| factor.quotient.clone()));
    if sizes.is_empty() {
        sizes = scaled_sizes(b, &Vec::from_iter(image.iter().cloned().zip(factors)))?;
    }
    let fits = sizes.len() == image.len() && (scales.is_empty() || scales.len() == image.len());
    ensure!(fits, Unsupported, "there is not a size or a factor for each image axis");
    let stretches = sizes.into_iter().enumerate().map(|(at, to)| {
        let stretch = Stretch::to_size(b, x, at + 2, to);
        // PyTorch copies an axis whose size stays, whatever the factor.
        let scale = scales.get(at).filter(|_| stretch.from != stretch.to).cloned();
        Stretch { scale: scale.unwrap_or(stretch.scale.clone()), ..stretch }
    });
    let stretches: Vec<Stretch> = stretches.collect();
    method.apply(b, x, stretches)
}
