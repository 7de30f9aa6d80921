//! Convolution and pooling, and their backward forms.

use tenfuse_ops::index::Places;
use tenfuse_ops::window::{AutoPad, Geometry, image, with_bias};
use tenfuse_ops::{overlap, pool};

use super::derived::pullback;
use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "convolution" | "conv1d" | "conv2d" | "conv3d" | "conv_transpose1d"
        | "conv_transpose2d" | "conv_transpose3d" => |b, n| {
            let (x, weight, bias) = (n.typed(b, 0)?, n.typed(b, 1)?, n.typed_if_given(b, "bias")?);
            on_batch(b, x, rank(b, weight).saturating_sub(2), |b, x| {
                let y = convolve(b, n, [x, weight])?;
                with_bias(b, y, bias)
            })
        },
        "convolution_backward" => |b, n| {
            let (g, [dx, dw, db]) = (n.x()?, n.output_mask()?);
            n.ignore(&["bias_sizes"]);
            let operands = [(n.tensor("input")?, dx), (n.tensor("weight")?, dw)];
            let [dx, dw] = pullback(b, g, operands, |b, both| convolve(b, n, both))?;
            let (others, wide) = (
                Vec::from_iter((0..rank(b, g)).filter(|&at| at != 1)),
                b.cast(g, b.dtype(g).computed())?,
            );
            n.give([dx, dw, db.then(|| ops::reduced(b, ReduceOp::Sum, wide, &others)).transpose()?])
        },
        "max_pool1d"
        | "max_pool2d"
        | "max_pool3d"
        | "max_pool1d_with_indices"
        | "max_pool2d_with_indices"
        | "max_pool3d_with_indices" => |b, n| {
            let x = n.x()?;
            let results = batched(b, x, dimensions(n.name), |b, x| {
                let geometry = pooling(b, n, x)?;
                let [max, at] =
                    geometry.max_pool(b, x, &geometry.pool_padding(n.flag("ceil_mode", false)?))?;
                Ok([max, pool::within_image(b, at, &geometry.image)?])
            });
            n.give(results?)
        },
        "max_pool2d_with_indices_backward"
        | "max_pool3d_with_indices_backward"
        | "adaptive_max_pool2d_backward"
        | "adaptive_max_pool3d_backward" => |b, n| {
            n.ignore(&["kernel_size", "stride", "padding", "dilation", "ceil_mode"]);
            let (x, count) = (n.tensor("self")?, dimensions(n.name));
            let [g, at, blank] =
                [n.x()?, n.tensor("indices")?, x].map(|x| flat_images(b, x, count));
            let (g, at, blank) = (g?, at?, blank?);
            // Channels go last, as the convolutions on either side have them.
            let [g, at, blank] = [g, at, blank].map(|x| b.transpose(x));
            let (g, at, ty) = (g?, at?, b[blank?].ty.clone());
            let blank = zeros(b, ty.dtype, &ty.shape)?;
            let places = Places::along(b, blank, ty.rank() - 2, at)?;
            let sums = places.scatter(b, [blank, g], Some(ReduceOp::Sum))?;
            let (sums, shape) = (b.transpose(sums)?, b.shape(x).to_vec());
            b.reshape(sums, &shape)
        },
        "avg_pool1d" | "avg_pool2d" | "avg_pool3d" => |b, n| n.x().and_then(|x| average(b, n, x)),
        "avg_pool2d_backward" | "avg_pool3d_backward" => |b, n| {
            let (g, x) = (n.x()?, n.tensor("self")?);
            let gradient = pullback(b, g, [(x, true)], |b, [x]| average(b, n, x))?;
            n.give(gradient)
        },
        "adaptive_avg_pool1d"
        | "adaptive_avg_pool2d"
        | "adaptive_avg_pool3d"
        | "_adaptive_avg_pool2d"
        | "_adaptive_avg_pool3d" => |b, n| {
            let (x, sizes) = (n.x()?, n.sizes(b, "output_size")?);
            adaptive(b, x, &sizes)
        },
        "adaptive_max_pool1d" | "adaptive_max_pool2d" | "adaptive_max_pool3d" => |b, n| {
            let (x, sizes) = (n.x()?, steps(&n.sizes(b, "output_size")?)?);
            n.give(batched(b, x, sizes.len(), |b, x| pool::adaptive_max(b, x, &sizes))?)
        },
        "_adaptive_avg_pool2d_backward" | "_adaptive_avg_pool3d_backward" => |b, n| {
            let (g, x) = (n.x()?, n.tensor("self")?);
            let sizes = b.shape(g)[rank(b, g).saturating_sub(dimensions(n.name))..].to_vec();
            n.give(pullback(b, g, [(x, true)], |b, [x]| adaptive(b, x, &sizes))?)
        },
        "max_unpool2d" | "max_unpool3d" => |b, n| {
            let (x, at, sizes) = (n.x()?, n.tensor("indices")?, n.sizes(b, "output_size")?);
            n.ignore(&["stride", "padding"]);
            on_batch(b, x, sizes.len(), |b, x| {
                let shape = b.shape(x).to_vec();
                let at = b.reshape(at, &shape)?;
                pool::max_unpool_images(b, x, at, &sizes)
            })
        },
        "im2col" => |b, n| {
            let x = n.x()?;
            on_batch(b, x, 2, |b, x| {
                let window = each(b, n, "kernel_size", 2, 1)?;
                let geometry = geometry(b, n, image(b, x)?, window)?;
                overlap::unfold(b, x, &geometry)
            })
        },
        "col2im" => |b, n| {
            let x = n.x()?;
            on_batch(b, x, 1, |b, x| {
                let (image, window) =
                    (each(b, n, "output_size", 2, 1)?, each(b, n, "kernel_size", 2, 1)?);
                let geometry = geometry(b, n, image, window)?;
                overlap::fold(b, x, &geometry)
            })
        },
        _ => return None,
    })
}

