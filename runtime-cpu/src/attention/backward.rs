//! The gradients of attention, a block of queries at a time, in memory linear in the keys.
//!
//! A block's scores against all the keys that it sees are computed again, with the queries along the
//! lanes. So neither the result nor any sum of the forward pass is needed, and there are five
//! products in all. One task takes a whole head, since each block adds to the gradients of every key
//! and value, and threads never share a sum.

use std::ops::Range;

use super::masks::{CELL, Sight, Summary, magnitude};
use super::softmax::{LOWEST, Scores};
use super::{Attention, QueryBlock, carve, carved_size};
use crate::context::Unchecked;
use crate::matmul::block::Block;
use crate::panels::Panels;
use crate::simd::{MAX_LANES, Vector, spread, vectorised};
use crate::split::{Split, chunks, useful_tasks, volume};
use crate::strip::Finish;
use crate::view::{View, copy};
use crate::{Context, Error, Isa, Matrices};

/// The most queries in a block. A taller one would skip less of a causal mask.
const ROWS: usize = 64;
/// The most keys in one step of a sum, and in one question to the summary of a mask.
const KEYS: usize = 16 * CELL;

/// Computes the gradients of the queries, the keys and the values, from that of the result. They go
/// one below another in `op.out`, which is `[batch.., queries + 2 * keys, max(depth, value_depth)]`.
///
/// # Safety
/// As for [`attention`](super::attention()), and `gradient` is `[batch.., queries, value_depth]`.
pub unsafe fn attention_gradient(
    context: &mut Context,
    op: &Attention,
    gradient: Matrices,
) -> Result<(), Error> {
    op.check(Some(gradient))?;
    let (isa, heads) = (context.isa(), op.batch.iter().product());
    if heads == 0 {
        return Ok(());
    }
    let work = volume([heads, op.queries, op.keys, 3 * (op.depth + op.value_depth) + 16]);
    let wanted = useful_tasks(context.pool().threads(), work);
    // SAFETY: the caller's promise, and nothing else here uses the shared scratch.
    let summary = if op.queries == 0 { None } else { unsafe { Summary::new(context, op, heads) }? };
    let shared = Unchecked((op, gradient, summary));
    context.run_items(heads, wanted, carved_size(sizes(op)), &|head, scratch| {
        let (op, gradient, summary) = shared.get();
        // SAFETY: the caller's promise; each head writes its own matrix of the output.
        unsafe { Head::new(isa, op, gradient, scratch).run(head, summary.as_ref()) }
    })
}

/// The rows and columns of each matrix of a [`Head`].
fn shapes(op: &Attention) -> [[usize; 2]; 7] {
    let (keys, widest) = (op.keys, op.depth.max(op.value_depth));
    let by_key = |columns| [keys, columns];
    let (depth, width) = (by_key(op.depth), by_key(op.value_depth));
    [by_key(ROWS), by_key(ROWS), [widest, ROWS], [ROWS, widest], depth, depth, width]
}

fn sizes(op: &Attention) -> [usize; 7] {
    shapes(op).map(|[rows, columns]| volume([rows, spread(columns)]))
}

/// The scratch for one head.
struct Head<'a> {
    isa: Isa,
    op: &'a Attention<'a>,
    gradient: &'a Matrices<'a>,
    /// A block's weights, with a row for each key that it sees.
    weights: View,
    /// Likewise its mask, then the gradient of its weights, and then that of its raw scores.
    slopes: View,
    /// The block's rows of an operand, transposed and as they are.
    columns: View,
    rows: View,
    keys: View,
    of_keys: View,
    of_values: View,
}

impl<'a> Head<'a> {
    fn new(isa: Isa, op: &'a Attention, gradient: &'a Matrices, scratch: *mut f32) -> Self {
        let (starts, shapes) = (carve(scratch, sizes(op)), shapes(op));
        let [weights, slopes, columns, rows, keys, of_keys, of_values] =
            std::array::from_fn(|at| View::rows(starts[at], spread(shapes[at][1])));
        Self { isa, op, gradient, weights, slopes, columns, rows, keys, of_keys, of_values }
    }

