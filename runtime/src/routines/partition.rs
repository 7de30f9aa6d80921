//! Sorting a vector of truths, which lists where it is true. That is how a tensor is compacted.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use tenfuse_ir::Device;

use super::work::{Parts, mask, piece, useful_threads, vectorised};

/// Fills `output` with the positions at which `truths` is `first`, and then with the others.
pub(super) fn partition(device: &dyn Device, truths: &[u8], first: bool, output: &mut [[u8; 8]]) {
    let listed = list(device, truths, first, output);
    if listed < output.len() {
        list(device, truths, !first, &mut output[listed..]);
    }
}

/// Writes as many of the positions of `wanted` as fit, and says how many that is.
fn list(device: &dyn Device, truths: &[u8], wanted: bool, output: &mut [[u8; 8]]) -> usize {
    let (room, pieces) = (output.len(), useful_threads(device, truths.len() / 4 + output.len()));
    if pieces == 1 {
        return write(truths, 0, wanted, output);
    }
    let counts: Vec<AtomicUsize> = (0..pieces).map(|_| AtomicUsize::new(0)).collect();
    device.run_tasks(pieces, &|task| {
        let runs = truths[piece(truths.len(), pieces, task)].chunks(128);
        let count = |run: &[u8]| run.iter().map(|&x| u8::from((x != 0) == wanted)).sum::<u8>();
        counts[task].store(runs.map(|run| usize::from(count(run))).sum(), Relaxed);
    });
    let before =
        |task: usize| counts[..task].iter().map(|n| n.load(Relaxed)).sum::<usize>().min(room);
    let output = Parts::new(output);
    device.run_tasks(pieces, &|task| {
        let (own, start) = (piece(truths.len(), pieces, task), before(task));
        // SAFETY: each task's part starts where the one before ends.
        let part = unsafe { output.part(start, before(task + 1) - start) };
        write(&truths[own.clone()], own.start, wanted, part);
    });
    before(pieces)
}

/// As [`list`] on one thread, for truths whose first has the position `offset`.
fn write(truths: &[u8], offset: usize, wanted: bool, output: &mut [[u8; 8]]) -> usize {
    vectorised(
        #[inline(always)]
        || {
            let (blocks, rest) = truths.as_chunks::<64>();
            let mut last = [u8::from(!wanted); 64];
            last[..rest.len()].copy_from_slice(rest);
            let mut count = 0;
            for (block, first) in blocks.iter().chain([&last]).zip((offset..).step_by(64)) {
                let mut found = mask(block, |truth| (truth != 0) == wanted);
                while found != 0 {
                    let Some(slot) = output.get_mut(count) else { return count };
                    *slot = (first as u64 + u64::from(found.trailing_zeros())).to_le_bytes();
                    (count, found) = (count + 1, found & (found - 1));
                }
            }
            count
        },
    )
}
