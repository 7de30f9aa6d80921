//! Conversions between f32 and the half types, for which Cranelift has no instruction on x86.
//! A half is held as its bits in a 32-bit integer, or in a vector of them.

use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F16, I16};
use cranelift_codegen::ir::{InstBuilder, Value};
use tenfuse_ir::DType;

use super::builder::Builder;

const INFINITY: u32 = 0x7f80_0000;
const HALF_INFINITY: u32 = 0x7c00;
/// The difference between the exponent biases of f32 and f16, in place in an f32.
const REBIAS: u32 = (127 - 15) << 23;
/// The bits of the mantissa that f16 lacks.
const LOST: i64 = 13;

impl Builder {
    /// Whether one instruction converts such a value.
    fn converts(&self, half: DType, value: Value) -> bool {
        half == DType::F16 && self.is_wide() && self.ty(value).is_vector()
    }

    pub fn widen_half(&mut self, half: DType, bits: Value) -> Value {
        let (float, int) = (self.shaped(bits, DType::F32), self.ty(bits));
        if self.converts(half, bits) {
            let packed = self.pack(I16, bits);
            let halves = self.reinterpret(self.packed(F16), packed);
            return self.ins().fpromote(float, halves);
        }
        let high = self.shift_left(bits, 16);
        if half == DType::BF16 {
            return self.reinterpret(float, high);
        }
        let magnitude = self.mask(bits, 0x7fff);
        let placed = self.shift_left(magnitude, LOST);
        // Multiplying moves the bias, and makes subnormal halves normal.
        let (small, scale) =
            (self.reinterpret(float, placed), self.literal(float, (REBIAS + (127 << 23)).into()));
        let scaled = self.ins().fmul(small, scale);
        let finite = self.reinterpret(int, scaled);
        let special = self.exceeds(magnitude, HALF_INFINITY - 1);
        let top = self.like(bits, INFINITY.into());
        let endless = self.ins().bor(placed, top);
        let (size, sign) = (self.choose(special, endless, finite), self.mask(high, 1 << 31));
        let result = self.ins().bor(size, sign);
        self.reinterpret(float, result)
    }

    /// Rounds to the nearest, ties to even.
    pub fn narrow_half(&mut self, half: DType, value: Value) -> Value {
        let int = self.shaped(value, DType::U32);
        if self.converts(half, value) {
            let ty = self.packed(F16);
            let halves = self.ins().fdemote(ty, value);
            let packed = self.reinterpret(self.packed(I16), halves);
            return self.ins().uextend(int, packed);
        }
        let bits = self.reinterpret(int, value);
        let magnitude = self.mask(bits, u32::MAX >> 1);
        let is_nan = self.exceeds(magnitude, INFINITY);
        let high = self.shift_right(bits, 16);
        if half == DType::BF16 {
            let quiet = self.like(bits, 0x40);
            let (nan, rounded) = (self.ins().bor(high, quiet), self.round_off(bits, 16, 0));
            return self.choose(is_nan, nan, rounded);
        }
        let (rounded, limit) =
            (self.round_off(magnitude, LOST, REBIAS), self.like(bits, HALF_INFINITY.into()));
        let normal = self.ins().umin(rounded, limit);
        // The last place of 0.5 is the least subnormal half, so adding it does the rounding.
        let half_bits = u64::from(0.5f32.to_bits());
        let (size, one_half) =
            (self.reinterpret(self.ty(value), magnitude), self.like(value, half_bits));
        let sum = self.ins().fadd(size, one_half);
        let (sum, half_bits) = (self.reinterpret(int, sum), self.like(bits, half_bits));
        let subnormal = self.ins().isub(sum, half_bits);
        let is_normal = self.exceeds(magnitude, REBIAS + (1 << 23) - 1);
        let (number, nan) = (self.choose(is_normal, normal, subnormal), self.like(bits, 0x7e00));
        let (size, sign) = (self.choose(is_nan, nan, number), self.mask(high, 0x8000));
        self.ins().bor(size, sign)
    }

    /// Subtracts `bias` and drops the low `count` bits, rounding ties to even.
    fn round_off(&mut self, bits: Value, count: i64, bias: u32) -> Value {
        let kept = self.shift_right(bits, count);
        let odd = self.mask(kept, 1);
        let nearly_half = self.like(bits, ((1u32 << (count - 1)) - 1).wrapping_sub(bias).into());
        let raised = self.ins().iadd(bits, nearly_half);
        let raised = self.ins().iadd(raised, odd);
        self.shift_right(raised, count)
    }

    pub fn mask(&mut self, bits: Value, mask: u32) -> Value {
        let mask = self.like(bits, mask.into());
        self.ins().band(bits, mask)
    }

    fn exceeds(&mut self, magnitude: Value, limit: u32) -> Value {
        let limit = self.like(magnitude, limit.into());
        self.ins().icmp(IntCC::SignedGreaterThan, magnitude, limit)
    }

    pub fn shift_left(&mut self, bits: Value, count: i64) -> Value {
        let count = self.int(count);
        self.ins().ishl(bits, count)
    }

    pub fn shift_right(&mut self, bits: Value, count: i64) -> Value {
        let count = self.int(count);
        self.ins().ushr(bits, count)
    }
}
