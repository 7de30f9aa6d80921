//! Attention for a block of queries, over one block of keys at a time, with an online softmax.
//!
//! Everything is held transposed, with the queries along the lanes. The softmax then needs no
//! operation across lanes, the weights come out in the layout that the second product wants, and
//! the keys and values are left operands, which need no packing.

use super::softmax::{LOWEST, exp};
use super::{QueryBlock, carve, carved_size};
use crate::Attention;
use crate::matmul::block::Block;
use crate::panels::Panels;
use crate::simd::{LINE, Vector, spread, vectorised};
use crate::split::{Split, volume};
use crate::strip::{Finish, STRIP_ROWS};
use crate::view::{View, copy};

/// The most queries in a block.
pub(super) const ROWS: usize = 128;
/// The most keys in a block.
const KEYS: usize = 132;

fn sizes(op: &Attention, rows: usize) -> [usize; 7] {
    let by_query = |count| volume([count, spread(rows)]);
    let values = volume([KEYS, spread(op.value_depth)]);
    [
        by_query(op.depth),
        by_query(KEYS),
        by_query(KEYS),
        by_query(op.value_depth),
        values,
        rows + LINE,
        rows + LINE,
    ]
}

/// The floats of scratch for a block of up to `rows` queries.
pub(super) fn scratch(op: &Attention, rows: usize) -> usize {
    carved_size(sizes(op, rows))
}

/// # Safety
/// The block's operands are valid, and `scratch` is as large as [`scratch`] says.
pub(super) unsafe fn run(block: &QueryBlock, scratch: *mut f32) {
    let QueryBlock { isa, op, .. } = *block;
    let [queries, scores, mask, results, values, highest, totals] =
        carve(scratch, sizes(op, block.rows.len()));
    let (width, stride) =
        (block.rows.len().next_multiple_of(isa.lanes()), spread(block.rows.len()));
    let [queries, scores, mask, results] =
        [queries, scores, mask, results].map(|data| View::rows(data, stride));
    let values_copy = View::rows(values, spread(op.value_depth));
    let state = State { op, width, scores, mask, results, highest, totals };
    let constant = |value: &f32| View::new(value, 0, 0);

    // SAFETY: the caller's promise; every matrix in the scratch has room for `width` queries.
    unsafe {
        // Lanes past the last query are never stored, but stale subnormals in them would be slow.
        let padding = width - block.rows.len();
        copy(isa, constant(&0.0), queries.skip(0, block.rows.len()), [op.depth, padding]);
        block.load_transposed(&op.q, 0..op.depth, queries);
        copy(isa, constant(&0.0), results, [op.value_depth, width]);
        copy(isa, constant(&0.0), View::rows(totals, 0), [1, width]);
        copy(isa, constant(&LOWEST), View::rows(highest, 0), [1, width]);

        for keys in
            Split::at_most(op.keys, STRIP_ROWS, KEYS).pieces().filter(|keys| !keys.is_empty())
        {
            let product = Block::new(
                block.keys.skip(keys.start, 0),
                Panels::in_place(isa, queries),
                op.depth,
            );
            product.multiply(isa, &Finish::store(scores), [keys.len(), width]);
            if let Some(operand) = &op.mask {
                block.load_transposed(operand, keys.clone(), mask);
            }
            vectorised!(isa, V => state.weigh::<V>(keys.len()));

            // The product walks down columns of the values, which thrashes the cache when their rows
            // are a multiple of a large power of two apart.
            let mut values = block.values.skip(keys.start, 0);
            if values.column_stride == 1 && values.row_stride % 256 == 0 && width > isa.panel() {
                copy(isa, values, values_copy, [keys.len(), op.value_depth]);
                values = values_copy;
            }
            let product =
                Block::new(values.transposed(), Panels::in_place(isa, scores), keys.len());
            Block { start: Some(results), ..product }.multiply(
                isa,
                &Finish::store(results),
                [op.value_depth, width],
            );
        }
        vectorised!(isa, V => state.normalise::<V>());
        block.store(results.transposed(), totals, values);
    }
}

/// The online softmax of `width` queries, a multiple of the lanes. Each matrix has one column for
/// each query.
struct State<'a> {
    op: &'a Attention<'a>,
    width: usize,
    scores: View,
    mask: View,
    /// The weighted sums of the values so far.
    results: View,
    /// The highest score so far, to which all weights are relative.
    highest: *mut f32,
    /// The sum of the weights so far.
    totals: *mut f32,
}

impl State<'_> {
    /// Turns the raw scores of `keys` keys into weights, and rescales what came before them.
    #[inline(always)]
    unsafe fn weigh<V: Vector>(&self, keys: usize) {
        let mut query = 0;
        // SAFETY: the queries are below `width`.
        unsafe {
            while query + 2 * V::LANES <= self.width {
                self.weigh_queries::<V, 2>(keys, query);
                query += 2 * V::LANES;
            }
            if query < self.width {
                self.weigh_queries::<V, 1>(keys, query);
            }
        }
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    unsafe fn weigh_queries<V: Vector, const W: usize>(&self, keys: usize, query: usize) {
        let Self { scores, mask, results, highest, totals, .. } = *self;
        let (scale, is_masked, value_depth) =
            (self.op.scale, self.op.mask.is_some(), self.op.value_depth);
        // SAFETY: the caller passes `W` vectors of queries, and a count of keys that fits.
        unsafe {
            let mut before = [V::splat(0.0); W];
            for w in 0..W {
                before[w] = V::load(highest.add(query + w * V::LANES));
            }
            let mut top = before;
            for key in 0..keys {
                for w in 0..W {
                    let column = query + w * V::LANES;
                    let at = scores.at(key, 0).add(column).cast_mut();
                    let mut score = V::load(at) * V::splat(scale);
                    if is_masked {
                        score = score + V::load(mask.at(key, 0).add(column));
                    }
                    score.store(at);
                    top[w] = top[w].at_least(score);
                }
            }
            let mut total = [V::splat(0.0); W];
            for key in 0..keys {
                for w in 0..W {
                    let at = scores.at(key, 0).add(query + w * V::LANES).cast_mut();
                    let weight = exp(V::load(at) - top[w]);
                    weight.store(at);
                    total[w] = total[w] + weight;
                }
            }
            for w in 0..W {
                let (column, shrink) = (query + w * V::LANES, exp(before[w] - top[w]));
                top[w].store(highest.add(column));
                V::load(totals.add(column)).mul_add(shrink, total[w]).store(totals.add(column));
                for row in 0..value_depth {
                    let at = results.at(row, 0).add(column).cast_mut();
                    (V::load(at) * shrink).store(at);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn normalise<V: Vector>(&self) {
        for query in (0..self.width).step_by(V::LANES) {
            // SAFETY: the queries are below `width`.
            unsafe {
                let factor = V::splat(1.0) / V::load(self.totals.add(query));
                for row in 0..self.op.value_depth {
                    let at = self.results.at(row, 0).add(query).cast_mut();
                    (V::load(at) * factor).store(at);
                }
            }
        }
    }
}
