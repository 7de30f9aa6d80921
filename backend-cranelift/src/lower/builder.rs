//! A builder of Cranelift IR for loop nests, which shares and hoists values as they are made.
//!
//! An instruction without effects goes into the outermost loop that has all its operands, and is
//! made only once there. So the rest of the lowering writes out each value where it needs it, and
//! Cranelift's optimiser, which would take much of the compile time, can stay off. To make this
//! cheap, the block before a loop gets its terminator only when the loop is closed.

use cranelift_codegen::entity::SecondaryMap;
use cranelift_codegen::ir::condcodes::IntCC;
use cranelift_codegen::ir::function::FunctionStencil;
use cranelift_codegen::ir::immediates::{Ieee32, Ieee64};
use cranelift_codegen::ir::types::{F32, F64, I64};
use cranelift_codegen::ir::{
    Block, BlockArg, ConstantData, DataFlowGraph, Function, Inst, InstBuilder, InstBuilderBase,
    InstructionData, MemFlagsData, Opcode, Signature, StackSlot, StackSlotData, StackSlotKind,
    Type, UserFuncName, Value,
};
use rustc_hash::FxHashMap;

use crate::walk::NARROW;

/// For memory that the function also writes. Such a load stays where it is made.
pub const MUTABLE: MemFlagsData = MemFlagsData::new().with_notrap();
/// For memory that does not change. Such a load is hoisted, but not out of a guard.
pub const READ_ONLY: MemFlagsData = MUTABLE.with_readonly();
/// For the arguments, which can be read anywhere.
pub const ARGUMENT: MemFlagsData = READ_ONLY.with_can_move();

/// Identifies something that is done only once for the same operands.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Inst(InstructionData, Type),
    Step(u32, Vec<Value>),
}

struct Scope {
    /// Where its next instruction goes.
    block: Block,
    /// What to forget when it ends.
    keys: Vec<Key>,
}

/// A loop that is being filled.
pub struct Loop {
    /// Its counter.
    pub position: Value,
    /// Absent if it runs exactly once, and so needs no branches.
    edges: Option<Edges>,
}

/// A place between two instructions: a block, and the one before.
pub type Mark = (Block, Option<Inst>);

/// A scope that runs at most once, and the floor around it.
pub struct Guard {
    scope: Loop,
    floor: usize,
}

struct Edges {
    header: Block,
    start: Value,
    end: Value,
    step: Value,
    initial: Vec<Value>,
}

/// A finished function.
pub struct Lowered {
    pub function: Function,
    /// The loads and stores that touch only the lanes of a mask. Only wide code has any.
    pub masks: FxHashMap<Inst, Value>,
}

pub struct Builder {
    function: Function,
    masks: FxHashMap<Inst, Value>,
    /// The lanes of a vector.
    pub lanes: usize,
    /// Whether a store may overwrite what a load has read, so that it cannot be read again.
    pub overwrites: bool,
    scopes: Vec<Scope>,
    /// The scope that instructions with effects go into.
    current: usize,
    /// The outermost scope that loads and steps may be hoisted to.
    floor: usize,
    /// The scope that vector constants go into, if it is not the one around the current scope.
    constants: Option<usize>,
    levels: SecondaryMap<Value, usize>,
    made: FxHashMap<Key, Inst>,
}

/// Adds one instruction.
pub struct Inserter<'a>(&'a mut Builder);

impl<'a> InstBuilderBase<'a> for Inserter<'a> {
    fn data_flow_graph(&self) -> &DataFlowGraph {
        &self.0.function.dfg
    }

    fn data_flow_graph_mut(&mut self) -> &mut DataFlowGraph {
        &mut self.0.function.dfg
    }

    fn build(self, data: InstructionData, ty: Type) -> (Inst, &'a mut DataFlowGraph) {
        (self.0.insert(data, ty), &mut self.0.function.dfg)
    }

    fn build_aux_inst(&mut self, data: InstructionData, ty: Type) -> Inst {
        self.0.insert(data, ty)
    }
}

