//! The layout of an integer product's right operand.
//!
//! Weights are signed: unsigned ones are lowered by 128, as their zero points are. A word holds four
//! terms of one column, and a panel is rows of such words, two vectors wide. A packed buffer is a
//! [`Header`], the sum of each column, the panels, and their [`Quads::merges`].

use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::require;
use crate::simd::MAX_LANES;
use crate::split::{Split, chunks, volume};
use crate::{Error, Isa};

const MAGIC: u32 = u32::from_le_bytes(*b"tfi1");
const HEADER_BYTES: usize = 64;
/// Where the header records that some pair of weights is large.
const LARGE_FLAG: usize = HEADER_BYTES - 1;
/// The largest sum of weights whose product with an unsigned byte fits in 16 bits.
const MOST_REACH: i16 = 128;
/// The columns in the narrowest panel.
const NARROWEST: usize = 8;
/// The columns in a part: enough for a row-major source to be read in long runs.
const PART_COLUMNS: usize = 256;

/// A strided matrix of 8-bit integers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Bytes {
    pub data: *const u8,
    pub strides: [isize; 2],
    pub signed: bool,
}

impl Bytes {
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *const u8 {
        self.data
            .wrapping_offset(row as isize * self.strides[0] + column as isize * self.strides[1])
    }

    /// The bit to flip so that each byte, moved by 128 if need be, is of the given kind.
    #[inline(always)]
    pub fn flip(self, signed: bool) -> u8 {
        if self.signed == signed { 0 } else { 0x80 }
    }

