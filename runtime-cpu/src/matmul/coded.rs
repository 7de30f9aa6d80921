//! Matrix products with 4-bit weights, which stay that narrow in memory.

use std::ops::Range;

use super::driver::{Left, Products, Right};
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::error::require;
use crate::format::Format;
use crate::pack::Packed;
use crate::panels::Panels;
use crate::simd::{Vector, prefetch, vectorised};
use crate::split::{Split, useful_tasks, volume};
use crate::strip::Finish;
use crate::view::View;
use crate::{Context, Epilogue, Error, Isa, Matrices};

/// A packed word holds this many codes of one column, the first in its lowest bits.
pub(crate) const CODES_PER_WORD: usize = 8;
/// For up to this many rows, decoding each weight once per row costs less than storing it.
const FEW_ROWS: usize = 3;
/// The most columns in a task of few rows.
const WIDEST: usize = 1024;
/// How many words ahead the codes are prefetched.
const AHEAD: usize = 512;

/// `C[m, n] = A[m, k] × W[k, n]`, where a weight is `(code - zero) * scale` and each block of a
/// column has its own zero point and scale.
#[derive(Clone, Copy, Debug)]
pub struct BlockMatmul<'a> {
    /// The rows of A and C.
    pub m: usize,
    /// The columns of W and C.
    pub n: usize,
    /// The length of each sum, a multiple of `block`.
    pub k: usize,
    /// The left operand, without batch axes.
    pub a: Matrices<'a>,
    /// The length of a block, a multiple of 8.
    pub block: usize,
    /// A buffer that [`PackPlan::codes`](crate::PackPlan::codes) has filled.
    pub codes: *const u8,
    /// The `[k / block, n]` scales, packed by [`PackPlan::matmul`](crate::PackPlan::matmul).
    pub scales: *const u8,
    /// The zero points, packed like the scales. Without them all are 8.
    pub zeros: Option<*const u8>,
}

/// Computes a product with 4-bit weights and delivers it through `epilogue`.
///
/// # Safety
/// As for [`matmul()`](crate::matmul()).
pub unsafe fn block_matmul(
    context: &mut Context,
    op: &BlockMatmul,
    epilogue: &Epilogue,
) -> Result<(), Error> {
    let BlockMatmul { m, n, k, block, .. } = *op;
    let is_whole = block > 0 && block.is_multiple_of(CODES_PER_WORD) && k.is_multiple_of(block);
    require(is_whole, "4-bit weights need whole blocks, each a multiple of 8 long")?;
    let isa = context.isa();
    // SAFETY: the caller's promise.
    let open = |buffer, rows| Ok(unsafe { Packed::open(buffer, isa, [1, rows, n]) }?.panels(0));
    let coded = Coded {
        codes: open(op.codes, k / CODES_PER_WORD)?,
        scales: open(op.scales, k / block)?,
        zeros: op.zeros.map(|zeros| open(zeros, k / block)).transpose()?,
        words: block / CODES_PER_WORD,
    };
    let a = op.a.matrix(&[], 0);
    if m > FEW_ROWS {
        let products = Products {
            count: 1,
            m,
            n,
            k,
            format: Format::F32,
            left: Left::Strided(&|_| a),
            right: Right::Coded(&coded),
            origin: &|_| Position { batch: 0, row: 0, column: 0 },
            result_rows: m,
            epilogue: *epilogue,
        };
        // SAFETY: the caller's promise.
        return unsafe { products.run(context) };
    }
    if m == 0 || n == 0 {
        return Ok(());
    }
    let threads = context.pool().threads();
    let useful = useful_tasks(threads, volume([2, m, n, k]));
    let count = useful.max(n.div_ceil(WIDEST));
    let count = if useful > 1 { count.next_multiple_of(threads) } else { count };
    let columns = Split::new(n, isa.panel(), count);
    let shared = Unchecked((coded, a, epilogue));
    context.run_items(columns.count(), useful, m * columns.longest(), &|task, scratch| {
        let ((coded, a, epilogue), part) = (shared.get(), columns.piece(task));
        let at = Position { batch: 0, row: 0, column: part.start };
        let stage = View::rows(scratch, columns.longest());
        let (finish, size) = (epilogue.finish(at, stage), [m, part.len()]);
        // SAFETY: the caller's promise; tasks cover disjoint columns of the result.
        unsafe {
            vectorised!(isa, V => coded.multiply::<V>(*a, [m, k / block], part, &finish));
            epilogue.deliver(at, stage, size);
        }
    })
}

/// Packed 4-bit weights.
#[derive(Clone, Copy)]
pub(crate) struct Coded {
    codes: Panels,
    scales: Panels,
    zeros: Option<Panels>,
    /// The rows of `codes` in a block.
    words: usize,
}

