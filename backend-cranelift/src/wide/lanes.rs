//! Moving elements: to and from memory, between lanes, and between sizes.

use Code::*;
use cranelift_codegen::ir::types::{F16, F32, F64, I8, I16, I32, I64};
use cranelift_codegen::ir::{Inst, InstructionData, Opcode, Type, Value};
use iced_x86::Code;
use regalloc2::VReg;

use super::code::{Address, Arg};
use super::select::Selector;
use super::table::MOVE;

/// The instructions that load and store a value of a type, or one part of it.
fn moves(ty: Type, width: u32) -> [Code; 2] {
    match (ty.is_int(), ty.bytes().min(width)) {
        (true, 1) => [INVALID, Mov_rm8_r8],
        (true, 2) => [INVALID, Mov_rm16_r16],
        (true, 4) => [Mov_r32_rm32, Mov_rm32_r32],
        (true, _) => [Mov_r64_rm64, Mov_rm64_r64],
        (false, 4) => [VEX_Vmovss_xmm_m32, VEX_Vmovss_m32_xmm],
        (false, 8) => [VEX_Vmovsd_xmm_m64, VEX_Vmovsd_m64_xmm],
        (false, 16) => [VEX_Vmovups_xmm_xmmm128, VEX_Vmovups_xmmm128_xmm],
        (false, bytes) => MOVE[usize::from(bytes == 64)],
    }
}

/// The same under a mask, with 512 bits.
fn masked_moves(ty: Type) -> [Code; 2] {
    match ty.lane_bits() {
        8 => [EVEX_Vmovdqu8_xmm_k1z_xmmm128, EVEX_Vmovdqu8_xmmm128_k1z_xmm],
        16 => [EVEX_Vmovdqu16_ymm_k1z_ymmm256, EVEX_Vmovdqu16_ymmm256_k1z_ymm],
        _ => MOVE[1],
    }
}

