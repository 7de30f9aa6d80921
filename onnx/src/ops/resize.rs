//! Resize and Upsample.

use tenfuse_ops::resize::{Mapping, Method, Mode, Rounding, Stretch};
use tenfuse_ops::scale::{Factor, scaled_sizes};

use super::prelude::*;
use crate::fold::{Entry, Ratio};

pub fn upsample(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let modes = [("nearest", Mode::Nearest), ("linear", Mode::Linear), ("bilinear", Mode::Linear)];
    let method = Method {
        mode: n.choice("mode", &modes)?,
        mapping: Mapping::Asymmetric,
        rounding: Rounding::ByScale,
        cubic: 0.0,
        exclude_outside: false,
        antialias: false,
        extrapolation: 0.0,
    };
    let scales = if n.opset < 9 {
        let scales = match (n.optional_float("height_scale")?, n.optional_float("width_scale")?) {
            (Some(height), Some(width)) => vec![1.0, 1.0, height, width],
            (None, None) => required("scales", n.floats("scales")?)?,
            _ => bail!(Model, "height_scale and width_scale must be given together"),
        };
        let ratio = |&scale: &f32| Ratio::from_scalar(Scalar::from_f64(DType::F32, scale.into()));
        let ratios: Option<_> = scales.iter().map(|scale| ratio(scale).map(Entry::Known)).collect();
        ratios.ok_or_else(|| error!(Model, "{scales:?} are not scales"))?
    } else {
        n.entries(b, 1)?
    };
    let axes: Vec<usize> = (0..rank(b, x)).collect();
    let stretches = by_scales(b, x, &axes, &scales)?;
    method.apply(b, x, stretches)
}

pub fn resize(b: &mut Builder, n: &mut Call) -> Result {
    if n.opset < 11 {
        return upsample(b, n);
    }
    let (x, method) = (n.operand(0)?, read_method(n)?);
    let axes = call::axes_or_all(n.ints("axes")?, rank(b, x))?;
    let policies = [("stretch", None), ("not_larger", Some(false)), ("not_smaller", Some(true))];
    let cover = n.choice("keep_aspect_ratio_policy", &policies)?;
    // An empty tensor stands for an absent operand.
    let mut given = |index| n.optional(index).is_some_and(|value| b[value].ty.count() != 0);
    let (has_region, has_scales, has_sizes) = (given(1), given(2), given(3));
    ensure!(has_scales != has_sizes, Model, "exactly one of scales and sizes must be given");
    let mut stretches = if has_scales {
        let scales = n.entries(b, 2)?;
        by_scales(b, x, &axes, &scales)?
    } else {
        let sizes = n.sizes(b, 3)?;
        by_sizes(b, x, &axes, sizes, cover)?
    };
    if method.mapping == Mapping::Crop && has_region {
        let region = b.cast(n.operand(1)?, DType::F32)?;
        let complaint = "roi does not have two ends for each axis";
        let region = b.conform(region, &[(2 * axes.len()).into()], complaint)?;
        for (at, stretch) in stretches.iter_mut().enumerate() {
            let [start, end] = [at, at + axes.len()].map(|at| b.slice(region, 0, Span::new(at, 1)));
            stretch.region = Some([start?, end?]);
        }
    }
    method.apply(b, x, stretches)
}

fn by_scales(b: &mut Builder, x: Value, axes: &[usize], scales: &[Entry]) -> Result<Vec<Stretch>> {
    ensure!(scales.len() == axes.len(), Model, "there is not one scale for each axis");
    let mut known = Vec::new();
    for (&axis, scale) in axes.iter().zip(scales) {
        if let Entry::Known(ratio @ Ratio { numerator: p, denominator: q, .. }) = scale {
            b.require(Condition::at_most(1, p.minimum(q)), "a scale is not positive")?;
            let float = ratio.to_scalar().map(|scale| scale.cast(DType::F32));
            let factor = Factor { quotient: (p.clone(), q.clone()), float };
            known.push((b.shape(x)[axis].clone(), factor));
        }
    }
    let mut known = scaled_sizes(b, &known)?.into_iter();
    let stretches = axes.iter().zip(scales).map(|(&axis, scale)| match scale {
        Entry::Known(Ratio { numerator: p, denominator: q, .. }) => {
            let stretch = Stretch::to_size(b, x, axis, known.next().unwrap_or_default());
            Ok(Stretch { scale: (p.clone(), q.clone()), ..stretch })
        }
        Entry::Data(scale) => Stretch::by_value(b, x, axis, *scale),
    });
    stretches.collect()
}

/// With `cover`, one scale serves all axes: the largest if it is true, and otherwise the smallest.
fn by_sizes(
    b: &mut Builder,
    x: Value,
    axes: &[usize],
    sizes: Vec<Size>,
    cover: Option<bool>,
) -> Result<Vec<Stretch>> {
    ensure!(sizes.len() == axes.len(), Model, "there is not one size for each axis");
    let stretch = |(&axis, to): (&usize, Size)| Stretch::to_size(b, x, axis, to);
    let mut stretches: Vec<Stretch> = axes.iter().zip(sizes).map(stretch).collect();
    let Some(cover) = cover else { return Ok(stretches) };
    let (p, q) = ops::resize::common_scale(b, &stretches, cover)?;
    for stretch in &mut stretches {
        stretch.to = (&stretch.from * &p * 2 + &q).floor_div(&q * 2);
        stretch.scale = (p.clone(), q.clone());
    }
    Ok(stretches)
}

fn read_method(n: &mut Call) -> Result<Method> {
    let modes = [("nearest", Mode::Nearest), ("linear", Mode::Linear), ("cubic", Mode::Cubic)];
    let mappings = [
        ("half_pixel", Mapping::HalfPixel),
        ("half_pixel_symmetric", Mapping::HalfPixelSymmetric),
        ("pytorch_half_pixel", Mapping::PytorchHalfPixel),
        ("align_corners", Mapping::AlignCorners),
        ("asymmetric", Mapping::Asymmetric),
        ("tf_half_pixel_for_nn", Mapping::TfHalfPixel),
        ("tf_crop_and_resize", Mapping::Crop),
    ];
    let roundings = [
        ("round_prefer_floor", Rounding::HalfDown),
        ("round_prefer_ceil", Rounding::HalfUp),
        ("floor", Rounding::Down),
        ("ceil", Rounding::Up),
    ];
    Ok(Method {
        mode: n.choice("mode", &modes)?,
        mapping: n.choice("coordinate_transformation_mode", &mappings)?,
        rounding: n.choice("nearest_mode", &roundings)?,
        cubic: n.float("cubic_coeff_a", -0.75)?,
        exclude_outside: n.flag("exclude_outside", false)?,
        antialias: n.flag("antialias", false)?,
        extrapolation: n.float("extrapolation_value", 0.0)?,
    })
}
