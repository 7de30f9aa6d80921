//! Transforming weights, which each call does for itself.
//!
//! Transformed weights take up to four times the room of plain ones. Making a block of them in cache
//! takes about as long as reading it from memory would, so only the plain ones are kept.

use super::TileSize;
use super::points::{F2, F4, Transforms};
use crate::Isa;
use crate::format::Format;
use crate::panels::Panels;
use crate::simd::{Vector, spread, vectorised};

/// A matrix of transformed weights for each of some points.
#[derive(Clone, Copy)]
pub(super) struct Transformed {
    first: Panels,
    point_stride: usize,
}

impl Transformed {
    /// The floats that each point's `[depth, columns]` take. The columns are whole panels.
    pub fn point_floats([depth, columns]: [usize; 2]) -> usize {
        spread(depth * columns)
    }

    pub fn new(isa: Isa, data: *mut f32, size: [usize; 2]) -> Self {
        let first = Panels::dense(isa, data, size[0], Format::F32);
        Self { first, point_stride: Self::point_floats(size) }
    }

    #[inline(always)]
    pub fn point(self, point: usize) -> Panels {
        Panels { data: self.first.data.wrapping_add(point * self.point_stride), ..self.first }
    }

    /// The part that starts at `panel` of `point`.
    pub fn skip(self, point: usize, panel: usize) -> Self {
        Self { first: self.point(point).skip(0, panel), ..self }
    }
}

/// Some input channels and panels of plain weights.
#[derive(Clone, Copy)]
pub(super) struct Plain {
    /// The first of those channels in the first tap.
    pub first: Panels,
    /// The rows from one tap to the next, which are all the input channels.
    pub tap_rows: usize,
    pub depth: usize,
    pub panels: usize,
}

impl Plain {
    #[inline(always)]
    pub fn tap(self, tap: usize) -> Panels {
        self.first.skip(tap * self.tap_rows, 0)
    }

    /// Writes the points of one row of a tile.
    ///
    /// # Safety
    /// The weights are packed, and `to` is writable and has room for a row of points.
    pub unsafe fn transform(self, isa: Isa, tile: TileSize, row: usize, to: Transformed) {
        // SAFETY: the caller's promise.
        unsafe {
            match tile {
                TileSize::Two => vectorised!(isa, V => self.by_format::<V, F2, 2, 4>(row, to)),
                TileSize::Four => vectorised!(isa, V => self.by_format::<V, F4, 4, 6>(row, to)),
            }
        }
    }

    /// Makes the format a constant of the loops.
    #[inline(always)]
    unsafe fn by_format<V: Vector, T: Transforms<M, N>, const M: usize, const N: usize>(
        self,
        row: usize,
        to: Transformed,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.first.format {
                Format::F32 => self.row::<V, T, M, N>(Format::F32, row, to),
                Format::Bf16 => self.row::<V, T, M, N>(Format::Bf16, row, to),
                Format::F16 => self.row::<V, T, M, N>(Format::F16, row, to),
                Format::F64 => unreachable!("filters are not packed as doubles"),
            }
        }
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    unsafe fn row<V: Vector, T: Transforms<M, N>, const M: usize, const N: usize>(
        self,
        format: Format,
        row: usize,
        to: Transformed,
    ) {
        // SAFETY: the caller's promise covers these channels and panels, in both matrices.
        unsafe {
            // What each line of the filter gives to this row. The outer rows have only one line.
            let mut factors = [V::splat(0.0); 3];
            for y in 0..3 {
                let mut unit = [V::splat(0.0); 3];
                unit[y] = V::splat(1.0);
                factors[y] = T::weights(unit)[row];
            }
            let (top, is_inner) = (if row == N - 1 { 2 } else { 0 }, row != 0 && row != N - 1);
            let (top_factor, step) = (factors[top], self.tap_rows as isize * self.first.row_stride);
            for panel in 0..self.panels {
                for channel in 0..self.depth {
                    let from = self.tap(3 * top).skip(channel, panel).data;
                    for half in 0..2 {
                        let mut taps = [V::splat(0.0); 3];
                        for x in 0..3 {
                            let from = from.offset(x as isize * step);
                            taps[x] = format.load::<V>(from, half) * top_factor;
                            if is_inner {
                                for y in 1..3 {
                                    let tap: V =
                                        format.load(from.offset(3 * y as isize * step), half);
                                    taps[x] = tap.mul_add(factors[y], taps[x]);
                                }
                            }
                        }
                        let points = T::weights(taps);
                        for j in 0..N {
                            let to = to.point(j).skip(channel, panel).data.cast_mut();
                            points[j].store(to.add(half * V::LANES));
                        }
                    }
                }
            }
        }
    }
}
