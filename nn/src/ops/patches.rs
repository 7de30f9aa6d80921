//! Rearranging the pixels of an image.

use tenfuse_ops::{overlap, pad, view};

use super::prelude::*;
use super::window::{ConvOptions, geometry, geometry_of};

fn window_sizes(window: &[usize], options: &ConvOptions) -> Result<Vec<Size>> {
    ensure!(!window.contains(&0), Model, "the window {window:?} is empty");
    ensure!(options.output_padding == 0.into(), Model, "it takes no output padding");
    Ok(window.iter().map(|&size| size.into()).collect())
}

functions! {
    /// The windows that a [`conv`](super::conv) would read, as `[batch, channels * taps, windows]`.
    unfold(x, window: &[usize], options: &ConvOptions) = {
        let geometry = geometry(x, window_sizes(window, options)?, options)?;
        build([x], |b, [x]| overlap::unfold(b, x, &geometry))
    };
    /// The transpose of [`unfold`]: it adds windows into an image of this size.
    fold(x, image: &[Size], window: &[usize], options: &ConvOptions) = build([x], |b, [x]| {
        let fits = !image.is_empty() && image.len() == window.len();
        ensure!(fits, Model, "the window {window:?} does not fit the image {image:?}");
        overlap::fold(b, x, &geometry_of(image.into(), window_sizes(window, options)?, options)?)
    });
}

/// Applies a function of `[batch, channels, height, width]` under any number of batch axes.
fn shuffled(
    b: &mut Builder,
    x: Value,
    factor: usize,
    shuffle: fn(&mut Builder, Value, &Size, bool) -> Result<Value>,
) -> Result<Value> {
    ensure!((1..=i32::MAX as usize).contains(&factor), Model, "the factor cannot be {factor}");
    let shape = b.shape(x).to_vec();
    let Some((batch, image)) = shape.split_last_chunk::<3>() else {
        bail!(Model, "the input must have channels, a height and a width")
    };
    let x = b.reshape(x, &[&[batch.iter().product()], &image[..]].concat())?;
    let y = shuffle(b, x, &factor.into(), true)
        .map_err(|error| error.at(format_args!("in squares of {factor} by {factor}")))?;
    let shape = [batch, &b.shape(y)[1..]].concat();
    b.reshape(y, &shape)
}

functions! {
    /// From `[.., channels * factor * factor, height, width]` to `[.., channels, height * factor, width *
    /// factor]`.
    pixel_shuffle(x, factor: usize) =
        build([x], |b, [x]| shuffled(b, x, factor, view::depth_to_space));
    /// The inverse of [`pixel_shuffle`].
    pixel_unshuffle(x, factor: usize) =
        build([x], |b, [x]| shuffled(b, x, factor, view::space_to_depth));
    /// Crops the last axes about their centres to these sizes. One that is too short is padded with
    /// zeros.
    center_crop(x, sizes: &[Size]) = build([x], |b, [x]| {
        let Some(first) = rank(b, x).checked_sub(sizes.len()) else {
            bail!(Model, "{sizes:?} has more sizes than there are axes")
        };
        (first..).zip(sizes).try_fold(x, |x, (axis, to)| {
            b.require(Condition::at_most(0, to), "a size is negative")?;
            pad::centre(b, x, axis, to, true)
        })
    });
}
