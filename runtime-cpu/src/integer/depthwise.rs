//! Integer convolutions in which each output channel reads one input channel.
//!
//! There is no sum over channels, so a word holds four lines of the input at one place, and each
//! lane has a channel of its own.

use std::ops::Range;
use std::slice;

use super::bytes::Quartet;
use super::conv::IntegerConv;
use super::pack::Quads;
use super::tile::Dot;
use super::{Method, parts, subtract, zero_points};
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::simd::{LINE, MAX_LANES, with_instructions};
use crate::split::{Split, volume};
use crate::view::View;
use crate::{Context, Epilogue, Error, Filter, Isa};

/// The pixels in a tile.
const PIXELS: usize = 4;
/// The most channels in a piece of a line.
const CHANNELS: usize = 192;
/// About how many words of input a piece reads from each four lines.
const PIECE: usize = 3072;
/// The most pixels that a window or a stride may span, since all of them are copied.
const WIDEST: usize = 1024;
/// With more outputs than this for each input channel, a product fills its vectors well enough.
const MOST_COPIES: usize = 8;

/// Whether a filter is computed here.
pub(super) fn suits(filter: &Filter) -> bool {
    filter.groups > 1
        && filter.group_inputs() == 1
        && filter.group_outputs() <= MOST_COPIES
        && volume([filter.kernel[1], filter.dilations[1]]).max(filter.strides[1]) <= WIDEST
}

/// Some pixels of one output line, and some of their channels.
pub(super) struct Run {
    /// For each four lines of the window, the words of each pixel and channel.
    input: *const u32,
    /// The words from one such line, output pixel and tap to the next.
    steps: [usize; 3],
    /// The number of such lines, and of taps along them.
    taps: [usize; 2],
    weights: *const u8,
    /// The vectors from one panel of weights to the next, and from one of its rows to the next.
    weight_steps: [usize; 2],
    starts: *const i32,
    out: *mut i32,
    out_stride: usize,
    size: [usize; 2],
}

impl Run {
    /// Writes the sums, with no regard to zero points.
    ///
    /// # Safety
    /// Everything has room for whole vectors and whole tiles.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    pub unsafe fn multiply<D: Dot>(&self) {
        let (lanes, [line_step, pixel_step, tap_step]) = (size_of::<D::Words>() / 4, self.steps);
        let ([pixels, channels], [panel_step, row_step]) = (self.size, self.weight_steps);
        // SAFETY: the caller's promise.
        unsafe {
            for vector in 0..channels.div_ceil(lanes) {
                let starts = self.starts.add(vector * lanes).cast::<D::Words>().read_unaligned();
                let weights =
                    self.weights.cast::<D::Words>().add(vector / 2 * panel_step + vector % 2);
                for pixel in (0..pixels).step_by(PIXELS) {
                    let mut sums = [starts; PIXELS];
                    for line in 0..self.taps[0] {
                        let mut from =
                            self.input.add(line * line_step + pixel * pixel_step + vector * lanes);
                        let mut weights = weights.add(line * row_step);
                        for _ in 0..self.taps[1] {
                            let right = weights.read_unaligned();
                            for r in 0..PIXELS {
                                let left =
                                    from.add(r * pixel_step).cast::<D::Words>().read_unaligned();
                                sums[r] = D::add(sums[r], D::in_form(left), right);
                            }
                            from = from.wrapping_add(tap_step);
                            weights = weights.wrapping_add(self.taps[0] * row_step);
                        }
                    }
                    for r in 0..PIXELS {
                        let out = self.out.add((pixel + r) * self.out_stride + vector * lanes);
                        out.cast::<D::Words>().write_unaligned(sums[r]);
                    }
                }
            }
        }
    }
}

/// A convolution, and how it is cut up.
pub(super) struct Depthwise<'a> {
    op: &'a IntegerConv<'a>,
    isa: Isa,
    method: Method,
    packed: Quads,
    epilogue: Epilogue,
    channels: Split,
    /// The pieces of an output line.
    pixels: Split,
}

