//! Copies a block of windows into rows, so that a convolution can run as a matrix product without
//! the whole matrix of windows ever existing.

use std::ops::Range;

use super::Conv;
use crate::Isa;
use crate::simd::{Vector, vectorised};
use crate::view::View;

/// Writes `columns` of the windows of the output pixels `rows`, for one group. A column is a
/// (y, x, channel). Up to a vector past the end of each row of `to` is overwritten.
///
/// # Safety
/// The input is valid and has adjacent channels, and `to` has room.
pub(super) unsafe fn windows(
    isa: Isa,
    op: &Conv,
    group: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    to: View,
) {
    // SAFETY: the caller's promise.
    unsafe { vectorised!(isa, V => windows_with::<V>(op, group, rows, columns, to)) }
}

#[inline(always)]
unsafe fn windows_with<V: Vector>(
    op: &Conv,
    group: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    to: View,
) {
    let (filter, [height, width]) = (&op.filter, op.output_size);
    let (channels, taps_across, x_stride) =
        (filter.group_inputs(), filter.kernel[1], op.input.strides[2]);
    // Where a window's neighbouring taps are neighbours in memory, they are copied as one run.
    let is_dense = x_stride * filter.dilations[1] as isize == channels as isize;
    let run_taps = if is_dense { taps_across } else { 1 };
    let pixel_step = x_stride * filter.strides[1] as isize;

    // Runs go from left to right, so each overwrites what the one before wrote past its end.
    let mut column = columns.start;
    while column < columns.end {
        let (run, skipped) = (column / (run_taps * channels), column % (run_taps * channels));
        let length = (run_taps * channels - skipped).min(columns.end - column);
        let (tap_y, tap_x) = (run * run_taps / taps_across, run * run_taps % taps_across);
        let interior = op.interior(1, tap_x..tap_x + run_taps);
        let (mut line, mut first_x) = (rows.start / width, rows.start % width);
        let mut to = to.skip(0, column - columns.start);
        while line * width + first_x < rows.end {
            let y = op.coordinate(0, line % height, tap_y);
            let is_padding = y as usize >= op.input_size[0];
            let start = op.input.at([
                line / height,
                if is_padding { 0 } else { y as usize },
                0,
                group * channels,
            ]);
            let mut from = start
                .wrapping_offset(op.coordinate(1, first_x, tap_x) * x_stride)
                .wrapping_add(skipped);
            for x in first_x..width.min(rows.end - line * width) {
                let row = to.data.cast_mut();
                // SAFETY: only taps inside the input are read.
                unsafe {
                    if is_padding {
                        clear::<V>(row, length);
                    } else if interior.contains(&x) {
                        copy_run::<V>(from, row, length);
                    } else {
                        let taps =
                            op.inside(1, op.coordinate(1, x, tap_x), filter.dilations[1], run_taps);
                        let [begin, end] = [taps.start, taps.end]
                            .map(|tap| (tap * channels).saturating_sub(skipped).min(length));
                        clear::<V>(row, begin);
                        copy_run::<V>(from.wrapping_add(begin), row.add(begin), end - begin);
                        clear::<V>(row.add(end), length - end);
                    }
                }
                (from, to) = (from.wrapping_offset(pixel_step), to.skip(1, 0));
            }
            (line, first_x) = (line + 1, 0);
        }
        column += length;
    }
}

/// Writes `count` zeros, rounded up to whole vectors.
#[inline(always)]
unsafe fn clear<V: Vector>(to: *mut f32, count: usize) {
    for vector in 0..count.div_ceil(V::LANES) {
        // SAFETY: the caller leaves room for the overrun.
        unsafe { V::splat(0.0).store(to.add(vector * V::LANES)) };
    }
}

/// Reads exactly `count` floats and writes them as whole vectors.
#[inline(always)]
unsafe fn copy_run<V: Vector>(from: *const f32, to: *mut f32, count: usize) {
    let mut at = 0;
    while at < count {
        // SAFETY: the caller leaves room for the overrun.
        unsafe { V::load_up_to(from.add(at), count - at).store(to.add(at)) };
        at += V::LANES;
    }
}
