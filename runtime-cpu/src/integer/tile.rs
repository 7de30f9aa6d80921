//! The register tile of an integer product, over each instruction set's way to multiply bytes.

use super::pack::Quads;
use crate::simd::{opaque, portable, prefetch};

/// How an instruction wants four terms of the left operand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// A word of unsigned bytes.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    Unsigned,
    /// A word of signed bytes.
    Signed,
    /// Unsigned bytes widened to two words: terms 0 and 2, and then 1 and 3.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    Wide,
}

impl Form {
    /// The words that four terms take.
    pub const fn words(self) -> usize {
        if matches!(self, Self::Wide) { 2 } else { 1 }
    }

    pub fn is_signed(self) -> bool {
        self == Self::Signed
    }

    /// Fills `to` with terms in this form. `fill` writes them as bytes, four to a word.
    #[inline(always)]
    pub fn write(self, to: &mut [u32], fill: impl FnOnce(&mut [u32])) {
        let words = to.len() / self.words();
        let narrow = to.len() - words;
        fill(&mut to[narrow..]);
        let mut staging = [0; 64];
        for start in (0..narrow).step_by(staging.len()) {
            let staging = &mut staging[..(words - start).min(64)];
            staging.copy_from_slice(&to[narrow + start..][..staging.len()]);
            for (to, word) in to[2 * start..].as_chunks_mut().0.iter_mut().zip(staging) {
                *to = [*word & 0x00ff_00ff, *word >> 8 & 0x00ff_00ff];
            }
        }
    }

