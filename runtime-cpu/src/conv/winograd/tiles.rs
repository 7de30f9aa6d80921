//! The two-dimensional transforms of one tile, vectorised across channels.
#![expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]

use std::mem::MaybeUninit;

use super::definition;
use super::points::Transforms;
use crate::Conv;
use crate::panels::Panels;
use crate::simd::{LINE, Vector, prefetch};
use crate::strip::Finish;
use crate::view::View;

/// The output pixel at the top left of a tile.
#[derive(Clone, Copy)]
pub(super) struct Corner {
    pub image: usize,
    pub y: usize,
    pub x: usize,
}

/// Transforms the input of a tile. Each point's channels, padded to whole vectors, are written
/// `point_stride` after those of the point before.
#[inline(always)]
pub(super) unsafe fn input<V: Vector, T: Transforms<M, N>, const M: usize, const N: usize>(
    op: &Conv,
    corner: Corner,
    to: *mut f32,
    point_stride: usize,
) {
    let [top, left] = [op.coordinate(0, corner.y, 0), op.coordinate(1, corner.x, 0)];
    let [_, y_stride, x_stride, _] = op.input.strides;
    let first =
        op.input.at([corner.image, 0, 0, 0]).wrapping_offset(top * y_stride + left * x_stride);
    let ([down, across], channels) = (op.filter.dilations, op.filter.in_channels);
    let (y_stride, x_stride) = (y_stride * down as isize, x_stride * across as isize);
    let (ys, xs) = (op.inside(0, top, down, N), op.inside(1, left, across, N));
    let is_interior = ys.len() == N && xs.len() == N;
    let line: u64 = xs.map(|x| 1 << x).sum();
    let inside = ys.map(|y| line << (8 * y)).sum();
    for channel in (0..channels).step_by(V::LANES) {
        let (first, lanes) = (first.wrapping_add(channel), channels - channel);
        if channel % LINE == 0 {
            // The pixels that the next tile adds are too scattered for the hardware to foresee.
            for y in 0..N as isize {
                for x in N as isize..(N + M) as isize {
                    prefetch(first.wrapping_offset(y * y_stride + x * x_stride));
                }
            }
        }

        // SAFETY: only pixels inside the input are read, and the caller passes room for the tile.
        unsafe {
            let (from, to) = (View::new(first, y_stride, x_stride), to.add(channel));
            if is_interior && lanes >= V::LANES {
                input_vector::<V, T, M, N>(from, u64::MAX, V::LANES, to, point_stride);
            } else {
                input_vector::<V, T, M, N>(from, inside, lanes, to, point_stride);
            }
        }
    }
}

/// Transforms one vector of channels. Bit `8 y + x` of `inside` says whether a pixel exists.
#[inline(always)]
unsafe fn input_vector<V: Vector, T: Transforms<M, N>, const M: usize, const N: usize>(
    from: View,
    inside: u64,
    lanes: usize,
    mut to: *mut f32,
    point_stride: usize,
) {
    // SAFETY: the caller's promise; the first loop writes every column.
    unsafe {
        let mut columns = [MaybeUninit::uninit(); N];
        for x in 0..N {
            let mut column = [V::splat(0.0); N];
            for y in 0..N {
                if inside >> (8 * y + x) & 1 == 1 {
                    column[y] = V::load_up_to(from.at(y, x), lanes);
                }
            }
            columns[x].write(T::input(column));
        }
        for i in 0..N {
            let mut row = [V::splat(0.0); N];
            for x in 0..N {
                row[x] = columns[x].assume_init_ref()[i];
            }
            for point in T::input(row) {
                point.store(to);
                to = to.wrapping_add(point_stride);
            }
        }
    }
}

/// The products of one tile, and where its results go.
pub(super) struct Output<'a> {
    pub op: &'a Conv,
    pub corner: Corner,
    /// The pixels in a line of the tile that lie within the result.
    pub width: usize,
    /// The first point's `columns` products; each further point's are `point_stride` later.
    pub products: *const f32,
    pub point_stride: usize,
    pub columns: usize,
    /// The plain weights of the same columns.
    pub weights: Panels,
    /// For each line of the tile that lies within the result.
    pub lines: &'a [Finish],
    /// The pixels of each line that come before this tile.
    pub skipped: usize,
}

impl Output<'_> {
    /// Transforms the products into results and finishes them.
    #[inline(always)]
    pub unsafe fn finish<V: Vector, T: Transforms<M, N>, const M: usize, const N: usize>(&self) {
        let (width, across) = (self.width.min(M), self.op.filter.dilations[1]);
        for column in (0..self.columns).step_by(V::LANES) {
            let lanes = (self.columns - column).min(V::LANES);
            if column % LINE == 0 {
                // Where the next tile's results go.
                for line in self.lines {
                    for x in M..2 * M {
                        prefetch(line.down(self.skipped + x * across).out.wrapping_add(column));
                    }
                }
            }

            // SAFETY: the products exist, and only pixels within the result are finished.
            unsafe {
                let mut rows = [[V::splat(0.0); M]; N];
                let mut from = self.products.add(column);
                for i in 0..N {
                    let mut row = [V::splat(0.0); N];
                    for j in 0..N {
                        row[j] = V::load(from);
                        from = from.wrapping_add(self.point_stride);
                    }
                    rows[i] = T::output(row);
                }
                let mut results = [[[V::splat(0.0)]; M]; M];
                let mut total = V::splat(0.0);
                for x in 0..M {
                    let mut column = [V::splat(0.0); N];
                    for i in 0..N {
                        column[i] = rows[i][x];
                    }
                    let column = T::output(column);
                    let mut subtotal = column[0];
                    for y in 0..M {
                        results[y][x] = [column[y]];
                        subtotal = if y > 0 { subtotal + column[y] } else { subtotal };
                    }
                    total = total + subtotal;
                }
                let is_finite = definition::is_finite(total, lanes);
                for (y, line) in self.lines.iter().enumerate() {
                    let line = line.down(self.skipped).every(across);
                    let results = if is_finite {
                        results[y]
                    } else {
                        let y = self.corner.y + y * self.op.filter.dilations[0];
                        definition::line(
                            self.op,
                            self.weights,
                            Corner { y, ..self.corner },
                            width,
                            column,
                        )
                    };
                    if width == M && lanes == V::LANES {
                        line.apply(results, column, V::LANES);
                        continue;
                    }
                    for x in 0..width {
                        line.down(x).apply([results[x]], column, lanes);
                    }
                }
            }
        }
    }
}
