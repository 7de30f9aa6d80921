//! Matrix products with weights of 2, 4 or 8 bits in blocks, which stay that narrow in memory.
//!
//! The codes are packed in [`Panels`] of 32-bit words, each of which holds consecutive codes of one
//! column. The scales and the zero points are panels of their own. A product that may round its
//! left operand multiplies integers (`rounded`), and any other decodes the weights (`floats`).

mod floats;
#[cfg(target_arch = "aarch64")]
mod neon;
mod rounded;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

use tenfuse_ir::graph::BlockSpec;

use crate::error::require;
use crate::pack::Packed;
use crate::panels::Panels;
use crate::{Context, Epilogue, Error, Matrices};

/// How many words ahead the codes are prefetched.
const AHEAD: usize = 1024;

/// `C[m, n] = A[m, k] × W[k, n]`, where a weight is `(code - zero) * scale` and each block of a
/// column has its own zero point and scale.
#[derive(Clone, Copy, Debug)]
pub struct BlockMatmul<'a> {
    /// The rows of A and C.
    pub m: usize,
    /// The columns of W and C.
    pub n: usize,
    /// The length of each sum, in whole blocks.
    pub k: usize,
    /// The left operand, without batch axes.
    pub a: Matrices<'a>,
    /// The format. The codes of a block fill whole 32-bit words.
    pub spec: BlockSpec,
    /// A buffer that [`PackPlan::codes`](crate::PackPlan::codes) has filled.
    pub codes: *const u8,
    /// The `[k / block, n]` scales, packed by [`PackPlan::matmul`](crate::PackPlan::matmul).
    pub scales: *const u8,
    /// The zero points, packed like the scales. Without them all are the middle code.
    pub zeros: Option<*const u8>,
}

/// Computes a product with weights in blocks and delivers it through `epilogue`.
///
/// # Safety
/// As for [`matmul()`](crate::matmul()).
pub unsafe fn block_matmul(
    context: &mut Context,
    op: &BlockMatmul,
    epilogue: &Epilogue,
) -> Result<(), Error> {
    let BlockMatmul { m, n, k, spec, .. } = *op;
    let is_whole = spec.fills_words() && k.is_multiple_of(spec.block);
    require(is_whole, "weights in blocks need whole blocks, each of whole 32-bit words")?;
    let (isa, blocks) = (context.isa(), k / spec.block);
    // SAFETY: the caller's promise.
    let open = |buffer, rows| Ok(unsafe { Packed::open(buffer, isa, [1, rows, n]) }?.panels(0));
    let coded = Coded {
        codes: open(op.codes, k / (32 / spec.bits))?,
        scales: open(op.scales, blocks)?,
        zeros: op.zeros.map(|zeros| open(zeros, blocks)).transpose()?,
        spec,
        blocks,
    };
    if m == 0 || n == 0 {
        return Ok(());
    }
    let multiply = if spec.rounds { rounded::multiply } else { floats::multiply };
    // SAFETY: the caller's promise.
    unsafe { multiply(context, op.a.matrix(&[], 0), &coded, [m, n], epilogue) }
}

/// Packed weights in blocks.
#[derive(Clone, Copy)]
pub(crate) struct Coded {
    codes: Panels,
    scales: Panels,
    zeros: Option<Panels>,
    spec: BlockSpec,
    /// The blocks in a column.
    blocks: usize,
}

impl Coded {
    /// The codes in a word.
    pub fn per_word(&self) -> usize {
        32 / self.spec.bits
    }

    fn depth(&self) -> usize {
        self.blocks * self.spec.block
    }
}

/// The lowest bit of the code at `index` in a packed word. Four consecutive codes lie at the same
/// place in its four bytes, so that a shift and a mask make them the operand of a dot product.
const fn place(index: usize, bits: usize) -> usize {
    index % 4 * 8 + index / 4 * bits
}

/// Moves codes that fill each word in order, from its lowest bits up, to their [`place`].
#[inline(always)]
pub(crate) fn spread_codes(words: &mut [u32], bits: usize) {
    #[inline(always)]
    fn spread<const BITS: usize>(words: &mut [u32]) {
        for word in words {
            let code = |index: usize| *word >> (index * BITS) & ((1 << BITS) - 1);
            *word = (0..32 / BITS).fold(0, |all, index| all | code(index) << place(index, BITS));
        }
    }
    match bits {
        2 => spread::<2>(words),
        4 => spread::<4>(words),
        _ => {}
    }
}
