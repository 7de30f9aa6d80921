//! Cutting work into even pieces.

use std::ops::Range;

/// Multiply-adds that take about two microseconds. Less is not worth another thread's cache misses.
const TASK_WORK: usize = 100_000;
/// Tasks for each thread, so that others can take over from a thread that falls behind. A long job
/// gets twice as many, since their overhead is then negligible.
const TASKS_PER_THREAD: usize = 4;

/// How many tasks a job of `work` multiply-adds is worth: 1 means that it should not fork.
pub(crate) fn useful_tasks(threads: usize, work: usize) -> usize {
    let most = threads * TASKS_PER_THREAD;
    let most = if work > 32 * most * TASK_WORK { 2 * most } else { most };
    if threads == 1 { 1 } else { (work / TASK_WORK).clamp(1, most) }
}

/// The product of sizes, for estimates.
pub(crate) fn volume<const N: usize>(sizes: [usize; N]) -> usize {
    sizes.into_iter().fold(1, usize::saturating_mul)
}

/// `range` in pieces of `size`; the last may be shorter.
pub(crate) fn chunks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// `0..length` in pieces that start at multiples of a unit and differ by at most one unit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Split {
    length: usize,
    unit: usize,
    count: usize,
    /// The units in a short piece.
    short: usize,
    /// How many pieces, at the start, have one unit more.
    long_pieces: usize,
}

impl Split {
    /// `count` pieces, or fewer if some would be empty. A length of zero has one empty piece.
    pub fn new(length: usize, unit: usize, count: usize) -> Self {
        let units = length.div_ceil(unit);
        let count = count.min(units).max(1);
        Self { length, unit, count, short: units / count, long_pieces: units % count }
    }

    /// The fewest pieces that are no longer than `limit`, or than one unit.
    pub fn at_most(length: usize, unit: usize, limit: usize) -> Self {
        Self::new(length, unit, length.div_ceil((limit / unit).max(1) * unit))
    }

    /// The same range in `count` pieces.
    pub fn with_count(self, count: usize) -> Self {
        Self::new(self.length, self.unit, count)
    }

    pub fn count(self) -> usize {
        self.count
    }

    /// Whether there can be more pieces.
    pub fn is_divisible(self) -> bool {
        self.longest() > self.unit
    }

    /// The length of the longest piece, rounded up to whole units.
    pub fn longest(self) -> usize {
        (self.short + usize::from(self.long_pieces > 0)) * self.unit
    }

    pub fn piece(self, index: usize) -> Range<usize> {
        let start = |i: usize| (i * self.short + i.min(self.long_pieces)) * self.unit;
        start(index)..start(index + 1).min(self.length)
    }

    pub fn pieces(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |index| self.piece(index))
    }
}
