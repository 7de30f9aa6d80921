//! The register tile: a few rows by a few vectors of sums, moved along a strip of columns and
//! finished without leaving registers. Matrix products and depthwise convolutions differ only in
//! the [`Terms`] that they add up.

use crate::Isa;
use crate::simd::{LINE, Vector, prefetch, vectorised};
use crate::view::View;

/// The most rows in a strip. Six rows of two vectors, with two vectors of weights and a broadcast
/// input, take 15 of AVX2's 16 registers, and need 8 loads for 12 multiply-adds.
pub(crate) const STRIP_ROWS: usize = 6;

/// The vectors across a full tile. Each takes a register for every row and one for its weights, and
/// they come in whole panels.
pub(crate) const fn tile_vectors(registers: usize) -> usize {
    (registers - 1) / (STRIP_ROWS + 1) / 2 * 2
}

/// An epilogue resolved to the corner of one tile. Columns are adjacent everywhere.
#[derive(Clone, Copy)]
pub(crate) struct Finish {
    pub bias: Option<*const f32>,
    /// The corner and the row stride.
    pub residual: Option<(*const f32, isize)>,
    pub clamp: Option<(f32, f32)>,
    pub out: *mut f32,
    pub out_stride: isize,
}

impl Finish {
    /// Stores the sums as they are.
    pub fn store(to: View) -> Self {
        let (out, out_stride) = (to.data.cast_mut(), to.row_stride);
        Self { bias: None, residual: None, clamp: None, out, out_stride }
    }

    /// For the part that starts `rows` further down.
    #[inline(always)]
    pub fn down(self, rows: usize) -> Self {
        let rows = rows as isize;
        let residual =
            self.residual.map(|(at, stride)| (at.wrapping_offset(rows * stride), stride));
        Self { residual, out: self.out.wrapping_offset(rows * self.out_stride), ..self }
    }

    /// For a tile made of every `step`th row.
    #[inline(always)]
    pub fn every(self, step: usize) -> Self {
        let residual = self.residual.map(|(at, stride)| (at, stride * step as isize));
        Self { residual, out_stride: self.out_stride * step as isize, ..self }
    }

    /// Starts to fetch the memory that finishing a tile at `column` will touch.
    #[inline(always)]
    pub fn prefetch(&self, rows: usize, column: usize) {
        for row in 0..rows as isize {
            prefetch(self.out.wrapping_offset(row * self.out_stride).wrapping_add(column));
            if let Some((residual, stride)) = self.residual {
                prefetch(residual.wrapping_offset(row * stride).wrapping_add(column));
            }
        }
    }

    /// Finishes `R` rows of `W` vectors that start at `column`. Each vector has `lanes` live lanes.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    pub unsafe fn apply<V: Vector, const R: usize, const W: usize>(
        &self,
        mut sums: [[V; W]; R],
        column: usize,
        lanes: usize,
    ) {
        // SAFETY: the caller passes a tile that lies within the result.
        unsafe {
            if let Some(bias) = self.bias {
                for w in 0..W {
                    let bias = V::load_up_to(bias.add(column + w * V::LANES), lanes);
                    for r in 0..R {
                        sums[r][w] = sums[r][w] + bias;
                    }
                }
            }
            if let Some((residual, stride)) = self.residual {
                for r in 0..R {
                    let row = residual.offset(r as isize * stride).add(column);
                    for w in 0..W {
                        sums[r][w] = sums[r][w] + V::load_up_to(row.add(w * V::LANES), lanes);
                    }
                }
            }
            if let Some((low, high)) = self.clamp {
                let (low, high) = (V::splat(low), V::splat(high));
                for r in 0..R {
                    for w in 0..W {
                        sums[r][w] = sums[r][w].at_least(low).at_most(high);
                    }
                }
            }
            let (out, stride) = (self.out, self.out_stride);
            for r in 0..R {
                let row = out.offset(r as isize * stride).add(column);
                for w in 0..W {
                    sums[r][w].store_up_to(row.add(w * V::LANES), lanes);
                }
            }
        }
    }
}

/// The sums of one strip.
pub(crate) trait Terms {
    /// The sums of `R` rows and `W` vectors from `column` on, each vector with `lanes` live lanes.
    /// `W` is 1, or it is even and the tile starts a panel. The order in which one element's terms
    /// are added must not depend on the shape of the tile.
    unsafe fn sums<V: Vector, const R: usize, const W: usize>(
        &self,
        column: usize,
        lanes: usize,
    ) -> [[V; W]; R];
}

/// Computes and finishes a strip of `[rows, columns]`, where `rows` is from 1 to [`STRIP_ROWS`].
///
/// # Safety
/// `terms` and `finish` are valid for a strip of that size.
#[inline(always)]
pub(crate) unsafe fn run<T: Terms>(
    isa: Isa,
    terms: &T,
    finish: &Finish,
    [rows, columns]: [usize; 2],
) {
    // Strips of few rows use wider tiles, to have enough independent sums to hide their latency.
    // SAFETY: the caller's promise.
    unsafe {
        match rows {
            1 => vectorised!(isa, V => tiles::<V, T, 1, 8>(terms, finish, columns)),
            2 => vectorised!(isa, V => tiles::<V, T, 2, 4>(terms, finish, columns)),
            3 => vectorised!(isa, V => full_tiles::<V, T, 3>(terms, finish, columns)),
            4 => vectorised!(isa, V => full_tiles::<V, T, 4>(terms, finish, columns)),
            5 => vectorised!(isa, V => full_tiles::<V, T, 5>(terms, finish, columns)),
            _ => vectorised!(isa, V => full_tiles::<V, T, 6>(terms, finish, columns)),
        }
    }
}

/// [`tiles`] that are as wide as the registers allow.
#[inline(always)]
unsafe fn full_tiles<V: Vector, T: Terms, const R: usize>(
    terms: &T,
    finish: &Finish,
    columns: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if const { tile_vectors(V::REGISTERS) == 4 } {
            tiles::<V, T, R, 4>(terms, finish, columns);
        } else {
            tiles::<V, T, R, 2>(terms, finish, columns);
        }
    }
}

#[inline(always)]
unsafe fn tiles<V: Vector, T: Terms, const R: usize, const W: usize>(
    terms: &T,
    finish: &Finish,
    columns: usize,
) {
    let mut column = 0;
    // SAFETY: each tile ends at or before `columns`.
    unsafe {
        while columns - column >= W * V::LANES {
            finish.prefetch(R, column);
            if const { R > 2 && W * V::LANES > LINE } {
                for line in 1..W * V::LANES / LINE {
                    finish.prefetch(R, column + line * LINE);
                }
            }
            finish.apply(terms.sums::<V, R, W>(column, V::LANES), column, V::LANES);
            column += W * V::LANES;
        }
        if const { W > 2 } {
            while columns - column >= 2 * V::LANES {
                finish.apply(terms.sums::<V, R, 2>(column, V::LANES), column, V::LANES);
                column += 2 * V::LANES;
            }
        }
        if columns - column >= V::LANES {
            finish.apply(terms.sums::<V, R, 1>(column, V::LANES), column, V::LANES);
            column += V::LANES;
        }
        // The remainder tells the compiler that the vector is partial.
        let lanes = (columns - column) % V::LANES;
        if lanes > 0 {
            finish.apply(terms.sums::<V, R, 1>(column, lanes), column, lanes);
        }
    }
}
