//! Putting keys in order, or only the least few of them.

use std::ops::Range;

use super::work::{sift, vectorised};

/// The keys that are looked at together while selecting. They fit the first cache.
const SEGMENT: usize = 4096;
/// Selecting pays if there are this many keys for each that is wanted.
const SPARSE: usize = 16;
/// The most bits that a pass of the radix sort orders by.
const DIGIT: u32 = 11;

/// An unsigned rank.
pub(super) trait Key: Copy + Ord + Default + Send + Sync + Into<u64> {
    /// A key and then a position. No two of a line are equal, so they have only one order.
    type Entry: Copy + Ord + Default + Send + Sync;

    /// The low bits.
    fn of(rank: u64) -> Self;
    fn at(self, position: usize) -> Self::Entry;
    fn key(entry: Self::Entry) -> Self;
    fn position(entry: Self::Entry) -> u64;
}

macro_rules! keys {
    ($($key:ty => $entry:ty),*) => {$(
        impl Key for $key {
            type Entry = $entry;

            #[inline(always)]
            fn of(rank: u64) -> Self {
                rank as Self
            }

            #[inline(always)]
            fn at(self, position: usize) -> $entry {
                (<$entry>::from(self) << Self::BITS) | position as $entry
            }

            #[inline(always)]
            fn key(entry: $entry) -> Self {
                (entry >> Self::BITS) as Self
            }

            #[inline(always)]
            fn position(entry: $entry) -> u64 {
                entry as u64 & (u64::MAX >> (64 - Self::BITS))
            }
        }
    )*};
}
keys!(u32 => u64, u64 => u128);

/// Fills a slice with the keys of a line, from a position on.
pub(super) type Fill<'a, K> = &'a dyn Fn(usize, &mut [K]);

/// Entries, and the memory for ordering them, which serves one line after another.
#[derive(Default)]
pub(super) struct Sorter<K: Key> {
    pub entries: Vec<K::Entry>,
    keys: Vec<K>,
    minima: Vec<K>,
    spare: Vec<K::Entry>,
    counts: Vec<usize>,
}

/// Whether the least `wanted` of `len` keys are best found without ordering the rest.
pub(super) fn is_sparse(len: usize, wanted: usize) -> bool {
    len / SPARSE >= wanted.max(4)
}

impl<K: Key> Sorter<K> {
    /// Leaves the `wanted` least entries of these positions, in order.
    pub fn least(&mut self, fill: Fill<'_, K>, positions: Range<usize>, wanted: usize) {
        self.entries.clear();
        if is_sparse(positions.len(), wanted) {
            self.candidates(fill, positions, wanted);
            return self.sort_by_comparing(wanted);
        }
        self.segments(fill, positions, SEGMENT, |sorter, first| {
            sorter.entries.extend(sorter.keys.iter().zip(first..).map(|(key, at)| key.at(at)));
        });
        self.sort(wanted);
    }

    /// Leaves the entries whose keys are at least `low` and less than `high`, in the order of their
    /// positions, and says how many keys are lower. `None` is no limit.
    pub fn between(&mut self, fill: Fill<'_, K>, len: usize, low: K, high: Option<K>) -> usize {
        let (mut lower, mut taken) = (0, 0);
        self.segments(fill, 0..len, SEGMENT, |sorter, first| {
            sorter.entries.resize(taken + sorter.keys.len(), K::Entry::default());
            for (&key, at) in sorter.keys.iter().zip(first..) {
                sorter.entries[taken] = key.at(at);
                taken += usize::from((key >= low) & high.is_none_or(|high| key < high));
                lower += usize::from(key < low);
            }
        });
        self.entries.truncate(taken);
        lower
    }

    /// Leaves the `wanted` least entries, in order. They must be in the order of their positions.
    pub fn sort(&mut self, wanted: usize) {
        if wanted < self.entries.len() / 4 || !self.sort_by_digits() {
            self.sort_by_comparing(wanted);
        }
        self.entries.truncate(wanted);
    }

