//! From instructions with registers to bytes.
//!
//! The bytes are a jump, the constants, and then the code, so that the place of each constant is
//! known before the code's length is.

use iced_x86::{
    BlockEncoder, BlockEncoderOptions, Code, FastFormatter, IcedError, Instruction,
    InstructionBlock, MemoryOperand, OpKind, Register,
};
use regalloc2::{Allocation, Block, Edit, InstOrEdit, Output, PReg, RegClass};

use super::code::{Action, Address, Arg, Base, Convention, KEPT, Listing};
use super::table::MOVE;
use crate::codegen::Compiled;

/// Where the constants start, and what the stack is aligned to.
const LINE: usize = 64;
/// A frame is touched at this interval, so that it cannot step over the stack's guard page.
const PAGE: u32 = 4096;
/// A block's label is its number past this, which is beyond any address in the code.
const LABELS: u64 = 1 << 30;
/// The bytes that a caller leaves on the stack for its callee, on Windows.
const SHADOW: i32 = 32;

type Result<T> = std::result::Result<T, IcedError>;

struct Encoder<'a> {
    code: &'a Listing,
    allocation: &'a Output,
    /// The registers that the function saves.
    saved: Vec<Register>,
    out: Vec<Instruction>,
}

pub(super) fn encode(code: &Listing, allocation: &Output, listing: bool) -> Result<Compiled> {
    let moved = allocation.edits.iter().map(|(_, Edit::Move { to, .. })| to);
    let used = || allocation.allocs.iter().chain(moved.clone());
    let saved = KEPT.into_iter().filter(|&reg| used().any(|at| at.as_reg() == Some(reg)));
    let mut saved: Vec<_> = saved.map(|reg| register(reg, 8)).collect();
    if code.convention == Convention::Windows {
        saved.extend([Register::RSI, Register::RDI]);
    }
    let mut encoder = Encoder { code, allocation, saved, out: Vec::new() };
    encoder.function()?;

    let start = (LINE + code.pool.len()).next_multiple_of(LINE);
    let mut bytes = assemble(&[Instruction::with_branch(Code::Jmp_rel32_64, start as u64)?], 0)?;
    bytes.resize(LINE, 0);
    bytes.extend(&code.pool);
    bytes.resize(start, 0);
    bytes.extend(assemble(&encoder.out, start)?);
    Ok(Compiled { bytes, listing: if listing { print(&encoder.out) } else { String::new() } })
}

fn assemble(instructions: &[Instruction], at: usize) -> Result<Vec<u8>> {
    let block = InstructionBlock::new(instructions, at as u64);
    Ok(BlockEncoder::encode(64, block, BlockEncoderOptions::NONE)?.code_buffer)
}

fn print(instructions: &[Instruction]) -> String {
    let (mut text, mut formatter) = (String::new(), FastFormatter::new());
    formatter.options_mut().set_space_after_operand_separator(true);
    for instruction in instructions {
        if instruction.ip() >= LABELS {
            text += &format!("block{}:\n", instruction.ip() - LABELS);
        }
        text += "  ";
        if instruction.op0_kind() == OpKind::NearBranch64 {
            let name = format!("{:?}", instruction.mnemonic()).to_lowercase();
            text += &format!("{name} block{}", instruction.near_branch64() - LABELS);
        } else {
            formatter.format(instruction, &mut text);
        }
        text += "\n";
    }
    text
}

/// The part of a register that has this many bytes. A vector register has none under 16.
fn register(reg: PReg, bytes: u32) -> Register {
    let number = reg.hw_enc() as u32;
    match (reg.class(), bytes) {
        // The four high bytes lie in between.
        (RegClass::Int, 1) => Register::AL + number + if number < 4 { 0u32 } else { 4 },
        (RegClass::Int, 2) => Register::AX + number,
        (RegClass::Int, 4) => Register::EAX + number,
        (RegClass::Int, _) => Register::RAX + number,
        (_, ..=16) => Register::XMM0 + number,
        (_, 32) => Register::YMM0 + number,
        _ => Register::ZMM0 + number,
    }
}