    /// The sum of the terms in some words.
    ///
    /// # Safety
    /// There are `count` words, at any alignment.
    #[inline(always)]
    pub unsafe fn sum(self, words: *const u32, count: usize) -> i32 {
        let flip = if self.is_signed() { 0x8080_8080 } else { 0 };
        let quad = |word: u32| {
            let pairs = (word & 0x00ff_00ff) + (word >> 8 & 0x00ff_00ff);
            ((pairs & 0xffff) + (pairs >> 16)) as i32 - if flip == 0 { 0 } else { 4 * 128 }
        };
        // SAFETY: the caller's promise.
        let word = |at: usize| unsafe { words.add(at).read_unaligned() };
        (0..count).fold(0, |sum, at| sum.wrapping_add(quad(word(at) ^ flip)))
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
    /// The most rows and vectors in a tile: 4 or 6, and 2 or 4.
    const TILE: [usize; 2] = [4, 2];
    /// Whether [`Dot::add_merged`] is any faster than adding twice.
    const MERGES: bool = false;

    unsafe fn splat(word: u32) -> Self::Words;

    /// A vector of bytes, as [`Dot::add`] takes it.
    #[inline(always)]
    unsafe fn in_form(bytes: Self::Words) -> [Self::Words; 2] {
        [bytes; 2]
    }

    /// Adds to each sum the product of the four terms in its lane of `left`, and the four signed
    /// bytes in its lane of `right`. The second vector of `left` counts only in [`Form::Wide`].
    unsafe fn add(sums: Self::Words, left: [Self::Words; 2], right: Self::Words) -> Self::Words;

    /// Adds the products of two vectors of bytes and two rows of weights, which [`Quads::merges`].
    #[inline(always)]
    unsafe fn add_merged(
        sums: Self::Words,
        left: [Self::Words; 2],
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
    unsafe fn splat(word: u32) -> Self::Words {
        [word as i32; _]
    }

    #[inline(always)]
    unsafe fn add(
        mut sums: Self::Words,
        left: [Self::Words; 2],
        right: Self::Words,
    ) -> Self::Words {
        let term = |word: i32, index: u32| word << (24 - 8 * index) >> 24;
        for ((sum, left), right) in sums.iter_mut().zip(left[0]).zip(right) {
            let products = (0..4).map(|index| term(left, index) * term(right, index));
            *sum = sum.wrapping_add(products.sum());
        }
        sums
    }
}

/// Where rows of a left operand lie. Each is in segments, as a window is in pixels.
#[derive(Clone, Copy)]
pub(crate) struct Table {
    /// The address of each row's first segment, then of each row's second, and so on.
    pub addresses: *mut *const u32,
    /// The distance between the addresses of a row's segments.
    pub stride: usize,
    pub segments: usize,
    /// A quarter of the terms in a segment.
    pub words: usize,
    /// How many words past each address the terms start.
    pub offset: usize,
}

impl Table {
    /// The table without its first rows.
    #[inline(always)]
    pub fn skip(self, rows: usize) -> Self {
        Self { addresses: self.addresses.wrapping_add(rows), ..self }
    }

    /// # Safety
    /// The table has that row and segment.
    #[inline(always)]
    pub unsafe fn terms(self, row: usize, segment: usize) -> *const u32 {
        // SAFETY: the caller's promise.
        unsafe { self.addresses.add(segment * self.stride + row).read().wrapping_add(self.offset) }
    }
}

/// The rows of a tile, and any number of columns from the start of a panel.
pub(crate) struct Strip {
    pub left: Table,
    pub rows: usize,
    pub right: Quads,
    pub columns: usize,
    /// How many groups have that many columns each. Several must fit in a vector each.
    pub groups: usize,
    /// What each column's sums start from.
    pub starts: *const i32,
    pub out: *mut i32,
    pub out_stride: usize,
    /// Weights to prefetch, and how many bytes of them for each vector of weights that is read.
    pub ahead: (*const u8, usize),
}

impl Strip {
    /// Writes the sums, with no regard to zero points.
    ///
    /// # Safety
    /// The left operand is in `D`'s form, and `starts` and `out` have room for whole vectors.
    #[inline(always)]
    pub unsafe fn multiply<D: Dot>(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.rows {
                1 => self.tiles::<D, 1>(),
                2 => self.tiles::<D, 2>(),
                3 => self.tiles::<D, 3>(),
                5 if D::TILE[0] > 4 => self.tiles::<D, 5>(),
                6 if D::TILE[0] > 4 => self.tiles::<D, 6>(),
                _ => self.tiles::<D, 4>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn tiles<D: Dot, const R: usize>(&self) {
        let (lanes, mut ahead) = (size_of::<D::Words>() / 4, self.ahead.0);
        let together = self.groups & !1;
        // SAFETY: each tile ends with the last group, or the vector that holds the last column.
        unsafe {
            for group in (0..together).step_by(2) {
                ahead = self.tile::<D, R, 2, true>([group, 0], ahead);
            }
            for group in together..self.groups {
                for column in (0..self.columns).step_by(D::TILE[1] * lanes) {
                    let at = [group, column];
                    ahead = match (self.columns - column).div_ceil(lanes) {
                        1 => self.tile::<D, R, 1, false>(at, ahead),
                        3 if D::TILE[1] > 2 => self.tile::<D, R, 3, false>(at, ahead),
                        4.. if D::TILE[1] > 2 => self.tile::<D, R, 4, false>(at, ahead),
                        _ => self.tile::<D, R, 2, false>(at, ahead),
                    };
                }
            }
        }
    }

    /// A tile whose vectors are those of one group, or if `APART` the only ones of consecutive
    /// groups. Returns how far it has prefetched.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "indexed loops unroll most reliably")]
    unsafe fn tile<D: Dot, const R: usize, const W: usize, const APART: bool>(
        &self,
        [group, column]: [usize; 2],
        mut ahead: *const u8,
    ) -> *const u8 {
        let (lanes, words) = (size_of::<D::Words>() / 4, self.left.words);
        let (packed, apart) = (group * 2 * lanes + column, words * D::FORM.words());
        let Quads { data, mut merges, words: depth, .. } = self.right.skip(packed);
        let (mut right, step) = (data.cast::<D::Words>(), W * self.ahead.1);
        let (table, first) = (Table { offset: 0, ..self.left }, self.left.offset + group * apart);
        // The position of each vector among those of the panels.
        let place = |w: usize| if APART { 2 * w } else { w };
        // SAFETY: the loops stay within the rows, the panels and the room for the sums.
        unsafe {
            let mut starts: [D::Words; W] = std::mem::zeroed();
            for w in 0..W {
                starts[w] =
                    self.starts.add(packed).cast::<D::Words>().add(place(w)).read_unaligned();
            }
            let (mut sums, mut rows) = ([starts; R], [std::ptr::null(); R]);
            let mut weights = [starts; 2];
            for segment in 0..self.left.segments {
                for r in 0..R {
                    rows[r] = table.terms(r, segment);
                }
                let mut word = 0;
                while word < words {
                    if D::MERGES && !APART && *merges.add(word) {
                        // This is a separate loop, since otherwise the compiler would merge its
                        // additions with those below.
                        loop {
                            prefetch(ahead);
                            prefetch(ahead.wrapping_add(step));
                            let at = opaque((first + word) as isize);
                            for w in 0..W {
                                weights[0][w] = right.add(w).read_unaligned();
                                weights[1][w] = right.add(2 + w).read_unaligned();
                            }
                            for r in 0..R {
                                let left = [
                                    spread::<D>(rows[r].offset(at))[0],
                                    spread::<D>(rows[r].offset(at + 1))[0],
                                ];
                                for w in 0..W {
                                    let both = [weights[0][w], weights[1][w]];
                                    sums[r][w] = D::add_merged(sums[r][w], left, both);
                                }
                            }
                            (right, ahead, word) =
                                (right.add(4), ahead.wrapping_add(2 * step), word + 2);
                            if word == words || !*merges.add(word) {
                                break;
                            }
                        }
                        continue;
                    }
                    prefetch(ahead);
                    for w in 0..W {
                        weights[0][w] =
                            right.add(place(w) / 2 * 2 * depth + place(w) % 2).read_unaligned();
                    }
                    let at = first + word * D::FORM.words();
                    if APART {
                        for w in 0..W {
                            let at = opaque((at + w * apart) as isize);
                            for r in 0..R {
                                let left = spread::<D>(rows[r].offset(at));
                                sums[r][w] = D::add(sums[r][w], left, weights[0][w]);
                            }
                        }
                    } else {
                        let at = opaque(at as isize);
                        for r in 0..R {
                            let left = spread::<D>(rows[r].offset(at));
                            for w in 0..W {
                                sums[r][w] = D::add(sums[r][w], left, weights[0][w]);
                            }
                        }
                    }
                    (right, ahead) = (right.add(2), ahead.wrapping_add(step));
                    word = opaque(word as isize + 1) as usize;
                }
                merges = merges.wrapping_add(words);
            }
            for r in 0..R {
                let out = self.out.add(r * self.out_stride + group * self.columns + column);
                // The next group overwrites the lanes that a group leaves over.
                for w in 0..W {
                    let out = out.add(w * if APART { self.columns } else { lanes });
                    out.cast::<D::Words>().write_unaligned(sums[r][w]);
                }
            }
        }
        ahead
    }
}

/// Four terms that are in `D`'s form, in every lane.
#[inline(always)]
unsafe fn spread<D: Dot>(terms: *const u32) -> [D::Words; 2] {
    // SAFETY: the caller passes the terms.
    unsafe {
        [
            D::splat(terms.read_unaligned()),
            D::splat(terms.add(D::FORM.words() - 1).read_unaligned()),
        ]
    }
}
