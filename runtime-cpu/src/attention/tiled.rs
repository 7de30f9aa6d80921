//! Attention for a block of queries, over one block of keys at a time, with an online softmax.
//!
//! Everything is held transposed, with the queries along the lanes. The softmax then needs no
//! operation across lanes, the weights come out in the layout that the second product wants, and
//! the keys and values are left operands, which need no packing.

use std::ops::Range;

use super::masks::{CELL, Sight, Summary};
use super::softmax::{LOWEST, Scores, exp};
use super::{QueryBlock, carve, carved_size};
use crate::Attention;
use crate::matmul::block::Block;
use crate::panels::Panels;
use crate::simd::{LINE, Vector, spread, vectorised};
use crate::split::{Split, volume};
use crate::strip::Finish;
use crate::view::{View, copy};

/// The most queries in a block.
pub(super) const ROWS: usize = 128;
/// The most keys in a block.
const KEYS: usize = 9 * CELL;
/// The most panels of queries in a block, at four lanes.
const PANELS: usize = ROWS / 8;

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
pub(super) unsafe fn run(block: &QueryBlock, summary: Option<&Summary>, scratch: *mut f32) {
    let QueryBlock { isa, op, .. } = *block;
    let [queries, scores, mask, results, values, highest, totals] =
        carve(scratch, sizes(op, block.rows.len()));
    let (width, stride) =
        (block.rows.len().next_multiple_of(isa.lanes()), spread(block.rows.len()));
    let [queries, scores, mask, results] =
        [queries, scores, mask, results].map(|data| View::rows(data, stride));
    let panels = block.rows.len().div_ceil(isa.panel());
    let panel = |index: usize| block.part(index * isa.panel()..(index + 1) * isa.panel());
    let values_copy = View::rows(values, spread(op.value_depth));
    let state = State { op, width, queries, scores, mask, results, highest, totals };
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

        let mut bounds = [f32::INFINITY; PANELS];
        if let Some(summary) = summary {
            (0..panels).for_each(|index| bounds[index] = summary.bound(&panel(index)));
        }

        let sights = &mut <[Sight; PANELS]>::default()[..panels];
        for keys in Split::at_most(op.keys, CELL, KEYS).pieces() {
            for (index, sight) in sights.iter_mut().enumerate() {
                *sight = match summary {
                    Some(summary) => summary.sight(&panel(index), bounds[index], keys.clone()),
                    None => {
                        Sight { keys: keys.clone(), masked: op.mask.map_or(0..0, |_| keys.clone()) }
                    }
                };
            }
            if sights.iter().all(|sight| sight.keys.is_empty()) {
                continue;
            }
            // The product walks down columns of the values, which thrashes the cache when their rows
            // are a multiple of several cache lines apart.
            let mut values = block.values.skip(keys.start, 0);
            if values.column_stride == 1 && values.row_stride % 64 == 0 && width > 2 * isa.panel() {
                copy(isa, values, values_copy, [keys.len(), op.value_depth]);
                values = values_copy;
            }
            // Neighbouring panels that see the same keys go together.
            let mut end = 0;
            for alike in sights.chunk_by(Sight::eq) {
                let (sight, rows) = (&alike[0], end..width.min(end + alike.len() * isa.panel()));
                end = rows.end;
                if !sight.keys.is_empty() {
                    let values = values.skip(sight.keys.start - keys.start, 0);
                    state.part(rows.clone()).attend(&block.part(rows), sight, values);
                }
            }
        }
        vectorised!(isa, V => state.normalise::<V>());
        block.store(results.transposed(), totals, values);
    }
}

/// The online softmax of `width` queries, a multiple of the lanes. Each matrix has one column for
/// each query.
#[derive(Clone, Copy)]
struct State<'a> {
    op: &'a Attention<'a>,
    width: usize,
    queries: View,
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
    /// The state of some of the queries. Scores and masks last for one step, and so need not move.
    fn part(self, queries: Range<usize>) -> Self {
        Self {
            width: queries.len(),
            queries: self.queries.skip(0, queries.start),
            results: self.results.skip(0, queries.start),
            highest: self.highest.wrapping_add(queries.start),
            totals: self.totals.wrapping_add(queries.start),
            ..self
        }
    }

    /// Takes in the keys that the queries of `block` see, and the `values` of those.
    unsafe fn attend(&self, block: &QueryBlock, Sight { keys, masked }: &Sight, values: View) {
        let (Self { op, width, queries, scores, mask, results, .. }, isa) = (*self, block.isa);
        let skipped = masked.start.saturating_sub(keys.start);
        // SAFETY: the caller passes no more keys than a block has, and their values.
        unsafe {
            let left = block.keys.skip(keys.start, 0);
            let product = Block::new(left, Panels::in_place(isa, queries), op.depth);
            product.multiply(isa, &Finish::store(scores), [keys.len(), width]);
            if let Some(operand) = op.mask.as_ref().filter(|_| !masked.is_empty()) {
                block.load_transposed(operand, masked.clone(), mask.skip(skipped, 0));
            }
            vectorised!(isa, V => self.weigh::<V>(keys.len(), &(skipped..skipped + masked.len())));
            let product =
                Block::new(values.transposed(), Panels::in_place(isa, scores), keys.len());
            let size = [op.value_depth, width];
            Block { start: Some(results), ..product }.multiply(isa, &Finish::store(results), size);
        }
    }

    /// Turns the raw scores of `keys` keys into weights, and rescales what came before them.
    #[inline(always)]
    unsafe fn weigh<V: Vector>(&self, keys: usize, masked: &Range<usize>) {
        let mut query = 0;
        // SAFETY: the queries are below `width`.
        unsafe {
            while query + 2 * V::LANES <= self.width {
                self.weigh_queries::<V, 2>(keys, masked, query);
                query += 2 * V::LANES;
            }
            if query < self.width {
                self.weigh_queries::<V, 1>(keys, masked, query);
            }
        }
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    unsafe fn weigh_queries<V: Vector, const W: usize>(
        &self,
        keys: usize,
        masked: &Range<usize>,
        query: usize,
    ) {
        let Self { scores, mask, results, highest, totals, .. } = *self;
        let (scale, value_depth) = (self.op.scale, self.op.value_depth);
        // SAFETY: the caller passes `W` vectors of queries, and a count of keys that fits.
        unsafe {
            let mut before = [V::splat(0.0); W];
            for w in 0..W {
                before[w] = V::load(highest.add(query + w * V::LANES));
            }
            let part = Scores { scores, mask, keys, masked: masked.clone(), scale };
            let [top, total] = part.exponentiate(query, before);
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
