//! Folding windows back into an image: each of their elements is added to the pixel that it would have
//! been read from.

use crate::pad::pad_or_crop;
use crate::prelude::*;
use crate::window::Geometry;

/// The most shifted copies that are added along an axis, and the most that one is from the next.
const MOST_SHIFTS: usize = 16;

/// The windows of `[batch, channels, image..]`, as `[batch, channels * taps, places]`.
pub fn unfold(b: &mut Builder, x: Value, geometry: &Geometry) -> Result {
    let windows = geometry.windows(b, x, &geometry.padding(), Scalar::from_int(b.dtype(x), 0))?;
    let (shape, grid) = (b.shape(windows).to_vec(), 2..2 + geometry.image.len());
    let order = [vec![0, 1], geometry.window_axes(), grid.clone().collect()].concat();
    let (rows, windows) =
        (&shape[1] * geometry.window.iter().product::<Size>(), b.permute(windows, &order)?);
    b.reshape(windows, &[shape[0].clone(), rows, shape[grid].iter().product()])
}

/// From `[batch, channels * taps, places]` to `[batch, channels, image..]`.
pub fn fold(b: &mut Builder, x: Value, geometry: &Geometry) -> Result {
    let [batch, rows, places] = dimensions(b, x)?;
    let taps: Size = geometry.window.iter().product();
    b.require(Condition::at_most(1, &taps), "the block is empty")?;
    let pixels = numbered(b, &[&[Size::ONE, Size::ONE], &geometry.image[..]].concat())?;
    let pixels =
        geometry.windows(b, pixels, &geometry.padding(), Scalar::from_int(DType::I64, -1))?;
    let grid = b.shape(pixels)[2..][..geometry.image.len()].to_vec();
    let count: Size = grid.iter().product();
    b.require(Condition::equal(&places, count), "there is not one column for each window")?;
    b.require(Condition::equal(rows.modulo(&taps), 0), "the rows are not whole windows")?;
    let pixels = b.reshape(pixels, &[places.clone(), taps.clone()])?;
    let outer = [batch, rows.floor_div(&taps)];
    let x = b.reshape(x, &[&outer[..], &[taps, places]].concat())?;
    widened(b, x, |b, x| match runs(geometry) {
        Some(runs) if b.dtype(x) != DType::Bool => {
            let x = b.reshape(x, &[&outer[..], &geometry.window, &grid].concat())?;
            shifted_sums(b, x, geometry, &runs)
        }
        _ => scattered_sums(b, x, geometry, pixels),
    })
}

/// For each axis, the first tap and the length of each *run*: taps that land side by side within
/// one stride. There are none unless they are few and fixed.
fn runs(geometry: &Geometry) -> Option<Vec<Vec<(usize, usize)>>> {
    let along = |((window, &stride), &dilation): ((&Size, &usize), &usize)| {
        let (taps, len) = (window.as_usize()?, if dilation == 1 { stride } else { 1 });
        let pays = stride <= taps && taps.div_ceil(len).max(dilation) <= MOST_SHIFTS;
        pays.then(|| (0..taps).step_by(len).map(|tap| (tap, len.min(taps - tap))).collect())
    };
    geometry.window.iter().zip(&geometry.strides).zip(&geometry.dilations).map(along).collect()
}

/// Takes `[batch, channels, taps.., places..]`. Along each axis, adding the runs turns the taps into
/// the pixels within a stride, and the places into strides.
fn shifted_sums(
    b: &mut Builder,
    mut x: Value,
    geometry: &Geometry,
    runs: &[Vec<(usize, usize)>],
) -> Result {
    let (count, zero) = (runs.len(), b.number(x, 0.0));
    for (axis, runs) in runs.iter().enumerate() {
        let (stride, dilation) = (geometry.strides[axis], geometry.dilations[axis]);
        let farthest = runs.last().map_or(0, |(tap, _)| tap * dilation / stride);
        let terms = runs.iter().map(|&(tap, len)| {
            let (strides, within) = (tap * dilation / stride, tap * dilation % stride);
            let mut padding = vec![Edges::default(); rank(b, x)];
            padding[2 + axis] = (within.into(), (stride - within - len).into());
            padding[2 + count + axis] = (strides.into(), (farthest - strides).into());
            let run = b.slice(x, 2 + axis, Span::new(tap, len))?;
            pad_or_crop(b, run, zero, &padding)
        });
        let terms: Vec<Value> = terms.collect::<Result<_>>()?;
        x = combined(b, Add, &terms)?;
    }
    let (mut order, mut shape) = (vec![0, 1], b.shape(x)[..2].to_vec());
    let mut padding = vec![Edges::default(); 2];
    for (axis, (before, _)) in geometry.padding().into_iter().enumerate() {
        let len = &b.shape(x)[2 + count + axis] * geometry.strides[axis];
        order.extend([2 + count + axis, 2 + axis]);
        padding.push((-&before, &geometry.image[axis] + before - &len));
        shape.push(len);
    }
    let x = b.permute(x, &order)?;
    let x = b.reshape(x, &shape)?;
    let x = pad_or_crop(b, x, zero, &padding)?;
    b.reshape(x, &[&shape[..2], &geometry.image].concat())
}

/// Takes `[batch, channels, taps, places]`, and the pixel of each place and tap, or -1 in the padding.
fn scattered_sums(b: &mut Builder, x: Value, geometry: &Geometry, pixels: Value) -> Result {
    let (layout, count): (_, Size) = (b.shape(x).to_vec(), geometry.image.iter().product());
    let pixels = b.transpose(pixels)?;
    let pixels = b.broadcast_to(pixels, &layout)?;
    // The padding's share goes to one spare pixel, the last.
    let empty = zeros(b, b.dtype(x), &[&layout[..2], &[&count + 1]].concat())?;
    let lookups = vec![Lookup::Along(0), Lookup::Along(1), Lookup::Indexed];
    let sums = b.add(Op::Scatter(lookups, Some(ReduceOp::Sum)), &[empty, x, pixels])?;
    let sums = b.slice(sums, 2, Span::new(0, count))?;
    b.reshape(sums, &[&layout[..2], &geometry.image].concat())
}
