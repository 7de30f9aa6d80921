//! The register tile for rounded rows, over each instruction set's way to multiply bytes.

use std::ops::Range;

use super::{AHEAD, Coded};
use crate::Isa;
use crate::format::Format;
use crate::panels::Panels;
use crate::simd::portable::{LANES, Portable};
use crate::simd::{Kind, LINE, Vector, opaque, opaque_address, prefetch};
use crate::strip::Finish;
use crate::view::View;

/// What precedes the bytes of a segment.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Header {
    /// What a byte of 1 stands for.
    pub step: f32,
    /// What each sum starts at, so that it comes out as if the middle code were 0.
    pub start: i32,
    /// The sum of the bytes.
    pub sum: f32,
}

impl Header {
    pub const WORDS: usize = size_of::<Self>() / 4;

    /// The words from one segment of this many bytes to the next.
    #[inline(always)]
    pub fn stride(segment: usize) -> usize {
        Self::WORDS + segment / 4
    }
}

/// A few rounded rows, and the columns to multiply them by.
pub(super) struct Strip {
    pub left: View,
    /// The bytes in a segment.
    pub segment: usize,
    pub rows: usize,
    /// They start at a panel.
    pub columns: Range<usize>,
    pub finish: Finish,
}

/// A way to sum products of codes and bytes of at most 127 in size, exactly.
///
/// # Safety
/// The processor must support the instructions, and any bits must be a valid `Words`.
pub(super) trait Dot {
    type Floats: Vector;
    /// A vector of as many words.
    type Words: Copy;
    /// The longest segment. Sums of this many products are exact in f32.
    const LONGEST: usize = 256;
    /// Whether the codes have 8 bits and [`Dot::add`] takes 128 from each.
    const CENTRES: bool = false;

    /// The bits of `mask` in each byte, after a shift down.
    unsafe fn field(words: Self::Words, shift: usize, mask: u8) -> Self::Words;
    /// The sums of no products. Either this or [`Dot::end`] adds `start`.
    unsafe fn begin(start: i32) -> Self::Words;
    /// Adds to each sum the products of its four codes and the four bytes of `left`.
    unsafe fn add(sums: Self::Words, codes: Self::Words, left: i32) -> Self::Words;
    unsafe fn end(sums: Self::Words, start: i32) -> Self::Floats;
}

/// A [`Dot`], compiled for codes of one size.
pub(super) struct Method {
    pub multiply: unsafe fn(&Coded, &Strip),
    /// The most rows in a strip.
    pub rows: usize,
    pub longest: usize,
    pub centres: bool,
}

/// The [`Method`] of a [`Dot`] for codes of some bits, with these target features.
macro_rules! method {
    ($dot:ty, $bits:literal $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn multiply(coded: &$crate::blocks::Coded, strip: &$crate::blocks::tile::Strip) {
            // SAFETY: the caller's promise.
            unsafe { strip.multiply::<$dot, $bits>(coded) }
        }
        Method::of::<$dot>(multiply)
    }};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use method;

impl Method {
    /// The fastest that `isa` has.
    pub fn choose(isa: Isa, bits: usize) -> Self {
        match (isa.kind(), bits) {
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512, _) => super::x86::avx512::choose(isa.has_dot_products(), bits),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2, _) => super::x86::avx2::choose(isa.has_dot_products(), bits),
            #[cfg(target_arch = "aarch64")]
            (Kind::Neon, _) => super::neon::choose(isa.has_dot_products(), bits),
            (Kind::Portable, 2) => method!(Plain, 2),
            (Kind::Portable, 4) => method!(Plain, 4),
            (Kind::Portable, _) => method!(Plain, 8),
        }
    }

    pub fn of<D: Dot>(multiply: unsafe fn(&Coded, &Strip)) -> Self {
        Self { multiply, rows: tile_rows::<D>(), longest: D::LONGEST, centres: D::CENTRES }
    }
}

/// The rows in a full tile, which is one panel wide. With 32 registers, each of the tile's integer
/// sums and float totals has a register. With 16, the totals stay in memory.
const fn tile_rows<D: Dot>() -> usize {
    if D::Floats::REGISTERS == 32 { 6 } else { 4 }
}

impl Strip {
    /// Computes and finishes the strip.
    ///
    /// # Safety
    /// The strip lies within the operands and the result, and the codes have `BITS` bits.
    #[inline(always)]
    pub unsafe fn multiply<D: Dot, const BITS: usize>(&self, coded: &Coded) {
        for column in self.columns.clone().step_by(2 * D::Floats::LANES) {
            // SAFETY: the caller's promise.
            unsafe {
                if self.rows < tile_rows::<D>() {
                    for row in (0..self.rows - 1).step_by(2) {
                        self.tile::<D, BITS, 2>(coded, row, column);
                    }
                    if self.rows % 2 == 1 {
                        self.tile::<D, BITS, 1>(coded, self.rows - 1, column);
                    }
                } else if const { tile_rows::<D>() == 6 } {
                    self.tile::<D, BITS, 6>(coded, 0, column);
                } else {
                    self.tile::<D, BITS, 4>(coded, 0, column);
                }
            }
        }
    }

