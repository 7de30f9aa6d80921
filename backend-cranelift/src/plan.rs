//! How each kernel is launched, and what is left to generate for it.

use tenfuse_ir::kernel::{Access, Anchor, Attention, Coding, Kernel, Operand};
use tenfuse_ir::{DType, Result, Size, ensure, unlisted};
use tenfuse_runtime_cpu::{AttentionPlan, Plan};

use crate::epilogue;
use crate::regroup::regroup;
use crate::schedule::Schedule;
use crate::transpose::transposition;

/// Plans a launch. The schedule is that of the function which the plan calls, if it calls one.
pub fn plan(kernel: &Kernel) -> Result<(Plan, Option<Schedule>)> {
    kernel.verify()?;
    let (plan, schedule) = choose(kernel)?;
    // Merging axes multiplies their extents.
    if let Some(Schedule { kernel, .. }) = &schedule {
        let indices = kernel.body.values().flat_map(|inst| inst.expr.sizes());
        let sizes = indices.chain(kernel.stores.iter().map(|store| &store.index));
        let mut sizes = sizes.chain(kernel.axes.iter().map(|axis| &axis.extent));
        ensure!(!sizes.any(Size::overflowed), Model, "a tensor has more than 2^63 elements");
    }
    Ok((plan, schedule))
}

#[deny(clippy::wildcard_enum_match_arm)]
fn choose(kernel: &Kernel) -> Result<(Plan, Option<Schedule>)> {
    let Some(anchor) = &kernel.anchor else {
        if let Some(plan) = transposition(kernel) {
            return Ok((Plan::Transpose(Box::new(plan)), None));
        }
        let schedule = Schedule::of_loops(kernel);
        return Ok((Plan::Loops(schedule.loops_plan()), Some(schedule)));
    };
    let buffer = |operand: &Operand| kernel.buffers[operand.buffer];
    let single = |operand: &Operand| {
        buffer(operand).dtype == DType::F32 || buffer(operand).access == Access::Packed
    };
    let is_integer = matches!(anchor, Anchor::MatMul(matmul)
        if matches!(matmul.coding.as_deref(), Some(Coding::Integers { .. })))
        || matches!(anchor, Anchor::Conv(conv) if conv.coding.is_some());
    let doubles = matches!(anchor, Anchor::MatMul(matmul) if matmul.coding.is_none())
        && anchor.operands().into_iter().all(|operand| buffer(operand).dtype == DType::F64);
    let claimed = is_integer || doubles || anchor.operands().into_iter().all(single);
    ensure!(claimed, Internal, "the cpu target has no {} for these types", anchor.name());

    let domain: Vec<Size> = kernel.axes.iter().map(|axis| axis.extent.clone()).collect();
    let last = domain.len() - 1;
    // The routines index a result by batch, row and column.
    let split = |first_row: usize| {
        let groups = [(0..first_row).collect(), (first_row..last).collect(), vec![last]];
        let (plan, rest) = epilogue::split(regroup(kernel, &groups));
        (plan, rest.map(Schedule::of_tile))
    };
    let attention = |anchor: &Attention, domain: Vec<Size>| -> Result<_> {
        let store = &kernel.stores[0];
        let strides = (0..=last as u32).filter_map(|axis| store.index.stride(axis)).collect();
        let out = Operand::new(store.buffer, store.index.at_start(), strides);
        ensure!(single(&out), Internal, "the cpu target stores attention only as f32");
        Ok(Box::new(AttentionPlan { domain, anchor: anchor.clone(), out }))
    };
    Ok(match anchor {
        Anchor::MatMul(matmul) => {
            let (epilogue, schedule) = split(last - 1);
            let packed = buffer(&matmul.b).access == Access::Packed;
            (Plan::MatMul { domain, anchor: matmul.clone(), packed, doubles, epilogue }, schedule)
        }
        Anchor::Conv(conv) => {
            // A transposing store alone can tell one image's rows from the next's.
            let in_planes = Some(split(1))
                .filter(|(plan, _)| plan.transposed.is_some() && plan.residual.is_none());
            let (epilogue, schedule) = in_planes.unwrap_or_else(|| split(0));
            let packed = buffer(&conv.weights).access == Access::Packed;
            (Plan::Conv { domain, anchor: Box::new(conv.clone()), packed, epilogue }, schedule)
        }
        Anchor::Attention(forward) => (Plan::Attention(attention(forward, domain)?), None),
        Anchor::AttentionGradient(it) => {
            let (gradient, sizes) = (it.gradient.clone(), [it.queries.clone(), it.width.clone()]);
            (
                Plan::AttentionGradient { plan: attention(&it.forward, domain)?, gradient, sizes },
                None,
            )
        }
        Anchor::Scan(_) | Anchor::Sort(_) => {
            tenfuse_ir::bail!(Internal, "the cpu target did not claim {anchor}")
        }
        other => unlisted(other),
    })
}
