//! Vectors in plain Rust, which the compiler maps to the target's baseline vectors.

use std::ops::{Add, Div, Mul, Sub};
use std::{array, ptr};

use half::f16;

use super::Vector;

/// The feature lets any machine test the kernels at the width, and with the tile, of AVX-512.
pub(crate) const LANES: usize = if cfg!(feature = "wide-portable") { 16 } else { 4 };

/// Runs `body` out of line, so that this kernel does not bloat the code that chooses a kernel.
#[inline(never)]
pub(crate) fn enter<R>(body: impl FnOnce() -> R) -> R {
    body()
}

#[derive(Clone, Copy)]
pub(crate) struct Portable([f32; LANES]);

impl Portable {
    #[inline(always)]
    fn zip(mut self, other: Self, f: impl Fn(f32, f32) -> f32) -> Self {
        // A `while` loop gives the compiler far less to inline than an iterator would.
        let mut lane = 0;
        while lane < LANES {
            self.0[lane] = f(self.0[lane], other.0[lane]);
            lane += 1;
        }
        self
    }

    #[inline(always)]
    fn doubles(self) -> [f64; LANES / 2] {
        // SAFETY: any bits are floats.
        unsafe { std::mem::transmute(self.0) }
    }

    #[inline(always)]
    fn from_doubles(doubles: [f64; LANES / 2]) -> Self {
        // SAFETY: any bits are floats.
        Self(unsafe { std::mem::transmute::<[f64; LANES / 2], [f32; LANES]>(doubles) })
    }

    #[inline(always)]
    fn map_bits(self, f: impl Fn(u32) -> u32) -> Self {
        self.zip(self, |x, _| f32::from_bits(f(x.to_bits())))
    }
}

macro_rules! operator {
    ($name:ident, $method:ident) => {
        impl $name for Portable {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.zip(other, f32::$method)
            }
        }
    };
}
operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);
operator!(Div, div);

impl Vector for Portable {
    const LANES: usize = LANES;
    const REGISTERS: usize = if LANES == 16 { 32 } else { 16 };

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    unsafe fn splat_double(value: f64) -> Self {
        Self::from_doubles([value; LANES / 2])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { from.cast::<[f32; LANES]>().read_unaligned() })
    }

    #[inline(never)]
    unsafe fn load_partial(from: *const f32, count: usize) -> Self {
        // SAFETY: the trait's contract.
        let lane = |i| unsafe { from.add(i).read_unaligned() };
        Self(array::from_fn(|i| if i < count { lane(i) } else { 0.0 }))
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self {
        // SAFETY: the trait's contract.
        let halves = unsafe { from.cast::<[u16; LANES]>().read_unaligned() };
        let widen = |bits: u16| {
            let (sign, placed) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff) << 13);
            // Multiplying by 2^112 moves the bias, and makes subnormal halves normal.
            let finite = (f32::from_bits(placed) * f32::from_bits((127 + 112) << 23)).to_bits();
            f32::from_bits(sign | if placed >= 0x7c00 << 13 { placed | 0xff << 23 } else { finite })
        };
        Self(halves.map(widen))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the trait's contract.
        unsafe { to.cast::<[f32; LANES]>().write_unaligned(self.0) }
    }

    #[inline(never)]
    unsafe fn store_partial(self, to: *mut f32, count: usize) {
        // SAFETY: the trait's contract.
        unsafe { ptr::copy_nonoverlapping(self.0.as_ptr().cast::<u8>(), to.cast(), 4 * count) }
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: isize, to: *mut f32, to_stride: isize) {
        // SAFETY: the trait's contract; all offsets lie within the two squares.
        unsafe {
            let rows: [_; LANES] =
                array::from_fn(|i| Self::load(from.offset(i as isize * from_stride)));
            for j in 0..LANES {
                Self(rows.map(|row| row.0[j])).store(to.offset(j as isize * to_stride));
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        // `f32::mul_add` may be a call into the C library.
        self * factor + term
    }

    #[inline(always)]
    fn mul_add_doubles(self, factor: Self, term: Self) -> Self {
        let (mut sums, a, b) = (term.doubles(), self.doubles(), factor.doubles());
        let mut lane = 0;
        while lane < LANES / 2 {
            sums[lane] += a[lane] * b[lane];
            lane += 1;
        }
        Self::from_doubles(sums)
    }

    #[inline(always)]
    fn pick(self, indices: Self, others: Self) -> Self {
        indices.zip(others, |index, other| *self.0.get(index.to_bits() as usize).unwrap_or(&other))
    }

    #[inline(always)]
    fn at_least(self, bound: Self) -> Self {
        self.zip(bound, |x, bound| if x < bound { bound } else { x })
    }

    #[inline(always)]
    fn at_most(self, bound: Self) -> Self {
        self.zip(bound, |x, bound| if x > bound { bound } else { x })
    }

    #[inline(always)]
    fn fraction_to_exponent(self) -> Self {
        self.map_bits(|bits| bits << 23)
    }

    #[inline(always)]
    fn widen_bf16(self) -> [Self; 2] {
        [self.map_bits(|bits| bits << 16), self.map_bits(|bits| bits & 0xffff_0000)]
    }

    #[inline(always)]
    fn high_halves(self) -> Self {
        self.map_bits(|bits| bits >> 16)
    }

    #[inline(always)]
    fn masked_integers(self, mask: u16) -> Self {
        self.zip(self, |x, _| f32::from(x.to_bits() as u16 & mask))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.0.into_iter().sum()
    }
}
