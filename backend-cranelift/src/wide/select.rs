//! Choosing instructions: the walk over a function, operands, addresses and control flow.
//!
//! The walk goes backwards, so an instruction is left out unless a later one has asked for its
//! result in a register. A constant is made afresh for each use, except for a vector that lies outside
//! the loop, which the allocator keeps in a register if it has one.

use cranelift_codegen::entity::{EntityRef, EntitySet, SecondaryMap};
use cranelift_codegen::ir::{
    self, BlockCall, DataFlowGraph, Inst, InstructionData, Opcode, StackSlot, Type, Value,
};
use iced_x86::{Code, OpKind};
use regalloc2::{Block, Operand, RegClass, VReg};
use rustc_hash::FxHashMap;

use super::code::{Action, Address, Arg, Base, BasicBlock, Convention, Instruction, Listing};
use crate::lower::Lowered;

pub(super) struct Selector<'a> {
    pub lowered: &'a Lowered,
    pub dfg: &'a DataFlowGraph,
    /// The bytes in a vector register.
    pub width: u32,
    /// The block that is being walked.
    block: ir::Block,
    wanted: EntitySet<Value>,
    registers: usize,
    /// The instructions for the one that is being looked at.
    made: Vec<Instruction>,
    arrays: SecondaryMap<StackSlot, i32>,
    pool: Vec<u8>,
    pooled: FxHashMap<Vec<u8>, i32>,
}

pub(super) fn select(lowered: &Lowered, lanes: usize) -> Option<Listing> {
    let (function, dfg) = (&lowered.function, &lowered.function.dfg);
    let (mut arrays, mut frame) = (SecondaryMap::new(), 0);
    for (slot, data) in &function.sized_stack_slots {
        arrays[slot] = i32::try_from(frame).ok()?;
        frame += data.size.next_multiple_of(64);
    }
    // Each way out of a branch has a block of its own, where the allocator can put its moves.
    let (mut numbers, mut blocks) = (SecondaryMap::<_, usize>::new(), Vec::new());
    let order = postorder(function);
    for &block in order.iter().rev() {
        let branches = dfg.insts[function.layout.last_inst(block)?].opcode() == Opcode::Brif;
        numbers[block] = blocks.len();
        blocks.resize_with(blocks.len() + if branches { 3 } else { 1 }, BasicBlock::default);
    }
    let mut s = Selector {
        lowered,
        dfg,
        width: 4 * lanes as u32,
        block: function.layout.entry_block()?,
        wanted: EntitySet::new(),
        registers: 2 * dfg.num_values(),
        made: Vec::new(),
        arrays,
        pool: Vec::new(),
        pooled: FxHashMap::default(),
    };
    let mut bodies: Vec<Vec<Instruction>> = blocks.iter().map(|_| Vec::new()).collect();
    for block in order {
        let (own, mut insts) = (numbers[block], function.layout.block_insts(block));
        s.block = block;
        let mut jump = |s: &mut Selector<'_>, from: usize, to: BlockCall| {
            let (target, from) = (to.block(&dfg.value_lists), &mut blocks[from]);
            let passed = to.args(&dfg.value_lists).filter_map(|arg| arg.as_value());
            from.passed = passed
                .flat_map(|x| s.parts(x).map(move |p| (x, p)))
                .collect::<Vec<_>>()
                .into_iter()
                .map(|(value, part)| s.register(value, part))
                .collect();
            from.successors.push(Block::new(numbers[target]));
            from.is_cold = [block, target].iter().any(|&it| function.layout.is_cold(it));
            s.act(Action::Jump, &[]);
        };
        match dfg.insts[insts.next_back()?] {
            InstructionData::Jump { destination, .. } => jump(&mut s, own, destination),
            InstructionData::Brif { arg, blocks: ways, .. } => {
                for (edge, way) in [own + 2, own + 1].into_iter().zip(ways) {
                    jump(&mut s, edge, way);
                    bodies[edge].extend(s.made.drain(..).rev());
                }
                blocks[own].successors.extend([own + 2, own + 1].map(Block::new));
                let condition = s.flags(arg);
                s.act(Action::Branch(condition), &[]);
            }
            _ => s.act(Action::Return, &[]),
        }
        blocks[own].is_cold = function.layout.is_cold(block);
        for inst in insts.rev() {
            bodies[own].extend(s.made.drain(..).rev());
            if dfg.inst_results(inst).first().is_none_or(|&result| s.wanted.contains(result)) {
                s.instruction(inst)?;
            }
        }
        bodies[own].extend(s.made.drain(..).rev());
        let params = dfg.block_params(block).iter();
        let params = params.flat_map(|&x| s.parts(x).map(move |part| (x, part)));
        blocks[own].params = params.map(|(value, part)| s.own(value, part)).collect();
    }
    let convention = Convention::of(function);
    let given = blocks[0].params.drain(..).zip(convention.arguments());
    let given: Vec<Arg> =
        given.map(|(reg, at)| Arg::Implied(Operand::reg_fixed_def(reg, at))).collect();
    bodies[0].push(Instruction::new(Action::Enter, &given));

    let mut instructions = Vec::new();
    for (number, body) in bodies.into_iter().enumerate() {
        blocks[number].range = (instructions.len(), instructions.len() + body.len());
        instructions.extend(body.into_iter().rev());
        for next in blocks[number].successors.clone() {
            blocks[next.index()].predecessors.push(Block::new(number));
        }
    }
    Some(Listing {
        instructions,
        blocks,
        registers: s.registers,
        convention,
        width: s.width,
        frame,
        pool: s.pool,
    })
}