    /// Calls `visit` with each run of up to `most` keys, and with the position of its first.
    fn segments(
        &mut self,
        fill: Fill<'_, K>,
        positions: Range<usize>,
        most: usize,
        mut visit: impl FnMut(&mut Self, usize),
    ) {
        for first in positions.clone().step_by(most) {
            self.keys.resize(most.min(positions.end - first), K::default());
            fill(first, &mut self.keys);
            visit(self, first);
        }
    }

    fn sort_by_comparing(&mut self, wanted: usize) {
        if wanted < self.entries.len() / 2 {
            self.entries.select_nth_unstable(wanted);
            self.entries.truncate(wanted);
        }
        self.entries.sort_unstable();
        self.entries.truncate(wanted);
    }

    /// Collects few entries, among which are the least. Once there are enough, a later key must be
    /// less than the greatest of them to matter.
    fn candidates(&mut self, fill: Fill<'_, K>, positions: Range<usize>, wanted: usize) {
        let (mut limit, end) = (None, positions.end);
        self.segments(fill, positions, SEGMENT.max(wanted * SPARSE), |sorter, first| {
            let bound = limit.unwrap_or_else(|| sorter.bound(wanted));
            let Self { entries, keys, .. } = sorter;
            vectorised(
                #[inline(always)]
                || match limit {
                    None => {
                        sift(keys, |key| key <= bound, |at, key| entries.push(key.at(first + at)))
                    }
                    Some(_) => {
                        sift(keys, |key| key < bound, |at, key| entries.push(key.at(first + at)))
                    }
                },
            );
            if first + keys.len() < end && (limit.is_none() || entries.len() >= 2 * wanted) {
                limit = Some(K::key(*entries.select_nth_unstable(wanted - 1).1));
                entries.truncate(wanted);
            }
        });
    }

    /// A key that at least `wanted` keys do not exceed, and seldom many more. The keys are dealt
    /// into more than `wanted` heaps, and the bound is chosen so that `wanted` heaps have a minimum
    /// within it.
    fn bound(&mut self, wanted: usize) -> K {
        let Self { keys, minima, .. } = self;
        let (top, rest) = keys.split_at((2 * wanted).next_multiple_of(32));
        minima.clear();
        minima.extend_from_slice(top);
        vectorised(
            #[inline(always)]
            || {
                for row in rest.chunks(top.len()) {
                    for (least, &key) in minima.iter_mut().zip(row) {
                        *least = key.min(*least);
                    }
                }
            },
        );
        *minima.select_nth_unstable(wanted - 1).1
    }

    /// A stable radix sort by the bits in which the keys differ, unless comparing is faster.
    fn sort_by_digits(&mut self) -> bool {
        let len = self.entries.len();
        if len < 64 {
            return false;
        }
        let rank = |entry: K::Entry| -> u64 { K::key(entry).into() };
        let ranks = self.entries.iter().map(|&entry| rank(entry));
        let (low, high) = ranks.fold((u64::MAX, 0), |(low, high), x| (x.min(low), x.max(high)));
        let bits = u64::BITS - (high - low).leading_zeros();
        let passes = bits.div_ceil(DIGIT.min(len.ilog2()));
        if len < (32 * passes * passes) as usize {
            return false;
        }
        self.spare.resize(len, K::Entry::default());
        for pass in 0..passes {
            let width = bits.div_ceil(passes);
            let digit =
                |entry| ((rank(entry) - low) >> (pass * width)) as usize & ((1 << width) - 1);
            self.counts.clear();
            self.counts.resize(1 << width, 0);
            let (counts, sorted) = (&mut self.counts[..], &mut self.spare[..]);
            self.entries.iter().for_each(|&entry| counts[digit(entry)] += 1);
            let mut start = 0;
            for count in counts.iter_mut() {
                start += std::mem::replace(count, start);
            }
            for &entry in &self.entries {
                let next = &mut counts[digit(entry)];
                sorted[*next] = entry;
                *next += 1;
            }
            std::mem::swap(&mut self.entries, &mut self.spare);
        }
        true
    }
}
