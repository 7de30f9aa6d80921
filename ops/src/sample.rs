//! Reading an image between its pixels, at coordinates that depend on data.

use tenfuse_ir::BinaryOp::Max;

use crate::prelude::*;
use crate::resize::Mode;
use crate::window::Geometry;

/// Each axis multiplies the number of neighbours.
const MOST_NEIGHBOURS: usize = 4096;

/// What lies beyond an image.
#[derive(Clone, Copy, PartialEq)]
pub enum Outside {
    /// Zeros.
    Zeros,
    /// The nearest pixel.
    Border,
    /// The image, mirrored this far beyond the centres of its outermost pixels.
    Mirror(f64),
}

/// The index of the pixel that stands at a whole coordinate.
fn pixel<'f>(mut at: Term<'f>, size: &Size, outside: Outside) -> Term<'f> {
    let last = &(size - 1);
    if let Outside::Mirror(margin) = outside {
        let extent = at.like(last) + 2.0 * margin;
        let phase = (at + margin).map(Abs) % (extent * 2.0).max(1.0);
        at = extent - (phase - extent).map(Abs) - margin;
    }
    at.cast(DType::I64).max(0.0).min(last)
}

/// The weighted neighbours of points in the last axes of `x`, whose sum interpolates it. The points
/// have `shape`, to which their coordinates broadcast, and `leading` looks up the other axes.
fn neighbours(
    b: &mut Builder,
    x: Value,
    (leading, indices): (&[Lookup], &[Value]),
    (coordinates, shape): (&[Value], &[Size]),
    (mode, outside): (Mode, Outside),
) -> Result<Vec<Value>> {
    let offsets = mode.offsets();
    let count = offsets.len().saturating_pow(coordinates.len() as u32);
    ensure!(count <= MOST_NEIGHBOURS, Unsupported, "there are too many axes to interpolate");
    let (dtype, image) = (b.dtype(x), b.shape(x)[leading.len()..].to_vec());
    let lookups = [leading, &vec![Lookup::Indexed; image.len()]].concat();
    let mut corners = vec![(indices.to_vec(), Vec::new(), Vec::new())];
    for (&at, size) in coordinates.iter().zip(&image) {
        let base = b.unary(if mode == Mode::Nearest { Round } else { Floor }, at)?;
        let mut more = Vec::new();
        for &offset in offsets {
            let whole = b.binary_with(Add, base, offset)?;
            let index = formula(b, [whole], |[whole]| pixel(whole, size, outside))?;
            let weight = formula(b, [at, whole], |[at, whole]| {
                // With neither `abs` nor `max`, the slope at a pixel's centre is that towards the next.
                let distance = if offset > 0.0 { whole - at } else { at - whole };
                if mode == Mode::Linear { 1.0 - distance } else { mode.weight(distance, -0.75) }
                    .cast(dtype)
            })?;
            let beyond = formula(b, [whole], |[whole]| whole.below(0.0) | whole.at_least(size))?;
            for (mut indices, mut weights, mut voids) in corners.iter().cloned() {
                indices.push(index);
                weights.extend((mode != Mode::Nearest).then_some(weight));
                voids.extend((outside == Outside::Zeros).then_some(beyond));
                more.push((indices, weights, voids));
            }
        }
        corners = more;
    }
    let terms = corners.into_iter().map(|(indices, weights, voids)| {
        let mut operands = vec![x];
        for index in indices {
            operands.push(b.broadcast_to(index, shape)?);
        }
        let picked = b.add(Op::Gather(lookups.clone()), &operands)?;
        let term = weights.into_iter().try_fold(picked, |x, weight| b.binary(Mul, x, weight))?;
        let zero = b.number(x, 0.0);
        voids.into_iter().try_fold(term, |term, void| b.select(void, zero, term))
    });
    terms.collect()
}

/// The element at a fixed position along an axis, which remains with size 1.
fn entry(b: &mut Builder, x: Value, axis: usize, position: usize) -> Result {
    b.slice(x, axis, Span::new(position, 1))
}

