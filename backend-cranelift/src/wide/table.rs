//! The forms of the instructions on vector registers.

use Code::*;
use cranelift_codegen::ir::Opcode;
use iced_x86::Code;

/// An instruction on one float, on 256 bits and on 512, each for elements of 32 and of 64 bits.
pub type Forms = [[Code; 2]; 3];

/// A load and a store of 256 bits, and of 512.
pub const MOVE: [[Code; 2]; 2] = [
    [VEX_Vmovups_ymm_ymmm256, VEX_Vmovups_ymmm256_ymm],
    [EVEX_Vmovups_zmm_k1z_zmmm512, EVEX_Vmovups_zmmm512_k1z_zmm],
];

pub const AND: Forms = [
    [VEX_Vandps_xmm_xmm_xmmm128, VEX_Vandps_xmm_xmm_xmmm128],
    [VEX_Vandps_ymm_ymm_ymmm256, VEX_Vandps_ymm_ymm_ymmm256],
    [EVEX_Vandps_zmm_k1z_zmm_zmmm512b32, EVEX_Vandps_zmm_k1z_zmm_zmmm512b32],
];
pub const XOR: Forms = [
    [VEX_Vxorps_xmm_xmm_xmmm128, VEX_Vxorps_xmm_xmm_xmmm128],
    [VEX_Vxorps_ymm_ymm_ymmm256, VEX_Vxorps_ymm_ymm_ymmm256],
    [EVEX_Vxorps_zmm_k1z_zmm_zmmm512b32, EVEX_Vxorps_zmm_k1z_zmm_zmmm512b32],
];
pub const ISUB: Forms = [
    [INVALID, INVALID],
    [VEX_Vpsubd_ymm_ymm_ymmm256, VEX_Vpsubq_ymm_ymm_ymmm256],
    [EVEX_Vpsubd_zmm_k1z_zmm_zmmm512b32, EVEX_Vpsubq_zmm_k1z_zmm_zmmm512b64],
];
pub const SQRT: Forms = [
    [VEX_Vsqrtss_xmm_xmm_xmmm32, VEX_Vsqrtsd_xmm_xmm_xmmm64],
    [VEX_Vsqrtps_ymm_ymmm256, VEX_Vsqrtpd_ymm_ymmm256],
    [EVEX_Vsqrtps_zmm_k1z_zmmm512b32_er, EVEX_Vsqrtpd_zmm_k1z_zmmm512b64_er],
];
pub const ROUND: Forms = [
    [VEX_Vroundss_xmm_xmm_xmmm32_imm8, VEX_Vroundsd_xmm_xmm_xmmm64_imm8],
    [VEX_Vroundps_ymm_ymmm256_imm8, VEX_Vroundpd_ymm_ymmm256_imm8],
    [EVEX_Vrndscaleps_zmm_k1z_zmmm512b32_imm8_sae, EVEX_Vrndscalepd_zmm_k1z_zmmm512b64_imm8_sae],
];
pub const FMA_INTO_FACTOR: Forms = [
    [VEX_Vfmadd213ss_xmm_xmm_xmmm32, VEX_Vfmadd213sd_xmm_xmm_xmmm64],
    [VEX_Vfmadd213ps_ymm_ymm_ymmm256, VEX_Vfmadd213pd_ymm_ymm_ymmm256],
    [EVEX_Vfmadd213ps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vfmadd213pd_zmm_k1z_zmm_zmmm512b64_er],
];
pub const FMA_INTO_TERM: Forms = [
    [VEX_Vfmadd231ss_xmm_xmm_xmmm32, VEX_Vfmadd231sd_xmm_xmm_xmmm64],
    [VEX_Vfmadd231ps_ymm_ymm_ymmm256, VEX_Vfmadd231pd_ymm_ymm_ymmm256],
    [EVEX_Vfmadd231ps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vfmadd231pd_zmm_k1z_zmm_zmmm512b64_er],
];
pub const FCMP: Forms = [
    [VEX_Vcmpss_xmm_xmm_xmmm32_imm8, VEX_Vcmpsd_xmm_xmm_xmmm64_imm8],
    [VEX_Vcmpps_ymm_ymm_ymmm256_imm8, VEX_Vcmppd_ymm_ymm_ymmm256_imm8],
    [EVEX_Vcmpps_kr_k1_zmm_zmmm512b32_imm8_sae, EVEX_Vcmppd_kr_k1_zmm_zmmm512b64_imm8_sae],
];
pub const EQUAL: Forms = [
    [INVALID, INVALID],
    [VEX_Vpcmpeqd_ymm_ymm_ymmm256, VEX_Vpcmpeqq_ymm_ymm_ymmm256],
    [EVEX_Vpcmpeqd_kr_k1_zmm_zmmm512b32, EVEX_Vpcmpeqq_kr_k1_zmm_zmmm512b64],
];
pub const GREATER: Forms = [
    [INVALID, INVALID],
    [VEX_Vpcmpgtd_ymm_ymm_ymmm256, VEX_Vpcmpgtq_ymm_ymm_ymmm256],
    [EVEX_Vpcmpgtd_kr_k1_zmm_zmmm512b32, EVEX_Vpcmpgtq_kr_k1_zmm_zmmm512b64],
];
pub const TO_FLOAT: Forms = [
    [INVALID, INVALID],
    [VEX_Vcvtdq2ps_ymm_ymmm256, INVALID],
    [EVEX_Vcvtdq2ps_zmm_k1z_zmmm512b32_er, INVALID],
];
pub const TRUNCATE: Forms = [
    [INVALID, INVALID],
    [VEX_Vcvttps2dq_ymm_ymmm256, INVALID],
    [EVEX_Vcvttps2dq_zmm_k1z_zmmm512b32_sae, INVALID],
];
pub const PERMUTE: Forms = [
    [INVALID, INVALID],
    [VEX_Vpermd_ymm_ymm_ymmm256, INVALID],
    [EVEX_Vpermd_zmm_k1z_zmm_zmmm512b32, INVALID],
];
pub const SHIFT_EACH: Forms = [
    [INVALID, INVALID],
    [VEX_Vpsrlvd_ymm_ymm_ymmm256, INVALID],
    [EVEX_Vpsrlvd_zmm_k1z_zmm_zmmm512b32, INVALID],
];

