//! Transposed convolution, which is also the gradient of a convolution's image.

use tenfuse_ir::graph::ConvSpec;

use crate::pad::crop;
use crate::prelude::*;
use crate::window::{Geometry, Padding, pad_image};

/// The most convolutions that one is split into.
const MOST_PHASES: usize = 16;
/// The most shifted windows that are added up for one result.
const MOST_OVERLAPS: usize = 27;
/// Up to this many phases, a depthwise filter takes less to multiply zeros than to interleave them.
const CHEAP_ZEROS: usize = 4;
/// Phases with no more outputs than this would leave most of a vector idle.
const FEW_OUTPUTS: i64 = 4;

impl Geometry {
    /// A transposed convolution, whose result grows by `extra` at the end of each axis. A `wanted`
    /// size decides the padding.
    pub fn conv_transpose(
        &self,
        b: &mut Builder,
        operands: [Value; 2],
        groups: usize,
        extra: &[i64],
        wanted: Option<&[i64]>,
    ) -> Result {
        let spans = self.axes().map(|axis| {
            let (size, stride) = (&self.image[axis], self.strides[axis]);
            let full = (size - 1) * stride + self.span(axis) + extra[axis];
            let (before, after) = match wanted {
                // A shape that is larger than the full result grows at the end.
                Some(wanted) => {
                    let spare = &full - wanted[axis];
                    let before = self.halves(spare.clone()).0.maximum(0);
                    (before.clone(), spare - before)
                }
                None if self.is_same() => self.halves(&full - size * stride),
                None => self.pads[axis].clone(),
            };
            Span::new(&before, full - &before - after)
        });
        self.transposed(b, operands, groups, &spans.collect::<Vec<_>>())
    }

    /// Adds `[channels, outputs / groups, window..]` times each element of `x` to the result, at its
    /// position times the stride. Gives these spans of that, with zeros wherever nothing is added.
    pub fn transposed(
        &self,
        b: &mut Builder,
        [x, weights]: [Value; 2],
        groups: usize,
        spans: &[Span],
    ) -> Result {
        let filter = b.shape(weights).to_vec();
        let divisible = Condition::equal(filter[0].modulo(groups), 0);
        b.require(divisible, "the input channels leave a remainder over the groups")?;
        let window: Option<Vec<usize>> = self.window.iter().map(Size::as_usize).collect();
        let phases = self.strides.iter().try_fold(1, |count: usize, &by| count.checked_mul(by));
        let is_regular = self.strides.iter().any(|&stride| stride > 1)
            && self.dilations.iter().all(|&dilation| dilation == 1)
            && spans.iter().all(|span| span.start.is_nonnegative());
        let Some(window) = window.filter(|window| is_regular && window.iter().any(|&n| n > 1))
        else {
            return self.by_spreading(b, [x, weights], groups, spans);
        };
        let axes = || window.iter().zip(&self.strides);
        let has_few_phases = |most| phases.is_some_and(|count| count <= most);
        let has_phases = axes().all(|(size, stride)| size >= stride) && has_few_phases(MOST_PHASES);
        let overlaps = axes().map(|(size, &stride)| size.div_ceil(stride));
        let has_overlaps = overlaps.fold(1, usize::saturating_mul) <= MOST_OVERLAPS
            && window.iter().all(|&size| size > 0);
        if self.divides(&window) {
            self.by_phases(b, [x, weights], groups, &window, spans)
        } else if groups > 1 && filter[0] == groups as i64 && has_few_phases(CHEAP_ZEROS) {
            self.by_spreading(b, [x, weights], groups, spans)
        } else if has_overlaps && (!has_phases || filter[1].at_most(FEW_OUTPUTS)) {
            self.by_overlapping(b, [x, weights], groups, &window, spans)
        } else if has_phases {
            self.by_phases(b, [x, weights], groups, &window, spans)
        } else {
            self.by_spreading(b, [x, weights], groups, spans)
        }
    }

    fn unstrided(&self, b: &mut Builder, both: [Value; 2], pads: Padding, groups: usize) -> Result {
        let (strides, dilations) = (vec![1; pads.len()], self.dilations.clone());
        b.add(Op::Conv(ConvSpec::new(pads, strides, dilations, groups)), &both)
    }

    fn divides(&self, window: &[usize]) -> bool {
        let mut axes = window.iter().zip(&self.strides);
        axes.all(|(size, &stride)| *size > 0 && size.is_multiple_of(stride))
    }