impl Builder {
    /// Starts a function, and returns its parameters too.
    pub fn new(signature: Signature, lanes: usize) -> (Self, Vec<Value>) {
        let types: Vec<Type> = signature.params.iter().map(|param| param.value_type).collect();
        let mut function = Function::with_name_signature(UserFuncName::default(), signature);
        let block = function.dfg.make_block();
        function.layout.append_block(block);
        let params = types.iter().map(|&ty| function.dfg.append_block_param(block, ty)).collect();
        let scopes = vec![Scope { block, keys: Vec::new() }];
        let (levels, made, masks) = Default::default();
        (
            Self {
                function,
                masks,
                lanes,
                overwrites: false,
                scopes,
                current: 0,
                floor: 0,
                constants: None,
                levels,
                made,
            },
            params,
        )
    }

    pub fn finish(mut self) -> Lowered {
        self.ins().return_(&[]);
        Lowered { function: self.function, masks: self.masks }
    }

    /// Whether the function is for the [wide emitter](crate::wide), and so in its dialect.
    pub fn is_wide(&self) -> bool {
        self.lanes > NARROW
    }

    /// Limits a load or a store, which is not shared, to the lanes of a mask.
    pub fn limit_to(&mut self, access: Inst, mask: Value) {
        self.masks.insert(access, mask);
    }

    /// The instruction that makes a value.
    pub fn maker(&self, value: Value) -> Option<(Inst, InstructionData)> {
        let inst = self.function.dfg.value_def(value).inst()?;
        Some((inst, self.function.dfg.insts[inst]))
    }

    /// The base, offset and flags of the load that makes a value, if its memory does not change.
    pub fn source(&self, value: Value) -> Option<(Value, i32, MemFlagsData)> {
        let InstructionData::Load { opcode: Opcode::Load, arg, flags, offset } =
            self.maker(value)?.1
        else {
            return None;
        };
        let flags = self.function.dfg.mem_flags[flags];
        (flags.readonly() && !self.overwrites).then_some((arg, offset.into(), flags))
    }

