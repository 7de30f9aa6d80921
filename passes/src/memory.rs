//! Memory planning: letting buffers whose lifetimes do not overlap share a slot of an arena.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::ops::RangeInclusive;

/// Assigns buffers, each with its typical size and its lifetime, in order of birth, to slots.
/// Sizes are symbolic, so the VM makes each slot as large as its largest buffer turns out to be.
pub(crate) fn plan_slots(buffers: &[(i64, RangeInclusive<usize>)]) -> Vec<Vec<usize>> {
    let mut slots: Vec<Vec<usize>> = Vec::new();
    // Each slot is in one of these, with its size and the end of its last tenant's life.
    let mut busy = BinaryHeap::<Reverse<(usize, i64, usize)>>::new();
    let mut free = BTreeSet::<(i64, Reverse<usize>, usize)>::new();
    for (buffer, &(bytes, ref life)) in buffers.iter().enumerate() {
        while let Some(&Reverse((end, size, slot))) = busy.peek().filter(|x| x.0.0 < *life.start())
        {
            busy.pop();
            free.insert((size, Reverse(end), slot));
        }
        // The tightest free slot that is large enough, or else the largest. Among equals, the one
        // freed last is still in cache.
        let wanted = free.last().map_or(bytes, |&(largest, ..)| largest.min(bytes));
        let best = free.range((wanted, Reverse(usize::MAX), 0)..).next().copied();
        let (size, _, slot) = best.and_then(|best| free.take(&best)).unwrap_or_else(|| {
            slots.push(Vec::new());
            (bytes, Reverse(0), slots.len() - 1)
        });
        slots[slot].push(buffer);
        busy.push(Reverse((*life.end(), size.max(bytes), slot)));
    }
    slots
}
