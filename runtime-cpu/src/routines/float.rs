//! Elementary functions on f32, without branches so that loops over them vectorise.
//!
//! `FMA` says whether the processor fuses a multiply and an add. The coefficients of exp and erf
//! are minimax fits of the relative error; the other series are Taylor's.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};
use std::f64::consts as wide;

/// Adding this rounds to an integer, which the low bits of the sum then hold.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
const WIDE_ROUNDER: f64 = 1.5 * (1u64 << 52) as f64;
/// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
const LN_2_HIGH: f32 = f32::from_bits(LN_2.to_bits() & !0xfff);
const LN_2_LOW: f32 = (wide::LN_2 - LN_2_HIGH as f64) as f32;
/// π in two parts, likewise for multiples up to [`LARGEST_ANGLE`].
const PI_HIGH: f64 = f64::from_bits(wide::PI.to_bits() & !0xff_ffff);
const PI_LOW: f64 = (wide::PI - PI_HIGH) + 1.224_646_799_147_353_2e-16;

/// Beyond this, [`sine`] loses accuracy.
pub(super) const LARGEST_ANGLE: f32 = (1 << 20) as f32;

#[inline(always)]
fn mul_add<const FMA: bool>(a: f32, b: f32, c: f32) -> f32 {
    if FMA { a.mul_add(b, c) } else { a * b + c }
}

/// A polynomial, constant term first.
#[inline(always)]
fn series<const FMA: bool, const N: usize>(x: f32, terms: [f32; N]) -> f32 {
    (0..N - 1).rev().fold(terms[N - 1], |sum, i| mul_add::<FMA>(sum, x, terms[i]))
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

#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) as u32) << 23)
}

