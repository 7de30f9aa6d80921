//! Choosing a kernel's loops, and turning its symbols into arguments.

use std::cmp::Reverse;

use tenfuse_ir::kernel::{Axis, Expr, Kernel, StoreMode};
use tenfuse_ir::{Atom, Size};

use crate::views::{divided_axes, typical_stride};

/// Splits axes until indices need no division, orders them by stride, and merges those that every
/// access runs through contiguously. Axes of extent 1 go.
///
/// ```text
/// for i < 4*n: a[i] = b[i / 4]        =>   for i < n, j < 4: a[4*i + j] = b[i]
/// for i < n, j < 4: a[4*i + j] = 0    =>   for i < 4*n: a[i] = 0
/// ```
pub(super) fn arrange(kernel: &mut Kernel) {
    while kernel.axes.len() < Kernel::MOST_AXES && split(kernel) {}
    let mut order: Vec<usize> = (0..kernel.axes.len()).collect();
    order.retain(|&axis| kernel.axes[axis].extent != 1);
    // Scatters keep their order, which decides the update that wins.
    if kernel.stores.iter().all(|store| store.mode == StoreMode::Unique) {
        let indices = indices(kernel);
        order.sort_by_cached_key(|&axis| {
            let mut strides = indices.iter().map(|index| typical_stride(index, axis));
            (
                kernel.axes[axis].reduced,
                Reverse(strides.find(|&stride| stride != 0).unwrap_or(u64::MAX)),
            )
        });
    }
    let runs: Vec<&[usize]> =
        order.chunk_by(|&outer, &inner| merges(kernel, outer, inner)).collect();
    let mut positions = vec![Size::ZERO; kernel.axes.len()];
    let mut axes = Vec::new();
    for run in runs {
        let innermost = run[run.len() - 1];
        let extent: Size = run.iter().map(|&axis| &kernel.axes[axis].extent).product();
        positions[innermost] = Size::axis(axes.len() as u32, extent.clone());
        axes.push(Axis::new(extent, kernel.axes[innermost].reduced));
    }
    replace_axes(kernel, axes, &positions);
}

/// The index expressions, those of stores first.
fn indices(kernel: &Kernel) -> Vec<&Size> {
    let stores = kernel.stores.iter().map(|store| &store.index);
    let is_load = |expr: &&Expr| matches!(expr, Expr::Load { .. });
    let (loads, rest): (Vec<_>, Vec<_>) = kernel.body.values().map(|i| &i.expr).partition(is_load);
    stores.chain(loads.into_iter().chain(rest).flat_map(Expr::sizes)).collect()
}

fn split(kernel: &mut Kernel) -> bool {
    let found = indices(kernel).into_iter().flat_map(divided_axes).find_map(|(axis, inner)| {
        let outer = kernel.axes[axis].extent.exact_div(&inner)?;
        (outer.is_nonnegative() && inner.is_nonnegative() && outer != 1)
            .then_some((axis, outer, inner))
    });
    let Some((axis, outer, inner)) = found else { return false };
    let mut axes = kernel.axes.clone();
    axes[axis].extent = outer;
    axes.insert(axis + 1, Axis::new(inner.clone(), axes[axis].reduced));
    let mut positions: Vec<Size> =
        axes.iter().zip(0..).map(|(axis, index)| Size::axis(index, axis.extent.clone())).collect();
    let within = positions.remove(axis + 1);
    positions[axis] = &positions[axis] * inner + within;
    replace_axes(kernel, axes, &positions);
    true
}

fn merges(kernel: &Kernel, outer: usize, inner: usize) -> bool {
    let extent = &kernel.axes[inner].extent;
    kernel.axes[outer].reduced == kernel.axes[inner].reduced
        && indices(kernel).iter().all(|index| {
            let strides = index.stride(outer as u32).zip(index.stride(inner as u32));
            strides.is_some_and(|(outer, inner)| outer == inner * extent)
        })
}

fn replace_axes(kernel: &mut Kernel, axes: Vec<Axis>, positions: &[Size]) {
    kernel.map_sizes(&mut |size| {
        let replaced = size.substitute(&mut |atom| match atom {
            Atom::Axis { index, .. } => Some(positions[*index as usize].clone()),
            _ => None,
        });
        replaced.recombine()
    });
    kernel.axes = axes;
}

/// Replaces what depends on symbols alone by size arguments, and returns what to pass for them.
/// Kernels that differ only in the names of their sizes become equal.
pub(super) fn parametrize(kernel: &mut Kernel) -> Vec<Size> {
    let mut params: Vec<Size> = Vec::new();
    kernel.map_sizes(&mut |size| {
        size.substitute(&mut |atom| {
            if atom.any(&mut |inner| inner.is_position()) {
                return None;
            }
            let size = Size::from(atom.clone());
            let signed = !size.is_nonnegative();
            let index = params.iter().position(|param| *param == size).unwrap_or_else(|| {
                params.push(size);
                params.len() - 1
            });
            Some(Atom::Param { index: index as u32, signed }.into())
        })
    });
    kernel.params = params.len();
    params
}
