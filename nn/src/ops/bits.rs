//! Reading bits as another type, and packing small codes into words.

use tenfuse_ops::bits::{self, Digits, Packing};

use super::prelude::*;

functions! {
    /// The elements of another type, of the same width, that have the same bits. Reading those of a NaN
    /// fails the call.
    bit_cast(x, dtype: DType) = build([x], |b, [x]| bits::bit_cast(b, x, dtype));
}

fn packing(b: &Builder, x: Value, bits: usize, position: i64, word: DType) -> Result<Packing> {
    ensure!((1..=8).contains(&bits), Model, "a code has from 1 to 8 bits, not {bits}");
    let group = Digits { radix: 1 << bits, count: 1 };
    Ok(Packing { group, word, axis: axis(position, rank(b, x))? })
}

functions! {
    /// Packs the low `bits` bits of u8 codes along an axis, into words of u8 or u32. The first code takes
    /// the lowest bits, and zeros fill the last word.
    pack_bits(codes, bits: usize, position: i64, word: DType) =
        build([codes], |b, [x]| packing(b, x, bits, position, word)?.pack(b, x));
}

/// The inverse of [`pack_bits`], for an axis that holds `count` codes.
#[track_caller]
pub fn unpack_bits(
    words: impl Into<Var>,
    bits: usize,
    count: impl Into<Size>,
    position: i64,
) -> Var {
    let count = count.into();
    node("unpack_bits", [words.into()], |b, [x]| {
        b.require(Condition::at_most(0, &count), "the count is negative")?;
        packing(b, x, bits, position, b.dtype(x))?.unpack(b, x, &count)
    })
}
