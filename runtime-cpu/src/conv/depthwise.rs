//! Depthwise convolution, vectorised across channels.
//!
//! A strip is a few evenly spaced pixels whose windows the padding clips alike: a horizontal run
//! between the side borders, or a vertical run within them. Its kernel visits only the taps that
//! are inside the input, so it needs no padded copy and no test in its loop.

use std::ops::Range;

use super::Conv;
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::panels::Panels;
use crate::simd::{Vector, opaque, opaque_address};
use crate::split::{Split, volume};
use crate::strip::{self, Finish, STRIP_ROWS, Terms};
use crate::view::View;
use crate::{Context, Epilogue, Error, Isa};

/// The most channels in a task.
const CHANNELS: usize = 128;

/// # Safety
/// The input is valid and has adjacent channels, and the weights and the epilogue are valid.
pub(super) unsafe fn run(
    context: &mut Context,
    op: &Conv,
    weights: Panels,
    epilogue: &Epilogue,
) -> Result<(), Error> {
    let (isa, [height, width]) = (context.isa(), op.output_size);
    let [_, taps, all_channels] = op.filter.matrices(isa);
    let channels = Split::at_most(all_channels, isa.tile(), CHANNELS);
    // A task has whole lines or a part of one, so that its rows of the result are consecutive.
    // A tile function should find them in cache, beside the inputs.
    let pixels = context.cache() / 8 / channels.longest();
    let xs = Split::at_most(width, 1, pixels);
    let mut ys = Split::at_most(height, 1, pixels / width);
    let threads = context.pool().threads();
    let wanted = context.useful_tasks(volume([op.pixels(), all_channels, taps, 2]));
    let others = op.images * xs.count() * channels.count();
    if wanted > 1 && op.images < wanted {
        // Threads take different lines rather than different channels of the same lines, where each
        // one's hardware prefetcher would take the other's results away.
        let bands = wanted.div_ceil(others).min(height / STRIP_ROWS).max(ys.count());
        ys = ys.with_count(bands.next_multiple_of(threads.div_ceil(op.images)));
    }

    let shared = Unchecked((op, weights, epilogue));
    let floats = ys.longest() * xs.longest() * channels.longest();
    context.run_items(ys.count() * others, wanted, floats, &|mut index, scratch| {
        let &(op, weights, epilogue) = shared.get();
        let [channels, xs, ys] = [channels, xs, ys].map(|split| {
            let piece = split.piece(index % split.count());
            index /= split.count();
            piece
        });
        let at = Position {
            batch: 0,
            row: (index * height + ys.start) * width + xs.start,
            column: channels.start,
        };
        let staging = View::rows(scratch, channels.len().next_multiple_of(isa.lanes()));
        let size = [ys.len() * xs.len(), channels.len()];
        let patch = Patch {
            isa,
            op,
            image: index,
            weights: weights.skip(0, channels.start / isa.panel()),
            finish: epilogue.finish(at, staging),
            pixels: [ys, xs],
            channels,
        };
        // SAFETY: the caller's promise; tasks cover disjoint parts of the result.
        unsafe {
            patch.compute();
            epilogue.deliver(at, staging, size);
        }
    })
}

/// One task's part of the result.
struct Patch<'a> {
    isa: Isa,
    op: &'a Conv,
    image: usize,
    pixels: [Range<usize>; 2],
    channels: Range<usize>,
    weights: Panels,
    finish: Finish,
}