impl Encoder<'_> {
    fn function(&mut self) -> Result<()> {
        self.enter()?;
        let all = (0..self.code.blocks.len()).map(Block::new);
        let mut order: Vec<Block> = all.filter(|&block| self.destination(block) == block).collect();
        order.sort_by_key(|block| self.code.blocks[block.index()].is_cold);
        for (position, &block) in order.iter().enumerate() {
            let first = self.out.len();
            for step in self.allocation.block_insts_and_edits(self.code, block) {
                match step {
                    InstOrEdit::Edit(&Edit::Move { from, to }) => self.transfer(from, to)?,
                    InstOrEdit::Inst(inst) => self.step(inst, block, order.get(position + 1))?,
                }
            }
            if self.out.len() == first {
                self.out.push(Instruction::with(Code::Zero_bytes));
            }
            self.out[first].set_ip(LABELS + block.index() as u64);
        }
        Ok(())
    }

    /// Where going to a block leads, past those that do nothing but jump.
    fn destination(&self, block: Block) -> Block {
        let mut steps = self.allocation.block_insts_and_edits(self.code, block);
        match (steps.next(), &self.code.blocks[block.index()].successors[..]) {
            (Some(InstOrEdit::Inst(inst)), &[next])
                if matches!(self.code.instructions[inst.index()].action, Action::Jump) =>
            {
                self.destination(next)
            }
            _ => block,
        }
    }

    /// The vector registers whose low 16 bytes the caller keeps, each with its place below the pushes.
    fn kept_vectors(&self) -> Vec<(Register, MemoryOperand)> {
        let count = if self.code.convention == Convention::Windows { 10 } else { 0 };
        let below = |index: u32| -8 * self.saved.len() as i64 - 16 * i64::from(index + 1);
        let place = |index| MemoryOperand::with_base_displ(Register::RBP, below(index));
        (0..count).map(|index| (Register::XMM6 + index, place(index))).collect()
    }

    fn enter(&mut self) -> Result<()> {
        let (rsp, rbp) = (Register::RSP, Register::RBP);
        self.out.push(Instruction::with1(Code::Push_r64, rbp)?);
        self.out.push(Instruction::with2(Code::Mov_r64_rm64, rbp, rsp)?);
        for &reg in &self.saved {
            self.out.push(Instruction::with1(Code::Push_r64, reg)?);
        }
        let vectors = self.kept_vectors();
        if !vectors.is_empty() {
            self.out.push(Instruction::with2(
                Code::Sub_rm64_imm32,
                rsp,
                16 * vectors.len() as i32,
            )?);
        }
        for (reg, place) in vectors {
            self.out.push(Instruction::with2(Code::VEX_Vmovups_xmmm128_xmm, place, reg)?);
        }
        self.out.push(Instruction::with2(Code::And_rm64_imm8, rsp, -(LINE as i32))?);
        let spills = (8 * self.allocation.num_spillslots).next_multiple_of(LINE);
        let mut rest = self.code.frame + spills as u32;
        while rest > 0 {
            let step = rest.min(PAGE - 2 * LINE as u32);
            rest -= step;
            self.out.push(Instruction::with2(Code::Sub_rm64_imm32, rsp, step as i32)?);
            if rest > 0 {
                let top = MemoryOperand::with_base(rsp);
                self.out.push(Instruction::with2(Code::Mov_rm64_r64, top, rsp)?);
            }
        }
        Ok(())
    }

    fn leave(&mut self) -> Result<()> {
        for (reg, place) in self.kept_vectors() {
            self.out.push(Instruction::with2(Code::VEX_Vmovups_xmm_xmmm128, reg, place)?);
        }
        let pushed = MemoryOperand::with_base_displ(Register::RBP, -8 * self.saved.len() as i64);
        self.out.push(Instruction::with2(Code::Lea_r64_m, Register::RSP, pushed)?);
        for &reg in self.saved.iter().rev().chain(&[Register::RBP]) {
            self.out.push(Instruction::with1(Code::Pop_r64, reg)?);
        }
        self.out.extend([Code::VEX_Vzeroupper, Code::Retnq].map(Instruction::with));
        Ok(())
    }

    fn step(&mut self, inst: regalloc2::Inst, block: Block, next: Option<&Block>) -> Result<()> {
        let (code, places) = (self.code, self.allocation.inst_allocs(inst));
        let (instruction, block) = (&code.instructions[inst.index()], &code.blocks[block.index()]);
        let label = |block: Block| LABELS + block.index() as u64;
        let mut then = None;
        match instruction.action {
            Action::Enter => {}
            Action::Plain(code) => self.out.push(self.build(code, &instruction.args, places)),
            Action::Call => {
                // Code without VEX prefixes is slow while the upper halves are in use.
                self.out.push(Instruction::with(Code::VEX_Vzeroupper));
                let call = self.build(Code::Call_rm64, &instruction.args, places);
                if code.convention == Convention::Windows {
                    debug_assert_ne!(call.memory_base(), Register::RSP);
                    let shift = |code| Instruction::with2(code, Register::RSP, SHADOW);
                    self.out.extend([
                        shift(Code::Sub_rm64_imm8)?,
                        call,
                        shift(Code::Add_rm64_imm8)?,
                    ]);
                } else {
                    self.out.push(call);
                }
            }
            Action::Jump => then = Some(self.destination(block.successors[0])),
            Action::Branch(condition) => {
                let [mut taken, mut other] =
                    [0, 1].map(|at| self.destination(block.successors[at]));
                let mut jump = condition.jump;
                if next == Some(&taken) {
                    (jump, taken, other) = (jump.negate_condition_code(), other, taken);
                }
                self.out.push(Instruction::with_branch(jump, label(taken))?);
                then = Some(other);
            }
            Action::Return => self.leave()?,
        }
        if let Some(then) = then.filter(|then| next != Some(then)) {
            self.out.push(Instruction::with_branch(Code::Jmp_rel32_64, label(then))?);
        }
        Ok(())
    }

    fn spill_slot(&self, place: Allocation) -> MemoryOperand {
        let offset = self.code.frame as usize + 8 * place.index();
        MemoryOperand::with_base_displ(Register::RSP, offset as i64)
    }

    fn transfer(&mut self, from: Allocation, to: Allocation) -> Result<()> {
        let is_general = from.as_reg().or(to.as_reg()).is_some_and(|r| r.class() == RegClass::Int);
        let bytes = if is_general { 8 } else { self.code.width };
        let [load, store] = match is_general {
            true => [Code::Mov_r64_rm64, Code::Mov_rm64_r64],
            false => MOVE[usize::from(bytes == 64)],
        };
        self.out.push(match [to, from].map(|place| place.as_reg().map(|r| register(r, bytes))) {
            [Some(to), Some(from)] => Instruction::with2(load, to, from),
            [Some(to), None] => Instruction::with2(load, to, self.spill_slot(from)),
            [None, Some(from)] => Instruction::with2(store, self.spill_slot(to), from),
            [None, None] => unreachable!("the allocator moves through a register"),
        }?);
        Ok(())
    }

    fn build(&self, code: Code, args: &[Arg], places: &[Allocation]) -> Instruction {
        let (mut made, mut places, mut position) = (Instruction::default(), places.iter(), 0);
        made.set_code(code);
        let mut next = || *places.next().expect("each operand has a place");
        for &arg in args {
            let (mut named, mut memory) = (None, None);
            match arg {
                Arg::Write(_, bytes) | Arg::Read(_, bytes) | Arg::ReadAnywhere(_, bytes) => {
                    let place = next();
                    named = place.as_reg().map(|reg| register(reg, bytes));
                    memory = named.is_none().then(|| self.spill_slot(place));
                }
                Arg::Update(_, _, bytes) => {
                    named = [next(), next()][1].as_reg().map(|reg| register(reg, bytes));
                }
                Arg::Memory(address) => memory = Some(locate(address, &mut next)),
                Arg::MaskRegister => named = Some(Register::K1),
                Arg::Immediate(value, kind) => {
                    made.set_op_kind(position, kind);
                    made.set_immediate_i64(position, value);
                }
                Arg::Masked { zeroing } => {
                    made.set_op_mask(Register::K1);
                    made.set_zeroing_masking(zeroing);
                    continue;
                }
                Arg::Implied(_) => {
                    next();
                    continue;
                }
            }
            if let Some(register) = named {
                made.set_op_kind(position, OpKind::Register);
                made.set_op_register(position, register);
            } else if let Some(memory) = memory {
                made.set_op_kind(position, OpKind::Memory);
                made.set_memory_base(memory.base);
                made.set_memory_index(memory.index);
                made.set_memory_index_scale(memory.scale);
                made.set_memory_displacement64(memory.displacement as u64);
                made.set_memory_displ_size(u32::from(memory.displacement != 0));
            }
            position += 1;
        }
        made
    }
}

fn locate(address: Address, next: &mut impl FnMut() -> Allocation) -> MemoryOperand {
    let mut general = || next().as_reg().map_or(Register::None, |reg| register(reg, 8));
    let (base, start) = match address.base {
        Base::Register(_) => (general(), 0),
        Base::Frame => (Register::RSP, 0),
        Base::Pool => (Register::RIP, LINE as i64),
    };
    let (index, scale) = address.index.map_or((Register::None, 1), |(_, scale)| (general(), scale));
    let offset = start + i64::from(address.offset);
    MemoryOperand::with_base_index_scale_displ_size(base, index, scale, offset, 1)
}