    /// Divisions are hoisted like any arithmetic, so their divisors must be safe on their own.
    pub fn ins(&mut self) -> Inserter<'_> {
        Inserter(self)
    }

    fn insert(&mut self, data: InstructionData, ty: Type) -> Inst {
        let dfg = &self.function.dfg;
        let opcode = data.opcode();
        let outermost = if opcode.can_load() {
            let flags = data.memflags().map_or(MUTABLE, |flags| dfg.mem_flags[flags]);
            flags.readonly().then_some(if flags.can_move() { 0 } else { self.floor })
        } else if opcode.can_store() || opcode.is_call() || opcode.is_terminator() {
            None
        } else if opcode == Opcode::Vconst {
            // Loading it again before each pass is cheaper than keeping it across calls.
            Some(self.constants.unwrap_or(self.current.saturating_sub(1)))
        } else {
            Some(0)
        };
        let Some(outermost) = outermost else { return self.append(self.current, data, ty) };
        let key = Key::Inst(data, ty);
        if let Some(&inst) = self.made.get(&key) {
            return inst;
        }
        let level = self.deepest(data.arguments(&dfg.value_lists)).max(outermost);
        let inst = self.append(level, data, ty);
        self.remember(level, key, inst);
        inst
    }

    fn append(&mut self, level: usize, data: InstructionData, ty: Type) -> Inst {
        let inst = self.function.dfg.make_inst(data);
        self.function.dfg.make_inst_results(inst, ty);
        self.function.layout.append_inst(inst, self.scopes[level].block);
        for &result in self.function.dfg.inst_results(inst) {
            self.levels[result] = level;
        }
        inst
    }

    fn remember(&mut self, level: usize, key: Key, inst: Inst) {
        self.made.insert(key.clone(), inst);
        self.scopes[level].keys.push(key);
    }

    fn deepest(&self, values: &[Value]) -> usize {
        values.iter().map(|&value| self.levels[value]).max().unwrap_or(0)
    }

    /// How many loops a value is inside.
    pub fn level(&self, value: Value) -> usize {
        self.levels[value]
    }

    /// Shares and hoists a step that has effects but depends only on `tag` and `operands`.
    pub fn once(
        &mut self,
        tag: u32,
        operands: &[Value],
        step: impl FnOnce(&mut Self) -> Value,
    ) -> Value {
        let key = Key::Step(tag, operands.to_vec());
        if let Some(&inst) = self.made.get(&key) {
            return self.function.dfg.first_result(inst);
        }
        let level = self.deepest(operands).max(self.floor);
        let inner = std::mem::replace(&mut self.current, level);
        let result = step(self);
        self.current = inner;
        self.remember(level, key, self.function.dfg.value_def(result).unwrap_inst());
        result
    }

    /// Calls the function whose address is at `table + offset`.
    pub fn call(&mut self, signature: Signature, table: Value, offset: usize, args: &[Value]) {
        let signatures = &mut self.function.dfg.signatures;
        let known = signatures.iter().find(|(_, known)| **known == signature).map(|(id, _)| id);
        let signature = known.unwrap_or_else(|| signatures.push(signature));
        let callee = self.ins().load(I64, MUTABLE, table, offset as i32);
        self.ins().call_indirect(signature, callee, args);
    }

    /// Runs `rare`, out of line, where `condition` holds. It must define no value for later use.
    pub fn rarely(&mut self, condition: Value, rare: impl FnOnce(&mut Self)) {
        let (cold, next) = (self.new_block(), self.new_block());
        self.function.layout.set_cold(cold);
        self.ins().brif(condition, cold, &[], next, &[]);
        self.scopes[self.current].block = cold;
        rare(self);
        self.ins().jump(next, &[]);
        self.scopes[self.current].block = next;
    }

    fn new_block(&mut self) -> Block {
        let block = self.function.dfg.make_block();
        self.function.layout.append_block(block);
        block
    }

    fn add_param(&mut self, block: Block, like: Value) -> Value {
        let ty = self.ty(like);
        let param = self.function.dfg.append_block_param(block, ty);
        self.levels[param] = self.current;
        param
    }

    /// Opens a loop over `start..end`. `carried` holds values that one pass hands to the next:
    /// the body reads and replaces them.
    pub fn open(&mut self, start: Value, end: Value, step: Value, carried: &mut [Value]) -> Loop {
        if let [Some(first), Some(end), Some(step)] = [start, end, step].map(|v| self.as_int(v))
            && (1..=step).contains(&end.wrapping_sub(first))
        {
            return Loop { position: start, edges: None };
        }
        let header = self.new_block();
        self.scopes.push(Scope { block: header, keys: Vec::new() });
        self.current += 1;
        let position = self.add_param(header, start);
        let initial = carried.to_vec();
        carried.iter_mut().for_each(|value| *value = self.add_param(header, *value));
        Loop { position, edges: Some(Edges { header, start, end, step, initial }) }
    }

    /// Closes the innermost loop, and leaves the final values in `carried`.
    pub fn close(&mut self, open: Loop, carried: &mut [Value]) {
        let Some(Edges { header, start, end, step, initial }) = open.edges else { return };
        let exit = self.new_block();
        let next = self.ins().iadd(open.position, step);
        self.enter_or_leave(next, end, carried, header, exit);
        for key in self.scopes.pop().into_iter().flat_map(|scope| scope.keys) {
            self.made.remove(&key);
        }
        self.current -= 1;
        self.enter_or_leave(start, end, &initial, header, exit);
        self.scopes[self.current].block = exit;
        carried.iter_mut().for_each(|value| *value = self.add_param(exit, *value));
    }

    fn enter_or_leave(
        &mut self,
        at: Value,
        end: Value,
        with: &[Value],
        header: Block,
        exit: Block,
    ) {
        let args: Vec<BlockArg> = [at].iter().chain(with).map(|&value| value.into()).collect();
        if self.as_int(at).zip(self.as_int(end)).is_some_and(|(at, end)| at < end) {
            self.ins().jump(header, &args);
        } else {
            let more = self.ins().icmp(IntCC::SignedLessThan, at, end);
            self.ins().brif(more, header, &args, exit, &args[1..]);
        }
    }

    /// Opens a scope that runs if `count` is positive, and that no load is hoisted out of.
    pub fn open_guard(&mut self, count: Value, carried: &mut [Value]) -> Guard {
        let (zero, beyond, floor) = (self.int(0), self.int(i64::MAX), self.floor);
        let scope = self.open(zero, count, beyond, carried);
        self.floor = if scope.edges.is_some() { self.current } else { floor };
        Guard { scope, floor }
    }

    pub fn close_guard(&mut self, guard: Guard, carried: &mut [Value]) {
        self.floor = guard.floor;
        self.close(guard.scope, carried);
    }

    /// The last instruction so far in the current scope.
    pub fn mark(&self) -> Mark {
        let block = self.scopes[self.current].block;
        (block, self.function.layout.last_inst(block))
    }

    /// Interleaves the runs of instructions between marks, which must not depend on each other
    /// through memory. A processor looks too few instructions ahead to overlap long runs by itself.
    pub fn interleave(&mut self, marks: &[Mark]) {
        let block = self.scopes[self.current].block;
        let FunctionStencil { layout, dfg, .. } = &mut self.function.stencil;
        if marks.iter().any(|mark| mark.0 != block) {
            return;
        }
        let mut runs: Vec<Vec<Inst>> = vec![Vec::new(); marks.len() - 1];
        for (run, &(_, before)) in runs.iter_mut().zip(marks).rev() {
            while let Some(last) = layout.last_inst(block).filter(|&last| Some(last) != before) {
                layout.remove_inst(last);
                run.push(last);
            }
        }
        while runs.iter().any(|run| !run.is_empty()) {
            for run in &mut runs {
                // A run may share the values of those before it.
                let is_placed = |value: &Value| {
                    dfg.value_def(*value)
                        .inst()
                        .is_none_or(|inst| layout.inst_block(inst).is_some())
                };
                let is_ready = |&mut inst: &mut Inst| {
                    dfg.inst_args(inst).iter().chain(self.masks.get(&inst)).all(is_placed)
                };
                if let Some(inst) = run.pop_if(is_ready) {
                    layout.append_inst(inst, block);
                }
            }
        }
    }

    /// Says whether the loops that follow, which make no calls, get their vector constants here.
    pub fn keep_constants(&mut self, here: bool) {
        self.constants = here.then_some(self.current);
    }

    pub fn stack_slot(&mut self, bytes: usize) -> StackSlot {
        let slot = StackSlotData::new(StackSlotKind::ExplicitSlot, bytes as u32, 4);
        self.function.create_sized_stack_slot(slot)
    }

    pub fn ty(&self, value: Value) -> Type {
        self.function.dfg.value_type(value)
    }

    /// A constant with these bits, in each lane if `ty` is a vector.
    pub fn literal(&mut self, ty: Type, bits: u64) -> Value {
        match ty {
            F32 => self.ins().f32const(Ieee32::with_bits(bits as u32)),
            F64 => self.ins().f64const(Ieee64::with_bits(bits)),
            _ if ty.is_vector() => self.by_lanes(ty, |_| bits),
            _ => self.ins().iconst(ty, bits as i64),
        }
    }

    /// A constant vector, from the bits of each lane.
    pub fn by_lanes(&mut self, ty: Type, bits: impl Fn(i64) -> u64) -> Value {
        let bytes = ty.lane_type().bytes() as usize;
        let lanes = (0..ty.lane_count().into()).map(|lane| bits(lane).to_le_bytes());
        let data: Vec<u8> = lanes.flat_map(|lane| lane.into_iter().take(bytes)).collect();
        let constant = self.function.dfg.constants.insert(data.into());
        self.ins().vconst(ty, constant)
    }

    /// Rearranges the bytes of two vectors of bytes.
    pub fn shuffle(&mut self, a: Value, b: Value, bytes: [u8; 16]) -> Value {
        let mask = self.function.dfg.immediates.push(ConstantData::from(&bytes[..]));
        self.ins().shuffle(a, b, mask)
    }

    /// Whether a value is a constant vector with no bit set.
    pub fn is_blank(&self, value: Value) -> bool {
        matches!(self.maker(value), Some((_, InstructionData::UnaryConst { constant_handle, .. }))
            if self.function.dfg.constants.get(constant_handle).iter().all(|&byte| byte == 0))
    }

    /// The bits of a scalar constant.
    pub fn as_bits(&self, value: Value) -> Option<u64> {
        match self.function.dfg.insts[self.function.dfg.value_def(value).inst()?] {
            InstructionData::UnaryImm { opcode: Opcode::Iconst, imm } => Some(imm.bits() as u64),
            InstructionData::UnaryIeee32 { imm, .. } => Some(imm.bits().into()),
            InstructionData::UnaryIeee64 { imm, .. } => Some(imm.bits()),
            _ => None,
        }
    }
}