/// Reads `[batch, channels, image..]` at the points of a `[batch, points.., axes]` grid. Coordinates run
/// from -1 to 1, which are the centres of the outermost pixels if `aligned`, and the last axis comes first.
pub fn grid_sample(
    b: &mut Builder,
    [x, grid]: [Value; 2],
    mode: Mode,
    outside: Outside,
    aligned: bool,
) -> Result {
    let (source, last) = (b.shape(x).to_vec(), rank(b, x).saturating_sub(1));
    ensure!(last > 1 && rank(b, grid) == last + 1, Model, "the grid does not fit {}", b[x].ty);
    let points = b.shape(grid)[1..last].to_vec();
    let expected = [&source[..1], &points, &[(last - 1).into()]].concat();
    let grid = b.conform(grid, &expected, "the grid does not fit the image")?;
    let grid = b.cast(grid, b.dtype(grid).computed())?;
    let mut coordinates = Vec::new();
    for (position, size) in source[2..].iter().rev().enumerate().rev() {
        let at = entry(b, grid, last, position)?;
        let at = b.reshape(at, &[&source[..1], &[Size::ONE], &points].concat())?;
        coordinates.push(formula(b, [at], |[at]| {
            let at = match aligned {
                true => (at + 1.0) / 2.0 * &(size - 1),
                false => ((at + 1.0) * size - 1.0) / 2.0,
            };
            // Further out every neighbour is the border, and an infinity would spoil the weights.
            if outside == Outside::Border { at.max(-2.0).min(&(size + 1)) } else { at }
        })?);
    }
    let (dtype, shape) = (b.dtype(x), [&source[..2], &points].concat());
    let exact = dtype.is_float() || mode == Mode::Nearest;
    ensure!(exact, Unsupported, "{dtype} cannot be interpolated");
    widened(b, x, |b, x| {
        let leading = [Lookup::Along(0), Lookup::Along(1)];
        let terms = neighbours(b, x, (&leading, &[]), (&coordinates, &shape), (mode, outside))?;
        combined(b, Add, &terms)
    })
}

/// The grid for images of these `[batch, channels, image..]` sizes, under each sample's affine map.
pub fn affine_grid(b: &mut Builder, theta: Value, sizes: &[Size], aligned: bool) -> Result {
    let [batch, _, image @ ..] = sizes else { bail!(Model, "the size has too few entries") };
    let count = image.len();
    let expected = [batch.clone(), count.into(), (count + 1).into()];
    let theta = b.conform(theta, &expected, "theta does not fit the size")?;
    widened(b, theta, |b, theta| {
        let dtype = b.dtype(theta);
        let layout = [&sizes[..1], &vec![Size::ONE; count], &[count.into()]].concat();
        let column =
            |b: &mut Builder, at| entry(b, theta, 2, at).and_then(|x| b.reshape(x, &layout));
        // The outer axes come first, so that only the last sum is as large as the grid.
        let mut grid = column(b, count)?;
        for (axis, size) in image.iter().enumerate() {
            let positions = b.add(Op::Iota(size.clone()), &[])?;
            let operands =
                [grid, column(b, count - 1 - axis)?, b.along(positions, axis + 1, count + 2)?];
            grid = formula(b, operands, |[grid, factor, positions]| {
                let coordinates = match aligned {
                    true => (positions * 2.0 + 1.0 - size).cast(dtype) / &(size - 1).maximum(1),
                    false => (positions.cast(dtype) * 2.0 + 1.0) / size - 1.0,
                };
                grid + factor * coordinates
            })?;
        }
        Ok(grid)
    })
}

/// A way to pool regions of an image into bins, each from a grid of interpolated samples.
pub struct RoiAlign {
    /// The rows and the columns of bins.
    pub bins: [usize; 2],
    /// The factor from the regions' coordinates to the image's.
    pub scale: f64,
    /// The samples along each side of a bin. By default there is one for each pixel.
    pub ratio: Option<usize>,
    /// Whether whole coordinates are the edges of pixels, and not their centres.
    pub centred: bool,
    /// Whether a bin is the mean of its samples, and not their maximum.
    pub is_mean: bool,
}

