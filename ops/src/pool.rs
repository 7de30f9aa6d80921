//! Pooling.

use crate::index::Places;
use crate::prelude::*;
use crate::reduce::position_where;
use crate::window::{Geometry, Padding};

impl Geometry {
    /// The maximum of each window, and its row-major position in `x`.
    pub fn max_pool(&self, b: &mut Builder, x: Value, padding: &Padding) -> Result<[Value; 2]> {
        let (axes, shape) = (self.window_axes(), b.shape(x).to_vec());
        let windows = self.windows(b, x, padding, ReduceOp::Max.identity(b.dtype(x)))?;
        let max = b.composite(Composite::FirstMax(axes.clone()), &[windows])?;
        let positions = numbered(b, &shape)?;
        let positions = self.windows(b, positions, padding, ReduceOp::Min.identity(DType::I64))?;
        let first = position_where(b, [windows, max, positions], ReduceOp::Min, &axes)?;
        Ok([without_axes(b, max, &axes)?, without_axes(b, first, &axes)?])
    }

    /// The mean of each window. Of the `padding`, only the `counted` part counts as elements.
    pub fn average_pool(
        &self,
        b: &mut Builder,
        x: Value,
        padding: &Padding,
        counted: &Padding,
    ) -> Result {
        widened(b, x, |b, x| {
            let sums = self.sums(b, x, padding)?;
            let counts = if counted == padding {
                b.size_value(&self.window.iter().product(), b.dtype(x))?
            } else {
                let (mut shape, mut rest) = (vec![Size::ONE; 2], Padding::new());
                for (axis, (before, after)) in counted.iter().enumerate() {
                    shape.push(&self.image[axis] + before + after);
                    rest.push((&padding[axis].0 - before, &padding[axis].1 - after));
                }
                let ones = b.full(&shape, Scalar::from_int(b.dtype(x), 1))?;
                self.sums(b, ones, &rest)?
            };
            formula(b, [sums], |[sums]| sums / counts)
        })
    }

    /// The size of the image that pooling made this one from, if no window overhung it.
    pub fn unpooled(&self) -> impl Iterator<Item = Size> {
        self.pads.iter().enumerate().map(|(axis, (before, after))| {
            (&self.image[axis] - 1) * self.strides[axis] + self.span(axis) - before - after
        })
    }
}

/// Converts row-major positions to those in which the image's axes count in reverse order.
pub fn by_columns(b: &mut Builder, positions: Value, image: &[Size]) -> Result {
    let count = |sizes: &[Size]| sizes.iter().product::<Size>();
    formula(b, [positions], |[at]| {
        image.iter().enumerate().fold(at - at % &count(image), |sum, (axis, size)| {
            sum + at / &count(&image[axis + 1..]) % size * &count(&image[..axis])
        })
    })
}

/// Zeros of this shape, with each element of `x` at the row-major position that its index gives.
pub fn max_unpool(b: &mut Builder, x: Value, indices: Value, shape: &[Size]) -> Result {
    let (indices, empty) =
        (as_indices(b, indices)?, zeros(b, b.dtype(x), &[shape.iter().product()])?);
    let flat = Places::flat(indices).scatter(b, [empty, x], None)?;
    b.reshape(flat, shape)
}

/// Converts row-major positions to those within one channel's image.
pub fn within_image(b: &mut Builder, positions: Value, image: &[Size]) -> Result {
    formula(b, [positions], |[at]| at % &image.iter().product::<Size>())
}

/// As [`max_unpool`], for indices that count within each channel's `image`.
pub fn max_unpool_images(b: &mut Builder, x: Value, indices: Value, image: &[Size]) -> Result {
    let shape = b.shape(x).to_vec();
    let rows = |sizes: &[Size]| [&shape[..2], &[sizes.iter().product()]].concat();
    let indices = b.conform(indices, &shape, "there is not one index for each element")?;
    let indices = as_indices(b, indices)?;
    let indices = never_from_end(b, indices)?;
    let [x, indices] = [x, indices].map(|x| b.reshape(x, &rows(&shape[2..])));
    let (x, indices) = (x?, indices?);
    let empty = zeros(b, b.dtype(x), &rows(image))?;
    let filled = Places::along(b, empty, 2, indices)?.scatter(b, [empty, x], None)?;
    b.reshape(filled, &[&shape[..2], image].concat())
}

/// The means of windows that cover the image evenly, so that it comes to have these sizes.
pub fn adaptive_average(b: &mut Builder, x: Value, sizes: &[usize]) -> Result {
    for size in &b.shape(x).to_vec()[2..] {
        b.require(Condition::at_most(1, size), "the image is empty")?;
    }
    if sizes.iter().all(|&size| size == 1) {
        return b.mean(x, &Vec::from_iter(2..rank(b, x)));
    }
    widened(b, x, |b, x| {
        (2..).zip(sizes).try_fold(x, |x, (axis, &to)| adapt(b, x, axis, &to.into()))
    })
}

fn adapt(b: &mut Builder, x: Value, axis: usize, to: &Size) -> Result {
    let (from, dtype, count) = (&b.shape(x)[axis].clone(), b.dtype(x), rank(b, x) + 1);
    let (windows, positions) = (iota(b, to)?, iota(b, from)?);
    let [windows, positions] =
        [(windows, axis), (positions, axis + 1)].map(|(x, at)| b.along(x, at, count));
    let operands = [with_axis(b, x, axis)?, windows?, positions?];
    let means = formula(b, operands, |[x, window, at]| {
        let (start, end) = (window * from / to, ((window + 1.0) * from + &(to - 1)) / to);
        let inside = x.like(0.0).unless(at.at_least(start) & at.below(end), x);
        inside.reduce(ReduceOp::Sum, &[axis + 1]) / (end - start).cast(dtype)
    })?;
    without_axes(b, means, &[axis + 1])
}

/// As [`adaptive_average`] for maxima, and the row-major position of each within its channel's image.
pub fn adaptive_max(b: &mut Builder, mut x: Value, sizes: &[usize]) -> Result<[Value; 2]> {
    let shape = b.shape(x).to_vec();
    let positions = numbered(b, &shape[2..])?;
    let mut positions = b.broadcast_to(positions, &shape)?;
    // The last axis goes first, so that the first of equal elements in row-major order wins.
    for (axis, &to) in (2..shape.len()).zip(sizes).rev() {
        let (from, to) = (&shape[axis], &Size::from(to));
        b.require(Condition::at_most(1, from), "the image is empty")?;
        // A window that is shorter than the longest repeats its last element.
        let windows = [to.clone(), from.ceil_div(to) + 1];
        let both = [b.positions(&windows, 0)?, b.positions(&windows, 1)?];
        let taps = formula(b, both, |[window, at]| {
            (window * from / to + at).min(((window + 1.0) * from - 1.0) / to)
        })?;
        let (values, places) = (b.take(x, taps, axis)?, b.take(positions, taps, axis)?);
        let best = crate::reduce::position_of(b, values, ReduceOp::Max, axis + 1, false)?;
        let best = crate::index::Places::along(b, values, axis + 1, best)?;
        let [values, places] = [values, places]
            .map(|x| best.gather(b, x).and_then(|x| without_axes(b, x, &[axis + 1])));
        (x, positions) = (values?, places?);
    }
    Ok([x, positions])
}
