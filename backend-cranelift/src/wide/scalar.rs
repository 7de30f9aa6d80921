//! Instructions whose result is in a general register.
//!
//! A value of under 64 bits is in the low half, and the high half may hold anything. A bool fills
//! the low half.

use Code::*;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::types::{F32, I32, I64};
use cranelift_codegen::ir::{InstructionData, Opcode, Type, Value};
use iced_x86::{Code, OpKind};
use regalloc2::{Operand, VReg};

use super::code::{Arg, Condition, RAX, RDX};
use super::select::Selector;

/// An instruction for 32 and for 64 bits.
type Sizes = [Code; 2];

const NEGATE: Sizes = [Neg_rm32, Neg_rm64];
const COMPARE: [Sizes; 2] = [[Cmp_r32_rm32, Cmp_r64_rm64], [Cmp_rm32_imm32, Cmp_rm64_imm32]];
const UNORDERED: Condition = Condition { jump: Jp_rel32_64, set: Setp_rm8, choose: Cmovp_r64_rm64 };

fn sized(codes: Sizes, ty: Type) -> Code {
    codes[usize::from(ty.bytes() == 8)]
}

fn condition(test: IntCC) -> Condition {
    let (jump, set, choose) = match test {
        IntCC::Equal => (Je_rel32_64, Sete_rm8, Cmove_r64_rm64),
        IntCC::NotEqual => (Jne_rel32_64, Setne_rm8, Cmovne_r64_rm64),
        IntCC::SignedLessThan => (Jl_rel32_64, Setl_rm8, Cmovl_r64_rm64),
        IntCC::SignedLessThanOrEqual => (Jle_rel32_64, Setle_rm8, Cmovle_r64_rm64),
        IntCC::SignedGreaterThan => (Jg_rel32_64, Setg_rm8, Cmovg_r64_rm64),
        IntCC::SignedGreaterThanOrEqual => (Jge_rel32_64, Setge_rm8, Cmovge_r64_rm64),
        IntCC::UnsignedLessThan => (Jb_rel32_64, Setb_rm8, Cmovb_r64_rm64),
        IntCC::UnsignedLessThanOrEqual => (Jbe_rel32_64, Setbe_rm8, Cmovbe_r64_rm64),
        IntCC::UnsignedGreaterThan => (Ja_rel32_64, Seta_rm8, Cmova_r64_rm64),
        IntCC::UnsignedGreaterThanOrEqual => (Jae_rel32_64, Setae_rm8, Cmovae_r64_rm64),
    };
    Condition { jump, set, choose }
}

/// An operation with a register or memory, and with a constant.
fn arithmetic(opcode: Opcode) -> Option<[Sizes; 2]> {
    Some(match opcode {
        Opcode::Isub => [[Sub_r32_rm32, Sub_r64_rm64], [Sub_rm32_imm32, Sub_rm64_imm32]],
        Opcode::Band => [[And_r32_rm32, And_r64_rm64], [And_rm32_imm32, And_rm64_imm32]],
        Opcode::Bor => [[Or_r32_rm32, Or_r64_rm64], [Or_rm32_imm32, Or_rm64_imm32]],
        Opcode::Bxor => [[Xor_r32_rm32, Xor_r64_rm64], [Xor_rm32_imm32, Xor_rm64_imm32]],
        _ => return None,
    })
}