    unsafe fn run(&self, head: usize, summary: Option<&Summary>) {
        let Self { isa, op, .. } = *self;
        let [keys, values, out] = [op.k, op.v, op.out].map(|of| of.matrix(op.batch, head));
        let widest = op.depth.max(op.value_depth);
        // SAFETY: the caller passes a head of valid operands, and the scratch has these sizes.
        unsafe {
            let store = |from: View, first: usize, [rows, columns]: [usize; 2]| {
                copy(isa, from, out.skip(first, 0), [rows, columns]);
                self.clear(out.skip(first, columns), [rows, widest - columns]);
            };
            copy(isa, keys, self.keys, [op.keys, op.depth]);
            self.clear(self.of_keys, [op.keys, op.depth]);
            self.clear(self.of_values, [op.keys, op.value_depth]);
            let blocks = Split::at_most(op.queries, MAX_LANES, ROWS);
            for rows in blocks.pieces().filter(|rows| !rows.is_empty()) {
                let (first, size) = (rows.start, [rows.len(), op.depth]);
                let block =
                    QueryBlock { isa, op, group: head, first_member: head, rows, keys, values };
                self.differentiate(&block, summary);
                store(self.rows, first, size);
            }
            store(self.of_keys, op.queries, [op.keys, op.depth]);
            store(self.of_values, op.queries + op.keys, [op.keys, op.value_depth]);
        }
    }

    /// Adds a block's share to the gradients of the keys and values, and leaves its own in `rows`.
    unsafe fn differentiate(&self, block: &QueryBlock, summary: Option<&Summary>) {
        let Self { isa, op, weights, slopes, .. } = *self;
        let count = block.rows.len();
        let own = |of: &Matrices| of.matrix(op.batch, block.group).skip(block.rows.start, 0);
        let (queries, gradient) = (own(&op.q), own(self.gradient));
        let all = Sight { keys: 0..op.keys, masked: op.mask.map_or(0..0, |_| 0..op.keys) };
        // SAFETY: the caller's promise, and the sights lie within the keys.
        unsafe {
            let is_finite =
                |_: &&Summary| magnitude(isa, gradient, [count, op.value_depth]).is_finite();
            let mut sight = summary.filter(is_finite).map_or(all.clone(), |it| sight(it, block));
            let mut totals = self.weigh(block, &sight);
            // The weights of a query that sees nothing are NaN, for the hidden keys too.
            if !op.zero_nan && sight != all && !totals[..count].iter().all(|&total| total > 0.0) {
                (totals, sight) = (self.weigh(block, &all), all);
            }
            let Range { start, end } = sight.keys;
            let seen = end - start;
            self.against(
                block,
                block.values.skip(start, 0),
                gradient,
                [seen, op.value_depth],
                slopes,
            );
            vectorised!(isa, V => self.through_softmax::<V>(&totals, [seen, count]));

            for (left, right, sums, columns) in [
                (weights, gradient, self.of_values, op.value_depth),
                (slopes, queries, self.of_keys, op.depth),
            ] {
                copy(isa, right, self.rows, [count, columns]);
                self.add_product(left, self.rows, sums.skip(start, 0), [seen, count, columns]);
            }
            self.clear(self.rows, [count, op.depth]);
            for part in chunks(0..seen, KEYS) {
                let (left, right) =
                    (slopes.skip(part.start, 0), self.keys.skip(start + part.start, 0));
                self.add_product(
                    left.transposed(),
                    right,
                    self.rows,
                    [count, part.len(), op.depth],
                );
            }
        }
    }

    /// Fills `weights` with exponentials, and gives the sum of each query's.
    unsafe fn weigh(&self, block: &QueryBlock, Sight { keys, masked }: &Sight) -> [f32; ROWS] {
        let Self { isa, op, weights, slopes, .. } = *self;
        let queries = op.q.matrix(op.batch, block.group).skip(block.rows.start, 0);
        let skipped = masked.start.saturating_sub(keys.start);
        let mut totals = [0.0; ROWS];
        // SAFETY: the caller passes keys that exist, and a block has at most `ROWS` queries.
        unsafe {
            self.against(
                block,
                self.keys.skip(keys.start, 0),
                queries,
                [keys.len(), op.depth],
                weights,
            );
            if let Some(mask) = op.mask.as_ref().filter(|_| !masked.is_empty()) {
                block.load_transposed(mask, masked.clone(), slopes.skip(skipped, 0));
            }
            let (keys, masked) = (keys.len(), skipped..skipped + masked.len());
            let scores = Scores { scores: weights, mask: slopes, keys, masked, scale: op.scale };
            vectorised!(isa, V => sum_exponentials::<V>(&scores, &mut totals, block.rows.len()));
        }
        totals
    }

