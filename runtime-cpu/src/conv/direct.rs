//! Convolutions with few channels in each group, vectorised along the output channels of all groups.
//!
//! For each vector of output channels, a [`patch`](super::patch) of the input is copied so that
//! every lane finds its own group's channels. What remains is a depthwise convolution with no
//! borders. Neighbouring taps read the same inputs one pixel apart, so a strip loads each input once
//! for several taps, and is bound by its multiplications.
//!
//! A filter with too few outputs to fill a vector has its input channels along the lanes instead,
//! and one output is summed across them at a time.

use std::ops::Range;

use super::Conv;
use super::patch::{Axis, Layout};
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::panels::Panels;
use crate::simd::{LINE, Vector, vectorised};
use crate::split::{Split, chunks, volume};
use crate::strip::Finish;
use crate::view::View;
use crate::{Context, Epilogue, Error, Isa};

/// The most pixels in a strip. With a run's weights and one input they take 14 registers.
const PIXELS: usize = 10;
/// The most taps in a run.
const RUN: usize = 3;
/// The most channels in a task.
const CHANNELS: usize = 64;
/// A task has this many lines if it can, since it also copies those that its windows overhang.
const LINES: usize = 8;

/// Where a run of taps starts in the patch and in the weights, in floats.
type Run = [usize; 2];

/// # Safety
/// The input is valid and has adjacent channels, and the weights and the epilogue are valid.
pub(super) unsafe fn run(
    context: &mut Context,
    op: &Conv,
    weights: Panels,
    epilogue: &Epilogue,
) -> Result<(), Error> {
    let (isa, [height, width]) = (context.isa(), op.output_size);
    let [_, terms, all_channels] = op.filter.matrices(isa);
    let axes = [0, 1].map(|axis| Axis::new(op, axis));
    let channels = Split::at_most(all_channels, isa.panel(), CHANNELS);
    // The patch, the inputs and the results of a task each take about a quarter of the cache.
    let copies =
        volume([Layout::planes(isa, &op.filter), axes[0].phases, axes[1].phases, isa.lanes()]);
    let pixels = context.cache() / 4 / copies.max(channels.longest());
    let shortest = 2 * PIXELS * axes[1].spacing;
    let xs = Split::at_most(width, 1, (pixels / height.min(LINES)).max(shortest));
    let mut ys = Split::at_most(height, 1, pixels / xs.longest());
    let threads = context.pool().threads();
    let wanted = context.useful_tasks(volume([op.pixels(), all_channels, terms + 8]));
    let others = op.images * xs.count() * channels.count();
    if wanted > 1 && op.images < wanted {
        let bands = wanted.div_ceil(others).min(height / LINES).max(ys.count());
        ys = ys.with_count(bands.next_multiple_of(threads.div_ceil(op.images)));
    }

    let layout = Layout::new(isa, op, axes, [ys.longest(), xs.longest()]);
    let staging_floats = ys.longest() * xs.longest() * channels.longest();
    let run_floats = volume([terms, size_of::<Run>() / size_of::<f32>()]).next_multiple_of(LINE);
    let is_summed = op.filter.sums_lanes(isa);
    // How the weights of one vector of results lie: the rows for each tap, and their distance.
    let rows = match is_summed {
        true => [Layout::planes(isa, &op.filter), isa.lanes()],
        false => [op.filter.group_inputs(), weights.row_stride as usize],
    };
    let own_floats = volume([is_summed.into(), op.filter.taps(), rows[0], rows[1]]);
    let floats = layout.floats().saturating_add(run_floats + staging_floats + own_floats);
    let shared = Unchecked((op, weights, epilogue));
    context.run_items(ys.count() * others, wanted, floats, &|mut index, scratch| {
        let &(op, weights, epilogue) = shared.get();
        let [channels, xs, ys] = [channels, xs, ys].map(|split| {
            let piece = split.piece(index % split.count());
            index /= split.count();
            piece
        });
        // SAFETY: the caller's promise; tasks cover disjoint parts of the result, and the scratch
        // has room for a run of each term, the patch and the staging buffer.
        unsafe {
            let patch = scratch.add(run_floats);
            let task = Task {
                isa,
                op,
                layout: &layout,
                epilogue,
                weights,
                runs: list_runs(op, &layout, rows, scratch.cast()),
                rows,
                is_summed,
                own_weights: scratch.add(floats - own_floats),
                patch,
                staging: View::rows(patch.add(layout.floats()), channels.len()),
                image: index,
                pixels: [ys, xs],
                channels,
            };
            task.compute();
            task.deliver();
        }
    })
}

