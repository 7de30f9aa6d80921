//! Arithmetic in vector registers: on each lane of a vector, or on one float.

use Code::*;
use cranelift_codegen::ir::condcodes::{CondCode, FloatCC, IntCC};
use cranelift_codegen::ir::types::{F32, F64, I32, I64};
use cranelift_codegen::ir::{InstructionData, Opcode, Type, Value};
use iced_x86::Code;
use regalloc2::VReg;

use super::code::Arg;
use super::select::Selector;
use super::table::{self, Forms};

impl Selector<'_> {
    /// Whether a type fills registers of 512 bits, whose comparisons give a mask register.
    pub fn is_widest(&self, ty: Type) -> bool {
        self.bytes(ty) == 64
    }

    /// The form of an instruction for a type, if it has one.
    fn form(&self, forms: Forms, ty: Type) -> Option<Code> {
        let register = if ty.is_vector() { 1 + usize::from(self.is_widest(ty)) } else { 0 };
        Some(forms[register][usize::from(ty.lane_bits() == 64)]).filter(|&code| code != INVALID)
    }

    /// `to = a op b`, with any further operands.
    fn apply(&mut self, forms: Forms, ty: Type, to: VReg, a: VReg, rest: &[Arg]) -> Option<VReg> {
        let bytes = self.bytes(ty);
        let args = [&[Arg::Write(to, bytes), Arg::Read(a, bytes)], rest].concat();
        self.emit(self.form(forms, ty)?, &args);
        Some(to)
    }

    /// Computes one part of a value.
    pub fn vector(
        &mut self,
        data: InstructionData,
        (result, part): (Value, usize),
        args: &[Value],
    ) -> Option<()> {
        if !self.is_computed(result, part) {
            return Some(());
        }
        let (opcode, ty, to) = (data.opcode(), self.ty(result), self.own(result, part));
        let (bytes, sign) = (self.bytes(ty), 1u64 << (ty.lane_bits() - 1));
        match opcode {
            Opcode::Vconst => {
                let constant = self.constant(result, part)?;
                self.emit(
                    table::MOVE[usize::from(bytes == 64)][0],
                    &[Arg::Write(to, bytes), constant],
                );
            }
            Opcode::Fneg | Opcode::Fabs | Opcode::Bnot => {
                let (forms, bits) = match opcode {
                    Opcode::Fneg => (table::XOR, sign),
                    Opcode::Fabs => (table::AND, !sign),
                    _ => (table::XOR, u64::MAX),
                };
                let (x, bits) = (self.register(args[0], part), self.repeated(ty, bits));
                self.apply(forms, ty, to, x, &[bits])?;
            }
            Opcode::Sqrt | Opcode::Nearest | Opcode::Floor | Opcode::Ceil => {
                let x = self.register(args[0], part);
                // The form for one float takes the rest of its result from a further operand.
                let again = (!ty.is_vector()).then_some(Arg::Read(x, bytes));
                let mode = [Opcode::Nearest, Opcode::Floor, Opcode::Ceil]
                    .iter()
                    .position(|&it| it == opcode);
                let rest: Vec<Arg> =
                    again.into_iter().chain(mode.map(|mode| Arg::byte(mode as u8))).collect();
                self.apply(
                    if mode.is_some() { table::ROUND } else { table::SQRT },
                    ty,
                    to,
                    x,
                    &rest,
                )?;
            }
            Opcode::Fma => {
                // Only the last operand may be in memory, and the first is overwritten.
                let (forms, [updated, read, last]) = match self.maker(args[2]) {
                    Some(InstructionData::UnaryConst { .. }) => (table::FMA_INTO_FACTOR, [0, 1, 2]),
                    _ => (table::FMA_INTO_TERM, [2, 0, 1]),
                };
                let (updated, read, last) =
                    (args[updated], args[read], self.operand(args[last], part));
                let [updated, read] = [updated, read].map(|value| self.register(value, part));
                self.emit(
                    self.form(forms, ty)?,
                    &[Arg::Update(to, updated, bytes), Arg::Read(read, bytes), last],
                );
            }
            Opcode::Ineg | Opcode::Iabs => {
                let (x, zero) = (self.register(args[0], part), self.repeated(ty, 0));
                let zero = self.loaded(ty, zero);
                let negated = if opcode == Opcode::Ineg { to } else { self.fresh(ty) };
                self.apply(table::ISUB, ty, negated, zero, &[Arg::Read(x, bytes)])?;
                if opcode == Opcode::Iabs {
                    self.extreme(Opcode::Smax, ty, to, [x, negated])?;
                }
            }
            Opcode::Smin | Opcode::Smax | Opcode::Umin | Opcode::Umax => {
                let operands = [0, 1].map(|at| self.register(args[at], part));
                self.extreme(opcode, ty, to, operands)?;
            }
            Opcode::Rotr => {
                let (words, positions) =
                    (self.operand(args[0], part), self.register(args[1], part));
                self.apply(table::PERMUTE, ty, to, positions, &[words])?;
            }
            Opcode::Ushr if self.ty(args[1]).is_vector() => {
                let (x, counts) = (self.register(args[0], part), self.operand(args[1], part));
                self.apply(table::SHIFT_EACH, ty, to, x, &[counts])?;
            }
            Opcode::Ishl | Opcode::Ushr | Opcode::Sshr => {
                let count = self.integer(args[1])? & i64::from(ty.lane_bits() - 1);
                let x = self.register(args[0], part);
                self.apply(table::of(opcode)?, ty, to, x, &[Arg::byte(count)])?;
            }
            Opcode::Icmp => {
                let operands = [0, 1].map(|at| self.register(args[at], part));
                self.compare_integers(data.cond_code()?, ty, to, operands)?;
            }
            Opcode::Fcmp => {
                self.compare_floats(data.fp_cond_code()?, to, [args[0], args[1]], part)?
            }
            Opcode::Bitselect => {
                let [mask, otherwise] = [0, 2].map(|at| self.register(args[at], part));
                let then = self.operand(args[1], part);
                self.blend(ty, to, mask, then, otherwise);
            }
            Opcode::Select if !ty.is_vector() => {
                let [then, otherwise] = [1, 2].map(|at| self.register(args[at], 0));
                let (bits, mask) = (self.fresh(I64), self.fresh(ty));
                self.all_bits(args[0], bits);
                self.emit(VEX_Vmovq_xmm_rm64, &[Arg::Write(mask, 16), Arg::Read(bits, 8)]);
                self.blend(ty, to, mask, Arg::Read(then, 16), otherwise);
            }
            Opcode::FcvtFromSint | Opcode::FcvtToSintSat | Opcode::X86Cvtt2dq | Opcode::Bitcast => {
                self.convert(opcode, result, args[0])?;
            }
            _ => {
                let Some(forms) = table::of(opcode) else {
                    return self.rearrange(data, (result, part), args);
                };
                let (a, b) = (self.register(args[0], part), self.operand(args[1], part));
                self.apply(forms, ty, to, a, &[b])?;
            }
        }
        Some(())
    }

    fn convert(&mut self, opcode: Opcode, result: Value, value: Value) -> Option<()> {
        let (ty, from, to) = (self.ty(result), self.ty(value), self.own(result, 0));
        let (x, bytes) = (self.register(value, 0), self.bytes(ty));
        let source = Arg::Read(x, self.bytes(from));
        match (opcode, from.lane_type(), ty.lane_type()) {
            (Opcode::Bitcast, ..) => {
                let code = if from == I64 { VEX_Vmovq_xmm_rm64 } else { VEX_Vmovd_xmm_rm32 };
                self.emit(code, &[Arg::Write(to, 16), source]);
            }
            (Opcode::FcvtFromSint, ..) if !ty.is_vector() => {
                let code = match (ty == F64, from == I64) {
                    (false, false) => VEX_Vcvtsi2ss_xmm_xmm_rm32,
                    (false, true) => VEX_Vcvtsi2ss_xmm_xmm_rm64,
                    (true, false) => VEX_Vcvtsi2sd_xmm_xmm_rm32,
                    (true, true) => VEX_Vcvtsi2sd_xmm_xmm_rm64,
                };
                let zero = self.repeated(ty, 0);
                let rest = self.loaded(ty, zero);
                self.emit(code, &[Arg::Write(to, 16), Arg::Read(rest, 16), source]);
            }
            (Opcode::FcvtFromSint, I32, F32) => _ = self.apply(table::TO_FLOAT, ty, to, x, &[])?,
            (Opcode::X86Cvtt2dq, F32, I32) => _ = self.apply(table::TRUNCATE, ty, to, x, &[])?,
            (Opcode::FcvtToSintSat, F32, I32) => {
                // The instruction gives the least integer for all that is out of range.
                let [whole, beyond, ordered, mended] = [(); 4].map(|()| self.fresh(ty));
                self.apply(table::TRUNCATE, ty, whole, x, &[])?;
                let limit = self.repeated(from, 2f32.powi(31).to_bits().into());
                self.mask(
                    table::FCMP,
                    ty,
                    beyond,
                    x,
                    &[limit, predicate(FloatCC::GreaterThanOrEqual)?],
                )?;
                self.mask(table::FCMP, ty, ordered, x, &[source, predicate(FloatCC::Ordered)?])?;
                self.apply(table::XOR, ty, mended, whole, &[Arg::Read(beyond, bytes)])?;
                self.apply(table::AND, ty, to, mended, &[Arg::Read(ordered, bytes)])?;
            }
            _ => return None,
        }
        Some(())
    }

    /// A comparison, which sets all bits of the lanes where it holds.
    fn mask(&mut self, forms: Forms, ty: Type, to: VReg, a: VReg, rest: &[Arg]) -> Option<VReg> {
        if !self.is_widest(ty) {
            return self.apply(forms, ty, to, a, rest);
        }
        self.emit(self.form(forms, ty)?, &[&[Arg::MaskRegister, Arg::Read(a, 64)], rest].concat());
        let expand = if ty.lane_bits() == 64 { EVEX_Vpmovm2q_zmm_kr } else { EVEX_Vpmovm2d_zmm_kr };
        self.emit(expand, &[Arg::Write(to, 64), Arg::MaskRegister]);
        Some(to)
    }

    pub fn compare_floats(
        &mut self,
        test: FloatCC,
        to: VReg,
        [a, b]: [Value; 2],
        part: usize,
    ) -> Option<()> {
        let (ty, a, b) = (self.ty(a), self.register(a, part), self.operand(b, part));
        self.mask(table::FCMP, ty, to, a, &[b, predicate(test)?]).map(drop)
    }

    /// Spells every test with the two that AVX2 has.
    fn compare_integers(
        &mut self,
        test: IntCC,
        ty: Type,
        to: VReg,
        [a, b]: [VReg; 2],
    ) -> Option<VReg> {
        let second = [Arg::ReadAnywhere(b, self.bytes(ty))];
        match test {
            IntCC::Equal => self.mask(table::EQUAL, ty, to, a, &second),
            IntCC::SignedGreaterThan => self.mask(table::GREATER, ty, to, a, &second),
            IntCC::SignedLessThan | IntCC::UnsignedLessThan => {
                self.compare_integers(test.swap_args(), ty, to, [b, a])
            }
            IntCC::UnsignedGreaterThan => {
                let sign = self.repeated(ty, 1 << (ty.lane_bits() - 1));
                let shifted = [self.fresh(ty), self.fresh(ty)];
                self.apply(table::XOR, ty, shifted[0], a, &[sign])?;
                self.apply(table::XOR, ty, shifted[1], b, &[sign])?;
                self.compare_integers(IntCC::SignedGreaterThan, ty, to, shifted)
            }
            _ => {
                let (opposite, ones) = (self.fresh(ty), self.repeated(ty, u64::MAX));
                self.compare_integers(test.complement(), ty, opposite, [a, b])?;
                self.apply(table::XOR, ty, to, opposite, &[ones])
            }
        }
    }

    fn extreme(&mut self, opcode: Opcode, ty: Type, to: VReg, [a, b]: [VReg; 2]) -> Option<VReg> {
        let second = Arg::ReadAnywhere(b, self.bytes(ty));
        if ty.lane_type() == I32 {
            return self.apply(table::of(opcode)?, ty, to, a, &[second]);
        }
        let is_signed = matches!(opcode, Opcode::Smin | Opcode::Smax);
        let test = if is_signed { IntCC::SignedGreaterThan } else { IntCC::UnsignedGreaterThan };
        let operands = if matches!(opcode, Opcode::Smin | Opcode::Umin) { [a, b] } else { [b, a] };
        let beyond = self.fresh(ty);
        self.compare_integers(test, ty, beyond, operands)?;
        self.blend(ty, to, beyond, second, a);
        Some(to)
    }

    fn blend(&mut self, ty: Type, to: VReg, mask: VReg, then: Arg, otherwise: VReg) {
        /// The truth table of `if first { third } else { second }`.
        const CHOICE: u8 = 0b1010_1100;
        let bytes = self.bytes(ty);
        let otherwise = Arg::Read(otherwise, bytes);
        if self.is_widest(ty) {
            let args = [Arg::Update(to, mask, bytes), otherwise, then, Arg::byte(CHOICE)];
            return self.emit(EVEX_Vpternlogd_zmm_k1z_zmm_zmmm512b32_imm8, &args);
        }
        let code = match ty.is_vector() {
            true => VEX_Vblendvps_ymm_ymm_ymmm256_ymm,
            false => VEX_Vblendvps_xmm_xmm_xmmm128_xmm,
        };
        self.emit(code, &[Arg::Write(to, bytes), otherwise, then, Arg::Read(mask, bytes)]);
    }
}

/// The last operand of a comparison of floats.
fn predicate(test: FloatCC) -> Option<Arg> {
    Some(Arg::byte(match test {
        FloatCC::Equal => 0,
        FloatCC::LessThan => 1,
        FloatCC::LessThanOrEqual => 2,
        FloatCC::Unordered => 3,
        FloatCC::NotEqual => 4,
        FloatCC::Ordered => 7,
        FloatCC::GreaterThanOrEqual => 13,
        _ => return None,
    }))
}
