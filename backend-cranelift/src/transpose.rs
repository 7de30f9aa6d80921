//! Finding the kernels that only transpose, which a routine runs.

use tenfuse_ir::Size;
use tenfuse_ir::kernel::{Expr, Kernel, Operand, StoreMode};
use tenfuse_runtime_cpu::TransposePlan;

/// The plan of a kernel that copies 32-bit elements, and is adjacent along one long axis where it
/// loads and along another where it stores.
pub fn transposition(kernel: &Kernel) -> Option<TransposePlan> {
    let ([store], 1) = (&kernel.stores[..], kernel.body.len()) else { return None };
    let Expr::Load { buffer, index, when: None } = &kernel.body[store.value].expr else {
        return None;
    };
    let is_copy = store.mode == StoreMode::Unique && kernel.reduced_axes() == 0 && !kernel.in_place;
    let [from, to] = [*buffer, store.buffer].map(|buffer| kernel.buffers[buffer].dtype);
    if !is_copy || from != to || from.bytes() != 4 {
        return None;
    }
    let axes = 0..kernel.axes.len();
    let adjacent = |index: &Size| {
        axes.clone().find(|&axis| {
            let extent = kernel.axes[axis].extent.as_usize();
            extent.is_none_or(|extent| extent >= TransposePlan::SHORTEST)
                && index.stride(axis as u32) == Some(Size::ONE)
        })
    };
    let last = [adjacent(index)?, adjacent(&store.index)?];
    if last[0] == last[1] {
        return None;
    }
    let order: Vec<usize> = axes.clone().filter(|axis| !last.contains(axis)).chain(last).collect();
    let operand = |buffer: usize, index: &Size| {
        let strides = order.iter().map(|&axis| index.stride(axis as u32)).collect::<Option<_>>()?;
        let offset = index.at_start();
        Some(Operand::new(buffer, offset, strides))
    };
    Some(TransposePlan {
        domain: order.iter().map(|&axis| kernel.axes[axis].extent.clone()).collect(),
        from: operand(*buffer, index)?,
        to: operand(store.buffer, &store.index)?,
    })
}
