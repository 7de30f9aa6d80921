//! Kernels without an anchor.

use tenfuse_ir::kernel::Kernel;
use tenfuse_ir::{Result, Size, ensure};

use crate::code::{Code, Scope, put};
use crate::plan::{Generated, MOST_BLOCKS, Step, ceil_div};

/// Writes the functions of a kernel without an anchor. Their names start with `name`.
pub(crate) fn generate(name: &str, kernel: &Kernel) -> Result<Generated> {
    ensure!(kernel.reduced_axes() == 0, Unsupported, "the CUDA target has no reductions");
    let (mut code, mut scope) = (Code::new(kernel), Scope::new(kernel));
    let extents = kernel.axes.iter().map(|axis| axis.extent.clone());
    let axes: Vec<_> = scope.positions.iter().cloned().zip(extents).collect();
    let count: Size = axes.iter().map(|(_, extent)| extent).product();
    put!(
        code,
        "for (i64 at = blockIdx.x * 256ll + threadIdx.x; at < {}; at += gridDim.x * 256ll) {{",
        code.size(&count)
    );
    code.unflatten("at", &axes);
    kernel.body.keys().for_each(|reg| scope.compute(&mut code, reg));
    kernel.stores.iter().for_each(|store| scope.store(&mut code, store));
    code.line("}");
    Ok(Generated {
        functions: vec![code.finish(format!("{name}_pointwise"), 256)],
        planner: Box::new(move |call| {
            Ok(Step::new(0, ceil_div(call.size(&count)?, 256).min(MOST_BLOCKS), 256).into())
        }),
    })
}
