//! The CUDA target, from the options that choose it.

use std::sync::Arc;

use tenfuse_backend_cuda::{Arch, CudaTarget};
use tenfuse_ir::{Result, Target};

use super::Offline;
use crate::CompileOptions;

fn arch(options: &CompileOptions) -> Result<Option<Arch>> {
    options.arch.as_deref().map(str::parse).transpose()
}

fn tf32(options: &CompileOptions) -> bool {
    options.numerics.tf32.unwrap_or(false)
}

pub(super) fn check_arch(options: &CompileOptions) -> Result<()> {
    arch(options).map(drop)
}

/// What each device is or why it cannot be used, or else everything that the machine lacks.
pub(super) fn survey() -> Result<Vec<Result<String>>> {
    CudaTarget::survey()
}

pub(super) fn open(ordinal: usize, options: &CompileOptions) -> Result<Arc<dyn Target>> {
    let earlier = options.precompiled.clone();
    Ok(Arc::new(CudaTarget::new(ordinal, arch(options)?, tf32(options), earlier)?))
}

pub(super) fn offline(ordinal: usize, options: &CompileOptions) -> Result<Offline> {
    let earlier = options.precompiled.clone();
    let target = Arc::new(CudaTarget::for_listing(ordinal, arch(options)?, tf32(options), earlier));
    Ok(Offline { target: target.clone(), precompile: Box::new(move |x| target.precompile(x)) })
}
