//! Attention for too few queries to fill a vector, as in decoding. Reading the keys and values is
//! the whole cost, so each is read once, in place. The keys go along the lanes.

use super::softmax::{LOWEST, exp};
use super::{QueryBlock, carve, carved_size};
use crate::Attention;
use crate::matmul::block::Block;
use crate::panels::Panels;
use crate::simd::{LINE, MAX_LANES, Vector, prefetch, vectorised};
use crate::split::volume;
use crate::strip::Finish;
use crate::view::{View, copy};

/// The most queries.
pub(super) const ROWS: usize = 4;

fn sizes(op: &Attention) -> [usize; 5] {
    let by_query = |count: usize| volume([ROWS, count.saturating_add(MAX_LANES)]);
    [by_query(op.depth), by_query(op.keys), op.keys, by_query(op.value_depth), op.value_depth]
}

/// The floats of scratch for a block.
pub(super) fn scratch(op: &Attention) -> usize {
    carved_size(sizes(op))
}

/// # Safety
/// The block's operands are valid, its keys and values have adjacent columns, it has at most
/// [`ROWS`] rows, and `scratch` is as large as [`scratch`] says.
pub(super) unsafe fn run(block: &QueryBlock, scratch: *mut f32) {
    let QueryBlock { isa, op, .. } = *block;
    let [queries, scores, mask, results, spare] = carve(scratch, sizes(op));
    let queries = View::rows(queries, op.depth.next_multiple_of(isa.lanes()));
    let scores = View::rows(scores, op.keys.next_multiple_of(isa.lanes()));
    let results = View::rows(results, op.value_depth);
    let mut totals = [0.0; ROWS];
    // SAFETY: the caller's promise; every matrix in the scratch has room for the block's rows.
    unsafe {
        for (rows, from) in block.runs(&op.q) {
            copy(isa, from, queries.skip(rows.start, 0), [rows.len(), op.depth]);
        }
        vectorised!(isa, V => score::<V>(block, queries, scores));
        for (row, total) in totals[..block.rows.len()].iter_mut().enumerate() {
            let mask = op.mask.map(|operand| {
                let at = block.rows.start + row;
                let from = operand.matrix(op.batch, block.first_member + at / op.queries);
                copy(isa, from.skip(at % op.queries, 0), View::rows(mask, 0), [1, op.keys]);
                mask.cast_const()
            });
            *total =
                vectorised!(isa, V => softmax::<V>(scores.at(row, 0).cast_mut(), mask, op.keys));
        }
        let product = Block::new(scores, Panels::in_place(isa, block.values), op.keys);
        product.multiply(isa, &Finish::store(results), [block.rows.len(), op.value_depth]);
        block.store(results, totals.as_ptr(), spare);
    }
}

/// Writes the scaled scores.
#[inline(always)]
unsafe fn score<V: Vector>(block: &QueryBlock, queries: View, scores: View) {
    let Attention { keys, depth, scale, .. } = *block.op;
    let (whole, rest) = (depth - depth % V::LANES, depth % V::LANES);
    for index in 0..keys {
        // Memory serves two streams faster than one, so the values are fetched beside the keys.
        for at in (0..block.op.value_depth).step_by(LINE) {
            prefetch(block.values.at(index, at));
        }
        for row in 0..block.rows.len() {
            let (query, key) = (queries.at(row, 0), block.keys.at(index, 0));
            // SAFETY: the indices are in range.
            unsafe {
                let mut sum = V::splat(0.0);
                for at in (0..whole).step_by(V::LANES) {
                    sum = V::load(query.add(at)).mul_add(V::load(key.add(at)), sum);
                }
                if rest > 0 {
                    sum = V::load_partial(query.add(whole), rest)
                        .mul_add(V::load_partial(key.add(whole), rest), sum);
                }
                scores.at(row, index).cast_mut().write(sum.sum() * scale);
            }
        }
    }
}

/// Turns a row of scores into weights, and returns the total that they were divided by.
#[inline(always)]
unsafe fn softmax<V: Vector>(scores: *mut f32, mask: Option<*const f32>, keys: usize) -> f32 {
    let padded = keys.next_multiple_of(V::LANES);
    // SAFETY: the row has room for whole vectors, and the mask is read only up to `keys`.
    unsafe {
        for key in keys..padded {
            scores.add(key).write(f32::NEG_INFINITY);
        }
        let mut top = V::splat(LOWEST);
        for key in (0..padded).step_by(V::LANES) {
            let mut score = V::load(scores.add(key));
            if let Some(mask) = mask {
                score = score + V::load_up_to(mask.add(key), keys - key);
                score.store(scores.add(key));
            }
            top = top.at_least(score);
        }
        let top = V::splat(top.highest());
        let mut totals = V::splat(0.0);
        for key in (0..padded).step_by(V::LANES) {
            let weight = exp(V::load(scores.add(key)) - top);
            weight.store(scores.add(key));
            totals = totals + weight;
        }
        let total = totals.sum();
        for key in (0..padded).step_by(V::LANES) {
            (V::load(scores.add(key)) * V::splat(1.0 / total)).store(scores.add(key));
        }
        total
    }
}
