//! The layout in which kernels read a right operand: panels two vectors wide, one row after another.

use std::ops::Range;

use crate::Isa;
use crate::format::Format;
use crate::simd::{MAX_LANES, Vector, prefetch};
use crate::split::chunks;
use crate::view::{View, copy, copy_elements};

/// The rows of a row-major source that are dealt out to the panels together: few enough to be read
/// as streams, and enough to write several cache lines of each panel.
const BAND: usize = 16;
/// Floats in the stack buffer through which weights pass when they need a second step.
pub(crate) const STAGING: usize = 128 * 2 * MAX_LANES;

/// A matrix in panels. Strides count 32-bit words.
#[derive(Clone, Copy)]
pub(crate) struct Panels {
    pub data: *const f32,
    pub row_stride: isize,
    pub panel_stride: isize,
    pub format: Format,
}

impl Panels {
    /// Panels of `depth` rows with no gaps.
    pub fn dense(isa: Isa, data: *const f32, depth: usize, format: Format) -> Self {
        let row_stride = format.words(isa.panel()) as isize;
        Self { data, row_stride, panel_stride: row_stride * depth as isize, format }
    }

    /// A matrix with adjacent columns, read where it lies.
    pub fn in_place(isa: Isa, matrix: View) -> Self {
        let panel_stride = isa.panel() as isize;
        Self { data: matrix.data, row_stride: matrix.row_stride, panel_stride, format: Format::F32 }
    }

    /// The part that starts at `row` of `panel`.
    #[inline(always)]
    pub fn skip(self, row: usize, panel: usize) -> Self {
        let offset = row as isize * self.row_stride + panel as isize * self.panel_stride;
        Self { data: self.data.wrapping_offset(offset), ..self }
    }

    /// Where the vector that holds `column` is in the first row, for panels of f32.
    #[inline(always)]
    pub fn vector(self, column: usize, lanes: usize) -> *const f32 {
        self.skip(0, column / (2 * lanes)).data.wrapping_add(column % (2 * lanes))
    }

    /// The vector that starts at `column` of `row`.
    ///
    /// # Safety
    /// The panels are packed, and so padded to whole rows, and have that element.
    #[inline(always)]
    pub unsafe fn load<V: Vector>(self, row: usize, column: usize) -> V {
        let row = self.skip(row, column / (2 * V::LANES)).data;
        // SAFETY: the caller's promise.
        unsafe { self.format.load(row, column / V::LANES % 2) }
    }

    /// One panel of f32, as a matrix.
    pub fn panel(self, index: usize) -> View {
        View::new(self.skip(0, index).data, self.row_stride, 1)
    }

    /// Fills the panels from a matrix of `[depth, columns]`. Whatever lies past the last column of
    /// the last panel is left unspecified: no result depends on it. Doubles count as two columns
    /// each, and so their column stride is half of the words between them.
    ///
    /// # Safety
    /// `from` is valid, and the panels are writable and large enough.
    pub unsafe fn fill(self, isa: Isa, from: View, [depth, columns]: [usize; 2]) {
        let mut staging = [0.0; STAGING];
        let (panel, count) = (isa.panel(), columns.div_ceil(isa.panel()));
        let mut fill_piece = |rows: Range<usize>, index: usize| {
            let size = [rows.len(), panel.min(columns - index * panel)];
            let (from, to) = (from.skip(rows.start, index * panel), self.skip(rows.start, index));
            // The runs of a band are too short for the hardware to prefetch.
            if from.column_stride == 1 {
                (BAND..2 * BAND).for_each(|row| prefetch(from.at(row, 0)));
            }
            // SAFETY: the piece lies within both matrices, and fits in the staging buffer.
            unsafe {
                if self.format == Format::F64 && from.column_stride != 1 {
                    let pairs = |of: View| View { column_stride: 2 * of.column_stride, ..of };
                    copy_elements::<f64>(pairs(from), pairs(to.panel(0)), [size[0], size[1] / 2]);
                } else if matches!(self.format, Format::Bf16 | Format::F16) {
                    copy(isa, from, View::rows(staging.as_mut_ptr(), panel), size);
                    self.format.store(
                        &staging[..rows.len() * panel],
                        isa.lanes(),
                        to.data.cast_mut(),
                    );
                } else {
                    copy(isa, from, to.panel(0), size);
                }
            }
        };
        // Either order reads the source as a few long streams.
        if from.column_stride == 1 {
            for rows in chunks(0..depth, BAND) {
                (0..count).for_each(|index| fill_piece(rows.clone(), index));
            }
        } else {
            for index in 0..count {
                chunks(0..depth, STAGING / panel).for_each(|rows| fill_piece(rows, index));
            }
        }
    }
}
