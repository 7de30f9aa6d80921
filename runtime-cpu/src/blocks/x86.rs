//! Products of codes and bytes on x86-64.

use std::arch::x86_64::*;

use super::tile::{Dot, Method, method};
use crate::simd::Vector;

/// Defines the methods for one width of vector.
macro_rules! methods {
    (
        $name:ident::$floats:ident, $words:ty, $features:literal, $vnni:literal,
        [$splat:ident, $add:ident, $add16:ident, $shift:ident, $and:ident, $xor:ident, $abs:ident],
        [$bytes:ident, $halves:ident, $quads:ident, $convert:ident, $signed_like:ident]
    ) => {
        pub(super) mod $name {
            use super::*;
            use crate::simd::$name::$floats as Floats;

            pub fn choose(has_vnni: bool, bits: usize) -> Method {
                match (has_vnni, bits) {
                    (true, 2) => method!(With<VNNI>, 2, $vnni),
                    (true, 4) => method!(With<VNNI>, 4, $vnni),
                    (true, _) => method!(With<VNNI>, 8, $vnni),
                    (false, 2) => method!(With<SHORT_SUMS>, 2, $features),
                    (false, 4) => method!(With<SHORT_SUMS>, 4, $features),
                    (false, _) => method!(With<MAGNITUDES>, 8, $features),
                }
            }

            struct With<const HOW: u8>;

            impl<const HOW: u8> Dot for With<HOW> {
                type Floats = Floats;
                type Words = $words;
                const LONGEST: usize = if HOW == SHORT_SUMS { 32 } else { 256 };
                const CENTRES: bool = HOW == MAGNITUDES;

                #[inline(always)]
                unsafe fn field(words: $words, shift: usize, mask: u8) -> $words {
                    // SAFETY: the trait's contract.
                    unsafe {
                        let shifted = $shift(words, _mm_cvtsi32_si128(shift as i32));
                        $and(shifted, $splat(i32::from_ne_bytes([mask; 4])))
                    }
                }

                #[inline(always)]
                unsafe fn begin(start: i32) -> $words {
                    // SAFETY: the trait's contract.
                    unsafe { $splat(if HOW == VNNI { start } else { 0 }) }
                }

                #[inline(always)]
                unsafe fn add(sums: $words, codes: $words, left: i32) -> $words {
                    // SAFETY: the trait's contract.
                    unsafe {
                        match HOW {
                            VNNI => $quads(sums, codes, $splat(left)),
                            SHORT_SUMS => $add16(sums, $bytes(codes, $splat(left))),
                            _ => {
                                let centred = $xor(codes, $splat(i32::from_ne_bytes([128; 4])));
                                let left = $signed_like($splat(left), centred);
                                $add(sums, $halves($bytes($abs(centred), left), $splat(ONES)))
                            }
                        }
                    }
                }

                #[inline(always)]
                unsafe fn end(mut sums: $words, start: i32) -> Floats {
                    // SAFETY: the trait's contract.
                    unsafe {
                        if HOW == SHORT_SUMS {
                            sums = $add($halves(sums, $splat(ONES)), $splat(start));
                        }
                        Floats::load(std::ptr::from_ref(&$convert(sums)).cast())
                    }
                }
            }
        }
    };
}

/// One instruction, which is exact for any codes.
const VNNI: u8 = 0;
/// For codes of up to four bits: each half of a word sums 16 products, which fit in its 16 bits.
const SHORT_SUMS: u8 = 1;
/// For codes of eight bits, a pair of whose products would saturate 16 bits: the codes are centred,
/// and their signs move to the other operand.
const MAGNITUDES: u8 = 2;
/// A 1 in each half of a word.
const ONES: i32 = 0x0001_0001;

/// `bytes`, negated where `signs` is negative.
#[inline(always)]
unsafe fn signed_like(bytes: __m512i, signs: __m512i) -> __m512i {
    // SAFETY: the caller has AVX-512.
    unsafe {
        _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), bytes)
    }
}

methods!(
    avx2::Avx2,
    __m256i,
    "avx2,fma,f16c",
    "avx2,fma,f16c,avxvnni",
    [
        _mm256_set1_epi32,
        _mm256_add_epi32,
        _mm256_add_epi16,
        _mm256_srl_epi32,
        _mm256_and_si256,
        _mm256_xor_si256,
        _mm256_abs_epi8
    ],
    [
        _mm256_maddubs_epi16,
        _mm256_madd_epi16,
        _mm256_dpbusd_avx_epi32,
        _mm256_cvtepi32_ps,
        _mm256_sign_epi8
    ]
);

methods!(
    avx512::Avx512,
    __m512i,
    "avx512f,avx512bw,avx512vl",
    "avx512f,avx512bw,avx512vl,avx512vnni",
    [
        _mm512_set1_epi32,
        _mm512_add_epi32,
        _mm512_add_epi16,
        _mm512_srl_epi32,
        _mm512_and_si512,
        _mm512_xor_si512,
        _mm512_abs_epi8
    ],
    [_mm512_maddubs_epi16, _mm512_madd_epi16, _mm512_dpbusd_epi32, _mm512_cvtepi32_ps, signed_like]
);