impl Selector<'_> {
    pub fn general(&mut self, data: InstructionData, result: Value, args: &[Value]) -> Option<()> {
        let (opcode, ty, to) = (data.opcode(), self.ty(result), self.own(result, 0));
        let (bytes, from) = (self.bytes(ty), self.ty(*args.first()?));
        let update = |s: &mut Self| Arg::Update(to, s.register(args[0], 0), bytes);
        match opcode {
            Opcode::Iadd => {
                let sum = Arg::Memory(self.sum(args[0], args[1], 0));
                self.emit(Lea_r64_m, &[Arg::Write(to, 8), sum]);
            }
            Opcode::Imul => match self.second(args[1]) {
                factor @ Arg::Immediate(..) => {
                    let (codes, first) =
                        ([Imul_r32_rm32_imm32, Imul_r64_rm64_imm32], self.operand(args[0], 0));
                    self.emit(sized(codes, ty), &[Arg::Write(to, bytes), first, factor]);
                }
                factor => {
                    let first = update(self);
                    self.emit(sized([Imul_r32_rm32, Imul_r64_rm64], ty), &[first, factor]);
                }
            },
            Opcode::Ishl | Opcode::Ushr | Opcode::Sshr => {
                let codes = match opcode {
                    Opcode::Ishl => [Shl_rm32_imm8, Shl_rm64_imm8],
                    Opcode::Ushr => [Shr_rm32_imm8, Shr_rm64_imm8],
                    _ => [Sar_rm32_imm8, Sar_rm64_imm8],
                };
                let args = [update(self), Arg::byte(self.integer(args[1])? & 63)];
                self.emit(sized(codes, ty), &args);
            }
            Opcode::Ineg | Opcode::Bnot => {
                let codes = if opcode == Opcode::Ineg { NEGATE } else { [Not_rm32, Not_rm64] };
                let first = update(self);
                self.emit(sized(codes, ty), &[first]);
            }
            Opcode::Iabs => {
                let (x, negated) = (self.register(args[0], 0), self.fresh(ty));
                self.emit(sized(NEGATE, ty), &[Arg::Update(negated, x, bytes)]);
                self.choose(condition(IntCC::SignedLessThan), to, x, negated);
            }
            Opcode::Smin | Opcode::Smax | Opcode::Umin | Opcode::Umax => {
                let test = match opcode {
                    Opcode::Smin => IntCC::SignedGreaterThan,
                    Opcode::Smax => IntCC::SignedLessThan,
                    Opcode::Umin => IntCC::UnsignedGreaterThan,
                    _ => IntCC::UnsignedLessThan,
                };
                let [a, b] = [0, 1].map(|at| self.register(args[at], 0));
                self.emit(
                    sized(COMPARE[0], ty),
                    &[Arg::Read(a, bytes), Arg::ReadAnywhere(b, bytes)],
                );
                self.choose(condition(test), to, b, a);
            }
            Opcode::Select => {
                let [then, otherwise] = [1, 2].map(|at| self.register(args[at], 0));
                let holds = self.flags(args[0]);
                self.choose(holds, to, then, otherwise);
            }
            Opcode::Icmp => {
                let holds = self.compare(data.cond_code()?, args[0], args[1]);
                self.truth(holds, to);
            }
            Opcode::Bmask => self.all_bits(args[0], to),
            Opcode::Sextend | Opcode::Uextend => {
                let (code, bytes) = match (opcode, from) {
                    (Opcode::Sextend, I32) => (Movsxd_r64_rm32, 8),
                    (Opcode::Uextend, _) => (Mov_r32_rm32, 4),
                    _ => return None,
                };
                let source = self.operand(args[0], 0);
                self.emit(code, &[Arg::Write(to, bytes), source]);
            }
            Opcode::Umulhi | Opcode::Udiv | Opcode::Urem | Opcode::Sdiv | Opcode::Srem => {
                self.double_width(opcode, result, args);
            }
            Opcode::Bitcast => {
                let source = Arg::Read(self.register(args[0], 0), 16);
                self.emit(
                    sized([VEX_Vmovd_rm32_xmm, VEX_Vmovq_rm64_xmm], ty),
                    &[Arg::Write(to, bytes), source],
                );
            }
            Opcode::Fcmp => {
                let (mask, bits) = (self.fresh(from), self.fresh(I32));
                self.compare_floats(data.fp_cond_code()?, mask, [args[0], args[1]], 0)?;
                self.emit(VEX_Vmovd_rm32_xmm, &[Arg::Write(bits, 4), Arg::Read(mask, 16)]);
                self.emit(Neg_rm32, &[Arg::Update(to, bits, 4)]);
            }
            Opcode::FcvtToSintSat => self.truncate(result, args[0]),
            Opcode::Extractlane => self.extract(data, result)?,
            _ => {
                let (codes, second) = (arithmetic(opcode)?, self.second(args[1]));
                let code = sized(codes[usize::from(matches!(second, Arg::Immediate(..)))], ty);
                let first = update(self);
                self.emit(code, &[first, second]);
            }
        }
        Some(())
    }

    /// An instruction's last operand, which may be a constant of 32 bits.
    fn second(&mut self, value: Value) -> Arg {
        let kind =
            if self.ty(value) == I64 { OpKind::Immediate32to64 } else { OpKind::Immediate32 };
        match self.integer(value).filter(|&integer| i32::try_from(integer).is_ok()) {
            Some(integer) => Arg::Immediate(integer, kind),
            None => self.operand(value, 0),
        }
    }

    fn compare(&mut self, test: IntCC, a: Value, b: Value) -> Condition {
        let (ty, first, second) = (self.ty(a), self.register(a, 0), self.second(b));
        let code = sized(COMPARE[usize::from(matches!(second, Arg::Immediate(..)))], ty);
        self.emit(code, &[Arg::Read(first, self.bytes(ty)), second]);
        condition(test)
    }

    /// Sets the flags, and gives the condition that they meet if a value is not 0.
    pub fn flags(&mut self, value: Value) -> Condition {
        if let Some(InstructionData::IntCompare { cond, args: [a, b], .. }) = self.nearby(value) {
            return self.compare(cond, a, b);
        }
        let ty = self.ty(value);
        let reg = Arg::Read(self.register(value, 0), self.bytes(ty));
        self.emit(sized([Test_rm32_r32, Test_rm64_r64], ty), &[reg, reg]);
        condition(IntCC::NotEqual)
    }

    fn choose(&mut self, holds: Condition, to: VReg, then: VReg, otherwise: VReg) {
        self.emit(holds.choose, &[Arg::Update(to, otherwise, 8), Arg::ReadAnywhere(then, 8)]);
    }

    fn truth(&mut self, holds: Condition, to: VReg) {
        let byte = self.fresh(I32);
        self.emit(holds.set, &[Arg::Write(byte, 1)]);
        self.emit(Movzx_r32_rm8, &[Arg::Write(to, 4), Arg::Read(byte, 1)]);
    }

    /// Sets all 64 bits of a register if a value is not 0, and otherwise none.
    pub fn all_bits(&mut self, value: Value, to: VReg) {
        let (holds, truth) = (self.flags(value), self.fresh(I32));
        self.truth(holds, truth);
        self.emit(Neg_rm64, &[Arg::Update(to, truth, 8)]);
    }

    /// The operations that work on `rdx:rax`.
    fn double_width(&mut self, opcode: Opcode, result: Value, args: &[Value]) {
        let (ty, to) = (self.ty(result), self.own(result, 0));
        let (bytes, spare) = (self.bytes(ty), self.fresh(ty));
        let [low, other] = [0, 1].map(|at| self.register(args[at], 0));
        let (codes, high) = match opcode {
            Opcode::Umulhi => ([Mul_rm32, Mul_rm64], None),
            Opcode::Udiv | Opcode::Urem => ([Div_rm32, Div_rm64], Some(self.number(0))),
            _ => {
                let sign = self.fresh(ty);
                let args = [Arg::Update(sign, low, bytes), Arg::byte(8 * bytes - 1)];
                self.emit(sized([Sar_rm32_imm8, Sar_rm64_imm8], ty), &args);
                ([Idiv_rm32, Idiv_rm64], Some(sign))
            }
        };
        let [rax, rdx] =
            if matches!(opcode, Opcode::Udiv | Opcode::Sdiv) { [to, spare] } else { [spare, to] };
        let given = high.map(|high| Operand::reg_fixed_use(high, RDX)).into_iter();
        let implied = given.chain([
            Operand::reg_fixed_use(low, RAX),
            Operand::reg_fixed_def(rax, RAX),
            Operand::reg_fixed_def(rdx, RDX),
        ]);
        let args: Vec<Arg> =
            [Arg::Read(other, bytes)].into_iter().chain(implied.map(Arg::Implied)).collect();
        self.emit(sized(codes, ty), &args);
    }

    /// Rounds a float toward zero. The instruction gives the least integer for all that is out of range.
    fn truncate(&mut self, result: Value, value: Value) {
        let (ty, float) = (self.ty(result), self.ty(value));
        let (bound, beyond) = (2f64.powi(ty.bits() as i32 - 1), self.fresh(ty));
        let (convert, limit) = match float {
            F32 => (
                [VEX_Vcvttss2si_r32_xmmm32, VEX_Vcvttss2si_r64_xmmm32],
                (bound as f32).to_bits().into(),
            ),
            _ => ([VEX_Vcvttsd2si_r32_xmmm64, VEX_Vcvttsd2si_r64_xmmm64], bound.to_bits()),
        };
        let (x, whole) = (Arg::Read(self.register(value, 0), 16), self.fresh(ty));
        self.emit(sized(convert, ty), &[Arg::Write(whole, self.bytes(ty)), x]);
        let limit = self.repeated(float, limit);
        self.emit(sized([VEX_Vucomiss_xmm_xmmm32, VEX_Vucomisd_xmm_xmmm64], float), &[x, limit]);
        let most = self.number(i64::MAX >> (64 - ty.bits()));
        self.choose(condition(IntCC::UnsignedGreaterThanOrEqual), beyond, most, whole);
        let zero = self.number(0);
        self.choose(UNORDERED, self.own(result, 0), zero, beyond);
    }
}
