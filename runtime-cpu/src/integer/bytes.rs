//! Reading strided 8-bit integers as words of four terms.

use std::slice;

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

    /// An element, moved to be of the given kind.
    ///
    /// # Safety
    /// The element exists.
    #[inline(always)]
    pub unsafe fn get(self, row: usize, column: usize, signed: bool) -> i32 {
        // SAFETY: the caller's promise.
        let byte = unsafe { *self.at(row, column) } ^ self.flip(signed);
        if signed { (byte as i8).into() } else { byte.into() }
    }

    /// Copies `count` elements of a row as bytes of the given kind, and fills the last word of `to`
    /// up with zeros.
    ///
    /// # Safety
    /// The row has that many elements, and `to` has just enough words for them.
    #[inline(always)]
    pub unsafe fn copy(self, row: usize, count: usize, signed: bool, to: &mut [u32]) {
        let (from, flip) = (self.at(row, 0), self.flip(signed));
        if let Some(last) = to.last_mut() {
            *last = 0;
        }
        // SAFETY: the caller's promise.
        let to = unsafe { slice::from_raw_parts_mut(to.as_mut_ptr().cast::<u8>(), count) };
        let mut copy = |step: isize| {
            // SAFETY: the caller's promise.
            (0..).zip(&mut *to).for_each(|(i, to)| *to = unsafe { *from.offset(i * step) } ^ flip);
        };
        // Passing the step as a literal lets the compiler vectorise the loop.
        if self.strides[1] == 1 { copy(1) } else { copy(self.strides[1]) }
    }
}

/// Four runs of bytes, whose elements at one position make a word.
#[derive(Clone, Copy)]
pub(crate) struct Quartet {
    /// The start of each run. A missing run borrows the start of one that exists, so it is safe to
    /// read.
    starts: [*const u8; 4],
    /// The bytes of a word that come from memory, and what to flip in a word afterwards.
    present: u32,
    flips: u32,
}

impl Quartet {
    /// The bytes of `starts` have the bits of `flip` flipped. A run that is missing gives its byte
    /// of `fill`.
    #[inline(always)]
    pub fn new(starts: [Option<*const u8>; 4], flip: u8, fill: u32) -> Self {
        let present = u32::from_le_bytes(starts.map(|start| if start.is_some() { 255 } else { 0 }));
        let any = starts.into_iter().flatten().next().unwrap_or_default();
        let flips = u32::from_le_bytes([flip; 4]) & present | fill & !present;
        Self { starts: starts.map(|start| start.unwrap_or(any)), present, flips }
    }

    /// Fills `to` with the words at `first`, `first + step` and so on.
    ///
    /// # Safety
    /// The runs have those elements.
    #[inline(always)]
    pub unsafe fn read(self, first: isize, step: isize, to: &mut [u32]) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.present.leading_zeros() / 8, step) {
                (4, _) => to.fill(self.flips),
                (3, 1) => self.runs::<1>(first, 1, to),
                (1 | 2, 1) => self.runs::<3>(first, 1, to),
                (_, 1) => self.runs::<4>(first, 1, to),
                _ => self.runs::<4>(first, step, to),
            }
        }
    }

    /// With a literal step the loop is vectorised.
    #[inline(always)]
    unsafe fn runs<const N: usize>(self, first: isize, step: isize, to: &mut [u32]) {
        for (index, to) in to.iter_mut().enumerate() {
            let mut word = 0;
            for run in 0..N {
                // SAFETY: as for `read`.
                let byte =
                    unsafe { *self.starts[run].wrapping_offset(first + index as isize * step) };
                word |= u32::from(byte) << (8 * run);
            }
            *to = word & self.present ^ self.flips;
        }
    }
}
