//! Sixteen lanes with AVX-512.

use std::arch::x86_64::*;

use half::f16;

use super::avx2::{self, Avx2};
use super::{Vector, operators};

pub(super) fn is_supported() -> bool {
    avx2::is_supported()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
}

/// Runs `body`, which is inlined here and so compiled for this instruction set.
#[target_feature(enable = "avx512f,avx512bw,avx512vl")]
pub(crate) fn enter<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[derive(Clone, Copy)]
pub(crate) struct Avx512(__m512);

/// The mask of the first `count < 16` lanes.
#[inline(always)]
fn first(count: usize) -> __mmask16 {
    (1 << count) - 1
}

operators!(Avx512: Add::add = _mm512_add_ps, Sub::sub = _mm512_sub_ps);
operators!(Avx512: Mul::mul = _mm512_mul_ps, Div::div = _mm512_div_ps);

impl Vector for Avx512 {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn splat_double(value: f64) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { _mm512_castpd_ps(_mm512_set1_pd(value)) })
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { _mm512_loadu_ps(from) })
    }

    #[inline(always)]
    unsafe fn load_partial(from: *const f32, count: usize) -> Self {
        // SAFETY: the trait's contract; lanes that are masked off do not fault.
        Self(unsafe { _mm512_maskz_loadu_ps(first(count), from) })
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the trait's contract.
        unsafe { _mm512_storeu_ps(to, self.0) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize) {
        // SAFETY: the trait's contract.
        unsafe { _mm512_mask_storeu_ps(to, first(count), self.0) }
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: isize, to: *mut f32, to_stride: isize) {
        // SAFETY: the trait's contract; each quarter lies within its square.
        unsafe {
            for (i, j) in [(0, 0), (0, 8), (8, 0), (8, 8)] {
                let (from, to) = (from.offset(i * from_stride + j), to.offset(j * to_stride + i));
                Avx2::transpose(from, from_stride, to, to_stride);
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, term.0) })
    }

    #[inline(always)]
    fn mul_add_doubles(self, factor: Self, term: Self) -> Self {
        // SAFETY: `self` exists.
        unsafe {
            let (a, b) = (_mm512_castps_pd(self.0), _mm512_castps_pd(factor.0));
            Self(_mm512_castpd_ps(_mm512_fmadd_pd(a, b, _mm512_castps_pd(term.0))))
        }
    }

    #[inline(always)]
    fn pick(self, indices: Self, others: Self) -> Self {
        // SAFETY: `self` exists.
        unsafe {
            let indices = _mm512_castps_si512(indices.0);
            let wanted = _mm512_cmpge_epi32_mask(indices, _mm512_setzero_si512());
            Self(_mm512_mask_permutexvar_ps(others.0, wanted, indices, self.0))
        }
    }

    #[inline(always)]
    fn at_least(self, bound: Self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { _mm512_max_ps(bound.0, self.0) })
    }

    #[inline(always)]
    fn at_most(self, bound: Self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { _mm512_min_ps(bound.0, self.0) })
    }

    #[inline(always)]
    fn fraction_to_exponent(self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))) })
    }

    #[inline(always)]
    fn widen_bf16(self) -> [Self; 2] {
        // SAFETY: `self` exists.
        unsafe {
            let bits = _mm512_castps_si512(self.0);
            let (low, high) = (
                _mm512_slli_epi32::<16>(bits),
                _mm512_and_si512(bits, _mm512_set1_epi32(-1 << 16)),
            );
            [Self(_mm512_castsi512_ps(low)), Self(_mm512_castsi512_ps(high))]
        }
    }

    #[inline(always)]
    fn high_halves(self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { _mm512_castsi512_ps(_mm512_srli_epi32::<16>(_mm512_castps_si512(self.0))) })
    }

    #[inline(always)]
    fn masked_integers(self, mask: u16) -> Self {
        // SAFETY: `self` exists.
        unsafe {
            let mask = _mm512_set1_epi32(mask.into());
            Self(_mm512_cvtepi32_ps(_mm512_and_si512(_mm512_castps_si512(self.0), mask)))
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: `self` exists.
        unsafe { _mm512_reduce_add_ps(self.0) }
    }
}