    /// Writes the product of `[keys, depth]` of `left` with the block's rows of another operand.
    unsafe fn against(
        &self,
        block: &QueryBlock,
        left: View,
        rows: View,
        [keys, depth]: [usize; 2],
        to: View,
    ) {
        let (isa, count) = (self.isa, block.rows.len());
        let width = count.next_multiple_of(isa.lanes());
        // SAFETY: the caller's promise, and the scratch has room for whole vectors.
        unsafe {
            copy(isa, rows.transposed(), self.columns, [depth, count]);
            self.clear(self.columns.skip(0, count), [depth, width - count]);
            if keys > 0 {
                let product = Block::new(left, Panels::in_place(isa, self.columns), depth);
                product.multiply(isa, &Finish::store(to), [keys, width]);
            }
        }
    }

    /// Normalises the weights, and turns their gradient into that of the raw scores.
    #[inline(always)]
    unsafe fn through_softmax<V: Vector>(&self, totals: &[f32; ROWS], [keys, count]: [usize; 2]) {
        let Attention { scale, zero_nan, .. } = *self.op;
        for query in (0..count).step_by(V::LANES) {
            let at = |of: View, key: usize| of.at(key, 0).wrapping_add(query).cast_mut();
            // SAFETY: the scratch has room for whole vectors.
            unsafe {
                let zero = V::splat(0.0);
                let (factor, mut mean) =
                    (V::splat(1.0) / V::load(totals.as_ptr().add(query)), zero);
                for key in 0..keys {
                    let weight = V::load(at(self.weights, key)) * factor;
                    let weight = if zero_nan { zero.at_least(weight) } else { weight };
                    weight.store(at(self.weights, key));
                    mean = weight.mul_add(V::load(at(self.slopes, key)), mean);
                }
                for key in 0..keys {
                    let weight = V::load(at(self.weights, key)) * V::splat(scale);
                    (weight * (V::load(at(self.slopes, key)) - mean)).store(at(self.slopes, key));
                }
            }
        }
    }

    unsafe fn add_product(&self, left: View, right: View, sums: View, [m, k, n]: [usize; 3]) {
        if m > 0 && n > 0 {
            let product = Block::new(left, Panels::in_place(self.isa, right), k);
            let product = Block { start: Some(sums), ..product };
            // SAFETY: the caller passes matrices of these sizes.
            unsafe { product.multiply(self.isa, &Finish::store(sums), [m, n]) };
        }
    }

    unsafe fn clear(&self, matrix: View, size: [usize; 2]) {
        // SAFETY: the caller passes a writable matrix of this size.
        unsafe { copy(self.isa, View::new(&0.0, 0, 0), matrix, size) };
    }
}

/// What a block sees of all the keys.
unsafe fn sight(summary: &Summary, block: &QueryBlock) -> Sight {
    let join = |a: Range<usize>, b: Range<usize>| match (a.is_empty(), b.is_empty()) {
        (_, true) => a,
        (true, _) => b,
        _ => a.start..b.end,
    };
    // SAFETY: the caller passes a valid block.
    let bound = unsafe { summary.bound(block) };
    let parts = chunks(0..block.op.keys, KEYS).map(|keys| summary.sight(block, bound, keys));
    // Whatever lies between two seen keys is taken too, and may be masked.
    parts.fold(Sight::default(), |before, part| {
        let has_gap = !before.keys.is_empty() && part.keys.start > before.keys.end;
        let gap = if has_gap { before.keys.end..part.keys.start } else { 0..0 };
        let masked = join(join(before.masked, gap), part.masked);
        Sight { keys: join(before.keys, part.keys), masked }
    })
}

#[inline(always)]
unsafe fn sum_exponentials<V: Vector>(scores: &Scores, totals: &mut [f32; ROWS], count: usize) {
    for query in (0..count).step_by(V::LANES) {
        // SAFETY: the scratch and the totals have room for whole vectors.
        unsafe {
            let [_, [total]] = scores.exponentiate(query, [V::splat(LOWEST)]);
            total.store(totals.as_mut_ptr().add(query));
        }
    }
}
