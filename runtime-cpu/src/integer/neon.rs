//! Products of bytes on AArch64.

use std::arch::aarch64::*;

use super::depthwise::Run;
use super::tile::{Dot, Form, Strip};
use super::{Method, method};

/// The fastest method. Both are exact.
pub(super) fn choose(has_dot_products: bool) -> Method {
    if has_dot_products { method!(Sdot, "dotprod") } else { method!(Long) }
}

/// Products of 16 bits, added in pairs.
struct Long;
/// One instruction.
struct Sdot;

impl Dot for Long {
    type Words = int32x4_t;
    const FORM: Form = Form::Signed;

    #[inline(always)]
    unsafe fn splat(word: u32) -> int32x4_t {
        // SAFETY: the trait's contract.
        unsafe { vdupq_n_s32(word as i32) }
    }

    #[inline(always)]
    unsafe fn add(sums: int32x4_t, left: [int32x4_t; 2], right: int32x4_t) -> int32x4_t {
        // SAFETY: the trait's contract.
        unsafe {
            let (left, right) = (vreinterpretq_s8_s32(left[0]), vreinterpretq_s8_s32(right));
            let low = vpaddlq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)));
            let high = vpaddlq_s16(vmull_high_s8(left, right));
            vaddq_s32(sums, vpaddq_s32(low, high))
        }
    }
}

impl Dot for Sdot {
    type Words = int32x4_t;
    const FORM: Form = Form::Signed;
    const TILE: [usize; 2] = [6, 4];

    #[inline(always)]
    unsafe fn splat(word: u32) -> int32x4_t {
        // SAFETY: the trait's contract.
        unsafe { vdupq_n_s32(word as i32) }
    }

    #[inline]
    #[target_feature(enable = "dotprod")]
    unsafe fn add(mut sums: int32x4_t, left: [int32x4_t; 2], right: int32x4_t) -> int32x4_t {
        // The intrinsic is not stable.
        // SAFETY: the trait's contract.
        unsafe {
            std::arch::asm!(
                "sdot {:v}.4s, {:v}.16b, {:v}.16b",
                inout(vreg) sums,
                in(vreg) left[0],
                in(vreg) right,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}
