//! Batched matrix products.

use crate::{Matrices, Weights};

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
