//! Finding the keys that a mask hides from a panel of queries, so that they can be skipped.
//!
//! Each distinct mask is summarised once, in cells of a few queries by a few keys. A cell is hidden
//! when its weights are zero whatever the scores: it lies so far below the highest entry of each row
//! that a bound on the scores cannot close the gap. That covers -∞, the lowest float and -10000
//! alike. The bound is infinite if an operand is not finite, so every NaN still appears.
//!
//! The answers depend on the panel, and not on how panels are dealt out to threads.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::QueryBlock;
use crate::context::Unchecked;
use crate::simd::{MAX_LANES, Vector, vectorised};
use crate::split::{chunks, useful_tasks, volume};
use crate::view::{View, copy};
use crate::{Attention, Context, Error, Isa, Matrices};

/// The keys in a cell.
pub(super) const CELL: usize = MAX_LANES;
/// With fewer keys, a summary costs more than it can save.
const FEWEST_KEYS: usize = 2 * CELL;
/// `e^x` is zero in f32 below this.
const VANISHES: f32 = -104.0;
/// Stands for a magnitude that no task has needed yet.
const UNKNOWN: u32 = u32::MAX;

/// Which of some keys a panel of queries has to look at.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Sight {
    /// The others are hidden.
    pub keys: Range<usize>,
    /// Those of `keys` outside which the mask is zero.
    pub masked: Range<usize>,
}

/// The summary of some consecutive rows of one mask.
#[derive(Clone, Copy)]
struct Band<'a> {
    /// The least of the rows' highest entries.
    floor: f32,
    /// The lowest and highest entry of each cell. NaN counts as +∞.
    cells: &'a [[f32; 2]],
}

impl Band<'_> {
    /// Whether a cell has no weight, if no score is further than `bound` from zero.
    fn hides(self, cell: usize, bound: f32) -> bool {
        let [_, high] = self.cells[cell];
        // These sums round just as those of the scores do, and rounding keeps order, so the bound
        // also holds for the rounded scores.
        let is_far = (high + bound) - (self.floor - bound) < VANISHES;
        bound.is_finite() && (high == f32::NEG_INFINITY || is_far)
    }
}

/// The bands of every distinct mask of one call, in the context's shared scratch.
#[derive(Clone, Copy)]
pub(super) struct Summary<'a> {
    op: &'a Attention<'a>,
    mask: Matrices<'a>,
    /// The queries in a band.
    height: usize,
    /// For each band, its floor and then its cells.
    bands: *mut f32,
    /// For each group, the bits of what [`Self::key_magnitude`] gives.
    magnitudes: *mut u32,
}

impl<'a> Summary<'a> {
    /// # Safety
    /// The mask is valid. The summary is used only until the shared scratch is next asked for.
    pub unsafe fn new(
        context: &mut Context,
        op: &'a Attention<'a>,
        groups: usize,
    ) -> Result<Option<Self>, Error> {
        let Some(mask) = op.mask.filter(|_| op.keys >= FEWEST_KEYS) else { return Ok(None) };
        let isa = context.isa();
        let (height, rows) =
            if mask.row_stride == 0 { (op.queries, 1) } else { (isa.panel(), op.queries) };
        let null = std::ptr::null_mut();
        let mut this = Self { op, mask, height, bands: null, magnitudes: null.cast() };
        let masks: usize = this.moving_axes().map(|(size, _)| size).product();
        let count = volume([masks, this.bands_in_a_mask()]);
        let scratch =
            context.shared_scratch(volume([count, this.band_floats()]).saturating_add(groups))?;
        (this.magnitudes, this.bands) = (scratch.cast(), scratch.wrapping_add(groups));
        // SAFETY: the scratch starts with a word for each group.
        unsafe { std::slice::from_raw_parts_mut(this.magnitudes, groups) }.fill(UNKNOWN);

        let useful = useful_tasks(context.pool().threads(), volume([masks, rows, op.keys, 4]));
        let shared = Unchecked(this);
        context.run_items(count, useful, volume([3, op.keys]), &|band, scratch| {
            let this = shared.get();
            let (mut index, first) =
                (band / this.bands_in_a_mask(), band % this.bands_in_a_mask() * height);
            let mut from = this.mask.matrix(&[], 0).skip(first, 0);
            for (size, stride) in this.moving_axes() {
                from.data = from.data.wrapping_offset((index % size) as isize * stride);
                index /= size;
            }
            let (size, floats) = ([height.min(rows - first), this.op.keys], this.band_floats());
            // SAFETY: the rows are those of a mask, and each task writes its own bands.
            unsafe {
                let to = std::slice::from_raw_parts_mut(this.bands.add(band * floats), floats);
                vectorised!(isa, V => summarise::<V>(isa, from, size, scratch, to));
            }
        })?;
        Ok(Some(this))
    }