    /// A convolution, by the mirrored weights, of the image with zeros between its elements.
    fn by_spreading(
        &self,
        b: &mut Builder,
        [x, weights]: [Value; 2],
        groups: usize,
        spans: &[Span],
    ) -> Result {
        let (rank, zero) = (spans.len(), Scalar::from_int(b.dtype(x), 0));
        let edges = spans.iter().enumerate().map(|(axis, Span { start, len, .. })| {
            let spread = &b.shape(x)[axis + 2] * self.strides[axis];
            (self.span(axis) - 1 - start, start + len - spread)
        });
        let edges: Padding = edges.collect();
        let weights = mirrored(b, weights, groups)?;
        let convolve = |b: &mut _, x, padding| self.unstrided(b, [x, weights], padding, groups);
        // A window of one element mixes no positions, so the zeros can go in afterwards.
        if self.window.iter().all(|size| *size == 1) {
            let y = convolve(b, x, vec![Default::default(); rank])?;
            let y = spread(b, y, &self.strides)?;
            return pad_image(b, y, &edges, zero);
        }
        let x = spread(b, x, &self.strides)?;
        let x = crop(b, x, &[&vec![Edges::default(); 2], &edges[..]].concat())?;
        convolve(b, x, edges.iter().map(|(a, b)| (a.maximum(0), b.maximum(0))).collect())
    }

    /// Multiplies each element of the image by the whole window, as channels of a pointwise
    /// convolution, and adds the windows up where they overlap. No zeros are multiplied.
    fn by_overlapping(
        &self,
        b: &mut Builder,
        [x, weights]: [Value; 2],
        groups: usize,
        window: &[usize],
        spans: &[Span],
    ) -> Result {
        let (rank, filter, image) = (spans.len(), b.shape(weights).to_vec(), b.shape(x).to_vec());
        let mut flat = vec![Size::ONE; 2 + rank];
        (flat[0], flat[1]) = (filter[0].clone(), filter[1..].iter().product());
        let weights = b.reshape(weights, &flat)?;
        let weights = mirrored(b, weights, groups)?;
        let y = self.unstrided(b, [x, weights], vec![Default::default(); rank], groups)?;

        // From `[batch, outputs, window.., image..]`, each axis of the window shrinks to a stride.
        let mut joined = vec![image[0].clone(), &filter[1] * groups];
        let mut y = b.reshape(y, &[&joined, &filter[2..], &image[2..]].concat())?;
        let (zero, mut edges) = (b.number(y, 0.0), Padding::new());
        for (axis, (&size, &stride)) in window.iter().zip(&self.strides).enumerate() {
            let (count, mut sum) = (size.div_ceil(stride), None);
            for shift in 0..count {
                let len = stride.min(size - shift * stride);
                let part = b.slice(y, 2 + axis, Span::new(shift * stride, len))?;
                let mut padding = vec![Edges::default(); 2 + 2 * rank];
                padding[2 + axis].1 = (stride - len).into();
                padding[2 + rank + axis] = (shift.into(), (count - 1 - shift).into());
                let part = b.add(Op::Pad(padding), &[part, zero])?;
                sum = Some(sum.map_or(Ok(part), |sum| b.binary(BinaryOp::Add, sum, part))?);
            }
            y = sum.unwrap_or(y);
            let (length, Span { start, len, .. }) =
                ((&image[2 + axis] + (count - 1)) * stride, &spans[axis]);
            edges.push((Size::ZERO - start, start + len - &length));
            joined.push(length);
        }
        let pairs = (0..rank).flat_map(|axis| [2 + rank + axis, 2 + axis]);
        let y = b.permute(y, &[0, 1].into_iter().chain(pairs).collect::<Vec<_>>())?;
        let y = b.reshape(y, &joined)?;
        pad_image(b, y, &edges, Scalar::from_int(b.dtype(x), 0))
    }

