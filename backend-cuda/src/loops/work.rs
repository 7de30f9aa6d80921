//! One thread's work on one group of lanes: vector loads, the body for each lane, vector stores.

use cranelift_entity::EntitySet;
use tenfuse_ir::kernel::{Expr, Kernel, Reg, Store};

use super::lanes::Lanes;
use crate::code::{Code, Scope, from_memory, memory_type, put, to_memory};

/// What to do at each point.
#[derive(Default)]
pub(super) struct Work<'a> {
    /// Instructions to compute, besides those that the stores need.
    pub results: Vec<Reg>,
    pub stores: Vec<&'a Store>,
    /// Instructions whose values are in the array that [`kept`] names.
    pub reused: Vec<Reg>,
    /// Statements that use the results, for each lane.
    pub statements: Vec<String>,
    /// A condition on the stores.
    pub guard: Option<&'a str>,
}

/// Where a thread keeps an instruction's value at the current point, between passes.
pub(super) fn kept(reg: Reg, lanes: &Lanes) -> String {
    format!("{reg}_kept[trip][{}]", if lanes.width == 1 { "0" } else { "lane" })
}

impl Work<'_> {
    /// The instructions that it reaches, in order. It looks no further than those that are `known`.
    pub fn reach(&self, kernel: &Kernel, known: impl Fn(Reg) -> bool) -> Vec<Reg> {
        let mut wanted = EntitySet::new();
        wanted.extend(self.results.iter().copied());
        for store in &self.stores {
            wanted.insert(store.value);
            wanted.extend(Expr::Index(store.index.clone()).operands());
        }
        for (reg, inst) in kernel.body.iter().rev() {
            if wanted.contains(reg) && !known(reg) {
                wanted.extend(inst.expr.operands());
            }
        }
        kernel.body.keys().filter(|&reg| wanted.contains(reg)).collect()
    }

    /// Writes it, in a block where `scope` has the positions of the first lane.
    pub fn write(&self, code: &mut Code, mut scope: Scope, lanes: &Lanes) {
        let (kernel, width) = (code.kernel, lanes.width);
        let mut regs = self.reach(kernel, |reg| scope.has(reg) || self.reused.contains(&reg));
        regs.retain(|&reg| !scope.has(reg));
        if width == 1 {
            self.point(code, &mut scope, lanes, &regs);
            return self.write_stores(code, |code, _, store| scope.store(code, store));
        }

        let (axis, dependences) = (kernel.axes.len() - 1, kernel.dependences());
        for &reg in &regs {
            if dependences[reg].axes >> axis & 1 == 0 {
                scope.compute(code, reg);
            } else if lanes.loads.contains(&reg) && !self.reused.contains(&reg) {
                load(code, &mut scope, reg, width);
            }
        }
        for (at, store) in self.stores.iter().enumerate() {
            let element = memory_type(kernel.buffers[store.buffer].dtype);
            put!(code, "tf_vector<{element}, {width}> out{at};");
        }
        put!(code, "#pragma unroll\nfor (int lane = 0; lane < {width}; ++lane) {{");
        let mut inner = scope.clone();
        inner.positions[axis] = format!("({} + lane)", scope.positions[axis]);
        self.point(code, &mut inner, lanes, &regs);
        for (at, store) in self.stores.iter().enumerate() {
            let value = to_memory(kernel.buffers[store.buffer].dtype, &store.value.to_string());
            put!(code, "out{at}.lane[lane] = {value};");
        }
        code.line("}");
        self.write_stores(code, |code, at, store| {
            put!(
                code,
                "tf_store(&b{}[{}], out{at});",
                store.buffer,
                scope.index(code, &store.index)
            );
        });
    }

    fn write_stores(&self, code: &mut Code, mut write: impl FnMut(&mut Code, usize, &Store)) {
        let guard = self.guard.filter(|_| !self.stores.is_empty());
        guard.inspect(|guard| put!(code, "if ({guard}) {{"));
        self.stores.iter().enumerate().for_each(|(at, store)| write(code, at, store));
        guard.inspect(|_| code.line("}"));
    }

    fn point(&self, code: &mut Code, scope: &mut Scope, lanes: &Lanes, regs: &[Reg]) {
        for &reg in regs {
            match code.kernel.body[reg].expr {
                _ if self.reused.contains(&reg) => scope.bind(code, reg, &kept(reg, lanes)),
                Expr::Anchor => scope.bind(code, reg, "sums[lane]"),
                Expr::Load { buffer, .. } if lanes.loads.contains(&reg) => {
                    let dtype = code.kernel.buffers[buffer].dtype;
                    scope.bind(code, reg, &from_memory(dtype, &format!("{reg}_all.lane[lane]")));
                }
                _ => scope.compute(code, reg),
            }
        }
        self.statements.iter().for_each(|statement| code.line(statement));
    }
}

/// Declares the vector that holds a load's value for every lane.
fn load(code: &mut Code, scope: &mut Scope, reg: Reg, width: usize) {
    let kernel = code.kernel;
    let Expr::Load { buffer, index, when } = &kernel.body[reg].expr else { return };
    let mut vector = format!("tf_load<{width}>(&b{buffer}[{}])", scope.index(code, index));
    if let Some(when) = when {
        let element = memory_type(kernel.buffers[*buffer].dtype);
        vector = format!("{when} ? {vector} : tf_vector<{element}, {width}>{{}}");
    }
    put!(code, "const auto {reg}_all = {vector};");
}
