//! The target that the compiler sees.

use rayon::prelude::*;
use tenfuse_ir::kernel::Kernel;
use tenfuse_ir::{Claim, Device, PackJob, Result, Target, Tensor, bail};

use crate::arch::{Arch, Config};
use crate::nvrtc::Nvrtc;
use crate::{code, compile, contractions};

/// NVIDIA GPUs.
#[derive(Debug)]
pub struct CudaTarget {
    config: Config,
}

impl CudaTarget {
    /// A target that prints code for `arch`, and needs no GPU. With `tf32`, f32 contractions may
    /// round their operands to TF32.
    pub fn for_listing(arch: Option<Arch>, tf32: bool) -> Self {
        Self { config: Config { arch: arch.unwrap_or(Arch::DEFAULT), tf32 } }
    }
}

impl Target for CudaTarget {
    fn name(&self) -> &str {
        "cuda"
    }

    fn claims(&self, claim: Claim) -> bool {
        contractions::claims(self.config, claim)
    }

    fn packs(&self, kernel: &Kernel, buffer: usize) -> bool {
        contractions::packs(self.config, kernel, buffer)
    }

    fn pack(&self, jobs: &[PackJob<'_>]) -> Result<Vec<Tensor>> {
        jobs.par_iter().map(|job| contractions::pack(self.config, job)).collect()
    }

    fn emit(&self, stage: &str, kernels: &[Kernel]) -> Result<String> {
        let generated = compile::generate(self.config, kernels)?;
        let (functions, arch) = (compile::functions(&generated), self.config.arch);
        match stage {
            "cuda" => Ok(code::program(&functions)),
            "ptx" => Nvrtc::get(None)?.compile(&code::program(&functions), arch)?.ptx(),
            "resources" => compile::resources(Nvrtc::get(None)?, arch, &functions),
            _ => {
                bail!(Input, "target cuda has no stage '{stage}', but has cuda, ptx and resources")
            }
        }
    }

    fn load(&self, _kernels: &[Kernel]) -> Result<Box<dyn Device>> {
        bail!(Device, "no CUDA device is open")
    }
}
