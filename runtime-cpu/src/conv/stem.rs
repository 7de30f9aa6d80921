//! Convolutions of a few input channels, as the first layer of a network is.
//!
//! Their windows are short runs of memory, which take nearly as long to gather as to multiply. So
//! the register tile reads each term where it lies, through a table of offsets, in a copy of some
//! lines of the input that has zeros for the padding. The copy keeps the input's order, so an image
//! in planes is never interleaved.

use std::ops::Range;

use super::Conv;
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::format::Format;
use crate::matmul::block::Cursor;
use crate::panels::Panels;
use crate::simd::Vector;
use crate::split::{Split, volume};
use crate::strip::{self, STRIP_ROWS, Terms};
use crate::view::{View, copy};
use crate::{Context, Epilogue, Error, Filter, Isa, Sink};

/// With more input channels, the runs of a window are long enough to gather.
const MOST_INPUTS: usize = 4;
/// With no more output channels than this, or than a vector has lanes, the direct kernel is better.
const FEW_OUTPUTS: usize = 8;
/// The most terms in a sum, which is not split.
const MOST_TERMS: usize = 512;
/// The most weights, which every strip reads and so must stay in cache.
const MOST_WEIGHTS: usize = 1 << 15;
/// Wider dilations would fill the copy with pixels that no window reads.
const MOST_DILATION: usize = 4;
/// Strips end with their line, so shorter lines would leave them half empty.
pub(super) const SHORTEST_LINE: usize = 2 * STRIP_ROWS;
/// The most lines of results in a task.
const LINES: usize = 8;
/// Results in planes are computed this many channels at a time, so that each is written in long runs.
const TURNED_COLUMNS: usize = 64;

/// Whether this method suits a filter. Its weights are then packed as f32.
pub(crate) fn suits(filter: &Filter, isa: Isa) -> bool {
    let terms = volume([filter.taps(), filter.in_channels]);
    let is_compact = |axis: usize| {
        filter.strides[axis] <= filter.kernel[axis] && filter.dilations[axis] <= MOST_DILATION
    };
    filter.groups == 1
        && (1..=MOST_INPUTS).contains(&filter.in_channels)
        && filter.out_channels > isa.lanes().min(FEW_OUTPUTS)
        && filter.taps() > 1
        && terms <= MOST_TERMS
        && volume([terms, filter.out_channels]) <= MOST_WEIGHTS
        && (0..2).all(is_compact)
}

/// The pixels along `axis` that the windows of `results` neighbouring results cover.
fn span(filter: &Filter, axis: usize, results: usize) -> usize {
    (results - 1) * filter.strides[axis] + (filter.kernel[axis] - 1) * filter.dilations[axis] + 1
}

/// How the copy lies in memory. Strides count floats.
struct Layout {
    /// The channels that are adjacent, which is one or all.
    pixel: usize,
    line: usize,
    plane: usize,
    planes: usize,
}

impl Layout {
    /// The layout for tasks of up to this height and width.
    fn new(op: &Conv, size: [usize; 2]) -> Self {
        let channels = op.filter.in_channels;
        let pixel = if op.input.strides[2..] == [channels as isize, 1] { channels } else { 1 };
        let line = pixel * span(&op.filter, 1, size[1]);
        Self { pixel, line, plane: line * span(&op.filter, 0, size[0]), planes: channels / pixel }
    }

    /// Lists where each term of a window is, in the order of the weights' rows.
    fn offsets<'a>(&self, filter: &Filter, room: &'a mut [isize; MOST_TERMS]) -> &'a [isize] {
        let (channels, [down, across]) = (filter.in_channels, filter.dilations);
        let channel_stride = if self.planes > 1 { self.plane } else { 1 };
        let offsets = &mut room[..filter.taps() * channels];
        for (tap, offsets) in offsets.chunks_mut(channels).enumerate() {
            let (y, x) = (tap / filter.kernel[1] * down, tap % filter.kernel[1] * across);
            for (channel, offset) in offsets.iter_mut().enumerate() {
                *offset = (y * self.line + x * self.pixel + channel * channel_stride) as isize;
            }
        }
        offsets
    }

    /// Copies what the windows of a rectangle of results cover.
    unsafe fn fill(
        &self,
        isa: Isa,
        op: &Conv,
        image: usize,
        results: [&Range<usize>; 2],
        to: *mut f32,
    ) {
        let first = [0, 1].map(|axis| op.coordinate(axis, results[axis].start, 0));
        let spans = [0, 1].map(|axis| span(&op.filter, axis, results[axis].len()));
        let [ys, xs] = [0, 1].map(|axis| op.inside(axis, first[axis], 1, spans[axis]));
        if [ys.len(), xs.len()] != spans {
            // SAFETY: the caller passes room for every plane.
            unsafe { to.write_bytes(0, self.planes * self.plane) };
        }
        if ys.is_empty() || xs.is_empty() {
            return;
        }
        let [y, x] = [first[0] + ys.start as isize, first[1] + xs.start as isize];
        let step = if self.pixel > 1 { 1 } else { op.input.strides[2] };
        for plane in 0..self.planes {
            let from = op.input.at([image, y as usize, x as usize, plane]);
            let from = View::new(from, op.input.strides[1], step);
            let to = View::rows(to.wrapping_add(plane * self.plane), self.line);
            let to = to.skip(ys.start, xs.start * self.pixel);
            // SAFETY: these pixels are inside both the input and the copy.
            unsafe { copy(isa, from, to, [ys.len(), xs.len() * self.pixel]) };
        }
    }
}