    /// The sizes and strides of the batch axes along which the mask changes, innermost first.
    fn moving_axes(&self) -> impl Iterator<Item = (usize, isize)> {
        let axes = self.op.batch.iter().copied().zip(self.mask.batch_strides.iter().copied());
        axes.rev().filter(|&(_, stride)| stride != 0)
    }

    fn bands_in_a_mask(&self) -> usize {
        self.op.queries.div_ceil(self.height)
    }

    fn band_floats(&self) -> usize {
        1 + 2 * self.op.keys.div_ceil(CELL)
    }

    /// The bands that hold a block's rows.
    fn bands(&self, block: &QueryBlock) -> impl Iterator<Item = Band<'_>> {
        block.members().flat_map(move |(mut member, queries)| {
            let (mut first, mut step) = (0, self.bands_in_a_mask());
            for (&size, &stride) in self.op.batch.iter().zip(self.mask.batch_strides).rev() {
                if stride != 0 {
                    (first, step) = (first + member % size * step, step * size);
                }
                member /= size;
            }
            (queries.start / self.height..queries.end.div_ceil(self.height)).map(move |band| {
                let floats = self.band_floats();
                // SAFETY: `new` has filled every band.
                let band = unsafe {
                    std::slice::from_raw_parts(self.bands.add((first + band) * floats), floats)
                };
                Band { floor: band[0], cells: band[1..].as_chunks().0 }
            })
        })
    }

    /// The largest magnitude among a group's keys, or +∞ if a key or a value is not finite.
    unsafe fn key_magnitude(&self, block: &QueryBlock) -> f32 {
        let QueryBlock { isa, op, group, keys, values, .. } = *block;
        // SAFETY: the caller passes a valid block. Tasks that race here store the same bits.
        unsafe {
            let known = AtomicU32::from_ptr(self.magnitudes.add(group));
            if known.load(Relaxed) == UNKNOWN {
                let found = match magnitude(isa, values, [op.keys, op.value_depth]).is_finite() {
                    true => magnitude(isa, keys, [op.keys, op.depth]),
                    false => f32::INFINITY,
                };
                known.store(found.to_bits(), Relaxed);
            }
            f32::from_bits(known.load(Relaxed))
        }
    }

    /// A bound on the scores of a panel. It is not finite where nothing may be skipped.
    ///
    /// # Safety
    /// The panel's operands are valid.
    pub unsafe fn bound(&self, panel: &QueryBlock) -> f32 {
        let Attention { q, keys, depth, scale, .. } = self.op;
        let may_hide = |band: Band| (0..keys.div_ceil(CELL)).any(|cell| band.hides(cell, 0.0));
        if !self.bands(panel).all(may_hide) {
            return f32::INFINITY;
        }
        // SAFETY: the caller's promise.
        unsafe {
            let runs =
                panel.runs(q).map(|(rows, of)| magnitude(panel.isa, of, [rows.len(), *depth]));
            // The factor of two is room for the rounding of the sums.
            runs.fold(0.0, f32::max) * self.key_magnitude(panel) * (2 * depth) as f32 * scale.abs()
        }
    }

    /// What a panel with this [`bound`](Self::bound) sees of `keys`, which start at a cell.
    pub fn sight(&self, panel: &QueryBlock, bound: f32, keys: Range<usize>) -> Sight {
        let (mut seen, mut masked) = (0u32, 0u32);
        let cells = keys.start / CELL..keys.end.div_ceil(CELL);
        debug_assert!(cells.len() <= u32::BITS as usize);
        for band in self.bands(panel) {
            for (bit, cell) in cells.clone().enumerate() {
                seen |= u32::from(!band.hides(cell, bound)) << bit;
                masked |= u32::from(band.cells[cell] != [0.0; 2]) << bit;
            }
        }
        if seen == 0 {
            return Sight::default();
        }
        let within = u32::MAX << seen.trailing_zeros() & u32::MAX >> seen.leading_zeros();
        let span = |bits: u32| {
            let edge = |bit: u32| keys.end.min(keys.start + bit as usize * CELL);
            if bits == 0 { 0..0 } else { edge(bits.trailing_zeros())..edge(bits.ilog2() + 1) }
        };
        Sight { keys: span(seen), masked: span(masked & within) }
    }
}

