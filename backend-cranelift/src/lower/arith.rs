//! The scalar operations, on one element or on a vector alike, so that both give the same bits.
//!
//! Integers of up to 32 bits are held in 32, extended as their type says. A bool is a byte that is
//! 0 or 1, and in a vector a lane of all zeros or all ones.

use cranelift_codegen::ir::condcodes::{FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, F64, I8, I32, I64};
use cranelift_codegen::ir::{
    Endianness, InstBuilder, InstructionData, MemFlagsData, Opcode, Type, Value,
};
use tenfuse_ir::{BinaryOp, CompareOp, DType, Scalar, UnaryOp, unlisted};

use super::builder::Builder;

/// The type that holds one element.
pub fn scalar_type(dtype: DType) -> Type {
    match dtype.computed() {
        DType::Bool => I8,
        DType::F32 => F32,
        DType::F64 => F64,
        DType::I64 | DType::U64 => I64,
        _ => I32,
    }
}

impl Builder {
    /// The type of a vector whose lanes hold this type.
    pub fn vector_of(&self, element: Type) -> Type {
        let element = if element == I8 { I32 } else { element };
        self.packed(element)
    }

    /// The type of as many adjacent elements as a vector has lanes.
    pub fn packed(&self, element: Type) -> Type {
        element.by(self.lanes as u32).expect("Cranelift has types of up to 256 lanes")
    }

    /// The type that holds a vector of elements. Cranelift's have no room for those of 64 bits.
    pub fn vector_type(&self, dtype: DType) -> Option<Type> {
        (dtype.bytes() <= 4 || self.is_wide()).then(|| self.vector_of(scalar_type(dtype)))
    }

    pub fn constant(&mut self, value: Scalar) -> Value {
        let bits = value.to_int().map_or(value.bits(), |int| int as u64);
        self.literal(scalar_type(value.dtype()), bits)
    }

    /// A constant of the same type as `other`.
    pub fn like(&mut self, other: Value, bits: u64) -> Value {
        self.literal(self.ty(other), bits)
    }

    /// The type for `dtype` with as many lanes as `other` has.
    pub fn shaped(&self, other: Value, dtype: DType) -> Type {
        self.vector_type(dtype).filter(|_| self.ty(other).is_vector()).unwrap_or(scalar_type(dtype))
    }

    pub fn reinterpret(&mut self, ty: Type, value: Value) -> Value {
        let flags = MemFlagsData::new().with_endianness(Endianness::Little);
        if self.ty(value) == ty { value } else { self.ins().bitcast(ty, flags, value) }
    }

    pub fn choose(&mut self, condition: Value, a: Value, b: Value) -> Value {
        if !self.ty(condition).is_vector() {
            return self.ins().select(condition, a, b);
        }
        let mask = self.mask_for(self.ty(a), condition);
        let mask = self.reinterpret(self.ty(a), mask);
        if self.is_blank(b) { self.ins().band(mask, a) } else { self.ins().bitselect(mask, a, b) }
    }

    /// A vector of bools, with lanes as wide as those of `ty`.
    pub fn mask_for(&mut self, ty: Type, bools: Value) -> Value {
        let wanted = ty.as_int();
        match self.maker(bools) {
            _ if self.ty(bools) == wanted => bools,
            Some((_, InstructionData::Unary { opcode: Opcode::Ireduce, arg })) => arg,
            _ => self.ins().sextend(wanted, bools),
        }
    }

    /// Brings an integer back into the range of its type.
    fn wrap(&mut self, dtype: DType, value: Value) -> Value {
        let unused = 32 - 8 * dtype.bytes() as i64;
        if unused <= 0 {
            value
        } else if dtype.is_signed() {
            let unused = self.int(unused);
            let raised = self.ins().ishl(value, unused);
            self.ins().sshr(raised, unused)
        } else {
            let mask = self.like(value, u64::from(u32::MAX >> unused));
            self.ins().band(value, mask)
        }
    }

