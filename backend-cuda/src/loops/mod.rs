//! Kernels without an anchor: pointwise work, gathers, scatters and reductions.
//!
//! Every function costs compile time, so a kernel has one for each case that its sizes leave open
//! and no more. Most have a single one.

mod epilogue;
mod lanes;
mod layout;
mod pointwise;
mod reduce;
mod work;

use tenfuse_ir::Size;
use tenfuse_ir::kernel::{Expr, Kernel, Reg};

pub(crate) use self::epilogue::Epilogue;
pub(crate) use self::reduce::SLOTS;
use crate::plan::Generated;

/// Writes the functions of a kernel without an anchor. Their names start with `name`.
pub(crate) fn generate(name: &str, kernel: &Kernel) -> Generated {
    if kernel.reduced_axes() == 0 {
        pointwise::generate(name, kernel)
    } else {
        reduce::generate(name, kernel)
    }
}

/// The name and extent of each parallel axis, or of each reduced one.
fn axes(kernel: &Kernel, reduced: bool) -> Vec<(String, Size)> {
    let chosen = kernel.axes.iter().enumerate().filter(|(_, axis)| axis.reduced == reduced);
    chosen.map(|(at, axis)| (format!("x{at}"), axis.extent.clone())).collect()
}

/// The number of points that some axes span.
fn count(axes: &[(String, Size)]) -> Size {
    axes.iter().map(|(_, extent)| extent).product()
}

/// The checks, which must run even if nothing uses their results.
fn checks(kernel: &Kernel) -> impl Iterator<Item = Reg> {
    let is_check = |reg: &Reg| matches!(kernel.body[*reg].expr, Expr::Check { .. });
    kernel.body.keys().filter(is_check)
}
