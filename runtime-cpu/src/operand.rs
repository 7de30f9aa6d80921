//! How routines address their inputs. All strides count elements, and may be zero or negative.

use crate::view::View;

/// A batch of matrices. `data` is element zero and need not be aligned, even to four bytes.
#[derive(Clone, Copy, Debug)]
pub struct Matrices<'a> {
    /// The element whose indices are all zero.
    pub data: *const f32,
    /// One stride for each batch axis, outermost first.
    pub batch_strides: &'a [isize],
    /// The distance between rows.
    pub row_stride: isize,
    /// The distance between columns.
    pub column_stride: isize,
}

impl Matrices<'_> {
    /// The matrix with the flattened (row-major) index `index` among the leading axes `batch`.
    pub(crate) fn matrix(&self, batch: &[usize], index: usize) -> View {
        self.matrix_in_words(1, batch, index)
    }

    /// The same for elements of this many `words`, which the view's strides then count.
    pub(crate) fn matrix_in_words(&self, words: usize, batch: &[usize], mut index: usize) -> View {
        let mut offset = 0;
        for (&size, &stride) in batch.iter().zip(self.batch_strides).rev() {
            offset += (index % size) as isize * stride;
            index /= size;
        }
        let [offset, row_stride, column_stride] =
            [offset, self.row_stride, self.column_stride].map(|elements| elements * words as isize);
        View::new(self.data.wrapping_offset(offset), row_stride, column_stride)
    }
}

/// A tensor of rank four. `data` need not be aligned, even to four bytes.
#[derive(Clone, Copy, Debug)]
pub struct Tensor4 {
    /// The element whose indices are all zero.
    pub data: *const f32,
    /// One stride for each axis.
    pub strides: [isize; 4],
}

impl Tensor4 {
    #[inline(always)]
    pub(crate) fn at(&self, [a, b, c, d]: [usize; 4]) -> *const f32 {
        let [sa, sb, sc, sd] = self.strides;
        self.data
            .wrapping_offset(a as isize * sa + b as isize * sb + c as isize * sc + d as isize * sd)
    }
}

/// The second operand of a contraction.
#[derive(Clone, Copy, Debug)]
pub enum Weights<T> {
    /// Read where it lies, and rearranged during the call.
    Strided(T),
    /// The address of a buffer that a [`PackPlan`](crate::PackPlan) has filled.
    Packed(*const u8),
}