/// Writes the runs of one tap, of two and of three, which together hold every term once.
unsafe fn list_runs<'a>(
    op: &Conv,
    layout: &Layout,
    [rows, row_stride]: [usize; 2],
    mut to: *mut Run,
) -> [&'a [Run]; RUN] {
    let ([height, width], inputs) = (op.filter.kernel, op.filter.group_inputs());
    let channels_in_a_row = if rows == inputs { 1 } else { row_stride };
    let phases = layout.axes[1].phases;
    std::array::from_fn(|shorter| {
        let mut count = 0;
        for y in 0..height {
            for phase in 0..phases {
                let runs = chunks(0..(width - phase).div_ceil(phases), RUN);
                for run in runs.filter(|run| run.len() == shorter + 1) {
                    let x = phase + run.start * phases;
                    for row in 0..rows {
                        let weight = ((y * width + x) * rows + row) * row_stride;
                        let run = [layout.tap([y, x], row * channels_in_a_row), weight];
                        // SAFETY: the caller passes room for a run of each term.
                        unsafe { to.add(count).write(run) };
                        count += 1;
                    }
                }
            }
        }
        // SAFETY: these have just been written, and later lists follow them.
        let runs = unsafe { std::slice::from_raw_parts(to, count) };
        to = to.wrapping_add(count);
        runs
    })
}

/// A rectangle of one image of the result, in some of its channels.
struct Task<'a> {
    isa: Isa,
    op: &'a Conv,
    layout: &'a Layout,
    epilogue: &'a Epilogue,
    weights: Panels,
    runs: [&'a [Run]; RUN],
    rows: [usize; 2],
    /// Whether the lanes are input channels. An output's weights are then copied to `own_weights`.
    is_summed: bool,
    own_weights: *mut f32,
    patch: *mut f32,
    staging: View,
    image: usize,
    pixels: [Range<usize>; 2],
    channels: Range<usize>,
}

impl Task<'_> {
    /// Where the task's part of line `y` starts in the result and in the staging buffer.
    fn line(&self, y: usize) -> (Position, View) {
        let ([ys, xs], [height, width]) = (&self.pixels, self.op.output_size);
        let row = (self.image * height + y) * width + xs.start;
        let at = Position { batch: 0, row, column: self.channels.start };
        (at, self.staging.skip((y - ys.start) * xs.len(), 0))
    }

    unsafe fn compute(&self) {
        let Self { isa, op, layout, .. } = *self;
        let ([ys, xs], [down, across]) = (&self.pixels, layout.axes);
        for y in ys.clone().take(down.spacing) {
            for x in xs.clone().take(across.spacing) {
                let size =
                    [(ys.end - y).div_ceil(down.spacing), (xs.end - x).div_ceil(across.spacing)];
                let mut held = None;
                for channels in
                    chunks(self.channels.clone(), if self.is_summed { 1 } else { isa.lanes() })
                {
                    let group = Some(channels.start / op.filter.group_outputs());
                    // SAFETY: these pixels and channels are the task's own.
                    unsafe {
                        if !layout.is_broadcast || std::mem::replace(&mut held, group) != group {
                            layout.fill(op, [self.image, y, x], size, &channels, self.patch);
                        }
                        if self.is_summed {
                            self.copy_weights(channels.start);
                        }
                        if layout.is_broadcast && !self.is_summed {
                            vectorised!(isa, V => self.lines::<V, true>([y, x], size, &channels));
                        } else {
                            vectorised!(isa, V => self.lines::<V, false>([y, x], size, &channels));
                        }
                    }
                }
            }
        }
    }

    /// Lays out the weights of one output as the patch has its inputs.
    unsafe fn copy_weights(&self, output: usize) {
        let (inputs, padded) = (self.op.filter.in_channels, self.rows[0] * self.rows[1]);
        let column = Panels { data: self.weights.vector(output, self.isa.lanes()), ..self.weights };
        for tap in 0..self.op.filter.taps() {
            for channel in 0..padded {
                let from = column.skip(tap * inputs + channel, 0).data;
                // SAFETY: the weights have each input channel of each tap, and the copy has room.
                unsafe {
                    let weight = if channel < inputs { from.read() } else { 0.0 };
                    self.own_weights.add(tap * padded + channel).write(weight);
                }
            }
        }
    }

    /// Computes the pixels that the patch has been filled for.
    #[inline(always)]
    unsafe fn lines<V: Vector, const BROADCAST: bool>(
        &self,
        [y, x]: [usize; 2],
        [lines, pixels]: [usize; 2],
        channels: &Range<usize>,
    ) {
        let [down, across] = self.layout.axes;
        let strips = Split::new(pixels, 1, pixels.div_ceil(PIXELS));
        let weights = match self.is_summed {
            true => self.own_weights.cast_const(),
            false => self.weights.vector(channels.start, V::LANES),
        };
        let (column, lanes) = (channels.start - self.channels.start, channels.len());
        for line in 0..lines {
            let (at, staging) = self.line(y + line * down.spacing);
            let finish = self.epilogue.finish(at, staging).down(x - self.pixels[1].start);
            for pixels in strips.pieces() {
                let strip = Strip::<BROADCAST> {
                    runs: &self.runs,
                    inputs: self.patch.wrapping_add(self.layout.pixel([line, pixels.start])),
                    weights,
                    is_summed: self.is_summed,
                    tap_step: across.phases * self.rows[0] * self.rows[1],
                    finish: finish.every(across.spacing).down(pixels.start),
                    column,
                    lanes,
                };
                // SAFETY: the strip lies within the patch and the result.
                unsafe {
                    match pixels.len() {
                        1 => strip.compute::<V, 1>(),
                        2 => strip.compute::<V, 2>(),
                        3 => strip.compute::<V, 3>(),
                        4 => strip.compute::<V, 4>(),
                        5 => strip.compute::<V, 5>(),
                        6 => strip.compute::<V, 6>(),
                        7 => strip.compute::<V, 7>(),
                        8 => strip.compute::<V, 8>(),
                        9 => strip.compute::<V, 9>(),
                        _ => strip.compute::<V, PIXELS>(),
                    }
                }
            }
        }
    }

    unsafe fn deliver(&self) {
        let [ys, xs] = self.pixels.clone();
        // The rows of a tile are consecutive in the result.
        let together = if xs.len() == self.op.output_size[1] { ys.len() } else { 1 };
        for (at, staging) in ys.step_by(together).map(|y| self.line(y)) {
            // SAFETY: the caller has computed the task.
            unsafe {
                self.epilogue.deliver(at, staging, [together * xs.len(), self.channels.len()])
            };
        }
    }
}

