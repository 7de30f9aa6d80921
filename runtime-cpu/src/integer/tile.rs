//! The register tile of an integer product, over each instruction set's way to multiply bytes.

use super::pack::{Bytes, Quads};
use crate::simd::{opaque, portable, prefetch};

/// The most rows in a tile. Integer sums need few accumulators, and the products need registers.
pub(crate) const ROWS: usize = 4;

/// How an instruction wants four terms of the left operand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// A word of unsigned bytes.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    Unsigned,
    /// A word of signed bytes.
    Signed,
    /// Unsigned bytes widened to two words: terms 0 and 2, and half a row further on 1 and 3.
    Wide,
}

impl Form {
    /// The words that four terms take.
    pub const fn words(self) -> usize {
        if matches!(self, Self::Wide) { 2 } else { 1 }
    }

    /// Writes a row of `from` in this form, padded with zeros to fill `to`.
    ///
    /// # Safety
    /// The row has `depth` elements.
    #[inline(always)]
    pub unsafe fn fill(self, from: Bytes, row: usize, depth: usize, to: &mut [u32]) {
        let words = to.len() / self.words();
        let (narrow, start) = (to.len() - words, to.as_mut_ptr());
        // SAFETY: the caller's promise, and `to` is at least `depth` bytes from `narrow` on.
        unsafe {
            let bytes = std::slice::from_raw_parts_mut(start.add(narrow).cast(), 4 * words);
            let (terms, padding) = bytes.split_at_mut(depth);
            from.copy(row, 0, from.flip(self == Self::Signed), terms);
            padding.iter_mut().take(3).for_each(|byte| *byte = 0);
        }
        if self == Self::Wide {
            // The even terms go in the first half, and the odd ones stay in the second.
            let (even, odd) = to.split_at_mut(words);
            for (even, odd) in even.iter_mut().zip(odd) {
                (*even, *odd) = (*odd & 0x00ff_00ff, *odd >> 8 & 0x00ff_00ff);
            }
        }
    }

    /// The sum of the terms in a row.
    #[inline(always)]
    pub fn sum(self, row: &[u32]) -> i32 {
        let flip = if self == Self::Signed { 0x8080_8080 } else { 0 };
        let quad = |word: u32| {
            let pairs = (word & 0x00ff_00ff) + (word >> 8 & 0x00ff_00ff);
            ((pairs & 0xffff) + (pairs >> 16)) as i32 - if flip == 0 { 0 } else { 4 * 128 }
        };
        row.iter().fold(0, |sum, &word| sum.wrapping_add(quad(word ^ flip)))
    }
}

/// A way to add products of bytes to a vector of 32-bit sums, which wrap.
///
/// # Safety
/// The processor must support the instructions, and any bits must be a valid `Words`.
pub(crate) trait Dot {
    /// A vector of words.
    type Words: Copy;
    const FORM: Form;
    /// Whether [`Dot::add_merged`] is any faster than adding twice.
    const MERGES: bool = false;

    /// Adds to each sum the product of the four terms in `left`, and the four signed bytes in that
    /// sum's word of `right`. The second word of `left` counts only in [`Form::Wide`].
    unsafe fn add(sums: Self::Words, left: [u32; 2], right: Self::Words) -> Self::Words;

    /// Adds the products of two words of bytes and two rows of weights, which [`Quads::merges`].
    #[inline(always)]
    unsafe fn add_merged(
        sums: Self::Words,
        left: [u32; 2],
        right: [Self::Words; 2],
    ) -> Self::Words {
        // SAFETY: the trait's contract.
        unsafe { Self::add(Self::add(sums, [left[0]; 2], right[0]), [left[1]; 2], right[1]) }
    }
}

/// Plain Rust, with as many lanes as the vector of floats.
pub(crate) struct Plain;

impl Dot for Plain {
    type Words = [i32; portable::LANES];
    const FORM: Form = Form::Signed;

    #[inline(always)]
    unsafe fn add(mut sums: Self::Words, left: [u32; 2], right: Self::Words) -> Self::Words {
        let term = |word: i32, index: u32| word << (24 - 8 * index) >> 24;
        for (sum, right) in sums.iter_mut().zip(right) {
            let products = (0..4).map(|index| term(left[0] as i32, index) * term(right, index));
            *sum = sum.wrapping_add(products.sum());
        }
        sums
    }
}

/// Up to [`ROWS`] rows of the left operand, and whole panels of the right.
pub(crate) struct Strip {
    pub left: *const u32,
    pub left_stride: usize,
    pub rows: usize,
    pub right: Quads,
    pub columns: usize,
    pub out: *mut i32,
    pub out_stride: usize,
    /// Weights to prefetch, and how many bytes of them for each row of a panel.
    pub ahead: (*const u8, usize),
}

impl Strip {
    /// Writes the sums, with no regard to zero points.
    ///
    /// # Safety
    /// The left operand is in `D`'s form, and `out` has room for whole panels.
    #[inline(always)]
    pub unsafe fn multiply<D: Dot>(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.rows {
                1 => self.tiles::<D, 1>(),
                2 => self.tiles::<D, 2>(),
                3 => self.tiles::<D, 3>(),
                _ => self.tiles::<D, ROWS>(),
            }
        }
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    unsafe fn tiles<D: Dot, const R: usize>(&self) {
        let (words, lanes) = (self.right.words, size_of::<D::Words>() / 4);
        let second = (D::FORM.words() - 1) * words;
        let mut right = self.right.data.cast::<[D::Words; 2]>();
        let (mut ahead, step) = self.ahead;
        // SAFETY: the loops stay within the rows, the panels and the room for the sums.
        unsafe {
            let rows: [_; R] = std::array::from_fn(|r| self.left.add(r * self.left_stride));
            for column in (0..self.columns).step_by(2 * lanes) {
                let mut sums: [[D::Words; 2]; R] = std::mem::zeroed();
                let (mut word, merges) = (0, self.right.skip(column).merges);
                while word < words {
                    if D::MERGES && *merges.add(word) {
                        loop {
                            prefetch(ahead);
                            prefetch(ahead.wrapping_add(step));
                            let weights = right.cast::<[[D::Words; 2]; 2]>().read_unaligned();
                            for r in 0..R {
                                let left = [*rows[r].add(word), *rows[r].add(word + 1)];
                                for w in 0..2 {
                                    let both = [weights[0][w], weights[1][w]];
                                    sums[r][w] = D::add_merged(sums[r][w], left, both);
                                }
                            }
                            (right, ahead) = (right.add(2), ahead.wrapping_add(2 * step));
                            word = opaque(word as isize + 2) as usize;
                            if !*merges.add(word) {
                                break;
                            }
                        }
                        continue;
                    }
                    prefetch(ahead);
                    let weights = right.read_unaligned();
                    for r in 0..R {
                        let left = [*rows[r].add(word), *rows[r].add(second).add(word)];
                        for w in 0..2 {
                            sums[r][w] = D::add(sums[r][w], left, weights[w]);
                        }
                    }
                    (right, ahead) = (right.add(1), ahead.wrapping_add(step));
                    word = opaque(word as isize + 1) as usize;
                }
                for r in 0..R {
                    let out = self.out.add(r * self.out_stride + column);
                    out.cast::<[D::Words; 2]>().write_unaligned(sums[r]);
                }
            }
        }
    }
}
