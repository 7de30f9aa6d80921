//! Machine instructions on virtual registers, as the register allocator sees them.

use cranelift_codegen::ir::Function;
use cranelift_codegen::isa::CallConv;
use iced_x86::{Code, OpKind};
use regalloc2::{Block, Inst, InstRange, MachineEnv, Operand, PReg, PRegSet, RegClass, VReg};
use smallvec::SmallVec;

/// General registers, by their encodings.
pub const RAX: PReg = general(0);
pub const RDX: PReg = general(2);
/// Those that a call keeps, in both conventions.
pub const KEPT: [PReg; 5] = [general(3), general(12), general(13), general(14), general(15)];

/// A calling convention. Registers are allocated for System V's in either case: Windows' keeps more
/// of them across a call, so a function only has to save those on entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Convention {
    SystemV,
    Windows,
}

impl Convention {
    pub fn of(function: &Function) -> Self {
        match function.signature.call_conv {
            CallConv::WindowsFastcall => Self::Windows,
            _ => Self::SystemV,
        }
    }

    /// The registers that carry a call's arguments.
    pub fn arguments(self) -> [PReg; 4] {
        match self {
            Self::SystemV => [7, 6, 2, 1].map(general),
            Self::Windows => [1, 2, 8, 9].map(general),
        }
    }
}

const fn general(encoding: usize) -> PReg {
    PReg::new(encoding, RegClass::Int)
}

/// The registers that a call may overwrite. Only the first 16 vector registers are ever used, so
/// that an instruction on scalars is the same at both widths.
pub fn volatile() -> PRegSet {
    let vectors = (0..16).map(|encoding| PReg::new(encoding, RegClass::Float));
    [0, 1, 2, 6, 7, 8, 9, 10, 11].map(general).into_iter().chain(vectors).collect()
}

pub fn registers() -> MachineEnv {
    let (all, none) = (volatile(), PRegSet::empty());
    let of = |class| all.into_iter().filter(|reg| reg.class() == class).collect();
    MachineEnv {
        preferred_regs_by_class: [of(RegClass::Int), of(RegClass::Float), none],
        non_preferred_regs_by_class: [KEPT.into_iter().collect(), none, none],
        scratch_by_class: [None; 3],
        fixed_stack_slots: Vec::new(),
    }
}

/// What a memory operand is relative to.
#[derive(Clone, Copy)]
pub enum Base {
    Register(VReg),
    /// The arrays on the stack.
    Frame,
    /// The constants beside the code.
    Pool,
}

#[derive(Clone, Copy)]
pub struct Address {
    pub base: Base,
    /// A register, and its factor.
    pub index: Option<(VReg, u32)>,
    pub offset: i32,
}

impl Address {
    pub fn new(base: Base, offset: i32) -> Self {
        Self { base, index: None, offset }
    }
}

/// An operand of an instruction. A register comes with the bytes of it that are meant.
#[derive(Clone, Copy)]
pub enum Arg {
    Write(VReg, u32),
    Read(VReg, u32),
    /// A register, or the place on the stack that it was spilled to.
    ReadAnywhere(VReg, u32),
    /// One register, which is read as the second and written as the first.
    Update(VReg, VReg, u32),
    Memory(Address),
    Immediate(i64, OpKind),
    /// The register `k1`, which is always used by the instruction after the one that sets it.
    MaskRegister,
    /// Limits the instruction to the lanes of `k1`, and says whether the others become 0.
    Masked {
        zeroing: bool,
    },
    /// A register that the instruction does not name.
    Implied(Operand),
}

impl Arg {
    pub fn byte(value: impl Into<i64>) -> Self {
        Self::Immediate(value.into(), OpKind::Immediate8)
    }