/// One vector of channels of some pixels that are adjacent in the patch.
struct Strip<'a, const BROADCAST: bool> {
    runs: &'a [&'a [Run]; RUN],
    inputs: *const f32,
    weights: *const f32,
    /// The distance between the weights of a run's taps.
    tap_step: usize,
    is_summed: bool,
    finish: Finish,
    column: usize,
    lanes: usize,
}

impl<const BROADCAST: bool> Strip<'_, BROADCAST> {
    #[inline(always)]
    unsafe fn compute<V: Vector, const R: usize>(&self) {
        // SAFETY: the caller passes a strip of `R` pixels.
        unsafe {
            let mut sums = [[V::splat(0.0)]; R];
            self.finish.prefetch(R, self.column);
            self.add::<V, R, 3>(&mut sums);
            self.add::<V, R, 2>(&mut sums);
            self.add::<V, R, 1>(&mut sums);
            if !BROADCAST && self.is_summed {
                for [sum] in &mut sums {
                    *sum = V::splat(sum.sum());
                }
            }
            if self.lanes == V::LANES {
                self.finish.apply(sums, self.column, V::LANES);
            } else {
                self.finish.apply(sums, self.column, self.lanes % V::LANES);
            }
        }
    }

    /// Adds the runs of `T` taps.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    unsafe fn add<V: Vector, const R: usize, const T: usize>(&self, sums: &mut [[V; 1]; R]) {
        for &[input, weight] in self.runs[T - 1] {
            // SAFETY: the patch has every tap of these pixels, and the weights are whole panels.
            unsafe {
                let mut weights = [V::splat(0.0); T];
                for t in 0..T {
                    weights[t] = V::load(self.weights.add(weight + t * self.tap_step));
                }
                for at in 0..R + T - 1 {
                    let input = self.inputs.add(input + at * V::LANES);
                    let input = if BROADCAST { V::splat(input.read()) } else { V::load(input) };
                    for t in 0..T {
                        if at >= t && at - t < R {
                            sums[at - t][0] = input.mul_add(weights[t], sums[at - t][0]);
                        }
                    }
                }
            }
        }
    }
}