/// The blocks, each before those that dominate it, and what follows a loop before its body.
fn postorder(function: &ir::Function) -> Vec<ir::Block> {
    let (mut order, mut seen) = (Vec::new(), EntitySet::new());
    let mut path = Vec::from_iter(function.layout.entry_block());
    while let Some(&block) = path.last() {
        match function.block_successors(block).rev().find(|&next| seen.insert(next)) {
            Some(next) => path.push(next),
            None => order.extend(path.pop()),
        }
    }
    order
}

fn class(ty: Type) -> RegClass {
    if ty.is_int() { RegClass::Int } else { RegClass::Float }
}

impl Selector<'_> {
    fn instruction(&mut self, inst: Inst) -> Option<()> {
        let (data, args) = (self.dfg.insts[inst], self.dfg.inst_args(inst));
        if data.opcode() == Opcode::CallIndirect {
            let mut given = vec![Arg::Read(self.register(args[0], 0), 8)];
            let places = Convention::of(&self.lowered.function).arguments();
            for (&value, at) in args[1..].iter().zip(places) {
                given.push(Arg::Implied(Operand::reg_fixed_use(self.register(value, 0), at)));
            }
            self.act(Action::Call, &given);
            return Some(());
        }
        if data.opcode() == Opcode::Store {
            return self.store(inst, args[0], args[1], data.load_store_offset()?);
        }
        let result = *self.dfg.inst_results(inst).first()?;
        if let Some(offset) = data.load_store_offset() {
            return self.load(inst, result, args[0], offset);
        }
        if self.ty(result).is_int() {
            return self.general(data, result, args);
        }
        self.parts(result).try_for_each(|part| self.vector(data, (result, part), args))
    }

    pub fn act(&mut self, action: Action, args: &[Arg]) {
        self.made.push(Instruction::new(action, args));
    }

    pub fn emit(&mut self, code: Code, args: &[Arg]) {
        self.act(Action::Plain(code), args);
    }

    pub fn ty(&self, value: Value) -> Type {
        self.dfg.value_type(value)
    }

    /// The registers that a value takes.
    pub fn parts(&self, value: Value) -> std::ops::Range<usize> {
        0..self.ty(value).bytes().div_ceil(self.width) as usize
    }

    /// The bytes of a register that instructions on a type use.
    pub fn bytes(&self, ty: Type) -> u32 {
        ty.bytes().clamp(4, self.width)
    }

    /// The register that a part of a value is computed into.
    pub fn own(&self, value: Value, part: usize) -> VReg {
        VReg::new(2 * value.index() + part, class(self.ty(value)))
    }

    /// A new register for a value of a type.
    pub fn fresh(&mut self, ty: Type) -> VReg {
        self.registers += 1;
        VReg::new(self.registers - 1, class(ty))
    }

    pub fn maker(&self, value: Value) -> Option<InstructionData> {
        Some(self.dfg.insts[self.dfg.value_def(value).inst()?])
    }

    /// The same, if it runs as often as the current instruction, and so can be merged into that.
    pub fn nearby(&self, value: Value) -> Option<InstructionData> {
        let inst = self.dfg.value_def(value).inst()?;
        (self.lowered.function.layout.inst_block(inst)? == self.block).then(|| self.dfg.insts[inst])
    }

    /// The part of an earlier value that already holds a part of this one.
    fn origin(&self, value: Value, part: usize) -> (Value, usize) {
        let ty = self.ty(value);
        match self.maker(value) {
            Some(InstructionData::LoadNoOffset { opcode: Opcode::Bitcast, arg, .. })
                if ty.is_vector() =>
            {
                self.origin(arg, part)
            }
            Some(InstructionData::Unary { opcode: Opcode::Ireduce, arg }) if ty.is_int() => {
                self.origin(arg, part)
            }
            Some(InstructionData::Unary {
                opcode: Opcode::Splat | Opcode::ScalarToVector, ..
            }) => (value, 0),
            Some(InstructionData::TernaryImm8 { opcode: Opcode::Insertlane, args, imm })
                if (u32::from(imm) * ty.lane_type().bytes() / self.width) as usize != part =>
            {
                self.origin(args[0], part)
            }
            _ => (value, part),
        }
    }

    /// Whether a part of a value has an instruction of its own.
    pub fn is_computed(&self, value: Value, part: usize) -> bool {
        self.origin(value, part) == (value, part)
    }

    /// The value of an integer constant, extended by its sign.
    pub fn integer(&self, value: Value) -> Option<i64> {
        let InstructionData::UnaryImm { imm, .. } = self.maker(self.origin(value, 0).0)? else {
            return None;
        };
        Some(if self.ty(value).bytes() == 8 { imm.bits() } else { (imm.bits() as i32).into() })
    }

    /// A constant in memory, with zeros after it to fill a register of at least 16 bytes.
    pub fn pooled(&mut self, bytes: &[u8]) -> Arg {
        let len = bytes.len().max(16);
        let offset = *self.pooled.entry(bytes.into()).or_insert_with(|| {
            let start = self.pool.len().next_multiple_of(len);
            self.pool.resize(start + len, 0);
            self.pool[start..][..bytes.len()].copy_from_slice(bytes);
            start as i32
        });
        Arg::Memory(Address::new(Base::Pool, offset))
    }

    /// A constant with these bits in each element of a type.
    pub fn repeated(&mut self, ty: Type, bits: u64) -> Arg {
        let element = &bits.to_le_bytes()[..ty.lane_type().bytes() as usize];
        self.pooled(&element.repeat(self.bytes(ty) as usize / element.len()))
    }

    /// A constant that is read from memory where it is used.
    fn unshared(&mut self, value: Value, part: usize) -> Option<Arg> {
        let is_hoisted = self.ty(value).is_vector() && self.nearby(value).is_none();
        if is_hoisted { None } else { self.constant(value, part) }
    }

    pub fn constant(&mut self, value: Value, part: usize) -> Option<Arg> {
        let (ty, dfg) = (self.ty(value), self.dfg);
        Some(match self.maker(value)? {
            InstructionData::UnaryIeee32 { imm, .. } => self.repeated(ty, imm.bits().into()),
            InstructionData::UnaryIeee64 { imm, .. } => self.repeated(ty, imm.bits()),
            InstructionData::UnaryConst { constant_handle, .. } => {
                let mut parts =
                    dfg.constants.get(constant_handle).as_slice().chunks(self.width as usize);
                self.pooled(parts.nth(part)?)
            }
            _ => return None,
        })
    }

    /// A part of a value, in a register or in memory.
    pub fn operand(&mut self, value: Value, part: usize) -> Arg {
        let (source, part) = self.origin(value, part);
        let constant = self.unshared(source, part);
        constant.unwrap_or_else(|| {
            Arg::ReadAnywhere(self.register(source, part), self.bytes(self.ty(value)))
        })
    }

    /// A part of a value, in a register.
    pub fn register(&mut self, value: Value, part: usize) -> VReg {
        let (ty, (value, part)) = (self.ty(value), self.origin(value, part));
        if let Some(constant) = self.unshared(value, part) {
            return self.loaded(ty, constant);
        }
        if let Some(integer) = self.integer(value) {
            return self.number(integer);
        }
        if let Some(offset) = self.array(value) {
            let reg = self.fresh(ty);
            let array = Arg::Memory(Address::new(Base::Frame, offset));
            self.emit(Code::Lea_r64_m, &[Arg::Write(reg, 8), array]);
            return reg;
        }
        self.wanted.insert(value);
        self.own(value, part)
    }

    /// A general register that holds a number. This leaves the flags alone.
    pub fn number(&mut self, value: i64) -> VReg {
        let reg = self.fresh(ir::types::I64);
        let (code, kind) = match i32::try_from(value) {
            Ok(_) => (Code::Mov_rm64_imm32, OpKind::Immediate32to64),
            Err(_) => (Code::Mov_r64_imm64, OpKind::Immediate64),
        };
        self.emit(code, &[Arg::Write(reg, 8), Arg::Immediate(value, kind)]);
        reg
    }

    fn array(&self, value: Value) -> Option<i32> {
        let InstructionData::StackAddr { stack_slot, offset, .. } = self.maker(value)? else {
            return None;
        };
        Some(self.arrays[stack_slot] + i32::from(offset))
    }

    /// The address `value + offset`, with as much of the arithmetic as fits in an operand.
    pub fn address(&mut self, value: Value, offset: i32) -> Address {
        let Some(InstructionData::Binary { opcode: Opcode::Iadd, args: [base, index] }) =
            self.nearby(value)
        else {
            return self.based(value, offset);
        };
        self.sum(base, index, offset)
    }

    /// The address `base + index + offset`.
    pub fn sum(&mut self, base: Value, index: Value, offset: i32) -> Address {
        let constant = self.integer(index).and_then(|index| i32::try_from(index).ok());
        if let Some(offset) = constant.and_then(|constant| constant.checked_add(offset)) {
            return self.address(base, offset);
        }
        let (index, scale) = match self.nearby(index) {
            Some(InstructionData::Binary { opcode: Opcode::Ishl, args: [unscaled, count] }) => {
                match self.integer(count) {
                    Some(count @ 0..=3) => (unscaled, 1 << count),
                    _ => (index, 1),
                }
            }
            _ => (index, 1),
        };
        Address { index: Some((self.register(index, 0), scale)), ..self.based(base, offset) }
    }

    fn based(&mut self, base: Value, offset: i32) -> Address {
        match self.array(base).and_then(|start| start.checked_add(offset)) {
            Some(offset) => Address::new(Base::Frame, offset),
            None => Address::new(Base::Register(self.register(base, 0)), offset),
        }
    }
}