    /// Computes and finishes `R` rows of the panel that starts at `column`.
    #[inline(always)]
    unsafe fn tile<D: Dot, const BITS: usize, const R: usize>(
        &self,
        coded: &Coded,
        row: usize,
        column: usize,
    ) {
        let (lanes, finish) = (D::Floats::LANES, self.finish.down(row));
        let (at, live) = (column - self.columns.start, self.columns.end - column);
        for line in (0..2 * lanes).step_by(LINE) {
            finish.prefetch(R, at + line);
        }
        // SAFETY: the caller passes a tile of the product, of which `live` columns exist.
        unsafe {
            let totals = self.totals::<D, BITS, R>(coded, row, column / (2 * lanes));
            if live >= 2 * lanes {
                return finish.apply(totals, at, lanes);
            }
            for (half, start) in (0..live).step_by(lanes).enumerate() {
                finish.apply(totals.map(|row| [row[half]]), at + start, live - start);
            }
        }
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    unsafe fn totals<D: Dot, const BITS: usize, const R: usize>(
        &self,
        coded: &Coded,
        row: usize,
        panel: usize,
    ) -> [[D::Floats; 2]; R] {
        let (lanes, mask) = (D::Floats::LANES, u8::MAX >> (8 - BITS));
        let (words, segments) = (self.segment / (32 / BITS), coded.spec.block / self.segment);
        let (mut codes, scales) = (coded.codes.skip(0, panel).data, coded.scales.skip(0, panel));
        let zeros = coded.zeros.map(|zeros| zeros.skip(0, panel));
        let mut rows: [_; R] = std::array::from_fn(|r| opaque_address(self.left.at(row + r, 0)));
        let (mut block, mut segment) = (0, 0);
        // SAFETY: the loops visit each segment of the rows, and each word of the panel, once.
        unsafe {
            let mut totals = [[D::Floats::splat(0.0); 2]; R];
            std::hint::assert_unchecked(words > 0);
            while block < coded.blocks {
                let header = |r: usize| &*rows[r].cast::<Header>();
                let mut sums = [[D::begin(0); 2]; R];
                for r in 0..R {
                    sums[r] = [D::begin(header(r).start); 2];
                }
                for word in 0..words {
                    for line in (0..2 * lanes).step_by(LINE) {
                        prefetch(codes.wrapping_add(AHEAD + line));
                    }
                    let packed = codes.cast::<[D::Words; 2]>().read_unaligned();
                    let at = opaque((word * 8 / BITS) as isize);
                    for field in 0..8 / BITS {
                        let mut codes = packed;
                        for half in 0..if BITS < 8 { 2 } else { 0 } {
                            codes[half] = D::field(packed[half], field * BITS, mask);
                        }
                        for r in 0..R {
                            let left =
                                rows[r].offset(at).add(Header::WORDS + field).cast::<i32>().read();
                            for half in 0..2 {
                                sums[r][half] = D::add(sums[r][half], codes[half], left);
                            }
                        }
                    }
                    codes = codes.add(2 * lanes);
                }
                let mut exact = totals;
                for r in 0..R {
                    for half in 0..2 {
                        exact[r][half] = D::end(sums[r][half], header(r).start);
                    }
                }
                if let Some(zeros) = zeros {
                    let middle = D::Floats::splat((1 << (BITS - 1)) as f32);
                    let zeros = pair::<D::Floats>(zeros, block);
                    for r in 0..R {
                        for half in 0..2 {
                            exact[r][half] =
                                (middle - zeros[half]).scale_add(header(r).sum, exact[r][half]);
                        }
                    }
                }
                let scales = pair::<D::Floats>(scales, block);
                for r in 0..R {
                    let step = D::Floats::splat(header(r).step);
                    for half in 0..2 {
                        totals[r][half] =
                            (exact[r][half] * step).mul_add(scales[half], totals[r][half]);
                    }
                }
                for r in 0..R {
                    rows[r] = opaque_address(rows[r].add(Header::stride(self.segment)));
                }
                (block, segment) =
                    if segment + 1 < segments { (block, segment + 1) } else { (block + 1, 0) };
            }
            totals
        }
    }
}

/// Both vectors in a row of a panel of scales or zero points.
#[inline(always)]
unsafe fn pair<V: Vector>(panel: Panels, row: usize) -> [V; 2] {
    let row = panel.skip(row, 0).data;
    prefetch(row.wrapping_add(AHEAD / 4));
    // SAFETY: the caller passes a row of the panel.
    unsafe {
        // Each arm names its format, so that there is one branch for both loads.
        match panel.format {
            Format::F16 => [Format::F16.load(row, 0), Format::F16.load(row, 1)],
            Format::Bf16 => [Format::Bf16.load(row, 0), Format::Bf16.load(row, 1)],
            Format::F32 | Format::F64 => [Format::F32.load(row, 0), Format::F32.load(row, 1)],
        }
    }
}

/// Plain Rust.
struct Plain;

impl Dot for Plain {
    type Floats = Portable;
    type Words = [i32; LANES];

    #[inline(always)]
    unsafe fn field(words: Self::Words, shift: usize, mask: u8) -> Self::Words {
        words.map(|word| word >> shift & i32::from_ne_bytes([mask; 4]))
    }

    #[inline(always)]
    unsafe fn begin(start: i32) -> Self::Words {
        [start; LANES]
    }

    #[inline(always)]
    unsafe fn add(mut sums: Self::Words, codes: Self::Words, left: i32) -> Self::Words {
        for (sum, codes) in sums.iter_mut().zip(codes) {
            for (code, byte) in codes.to_ne_bytes().into_iter().zip(left.to_ne_bytes()) {
                *sum += i32::from(code) * i32::from(byte as i8);
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn end(sums: Self::Words, _: i32) -> Portable {
        // SAFETY: the array is one vector.
        unsafe { Portable::load(sums.map(|sum| sum as f32).as_ptr()) }
    }
}
