//! Functions of one f32, without branches so that loops over them vectorise.
//!
//! `FMA` says whether the processor fuses a multiply and an add. The series are Taylor's.

use std::f64::consts as wide;
use std::ops::{Add, Div, Mul, Neg, Sub};

use super::elementary::{Real, log_parts};

/// Adding this rounds to an integer, which the low bits of the sum then hold.
const WIDE_ROUNDER: f64 = 1.5 * (1u64 << 52) as f64;
/// π in two parts. The first has so few bits that its multiples up to [`LARGEST_ANGLE`] are exact.
const PI_HIGH: f64 = f64::from_bits(wide::PI.to_bits() & !0xff_ffff);
const PI_LOW: f64 = (wide::PI - PI_HIGH) + 1.224_646_799_147_353_2e-16;

/// Beyond this, [`sine`] loses accuracy.
pub(super) const LARGEST_ANGLE: f32 = (1 << 20) as f32;

/// One element of a strip.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Float<const FMA: bool>(f32);

macro_rules! operators {
    ($($name:ident::$method:ident),+) => {$(
        impl<const FMA: bool> $name for Float<FMA> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0))
            }
        }
    )+};
}
operators!(Add::add, Sub::sub, Mul::mul, Div::div);

impl<const FMA: bool> Neg for Float<FMA> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self(-self.0)
    }
}

impl<const FMA: bool> Real for Float<FMA> {
    #[inline(always)]
    fn like(self, value: f32) -> Self {
        Self(value)
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        if FMA { Self(self.0.mul_add(factor.0, term.0)) } else { self * factor + term }
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self(self.0.abs())
    }

    #[inline(always)]
    fn copysign(self, other: Self) -> Self {
        Self(self.0.copysign(other.0))
    }

    #[inline(always)]
    fn at_least(self, bound: f32) -> Self {
        Self(at_least(self.0, bound))
    }

    #[inline(always)]
    fn at_most(self, bound: f32) -> Self {
        Self(at_most(self.0, bound))
    }

    #[inline(always)]
    fn if_below(self, limit: f32, then: Self, otherwise: Self) -> Self {
        if self.0 < limit { then } else { otherwise }
    }

    #[inline(always)]
    fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
        if self.0 == other.0 { then } else { otherwise }
    }

    #[inline(always)]
    fn bits_minus(self, other: Self) -> Self {
        Self(f32::from_bits(self.0.to_bits().wrapping_sub(other.0.to_bits())))
    }

    #[inline(always)]
    fn bits_up(self) -> Self {
        Self(f32::from_bits(self.0.to_bits() << 23))
    }

    #[inline(always)]
    fn bits_down(self) -> Self {
        Self(f32::from_bits((self.0.to_bits() as i32 >> 23) as u32))
    }

    #[inline(always)]
    fn bits_value(self) -> Self {
        Self(self.0.to_bits() as i32 as f32)
    }
}

#[inline(always)]
fn wide_series<const FMA: bool, const N: usize>(x: f64, terms: [f64; N]) -> f64 {
    let step = |sum: f64, i: usize| if FMA { sum.mul_add(x, terms[i]) } else { sum * x + terms[i] };
    (0..N - 1).rev().fold(terms[N - 1], step)
}

/// Unlike `f32::max`, this keeps NaN, and is one instruction.
#[inline(always)]
fn at_least<T: PartialOrd>(x: T, low: T) -> T {
    if x < low { low } else { x }
}

#[inline(always)]
fn at_most<T: PartialOrd>(x: T, high: T) -> T {
    if x > high { high } else { x }
}

/// The sine, or with `COSINE` the cosine, of an angle up to [`LARGEST_ANGLE`].
#[inline(always)]
pub(super) fn sine<const FMA: bool, const COSINE: bool>(x: f32) -> f32 {
    const TERMS: [f64; 7] = [
        1.0,
        -1.0 / 6.0,
        1.0 / 120.0,
        -1.0 / 5_040.0,
        1.0 / 362_880.0,
        -1.0 / 39_916_800.0,
        1.0 / 6_227_020_800.0,
    ];
    let (x, phase) = (f64::from(x), if COSINE { 0.5 } else { 0.0 });
    let rounded = (x * wide::FRAC_1_PI + phase) + WIDE_ROUNDER;
    let turns = (rounded - WIDE_ROUNDER) - phase;
    let r = (x - turns * PI_HIGH) - turns * PI_LOW;
    let value = r * wide_series::<FMA, 7>(r * r, TERMS);
    f64::from_bits(value.to_bits() ^ (rounded.to_bits() << 63)) as f32
}

#[inline(always)]
pub(super) fn pow<const FMA: bool>(x: f32, y: f32) -> f32 {
    const ATANH: [f64; 6] = [1.0, 1.0 / 3.0, 1.0 / 5.0, 1.0 / 7.0, 1.0 / 9.0, 1.0 / 11.0];
    const EXP: [f64; 8] =
        [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5_040.0];
    let size = x.abs();
    let (Float(n), Float(m)) = log_parts(Float::<FMA>(size));
    let n = if size < f32::INFINITY { n } else { size };
    let n = if size == 0.0 { f32::NEG_INFINITY } else { n };
    let s = (f64::from(m) - 1.0) / (f64::from(m) + 1.0);
    let log2 = f64::from(n) + 2.0 * wide::LOG2_E * s * wide_series::<FMA, 6>(s * s, ATANH);
    let exponent = at_least(at_most(log2 * f64::from(y), 200.0), -200.0);
    let rounded = exponent + WIDE_ROUNDER;
    let r = (exponent - (rounded - WIDE_ROUNDER)) * wide::LN_2;
    let scale = f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52);
    let result = (wide_series::<FMA, 8>(r, EXP) * scale) as f32;
    let result = if (size == 1.0) & !y.is_nan() { 1.0 } else { result };

    let whole = y.trunc() == y;
    let odd = whole & ((0.5 * y).trunc() != 0.5 * y);
    let result = if odd { result.copysign(x) } else { result };
    let result = if (x < 0.0) & x.is_finite() & !whole { f32::NAN } else { result };
    if (y == 0.0) | (x == 1.0) { 1.0 } else { result }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::arch::asm;
    use std::hint::black_box;

    use super::Float;
    use crate::routines::elementary::{exp, sigmoid};

    type Function = fn(Float<true>) -> Float<true>;

    /// The result, and whether any arithmetic on the way took or gave a subnormal.
    fn watched(function: Function, x: f32) -> (f32, bool) {
        let (standard, denormal, underflow) = (0x1f80_u32, 1 << 1, 1 << 4);
        let mut status = standard;
        // SAFETY: this clears the flags, and leaves the mode as it is.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const standard) };
        let result = black_box(function(Float(black_box(x))).0);
        // SAFETY: it writes four bytes to `status`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut status) };
        (result, status & (denormal | underflow) != 0)
    }

    #[test]
    fn saturated_functions_do_no_arithmetic_on_subnormals() {
        for size in [87.4, 88.0, 90.0, 100.0, 103.0, 104.0, 1e4, f32::INFINITY] {
            let tiny = f64::from(-size).exp() as f32;
            let cases: [(Function, f32, f32); 3] =
                [(sigmoid, size, 1.0), (sigmoid, -size, tiny), (exp, -size, tiny)];
            for (function, x, want) in cases {
                let (got, is_slow) = watched(function, x);
                assert!(got.to_bits().abs_diff(want.to_bits()) <= 1, "{x}: {got:e} for {want:e}");
                assert!(!is_slow || !is_x86_feature_detected!("fma"), "{x}");
            }
        }
    }
}
