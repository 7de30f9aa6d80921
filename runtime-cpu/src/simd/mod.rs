//! Instruction sets, and the vector trait that every kernel is written over.
//!
//! A kernel is an `#[inline(always)]` function generic over [`Vector`]. [`vectorised!`] inlines it
//! into a function compiled for the chosen instruction set, so only kernels are instantiated more
//! than once, and the drivers that call them are ordinary code. Kernels avoid closures, which do
//! not inherit the instruction set unless they happen to be inlined.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
mod isa;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod portable;
mod trial;

use std::ops::{Add, Div, Mul, Sub};

use half::f16;

pub use self::isa::Isa;
pub(crate) use self::isa::Kind;

/// The most lanes that any [`Vector`] has, for sizing buffers on the stack.
pub(crate) const MAX_LANES: usize = 16;
/// The floats in a cache line.
pub(crate) const LINE: usize = 16;

/// A stride of at least `floats` that is an odd number of cache lines, so that the rows it
/// separates spread over all cache sets.
pub(crate) fn spread(floats: usize) -> usize {
    floats.next_multiple_of(LINE) | LINE
}

/// `vectorised!(isa, V => body)` evaluates `body` with `V` as the vector type of `isa`. It must
/// stand in an `unsafe` block; an [`Isa`] is itself the proof that its instructions exist.
macro_rules! vectorised {
    (@$module:ident::$name:ident, $vector:ident => $body:expr) => {{
        type $vector = $crate::simd::$module::$name;
        $crate::simd::$module::enter(
            #[inline(always)]
            || $body,
        )
    }};
    ($isa:expr, $vector:ident => $body:expr) => {
        match $isa.kind() {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Kind::Avx512 => $crate::simd::vectorised!(@avx512::Avx512, $vector => $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Kind::Avx2 => $crate::simd::vectorised!(@avx2::Avx2, $vector => $body),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Kind::Neon => $crate::simd::vectorised!(@neon::Neon, $vector => $body),
            $crate::simd::Kind::Portable => {
                $crate::simd::vectorised!(@portable::Portable, $vector => $body)
            }
        }
    };
}
pub(crate) use vectorised;

/// As [`vectorised!`], for plain loops that the compiler is to vectorise.
macro_rules! with_instructions {
    ($isa:expr, $body:expr) => {
        $crate::simd::vectorised!($isa, _Vector => $body)
    };
}
pub(crate) use with_instructions;

/// Implements the arithmetic operators of a vector type by these intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operators {
    ($vector:ident: $($name:ident::$method:ident = $intrinsic:ident),+) => {$(
        impl std::ops::$name for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: `self` exists.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )+};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use operators;

/// A register of floats.
///
/// # Safety
/// Making a vector is unsafe because the processor must support its instructions; arithmetic on
/// one that exists is then safe. Pointers must be valid for the lanes touched, at any alignment.
pub(crate) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;
    /// How many of them the processor has.
    const REGISTERS: usize;

    unsafe fn splat(value: f32) -> Self;
    /// `value` in every pair of lanes.
    unsafe fn splat_double(value: f64) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    /// Loads `count < LANES` lanes and zeroes the rest.
    unsafe fn load_partial(from: *const f32, count: usize) -> Self;
    /// Loads and widens `LANES` halves.
    unsafe fn load_f16(from: *const f16) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// Stores `count < LANES` lanes.
    unsafe fn store_partial(self, to: *mut f32, count: usize);
    /// Transposes a square of `LANES` rows from one place to another.
    unsafe fn transpose(from: *const f32, from_stride: isize, to: *mut f32, to_stride: isize);

    /// `self * factor + term`, fused where the instruction set can.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// The same, with each pair of lanes as one f64.
    fn mul_add_doubles(self, factor: Self, term: Self) -> Self;
    /// For each i32 in the bits of `indices`, that lane of `self`, or for -1 its own of `others`.
    fn pick(self, indices: Self, others: Self) -> Self;
    /// `if self < bound { bound } else { self }`: a NaN in `self` stays and one in `bound` is lost.
    fn at_least(self, bound: Self) -> Self;
    /// `if self > bound { bound } else { self }`.
    fn at_most(self, bound: Self) -> Self;
    /// Shifts the bits of each lane up by 23, from the bottom of the fraction into the exponent.
    fn fraction_to_exponent(self) -> Self;
    /// Widens the bf16 values in the low and in the high half of each lane.
    fn widen_bf16(self) -> [Self; 2];
    /// Shifts the bits of each lane down by 16.
    fn high_halves(self) -> Self;
    /// The integer that the bits of each lane under `mask` make.
    fn masked_integers(self, mask: u16) -> Self;
    /// The sum of the lanes.
    fn sum(self) -> f32;

    /// The highest lane that is not NaN, or -∞.
    #[inline(always)]
    fn highest(self) -> f32 {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: `self` exists, and the array holds any vector.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes[..Self::LANES].iter().copied().fold(f32::NEG_INFINITY, f32::max)
    }

    /// Loads `count` lanes, or all if there are fewer.
    #[inline(always)]
    unsafe fn load_up_to(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller's promise covers the lanes read.
        unsafe {
            if count < Self::LANES { Self::load_partial(from, count) } else { Self::load(from) }
        }
    }

    /// Stores `count` lanes, or all if there are fewer.
    #[inline(always)]
    unsafe fn store_up_to(self, to: *mut f32, count: usize) {
        // SAFETY: the caller's promise covers the lanes written.
        unsafe { if count < Self::LANES { self.store_partial(to, count) } else { self.store(to) } }
    }

    /// `value` in every lane, with `self` as the proof that the instructions exist.
    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        // SAFETY: `self` exists.
        unsafe { Self::splat(value) }
    }

    /// `self * factor + term`.
    #[inline(always)]
    fn scale_add(self, factor: f32, term: Self) -> Self {
        self.mul_add(self.constant(factor), term)
    }
}

/// Hints that the cache line at `address`, which need not be valid, will be read soon.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Returns `value`, but hides from the optimiser where it came from. Loops that read several evenly
/// spaced rows use it to keep one register for each row and one offset for all: left alone, LLVM
/// derives each address from the one before, in a chain as long as the multiplications take.
#[inline(always)]
pub(crate) fn opaque(value: isize) -> isize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    let mut value = value;
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags));
    }
    value
}

/// [`opaque`] for an address.
#[inline(always)]
pub(crate) fn opaque_address(address: *const f32) -> *const f32 {
    std::ptr::with_exposed_provenance(opaque(address.expose_provenance() as isize) as usize)
}
