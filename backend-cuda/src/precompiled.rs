//! Machine code that travels with a model.

use crate::Arch;

/// A model's kernels, compiled for one architecture.
#[derive(Debug)]
pub struct Precompiled {
    /// The architecture.
    pub arch: Arch,
    /// The programs, each of several functions.
    pub programs: Vec<Program>,
}

/// One run of NVRTC.
#[derive(Debug)]
pub struct Program {
    /// The CUDA C. The cubin is used only in place of compiling this very text.
    pub source: String,
    /// What NVRTC made of it.
    pub cubin: Vec<u8>,
}
