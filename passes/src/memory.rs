//! Memory planning: letting buffers whose lifetimes do not overlap share a slot of an arena.

use std::ops::RangeInclusive;

/// Assigns buffers, each with its typical size and its lifetime, in order of birth, to slots.
/// Sizes are symbolic, so the VM makes each slot as large as its largest buffer turns out to be.
pub(crate) fn plan_slots(buffers: &[(i64, RangeInclusive<usize>)]) -> Vec<Vec<usize>> {
    struct Slot {
        bytes: i64,
        busy_until: usize,
        tenants: Vec<usize>,
    }
    let mut slots: Vec<Slot> = Vec::new();
    for (buffer, &(bytes, ref life)) in buffers.iter().enumerate() {
        // The tightest free slot that is large enough, or else the largest. Among equals, the one
        // freed last is still in cache.
        let free = slots.iter_mut().filter(|slot| slot.busy_until < *life.start());
        let best = free.min_by_key(|slot| {
            (slot.bytes < bytes, slot.bytes.abs_diff(bytes), std::cmp::Reverse(slot.busy_until))
        });
        match best {
            Some(slot) => {
                (slot.bytes, slot.busy_until) = (slot.bytes.max(bytes), *life.end());
                slot.tenants.push(buffer);
            }
            None => slots.push(Slot { bytes, busy_until: *life.end(), tenants: vec![buffer] }),
        }
    }
    slots.into_iter().map(|slot| slot.tenants).collect()
}
