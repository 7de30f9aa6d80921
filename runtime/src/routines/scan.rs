//! Running totals. Those of floats are kept in f64, and each line is combined in order.

use std::array;

use tenfuse_ir::{Device, ReduceOp, unlisted};

use super::Lines;
use super::element::{Element, Total};
use super::work::{Parts, piece, share, useful_threads, vectorised};

/// The contiguous lines that advance together, so that none waits for its own last total.
const ABREAST: usize = 4;
/// The most lines side by side whose totals are kept at once.
const MOST_COLUMNS: usize = 1024;
/// Threads divide lines that lie side by side at multiples of this, to share few cache lines.
const GRANULE: usize = 32;

#[deny(clippy::wildcard_enum_match_arm)]
pub(super) fn scan<T: Element>(
    device: &dyn Device,
    op: ReduceOp,
    lines: Lines,
    input: &[u8],
    output: &mut [u8],
) {
    let job = Job { device, lines, input: T::all(input), output: Parts::new(T::all_mut(output)) };
    match op {
        ReduceOp::Sum => job.run(Total::sum),
        ReduceOp::Prod => job.run(Total::product),
        ReduceOp::Max => job.run(Total::greater),
        ReduceOp::Min => job.run(Total::lesser),
        other => unlisted(other),
    }
}

struct Job<'a, T> {
    device: &'a dyn Device,
    lines: Lines,
    input: &'a [T],
    output: Parts<'a, T>,
}

impl<T: Element> Job<'_, T> {
    fn run(&self, combine: impl Fn(T::Total, T::Total) -> T::Total + Copy + Sync) {
        let Lines { count, len, stride } = self.lines;
        if stride == 1 {
            return share(self.device, count, 2 * len, &|lines| {
                let together = lines.start + lines.len() / ABREAST * ABREAST;
                for line in (lines.start..together).step_by(ABREAST) {
                    self.rows::<ABREAST>(line, combine);
                }
                (together..lines.end).for_each(|line| self.rows::<1>(line, combine));
            });
        }
        let (planes, granules) = (count / stride, stride.div_ceil(GRANULE));
        let for_threads = useful_threads(self.device, count * len).div_ceil(planes);
        let bands = stride.div_ceil(MOST_COLUMNS).max(for_threads.min(granules));
        share(self.device, planes * bands, len * stride / bands, &|items| {
            let mut totals = [T::Total::default(); MOST_COLUMNS];
            for item in items {
                let band = piece(granules, bands, item % bands);
                let (left, right) = (band.start * GRANULE, stride.min(band.end * GRANULE));
                let first = item / bands * len * stride + left;
                vectorised(
                    #[inline(always)]
                    || self.columns(first, &mut totals[..right - left], combine),
                );
            }
        });
    }

    /// `N` contiguous lines, which belong to the caller.
    fn rows<const N: usize>(&self, line: usize, combine: impl Fn(T::Total, T::Total) -> T::Total) {
        let len = self.lines.len;
        let from: [_; N] = array::from_fn(|row| &self.input[(line + row) * len..][..len]);
        // SAFETY: tasks have different lines.
        let to: [_; N] = array::from_fn(|row| unsafe { self.output.part((line + row) * len, len) });
        let mut totals = from.map(|row| row[0].widen());
        (0..N).for_each(|row| to[row][0] = T::narrow(totals[row]));
        for at in 1..len {
            for row in 0..N {
                totals[row] = combine(totals[row], from[row][at].widen());
                to[row][at] = T::narrow(totals[row]);
            }
        }
    }

    /// The lines that start side by side at `first`, which belong to the caller.
    #[inline(always)]
    fn columns(
        &self,
        first: usize,
        totals: &mut [T::Total],
        combine: impl Fn(T::Total, T::Total) -> T::Total,
    ) {
        for step in 0..self.lines.len {
            let (at, width) = (first + step * self.lines.stride, totals.len());
            // SAFETY: tasks have different lines.
            let (from, to) = (&self.input[at..][..width], unsafe { self.output.part(at, width) });
            for ((total, from), to) in totals.iter_mut().zip(from).zip(to) {
                *total = if step == 0 { from.widen() } else { combine(*total, from.widen()) };
                *to = T::narrow(*total);
            }
        }
    }
}
