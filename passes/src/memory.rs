//! Memory planning: letting buffers whose lifetimes do not overlap share a slot of the arena.

use cranelift_entity::SecondaryMap;
use tenfuse_ir::program::{BufferId, Program, Storage};

use crate::views::typical;

/// Assigns each arena buffer to a slot. Sizes are symbolic, so typical ones guide the choice and
/// the VM makes each slot as large as its largest buffer turns out to be.
pub(crate) fn plan_slots(program: &Program) -> Vec<Vec<BufferId>> {
    let mut last_use = SecondaryMap::<BufferId, usize>::new();
    for (time, instr) in program.code.iter().enumerate() {
        instr.action.buffers().into_iter().for_each(|buffer| last_use[buffer] = time);
    }
    let mut slots: Vec<(i64, Vec<BufferId>)> = Vec::new();
    let mut slot_of = SecondaryMap::<BufferId, Option<usize>>::new();
    let mut free: Vec<usize> = Vec::new();
    for (time, instr) in program.code.iter().enumerate() {
        let mut used = instr.action.buffers();
        used.retain(|&buffer| program.buffers[buffer].storage == Storage::Arena);
        used.sort_unstable();
        used.dedup();
        for &buffer in &used {
            if slot_of[buffer].is_some() {
                continue;
            }
            // The tightest slot that is large enough, or else the largest. Among equals, the one
            // freed last is still in cache.
            let bytes = typical(&program.buffers[buffer].ty.bytes());
            let misfit = |slot: usize| (slots[slot].0 < bytes, slots[slot].0.abs_diff(bytes));
            let best = (0..free.len()).rev().min_by_key(|&position| misfit(free[position]));
            let slot = best.map_or(slots.len(), |position| free.remove(position));
            slots.resize(slots.len().max(slot + 1), (0, Vec::new()));
            slots[slot].0 = slots[slot].0.max(bytes);
            slots[slot].1.push(buffer);
            slot_of[buffer] = Some(slot);
        }
        free.extend(used.iter().filter(|&&b| last_use[b] == time).filter_map(|&b| slot_of[b]));
    }
    slots.into_iter().map(|(_, buffers)| buffers).collect()
}
