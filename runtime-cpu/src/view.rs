//! One strided matrix, and copies between two of them.

use crate::Isa;
use crate::simd::{Vector, vectorised};

/// A matrix without its size. Only a view that was made from a mutable pointer is written to.
#[derive(Clone, Copy)]
pub(crate) struct View {
    pub data: *const f32,
    pub row_stride: isize,
    pub column_stride: isize,
}

impl View {
    pub fn new(data: *const f32, row_stride: isize, column_stride: isize) -> Self {
        Self { data, row_stride, column_stride }
    }

    /// A matrix with adjacent columns.
    pub fn rows(data: *const f32, row_stride: usize) -> Self {
        Self::new(data, row_stride as isize, 1)
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *const f32 {
        self.data
            .wrapping_offset(row as isize * self.row_stride + column as isize * self.column_stride)
    }

    /// The part that starts at (`row`, `column`).
    #[inline(always)]
    pub fn skip(self, row: usize, column: usize) -> Self {
        Self { data: self.at(row, column), ..self }
    }

    #[inline(always)]
    pub fn transposed(self) -> Self {
        Self::new(self.data, self.column_stride, self.row_stride)
    }
}

/// Copies a matrix of `[rows, columns]`. It is vectorised when `to` has adjacent columns and `from`
/// has adjacent rows or columns, or repeats one column.
///
/// # Safety
/// Both matrices are valid and do not overlap.
pub(crate) unsafe fn copy(isa: Isa, from: View, to: View, size: [usize; 2]) {
    // SAFETY: the caller's promise.
    unsafe { vectorised!(isa, V => copy_with::<V>(from, to, size)) }
}

#[inline(always)]
unsafe fn copy_with<V: Vector>(from: View, to: View, [rows, columns]: [usize; 2]) {
    // SAFETY: every access is to rows below `rows` and columns below `columns`.
    unsafe {
        match (from.row_stride, from.column_stride, to.column_stride) {
            (_, 1, 1) => {
                for i in 0..rows {
                    let (from, to) = (from.at(i, 0), to.at(i, 0).cast_mut());
                    let mut j = 0;
                    while j < columns {
                        V::load_up_to(from.add(j), columns - j).store_up_to(to.add(j), columns - j);
                        j += V::LANES;
                    }
                }
            }
            (_, 0, 1) => {
                for i in 0..rows {
                    for j in (0..columns).step_by(V::LANES) {
                        let value = V::splat(from.at(i, 0).read_unaligned());
                        value.store_up_to(to.at(i, j).cast_mut(), columns - j);
                    }
                }
            }
            (1, _, 1) if rows.min(columns) >= V::LANES => {
                // A ragged edge is covered by a last square that overlaps the one before it.
                for i in 0..rows.div_ceil(V::LANES) {
                    let i = (i * V::LANES).min(rows - V::LANES);
                    for j in 0..columns.div_ceil(V::LANES) {
                        let j = (j * V::LANES).min(columns - V::LANES);
                        let target = to.at(i, j).cast_mut();
                        V::transpose(from.at(i, j), from.column_stride, target, to.row_stride);
                    }
                }
            }
            _ if rows > columns => {
                copy_elements::<f32>(from.transposed(), to.transposed(), [columns, rows])
            }
            _ => copy_elements::<f32>(from, to, [rows, columns]),
        }
    }
}

/// Copies a matrix of `[rows, columns]` of `T`, one at a time. Strides count words.
///
/// # Safety
/// As for [`copy`].
pub(crate) unsafe fn copy_elements<T>(from: View, to: View, [rows, columns]: [usize; 2]) {
    for i in 0..rows {
        for j in 0..columns {
            // SAFETY: the indices are in range.
            unsafe {
                to.at(i, j)
                    .cast::<T>()
                    .cast_mut()
                    .write_unaligned(from.at(i, j).cast::<T>().read_unaligned())
            };
        }
    }
}
