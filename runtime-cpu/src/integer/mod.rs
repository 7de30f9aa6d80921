//! Exact products and convolutions of 8-bit integers.
//!
//! The tile multiplies the bytes as they are. The zero points `p` and `q` come in afterwards, as
//! `Σ(a - p)(b - q) = Σab - pΣb - qΣ(a - p)`, in arithmetic that wraps as the definition's does.

mod bytes;
pub(crate) mod conv;
mod depthwise;
pub(crate) mod matmul;
#[cfg(target_arch = "aarch64")]
mod neon;
pub(crate) mod pack;
mod product;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

use self::bytes::Bytes;
use self::depthwise::Run;
use self::tile::{Dot, Form, Plain, Strip};
use crate::error::require;
use crate::simd::Kind;
use crate::{Epilogue, Error, Isa, Sink};

/// A strided tensor of 8-bit integers.
#[derive(Clone, Copy, Debug)]
pub struct Integers<'a> {
    /// The element whose indices are all zero.
    pub data: *const u8,
    /// The stride of each axis.
    pub strides: &'a [isize],
    /// Whether they are i8 rather than u8.
    pub signed: bool,
}

impl Integers<'_> {
    /// Whether runs of this many terms along the last axis are in a form as they lie.
    fn is_in(&self, form: Form, terms: usize) -> bool {
        form.words() == 1
            && form.is_signed() == self.signed
            && terms.is_multiple_of(4)
            && self.strides.last() == Some(&1)
    }
}

/// The tiles, compiled for one instruction set.
#[derive(Clone, Copy)]
struct Method {
    form: Form,
    tile: [usize; 2],
    multiply: unsafe fn(&Strip),
    depthwise: unsafe fn(&Run),
}

/// The [`Method`] of a [`Dot`] that needs these target features.
macro_rules! method {
    ($dot:ty $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn multiply(strip: &Strip) {
            // SAFETY: the caller's promise.
            unsafe { strip.multiply::<$dot>() }
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn depthwise(run: &Run) {
            // SAFETY: the caller's promise.
            unsafe { run.multiply::<$dot>() }
        }
        Method { form: <$dot>::FORM, tile: <$dot>::TILE, multiply, depthwise }
    }};
}
use method;

impl Method {
    /// The fastest exact method, given whether any pair of weights may be large.
    fn choose(isa: Isa, large: bool) -> Self {
        match (isa.kind(), large) {
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512, _) => x86::avx512::choose(isa.has_dot_products(), large),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2, _) => x86::avx2::choose(isa.has_dot_products(), large),
            #[cfg(target_arch = "aarch64")]
            (Kind::Neon, _) => neon::choose(isa.has_dot_products()),
            (Kind::Portable, _) => method!(Plain),
        }
    }
}

fn staged(sink: Sink) -> Result<Epilogue, Error> {
    let is_call = matches!(sink, Sink::Call { .. });
    require(is_call, "an integer product needs a function to take its tiles")?;
    Ok(Epilogue::new(sink))
}

/// The starts of consecutive parts of some scratch, with these numbers of words.
#[inline(always)]
fn parts<const N: usize>(mut scratch: *mut u32, words: [usize; N]) -> [*mut u32; N] {
    words.map(|words| {
        let start = scratch;
        scratch = scratch.wrapping_add(words);
        start
    })
}

/// Reads the zero points of weights from row `first` on, as signed. Returns whether all are 0.
#[inline(always)]
unsafe fn zero_points(from: Bytes, first: usize, to: &mut [i32]) -> bool {
    let mut read = |step: isize| {
        let from = Bytes { strides: [step, 0], ..from };
        for (index, to) in to.iter_mut().enumerate() {
            // SAFETY: the caller passes rows that exist.
            *to = unsafe { from.get(first + index, 0, true) };
        }
    };
    // Passing the step as a literal lets the compiler vectorise the loop.
    match from.strides[0] {
        0 => read(0),
        1 => read(1),
        step => read(step),
    }
    to.iter().fold(0, |any, q| any | q) == 0
}

/// Takes `factor` times each of `terms` from the sums, as far as there are terms.
#[inline(always)]
fn subtract(sums: &mut [i32], factor: i32, terms: &[i32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum = sum.wrapping_sub(factor.wrapping_mul(*term));
    }
}