impl<'a> Depthwise<'a> {
    pub fn new(
        op: &'a IntegerConv<'a>,
        isa: Isa,
        method: Method,
        packed: Quads,
        epilogue: Epilogue,
    ) -> Self {
        let filter = &op.conv.filter;
        let channels = Split::at_most(filter.out_channels, isa.panel(), CHANNELS);
        let read = channels.longest().min(filter.out_channels) * filter.strides[1];
        let pixels = Split::at_most(op.conv.output_size[1], PIXELS, PIECE / read);
        Self { op, isa, method, packed, epilogue, channels, pixels }
    }

    /// # Safety
    /// The operands and the sink are valid.
    pub unsafe fn run(self, context: &mut Context) -> Result<(), Error> {
        let (conv, isa) = (&self.op.conv, self.isa);
        let work = volume([conv.pixels(), conv.filter.out_channels, 16 + 2 * self.packed.words]);
        let useful = context.useful_tasks(work);
        let pieces = conv.images * conv.output_size[0] * self.pixels.count();
        // Threads that share out lines, and not channels, read what they wrote in the layer before.
        let pieces = Split::new(pieces, 1, useful);
        let floats = self.scratch().into_iter().fold(0, usize::saturating_add);
        let job = Unchecked(self);
        context.run_with_scratch(pieces.count(), floats, &|task, scratch| {
            for channels in job.get().channels.pieces() {
                // SAFETY: the caller's promise; tasks cover disjoint parts of the result.
                unsafe {
                    with_instructions!(
                        isa,
                        job.get().task(pieces.piece(task), channels, scratch.cast())
                    )
                }
            }
        })
    }

    /// The input pixels that this many output pixels span.
    fn span(&self, pixels: usize) -> usize {
        let Filter { kernel, strides, dilations, .. } = self.op.conv.filter;
        (pixels - 1) * strides[1] + (kernel[1] - 1) * dilations[1] + 1
    }

    /// The words of scratch for each four lines of the input.
    fn line_words(&self) -> usize {
        (self.span(self.pixels.longest()) * self.channels.longest() + LINE).next_multiple_of(LINE)
    }

    /// The words of scratch for the input, the sums, Σ(a - p), what those two start from, and Q.
    fn scratch(&self) -> [usize; 6] {
        let channels = self.channels.longest().next_multiple_of(LINE);
        let input = volume([self.op.conv.filter.kernel[0].div_ceil(4), self.line_words()]);
        let sums = self.pixels.longest() * channels;
        [input, sums, sums, channels, channels, channels]
    }

    #[inline(always)]
    unsafe fn task(&self, pieces: Range<usize>, channels: Range<usize>, scratch: *mut u32) {
        static ONES: [u8; 8 * MAX_LANES] = [1; _];
        let (conv, filter, [p, q_from]) =
            (&self.op.conv, &self.op.conv.filter, self.op.zero_points());
        let [input, sums, totals, starts, centres, q] = parts(scratch, self.scratch());
        let (count, weights) = (channels.len(), self.packed.skip(channels.start));
        let stride = count.next_multiple_of(self.isa.lanes());
        // SAFETY: the task lies within the operands, and each array within its part of the scratch.
        unsafe {
            let p = p.get(0, 0, self.method.form.is_signed());
            let [starts, centres, q] =
                [starts, centres, q].map(|at| slice::from_raw_parts_mut(at.cast::<i32>(), count));
            starts.fill(0);
            subtract(starts, p, slice::from_raw_parts(weights.column_sums, count));
            centres.fill(p.wrapping_mul(volume(filter.kernel) as i32).wrapping_neg());
            let is_symmetric = zero_points(q_from, channels.start, q);
            for piece in pieces {
                let (line, pixels) =
                    (piece / self.pixels.count(), self.pixels.piece(piece % self.pixels.count()));
                self.gather(line, pixels.clone(), channels.clone(), p as u8, input);
                let run = Run {
                    input,
                    steps: [
                        self.line_words(),
                        filter.strides[1] * count,
                        filter.dilations[1] * count,
                    ],
                    taps: [filter.kernel[0].div_ceil(4), filter.kernel[1]],
                    weights: weights.data,
                    weight_steps: [2 * weights.words, 2],
                    starts: starts.as_ptr(),
                    out: sums.cast(),
                    out_stride: stride,
                    size: [pixels.len(), count],
                };
                (self.method.depthwise)(&run);
                if !is_symmetric {
                    let (weights, starts, out) = (ONES.as_ptr(), centres.as_ptr(), totals.cast());
                    (self.method.depthwise)(&Run {
                        weights,
                        weight_steps: [0; 2],
                        starts,
                        out,
                        ..run
                    });
                    for row in 0..pixels.len() {
                        let [sums, totals] = [sums, totals].map(|of| {
                            slice::from_raw_parts_mut(of.cast::<i32>().add(row * stride), count)
                        });
                        for ((sum, total), q) in sums.iter_mut().zip(totals).zip(&*q) {
                            *sum = sum.wrapping_sub(total.wrapping_mul(*q));
                        }
                    }
                }
                let row = line * conv.output_size[1] + pixels.start;
                let at = Position { batch: 0, row, column: channels.start };
                self.epilogue.deliver(at, View::rows(sums.cast(), stride), run.size);
            }
        }
    }

