//! How routines address their inputs. All strides count elements, and may be zero or negative.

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

/// A tensor of rank four. `data` need not be aligned, even to four bytes.
#[derive(Clone, Copy, Debug)]
pub struct Tensor4 {
    /// The element whose indices are all zero.
    pub data: *const f32,
    /// One stride for each axis.
    pub strides: [isize; 4],
}

/// The second operand of a contraction.
#[derive(Clone, Copy, Debug)]
pub enum Weights<T> {
    /// Read where it lies, and rearranged during the call.
    Strided(T),
    /// The address of a buffer that a [`PackPlan`](crate::PackPlan) has filled.
    Packed(*const u8),
}

/// The offset of the matrix with the flattened (row-major) batch index `index`.
pub(crate) fn batch_offset(sizes: &[usize], strides: &[isize], mut index: usize) -> isize {
    let mut offset = 0;
    for (&size, &stride) in sizes.iter().zip(strides).rev() {
        offset += (index % size) as isize * stride;
        index /= size;
    }
    offset
}
