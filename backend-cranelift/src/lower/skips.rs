//! Passing over the points of a reduction that a condition leaves out, as padding does.

use cranelift_codegen::ir::types::I64;
use cranelift_codegen::ir::{InstBuilder, Value};
use tenfuse_ir::kernel::{Expr, Reg};
use tenfuse_ir::{BinaryOp, DType, ReduceOp, UnaryOp};

use super::Lowering;
use super::builder::Guard;
use super::sweep::Task;

/// The most parts of a condition that are looked at. Parts may share operands, and so be very many.
const MOST_CONDITIONS: usize = 16;

/// A bool that is the same in every lane, and the value of it with which a point adds nothing.
#[derive(Clone, Copy, PartialEq)]
pub struct Skip {
    condition: Reg,
    when: bool,
    /// The innermost axis that it changes along.
    axis: usize,
}

impl Lowering<'_> {
    /// The conditions under which none of the tasks has an effect. A check is then not made either.
    pub fn skips_of(&self, tasks: &[Task]) -> Vec<Skip> {
        let each = tasks.iter().filter_map(|&task| match task {
            Task::Total(op, reg) => Some(self.discarding(op, reg)),
            Task::Compute(_) => None,
            _ => Some(Vec::new()),
        });
        let common = each.reduce(|a, b| a.into_iter().filter(|skip| b.contains(skip)).collect());
        common.unwrap_or_default()
    }

    /// The conditions that make a value the identity of a reduction.
    fn discarding(&self, op: ReduceOp, reg: Reg) -> Vec<Skip> {
        let body = &self.kernel.body;
        let Expr::Select(condition, then, otherwise) = body[reg].expr else { return Vec::new() };
        let is_identity = |reg: Reg| body[reg].expr == Expr::Const(op.identity(body[reg].dtype));
        let Some(when) = [true, false]
            .into_iter()
            .find(|&when| is_identity(if when { then } else { otherwise }))
        else {
            return Vec::new();
        };
        let (mut pending, mut skips) =
            (vec![condition], self.discarding(op, if when { otherwise } else { then }));
        for _ in 0..MOST_CONDITIONS {
            let Some(condition) = pending.pop() else { break };
            let axes = self.schedule.dependences[condition].axes & self.kernel.reduced_axes();
            match body[condition].expr {
                Expr::Binary(op, a, b) if op == if when { BinaryOp::Or } else { BinaryOp::And } => {
                    pending.extend([a, b]);
                }
                _ if self.schedule.varies[condition] || axes == 0 => {}
                _ => skips.push(Skip { condition, when, axis: axes.ilog2() as usize }),
            }
        }
        skips
    }

    /// Opens a scope that runs unless the current position along an axis is passed over.
    pub fn unless_skipped(&mut self, axis: usize, carried: &mut [Value]) -> Option<Guard> {
        let here: Vec<Skip> = self.skips.iter().copied().filter(|skip| skip.axis == axis).collect();
        let mut counts = None;
        for Skip { condition, when, .. } in here {
            self.start_point(1, 0);
            let holds = self.value(condition);
            let holds = self.b.lane(holds, DType::Bool, 0);
            let kept = if when { self.b.unary(UnaryOp::Not, DType::Bool, holds) } else { holds };
            counts = self.b.both(counts, Some(kept));
        }
        let times = self.b.ins().uextend(I64, counts?);
        Some(self.b.open_guard(times, carried))
    }
}
