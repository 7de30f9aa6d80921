//! Kernels with an anchor: matrix products, convolutions and attention.

use tenfuse_ir::kernel::{Anchor, Kernel};
use tenfuse_ir::{Claim, PackJob, Result, Tensor, bail};

use crate::arch::Config;
use crate::plan::Generated;

/// As [`tenfuse_ir::Target::claims`].
pub(crate) fn claims(_config: Config, _claim: Claim) -> bool {
    false
}

/// As [`tenfuse_ir::Target::packs`].
pub(crate) fn packs(_config: Config, _kernel: &Kernel, _buffer: usize) -> bool {
    false
}

/// Rearranges one constant that [`packs`] asked for.
pub(crate) fn pack(_config: Config, job: &PackJob<'_>) -> Result<Tensor> {
    Ok(job.tensor.clone())
}

/// Writes the functions of a kernel with an anchor. Their names start with `name`.
pub(crate) fn generate(
    _config: Config,
    name: &str,
    _kernel: &Kernel,
    anchor: &Anchor,
) -> Result<Generated> {
    bail!(Internal, "{name}: the CUDA target did not claim this {}", anchor.name())
}