    /// The positions with one remainder over the stride see only every `stride`th weight. So each
    /// such *phase* is a small convolution of the image as it is, and no zeros are multiplied. The
    /// phases are computed as channels, and then interleaved.
    fn by_phases(
        &self,
        b: &mut Builder,
        [x, weights]: [Value; 2],
        groups: usize,
        window: &[usize],
        spans: &[Span],
    ) -> Result {
        let (rank, outputs) = (spans.len(), b.shape(weights)[1].clone());
        let strides: Vec<Size> = self.strides.iter().map(|&stride| stride.into()).collect();
        // Whole strides before a span's start are not computed, as far as padding can skip them.
        let (mut edges, mut wanted) = (Padding::new(), Vec::new());
        for (axis, Span { start, len, .. }) in spans.iter().enumerate() {
            let skipped =
                start.floor_div(&strides[axis]).minimum(window[axis] / self.strides[axis] - 1);
            let after = (start + len).ceil_div(&strides[axis]) - &b.shape(x)[axis + 2];
            wanted.push(Span::new(start - &skipped * &strides[axis], len));
            edges.push((skipped, after.maximum(0)));
        }
        let convolve = |b: &mut Builder, weights: Value| {
            let taps = b.shape(weights)[2..].iter().zip(&edges);
            let padding = taps.map(|(taps, (skipped, after))| (taps - 1 - skipped, after.clone()));
            let padding = padding.collect();
            self.unstrided(b, [x, weights], padding, groups)
        };
        let y = if self.divides(window) {
            let weights = stacked_phases(b, weights, groups, &strides)?;
            convolve(b, weights)?
        } else {
            // Zeros to even the phases out would spread infinities, so each is computed alone.
            let phases = (0..self.strides.iter().product()).map(|mut phase: usize| {
                let mut own = weights;
                for (axis, &stride) in self.strides.iter().enumerate().rev() {
                    let len = (window[axis] - phase % stride).div_ceil(stride);
                    let taps = Span::new(phase % stride, len).step_by(stride as i64);
                    (own, phase) = (b.slice(own, axis + 2, taps)?, phase / stride);
                }
                let own = mirrored(b, own, groups)?;
                let y = convolve(b, own)?;
                let mut shape = b.shape(y).to_vec();
                shape.splice(1..2, [groups.into(), outputs.clone()]);
                b.reshape(y, &shape)
            });
            let phases: Vec<Value> = phases.collect::<Result<_>>()?;
            b.concat(&phases, 2)?
        };

        let (batch, image) = (b.shape(y)[0].clone(), b.shape(y)[b[y].ty.rank() - rank..].to_vec());
        let lead = [batch.clone(), groups.into()];
        let y =
            b.reshape(y, &[&lead, &strides[..], std::slice::from_ref(&outputs), &image].concat())?;
        let pairs = (0..rank).flat_map(|axis| [3 + rank + axis, 2 + axis]);
        let y = b.permute(y, &[0, 1, 2 + rank].into_iter().chain(pairs).collect::<Vec<_>>())?;
        let longer = image.iter().zip(&strides).map(|(size, stride)| size * stride);
        let y =
            b.reshape(y, &[batch, outputs * groups].into_iter().chain(longer).collect::<Vec<_>>())?;
        wanted.into_iter().zip(2..).try_fold(y, |y, (span, axis)| b.slice(y, axis, span))
    }
}

/// The weights of all phases, as `[groups * phases * outputs, inputs, taps..]`.
fn stacked_phases(b: &mut Builder, weights: Value, groups: usize, strides: &[Size]) -> Result {
    let filter = b.shape(weights).to_vec();
    let mut split = vec![groups.into(), filter[0].floor_div(groups), filter[1].clone()];
    let mut joined = vec![&filter[1] * strides.iter().product::<Size>() * groups, split[1].clone()];
    for (size, stride) in filter[2..].iter().zip(strides) {
        split.extend([size.floor_div(stride), stride.clone()]);
        joined.push(size.floor_div(stride));
    }
    let weights = b.reshape(weights, &split)?;
    let [taps, phases] = [3, 4].map(|first| (first..split.len()).step_by(2));
    let weights = taps.clone().try_fold(weights, |weights, axis| reversed(b, weights, axis))?;
    let order: Vec<usize> = [0].into_iter().chain(phases).chain([2, 1]).chain(taps).collect();
    let weights = b.permute(weights, &order)?;
    b.reshape(weights, &joined)
}

/// Follows each element of an image with `stride - 1` zeros along each axis.
fn spread(b: &mut Builder, x: Value, strides: &[usize]) -> Result {
    let (mut split, mut joined) = (b.shape(x)[..2].to_vec(), b.shape(x)[..2].to_vec());
    let mut gaps = Padding::new();
    for (size, &stride) in b.shape(x)[2..].iter().zip(strides) {
        split.extend([size.clone(), Size::ONE]);
        gaps.extend([Edges::default(), (Size::ZERO, (stride - 1).into())]);
        joined.push(size * stride);
    }
    let x = b.reshape(x, &split)?;
    let x = pad_image(b, x, &gaps, Scalar::from_int(b.dtype(x), 0))?;
    b.reshape(x, &joined)
}

/// Swaps the inputs and outputs within each group of weights, and reverses the window.
fn mirrored(b: &mut Builder, weights: Value, groups: usize) -> Result {
    let shape = b.shape(weights).to_vec();
    let inputs = shape[0].floor_div(groups);
    let weights = b.reshape(weights, &[&[groups.into(), inputs.clone()], &shape[1..]].concat())?;
    let order: Vec<usize> = [0, 2, 1].into_iter().chain(3..=shape.len()).collect();
    let weights = b.permute(weights, &order)?;
    let weights = b.reshape(weights, &[&[&shape[1] * groups, inputs], &shape[2..]].concat())?;
    (2..shape.len()).try_fold(weights, |weights, axis| reversed(b, weights, axis))
}