/// How many image axes an operator such as `max_pool2d` has.
pub(super) fn dimensions(name: &str) -> usize {
    name.chars().find_map(|c| c.to_digit(10)).unwrap_or(2) as usize
}

/// Applies a function of a batch of images to an operand that may be one image.
fn batched<const N: usize>(
    b: &mut Builder,
    x: Value,
    count: usize,
    apply: impl FnOnce(&mut Builder, Value) -> Result<[Value; N]>,
) -> Result<[Value; N]> {
    if rank(b, x) == count + 2 {
        return apply(b, x);
    }
    ensure!(rank(b, x) == count + 1, Model, "the input does not have {count} image axes");
    let x = with_axis(b, x, 0)?;
    let mut results = apply(b, x)?;
    for y in &mut results {
        *y = without_axes(b, *y, &[0])?;
    }
    Ok(results)
}

/// As [`batched`], for one result.
fn on_batch(
    b: &mut Builder,
    x: Value,
    count: usize,
    apply: impl FnOnce(&mut Builder, Value) -> Result,
) -> Result {
    Ok(batched(b, x, count, |b, x| Ok([apply(b, x)?]))?[0])
}

fn flat_images(b: &mut Builder, x: Value, count: usize) -> Result {
    let (outer, image) = b.shape(x).split_at(rank(b, x).saturating_sub(count));
    let shape = [outer, &[image.iter().product()]].concat();
    b.reshape(x, &shape)
}

/// A size for each axis, of which one stands for all.
fn each(
    b: &mut Builder,
    n: &mut Call,
    name: &str,
    count: usize,
    default: i64,
) -> Result<Vec<Size>> {
    let sizes = match &n.sizes(b, name)?[..] {
        [] => vec![default.into(); count],
        [all] => vec![all.clone(); count],
        sizes => sizes.to_vec(),
    };
    ensure!(sizes.len() == count, Model, "'{name}' is not for {count} axes");
    Ok(sizes)
}

fn steps(sizes: &[Size]) -> Result<Vec<usize>> {
    let step = |size: &Size| size.as_usize().filter(|step| (1..=i32::MAX as usize).contains(step));
    let steps: Option<_> = sizes.iter().map(step).collect();
    steps.ok_or_else(|| error!(Unsupported, "the steps {sizes:?} must be positive constants"))
}

fn geometry(
    b: &mut Builder,
    n: &mut Call,
    image: Vec<Size>,
    window: Vec<Size>,
) -> Result<Geometry> {
    let count = image.len();
    ensure!(count == window.len() && count > 0, Model, "the window does not fit the image");
    let (auto_pad, pads) = match n.optional("padding") {
        Some(Arg::Text("same")) => (AutoPad::SameUpper, vec![Size::ZERO; count]),
        Some(Arg::Text("valid")) => (AutoPad::Valid, vec![Size::ZERO; count]),
        _ => (AutoPad::Explicit, each(b, n, "padding", count, 0)?),
    };
    let strides = match n.name.contains("pool") && n.list("stride")?.is_empty() {
        true => steps(&window)?,
        false => steps(&each(b, n, "stride", count, 1)?)?,
    };
    let dilations = steps(&each(b, n, "dilation", count, 1)?)?;
    let pads = pads.into_iter().map(|pad| (pad.clone(), pad)).collect();
    Ok(Geometry { image, window, strides, dilations, auto_pad, pads })
}

fn convolve(b: &mut Builder, n: &mut Call, both @ [x, weight]: [Value; 2]) -> Result {
    let geometry = geometry(b, n, image(b, x)?, image(b, weight)?)?;
    let (groups, extra) =
        (n.count("groups", 1)?, each(b, n, "output_padding", geometry.image.len(), 0)?);
    if !n.flag("transposed", n.name.contains("transpose"))? {
        return geometry.conv(b, both, groups);
    }
    let extra: Option<Vec<i64>> =
        extra.iter().map(|x| x.as_const().filter(|x| (0..1 << 31).contains(x))).collect();
    let extra = extra.ok_or_else(|| error!(Unsupported, "the output padding must be constant"))?;
    geometry.conv_transpose(b, both, groups, &extra, None)
}

fn pooling(b: &mut Builder, n: &mut Call, x: Value) -> Result<Geometry> {
    let window = each(b, n, "kernel_size", dimensions(n.name), 1)?;
    geometry(b, n, image(b, x)?, window)
}

fn average(b: &mut Builder, n: &mut Call, x: Value) -> Result {
    on_batch(b, x, dimensions(n.name), |b, x| {
        let geometry = pooling(b, n, x)?;
        let padding = geometry.pool_padding(n.flag("ceil_mode", false)?);
        let counted = match n.flag("count_include_pad", true)? {
            true => geometry.padding(),
            false => vec![(Size::ZERO, Size::ZERO); geometry.image.len()],
        };
        match n.float_if_given("divisor_override")? {
            Some(divisor) => {
                geometry.sums(b, x, &padding).and_then(|sums| b.binary_with(Div, sums, divisor))
            }
            None => geometry.average_pool(b, x, &padding, &counted),
        }
    })
}

fn adaptive(b: &mut Builder, x: Value, sizes: &[Size]) -> Result {
    on_batch(b, x, sizes.len(), |b, x| {
        if b.shape(x)[2..] == *sizes { Ok(x) } else { pool::adaptive_average(b, x, &steps(sizes)?) }
    })
}