/// Pools the `[count, 4]` regions, each of the image of `x` that `owners` gives.
///
/// The samples lie along `[region, channel, row, column, row in bin, column in bin]`. Every bin has
/// room for as many as the fullest, and masks the rest.
pub fn roi_align(b: &mut Builder, [x, regions, owners]: [Value; 3], how: &RoiAlign) -> Result {
    let &RoiAlign { bins, scale, ratio, centred, is_mean } = how;
    let ([_, channels, height, width], [count]) = (dimensions(b, x)?, dimensions(b, owners)?);
    let regions = b.conform(regions, &[count.clone(), 4.into()], "the regions are not boxes")?;
    let wide = b.dtype(x).computed();
    let corners =
        formula(b, [regions], |[x]| x.cast(wide) * scale - if centred { 0.5 } else { 0.0 })?;

    let mut shape = vec![count, channels, bins[0].into(), bins[1].into()];
    let (mut coordinates, mut voids, mut spares, mut counts) = (vec![], vec![], vec![], vec![]);
    for (axis, size) in [height, width].iter().enumerate() {
        let (start, end) = (entry(b, corners, 1, 1 - axis)?, entry(b, corners, 1, 3 - axis)?);
        let (start, end) = (b.along(start, 0, 6)?, b.along(end, 0, 6)?);
        let bin = formula(b, [start, end], |[start, end]| {
            (if centred { end - start } else { (end - start).max(1.0) }) / bins[axis] as f64
        })?;
        let (samples, most) = match ratio {
            Some(ratio) => (b.number(bin, ratio as f64), ratio.into()),
            None => {
                let samples = formula(b, [bin], |[bin]| bin.map(Ceil).max(0.0))?;
                let most = formula(b, [samples], |[samples]| {
                    samples.cast(DType::I64).reduce(ReduceOp::Max, &[0]).max(1.0)
                })?;
                (samples, b.measure(most)?.remove(0))
            }
        };
        let mut steps = |len: &Size, axis| {
            let steps = b.add(Op::Iota(len.clone()), &[])?;
            let steps = b.cast(steps, wide)?;
            b.along(steps, axis, 6)
        };
        let (outer, inner) = (steps(&shape[2 + axis], 2 + axis)?, steps(&most, 4 + axis)?);
        let at = formula(b, [start, bin, samples, outer, inner], |[start, bin, samples, i, j]| {
            start + i * bin + (j + 0.5) * bin / samples.max(1.0)
        })?;
        coordinates.push(formula(b, [at], |[at]| at.max(0.0).min(&(size - 1)))?);
        voids.push(formula(b, [at], |[at]| at.below(-1.0) | at.above(size))?);
        spares.push(formula(b, [inner, samples], |[inner, samples]| inner.at_least(samples))?);
        counts.push(samples);
        shape.push(most);
    }
    let owners = as_indices(b, owners)?;
    let owners = b.along(owners, 0, 6)?;
    let pooled = widened(b, x, |b, x| {
        let (leading, how) = ([Lookup::Indexed, Lookup::Along(1)], (Mode::Linear, Outside::Border));
        let terms = neighbours(b, x, (&leading, &[owners]), (&coordinates, &shape), how)?;
        let samples = combined(b, if is_mean { Add } else { Max }, &terms)?;
        let operands = [samples, voids[0], voids[1], spares[0], spares[1], counts[0], counts[1]];
        formula(b, operands, |[samples, above, beside, spare_row, spare_column, rows, columns]| {
            // Each axis is masked by itself, so that a target can pass over a whole spare row.
            let samples = samples.unless(above | beside, 0.0);
            let masked = |fill: f64| samples.unless(spare_column, fill).unless(spare_row, fill);
            let pooled = match is_mean {
                true => masked(0.0).reduce(ReduceOp::Sum, &[4, 5]) / (rows * columns),
                false => masked(f64::NEG_INFINITY).reduce(ReduceOp::Max, &[4, 5]),
            };
            pooled.unless((rows * columns).equals(0.0), 0.0)
        })
    })?;
    without_axes(b, pooled, &[4, 5])
}

/// A convolution whose taps are moved by `offsets` and weighed by `mask`. The channels form `sets` that
/// each have offsets of their own.
///
/// The samples lie along `[batch, set, channel, element of the window, position..]`.
pub fn deform_conv(
    b: &mut Builder,
    [x, weights, offsets]: [Value; 3],
    mask: Option<Value>,
    geometry: &Geometry,
    [groups, sets]: [usize; 2],
) -> Result {
    let (source, filters) = (b.shape(x).to_vec(), b.shape(weights).to_vec());
    let (batch, channels, count) = (&source[0], &source[1], geometry.image.len());
    for condition in [
        Condition::equal(channels, &filters[1] * groups),
        Condition::equal(channels.modulo(sets), 0),
        Condition::equal(filters[0].modulo(groups), 0),
    ] {
        b.require(condition, "the channels do not fit the groups")?;
    }
    let (padding, taps) = (geometry.padding(), geometry.window.iter().product::<Size>());
    let places = geometry.room(&padding).into_iter().zip(&geometry.strides);
    let places: Vec<Size> = places.map(|(room, &stride)| room.floor_div(stride) + 1).collect();
    let over_places = |first: &[Size]| [first, &places].concat();
    let split = |b: &mut Builder, x, per_tap: usize| {
        let flat = over_places(&[batch.clone(), &taps * sets * per_tap]);
        let x = b.conform(x, &flat, "the offsets or the mask do not fit the result")?;
        let x = b.cast(x, b.dtype(x).computed())?;
        let first = [batch.clone(), sets.into(), taps.clone(), per_tap.into()];
        let x = b.reshape(x, &over_places(&first))?;
        b.permute(x, &[0, 1, 3, 2].into_iter().chain(4..4 + count).collect::<Vec<_>>())
    };
    let (offsets, wide) = (split(b, offsets, count)?, b.dtype(x).computed());
    let mut coordinates = Vec::new();
    for (axis, (before, _)) in padding.iter().enumerate() {
        let tap = b.positions(&geometry.window, axis)?;
        let (tap, place) = (b.along(tap, 0, count + 1)?, b.positions(&places, axis)?);
        let (stride, dilation) = (geometry.strides[axis] as f64, geometry.dilations[axis] as f64);
        let offset = entry(b, offsets, 2, axis)?;
        coordinates.push(formula(b, [tap, place, offset], |[tap, place, offset]| {
            (place * stride + tap * dilation - before).cast(wide) + offset
        })?);
    }
    let first = [batch.clone(), sets.into(), channels.floor_div(sets)];
    widened(b, x, |b, x| {
        let x = b.reshape(x, &[&first, &source[2..]].concat())?;
        let shape = over_places(&[&first[..], std::slice::from_ref(&taps)].concat());
        let (leading, how) = ([0, 1, 2].map(Lookup::Along), (Mode::Linear, Outside::Zeros));
        let terms = neighbours(b, x, (&leading, &[]), (&coordinates, &shape), how)?;
        let mut samples = combined(b, Add, &terms)?;
        if let Some(mask) = mask {
            let mask = split(b, mask, 1)?;
            samples = b.binary(Mul, samples, mask)?;
        }
        let depth = &filters[1] * &taps;
        let columns = [batch.clone(), groups.into(), depth.clone(), places.iter().product()];
        let (columns, weights) = (b.reshape(samples, &columns)?, b.cast(weights, wide)?);
        let rows = b.reshape(weights, &[groups.into(), filters[0].floor_div(groups), depth])?;
        let product = b.matmul(rows, columns)?;
        b.reshape(product, &over_places(&[batch.clone(), filters[0].clone()]))
    })
}

