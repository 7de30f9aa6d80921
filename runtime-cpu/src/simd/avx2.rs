//! Eight lanes with AVX2, FMA and F16C.

use std::arch::x86_64::*;

use half::f16;

use super::{Vector, operators};

pub(super) fn is_supported() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

/// Runs `body`, which is inlined here and so compiled for this instruction set.
#[target_feature(enable = "avx2,fma,f16c")]
pub(crate) fn enter<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[derive(Clone, Copy)]
pub(crate) struct Avx2(__m256);

operators!(Avx2: Add::add = _mm256_add_ps, Sub::sub = _mm256_sub_ps);
operators!(Avx2: Mul::mul = _mm256_mul_ps, Div::div = _mm256_div_ps);

impl Vector for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { _mm256_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn splat_double(value: f64) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { _mm256_castpd_ps(_mm256_set1_pd(value)) })
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { _mm256_loadu_ps(from) })
    }

    #[inline(always)]
    unsafe fn load_partial(from: *const f32, count: usize) -> Self {
        // SAFETY: the trait's contract; lanes that are masked off do not fault.
        unsafe {
            let lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
            let mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), lanes);
            Self(_mm256_maskload_ps(from, mask))
        }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the trait's contract.
        unsafe { _mm256_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, mut to: *mut f32, count: usize) {
        // A masked store is microcoded on AMD, and slower than these three.
        // SAFETY: the trait's contract; the pieces add up to `count` lanes.
        unsafe {
            let mut rest = _mm256_castps256_ps128(self.0);
            if count & 4 != 0 {
                _mm_storeu_ps(to, rest);
                (rest, to) = (_mm256_extractf128_ps::<1>(self.0), to.add(4));
            }
            if count & 2 != 0 {
                to.cast::<f64>().write_unaligned(_mm_cvtsd_f64(_mm_castps_pd(rest)));
                (rest, to) = (_mm_movehl_ps(rest, rest), to.add(2));
            }
            if count & 1 != 0 {
                to.write_unaligned(_mm_cvtss_f32(rest));
            }
        }
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: isize, to: *mut f32, to_stride: isize) {
        // SAFETY: the trait's contract; all offsets lie within the two squares.
        unsafe {
            for half in [0, 4] {
                // Loading rows i and i + 4 side by side leaves only shuffles within 128 bits.
                let mut rows = [_mm256_setzero_ps(); 4];
                for (i, row) in (0..).zip(&mut rows) {
                    let low = from.offset(i * from_stride + half);
                    *row = _mm256_loadu2_m128(low.offset(4 * from_stride), low);
                }
                let [a, b, c, d] = rows;
                let (ab0, ab1) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                let (cd0, cd1) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                let to = to.offset(half * to_stride);
                _mm256_storeu_ps(to, _mm256_shuffle_ps::<0x44>(ab0, cd0));
                _mm256_storeu_ps(to.offset(to_stride), _mm256_shuffle_ps::<0xee>(ab0, cd0));
                _mm256_storeu_ps(to.offset(2 * to_stride), _mm256_shuffle_ps::<0x44>(ab1, cd1));
                _mm256_storeu_ps(to.offset(3 * to_stride), _mm256_shuffle_ps::<0xee>(ab1, cd1));
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { _mm256_fmadd_ps(self.0, factor.0, term.0) })
    }

    #[inline(always)]
    fn mul_add_doubles(self, factor: Self, term: Self) -> Self {
        // SAFETY: `self` exists.
        unsafe {
            let (a, b) = (_mm256_castps_pd(self.0), _mm256_castps_pd(factor.0));
            Self(_mm256_castpd_ps(_mm256_fmadd_pd(a, b, _mm256_castps_pd(term.0))))
        }
    }

    #[inline(always)]
    fn pick(self, indices: Self, others: Self) -> Self {
        // SAFETY: `self` exists.
        unsafe {
            let picked = _mm256_permutevar8x32_ps(self.0, _mm256_castps_si256(indices.0));
            Self(_mm256_blendv_ps(picked, others.0, indices.0))
        }
    }

    #[inline(always)]
    fn at_least(self, bound: Self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { _mm256_max_ps(bound.0, self.0) })
    }

    #[inline(always)]
    fn at_most(self, bound: Self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { _mm256_min_ps(bound.0, self.0) })
    }

    #[inline(always)]
    fn fraction_to_exponent(self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))) })
    }

    #[inline(always)]
    fn widen_bf16(self) -> [Self; 2] {
        // SAFETY: `self` exists.
        unsafe {
            let bits = _mm256_castps_si256(self.0);
            let high = _mm256_and_si256(bits, _mm256_set1_epi32(-1 << 16));
            [
                Self(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(bits))),
                Self(_mm256_castsi256_ps(high)),
            ]
        }
    }

    #[inline(always)]
    fn high_halves(self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { _mm256_castsi256_ps(_mm256_srli_epi32::<16>(_mm256_castps_si256(self.0))) })
    }

    #[inline(always)]
    fn masked_integers(self, mask: u16) -> Self {
        // SAFETY: `self` exists.
        unsafe {
            let mask = _mm256_set1_epi32(mask.into());
            Self(_mm256_cvtepi32_ps(_mm256_and_si256(_mm256_castps_si256(self.0), mask)))
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: `self` exists.
        unsafe {
            let four =
                _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }
}
