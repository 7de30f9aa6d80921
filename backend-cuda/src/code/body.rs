//! A kernel's scalar body and its stores, at one point of the domain.

use cranelift_entity::EntitySet;
use tenfuse_ir::kernel::{Expr, Kernel, Reg, Store, StoreMode};
use tenfuse_ir::{Atom, BinaryOp, DType, ReduceOp, Size, unlisted};

use super::scalar::{binary, cast, compare, from_memory, literal, to_memory, unary, value_type};
use super::{Code, Parameter, put};

const ATOMICS: &str = include_str!("atomics.cu");
const POWER: &str = include_str!("power.cu");

/// What a C block knows: where it is in the domain, and which instructions have variables.
/// A nested block works on a clone.
#[derive(Clone)]
pub(crate) struct Scope {
    /// An index for each axis. Those that nothing in the block uses may be undeclared.
    pub positions: Vec<String>,
    declared: EntitySet<Reg>,
}

impl Scope {
    /// A scope in which the positions are `x0`, `x1` and so on.
    pub fn new(kernel: &Kernel) -> Self {
        let positions = (0..kernel.axes.len()).map(|axis| format!("x{axis}")).collect();
        Self { positions, declared: EntitySet::new() }
    }

    /// Whether an instruction has a variable.
    pub fn has(&self, reg: Reg) -> bool {
        self.declared.contains(reg)
    }

    /// Declares an instruction's variable, with a value that the caller worked out. This is how
    /// [`Expr::Anchor`] and [`Expr::Reduce`] get theirs.
    pub fn bind(&mut self, code: &mut Code, reg: Reg, value: &str) {
        put!(code, "const {} {reg} = {value};", value_type(code.kernel.body[reg].dtype));
        self.declared.insert(reg);
    }

    /// Declares an instruction's variable, after those of its operands, unless it has one.
    pub fn compute(&mut self, code: &mut Code, reg: Reg) {
        if !self.has(reg) {
            for operand in code.kernel.body[reg].expr.operands() {
                self.compute(code, operand);
            }
            let value = self.expression(code, reg);
            self.bind(code, reg, &value);
        }
    }

    /// An index expression, after the checks that it uses.
    pub fn index(&mut self, code: &mut Code, index: &Size) -> String {
        index.visit(&mut |atom| {
            if let Atom::Checked { reg, .. } = atom {
                self.compute(code, Reg::from_u32(*reg));
            }
        });
        code.index(index, &self.positions)
    }

    /// Computes a store's value and writes it.
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn store(&mut self, code: &mut Code, store: &Store) {
        self.compute(code, store.value);
        let (index, value) = (self.index(code, &store.index), store.value.to_string());
        let (buffer, dtype) = (store.buffer, code.kernel.buffers[store.buffer].dtype);
        match store.mode {
            StoreMode::Unique | StoreMode::Replace => {
                put!(code, "b{buffer}[{index}] = {};", to_memory(dtype, &value));
            }
            StoreMode::Combine(op) => {
                code.require(ATOMICS);
                combine(code, op, dtype, &format!("&b{buffer}[{index}]"), &value);
            }
            other => unlisted(other),
        }
    }