/// The maxima of the bins of `[count, 5]` regions, each an image of `x` and two corners.
///
/// Every bin is read at as many pixels as the largest has. A smaller one repeats its last.
pub fn max_roi_pool(
    b: &mut Builder,
    [x, regions]: [Value; 2],
    bins: [usize; 2],
    scale: f64,
) -> Result {
    let ([_, channels, height, width], [count, _]) = (dimensions(b, x)?, dimensions(b, regions)?);
    let regions = b.conform(regions, &[count.clone(), 5.into()], "the regions are not boxes")?;
    let wide = b.dtype(x).computed();
    let column = |b: &mut Builder, at| entry(b, regions, 1, at).and_then(|x| b.along(x, 0, 6));
    let owners = column(b, 0)?;
    let mut indices = vec![b.cast(owners, DType::I64)?];
    let (mut shape, mut spans) = (vec![count, channels, bins[0].into(), bins[1].into()], vec![]);
    for (axis, size) in [height, width].iter().enumerate() {
        let bin = b.add(Op::Iota(bins[axis].into()), &[])?;
        let operands = [column(b, 2 - axis)?, column(b, 4 - axis)?, b.along(bin, 2 + axis, 6)?];
        let [start, end] = [(0.0, Floor), (1.0, Ceil)].map(|(edge, round)| {
            formula(b, operands, |[low, high, bin]| {
                // Halves round away from zero.
                let [low, high] = [low, high].map(|corner| {
                    let at = corner.cast(wide) * scale;
                    (at + 0.5).map(Floor).unless(at.below(0.0), (at - 0.5).map(Ceil))
                });
                let step = (high - low + 1.0).max(1.0) / bins[axis] as f64;
                let offset = ((bin.cast(wide) + edge) * step).map(round);
                (low + offset).cast(DType::I64).max(0.0).min(size)
            })
        });
        let (start, end) = (start?, end?);
        spans.push(formula(b, [start, end], |[start, end]| end - start)?);
        let most =
            formula(b, [spans[axis]], |[x]| x.reduce(ReduceOp::Max, &[0, 2 + axis]).max(1.0))?;
        shape.push(b.measure(most)?.remove(0));
        let step = b.add(Op::Iota(shape[4 + axis].clone()), &[])?;
        let step = b.along(step, 4 + axis, 6)?;
        indices.push(formula(b, [start, end, step], |[start, end, step]| {
            (start + step).min(end - 1.0).max(0.0)
        })?);
    }
    let indices = indices.into_iter().map(|index| b.broadcast_to(index, &shape));
    let operands: Vec<Value> = [Ok(x)].into_iter().chain(indices).collect::<Result<_>>()?;
    let lookups = vec![Lookup::Indexed, Lookup::Along(1), Lookup::Indexed, Lookup::Indexed];
    let pixels = b.add(Op::Gather(lookups), &operands)?;
    let pooled = formula(b, [pixels, spans[0], spans[1]], |[pixels, rows, columns]| {
        pixels.reduce(ReduceOp::Max, &[4, 5]).unless(rows.min(columns).at_most(0.0), 0.0)
    })?;
    without_axes(b, pooled, &[4, 5])
}
