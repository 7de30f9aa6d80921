//! The positions that sort each line, or the first few of them.

use std::sync::{Mutex, PoisonError};

use tenfuse_ir::Device;

use super::Lines;
use super::element::Element;
use super::select::{Key, Sorter, is_sparse};
use super::work::{Parts, piece, share, useful_threads, vectorised};

/// The work of sorting, for each element. Selecting is 1.
const SORTING: usize = 16;
/// Each thread that helps to sort a line reads all of it, so more than this gain little.
const MOST_SORTERS: usize = 8;
/// How many keys are sampled for each of those threads, to give them even shares.
const SAMPLES: usize = 64;

/// Fills `output`, whose lines may be shorter than the input's.
pub(super) fn argsort<T: Element>(
    device: &dyn Device,
    lines: Lines,
    descending: bool,
    input: &[u8],
    output: &mut [[u8; 8]],
) {
    let (input, flip) = (T::all(input), if descending { u64::MAX } else { 0 });
    if size_of::<T>() <= 4 && u32::try_from(lines.len).is_ok() {
        run::<u32>(device, lines, &|at, keys| rank(&input[at..], lines.stride, flip, keys), output);
    } else {
        run::<u64>(device, lines, &|at, keys| rank(&input[at..], lines.stride, flip, keys), output);
    }
}

fn rank<T: Element, K: Key>(elements: &[T], stride: usize, flip: u64, keys: &mut [K]) {
    if stride > 1 {
        let elements = elements.iter().step_by(stride);
        return keys.iter_mut().zip(elements).for_each(|(key, x)| *key = K::of(x.rank() ^ flip));
    }
    vectorised(
        #[inline(always)]
        move || {
            for (key, element) in keys.iter_mut().zip(elements) {
                *key = K::of(element.rank() ^ flip);
            }
        },
    );
}

/// Fills a slice with the keys of the element at a place, and of those that follow it in its line.
type Ranks<'a, K> = &'a (dyn Fn(usize, &mut [K]) + Sync);

struct Job<'a, K> {
    device: &'a dyn Device,
    ranks: Ranks<'a, K>,
    from: Lines,
    to: Lines,
    output: Parts<'a, [u8; 8]>,
}

fn run<K: Key>(device: &dyn Device, from: Lines, ranks: Ranks<'_, K>, output: &mut [[u8; 8]]) {
    let to = Lines { len: output.len() / from.count, ..from };
    let job = Job { device, ranks, from, to, output: Parts::new(output) };
    let selects = is_sparse(from.len, to.len);
    let work = from.len.saturating_mul(if selects { 1 } else { SORTING }) + to.len * SORTING;
    let helpers = useful_threads(device, work / 2);
    if helpers < 2 * from.count {
        return share(device, from.count, work, &|lines| {
            let mut sorter = Sorter::default();
            for line in lines {
                sorter.least(&job.keys(line), 0..from.len, to.len);
                job.write(line, 0, &sorter.entries);
            }
        });
    }
    for line in 0..from.count {
        if selects {
            job.select_together(line, helpers);
        } else {
            job.sort_together(line, helpers.min(MOST_SORTERS));
        }
    }
}

impl<K: Key> Job<'_, K> {
    fn keys(&self, line: usize) -> impl Fn(usize, &mut [K]) {
        let start = self.from.start(line);
        move |position, keys| (self.ranks)(start + position * self.from.stride, keys)
    }

    /// Writes positions to a line, from its element `first` on. Those belong to the caller.
    fn write(&self, line: usize, first: usize, entries: &[K::Entry]) {
        let start = self.to.start(line);
        for (&entry, at) in entries.iter().zip(first..self.to.len) {
            // SAFETY: tasks have different lines, or different parts of one.
            let slot = unsafe { self.output.part(start + at * self.to.stride, 1) };
            slot[0] = K::position(entry).to_le_bytes();
        }
    }

    /// Each task selects from a part of the line.
    fn select_together(&self, line: usize, tasks: usize) {
        let found = Mutex::new(Vec::new());
        self.device.run_tasks(tasks, &|task| {
            let mut sorter = Sorter::default();
            sorter.least(&self.keys(line), piece(self.from.len, tasks, task), self.to.len);
            found.lock().unwrap_or_else(PoisonError::into_inner).append(&mut sorter.entries);
        });
        let mut found = found.into_inner().unwrap_or_else(PoisonError::into_inner);
        // This sort merges the runs that it finds.
        found.sort();
        self.write(line, 0, &found);
    }

    /// Each task sorts the keys in a range of its own, so that nothing is left to merge.
    fn sort_together(&self, line: usize, tasks: usize) {
        let (mut sample, keys) = (vec![K::default(); tasks * SAMPLES], self.keys(line));
        let step = self.from.len / sample.len();
        sample.chunks_mut(1).enumerate().for_each(|(index, key)| keys(index * step, key));
        sample.sort_unstable();
        sample[0] = K::default();
        self.device.run_tasks(tasks, &|task| {
            let (low, high) = (sample[task * SAMPLES], sample.get((task + 1) * SAMPLES).copied());
            let mut sorter = Sorter::default();
            let lower = sorter.between(&self.keys(line), self.from.len, low, high);
            sorter.sort(self.to.len.saturating_sub(lower));
            self.write(line, lower, &sorter.entries);
        });
    }
}