    /// Any operation that no routine computes.
    pub fn unary(&mut self, op: UnaryOp, dtype: DType, a: Value) -> Value {
        let integer = match op {
            UnaryOp::Neg if dtype.is_float() => return self.ins().fneg(a),
            UnaryOp::Abs if dtype.is_float() => return self.ins().fabs(a),
            UnaryOp::Sqrt => return self.ins().sqrt(a),
            UnaryOp::Floor => return self.ins().floor(a),
            UnaryOp::Ceil => return self.ins().ceil(a),
            UnaryOp::Round => return self.ins().nearest(a),
            UnaryOp::Not if self.ty(a) == I8 => return self.ins().bxor_imm_u(a, 1),
            UnaryOp::Not if dtype == DType::Bool => return self.ins().bnot(a),
            UnaryOp::Not => self.ins().bnot(a),
            UnaryOp::Neg => self.ins().ineg(a),
            UnaryOp::Abs if dtype.is_signed() => self.ins().iabs(a),
            UnaryOp::Abs => return a,
            _ => return self.inline(op, a).expect("a routine computes any other"),
        };
        self.wrap(dtype, integer)
    }

    /// Any operation that no routine computes. Integer divisions take no vectors.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn binary(&mut self, op: BinaryOp, dtype: DType, a: Value, b: Value) -> Value {
        if dtype.is_float() {
            return match op {
                BinaryOp::Add => self.ins().fadd(a, b),
                BinaryOp::Sub => self.ins().fsub(a, b),
                BinaryOp::Mul => self.ins().fmul(a, b),
                BinaryOp::Div => self.ins().fdiv(a, b),
                BinaryOp::Max | BinaryOp::Min => {
                    let extreme = self.bound(op, a, b);
                    let unordered = self.ins().fcmp(FloatCC::Unordered, b, b);
                    if self.ty(a).is_vector() {
                        let nan = self.reinterpret(self.ty(a), unordered);
                        return self.ins().bor(extreme, nan);
                    }
                    let nan = self.like(a, u64::MAX);
                    self.ins().select(unordered, nan, extreme)
                }
                BinaryOp::Rem | BinaryOp::Pow => unreachable!("a routine computes {op}"),
                BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => unreachable!("floats have no {op}"),
                other => unlisted(other),
            };
        }
        let wide = match op {
            BinaryOp::And => return self.ins().band(a, b),
            BinaryOp::Or => return self.ins().bor(a, b),
            BinaryOp::Xor => return self.ins().bxor(a, b),
            BinaryOp::Max if dtype == DType::Bool => return self.ins().bor(a, b),
            BinaryOp::Min if dtype == DType::Bool => return self.ins().band(a, b),
            BinaryOp::Max if dtype.is_signed() => return self.ins().smax(a, b),
            BinaryOp::Min if dtype.is_signed() => return self.ins().smin(a, b),
            BinaryOp::Max => return self.ins().umax(a, b),
            BinaryOp::Min => return self.ins().umin(a, b),
            BinaryOp::Add => self.ins().iadd(a, b),
            BinaryOp::Sub => self.ins().isub(a, b),
            BinaryOp::Mul => self.ins().imul(a, b),
            BinaryOp::Div | BinaryOp::Rem => self.divide(op, dtype, a, b),
            BinaryOp::Pow => unreachable!("a routine computes {op}"),
            other => unlisted(other),
        };
        self.wrap(dtype, wide)
    }

    /// The maximum or minimum of floats, in one instruction. It is `a` if either is NaN.
    pub fn bound(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        if self.is_wide() {
            return if op == BinaryOp::Max { self.ins().fmax(b, a) } else { self.ins().fmin(b, a) };
        }
        let (low, high) = if op == BinaryOp::Max { (a, b) } else { (b, a) };
        let beyond = self.ins().fcmp(FloatCC::LessThan, low, high);
        self.choose(beyond, b, a)
    }

    /// Divides by 1 in place of the divisors that trap, 0 and -1, and mends the quotient.
    fn divide(&mut self, op: BinaryOp, dtype: DType, a: Value, b: Value) -> Value {
        let (zero, one) = (self.like(a, 0), self.like(a, 1));
        if !dtype.is_signed() {
            let safe = self.ins().umax(b, one);
            if op == BinaryOp::Rem {
                return self.ins().urem(a, safe);
            }
            let quotient = self.ins().udiv(a, safe);
            return self.ins().select(b, quotient, zero);
        }
        let next = self.ins().iadd(b, one);
        let traps = self.ins().icmp(IntCC::UnsignedLessThanOrEqual, next, one);
        let safe = self.ins().select(traps, one, b);
        if op == BinaryOp::Rem {
            return self.ins().srem(a, safe);
        }
        let (quotient, product) = (self.ins().sdiv(a, safe), self.ins().imul(a, b));
        self.ins().select(traps, product, quotient)
    }

    /// Compares operands of type `dtype`.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn compare(&mut self, op: CompareOp, dtype: DType, a: Value, b: Value) -> Value {
        let (float, signed) = match op {
            CompareOp::Eq => (FloatCC::Equal, IntCC::Equal),
            CompareOp::Ne => (FloatCC::NotEqual, IntCC::NotEqual),
            CompareOp::Lt => (FloatCC::LessThan, IntCC::SignedLessThan),
            CompareOp::Le => (FloatCC::LessThanOrEqual, IntCC::SignedLessThanOrEqual),
            other => unlisted(other),
        };
        let holds = match dtype.is_float() {
            true => self.ins().fcmp(float, a, b),
            false => {
                self.ins().icmp(if dtype.is_signed() { signed } else { signed.unsigned() }, a, b)
            }
        };
        let bools = self.shaped(a, DType::Bool);
        if self.ty(holds) == bools { holds } else { self.ins().ireduce(bools, holds) }
    }

    /// Converts a wide vector of f32 to integers of 8 or 16 bits.
    fn saturate(&mut self, to: DType, a: Value) -> Value {
        let [low, high] = [f64::MIN, f64::MAX]
            .map(|far| self.like(a, (Scalar::from_f64(to, far).to_f64() as f32).to_bits().into()));
        // NaN becomes a bound of 0. Otherwise it stays, and converts to a number whose low bits are 0.
        let [first, second] = if to.is_signed() { [a, low] } else { [low, a] };
        let raised = self.bound(BinaryOp::Max, first, second);
        let (bounded, ty) = (self.bound(BinaryOp::Min, raised, high), self.shaped(a, to));
        let whole = self.ins().x86_cvtt2dq(ty, bounded);
        if to.is_signed() { self.wrap(to, whole) } else { whole }
    }

    /// Converts as [`Scalar::cast`] does.
    pub fn cast(&mut self, from: DType, to: DType, a: Value) -> Value {
        let ty = self.shaped(a, to);
        match (from, to) {
            _ if from == to => a,
            (_, DType::Bool) => {
                let zero = self.like(a, 0);
                self.compare(CompareOp::Ne, from, a, zero)
            }
            (DType::Bool, _) => {
                let byte = match self.ty(a) {
                    I8 => self.ins().uextend(I32, a),
                    _ => self.ins().ineg(a),
                };
                self.cast(DType::U8, to, byte)
            }
            (DType::F32, DType::F64) => self.ins().fpromote(ty, a),
            (DType::F64, DType::F32) => self.ins().fdemote(ty, a),
            (DType::U32, DType::F32) if self.is_wide() => {
                let halves = [self.shift_right(a, 16), self.mask(a, 0xffff)];
                let [high, low] = halves.map(|half| self.ins().fcvt_from_sint(ty, half));
                let scale = self.literal(ty, 65536f32.to_bits().into());
                self.ins().fma(high, scale, low)
            }
            (DType::U32 | DType::U64, _) if to.is_float() => self.ins().fcvt_from_uint(ty, a),
            _ if to.is_float() => self.ins().fcvt_from_sint(ty, a),
            (_, DType::U32 | DType::U64) if from.is_float() => self.ins().fcvt_to_uint_sat(ty, a),
            (_, DType::I32 | DType::I64) if from.is_float() => self.ins().fcvt_to_sint_sat(ty, a),
            (DType::F32, _) if self.is_wide() && ty.is_vector() => self.saturate(to, a),
            _ if from.is_float() => {
                let whole = self.ins().fcvt_to_sint_sat(ty, a);
                let [low, high] = [f64::MIN, f64::MAX]
                    .map(|far| self.literal(ty, Scalar::from_f64(to, far).to_f64() as i64 as u64));
                let raised = self.ins().smax(whole, low);
                self.ins().smin(raised, high)
            }
            _ => {
                let resized = match (from.bytes() == 8, to.bytes() == 8) {
                    (true, false) => self.ins().ireduce(ty, a),
                    (false, true) if from.is_signed() => self.ins().sextend(ty, a),
                    (false, true) => self.ins().uextend(ty, a),
                    _ => a,
                };
                self.wrap(to, resized)
            }
        }
    }
}