/// The instruction that is all there is to an operation on two operands.
pub fn of(opcode: Opcode) -> Option<Forms> {
    Some(match opcode {
        Opcode::Fadd => [
            [VEX_Vaddss_xmm_xmm_xmmm32, VEX_Vaddsd_xmm_xmm_xmmm64],
            [VEX_Vaddps_ymm_ymm_ymmm256, VEX_Vaddpd_ymm_ymm_ymmm256],
            [EVEX_Vaddps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vaddpd_zmm_k1z_zmm_zmmm512b64_er],
        ],
        Opcode::Fsub => [
            [VEX_Vsubss_xmm_xmm_xmmm32, VEX_Vsubsd_xmm_xmm_xmmm64],
            [VEX_Vsubps_ymm_ymm_ymmm256, VEX_Vsubpd_ymm_ymm_ymmm256],
            [EVEX_Vsubps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vsubpd_zmm_k1z_zmm_zmmm512b64_er],
        ],
        Opcode::Fmul => [
            [VEX_Vmulss_xmm_xmm_xmmm32, VEX_Vmulsd_xmm_xmm_xmmm64],
            [VEX_Vmulps_ymm_ymm_ymmm256, VEX_Vmulpd_ymm_ymm_ymmm256],
            [EVEX_Vmulps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vmulpd_zmm_k1z_zmm_zmmm512b64_er],
        ],
        Opcode::Fdiv => [
            [VEX_Vdivss_xmm_xmm_xmmm32, VEX_Vdivsd_xmm_xmm_xmmm64],
            [VEX_Vdivps_ymm_ymm_ymmm256, VEX_Vdivpd_ymm_ymm_ymmm256],
            [EVEX_Vdivps_zmm_k1z_zmm_zmmm512b32_er, EVEX_Vdivpd_zmm_k1z_zmm_zmmm512b64_er],
        ],
        Opcode::Fmax => [
            [VEX_Vmaxss_xmm_xmm_xmmm32, VEX_Vmaxsd_xmm_xmm_xmmm64],
            [VEX_Vmaxps_ymm_ymm_ymmm256, VEX_Vmaxpd_ymm_ymm_ymmm256],
            [EVEX_Vmaxps_zmm_k1z_zmm_zmmm512b32_sae, EVEX_Vmaxpd_zmm_k1z_zmm_zmmm512b64_sae],
        ],
        Opcode::Fmin => [
            [VEX_Vminss_xmm_xmm_xmmm32, VEX_Vminsd_xmm_xmm_xmmm64],
            [VEX_Vminps_ymm_ymm_ymmm256, VEX_Vminpd_ymm_ymm_ymmm256],
            [EVEX_Vminps_zmm_k1z_zmm_zmmm512b32_sae, EVEX_Vminpd_zmm_k1z_zmm_zmmm512b64_sae],
        ],
        Opcode::Iadd => [
            [INVALID, INVALID],
            [VEX_Vpaddd_ymm_ymm_ymmm256, VEX_Vpaddq_ymm_ymm_ymmm256],
            [EVEX_Vpaddd_zmm_k1z_zmm_zmmm512b32, EVEX_Vpaddq_zmm_k1z_zmm_zmmm512b64],
        ],
        Opcode::Isub => ISUB,
        Opcode::Imul => [
            [INVALID, INVALID],
            [VEX_Vpmulld_ymm_ymm_ymmm256, INVALID],
            [EVEX_Vpmulld_zmm_k1z_zmm_zmmm512b32, INVALID],
        ],
        Opcode::Band => AND,
        Opcode::Bor => [
            [VEX_Vorps_xmm_xmm_xmmm128, VEX_Vorps_xmm_xmm_xmmm128],
            [VEX_Vorps_ymm_ymm_ymmm256, VEX_Vorps_ymm_ymm_ymmm256],
            [EVEX_Vorps_zmm_k1z_zmm_zmmm512b32, EVEX_Vorps_zmm_k1z_zmm_zmmm512b32],
        ],
        Opcode::Bxor => XOR,
        Opcode::Smin => [
            [INVALID, INVALID],
            [VEX_Vpminsd_ymm_ymm_ymmm256, INVALID],
            [EVEX_Vpminsd_zmm_k1z_zmm_zmmm512b32, INVALID],
        ],
        Opcode::Smax => [
            [INVALID, INVALID],
            [VEX_Vpmaxsd_ymm_ymm_ymmm256, INVALID],
            [EVEX_Vpmaxsd_zmm_k1z_zmm_zmmm512b32, INVALID],
        ],
        Opcode::Umin => [
            [INVALID, INVALID],
            [VEX_Vpminud_ymm_ymm_ymmm256, INVALID],
            [EVEX_Vpminud_zmm_k1z_zmm_zmmm512b32, INVALID],
        ],
        Opcode::Umax => [
            [INVALID, INVALID],
            [VEX_Vpmaxud_ymm_ymm_ymmm256, INVALID],
            [EVEX_Vpmaxud_zmm_k1z_zmm_zmmm512b32, INVALID],
        ],
        Opcode::Ishl => [
            [INVALID, INVALID],
            [VEX_Vpslld_ymm_ymm_imm8, VEX_Vpsllq_ymm_ymm_imm8],
            [EVEX_Vpslld_zmm_k1z_zmmm512b32_imm8, EVEX_Vpsllq_zmm_k1z_zmmm512b64_imm8],
        ],
        Opcode::Ushr => [
            [INVALID, INVALID],
            [VEX_Vpsrld_ymm_ymm_imm8, VEX_Vpsrlq_ymm_ymm_imm8],
            [EVEX_Vpsrld_zmm_k1z_zmmm512b32_imm8, EVEX_Vpsrlq_zmm_k1z_zmmm512b64_imm8],
        ],
        Opcode::Sshr => [
            [INVALID, INVALID],
            [VEX_Vpsrad_ymm_ymm_imm8, INVALID],
            [EVEX_Vpsrad_zmm_k1z_zmmm512b32_imm8, INVALID],
        ],
        _ => return None,
    })
}
