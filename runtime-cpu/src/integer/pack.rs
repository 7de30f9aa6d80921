//! The layout of an integer product's right operand.
//!
//! Weights are signed: unsigned ones are lowered by 128, as their zero points are. A word holds four
//! terms of one column, and a panel is rows of such words, two vectors wide. A packed buffer is a
//! [`Header`], the sum of each column, the panels, and their [`Quads::merges`]. Each group of
//! columns starts a panel, and each segment of a column a word.

use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicBool, Ordering};

use super::bytes::Quartet;
use super::{Integers, depthwise};
use crate::context::Unchecked;
use crate::error::require;
use crate::simd::with_instructions;
use crate::split::{Split, chunks, useful_tasks, volume};
use crate::{Error, Filter, Isa, Pool};

const MAGIC: u32 = u32::from_le_bytes(*b"tfi2");
const HEADER_BYTES: usize = 64;
/// Where the header records that some pair of weights is large.
const LARGE_FLAG: usize = HEADER_BYTES - 1;
/// The largest sum of weights whose product with an unsigned byte fits in 16 bits.
const MOST_REACH: i16 = 128;
/// The columns in the narrowest panel.
const NARROWEST: usize = 8;
/// The columns in a part: enough for a row-major source to be read in long runs.
const PART_COLUMNS: usize = 256;

/// The sizes of a right operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Shape {
    /// A column's segments along two axes, and the terms in each.
    terms: [usize; 3],
    pub groups: usize,
    /// The columns in a group.
    pub columns: usize,
}

impl Shape {
    pub fn matrix([k, n]: [usize; 2]) -> Self {
        Self { terms: [1, 1, k], groups: 1, columns: n }
    }

    /// A segment is the channels of a tap, or a column of a depthwise window.
    pub fn filter(filter: &Filter) -> Self {
        let [height, width] = filter.kernel;
        if depthwise::suits(filter) {
            return Self { terms: [1, width, height], groups: 1, columns: filter.out_channels };
        }
        let terms = [height, width, filter.group_inputs()];
        Self { terms, groups: filter.groups, columns: filter.group_outputs() }
    }

    pub fn terms(self) -> usize {
        volume(self.terms)
    }

    pub fn segments(self) -> usize {
        volume([self.terms[0], self.terms[1]])
    }

    pub fn segment_words(self) -> usize {
        self.terms[2].div_ceil(4)
    }

    /// The words in a column.
    pub fn words(self) -> usize {
        volume([self.segments(), self.segment_words()])
    }

    /// The columns of a group in whole panels.
    pub fn group_columns(self, isa: Isa) -> usize {
        self.columns.next_multiple_of(isa.panel())
    }

    pub fn padded_columns(self, isa: Isa) -> usize {
        volume([self.groups, self.group_columns(isa)])
    }
}

/// A right operand that is not packed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Source {
    data: *const u8,
    /// The strides of [`Shape::terms`], and of the columns of all groups.
    strides: [isize; 4],
    signed: bool,
}

impl Source {
    pub fn matrix(data: *const u8, [down, across]: [isize; 2], signed: bool) -> Self {
        Self { data, strides: [0, 0, down, across], signed }
    }

    /// Weights that are indexed as those of a [`Conv`](crate::Conv).
    pub fn filter(filter: &Filter, Integers { data, strides, signed }: Integers) -> Self {
        let order = if depthwise::suits(filter) { [1, 3, 2, 0] } else { [2, 3, 1, 0] };
        Self { data, strides: order.map(|axis| strides[axis]), signed }
    }
}

/// Weights in panels.
#[derive(Clone, Copy)]
pub(crate) struct Quads {
    pub data: *const u8,
    pub column_sums: *const i32,
    /// For each row of a panel, and one more, whether its products with unsigned bytes can be added
    /// to the next row's in 16 bits. Only weights that were packed ahead have these flags.
    pub merges: *const bool,
    /// The words in a column.
    pub words: usize,
}

impl Quads {
    /// The bytes that `columns`, a whole number of panels, take with their sums.
    pub fn bytes(words: usize, columns: usize) -> usize {
        volume([4, words, columns]).saturating_add(volume([4, columns.next_multiple_of(16)]))
    }

