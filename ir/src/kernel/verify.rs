//! The invariants that back ends may rely on.

use super::{Access, Anchor, Dependence, Expr, Inst, Kernel, Reg, StoreMode};
use crate::{Atom, DType, Result, Size, ensure};

impl Kernel {
    /// Checks that the kernel is well formed. It cannot check that indices are in bounds.
    pub fn verify(&self) -> Result<()> {
        self.verify_domain()?;
        let mut stray = None;
        self.clone().map_sizes(&mut |size| {
            if size.any(&mut |atom| !self.defines(atom)) {
                stray = Some(size.clone());
            }
            size.clone()
        });
        ensure!(stray.is_none(), Internal, "{stray:?} uses what the kernel does not define");
        for (reg, inst) in self.body.iter() {
            let ordered = inst.expr.operands().iter().all(|&operand| operand < reg);
            ensure!(ordered, Internal, "{reg} comes before an operand");
            ensure!(self.is_well_typed(inst), Internal, "{reg} = {} is ill-typed", inst.expr);
        }
        let (regs, reduced) = (self.dependences(), self.reduced_axes());
        for store in &self.stores {
            let (buffer, value) = (store.buffer, store.value);
            let typed =
                self.body.get(value).is_some_and(|v| self.holds(buffer, Access::Write, v.dtype));
            ensure!(typed, Internal, "{value} cannot be stored to b{buffer}");
            let once_per_row = Dependence::of_index(&store.index, &regs).axes & reduced == 0;
            let defined = !once_per_row || regs[value].axes & reduced == 0;
            ensure!(defined, Internal, "{value} varies within a row but is stored once");
            let alone = store.mode == StoreMode::Unique || (reduced == 0 && self.anchor.is_none());
            ensure!(alone, Internal, "a scatter shares a kernel with a reduction");
        }
        Ok(())
    }

    fn verify_domain(&self) -> Result<()> {
        let rank = self.axes.len();
        ensure!(rank <= Self::MOST_AXES, Internal, "the kernel has {rank} axes");
        let sorted = self.axes.is_sorted_by_key(|axis| axis.reduced);
        ensure!(sorted, Internal, "a parallel axis follows a reduced one");
        let Some(anchor) = &self.anchor else { return Ok(()) };
        let strided = |index: &Size| (0..rank as u32).all(|a| index.stride(a).is_some());
        let has_no_epilogue =
            || self.body.len() == 1 && matches!(&self.stores[..], [only] if strided(&only.index));
        let fits = match anchor {
            Anchor::MatMul(_) => rank >= 2,
            Anchor::Conv(_) => rank == 4,
            Anchor::Attention(_) | Anchor::AttentionGradient(_) => rank >= 2 && has_no_epilogue(),
            Anchor::Scan(_) | Anchor::Sort(_) => rank == 3 && has_no_epilogue(),
        };
        let operands = anchor.operands().into_iter().all(|operand| {
            let buffer = self.buffers.get(operand.buffer);
            operand.strides.len() == rank && buffer.is_some_and(|b| b.access != Access::Write)
        });
        ensure!(fits && operands && self.reduced_axes() == 0, Internal, "malformed {anchor}");
        Ok(())
    }

    fn defines(&self, atom: &Atom) -> bool {
        match atom {
            Atom::Symbol(_) | Atom::Broadcast(_) | Atom::Overflow => false,
            Atom::Param { index, .. } => (*index as usize) < self.params,
            Atom::Axis { index, extent } => {
                self.axes.get(*index as usize).is_some_and(|axis| axis.extent == *extent)
            }
            Atom::Checked { reg, .. } => {
                let inst = self.body.get(Reg::from_u32(*reg));
                inst.is_some_and(|inst| matches!(inst.expr, Expr::Check { .. }))
            }
            Atom::Div(..) | Atom::Mod(..) | Atom::Min(..) | Atom::Max(..) => true,
        }
    }

    fn holds(&self, buffer: usize, access: Access, dtype: DType) -> bool {
        self.buffers.get(buffer).is_some_and(|b| b.access == access && b.dtype.computed() == dtype)
    }

    fn is_well_typed(&self, inst: &Inst) -> bool {
        let dtype = inst.dtype;
        let of = |reg: Reg| self.body[reg].dtype;
        let condition = |when: Option<Reg>| when.is_none_or(|reg| of(reg) == DType::Bool);
        !dtype.is_half()
            && match inst.expr {
                Expr::Const(value) => value.dtype() == dtype,
                Expr::Index(_) => dtype == DType::I64,
                Expr::Within { .. } => dtype == DType::Bool,
                Expr::Load { buffer, when, .. } => {
                    self.holds(buffer, Access::Read, dtype) && condition(when)
                }
                Expr::Check { index, when, .. } => {
                    dtype == DType::I64 && of(index) == dtype && condition(when)
                }
                Expr::Unary(op, a) => op.accepts(dtype) && of(a) == dtype,
                Expr::Binary(op, a, b) => op.accepts(dtype) && of(a) == dtype && of(b) == dtype,
                Expr::Compare(_, a, b) => dtype == DType::Bool && of(a) == of(b),
                Expr::Select(c, a, b) => condition(Some(c)) && of(a) == dtype && of(b) == dtype,
                Expr::Cast(a) => of(a) != dtype,
                Expr::Narrow(half, a) => half.is_half() && dtype == DType::F32 && of(a) == dtype,
                Expr::Reduce(op, a) => {
                    op.binary().accepts(dtype) && of(a) == dtype && self.reduced_axes() != 0
                }
                Expr::Anchor => self.anchor.as_ref().is_some_and(|anchor| {
                    let of = self.buffers[anchor.operands()[0].buffer].dtype;
                    match anchor {
                        Anchor::Scan(scan) => {
                            dtype == of.computed() && scan.op.binary().accepts(of)
                        }
                        Anchor::Sort(_) => dtype == DType::I64,
                        _ => dtype == if of.bytes() == 1 { DType::I32 } else { of.computed() },
                    }
                }),
            }
    }
}