    /// Adds what the allocator has to find registers for, in the order that `encode` takes them.
    fn list(self, operands: &mut SmallVec<[Operand; 4]>) {
        match self {
            Self::Write(reg, _) => operands.push(Operand::reg_def(reg)),
            Self::Read(reg, _) => operands.push(Operand::reg_use(reg)),
            Self::ReadAnywhere(reg, _) => operands.push(Operand::any_use(reg)),
            Self::Update(new, old, _) => {
                let position = operands.len();
                operands.extend([Operand::reg_use(old), Operand::reg_reuse_def(new, position)]);
            }
            Self::Memory(Address { base, index, .. }) => {
                if let Base::Register(reg) = base {
                    operands.push(Operand::reg_use(reg));
                }
                operands.extend(index.map(|(reg, _)| Operand::reg_use(reg)));
            }
            Self::Implied(operand) => operands.push(operand),
            Self::Immediate(..) | Self::MaskRegister | Self::Masked { .. } => {}
        }
    }
}

/// What an instruction does.
#[derive(Clone, Copy)]
pub enum Action {
    /// It gives the function's parameters their registers, and has no bytes.
    Enter,
    Plain(Code),
    Call,
    /// It goes to the block's successor.
    Jump,
    /// It goes to the first successor if the flags meet the condition, and otherwise to the second.
    Branch(Condition),
    Return,
}

/// A test of the flags, as the instructions that make it.
#[derive(Clone, Copy)]
pub struct Condition {
    pub jump: Code,
    pub set: Code,
    pub choose: Code,
}

pub struct Instruction {
    pub action: Action,
    pub args: SmallVec<[Arg; 4]>,
    operands: SmallVec<[Operand; 4]>,
}

impl Instruction {
    pub fn new(action: Action, args: &[Arg]) -> Self {
        let mut operands = SmallVec::new();
        args.iter().for_each(|arg| arg.list(&mut operands));
        Self { action, args: args.into(), operands }
    }
}

#[derive(Default)]
pub struct BasicBlock {
    /// Where its instructions start and end.
    pub range: (usize, usize),
    pub successors: SmallVec<[Block; 2]>,
    pub predecessors: SmallVec<[Block; 2]>,
    pub params: Vec<VReg>,
    /// What it passes to its one successor.
    pub passed: Vec<VReg>,
    pub is_cold: bool,
}

/// A function.
pub struct Listing {
    pub instructions: Vec<Instruction>,
    pub blocks: Vec<BasicBlock>,
    pub registers: usize,
    pub convention: Convention,
    /// The bytes in a vector register.
    pub width: u32,
    /// The bytes of the arrays on the stack.
    pub frame: u32,
    pub pool: Vec<u8>,
}

impl regalloc2::Function for Listing {
    fn num_insts(&self) -> usize {
        self.instructions.len()
    }

    fn num_blocks(&self) -> usize {
        self.blocks.len()
    }

    fn entry_block(&self) -> Block {
        Block::new(0)
    }

    fn block_insns(&self, block: Block) -> InstRange {
        let (start, end) = self.blocks[block.index()].range;
        InstRange::new(Inst::new(start), Inst::new(end))
    }

    fn block_succs(&self, block: Block) -> &[Block] {
        &self.blocks[block.index()].successors
    }

    fn block_preds(&self, block: Block) -> &[Block] {
        &self.blocks[block.index()].predecessors
    }

    fn block_params(&self, block: Block) -> &[VReg] {
        &self.blocks[block.index()].params
    }

    fn is_ret(&self, inst: Inst) -> bool {
        matches!(self.instructions[inst.index()].action, Action::Return)
    }

    fn is_branch(&self, inst: Inst) -> bool {
        matches!(self.instructions[inst.index()].action, Action::Jump | Action::Branch(_))
    }

    fn branch_blockparams(&self, block: Block, _: Inst, _: usize) -> &[VReg] {
        &self.blocks[block.index()].passed
    }

    fn inst_operands(&self, inst: Inst) -> &[Operand] {
        &self.instructions[inst.index()].operands
    }

    fn inst_clobbers(&self, inst: Inst) -> PRegSet {
        match self.instructions[inst.index()].action {
            Action::Call => volatile(),
            _ => PRegSet::empty(),
        }
    }

    fn num_vregs(&self) -> usize {
        self.registers
    }

    /// In words.
    fn spillslot_size(&self, class: RegClass) -> usize {
        if class == RegClass::Int { 1 } else { self.width as usize / 8 }
    }

    fn is_block_cold(&self, block: Block) -> bool {
        self.blocks[block.index()].is_cold
    }
}