/// Arithmetic on positions and addresses, which are i64, with constants folded.
impl Builder {
    pub fn int(&mut self, value: i64) -> Value {
        self.ins().iconst(I64, value)
    }

    pub fn as_int(&self, value: Value) -> Option<i64> {
        self.as_bits(value).map(|bits| bits as i64)
    }

    pub fn add(&mut self, a: Value, b: Value) -> Value {
        match (self.as_int(a), self.as_int(b)) {
            (Some(a), Some(b)) => self.int(a.wrapping_add(b)),
            (Some(0), _) => b,
            (_, Some(0)) => a,
            _ => self.ins().iadd(a, b),
        }
    }

    pub fn plus(&mut self, a: Value, b: i64) -> Value {
        let b = self.int(b);
        self.add(a, b)
    }

    pub fn sub(&mut self, a: Value, b: Value) -> Value {
        match self.as_int(b) {
            Some(b) => self.plus(a, b.wrapping_neg()),
            None if a == b => self.int(0),
            None => self.ins().isub(a, b),
        }
    }

    pub fn mul(&mut self, a: Value, b: Value) -> Value {
        match (self.as_int(a), self.as_int(b)) {
            (Some(a), _) => self.times(b, a),
            (_, Some(b)) => self.times(a, b),
            _ => self.ins().imul(a, b),
        }
    }