impl Patch<'_> {
    unsafe fn compute(&self) {
        let [ys, xs] = self.pixels.clone();
        let [inner_ys, inner_xs] = [0, 1].map(|axis| {
            let (inner, own) =
                (self.op.interior(axis, 0..self.op.filter.kernel[axis]), &self.pixels[axis]);
            inner.start.clamp(own.start, own.end)..inner.end.clamp(own.start, own.end)
        });
        // SAFETY: the runs cover the patch, and the windows of each are clipped alike.
        unsafe {
            for y in ys.clone() {
                self.run([y, inner_xs.start], 1, inner_xs.len());
            }
            for x in (xs.start..inner_xs.start).chain(inner_xs.end..xs.end) {
                self.run([inner_ys.start, x], 0, inner_ys.len());
                for y in (ys.start..inner_ys.start).chain(inner_ys.end..ys.end) {
                    self.run([y, x], 0, 1);
                }
            }
        }
    }

    /// Computes `count` pixels along `axis` from `first` on.
    unsafe fn run(&self, first: [usize; 2], axis: usize, count: usize) {
        if count == 0 {
            return;
        }
        let (op, filter) = (self.op, &self.op.filter);
        let taps = [0, 1].map(|a| {
            op.inside(a, op.coordinate(a, first[a], 0), filter.dilations[a], filter.kernel[a])
        });
        let offset = |a: usize| op.coordinate(a, first[a], taps[a].start) * op.input.strides[1 + a];
        let corner = op
            .input
            .at([self.image, 0, 0, self.channels.start])
            .wrapping_offset(offset(0) + offset(1));
        let mut window = Window {
            input: corner,
            pixel_step: op.input.strides[1 + axis] * filter.strides[axis] as isize,
            tap_steps: [0, 1].map(|a| op.input.strides[1 + a] * filter.dilations[a] as isize),
            taps,
            weights: self.weights,
            kernel: filter.kernel,
        };
        let ([ys, xs], width) = (&self.pixels, op.output_size[1]);
        let finish = self.finish.down((first[0] - ys.start) * width + first[1] - xs.start);
        let finish = finish.every([width, 1][axis]);
        for pixels in Split::new(count, 1, count.div_ceil(STRIP_ROWS)).pieces() {
            window.input = corner.wrapping_offset(pixels.start as isize * window.pixel_step);
            let size = [pixels.len(), self.channels.len()];
            // SAFETY: the pixels are in the patch and the taps are inside the input.
            unsafe { strip::run(self.isa, &window, &finish.down(pixels.start), size) };
        }
    }
}

/// The taps that count for the pixels of a strip.
struct Window {
    /// The first such tap of the first pixel.
    input: *const f32,
    pixel_step: isize,
    tap_steps: [isize; 2],
    taps: [Range<usize>; 2],
    weights: Panels,
    kernel: [usize; 2],
}

impl Window {
    /// What the other taps add, which multiply padding: 0, or NaN for a weight that is not finite.
    #[inline(always)]
    unsafe fn padding<V: Vector, const W: usize>(&self, weights: Panels) -> [V; W] {
        let ([height, width], [ys, xs]) = (self.kernel, &self.taps);
        // SAFETY: the caller passes the weights of every tap, padded to whole panels.
        unsafe {
            let zero = V::splat(0.0);
            let mut sums = [zero; W];
            if ys.len() == height && xs.len() == width {
                return sums;
            }
            for y in 0..height {
                let inside = if ys.contains(&y) { xs.clone() } else { 0..0 };
                for x in (0..inside.start).chain(inside.end..width) {
                    for (w, sum) in sums.iter_mut().enumerate() {
                        let weight = weights.skip(y * width + x, 0).vector(w * V::LANES, V::LANES);
                        *sum = V::load(weight).mul_add(zero, *sum);
                    }
                }
            }
            sums
        }
    }
}

impl Terms for Window {
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    unsafe fn sums<V: Vector, const R: usize, const W: usize>(
        &self,
        column: usize,
        lanes: usize,
    ) -> [[V; W]; R] {
        let pixel =
            |r: usize| self.input.wrapping_offset(r as isize * self.pixel_step + column as isize);
        let pixels: [_; R] = std::array::from_fn(|r| opaque_address(pixel(r)));
        let mut line = 0;
        let all_weights = Panels { data: self.weights.vector(column, V::LANES), ..self.weights };
        let ([ys, xs], width) = (&self.taps, self.kernel[1]);
        let mut line_weights = all_weights.skip(ys.start * width + xs.start, 0);
        // SAFETY: the taps are inside the input, and the weights are padded to whole panels.
        unsafe {
            let mut sums = [self.padding::<V, W>(all_weights); R];
            for _ in 0..ys.len() {
                let (mut tap, mut weights) = (line, line_weights);
                for _ in 0..xs.len() {
                    for w in 0..W {
                        let weight = V::load(weights.vector(w * V::LANES, V::LANES));
                        for r in 0..R {
                            let input = pixels[r].offset(tap).add(w * V::LANES);
                            sums[r][w] = V::load_up_to(input, lanes).mul_add(weight, sums[r][w]);
                        }
                    }
                    (tap, weights) = (opaque(tap + self.tap_steps[1]), weights.skip(1, 0));
                }
                line += self.tap_steps[0];
                line_weights = line_weights.skip(width, 0);
            }
            sums
        }
    }
}
