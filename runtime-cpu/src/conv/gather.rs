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
            let (mut x, end_x) = (first_x, width.min(rows.end - line * width));
            while x < end_x {
                let (row, mut pixels) = (to.data.cast_mut(), 1);
                // SAFETY: only taps inside the input are read.
                unsafe {
                    if is_padding {
                        clear::<V>(row, length);
                    } else if interior.contains(&x) {
                        pixels = interior.end.min(end_x) - x;
                        copy_runs::<V>(View::new(from, pixel_step, 1), to, [pixels, length]);
                    } else {
                        let taps =
                            op.inside(1, op.coordinate(1, x, tap_x), filter.dilations[1], run_taps);
                        let [begin, end] = [taps.start, taps.end]
                            .map(|tap| (tap * channels).saturating_sub(skipped).min(length));
                        clear::<V>(row, begin);
                        copy_runs::<V>(
                            View::rows(from, 0).skip(0, begin),
                            to.skip(0, begin),
                            [1, end - begin],
                        );
                        clear::<V>(row.add(end), length - end);
                    }
                }
                (x, to) = (x + pixels, to.skip(pixels, 0));
                from = from.wrapping_offset(pixels as isize * pixel_step);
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

/// Reads exactly `length` floats of each row and writes them as whole vectors.
#[inline(always)]
unsafe fn copy_runs<V: Vector>(from: View, to: View, [rows, length]: [usize; 2]) {
    let (whole, rest) = (length - length % V::LANES, length % V::LANES);
    // SAFETY: the caller leaves room for the overrun.
    unsafe {
        // Short runs, as in an image of three channels, go faster with the rows innermost.
        if length <= 4 * V::LANES {
            for at in (0..whole).step_by(V::LANES) {
                for row in 0..rows {
                    V::load(from.at(row, at)).store(to.at(row, at).cast_mut());
                }
            }
        } else {
            for row in 0..rows {
                for at in (0..whole).step_by(V::LANES) {
                    V::load(from.at(row, at)).store(to.at(row, at).cast_mut());
                }
            }
        }
        if rest > 0 {
            for row in 0..rows {
                V::load_partial(from.at(row, whole), rest).store(to.at(row, whole).cast_mut());
            }
        }
    }
}
