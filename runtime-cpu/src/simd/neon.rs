//! Four lanes with NEON, which every AArch64 processor has.

use std::arch::aarch64::*;

use half::f16;

use super::{Vector, operators};

/// Runs `body` out of line, so that this kernel does not bloat the code that chooses a kernel.
#[inline(never)]
pub(crate) fn enter<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[derive(Clone, Copy)]
pub(crate) struct Neon(float32x4_t);

operators!(Neon: Add::add = vaddq_f32, Sub::sub = vsubq_f32);
operators!(Neon: Mul::mul = vmulq_f32, Div::div = vdivq_f32);

impl Vector for Neon {
    const LANES: usize = 4;
    const REGISTERS: usize = 32;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { vdupq_n_f32(value) })
    }

    #[inline(always)]
    unsafe fn splat_double(value: f64) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { vreinterpretq_f32_f64(vdupq_n_f64(value)) })
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { from.cast::<float32x4_t>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn load_partial(from: *const f32, count: usize) -> Self {
        // SAFETY: the trait's contract.
        unsafe {
            let lane = |index| if index < count { from.add(index).read_unaligned() } else { 0.0 };
            Self::load([lane(0), lane(1), lane(2), 0.0].as_ptr())
        }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self {
        // SAFETY: the trait's contract.
        unsafe {
            let halves = from.cast::<uint16x4_t>().read_unaligned();
            let wide;
            std::arch::asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) halves, options(pure, nomem, nostack));
            Self(wide)
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the trait's contract.
        unsafe { to.cast::<float32x4_t>().write_unaligned(self.0) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize) {
        // SAFETY: the trait's contract.
        unsafe {
            let lanes: [f32; 4] = std::mem::transmute(self.0);
            for (index, lane) in
                lanes.into_iter().enumerate().take(3).filter(|(index, _)| *index < count)
            {
                to.add(index).write_unaligned(lane);
            }
        }
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: isize, to: *mut f32, to_stride: isize) {
        // SAFETY: the trait's contract; all offsets lie within the two squares.
        unsafe {
            let [a, b, c, d] = [0, 1, 2, 3].map(|i| Self::load(from.offset(i * from_stride)).0);
            let (ac, bd) = (vzipq_f32(a, c), vzipq_f32(b, d));
            let (low, high) = (vzipq_f32(ac.0, bd.0), vzipq_f32(ac.1, bd.1));
            for (j, column) in (0..).zip([low.0, low.1, high.0, high.1]) {
                Self(column).store(to.offset(j * to_stride));
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { vfmaq_f32(term.0, self.0, factor.0) })
    }

    #[inline(always)]
    fn mul_add_doubles(self, factor: Self, term: Self) -> Self {
        // SAFETY: `self` exists.
        unsafe {
            let (a, b) = (vreinterpretq_f64_f32(self.0), vreinterpretq_f64_f32(factor.0));
            Self(vreinterpretq_f32_f64(vfmaq_f64(vreinterpretq_f64_f32(term.0), a, b)))
        }
    }

    #[inline(always)]
    fn pick(self, indices: Self, others: Self) -> Self {
        // SAFETY: `self` exists.
        unsafe {
            // The four bytes of each lane. Those of -1 are all past the table, and so are kept.
            let bytes = vmlaq_n_u32(
                vdupq_n_u32(0x0302_0100),
                vreinterpretq_u32_f32(indices.0),
                0x0404_0404,
            );
            let (table, others) = (vreinterpretq_u8_f32(self.0), vreinterpretq_u8_f32(others.0));
            Self(vreinterpretq_f32_u8(vqtbx1q_u8(others, table, vreinterpretq_u8_u32(bytes))))
        }
    }

    #[inline(always)]
    fn at_least(self, bound: Self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { vbslq_f32(vcltq_f32(self.0, bound.0), bound.0, self.0) })
    }

    #[inline(always)]
    fn at_most(self, bound: Self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { vbslq_f32(vcgtq_f32(self.0, bound.0), bound.0, self.0) })
    }

    #[inline(always)]
    fn fraction_to_exponent(self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0))) })
    }

    #[inline(always)]
    fn widen_bf16(self) -> [Self; 2] {
        // SAFETY: `self` exists.
        unsafe {
            let bits = vreinterpretq_u32_f32(self.0);
            let (low, high) = (vshlq_n_u32::<16>(bits), vandq_u32(bits, vdupq_n_u32(0xffff_0000)));
            [Self(vreinterpretq_f32_u32(low)), Self(vreinterpretq_f32_u32(high))]
        }
    }

    #[inline(always)]
    fn high_halves(self) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe { vreinterpretq_f32_u32(vshrq_n_u32::<16>(vreinterpretq_u32_f32(self.0))) })
    }

    #[inline(always)]
    fn masked_integers(self, mask: u16) -> Self {
        // SAFETY: `self` exists.
        Self(unsafe {
            vcvtq_f32_u32(vandq_u32(vreinterpretq_u32_f32(self.0), vdupq_n_u32(mask.into())))
        })
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: `self` exists.
        unsafe { vaddvq_f32(self.0) }
    }
}
