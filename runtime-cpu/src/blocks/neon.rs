//! Products of codes and bytes on AArch64, whose instructions want both to be signed.

use std::arch::aarch64::*;

use super::tile::{Dot, Method, method};
use crate::simd::Vector;
use crate::simd::neon::Neon;

pub(super) fn choose(has_dot_products: bool, bits: usize) -> Method {
    match (has_dot_products, bits) {
        (true, 2) => method!(With<true, false>, 2, "dotprod"),
        (true, 4) => method!(With<true, false>, 4, "dotprod"),
        (true, _) => method!(With<true, true>, 8, "dotprod"),
        (false, 2) => method!(With<false, false>, 2),
        (false, 4) => method!(With<false, false>, 4),
        (false, _) => method!(With<false, true>, 8),
    }
}

/// With the dot product instruction, or else with products of 16 bits that are added in pairs.
struct With<const SDOT: bool, const CENTRES: bool>;

impl<const SDOT: bool, const CENTRES: bool> Dot for With<SDOT, CENTRES> {
    type Floats = Neon;
    type Words = int32x4_t;
    const CENTRES: bool = CENTRES;

    #[inline(always)]
    unsafe fn field(words: int32x4_t, shift: usize, mask: u8) -> int32x4_t {
        // SAFETY: the trait's contract.
        unsafe {
            let shifted = vshlq_u8(vreinterpretq_u8_s32(words), vdupq_n_s8(-(shift as i8)));
            vreinterpretq_s32_u8(vandq_u8(shifted, vdupq_n_u8(mask)))
        }
    }

    #[inline(always)]
    unsafe fn begin(start: i32) -> int32x4_t {
        // SAFETY: the trait's contract.
        unsafe { vdupq_n_s32(start) }
    }

    #[inline(always)]
    unsafe fn add(sums: int32x4_t, codes: int32x4_t, left: i32) -> int32x4_t {
        // SAFETY: the trait's contract.
        unsafe {
            let flip = vdupq_n_s8(if CENTRES { i8::MIN } else { 0 });
            let codes = veorq_s8(vreinterpretq_s8_s32(codes), flip);
            let left = vreinterpretq_s8_s32(vdupq_n_s32(left));
            if SDOT {
                return sdot(sums, codes, left);
            }
            let low = vpaddlq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(codes)));
            vaddq_s32(sums, vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(left, codes))))
        }
    }

    #[inline(always)]
    unsafe fn end(sums: int32x4_t, _: i32) -> Neon {
        // SAFETY: the trait's contract.
        unsafe { Neon::load(std::ptr::from_ref(&vcvtq_f32_s32(sums)).cast()) }
    }
}

/// The intrinsic is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction exists, and touches only these registers.
    unsafe {
        std::arch::asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums,
            in(vreg) a,
            in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}