    /// Copies what a piece of an output line reads, with the zero point `p` as padding.
    #[inline(always)]
    unsafe fn gather(
        &self,
        line: usize,
        pixels: Range<usize>,
        channels: Range<usize>,
        p: u8,
        to: *mut u32,
    ) {
        let (conv, filter, count) = (&self.op.conv, &self.op.conv.filter, channels.len());
        let (image, y) = (line / conv.output_size[0], line % conv.output_size[0]);
        let (first, span) = (conv.coordinate(1, pixels.start, 0), self.span(pixels.len()));
        let (inside, copies) = (conv.inside(1, first, 1, span), filter.group_outputs());
        let from = self.op.line(image, 0);
        let [across, along] = from.strides;
        for (index, top) in (0..filter.kernel[0]).step_by(4).enumerate() {
            let (mut starts, mut fill) = ([None; 4], [0; 4]);
            for tap in top..filter.kernel[0].min(top + 4) {
                let y = usize::try_from(conv.coordinate(0, y, tap)).ok();
                let y = y.filter(|&y| y < conv.input_size[0]);
                (starts[tap - top], fill[tap - top]) = (y.map(|y| self.op.line(image, y).data), p);
            }
            let fill = u32::from_le_bytes(fill);
            let lines = Quartet::new(starts, from.flip(self.method.form.is_signed()), fill);
            // SAFETY: the caller passes room for the span, and only pixels inside the input are read.
            unsafe {
                let to = slice::from_raw_parts_mut(to.add(index * self.line_words()), span * count);
                to[..inside.start * count].fill(fill);
                to[inside.end * count..].fill(fill);
                let to = &mut to[inside.start * count..inside.end * count];
                let start = (first + inside.start as isize).wrapping_mul(across);
                if copies == 1 && across == count as isize && along == 1 {
                    lines.read(start + channels.start as isize, 1, to);
                    continue;
                }
                for (x, to) in (0..).zip(to.chunks_exact_mut(count)) {
                    let at = |channel: usize| start + x * across + channel as isize * along;
                    if copies == 1 {
                        lines.read(at(channels.start), along, to);
                        continue;
                    }
                    let (mut words, sources) =
                        ([0; CHANNELS], channels.start / copies..channels.end.div_ceil(copies));
                    lines.read(at(sources.start), along, &mut words[..sources.len()]);
                    let (mut source, mut copy) = (0, channels.start % copies);
                    for to in to {
                        *to = words[source];
                        (source, copy) =
                            if copy + 1 == copies { (source + 1, 0) } else { (source, copy + 1) };
                    }
                }
            }
        }
    }
}