/// The codes in a vector of words, each plus `shift`.
#[inline(always)]
fn steps<V: Vector>(words: V, shift: V) -> [V; CODES_PER_WORD] {
    let (halves, mut steps) = ([words, words.high_halves()], [shift; CODES_PER_WORD]);
    for (index, step) in steps.iter_mut().enumerate() {
        // Scaling a code down from its place takes no instruction of its own, as a shift would.
        let place = 1u16 << (index % 4 * 4);
        let placed = halves[index / 4].masked_integers(15 * place);
        *step = placed.scale_add(1.0 / f32::from(place), shift);
    }
    steps
}

impl Coded {
    /// The negated zero points of a block, for the vector that starts at `column`.
    #[inline(always)]
    unsafe fn shift<V: Vector>(&self, block: usize, column: usize) -> V {
        // SAFETY: the caller passes an element of the panels.
        unsafe {
            match self.zeros {
                Some(zeros) => V::splat(0.0) - zeros.load(block, column),
                None => V::splat(-8.0),
            }
        }
    }

    /// Writes part of the weights as floats. It starts at a word, and at a panel.
    ///
    /// # Safety
    /// The part lies within the weights, and `to` has room for it in whole panels.
    pub unsafe fn decode(&self, isa: Isa, rows: Range<usize>, columns: Range<usize>, to: Panels) {
        let words = rows.start / CODES_PER_WORD..rows.end / CODES_PER_WORD;
        // SAFETY: the caller's promise.
        unsafe { vectorised!(isa, V => self.decode_with::<V>(words, columns, to)) }
    }

    #[inline(always)]
    unsafe fn decode_with<V: Vector>(
        &self,
        words: Range<usize>,
        columns: Range<usize>,
        to: Panels,
    ) {
        for column in columns.clone().step_by(V::LANES) {
            let from = self.codes.vector(column, V::LANES);
            let mut to = to.vector(column - columns.start, V::LANES).cast_mut();
            for block in words.start / self.words..words.end.div_ceil(self.words) {
                let first = block * self.words;
                // SAFETY: the caller's promise; packed panels are padded to whole vectors.
                unsafe {
                    let (shift, scale) =
                        (self.shift(block, column), self.scales.load(block, column));
                    for word in first.max(words.start)..words.end.min(first + self.words) {
                        let codes = from.add(word * 2 * V::LANES);
                        prefetch(codes.wrapping_offset(self.codes.panel_stride));
                        for step in steps::<V>(V::load(codes), shift) {
                            (step * scale).store(to);
                            to = to.add(2 * V::LANES);
                        }
                    }
                }
            }
        }
    }

    /// Computes and finishes some columns of a few rows, a panel and a row at a time.
    #[inline(always)]
    unsafe fn multiply<V: Vector>(
        &self,
        a: View,
        [rows, blocks]: [usize; 2],
        columns: Range<usize>,
        finish: &Finish,
    ) {
        for column in columns.clone().step_by(2 * V::LANES) {
            for row in 0..rows {
                // SAFETY: the caller passes rows and columns of the product.
                unsafe {
                    let sums = self.sums::<V>(a.skip(row, 0), blocks, column);
                    for (start, sum) in (column..columns.end).step_by(V::LANES).zip(sums) {
                        finish.down(row).apply([[sum]], start - columns.start, columns.end - start);
                    }
                }
            }
        }
    }

    /// The product of one row and the panel that starts at `column`.
    #[inline(always)]
    unsafe fn sums<V: Vector>(&self, row: View, blocks: usize, column: usize) -> [V; 2] {
        let (mut codes, mut left) = (self.codes.vector(column, V::LANES), row);
        // SAFETY: the loops visit each term of the sums once.
        unsafe {
            let mut totals = [V::splat(0.0); 2];
            for block in 0..blocks {
                let shifts: [V; 2] =
                    [self.shift(block, column), self.shift(block, column + V::LANES)];
                // Two sums for each vector hide the latency of adding.
                let mut sums = [[V::splat(0.0); 2]; 2];
                for _ in 0..self.words {
                    prefetch(codes.wrapping_add(AHEAD));
                    for (half, sums) in sums.iter_mut().enumerate() {
                        let steps = steps(V::load(codes.add(half * V::LANES)), shifts[half]);
                        for (index, step) in steps.into_iter().enumerate() {
                            let factor = left.at(0, index).read_unaligned();
                            sums[index % 2] = step.scale_add(factor, sums[index % 2]);
                        }
                    }
                    (codes, left) = (codes.add(2 * V::LANES), left.skip(0, CODES_PER_WORD));
                }
                for (half, [even, odd]) in sums.into_iter().enumerate() {
                    let scale = self.scales.load(block, column + half * V::LANES);
                    totals[half] = (even + odd).mul_add(scale, totals[half]);
                }
            }
            totals
        }
    }
}
