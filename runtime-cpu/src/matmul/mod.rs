//! Batched matrix products.

pub(crate) mod block;
pub(crate) mod doubles;
pub(crate) mod driver;

use self::driver::{Left, Products, Right};
use crate::epilogue::Position;
use crate::error::require;
use crate::format::Format;
use crate::pack::Packed;
use crate::view::View;
use crate::{Context, Epilogue, Error, Matrices, Weights};

/// `C[batch.., m, n] = A[batch.., m, k] × B[batch.., k, n]`. Any size may be zero.
#[derive(Clone, Copy, Debug)]
pub struct Matmul<'a> {
    /// The sizes of the batch axes, outermost first.
    pub batch: &'a [usize],
    /// The rows of A and C.
    pub m: usize,
    /// The columns of B and C.
    pub n: usize,
    /// The length of each sum.
    pub k: usize,
    /// The left operand.
    pub a: Matrices<'a>,
    /// The right operand. A packed one is a single matrix that the whole batch shares.
    pub b: Weights<Matrices<'a>>,
}

impl Matmul<'_> {
    /// Finds the inner batch axes along which B stays the same and A's rows run on evenly, so that
    /// they make one taller product. Returns the number of other axes, its rows and their stride.
    fn stack(&self) -> (usize, usize, isize) {
        let (mut rank, mut rows, mut stride) = (self.batch.len(), self.m, self.a.row_stride);
        while let Some(axis) = rank.checked_sub(1) {
            let (size, step) = (self.batch[axis], self.a.batch_strides[axis]);
            if size > 1 {
                let b_moves = matches!(self.b, Weights::Strided(b) if b.batch_strides[axis] != 0);
                if b_moves || rows > 1 && step != rows as isize * stride {
                    break;
                }
                stride = if rows == 1 { step } else { stride };
            }
            (rank, rows) = (axis, rows * size);
        }
        (rank, rows, stride)
    }
}

/// Computes a batch of matrix products and delivers it through `epilogue`.
///
/// # Safety
/// Every element that the descriptors address must be valid, and no other thread may write an input
/// or touch the output during the call. Packed weights must have been filled completely.
pub unsafe fn matmul(context: &mut Context, op: &Matmul, epilogue: &Epilogue) -> Result<(), Error> {
    // SAFETY: the caller's promise.
    unsafe { multiply(context, op, Format::F32, epilogue) }
}

/// [`matmul()`] in f32 or f64. The columns of `epilogue` are words.
unsafe fn multiply(
    context: &mut Context,
    op: &Matmul,
    format: Format,
    epilogue: &Epilogue,
) -> Result<(), Error> {
    let has_rank = |operand: &Matrices| operand.batch_strides.len() == op.batch.len();
    let b_has_rank = !matches!(&op.b, Weights::Strided(b) if !has_rank(b));
    require(has_rank(&op.a) && b_has_rank, "matmul needs one stride for each batch axis")?;
    if op.m == 0 || op.batch.contains(&0) {
        return Ok(());
    }
    let ((rank, m, row_stride), epilogue) = match epilogue.stacked(op.m) {
        Some(stacked) => (op.stack(), stacked),
        None => ((op.batch.len(), op.m, op.a.row_stride), *epilogue),
    };
    let (batch, words) = (&op.batch[..rank], format.element_words());
    let (a, n) = (Matrices { row_stride, ..op.a }, op.n * words);
    let right = match op.b {
        Weights::Strided(b) => Right::Strided(&move |index| View {
            column_stride: b.column_stride,
            ..b.matrix_in_words(words, batch, index)
        }),
        Weights::Packed(buffer) => {
            // SAFETY: the caller's promise.
            let packed = unsafe { Packed::open_for(format, buffer, context.isa(), [1, op.k, n]) }?;
            Right::Packed(&move |_| packed.panels(0))
        }
    };
    let products = Products {
        count: batch.iter().product(),
        m,
        n,
        k: op.k,
        format,
        left: Left::Strided(&|index| a.matrix_in_words(words, batch, index)),
        right,
        origin: &|index| Position { batch: index * (m / op.m), row: 0, column: 0 },
        result_rows: op.m,
        epilogue,
    };
    // SAFETY: the caller's promise.
    unsafe { products.run(context) }
}
