//! Fused attention.

mod backward;
mod few;
mod masks;
mod softmax;
mod tiled;

use std::ops::Range;

pub use self::backward::attention_gradient;
use self::masks::Summary;
use crate::context::Unchecked;
use crate::error::require;
use crate::simd::LINE;
use crate::split::{Split, volume};
use crate::view::{View, copy};
use crate::{Context, Error, Isa, Matrices};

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

impl Attention<'_> {
    fn check(&self, gradient: Option<Matrices>) -> Result<(), Error> {
        let operands = [self.q, self.k, self.v, self.out].into_iter().chain(self.mask);
        let has_ranks = operands.chain(gradient).all(|x| x.batch_strides.len() == self.batch.len());
        require(has_ranks, "attention needs one stride for each batch axis")
    }
}

/// Computes attention.
///
/// # Safety
/// Every element that the descriptor addresses must be valid, and no other thread may write an
/// input or touch the output during the call.
pub unsafe fn attention(context: &mut Context, op: &Attention) -> Result<(), Error> {
    op.check(None)?;
    if op.batch.contains(&0) || op.queries == 0 || op.value_depth == 0 {
        return Ok(());
    }
    // Consecutive batch indices with the same keys and values form a group, whose queries are the
    // rows of one problem: the keys and values are then read once for all of them.
    let shares = |&axis: &usize| {
        op.batch[axis] == 1 || op.k.batch_strides[axis] == 0 && op.v.batch_strides[axis] == 0
    };
    let members: usize =
        (0..op.batch.len()).rev().take_while(shares).map(|axis| op.batch[axis]).product();
    let (groups, rows) = (op.batch.iter().product::<usize>() / members, members * op.queries);

    let (isa, threads) = (context.isa(), context.pool().threads());
    let is_few = rows <= few::ROWS && op.k.column_stride == 1 && op.v.column_stride == 1;
    let wanted = context.useful_tasks(volume([
        groups,
        rows.max(8),
        op.keys,
        op.depth + op.value_depth + 16,
    ]));
    let most = context.candidate.rows.of(tiled::ROWS).min(tiled::ROWS);
    let mut blocks = Split::at_most(rows, isa.tile(), most);
    if groups * blocks.count() < wanted.min(threads) {
        blocks = Split::new(rows, isa.panel(), threads.div_ceil(groups));
    }
    let floats = if is_few { few::scratch(op) } else { tiled::scratch(op, blocks.longest()) };

    // With few queries the whole cost is reading the keys and values. Deciding which to skip would
    // read them too, so it would save nothing.
    // SAFETY: the caller's promise, and nothing else here uses the shared scratch.
    let summary = if is_few { None } else { unsafe { Summary::new(context, op, groups) }? };
    let shared = Unchecked((op, summary));
    context.run_items(groups * blocks.count(), wanted, floats, &|index, scratch| {
        let ((op, summary), group) = (shared.get(), index / blocks.count());
        let first_member = group * members;
        let [keys, values] = [op.k, op.v].map(|operand| operand.matrix(op.batch, first_member));
        // Under a causal mask the last rows take longest, and so should not be left to the end.
        let rows = blocks.piece(blocks.count() - 1 - index % blocks.count());
        let block = QueryBlock { isa, op, group, first_member, rows, keys, values };
        // SAFETY: the caller's promise; blocks write different rows of the output.
        unsafe {
            if is_few {
                few::run(&block, scratch)
            } else {
                tiled::run(&block, summary.as_ref(), scratch)
            }
        }
    })
}

/// Some rows of a group: queries, counted across its members, that share keys and values.
struct QueryBlock<'a> {
    isa: Isa,
    op: &'a Attention<'a>,
    group: usize,
    first_member: usize,
    rows: Range<usize>,
    keys: View,
    values: View,
}

impl QueryBlock<'_> {
    /// Some of the block's rows, as a block.
    fn part(&self, rows: Range<usize>) -> Self {
        let Range { start, end } = self.rows;
        Self { rows: start + rows.start..end.min(start + rows.end), ..*self }
    }

    /// The batch index and the queries of each member of the group that has rows in the block.
    fn members(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let (Range { start, end }, queries, first) =
            (self.rows.clone(), self.op.queries, self.first_member);
        (start / queries..end.div_ceil(queries)).map(move |member| {
            let before = member * queries;
            (first + member, start.saturating_sub(before)..queries.min(end - before))
        })
    }

    /// For each of those members, its rows within the block and those rows of `operand`.
    fn runs(&self, operand: &Matrices) -> impl Iterator<Item = (Range<usize>, View)> {
        let mut end = 0;
        self.members().map(move |(member, queries)| {
            end += queries.len();
            (end - queries.len()..end, operand.matrix(self.op.batch, member).skip(queries.start, 0))
        })
    }

    /// Copies `columns` of the block's rows of `operand` to `to`, transposed.
    unsafe fn load_transposed(&self, operand: &Matrices, columns: Range<usize>, to: View) {
        for (rows, from) in self.runs(operand) {
            let from = from.skip(0, columns.start).transposed();
            // SAFETY: the caller passes columns of the operand and room for them.
            unsafe { copy(self.isa, from, to.skip(0, rows.start), [columns.len(), rows.len()]) };
        }
    }

    /// Writes the block's `results`, which have been divided by the rows' `totals` of weights.
    /// `spare` has room for one value.
    unsafe fn store(&self, results: View, totals: *const f32, spare: *mut f32) {
        let (op, mut has_blank) = (self.op, false);
        for (rows, to) in self.runs(&op.out) {
            // SAFETY: these rows exist in the results, the totals and the output.
            unsafe {
                copy(self.isa, results.skip(rows.start, 0), to, [rows.len(), op.value_depth]);
                for (index, row) in rows.enumerate() {
                    // Any other total is at least 1, the weight of the highest score.
                    let total = totals.add(row).read();
                    if (op.zero_nan || op.keys == 0) && (total == 0.0 || total.is_nan()) {
                        if !std::mem::replace(&mut has_blank, true) {
                            self.weigh_by_zero(spare);
                        }
                        copy(
                            self.isa,
                            View::rows(spare, 0),
                            to.skip(index, 0),
                            [1, op.value_depth],
                        );
                    }
                }
            }
        }
    }

    /// The result of a row of zero weights: zero, but NaN in a column whose values are not finite.
    unsafe fn weigh_by_zero(&self, to: *mut f32) {
        // SAFETY: the caller passes aligned scratch with room for one value.
        let sums = unsafe { std::slice::from_raw_parts_mut(to, self.op.value_depth) };
        sums.fill(0.0);
        for key in 0..self.op.keys {
            for (column, sum) in sums.iter_mut().enumerate() {
                // SAFETY: the indices are in range.
                *sum += 0.0 * unsafe { self.values.at(key, column).read_unaligned() };
            }
        }
    }
}

/// Cuts scratch into pieces of the given sizes, each starting a cache line.
fn carve<const N: usize>(mut scratch: *mut f32, sizes: [usize; N]) -> [*mut f32; N] {
    sizes.map(|size| {
        let piece = scratch;
        scratch = scratch.wrapping_add(size.next_multiple_of(LINE));
        piece
    })
}

/// The scratch that [`carve`] needs.
fn carved_size<const N: usize>(sizes: [usize; N]) -> usize {
    sizes.into_iter().fold(LINE * N, usize::saturating_add)
}
