//! Products that round their left operand to 8 bits by block, and then multiply integers.
//!
//! The rows are rounded once, into shared scratch. There a row is a list of *segments*: a [`Header`]
//! and then the signed bytes of a block, or of an even part of a block that is too long to sum
//! exactly.

use std::ops::Range;
use std::slice;

use super::Coded;
use super::tile::{Header, Method, Strip};
use crate::context::Unchecked;
use crate::epilogue::Position;
use crate::simd::{spread, with_instructions};
use crate::split::{Split, chunks, useful_tasks, volume};
use crate::view::{View, copy};
use crate::{Context, Epilogue, Error, Isa};

/// The usual length of a block, for which rounding is unrolled.
const USUAL: usize = 32;
/// Rounding an element takes about as long as this many multiply-adds in f32.
const ROUNDING_WORK: usize = 16;
/// The most rows in a task.
const TALLEST: usize = 96;
/// The fewest rows worth a task of their own, since each such task reads all the weights.
const SHORTEST: usize = 24;
/// The most columns that are finished together.
const WIDEST: usize = 512;

/// Computes and delivers a product of `[m, n]`.
///
/// # Safety
/// The operands and the epilogue are valid for that size.
pub(super) unsafe fn multiply(
    context: &mut Context,
    a: View,
    coded: &Coded,
    [m, n]: [usize; 2],
    epilogue: &Epilogue,
) -> Result<(), Error> {
    let (isa, threads, k) = (context.isa(), context.pool().threads(), coded.depth());
    let method = Method::choose(isa, coded.spec.bits);
    let rounder = Rounder::new(coded, &method);
    let stride = spread(k / rounder.segment * Header::stride(rounder.segment));
    let left = context.shared_scratch(volume([m, stride]))?;
    let useful = useful_tasks(threads, volume([ROUNDING_WORK, m, k]));
    let (rows, shared) = (Split::new(m, 1, useful), Unchecked((a, left, coded, epilogue)));
    context.run_with_scratch(rows.count(), k, &|task, scratch| {
        let &(a, left, ..) = shared.get();
        for row in rows.piece(task) {
            // SAFETY: the caller's promise; each row has its own part of the shared scratch.
            unsafe { rounder.row(isa, a.skip(row, 0), scratch, left.add(row * stride)) };
        }
    })?;

    let cuts = Cuts::new(context, [m, n, k], coded.spec.bits, method.rows);
    let (tasks, floats) = (cuts.rows.count() * cuts.columns.count(), method.rows * cuts.width);
    context.run_items(tasks, cuts.useful_tasks, floats, &|task, scratch| {
        let (&(_, left, coded, epilogue), (rows, columns)) = (shared.get(), cuts.task(task));
        let staging = View::rows(scratch, cuts.width);
        for columns in chunks(columns, cuts.width) {
            for rows in chunks(rows.clone(), method.rows) {
                let at = Position { batch: 0, row: rows.start, column: columns.start };
                let strip = Strip {
                    left: View::rows(left, stride).skip(rows.start, 0),
                    segment: rounder.segment,
                    rows: rows.len(),
                    columns: columns.clone(),
                    finish: epilogue.finish(at, staging),
                };
                // SAFETY: the caller's promise; tasks cover disjoint parts of the result.
                unsafe {
                    (method.multiply)(coded, &strip);
                    epilogue.deliver(at, staging, [rows.len(), columns.len()]);
                }
            }
        }
    })
}

/// How a product is cut up, which affects no bit of the result.
struct Cuts {
    rows: Split,
    columns: Split,
    /// The columns whose codes stay in cache while a task's rows pass over them.
    width: usize,
    useful_tasks: usize,
}