/// # Safety
/// The filter [`suits`], and the input, the weights and the epilogue are valid.
pub(super) unsafe fn run(
    context: &mut Context,
    op: &Conv,
    weights: Panels,
    epilogue: &Epilogue,
) -> Result<(), Error> {
    let (isa, filter, [height, width]) = (context.isa(), &op.filter, op.output_size);
    let (columns, terms) = (filter.out_channels, filter.taps() * filter.in_channels);
    let is_turned = matches!(epilogue.sink, Sink::Transposed { .. });
    let parts =
        Split::at_most(columns, isa.tile(), if is_turned { TURNED_COLUMNS } else { MOST_WEIGHTS });
    // The copy and a line of results each take about a quarter of the cache.
    let room = context.cache() / 4;
    let inputs = filter.in_channels * filter.strides[1];
    let longest = room / parts.longest().max(inputs * span(filter, 0, 1));
    let xs = Split::at_most(width, 1, longest.max(2 * SHORTEST_LINE));
    let lines = room / (inputs * filter.strides[0] * xs.longest());
    let ys = Split::at_most(height, 1, lines.min(LINES));
    let wanted = context.useful_tasks(volume([op.pixels(), columns, terms + 8]));
    let ys = ys.with_count(ys.count().max(wanted.div_ceil(op.images * xs.count())));

    let (layout, mut table) = (Layout::new(op, [ys.longest(), xs.longest()]), [0; MOST_TERMS]);
    let offsets = layout.offsets(filter, &mut table);
    let staging_floats = xs.longest() * parts.longest();
    let floats = staging_floats + layout.planes * layout.plane;
    let shared = Unchecked((op, weights, epilogue));
    context.run_items(op.images * ys.count() * xs.count(), wanted, floats, &|item, scratch| {
        let &(op, weights, epilogue) = shared.get();
        let (band, xs) = (item / xs.count(), xs.piece(item % xs.count()));
        let (image, ys) = (band / ys.count(), ys.piece(band % ys.count()));
        let (staging, patch) =
            (View::rows(scratch, parts.longest()), scratch.wrapping_add(staging_floats));
        let strips = Split::at_most(xs.len(), 1, STRIP_ROWS);
        // SAFETY: the caller's promise; tasks cover disjoint parts of the result, and the scratch
        // has room for the staging buffer and the copy, which holds every term of the task's windows.
        unsafe {
            layout.fill(isa, op, image, [&ys, &xs], patch);
            for (line, y) in ys.enumerate() {
                let first = patch.add(line * filter.strides[0] * layout.line);
                let windows = View::rows(first, filter.strides[1] * layout.pixel);
                let row = (image * height + y) * width + xs.start;
                for part in parts.pieces() {
                    let at = Position { batch: 0, row, column: part.start };
                    let weights = weights.skip(0, part.start / isa.panel());
                    let finish = epilogue.finish(at, staging);
                    for pixels in strips.pieces() {
                        let strip =
                            Strip { windows: windows.skip(pixels.start, 0), offsets, weights };
                        strip::run(
                            isa,
                            &strip,
                            &finish.down(pixels.start),
                            [pixels.len(), part.len()],
                        );
                    }
                    epilogue.deliver(at, staging, [xs.len(), part.len()]);
                }
            }
        }
    })
}

/// Some neighbouring pixels of a line of results.
struct Strip<'a> {
    /// A row starts at the corner of each pixel's window.
    windows: View,
    offsets: &'a [isize],
    weights: Panels,
}

impl Terms for Strip<'_> {
    #[inline(always)]
    unsafe fn sums<V: Vector, const R: usize, const W: usize>(
        &self,
        column: usize,
        lanes: usize,
    ) -> [[V; W]; R] {
        let mut cursor = Cursor::<R, W>::new::<V>(self.windows, self.weights, column, lanes);
        // SAFETY: the copy has each offset of each window, and the weights a row for each offset.
        unsafe {
            let mut sums = [[V::splat(0.0); W]; R];
            for &offset in self.offsets {
                cursor.add_term::<V, { Format::F32 as usize }>(offset, &mut sums);
            }
            sums
        }
    }
}
