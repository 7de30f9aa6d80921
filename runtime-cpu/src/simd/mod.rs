//! Instruction sets, and the vector trait that every kernel is written over.
//!
//! A kernel is an `#[inline(always)]` function generic over [`Vector`]. [`vectorised!`] inlines it
//! into a function compiled for the chosen instruction set, so only kernels are instantiated more
//! than once, and the drivers that call them are ordinary code. Kernels avoid closures, which do
//! not inherit the instruction set unless they happen to be inlined.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
pub(crate) mod portable;

use std::ops::{Add, Div, Mul, Sub};

use half::f16;

/// The most lanes that any [`Vector`] has, for sizing buffers on the stack.
pub(crate) const MAX_LANES: usize = 8;
/// The floats in a cache line.
pub(crate) const LINE: usize = 16;

/// A stride of at least `floats` that is an odd number of cache lines, so that the rows it
/// separates spread over all cache sets.
pub(crate) fn spread(floats: usize) -> usize {
    floats.next_multiple_of(LINE) | LINE
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

/// An instruction set that this processor supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Isa(Kind);

impl Isa {
    /// Plain Rust, which runs everywhere.
    pub const PORTABLE: Self = Self(Kind::Portable);

    /// Every instruction set that this processor supports, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            avx2::is_supported().then_some(Self(Kind::Avx2)),
            Some(Self::PORTABLE),
        ]
        .into_iter()
        .flatten()
    }

    /// The fastest instruction set that this processor supports.
    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self::PORTABLE)
    }

    /// A short lower-case name, such as `avx2` or `portable`.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => "avx2",
            Kind::Portable => "portable",
        }
    }

    pub(crate) fn kind(self) -> Kind {
        self.0
    }

    /// Whether one instruction adds four products of bytes to a sum.
    pub(crate) fn has_dot_products(self) -> bool {
        false
    }

    /// The floats in a vector.
    pub(crate) fn lanes(self) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => avx2::Avx2::LANES,
            Kind::Portable => portable::Portable::LANES,
        }
    }

    /// The columns in a panel of packed weights: two vectors.
    pub(crate) fn panel(self) -> usize {
        2 * self.lanes()
    }
}

/// `vectorised!(isa, V => body)` evaluates `body` with `V` as the vector type of `isa`. It must
/// stand in an `unsafe` block; an [`Isa`] is itself the proof that its instructions exist.
macro_rules! vectorised {
    ($isa:expr, $vector:ident => $body:expr) => {
        match $isa.kind() {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Kind::Avx2 => {
                type $vector = $crate::simd::avx2::Avx2;
                $crate::simd::avx2::enter(
                    #[inline(always)]
                    || $body,
                )
            }
            $crate::simd::Kind::Portable => {
                type $vector = $crate::simd::portable::Portable;
                $crate::simd::portable::enter(
                    #[inline(always)]
                    || $body,
                )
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

/// A register of floats.
///
/// # Safety
/// Making a vector is unsafe because the processor must support its instructions; arithmetic on
/// one that exists is then safe. Pointers must be valid for the lanes touched, at any alignment.
pub(crate) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;

    unsafe fn splat(value: f32) -> Self;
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
    #[cfg(not(target_arch = "x86_64"))]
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