    pub fn times(&mut self, a: Value, b: i64) -> Value {
        match (self.as_int(a), b) {
            (Some(a), _) => self.int(a.wrapping_mul(b)),
            (_, 0) => self.int(0),
            (_, 1) => a,
            _ if b.count_ones() == 1 => self.ins().ishl_imm_u(a, i64::from(b.trailing_zeros())),
            _ => self.ins().imul_imm_s(a, b),
        }
    }

    pub fn min(&mut self, a: Value, b: Value) -> Value {
        match (self.as_int(a), self.as_int(b)) {
            (Some(a), Some(b)) => self.int(a.min(b)),
            _ => self.ins().smin(a, b),
        }
    }

    /// Sums outermost first, so that partial sums are hoisted.
    pub fn sum(&mut self, mut terms: Vec<Value>) -> Value {
        terms.sort_by_key(|&term| self.level(term));
        let zero = self.int(0);
        terms.into_iter().fold(zero, |sum, term| self.add(sum, term))
    }

    /// Divides, rounding down, where a divisor below 1 counts as 1.
    pub fn floor_div(&mut self, a: Value, b: Value, nonnegative: bool) -> Value {
        let divisor = self.as_int(b).map(|b| b.max(1));
        match (self.as_int(a), divisor) {
            (Some(a), Some(b)) => return self.int(a.div_euclid(b)),
            (_, Some(b)) if b.count_ones() == 1 => {
                return self.ins().sshr_imm_u(a, i64::from(b.trailing_zeros()));
            }
            _ => {}
        }
        // A negative dividend is complemented before and after.
        let sign = (!nonnegative).then(|| self.ins().sshr_imm_u(a, 63));
        let a = sign.map_or(a, |sign| self.ins().bxor(a, sign));
        let quotient = if let Some(b) = divisor {
            // The reciprocal, rounded up, is exact for dividends below 2^63.
            let shift = b.ilog2();
            let reciprocal = self.int(((1u128 << (64 + shift)) / b as u128 + 1) as i64);
            let high = self.ins().umulhi(a, reciprocal);
            self.ins().ushr_imm_u(high, i64::from(shift))
        } else {
            let b = self.at_least_one(b);
            self.ins().udiv(a, b)
        };
        sign.map_or(quotient, |sign| self.ins().bxor(quotient, sign))
    }

    pub fn at_least_one(&mut self, a: Value) -> Value {
        let one = self.int(1);
        match self.as_int(a) {
            Some(a) => self.int(a.max(1)),
            None => self.ins().smax(a, one),
        }
    }
}