    /// Weights of that size at `start`, which is aligned to 64 bytes.
    pub fn at(start: *const u8, words: usize, columns: usize) -> Self {
        let [data, end] = [0, words].map(|words| start.wrapping_add(Self::bytes(words, columns)));
        Self { data, column_sums: start.cast(), merges: end.cast(), words }
    }

    /// The flags that lie before those of the panel that starts at `column`.
    #[inline(always)]
    fn flags_before(words: usize, column: usize) -> usize {
        column / NARROWEST * (words + 1)
    }

    /// The part from `column` on, which starts a panel.
    #[inline(always)]
    pub fn skip(self, column: usize) -> Self {
        let data = self.data.wrapping_add(4 * self.words * column);
        let merges = self.merges.wrapping_add(Self::flags_before(self.words, column));
        Self { data, column_sums: self.column_sums.wrapping_add(column), merges, ..self }
    }

    /// Sets the flags of the first panel, which is filled and `panel` columns wide. The last word of
    /// a segment merges with none.
    unsafe fn mark_merges(self, panel: usize, segment: usize) {
        // SAFETY: the caller passes a panel.
        let pairs = unsafe { slice::from_raw_parts(self.data.cast(), 2 * panel * self.words) };
        let rows = pairs.chunks_exact(2 * panel);
        let neighbours = rows.clone().zip(rows.skip(1)).enumerate();
        for (word, (row, next)) in neighbours.filter(|(word, _)| (word + 1) % segment != 0) {
            // Twice the larger of the positive weights' sum and the negative weights' sum.
            let reach = |(&x, &y): (&i16, &i16)| {
                let [a, b, c, d] = [x << 8 >> 8, x >> 8, y << 8 >> 8, y >> 8];
                a.abs() + b.abs() + c.abs() + d.abs() + (a + b + c + d).abs()
            };
            let merges = row.iter().zip(next).map(reach).fold(0, i16::max) <= 2 * MOST_REACH;
            // SAFETY: the panel has a flag for each row.
            unsafe { self.merges.cast_mut().add(word).write(merges) };
        }
    }

    /// Fills the panels with some columns of one group, padded with zeros. Returns whether any pair
    /// of weights is so large that its product with unsigned bytes can overflow 16 bits.
    ///
    /// # Safety
    /// `from` has those columns, and the panels are writable and large enough.
    pub unsafe fn fill(self, isa: Isa, shape: Shape, from: Source, columns: Range<usize>) -> bool {
        // SAFETY: the caller's promise.
        unsafe { with_instructions!(isa, self.fill_panels(isa.panel(), shape, from, columns)) }
    }

