//! Leaving out the taps that only ever meet padding, as those of a wide dilation on a small image do.

use std::ops::Range;

use super::Conv;
use crate::Isa;
use crate::pack::Packed;
use crate::simd::{Vector, vectorised};

/// The fewest results for which taps are skipped. The skipped weights must be checked to be finite,
/// and with fewer results that takes as long as multiplying by them.
const FEWEST_PIXELS: usize = 32;

/// The rows of the packed weights that a product needs. The others meet only zeros, and are finite.
///
/// # Safety
/// The weights are those of `op`, which is not a direct convolution.
pub(super) unsafe fn needed_rows(isa: Isa, op: &Conv, packed: &Packed) -> Range<usize> {
    let [count, depth, columns] = op.filter.matrices(isa);
    let [down, across] = [0, 1].map(|axis| {
        let reaches = |&tap: &usize| !op.interior(axis, tap..tap + 1).is_empty();
        let mut taps = (0..op.filter.kernel[axis]).filter(reaches);
        taps.next().map(|first| [first, taps.next_back().unwrap_or(first)])
    });
    let (Some(down), Some(across)) = (down, across) else { return 0..depth };
    let [first, last] = [0, 1].map(|end| down[end] * op.filter.kernel[1] + across[end]);
    let needed = first * op.filter.group_inputs()..(last + 1) * op.filter.group_inputs();
    let is_finite = |group: usize, rows: Range<usize>| {
        // SAFETY: the caller's promise.
        unsafe { vectorised!(isa, V => times_zero::<V>(packed, group, rows, columns)) == 0.0 }
    };
    let can_skip = op.pixels() >= FEWEST_PIXELS
        && needed.len() < depth
        && (0..count).all(|at| is_finite(at, 0..needed.start) && is_finite(at, needed.end..depth));
    if can_skip { needed } else { 0..depth }
}

/// The sum of some weights, each times zero.
#[inline(always)]
unsafe fn times_zero<V: Vector>(
    packed: &Packed,
    group: usize,
    rows: Range<usize>,
    columns: usize,
) -> f32 {
    let (panels, mut total) = (packed.panels(group), 0.0);
    for column in (0..columns).step_by(V::LANES) {
        // SAFETY: the panels are padded to whole vectors, and only the lanes that exist are summed.
        unsafe {
            let mut sums = V::splat(0.0);
            for row in rows.clone() {
                sums = sums + panels.load::<V>(row, column) * V::splat(0.0);
            }
            total += V::load_up_to((&raw const sums).cast(), columns - column).sum();
        }
    }
    total
}
