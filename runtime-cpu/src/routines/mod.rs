//! Routines that generated code calls on strips of elements.
//!
//! Wide kernels inline the commonest functions. The rest are here, which keeps kernels quick to
//! compile. An element's result never depends on its place in the strip.

mod elementary;
mod float;

use tenfuse_ir::{BinaryOp, DType, UnaryOp};

pub use self::elementary::{Real, elementary};
use self::float::Float;
use crate::simd::{Isa, Kind};

/// Computes `count` elements of `out` from those of `a` and, for a function of two operands, `b`.
/// `out` overlaps neither, and all are aligned to their type.
pub type RoutineFn = unsafe extern "C" fn(out: *mut u8, a: *const u8, b: *const u8, count: usize);

/// What a routine computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Routine {
    /// Copies bytes.
    Copy,
    /// A function of one operand.
    Unary(UnaryOp, DType),
    /// A function of two operands.
    Binary(BinaryOp, DType),
}

impl Routine {
    /// Its position in [`Arguments::routines`](crate::Arguments::routines), if there is one.
    pub fn index(self) -> Option<usize> {
        ALL.iter().position(|&routine| routine == self)
    }
}

/// Declares every routine once, and from that a table of functions for each instruction set.
macro_rules! routines {
    ($($routine:expr => $body:expr,)+) => {
        const ALL: &[Routine] = &[$($routine),+];

        macro_rules! table {
            ($fma:expr, #[$attribute:meta]) => {{
                const FMA: bool = $fma;
                &[$({
                    #[$attribute]
                    unsafe extern "C" fn run(out: *mut u8, a: *const u8, b: *const u8, n: usize) {
                        // SAFETY: generated code passes `n` elements of the routine's type.
                        unsafe { $body.run(out, a, b, n) }
                    }
                    run
                }),+]
            }};
        }

        /// The functions for an instruction set, by [`Routine::index`].
        pub(crate) fn table(isa: Isa) -> &'static [RoutineFn] {
            match isa.kind() {
                #[cfg(target_arch = "x86_64")]
                Kind::Avx512 => table!(true, #[target_feature(enable = "avx512f")]),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2 => table!(true, #[target_feature(enable = "avx2,fma")]),
                #[cfg(target_arch = "aarch64")]
                Kind::Neon => table!(true, #[inline(never)]),
                Kind::Portable => table!(false, #[inline(never)]),
            }
        }
    };
}

routines! {
    Routine::Copy => Bytes,
    Routine::Unary(UnaryOp::Exp, DType::F32) => Map(elementary::exp::<Float<FMA>>),
    Routine::Unary(UnaryOp::Expm1, DType::F32) => Map(elementary::expm1::<Float<FMA>>),
    Routine::Unary(UnaryOp::Log, DType::F32) => Map(elementary::log::<Float<FMA>>),
    Routine::Unary(UnaryOp::Log1p, DType::F32) => Map(elementary::log1p::<Float<FMA>>),
    Routine::Unary(UnaryOp::Tanh, DType::F32) => Map(elementary::tanh::<Float<FMA>>),
    Routine::Unary(UnaryOp::Erf, DType::F32) => Map(elementary::erf::<Float<FMA>>),
    Routine::Unary(UnaryOp::Sigmoid, DType::F32) => Map(elementary::sigmoid::<Float<FMA>>),
    Routine::Unary(UnaryOp::Sin, DType::F32) => Angle(float::sine::<FMA, false>, libm::sinf),
    Routine::Unary(UnaryOp::Cos, DType::F32) => Angle(float::sine::<FMA, true>, libm::cosf),
    Routine::Binary(BinaryOp::Pow, DType::F32) => Zip(float::pow::<FMA>),
    Routine::Binary(BinaryOp::Rem, DType::F32) => Zip(libm::fmodf),
    Routine::Unary(UnaryOp::Exp, DType::F64) => Map(libm::exp),
    Routine::Unary(UnaryOp::Expm1, DType::F64) => Map(libm::expm1),
    Routine::Unary(UnaryOp::Log, DType::F64) => Map(libm::log),
    Routine::Unary(UnaryOp::Log1p, DType::F64) => Map(libm::log1p),
    Routine::Unary(UnaryOp::Tanh, DType::F64) => Map(libm::tanh),
    Routine::Unary(UnaryOp::Erf, DType::F64) => Map(libm::erf),
    Routine::Unary(UnaryOp::Sigmoid, DType::F64) => Map(wide_sigmoid),
    Routine::Unary(UnaryOp::Sin, DType::F64) => Map(libm::sin),
    Routine::Unary(UnaryOp::Cos, DType::F64) => Map(libm::cos),
    Routine::Binary(BinaryOp::Pow, DType::F64) => Zip(libm::pow),
    Routine::Binary(BinaryOp::Rem, DType::F64) => Zip(libm::fmod),
    Routine::Binary(BinaryOp::Pow, DType::I64) => Zip(signed_pow),
    Routine::Binary(BinaryOp::Pow, DType::U64) => Zip(unsigned_pow),
}

struct Bytes;
struct Map<F>(F);
struct Zip<F>(F);
/// A fast function, and an exact one for the rare angles that are too large for it.
struct Angle<F>(F, fn(f32) -> f32);

// Each `run` below has the contract of `RoutineFn`.

impl Bytes {
    #[inline(always)]
    unsafe fn run(self, out: *mut u8, a: *const u8, _: *const u8, count: usize) {
        // SAFETY: both have `count` bytes and do not overlap.
        unsafe { out.copy_from_nonoverlapping(a, count) }
    }
}

impl<F> Map<F> {
    #[inline(always)]
    unsafe fn run<T: Copy>(self, out: *mut u8, a: *const u8, _: *const u8, count: usize)
    where
        F: Fn(T) -> T,
    {
        for at in 0..count {
            // SAFETY: both have `count` aligned elements.
            unsafe { out.cast::<T>().add(at).write(self.0(*a.cast::<T>().add(at))) };
        }
    }
}

impl<F> Zip<F> {
    #[inline(always)]
    unsafe fn run<T: Copy>(self, out: *mut u8, a: *const u8, b: *const u8, count: usize)
    where
        F: Fn(T, T) -> T,
    {
        let (out, a, b) = (out.cast::<T>(), a.cast::<T>(), b.cast::<T>());
        for at in 0..count {
            // SAFETY: all three have `count` aligned elements.
            unsafe { out.add(at).write(self.0(*a.add(at), *b.add(at))) };
        }
    }
}

impl<F: Fn(f32) -> f32> Angle<F> {
    #[inline(always)]
    unsafe fn run(self, out: *mut u8, a: *const u8, b: *const u8, count: usize) {
        // SAFETY: the contracts are the same.
        unsafe { Map(self.0).run(out, a, b, count) };
        // SAFETY: `a` has `count` aligned floats.
        let angles = unsafe { std::slice::from_raw_parts(a.cast::<f32>(), count) };
        let is_large = |angle: f32| angle.abs() > float::LARGEST_ANGLE;
        if angles.iter().fold(false, |any, &angle| any | is_large(angle)) {
            for (at, &angle) in angles.iter().enumerate().filter(|(_, angle)| is_large(**angle)) {
                // SAFETY: `out` has `count` aligned floats.
                unsafe { out.cast::<f32>().add(at).write(self.1(angle)) };
            }
        }
    }
}

fn wide_sigmoid(x: f64) -> f64 {
    let small = libm::exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

fn unsigned_pow(mut base: u64, mut exponent: u64) -> u64 {
    let mut result = 1u64;
    while exponent != 0 {
        if exponent & 1 == 1 {
            result = result.wrapping_mul(base);
        }
        (base, exponent) = (base.wrapping_mul(base), exponent >> 1);
    }
    result
}

fn signed_pow(base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base.unsigned_abs() != 1 {
        return 0;
    }
    unsigned_pow(base as u64, exponent.unsigned_abs()) as i64
}
