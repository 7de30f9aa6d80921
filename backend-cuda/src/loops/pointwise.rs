//! Kernels without a reduced axis. Each thread takes one group of lanes, so neighbouring threads
//! touch neighbouring memory.
//!
//! In a transpose no order suits both the load and the store. Threads then cover the two axes in
//! tiles, so that each access of a warp still uses whole sectors of memory.

use tenfuse_ir::Size;
use tenfuse_ir::kernel::{Expr, Kernel};

use super::lanes::Lanes;
use super::work::Work;
use super::{axes, checks, count};
use crate::code::{Code, Function, Reach, Scope, put};
use crate::plan::{Generated, Step, ceil_div};

const THREADS: u32 = 256;

pub(super) fn generate(name: &str, kernel: &Kernel) -> Generated {
    let (lanes, single) = (Lanes::widest(kernel, true), Lanes::single());
    let threads = [&lanes, &single].map(|lanes| count(&thread_axes(kernel, lanes)));
    let mut reach = Reach::of(kernel);
    threads.iter().for_each(|count| reach.include(count.clone()));
    let is_short = reach.may_be_short();
    let mut functions =
        vec![function(format!("{name}_pointwise{}", lanes.suffix()), kernel, &lanes, is_short)];
    // One function with single lanes takes both odd sizes and huge ones.
    if !lanes.multiples.is_empty() || is_short && !reach.is_always_short() {
        let suffix = if lanes.width == 1 { "_long" } else { "" };
        functions.push(function(format!("{name}_pointwise{suffix}"), kernel, &single, false));
    }
    Generated {
        functions,
        planner: Box::new(move |call| {
            let at = usize::from(!lanes.suit(call)? || is_short && !reach.allows(call.sizes));
            Ok(Step::new(at, ceil_div(call.size(&threads[at])?, THREADS.into()), THREADS).into())
        }),
    }
}

/// The axes that threads are numbered along.
fn thread_axes(kernel: &Kernel, lanes: &Lanes) -> Vec<(String, Size)> {
    let mut grouped = lanes.grouped(axes(kernel, false));
    if let Some((axis, side)) = tiling(kernel, lanes) {
        grouped[axis] = (format!("x{axis}_tile"), kernel.axes[axis].extent.ceil_div(side));
        grouped.push((format!("x{axis}_within"), side.into()));
    }
    grouped
}

fn function(name: String, kernel: &Kernel, lanes: &Lanes, is_short: bool) -> Function {
    let (mut code, scope) = (Code::new(kernel).with_short_indices(is_short), Scope::new(kernel));
    let (grouped, int) = (thread_axes(kernel, lanes), code.int());
    let groups = count(&grouped);
    put!(code, "const {int} at = ({int})blockIdx.x * {THREADS} + threadIdx.x;");
    put!(code, "if (at >= {}) return;", code.index(&groups, &[]));
    lanes.locate(&mut code, "at", &grouped);
    if let Some((axis, side)) = tiling(kernel, lanes) {
        put!(code, "const {int} x{axis} = {side} * x{axis}_tile + x{axis}_within;");
        put!(code, "if (x{axis} >= {}) return;", code.size(&kernel.axes[axis].extent));
    }

    let stores = kernel.stores.iter().collect();
    let work = Work { results: checks(kernel).collect(), stores, ..Work::default() };
    let is_ragged =
        |extent: &&Size| lanes.divides(extent) != Some(true) && !lanes.multiples.contains(extent);
    if let Some(extent) = kernel.axes.last().map(|axis| &axis.extent).filter(is_ragged) {
        let (axis, extent) = (kernel.axes.len() - 1, code.size(extent));
        put!(code, "if (x{axis} + {} > {extent}) {{", lanes.width);
        put!(code, "#pragma unroll 1\nfor ({int} tail = x{axis}; tail < {extent}; ++tail) {{");
        let mut tail = scope.clone();
        tail.positions[axis] = "tail".into();
        work.write(&mut code, tail, &Lanes::single());
        code.line("}\nreturn;\n}");
    }
    work.write(&mut code, scope, lanes);
    code.finish(name, THREADS)
}

/// The axis along which a transposed load is contiguous, and a tile's side along it.
fn tiling(kernel: &Kernel, lanes: &Lanes) -> Option<(usize, usize)> {
    // Warps that span several short rows read a few long runs as it is.
    const SHORT: usize = 8;
    let last = kernel.axes.len().checked_sub(1)?;
    if kernel.axes[last].extent.as_usize().is_some_and(|extent| extent < SHORT) {
        return None;
    }
    let axis = kernel.body.values().find_map(|inst| {
        let Expr::Load { index, .. } = &inst.expr else { return None };
        index.stride(last as u32).filter(|stride| *stride != 0 && *stride != 1)?;
        (0..last).find(|&axis| index.stride(axis as u32) == Some(Size::ONE))
    })?;
    let side = if lanes.width > 1 { 16 } else { 8 };
    Some((axis, kernel.axes[axis].extent.as_usize().map_or(side, |extent| extent.clamp(1, side))))
}