impl Cuts {
    fn new(context: &Context, [m, n, k]: [usize; 3], bits: usize, strip: usize) -> Self {
        let (isa, threads) = (context.isa(), context.pool().threads());
        // Reading a code takes as long as multiplying several rows by it.
        let useful_tasks = context.useful_tasks(volume([m.max(bits * 2), n, k]) / 4);
        let wanted = if useful_tasks > 1 { useful_tasks.next_multiple_of(threads) } else { 1 };
        // Threads that take whole rows mostly find them in their own caches.
        let bands = if m > n / 8 { (m / SHORTEST).min(wanted) } else { 1 };
        let bands = bands.max(m.div_ceil(TALLEST));
        let rows =
            Split::new(m, strip, if bands > threads { bands / threads * threads } else { bands });
        let parts = (1..=wanted).find(|parts| {
            let tasks = parts * rows.count();
            tasks >= wanted && tasks.is_multiple_of(threads)
        });
        let columns = Split::new(n, isa.panel(), parts.unwrap_or(1));
        let fitting = context.cache() / 4 / (k * bits / 32).max(1);
        let width = Split::at_most(columns.longest(), isa.panel(), fitting.min(WIDEST)).longest();
        Self { rows, columns, width, useful_tasks }
    }

    fn task(&self, task: usize) -> (Range<usize>, Range<usize>) {
        let columns = self.columns.count();
        (self.rows.piece(task / columns), self.columns.piece(task % columns))
    }
}

/// How rows are rounded.
#[derive(Clone, Copy)]
struct Rounder {
    blocks: usize,
    block: usize,
    segment: usize,
    /// What to add to a code, as the method reads it, for its distance from the middle one.
    offset: i32,
}

impl Rounder {
    fn new(coded: &Coded, method: &Method) -> Self {
        let (block, word) = (coded.spec.block, coded.per_word());
        let mut lengths = (word..=block.min(method.longest)).rev();
        let segment = lengths.find(|&length| length % word == 0 && block % length == 0);
        let offset = if method.centres { 0 } else { -i32::from(coded.spec.middle()) };
        Self { blocks: coded.blocks, block, segment: segment.unwrap_or(word), offset }
    }

    /// Writes the segments of a row.
    ///
    /// # Safety
    /// `from` is a whole row, `scratch` has room for a copy, and `to` for the segments.
    unsafe fn row(self, isa: Isa, mut from: View, scratch: *mut f32, to: *mut f32) {
        // SAFETY: the caller's promise.
        unsafe {
            if from.column_stride != 1 {
                copy(isa, from, View::rows(scratch, 0), [1, self.blocks * self.block]);
                from = View::rows(scratch, 0);
            }
            if [self.block, self.segment] == [USUAL; 2] {
                with_instructions!(isa, self.round([USUAL; 2], from.data, to));
            } else {
                with_instructions!(isa, self.round([self.block, self.segment], from.data, to));
            }
        }
    }

    #[inline(always)]
    unsafe fn round(self, [block, segment]: [usize; 2], from: *const f32, mut to: *mut f32) {
        // SAFETY: the caller passes a row, which need not be aligned.
        let row = unsafe { slice::from_raw_parts(from.cast::<[u8; 4]>(), self.blocks * block) };
        for floats in row.chunks_exact(block) {
            let step = step(floats);
            for floats in floats.chunks_exact(segment) {
                // SAFETY: the caller passes room for every segment.
                unsafe {
                    let bytes = slice::from_raw_parts_mut(to.add(Header::WORDS).cast(), segment);
                    let sum = round(floats, step, bytes);
                    let start = self.offset * sum;
                    to.cast::<Header>().write(Header { step, start, sum: sum as f32 });
                    to = to.add(Header::stride(segment));
                }
            }
        }
    }
}

/// What a block is rounded to multiples of. If an element is not finite, neither is the step, and
/// so the whole row of the result is NaN.
#[inline(always)]
fn step(floats: &[[u8; 4]]) -> f32 {
    // As integers, magnitudes keep their order, and NaN is the largest.
    let mut largest = 0;
    for &bytes in floats {
        largest = largest.max(f32::from_ne_bytes(bytes).abs().to_bits());
    }
    (f32::from_bits(largest) / 127.0).clamp(f32::MIN_POSITIVE, f32::INFINITY)
}

/// Writes how many steps each float is, and returns the sum.
#[inline(always)]
fn round(floats: &[[u8; 4]], step: f32, counts: &mut [i8]) -> i32 {
    /// Adding this leaves a small number, rounded to even, in the lowest bits.
    const SHIFTER: f32 = (3 << 22) as f32;
    let mut sum = 0;
    for (count, &bytes) in counts.iter_mut().zip(floats) {
        *count = (f32::from_ne_bytes(bytes) / step + SHIFTER).to_bits() as i8;
        sum += i32::from(*count);
    }
    sum
}