/// `x`, or +∞ for NaN.
#[inline(always)]
fn ordered<V: Vector>(x: V) -> V {
    x.constant(f32::INFINITY).at_most(x)
}

/// Writes the floor and the cells of a band. `scratch` has room for three rows.
#[inline(always)]
unsafe fn summarise<V: Vector>(
    isa: Isa,
    from: View,
    [rows, keys]: [usize; 2],
    scratch: *mut f32,
    to: &mut [f32],
) {
    let mut floor = f32::INFINITY;
    // SAFETY: the caller passes rows of a mask, which are at least a vector long.
    unsafe {
        let (lows, highs, spare) = (scratch, scratch.add(keys), scratch.add(2 * keys));
        std::slice::from_raw_parts_mut(lows, keys).fill(f32::INFINITY);
        std::slice::from_raw_parts_mut(highs, keys).fill(f32::NEG_INFINITY);
        for row in 0..rows {
            let mut entries = from.at(row, 0);
            if from.column_stride != 1 {
                copy(isa, from.skip(row, 0), View::rows(spare, 0), [1, keys]);
                entries = spare;
            }
            let mut top = V::splat(f32::NEG_INFINITY);
            for vector in 0..keys.div_ceil(V::LANES) {
                // The last vector overlaps the one before it.
                let at = (vector * V::LANES).min(keys - V::LANES);
                let entry = ordered(V::load(entries.add(at)));
                V::load(lows.add(at)).at_most(entry).store(lows.add(at));
                V::load(highs.add(at)).at_least(entry).store(highs.add(at));
                top = top.at_least(entry);
            }
            floor = floor.min(top.highest());
        }
        to[0] = floor;
        let [lows, highs] = [lows, highs].map(|row| std::slice::from_raw_parts(row, keys));
        for (cell, keys) in to[1..].as_chunks_mut().0.iter_mut().zip(chunks(0..keys, CELL)) {
            let low = lows[keys.clone()].iter().copied().fold(f32::INFINITY, f32::min);
            *cell = [low, highs[keys].iter().copied().fold(f32::NEG_INFINITY, f32::max)];
        }
    }
}

/// The largest magnitude in a valid matrix, or +∞ if it has a NaN.
pub(super) unsafe fn magnitude(isa: Isa, of: View, [rows, columns]: [usize; 2]) -> f32 {
    // SAFETY: the caller's promise.
    unsafe {
        if of.row_stride == 1 && of.column_stride != 1 {
            return magnitude(isa, of.transposed(), [columns, rows]);
        }
        vectorised!(isa, V => magnitude_with::<V>(of, [rows, columns]))
    }
}

#[inline(always)]
unsafe fn magnitude_with<V: Vector>(of: View, [rows, columns]: [usize; 2]) -> f32 {
    let run = if of.column_stride == 1 { V::LANES } else { 1 };
    // SAFETY: only elements of the matrix are read.
    unsafe {
        let zero = V::splat(0.0);
        let mut top = zero;
        for row in 0..rows {
            let mut column = 0;
            while column < columns {
                let x = ordered(V::load_up_to(of.at(row, column), run.min(columns - column)));
                (top, column) = (top.at_least(x.at_least(zero - x)), column + run);
            }
        }
        top.highest()
    }
}
