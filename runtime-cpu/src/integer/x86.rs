//! Products of bytes on x86-64.

use std::arch::x86_64::*;

use super::depthwise::Run;
use super::tile::{Dot, Form, Strip};
use super::{Method, method};

/// Ones in 16 bits. The merged loop reads them from memory, since it has no register to spare.
// SAFETY: any bits are a vector.
static ONES: __m512i = unsafe { std::mem::transmute([1i16; 32]) };

/// Defines the methods for one width of vector.
macro_rules! methods {
    (
        $name:ident, $words:ty, $features:literal, $vnni:literal, $rows:literal, $vectors:literal,
        [$splat:ident, $add:ident, $add16:ident, $left:ident, $right:ident, $lower:ident, $bytes:ident, $halves:ident, $quads:ident]
    ) => {
        pub(super) mod $name {
            use super::*;

            /// The fastest exact method.
            pub fn choose(has_vnni: bool, large: bool) -> Method {
                match (has_vnni, large) {
                    (true, _) => method!(Vnni, $vnni),
                    (false, true) => method!(Wide, $features),
                    (false, false) => method!(Small, $features),
                }
            }

            /// Exact for any weights: both operands are widened to 16 bits.
            struct Wide;
            /// Takes a third fewer instructions, but saturates if a pair of weights is large.
            struct Small;
            /// One instruction, which is exact.
            struct Vnni;

            impl Dot for Wide {
                type Words = $words;
                const FORM: Form = Form::Wide;
                const TILE: [usize; 2] = [$rows, 2];

                #[inline(always)]
                unsafe fn splat(word: u32) -> $words {
                    // SAFETY: the trait's contract.
                    unsafe { $splat(word as i32) }
                }

                #[inline(always)]
                unsafe fn in_form(bytes: $words) -> [$words; 2] {
                    // SAFETY: the trait's contract.
                    unsafe { [$lower::<8>($left::<8>(bytes)), $lower::<8>(bytes)] }
                }

                #[inline(always)]
                unsafe fn add(sums: $words, left: [$words; 2], right: $words) -> $words {
                    // SAFETY: the trait's contract.
                    unsafe {
                        let even = $halves(left[0], $right::<8>($left::<8>(right)));
                        let odd = $halves(left[1], $right::<8>(right));
                        $add(sums, $add(even, odd))
                    }
                }
            }

            impl Dot for Small {
                type Words = $words;
                const FORM: Form = Form::Unsigned;
                const TILE: [usize; 2] = [$rows, 2];
                const MERGES: bool = true;

                #[inline(always)]
                unsafe fn splat(word: u32) -> $words {
                    // SAFETY: the trait's contract.
                    unsafe { $splat(word as i32) }
                }

                #[inline(always)]
                unsafe fn add_merged(
                    sums: $words,
                    left: [$words; 2],
                    right: [$words; 2],
                ) -> $words {
                    // SAFETY: the trait's contract.
                    unsafe {
                        let first = $bytes(left[0], right[0]);
                        let second = $bytes(left[1], right[1]);
                        let ones = (&raw const ONES).cast::<$words>().read_volatile();
                        $add(sums, $halves($add16(first, second), ones))
                    }
                }

                #[inline(always)]
                unsafe fn add(sums: $words, left: [$words; 2], right: $words) -> $words {
                    // SAFETY: the trait's contract.
                    unsafe {
                        let pairs = $bytes(left[0], right);
                        $add(sums, $halves(pairs, $splat(0x0001_0001)))
                    }
                }
            }

            impl Dot for Vnni {
                type Words = $words;
                const FORM: Form = Form::Unsigned;
                const TILE: [usize; 2] = [6, $vectors];

                #[inline(always)]
                unsafe fn splat(word: u32) -> $words {
                    // SAFETY: the trait's contract.
                    unsafe { $splat(word as i32) }
                }

                #[inline(always)]
                unsafe fn add(sums: $words, left: [$words; 2], right: $words) -> $words {
                    // SAFETY: the trait's contract.
                    unsafe { $quads(sums, left[0], right) }
                }
            }
        }
    };
}

methods!(
    avx2,
    __m256i,
    "avx2",
    "avx2,avxvnni",
    4,
    2,
    [
        _mm256_set1_epi32,
        _mm256_add_epi32,
        _mm256_add_epi16,
        _mm256_slli_epi16,
        _mm256_srai_epi16,
        _mm256_srli_epi16,
        _mm256_maddubs_epi16,
        _mm256_madd_epi16,
        _mm256_dpbusd_avx_epi32
    ]
);

methods!(
    avx512,
    __m512i,
    "avx512f,avx512bw",
    "avx512f,avx512bw,avx512vnni",
    6,
    4,
    [
        _mm512_set1_epi32,
        _mm512_add_epi32,
        _mm512_add_epi16,
        _mm512_slli_epi16,
        _mm512_srai_epi16,
        _mm512_srli_epi16,
        _mm512_maddubs_epi16,
        _mm512_madd_epi16,
        _mm512_dpbusd_epi32
    ]
);
