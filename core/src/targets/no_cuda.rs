//! What takes the place of the CUDA target in a build without it.

use std::sync::Arc;

use tenfuse_ir::{Result, Target, bail};

use super::Offline;
use crate::CompileOptions;

fn absent<T>() -> Result<T> {
    bail!(Device, "this build of tenfuse has no CUDA target; turn on the cargo feature `cuda`")
}

/// The other targets ignore the architecture.
pub(super) fn check_arch(_: &CompileOptions) -> Result<()> {
    Ok(())
}

pub(super) fn survey() -> Result<Vec<Result<String>>> {
    absent()
}

pub(super) fn open(_: usize, _: &CompileOptions) -> Result<Arc<dyn Target>> {
    absent()
}

pub(super) fn offline(_: usize, _: &CompileOptions) -> Result<Offline> {
    absent()
}