    #[inline(always)]
    unsafe fn fill_panels(
        self,
        panel: usize,
        shape: Shape,
        from: Source,
        columns: Range<usize>,
    ) -> bool {
        let (padded, [down, across, along, step]) =
            (columns.len().next_multiple_of(panel), from.strides);
        // SAFETY: the caller's promise.
        let sums = unsafe { slice::from_raw_parts_mut(self.column_sums.cast_mut(), padded) };
        sums.fill(0);
        let (flip, mut largest) = (if from.signed { 0 } else { 0x80 }, 0);
        for word in 0..self.words {
            let (segment, first) = (word / shape.segment_words(), word % shape.segment_words() * 4);
            let [y, x] = [segment / shape.terms[1], segment % shape.terms[1]].map(|at| at as isize);
            let start = |term: usize| {
                from.data.wrapping_offset(y * down + x * across + term as isize * along)
            };
            let terms =
                [0, 1, 2, 3].map(|at| (first + at < shape.terms[2]).then(|| start(first + at)));
            let terms = Quartet::new(terms, flip, 0);
            for (part, sums) in chunks(columns.clone(), panel).zip(sums.chunks_exact_mut(panel)) {
                let to = self.skip(part.start - columns.start).data.cast::<u32>().cast_mut();
                // SAFETY: this is one row of one panel, and the terms and the columns exist.
                let to = unsafe {
                    let to = slice::from_raw_parts_mut(to.add(word * panel), panel);
                    terms.read(part.start as isize * step, step, &mut to[..part.len()]);
                    to
                };
                to[part.len()..].fill(0);
                for (&quad, sum) in to.iter().zip(sums) {
                    let term = |index: u32| (quad as i32) << (24 - 8 * index) >> 24;
                    let (low, high) = (term(0) + term(1), term(2) + term(3));
                    *sum = sum.wrapping_add(low + high);
                    largest = largest.max(low.abs()).max(high.abs());
                }
            }
        }
        largest > MOST_REACH.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
struct Header {
    magic: u32,
    /// The columns in a panel.
    panel: u32,
    shape: Shape,
}

impl Header {
    fn new(isa: Isa, shape: Shape) -> Self {
        Self { magic: MAGIC, panel: isa.panel() as u32, shape }
    }
}

fn quads(buffer: *const u8, isa: Isa, shape: Shape) -> Quads {
    Quads::at(buffer.wrapping_add(HEADER_BYTES), shape.words(), shape.padded_columns(isa))
}

/// Checks that `buffer` holds such weights for `isa`. Returns them, and whether any pair is large.
///
/// # Safety
/// A [`PackPlan`](crate::PackPlan) has filled `buffer`.
pub(crate) unsafe fn open(
    buffer: *const u8,
    isa: Isa,
    shape: Shape,
) -> Result<(Quads, bool), Error> {
    // SAFETY: the caller's promise.
    let (header, large) = unsafe { (buffer.cast::<Header>().read(), *buffer.add(LARGE_FLAG)) };
    let fits = header == Header::new(isa, shape);
    require(fits, "the weights were packed for another type, size or instruction set")?;
    Ok((quads(buffer, isa, shape), large != 0))
}

/// The [`PackPlan`](crate::PackPlan) of 8-bit weights.
#[derive(Debug)]
pub(crate) struct IntegerPlan {
    isa: Isa,
    shape: Shape,
    source: Source,
    /// The columns of one group, by part.
    columns: Split,
}

impl IntegerPlan {
    pub fn new(isa: Isa, shape: Shape, source: Source) -> Result<Self, Error> {
        let sizes = [shape.words(), shape.columns].map(|length| length.saturating_add(64));
        let fits = volume([4, shape.groups, sizes[0], sizes[1]]) < isize::MAX as usize / 2;
        require(fits, "the weights are too large to pack")?;
        // A column-major source is read a panel at a time, as that many streams.
        let part = if source.strides[3] == 1 { PART_COLUMNS } else { isa.panel() };
        Ok(Self { isa, shape, source, columns: Split::at_most(shape.columns, isa.panel(), part) })
    }

    pub fn bytes(&self) -> usize {
        let (words, columns) = (self.shape.words(), self.shape.padded_columns(self.isa));
        let flags = Quads::flags_before(words, columns);
        HEADER_BYTES + (Quads::bytes(words, columns) + flags).next_multiple_of(64)
    }

    pub fn parts(&self) -> usize {
        self.shape.groups * self.columns.count()
    }

    /// As [`PackPlan::fill`](crate::PackPlan::fill).
    pub unsafe fn fill(&self, part: usize, buffer: *mut u8) {
        let Self { isa, shape, .. } = *self;
        let (group, columns) =
            (part / self.columns.count(), self.columns.piece(part % self.columns.count()));
        let to = quads(buffer, isa, shape).skip(group * shape.group_columns(isa) + columns.start);
        let first = group * shape.columns;
        // SAFETY: the caller's promise. Each part has its own panels, and the flag is atomic.
        unsafe {
            if part == 0 {
                buffer.cast::<Header>().write(Header::new(isa, shape));
            }
            if to.fill(isa, shape, self.source, first + columns.start..first + columns.end) {
                AtomicBool::from_ptr(buffer.add(LARGE_FLAG).cast()).store(true, Ordering::Relaxed);
            } else {
                for at in (0..columns.len()).step_by(isa.panel()) {
                    to.skip(at).mark_merges(isa.panel(), shape.segment_words());
                }
            }
        }
    }

    /// Fills every part of a buffer that need not be zeroed, and whose flags then mean nothing.
    pub unsafe fn fill_all(&self, pool: &Pool, buffer: *mut u8) {
        let parts = Split::new(self.parts(), 1, useful_tasks(pool.threads(), 8 * self.bytes()));
        let shared = Unchecked((self, buffer));
        pool.run(parts.count(), &|task, _| {
            let &(plan, buffer) = shared.get();
            // SAFETY: the caller passes a buffer of the right size and alignment.
            parts.piece(task).for_each(|part| unsafe { plan.fill(part, buffer) })
        });
    }
}
