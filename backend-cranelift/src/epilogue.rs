//! Finding the part of an epilogue that a contraction routine applies in registers.
//!
//! Kernels here have the axes (batch, row, column).

use tenfuse_ir::kernel::{Expr, Kernel, Reg};
use tenfuse_ir::{BinaryOp, DType, Size};
use tenfuse_runtime_cpu::{EpiloguePlan, RowsPlan};

/// Follows the anchor's result through a bias, a residual and a clamp, as far as it has one user.
/// Returns those steps, and the kernel that takes their result as its anchor, unless all that
/// remains is a plain store.
pub fn split(mut kernel: Kernel) -> (EpiloguePlan, Option<Kernel>) {
    let mut plan = EpiloguePlan::default();
    let anchors = kernel.body.keys().filter(|&reg| kernel.body[reg].expr == Expr::Anchor);
    let [mut value] = anchors.collect::<Vec<_>>()[..] else {
        return (plan, Some(kernel));
    };
    if kernel.body[value].dtype != DType::F32 {
        plan.touched = touched(&kernel, &[]);
        return (plan, Some(kernel));
    }
    let mut absorbed = Vec::new();
    while let Some(user) = only_user(&kernel, value) {
        let Expr::Binary(op, a, b) = kernel.body[user].expr else { break };
        let other = if a == value { b } else { a };
        if !absorb(&mut plan, &kernel, op, other) {
            break;
        }
        absorbed.push(other);
        value = user;
    }
    let checks = kernel.body.values().any(|inst| matches!(inst.expr, Expr::Check { .. }));
    if let [store] = &kernel.stores[..]
        && store.value == value
        && !checks
    {
        plan.store = rows(&kernel, store.buffer, &store.index);
        if plan.store.is_none() && !kernel.in_place {
            plan.store = lines(&kernel, store.buffer, &store.index, [2, 1]);
            plan.transposed = plan.store.as_ref().map(|_| kernel.axes[1].extent.clone());
        }
    }
    kernel.body[value].expr = Expr::Anchor;
    if plan.store.is_some() {
        return (plan, None);
    }
    plan.touched = touched(&kernel, &absorbed);
    (plan, Some(kernel))
}

/// The rows that a kernel stores, and those that it loads other than into `absorbed`.
fn touched(kernel: &Kernel, absorbed: &[Reg]) -> Vec<RowsPlan> {
    let loads = kernel.body.iter().filter_map(|(reg, inst)| match &inst.expr {
        Expr::Load { buffer, index, .. } if !absorbed.contains(&reg) => Some((*buffer, index)),
        _ => None,
    });
    let accesses = kernel.stores.iter().map(|store| (store.buffer, &store.index)).chain(loads);
    let by_rows = accesses.filter_map(|(buffer, index)| rows(kernel, buffer, index));
    by_rows.filter(|rows| rows.row_stride != 0).collect()
}

fn only_user(kernel: &Kernel, value: Reg) -> Option<Reg> {
    let mut users = kernel.body.iter().flat_map(|(user, inst)| {
        inst.expr.operands().into_iter().filter(move |&reg| reg == value).map(move |_| user)
    });
    let stored = kernel.stores.iter().any(|store| store.value == value);
    users.next().filter(|_| !stored && users.next().is_none())
}

/// Adds a step to the plan, if the routines can do it after those already there.
fn absorb(plan: &mut EpiloguePlan, kernel: &Kernel, op: BinaryOp, other: Reg) -> bool {
    match (op, &kernel.body[other].expr) {
        (BinaryOp::Add, Expr::Load { buffer, index, when: None }) if plan.clamp.is_none() => {
            let Some(rows) = rows(kernel, *buffer, index) else { return false };
            let by_column = rows.batch_stride == 0 && rows.row_stride == 0;
            match (&plan.bias, &plan.residual) {
                (None, None) if by_column => plan.bias = Some(rows),
                (_, None) => plan.residual = Some(rows),
                _ => return false,
            }
        }
        (BinaryOp::Max | BinaryOp::Min, Expr::Const(bound)) if !bound.to_f64().is_nan() => {
            let bound = bound.to_f64() as f32;
            let (low, high) = plan.clamp.unwrap_or((f32::NEG_INFINITY, f32::INFINITY));
            plan.clamp = Some(match op {
                BinaryOp::Max => (low.max(bound), high.max(bound)),
                _ => (low.min(bound), high.min(bound)),
            });
        }
        _ => return false,
    }
    true
}

/// Describes an access to f32 with adjacent columns and evenly spaced rows and batches.
fn rows(kernel: &Kernel, buffer: usize, index: &Size) -> Option<RowsPlan> {
    lines(kernel, buffer, index, [1, 2])
}

/// The same, where the axis `across` stands for the rows and `along` for the columns.
fn lines(
    kernel: &Kernel,
    buffer: usize,
    index: &Size,
    [across, along]: [u32; 2],
) -> Option<RowsPlan> {
    let adjacent = kernel.axes[along as usize].extent == 1 || index.stride(along)? == 1;
    let (batch_stride, row_stride) = (index.stride(0)?, index.stride(across)?);
    let offset = index.at_start();
    let plain = kernel.buffers[buffer].dtype == DType::F32
        && adjacent
        && !offset.any(&mut |atom| atom.is_position());
    plain.then_some(RowsPlan { buffer, offset, batch_stride, row_stride })
}
