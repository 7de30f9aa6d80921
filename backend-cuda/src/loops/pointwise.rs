//! Kernels without a reduced axis. Each thread takes one group of lanes, so neighbouring threads
//! touch neighbouring memory.

use tenfuse_ir::Size;
use tenfuse_ir::kernel::Kernel;

use super::lanes::Lanes;
use super::sweep::Sweep;
use super::{axes, checks, count};
use crate::code::{Code, Function, Scope, put};
use crate::plan::{Generated, Step, ceil_div};

const THREADS: u32 = 256;

pub(super) fn generate(name: &str, kernel: &Kernel) -> Generated {
    let lanes = Lanes::widest(kernel, true);
    let (wide, groups) = function(name, kernel, &lanes);
    let mut functions = vec![wide];
    if !lanes.multiples.is_empty() {
        functions.push(function(name, kernel, &Lanes::single()).0);
    }
    let points = count(&axes(kernel, false));
    Generated {
        functions,
        planner: Box::new(move |call| {
            let (function, threads) = if lanes.suit(call)? { (0, &groups) } else { (1, &points) };
            Ok(Step::new(function, ceil_div(call.size(threads)?, THREADS.into()), THREADS).into())
        }),
    }
}

/// The function for some lanes, and the number of threads that it needs.
fn function(name: &str, kernel: &Kernel, lanes: &Lanes) -> (Function, Size) {
    let (mut code, scope) = (Code::new(kernel), Scope::new(kernel));
    let grouped = lanes.grouped(axes(kernel, false));
    let groups = count(&grouped);
    put!(code, "const i64 at = blockIdx.x * {THREADS}ll + threadIdx.x;");
    put!(code, "if (at >= {}) return;", code.index(&groups, &[]));
    lanes.locate(&mut code, "at", &grouped);

    let stores = kernel.stores.iter().collect();
    let sweep = Sweep { results: checks(kernel).collect(), stores, ..Sweep::default() };
    let is_ragged =
        |extent: &&Size| lanes.divides(extent) != Some(true) && !lanes.multiples.contains(extent);
    if let Some(extent) = kernel.axes.last().map(|axis| &axis.extent).filter(is_ragged) {
        let (axis, extent) = (kernel.axes.len() - 1, code.size(extent));
        put!(code, "if (x{axis} + {} > {extent}) {{", lanes.width);
        put!(code, "#pragma unroll 1\nfor (i64 tail = x{axis}; tail < {extent}; ++tail) {{");
        let mut tail = scope.clone();
        tail.positions[axis] = "tail".into();
        sweep.write(&mut code, tail, &Lanes::single());
        code.line("}\nreturn;\n}");
    }
    sweep.write(&mut code, scope, lanes);
    (code.finish(format!("{name}_pointwise{}", lanes.suffix()), THREADS), groups)
}