    #[deny(clippy::wildcard_enum_match_arm)]
    fn expression(&self, code: &mut Code, reg: Reg) -> String {
        let kernel = code.kernel;
        let (dtype, at) = (kernel.body[reg].dtype, &self.positions);
        let guarded = |when: &Option<Reg>, value: String| match when {
            Some(when) => format!("{when} ? {value} : 0"),
            None => value,
        };
        match &kernel.body[reg].expr {
            Expr::Const(value) => literal(*value),
            Expr::Index(index) => code.index(index, at),
            Expr::Within { index, extent } => {
                let (index, limit) = (code.factor(index, at), code.factor(extent, at));
                if extent.is_nonnegative() {
                    format!("({0}){index} < ({0}){limit}", code.unsigned())
                } else {
                    format!("0 <= {index} && {index} < {limit}")
                }
            }
            Expr::Load { buffer, index, when } => {
                let element = format!("b{buffer}[{}]", code.index(index, at));
                guarded(when, from_memory(kernel.buffers[*buffer].dtype, &element))
            }
            Expr::Check { index, extent, when } => {
                code.declare(Parameter::Fault, "u64* fault".into());
                code.declare(Parameter::Alarm, "u64* alarm".into());
                code.declare(Parameter::Tag, "i64 tag".into());
                let (extent, check) = (code.index(extent, at), reg.as_u32());
                guarded(when, format!("tf_check({index}, {extent}, fault, alarm, tag, {check})"))
            }
            Expr::Unary(op, a) => unary(*op, dtype, &a.to_string()),
            Expr::Binary(BinaryOp::Mul, a, b) if dtype.is_float() && must_round(kernel, reg) => {
                format!("__{}mul_rn({a}, {b})", if dtype == DType::F64 { 'd' } else { 'f' })
            }
            Expr::Binary(BinaryOp::Pow, a, b) if dtype.is_float() => {
                code.require(POWER);
                format!("tf_power({a}, {b})")
            }
            Expr::Binary(op, a, b) => binary(*op, dtype, &a.to_string(), &b.to_string()),
            Expr::Compare(op, a, b) => compare(*op, &a.to_string(), &b.to_string()),
            Expr::Select(condition, a, b) => format!("{condition} ? {a} : {b}"),
            Expr::Cast(a) => cast(kernel.body[*a].dtype, dtype, &a.to_string()),
            Expr::Narrow(half, a) => from_memory(*half, &to_memory(*half, &a.to_string())),
            Expr::Reduce(..) | Expr::Anchor => unreachable!("the schedule binds {reg} first"),
            other => unlisted(other),
        }
    }
}

impl Code<'_> {
    /// Writes, as a block of its own, the whole body and the stores of a kernel with an anchor, at
    /// the point that `positions` gives. They are integer expressions, one for each axis, and
    /// `anchor` is the contraction's result there. None may mention an `x0` or an `r0`.
    pub fn epilogue(&mut self, positions: &[String], anchor: &str) {
        let (kernel, mut scope) = (self.kernel, Scope::new(self.kernel));
        self.line("{");
        for (name, position) in scope.positions.iter().zip(positions) {
            put!(self, "const {} {name} = {position};", self.int());
        }
        for (reg, inst) in kernel.body.iter() {
            match inst.expr {
                Expr::Anchor => scope.bind(self, reg, anchor),
                _ => scope.compute(self, reg),
            }
        }
        kernel.stores.iter().for_each(|store| scope.store(self, store));
        self.line("}");
    }
}

/// Whether a product must not fuse into an addition. If it were fused for one user and rounded for
/// another it would have two values, and `exp(x * scale - max(x * scale))` could overflow. The
/// other user may be out of sight, in another kernel that computes the product too, so no product
/// ever fuses into a subtraction. Nor does one that may decide a count.
fn must_round(kernel: &Kernel, reg: Reg) -> bool {
    let mut users = kernel.body.values().filter(|inst| inst.expr.operands().contains(&reg));
    let subtracts =
        users.next().is_some_and(|user| matches!(user.expr, Expr::Binary(BinaryOp::Sub, ..)));
    subtracts || users.next().is_some() || kernel.scales_integer(reg)
}

/// Combines `value` into the element at `address`, atomically.
fn combine(code: &mut Code, op: ReduceOp, dtype: DType, address: &str, value: &str) {
    let is_word = dtype.is_integer() && dtype.bytes() >= 4;
    match op {
        ReduceOp::Sum if dtype == DType::I64 => {
            put!(code, "atomicAdd((u64*){address}, (u64){value});");
        }
        ReduceOp::Sum if is_word || dtype == DType::F64 => {
            put!(code, "atomicAdd({address}, {value});");
        }
        ReduceOp::Sum if dtype == DType::F32 => put!(code, "tf_atomic_add({address}, {value});"),
        ReduceOp::Max if is_word => put!(code, "atomicMax({address}, {value});"),
        ReduceOp::Min if is_word => put!(code, "atomicMin({address}, {value});"),
        _ => {
            let combined = binary(op.binary(), dtype.computed(), &from_memory(dtype, "old"), value);
            let (element, new) = (super::memory_type(dtype), to_memory(dtype, &combined));
            put!(
                code,
                "tf_update({address}, [=]({element} old) -> {element} {{ return {new}; }});"
            );
        }
    }
}
