//! Fused attention.

use crate::Matrices;

/// `out = softmax(scale · Q Kᵀ + mask) V` for each batch index.
///
/// A row whose softmax is NaN (every score is -∞, or one is NaN or +∞) has NaN weights, or zero
/// weights with `zero_nan`. With no keys the result is zero.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    /// The sizes of the batch axes, outermost first. Query heads that share keys and values should
    /// be the innermost axis, with stride 0 in `k` and `v`.
    pub batch: &'a [usize],
    /// The number of queries.
    pub queries: usize,
    /// The number of keys, and of values.
    pub keys: usize,
    /// The length of a query, and of a key.
    pub depth: usize,
    /// The length of a value.
    pub value_depth: usize,
    /// Multiplies the scores before the mask is added.
    pub scale: f32,
    /// Whether NaN weights become zero.
    pub zero_nan: bool,
    /// `[batch.., queries, depth]`.
    pub q: Matrices<'a>,
    /// `[batch.., keys, depth]`.
    pub k: Matrices<'a>,
    /// `[batch.., keys, value_depth]`.
    pub v: Matrices<'a>,
    /// `[batch.., queries, keys]`.
    pub mask: Option<Matrices<'a>>,
    /// `[batch.., queries, value_depth]`. Its `data` is written through, so it must come from a
    /// mutable pointer. It overlaps no input.
    pub out: Matrices<'a>,
}