    /// Copies part of a row, with the bits of `flip` flipped.
    ///
    /// # Safety
    /// The row has `to.len()` elements from `column` on.
    #[inline(always)]
    pub unsafe fn copy(self, row: usize, column: usize, flip: u8, to: &mut [u8]) {
        let from = self.at(row, column);
        let mut copy = |step: isize| {
            // SAFETY: the caller's promise.
            (0..).zip(&mut *to).for_each(|(i, to)| *to = unsafe { *from.offset(i * step) } ^ flip);
        };
        // With a literal step the loop is vectorised.
        if self.strides[1] == 1 { copy(1) } else { copy(self.strides[1]) }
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

    /// Sets the flags of the first panel, which is filled and `panel` columns wide.
    unsafe fn mark_merges(self, panel: usize) {
        // SAFETY: the caller passes a panel.
        let pairs = unsafe { slice::from_raw_parts(self.data.cast(), 2 * panel * self.words) };
        let rows = pairs.chunks_exact(2 * panel);
        for (word, (row, next)) in rows.clone().zip(rows.skip(1)).enumerate() {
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

    /// Fills the panels with some columns of `from`, padded with zeros. Returns whether any pair of
    /// weights is so large that its product with unsigned bytes can overflow 16 bits.
    ///
    /// # Safety
    /// `from` has those columns and `depth` rows, and the panels are writable and large enough.
    pub unsafe fn fill(self, isa: Isa, from: Bytes, depth: usize, columns: Range<usize>) -> bool {
        let (panel, mut largest) = (isa.panel(), 0);
        let padded = columns.len().next_multiple_of(panel);
        // SAFETY: the caller's promise.
        let sums = unsafe { slice::from_raw_parts_mut(self.column_sums.cast_mut(), padded) };
        sums.fill(0);
        for (word, rows) in chunks(0..depth, 4).enumerate() {
            for (part, sums) in chunks(columns.clone(), panel).zip(sums.chunks_exact_mut(panel)) {
                let mut stage = [[0; 2 * MAX_LANES]; 4];
                for (row, to) in rows.clone().zip(&mut stage) {
                    // SAFETY: the row and the columns exist.
                    unsafe { from.copy(row, part.start, from.flip(true), &mut to[..part.len()]) };
                }
                let to = self.skip(part.start - columns.start).data.cast::<u32>().cast_mut();
                // SAFETY: this is one row of one panel.
                let to = unsafe { slice::from_raw_parts_mut(to.add(word * panel), panel) };
                for (column, (to, sum)) in (0..2 * MAX_LANES).zip(to.iter_mut().zip(sums)) {
                    let quad = [0, 1, 2, 3].map(|row| stage[row][column]);
                    let [a, b, c, d] = quad.map(|byte| i16::from(byte as i8));
                    *to = u32::from_le_bytes(quad);
                    *sum = sum.wrapping_add((a + b + c + d).into());
                    largest = largest.max((a + b).abs()).max((c + d).abs());
                }
            }
        }
        largest > MOST_REACH
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
struct Header {
    magic: u32,
    /// The columns in a panel.
    panel: u32,
    size: [usize; 2],
}

impl Header {
    fn new(isa: Isa, size: [usize; 2]) -> Self {
        Self { magic: MAGIC, panel: isa.panel() as u32, size }
    }

    /// The words in a column, and the columns in whole panels.
    fn padded(&self) -> (usize, usize) {
        (self.size[0].div_ceil(4), self.size[1].next_multiple_of(self.panel as usize))
    }

    fn quads(&self, buffer: *const u8) -> Quads {
        let (words, columns) = self.padded();
        Quads::at(buffer.wrapping_add(HEADER_BYTES), words, columns)
    }
}

/// Checks that `buffer` holds `[k, n]` weights for `isa`. Returns them, and whether any pair is large.
///
/// # Safety
/// A [`PackPlan`](crate::PackPlan) has filled `buffer`.
pub(crate) unsafe fn open(
    buffer: *const u8,
    isa: Isa,
    size: [usize; 2],
) -> Result<(Quads, bool), Error> {
    // SAFETY: the caller's promise.
    let (header, large) = unsafe { (buffer.cast::<Header>().read(), *buffer.add(LARGE_FLAG)) };
    let fits = header == Header::new(isa, size);
    require(fits, "the weights were packed for another type, size or instruction set")?;
    Ok((header.quads(buffer), large != 0))
}

/// The [`PackPlan`](crate::PackPlan) of 8-bit weights.
#[derive(Debug)]
pub(crate) struct IntegerPlan {
    isa: Isa,
    header: Header,
    source: Bytes,
    columns: Split,
}

impl IntegerPlan {
    pub fn new(isa: Isa, size: [usize; 2], source: Bytes) -> Result<Self, Error> {
        let fits = volume(size.map(|length| length.saturating_add(64))) < isize::MAX as usize / 2;
        require(fits, "the weights are too large to pack")?;
        // A column-major source is read a panel at a time, as that many streams.
        let part = if source.strides[1] == 1 { PART_COLUMNS } else { isa.panel() };
        let columns = Split::at_most(size[1], isa.panel(), part);
        Ok(Self { isa, header: Header::new(isa, size), source, columns })
    }

    pub fn bytes(&self) -> usize {
        let (words, columns) = self.header.padded();
        let flags = Quads::flags_before(words, columns);
        HEADER_BYTES + (Quads::bytes(words, columns) + flags).next_multiple_of(64)
    }

    pub fn parts(&self) -> usize {
        self.columns.count()
    }

    /// As [`PackPlan::fill`](crate::PackPlan::fill).
    pub unsafe fn fill(&self, part: usize, buffer: *mut u8) {
        let columns = self.columns.piece(part);
        let to = self.header.quads(buffer).skip(columns.start);
        // SAFETY: the caller's promise. Each part has its own panels, and the flag is atomic.
        unsafe {
            if part == 0 {
                buffer.cast::<Header>().write(self.header);
            }
            if to.fill(self.isa, self.source, self.header.size[0], columns.clone()) {
                AtomicBool::from_ptr(buffer.add(LARGE_FLAG).cast()).store(true, Ordering::Relaxed);
            } else {
                let panel = self.isa.panel();
                (0..columns.len()).step_by(panel).for_each(|at| to.skip(at).mark_merges(panel));
            }
        }
    }
}