/// Finds `(n, q)` with `exp(x) = 2^n (1 + q)` and `|q| < 0.42`.
#[inline(always)]
fn exp_parts<const FMA: bool>(x: f32) -> (i32, f32) {
    let rounded = mul_add::<FMA>(x, LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = mul_add::<FMA>(n, -LN_2_LOW, mul_add::<FMA>(n, -LN_2_HIGH, x));
    let terms = [0.499_999_97, 0.166_665_43, 0.041_667_2, 0.008_366_558, 0.001_388_251_4];
    let q = mul_add::<FMA>(series::<FMA, 5>(r, terms), r * r, r);
    (rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, q)
}

/// What to add to `exp(x)` so that it is normal, and then to take off its bits. Some processors
/// need a hundred cycles for arithmetic that takes or gives a subnormal.
#[inline(always)]
fn lift(x: f32) -> f32 {
    if x < -126.0 * LN_2 { f32::MIN_POSITIVE } else { 0.0 }
}

#[inline(always)]
fn lowered(x: f32, lift: f32) -> f32 {
    f32::from_bits(x.to_bits().wrapping_sub(lift.to_bits()))
}

#[inline(always)]
pub(super) fn exp<const FMA: bool>(x: f32) -> f32 {
    let (n, q) = exp_parts::<FMA>(at_least(at_most(x, 89.0), -104.0));
    // Two factors reach both the subnormals and the overflow to infinity.
    let (half, rest) = (power_of_two(n >> 1), power_of_two(n.wrapping_sub(n >> 1)));
    lowered(mul_add::<FMA>(mul_add::<FMA>(q, half, half), rest, lift(x)), lift(x))
}

#[inline(always)]
pub(super) fn expm1<const FMA: bool>(x: f32) -> f32 {
    let (n, q) = exp_parts::<FMA>(at_least(at_most(x, 89.0), -20.0));
    let half = power_of_two(n.wrapping_sub(1));
    if x.abs() < f32::EPSILON / 4.0 { x } else { 2.0 * mul_add::<FMA>(q, half, half - 0.5) }
}

#[inline(always)]
pub(super) fn tanh<const FMA: bool>(x: f32) -> f32 {
    let (n, q) = exp_parts::<FMA>(2.0 * at_most(x.abs(), 10.0));
    let scale = power_of_two(n);
    let grown = mul_add::<FMA>(q, scale, scale - 1.0);
    (grown / (grown + 2.0)).copysign(x)
}

#[inline(always)]
pub(super) fn sigmoid<const FMA: bool>(x: f32) -> f32 {
    let (n, q) = exp_parts::<FMA>(at_least(-x.abs(), -104.0));
    // The exponent is never positive, so a fixed second factor reaches the subnormals.
    let raised = power_of_two(n.wrapping_add(64));
    let small =
        mul_add::<FMA>(mul_add::<FMA>(q, raised, raised), power_of_two(-64), lift(-x.abs()));
    lowered((if x < 0.0 { small } else { 1.0 }) / (1.0 + small), lift(x))
}

#[inline(always)]
pub(super) fn erf<const FMA: bool>(x: f32) -> f32 {
    const ABOVE: [f32; 6] = [
        FRAC_2_SQRT_PI.next_down(),
        0.190_406_95,
        0.052_748_792,
        0.003_765_639_4,
        2.848_835e-4,
        2.050_087_2e-6,
    ];
    const BELOW: [f32; 6] =
        [1.0, 0.502_076_5, 0.114_109_315, 0.014_969_261, 0.001_162_541_4, 3.809_175_5e-5];
    // Past 3.92, where erf rounds to 1, the fit keeps growing with x, so the clamp makes it exact.
    let square = at_most(x * x, 3.92 * 3.92);
    let ratio = series::<FMA, 6>(square, ABOVE) / series::<FMA, 6>(square, BELOW);
    at_least(at_most(x * ratio, 1.0), -1.0)
}

/// Finds `(n, m)` with `x = 2^n m` and `√½ <= m < √2`, for a positive and finite `x`.
#[inline(always)]
fn log_parts(x: f32) -> (f32, f32) {
    let subnormal = x < f32::MIN_POSITIVE;
    let bits = if subnormal { x * power_of_two(23) } else { x }.to_bits() as i32;
    let n = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let m = f32::from_bits(bits.wrapping_sub(n << 23) as u32);
    (n as f32 - if subnormal { 23.0 } else { 0.0 }, m)
}

#[inline(always)]
pub(super) fn log<const FMA: bool>(x: f32) -> f32 {
    let (n, m) = log_parts(x);
    // log(m) = 2 atanh(s), where 2s = f - sf keeps the leading term exact.
    let (f, s) = (m - 1.0, (m - 1.0) / (m + 1.0));
    let tail = series::<FMA, 4>(s * s, [2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let small = mul_add::<FMA>(s, mul_add::<FMA>(tail, s * s, -f), n * LN_2_LOW);
    let ordinary = mul_add::<FMA>(n, LN_2_HIGH, small + f);
    let not_positive = if x == 0.0 { f32::NEG_INFINITY } else { f32::NAN };
    let positive = if x == f32::INFINITY { x } else { ordinary };
    if x > 0.0 { positive } else { not_positive }
}

#[inline(always)]
pub(super) fn log1p<const FMA: bool>(x: f32) -> f32 {
    let sum = 1.0 + x;
    let lost = (x - (sum - 1.0)) / sum;
    let result = log::<FMA>(sum) + if lost.is_nan() { 0.0 } else { lost };
    if sum == 1.0 { x } else { result }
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
    let (n, m) = log_parts(size);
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

    use super::*;

    /// The result, and whether any arithmetic on the way took or gave a subnormal.
    fn watched(function: fn(f32) -> f32, x: f32) -> (f32, bool) {
        let (standard, denormal, underflow) = (0x1f80_u32, 1 << 1, 1 << 4);
        let mut status = standard;
        // SAFETY: this clears the flags, and leaves the mode as it is.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const standard) };
        let result = black_box(function(black_box(x)));
        // SAFETY: it writes four bytes to `status`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut status) };
        (result, status & (denormal | underflow) != 0)
    }

    #[test]
    fn saturated_functions_do_no_arithmetic_on_subnormals() {
        for size in [87.4, 88.0, 90.0, 100.0, 103.0, 104.0, 1e4, f32::INFINITY] {
            let tiny = f64::from(-size).exp() as f32;
            let cases: [(fn(f32) -> f32, f32, f32); 3] = [
                (sigmoid::<true>, size, 1.0),
                (sigmoid::<true>, -size, tiny),
                (exp::<true>, -size, tiny),
            ];
            for (function, x, want) in cases {
                let (got, is_slow) = watched(function, x);
                assert!(got.to_bits().abs_diff(want.to_bits()) <= 1, "{x}: {got:e} for {want:e}");
                assert!(!is_slow || !is_x86_feature_detected!("fma"), "{x}");
            }
        }
    }
}