impl Selector<'_> {
    /// The form of an instruction for 256 or for 512 bits.
    fn either<T>(&self, narrower: T, wider: T) -> T {
        if self.width == 64 { wider } else { narrower }
    }

    /// A register that holds what is in memory.
    pub fn loaded(&mut self, ty: Type, memory: Arg) -> VReg {
        let reg = self.fresh(ty);
        self.emit(moves(ty, self.width)[0], &[Arg::Write(reg, self.bytes(ty)), memory]);
        reg
    }

    fn part_of(&self, at: Address, part: usize) -> Option<Arg> {
        Some(Arg::Memory(Address {
            offset: at.offset.checked_add(part as i32 * self.width as i32)?,
            ..at
        }))
    }

    /// The mask of a load or a store: as its operand, once it is in a mask register if it has to be.
    fn mask_of(&mut self, inst: Inst, part: usize, zeroing: bool) -> Option<Arg> {
        let mask = *self.lowered.masks.get(&inst)?;
        let mask = Arg::Read(self.register(mask, part), self.width);
        if self.width == 64 {
            self.emit(EVEX_Vpmovd2m_kr_zmm, &[Arg::MaskRegister, mask]);
        }
        Some(self.either(mask, Arg::Masked { zeroing }))
    }

    pub fn load(&mut self, inst: Inst, result: Value, base: Value, offset: i32) -> Option<()> {
        let (ty, at) = (self.ty(result), self.address(base, offset));
        let plain = match self.dfg.insts[inst].opcode() {
            Opcode::Load => moves(ty, self.width)[0],
            Opcode::Uload8 => Movzx_r32_rm8,
            Opcode::Sload8 => Movsx_r32_rm8,
            Opcode::Uload16 => Movzx_r32_rm16,
            Opcode::Sload16 => Movsx_r32_rm16,
            _ => return None,
        };
        for part in self.parts(result) {
            let (to, from) =
                (Arg::Write(self.own(result, part), self.bytes(ty)), self.part_of(at, part)?);
            match self.mask_of(inst, part, true) {
                Some(mask) => self.emit(
                    self.either(VEX_Vmaskmovps_ymm_ymm_m256, masked_moves(ty)[0]),
                    &[to, mask, from],
                ),
                None => self.emit(plain, &[to, from]),
            }
        }
        Some(())
    }

    pub fn store(&mut self, inst: Inst, value: Value, base: Value, offset: i32) -> Option<()> {
        let (ty, at) = (self.ty(value), self.address(base, offset));
        let plain = moves(ty, self.width)[1];
        for part in self.parts(value) {
            let from = Arg::Read(self.register(value, part), ty.bytes().min(self.width));
            let to = self.part_of(at, part)?;
            match self.mask_of(inst, part, false) {
                Some(mask) => self.emit(
                    self.either(VEX_Vmaskmovps_m256_ymm_ymm, masked_moves(ty)[1]),
                    &[to, mask, from],
                ),
                None => self.emit(plain, &[to, from]),
            }
        }
        Some(())
    }

    /// Computes one part of a value whose lanes come from other lanes, or from elements of another size.
    pub fn rearrange(
        &mut self,
        data: InstructionData,
        (result, part): (Value, usize),
        args: &[Value],
    ) -> Option<()> {
        let (ty, to, width) = (self.ty(result), self.own(result, part), self.width);
        match data.opcode() {
            Opcode::Splat | Opcode::ScalarToVector => self.broadcast(to, args[0]),
            Opcode::Insertlane => {
                let InstructionData::TernaryImm8 { imm: lane, .. } = data else { return None };
                let (words, all) = (ty.lane_bits() / 32, self.fresh(ty));
                let chosen = ((1 << words) - 1) << (u32::from(lane) * words % (width / 4));
                self.broadcast(all, args[1]);
                let rest = self.register(args[0], part);
                let [to, rest, all] =
                    [Arg::Write(to, width), Arg::Read(rest, width), Arg::Read(all, width)];
                if width == 64 {
                    let bits = self.number(chosen);
                    self.emit(VEX_Kmovw_kr_r32, &[Arg::MaskRegister, Arg::Read(bits, 4)]);
                }
                let (code, how) = self.either(
                    (VEX_Vblendps_ymm_ymm_ymmm256_imm8, Arg::byte(chosen)),
                    (EVEX_Vblendmps_zmm_k1z_zmm_zmmm512b32, Arg::Masked { zeroing: false }),
                );
                self.emit(code, &[to, rest, all, how]);
            }
            Opcode::Extractlane => self.extract(data, result)?,
            Opcode::Rotl => {
                let bytes = self.integer(args[1])? as u32 * ty.lane_type().bytes();
                let x =
                    Arg::Read(self.register(args[0], part ^ usize::from(bytes == width)), width);
                let within = self
                    .either(VEX_Vpermilps_ymm_ymmm256_imm8, EVEX_Vpermilps_zmm_k1z_zmmm512b32_imm8);
                let across = self.either(
                    VEX_Vperm2f128_ymm_ymm_ymmm256_imm8,
                    EVEX_Vshuff32x4_zmm_k1z_zmm_zmmm512b32_imm8,
                );
                // Two bits choose each of four elements: the neighbour, or the one in the other pair.
                let (to, [neighbours, pairs]) =
                    (Arg::Write(to, width), [0xb1, 0x4e].map(Arg::byte));
                match bytes {
                    _ if bytes == width => self.emit(moves(ty, width)[0], &[to, x]),
                    4 => self.emit(within, &[to, x, neighbours]),
                    8 => self.emit(within, &[to, x, pairs]),
                    16 => self.emit(across, &[to, x, x, self.either(Arg::byte(1), neighbours)]),
                    _ => self.emit(across, &[to, x, x, pairs]),
                }
            }
            Opcode::Fpromote | Opcode::Fdemote if !ty.is_vector() => {
                let code = if ty == F64 {
                    VEX_Vcvtss2sd_xmm_xmm_xmmm32
                } else {
                    VEX_Vcvtsd2ss_xmm_xmm_xmmm64
                };
                let x = Arg::Read(self.register(args[0], 0), 16);
                self.emit(code, &[Arg::Write(to, 16), x, x]);
            }
            opcode @ (Opcode::Sextend | Opcode::Uextend | Opcode::Fpromote) => {
                self.widen(to, args[0], part, opcode == Opcode::Sextend)?;
            }
            Opcode::Ireduce | Opcode::Fdemote => self.narrow(result, args[0])?,
            _ => return None,
        }
        Some(())
    }

    fn broadcast(&mut self, to: VReg, value: Value) {
        let (ty, width) = (self.ty(value), self.width);
        let [from_register, from_memory] = match ty.bytes() {
            4 => self.either(
                [VEX_Vbroadcastss_ymm_xmm, VEX_Vbroadcastss_ymm_m32],
                [EVEX_Vbroadcastss_zmm_k1z_xmmm32; 2],
            ),
            _ => self.either(
                [VEX_Vbroadcastsd_ymm_xmm, VEX_Vbroadcastsd_ymm_m64],
                [EVEX_Vbroadcastsd_zmm_k1z_xmmm64; 2],
            ),
        };
        if let Some(InstructionData::Load { opcode: Opcode::Load, arg, flags, offset }) =
            self.nearby(value)
            && self.dfg.mem_flags[flags].readonly()
        {
            let at = self.address(arg, offset.into());
            return self.emit(from_memory, &[Arg::Write(to, width), Arg::Memory(at)]);
        }
        let mut element = self.register(value, 0);
        if ty.is_int() {
            let general = std::mem::replace(&mut element, self.fresh(F64));
            self.emit(VEX_Vmovq_xmm_rm64, &[Arg::Write(element, 16), Arg::Read(general, 8)]);
        }
        self.emit(from_register, &[Arg::Write(to, width), Arg::Read(element, 16)]);
    }

    /// The `position`th piece of a register, of 16 bytes or of half of it.
    fn piece(&mut self, whole: VReg, bytes: u32, position: u32) -> Arg {
        if position == 0 {
            return Arg::Read(whole, bytes);
        }
        let code = match bytes {
            16 => self
                .either(VEX_Vextractf128_xmmm128_ymm_imm8, EVEX_Vextractf32x4_xmmm128_k1z_zmm_imm8),
            _ => EVEX_Vextractf64x4_ymmm256_k1z_zmm_imm8,
        };
        let piece = self.fresh(F32);
        self.emit(
            code,
            &[Arg::Write(piece, bytes), Arg::Read(whole, self.width), Arg::byte(position)],
        );
        Arg::Read(piece, bytes)
    }

    pub fn extract(&mut self, data: InstructionData, result: Value) -> Option<()> {
        let InstructionData::BinaryImm8 { arg, imm: lane, .. } = data else { return None };
        let ty = self.ty(result);
        let at = u32::from(lane) * ty.bytes();
        let whole = self.register(arg, (at / self.width) as usize);
        let (piece, at) = (self.piece(whole, 16, at % self.width / 16), at % 16);
        let (code, which) = match ty {
            I32 => (VEX_Vpextrd_rm32_xmm_imm8, at / 4),
            I64 => (VEX_Vpextrq_rm64_xmm_imm8, at / 8),
            // The word, and the one after it.
            _ => (VEX_Vpermilps_xmm_xmmm128_imm8, (at / 4) | ((at / 4 + 1) % 4) << 2),
        };
        self.emit(code, &[Arg::Write(self.own(result, 0), ty.bytes()), piece, Arg::byte(which)]);
        Some(())
    }

    fn widen(&mut self, to: VReg, value: Value, part: usize, is_signed: bool) -> Option<()> {
        let (from, width) = (self.ty(value), self.width);
        let [narrower, wider] = match (from.lane_type(), is_signed) {
            (I8, false) => [VEX_Vpmovzxbd_ymm_xmmm64, EVEX_Vpmovzxbd_zmm_k1z_xmmm128],
            (I8, true) => [VEX_Vpmovsxbd_ymm_xmmm64, EVEX_Vpmovsxbd_zmm_k1z_xmmm128],
            (I16, false) => [VEX_Vpmovzxwd_ymm_xmmm128, EVEX_Vpmovzxwd_zmm_k1z_ymmm256],
            (I16, true) => [VEX_Vpmovsxwd_ymm_xmmm128, EVEX_Vpmovsxwd_zmm_k1z_ymmm256],
            (I32, false) => [VEX_Vpmovzxdq_ymm_xmmm128, EVEX_Vpmovzxdq_zmm_k1z_ymmm256],
            (I32, true) => [VEX_Vpmovsxdq_ymm_xmmm128, EVEX_Vpmovsxdq_zmm_k1z_ymmm256],
            (F16, _) => [VEX_Vcvtph2ps_ymm_xmmm128, EVEX_Vcvtph2ps_zmm_k1z_ymmm256_sae],
            (F32, _) => [VEX_Vcvtps2pd_ymm_xmmm128, EVEX_Vcvtps2pd_zmm_k1z_ymmm256b32_sae],
            _ => return None,
        };
        let whole = self.register(value, 0);
        let source = self.piece(whole, from.bytes().min(width / 2), part as u32);
        self.emit(self.either(narrower, wider), &[Arg::Write(to, width), source]);
        Some(())
    }

    fn narrow(&mut self, result: Value, value: Value) -> Option<()> {
        let (ty, width, own) = (self.ty(result), self.width, self.own(result, 0));
        let (to, first) = (Arg::Write(own, self.bytes(ty)), self.register(value, 0));
        let whole = |reg: VReg| Arg::Read(reg, width);
        match ty.lane_type() {
            F16 => {
                let code = self.either(
                    VEX_Vcvtps2ph_xmmm128_ymm_imm8,
                    EVEX_Vcvtps2ph_ymmm256_k1z_zmm_imm8_sae,
                );
                self.emit(code, &[to, whole(first), Arg::byte(0)]);
            }
            I8 if width == 64 => self.emit(EVEX_Vpmovdb_xmmm128_k1z_zmm, &[to, whole(first)]),
            I16 if width == 64 => self.emit(EVEX_Vpmovdw_ymmm256_k1z_zmm, &[to, whole(first)]),
            I8 | I16 => {
                // Bytes move only within a half, so each half is packed and the two are then joined.
                let size = ty.lane_type().bytes() as u8;
                let low = (0..32).map(|at| (at % 16 / size * 4 + at % size) % 16);
                let (low, packed) = (self.pooled(&low.collect::<Vec<u8>>()), self.fresh(ty));
                self.emit(
                    VEX_Vpshufb_ymm_ymm_ymmm256,
                    &[Arg::Write(packed, 32), whole(first), low],
                );
                let code = if size == 1 {
                    VEX_Vunpcklps_xmm_xmm_xmmm128
                } else {
                    VEX_Vunpcklpd_xmm_xmm_xmmm128
                };
                let upper = self.piece(packed, 16, 1);
                self.emit(code, &[to, Arg::Read(packed, 16), upper]);
            }
            I32 if width == 32 => {
                // The even words of both, and then their pairs back in order.
                let (second, mixed) = (self.register(value, 1), self.fresh(ty));
                let args = [Arg::Write(mixed, 32), whole(first), whole(second), Arg::byte(0x88)];
                self.emit(VEX_Vshufps_ymm_ymm_ymmm256_imm8, &args);
                self.emit(VEX_Vpermpd_ymm_ymmm256_imm8, &[to, whole(mixed), Arg::byte(0xd8)]);
            }
            element @ (I32 | F32) => {
                let code = match element {
                    I32 => EVEX_Vpmovqd_ymmm256_k1z_zmm,
                    _ => {
                        self.either(VEX_Vcvtpd2ps_xmm_ymmm256, EVEX_Vcvtpd2ps_ymm_k1z_zmmm512b64_er)
                    }
                };
                let [low, high] = [first, self.register(value, 1)].map(|part| {
                    let half = self.fresh(ty);
                    self.emit(code, &[Arg::Write(half, width / 2), whole(part)]);
                    half
                });
                let join = self.either(
                    VEX_Vinsertf128_ymm_ymm_xmmm128_imm8,
                    EVEX_Vinsertf64x4_zmm_k1z_zmm_ymmm256_imm8,
                );
                self.emit(join, &[to, whole(low), Arg::Read(high, width / 2), Arg::byte(1)]);
            }
            _ => return None,
        }
        Some(())
    }
}
