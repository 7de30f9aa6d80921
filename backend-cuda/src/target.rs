//! The target that the compiler sees.

use std::sync::Arc;

use rayon::prelude::*;
use tenfuse_ir::graph::{Binary, Precompiled};
use tenfuse_ir::kernel::Kernel;
use tenfuse_ir::{Claim, Device, PackJob, Result, Target, Tensor, bail, ensure};

use crate::arch::{Arch, Config};
use crate::device::CudaDevice;
use crate::device::cublas::Cublas;
use crate::device::driver::{self, Gpu};
use crate::nvrtc::Nvrtc;
use crate::{code, compile, contractions, routines};

/// An NVIDIA GPU, or just its architecture.
#[derive(Debug)]
pub struct CudaTarget {
    config: Config,
    ordinal: usize,
    gpu: Option<Gpu>,
    /// Machine code for this architecture, which may be of other kernels.
    earlier: Option<Arc<Precompiled>>,
}

impl CudaTarget {
    /// The target for device number `ordinal`, or an error that says what the machine lacks. This
    /// takes none of the device's memory.
    ///
    /// Code is for `arch` if one is given. With `tf32`, f32 contractions may round their operands
    /// to TF32. While `earlier` has the kernels that are asked for, NVRTC is not needed.
    pub fn new(
        ordinal: usize,
        arch: Option<Arch>,
        tf32: bool,
        earlier: Option<Arc<Precompiled>>,
    ) -> Result<Self> {
        let gpu = Gpu::find(ordinal)?;
        let (model, own, oldest) = (&gpu.model, gpu.arch, Arch::OLDEST);
        ensure!(own >= oldest, Device, "{model} is {own}, and CUDA kernels need {oldest} or later");
        let wanted = arch.unwrap_or(own);
        ensure!(
            wanted.runs_on(own),
            Input,
            "CUDA code for {wanted} does not run on {model} ({own})"
        );
        let compilable = || Nvrtc::get()?.arch_for(wanted);
        let arch = match earlier.as_ref().map(|earlier| Arch(earlier.arch)) {
            Some(stored) if stored == wanted => stored,
            // Code for an older device of the family is only the second choice.
            Some(stored) if arch.is_none() && stored.runs_on(own) => compilable().unwrap_or(stored),
            _ => compilable()?,
        };
        let earlier = earlier.filter(|earlier| Arch(earlier.arch) == arch);
        Ok(Self { config: Config { arch, tf32 }, ordinal, gpu: Some(gpu), earlier })
    }

    /// A target that only prints and precompiles code, and needs no GPU. Without an `arch` it takes that of device
    /// `ordinal`, or sm_80 if there is none.
    pub fn for_listing(
        ordinal: usize,
        arch: Option<Arch>,
        tf32: bool,
        earlier: Option<Arc<Precompiled>>,
    ) -> Self {
        let own = || Self::new(ordinal, None, tf32, earlier.clone());
        let arch = arch.unwrap_or_else(|| own().map_or(Arch::DEFAULT, |own| own.config.arch));
        let earlier = earlier.filter(|earlier| Arch(earlier.arch) == arch);
        Self { config: Config { arch, tf32 }, ordinal, gpu: None, earlier }
    }

    /// Compiles kernels to machine code that a later target can be given.
    pub fn precompile(&self, kernels: &[Kernel]) -> Result<Precompiled> {
        let generated = compile::generate(self.config, kernels)?;
        let (functions, arch) = (compile::functions(&generated), self.config.arch);
        let cubins = match self.earlier.as_ref().and_then(|x| compile::stored(x, &functions)) {
            Some(cubins) => cubins,
            None => compile::cubins(Nvrtc::get()?, arch, &functions)?,
        };
        let binaries = cubins.into_iter().map(|x| Binary { source: x.source, code: x.image });
        Ok(Precompiled { arch: arch.0, binaries: binaries.collect() })
    }

    /// What each device is or why it cannot be used, or else everything that the machine lacks.
    pub fn survey() -> Result<Vec<Result<String>>> {
        let (count, nvrtc) = match (driver::count(), Nvrtc::get()) {
            (Ok(count), Ok(nvrtc)) => (count, nvrtc),
            (Err(device), Err(compiler)) => bail!(Device, "{device}. {compiler}"),
            (Err(error), _) | (_, Err(error)) => return Err(error),
        };
        let blas = match Cublas::find() {
            Ok(Some(Cublas { version: (major, minor), path, .. })) => {
                format!(", and cuBLASLt {major}.{minor} ({})", path.display())
            }
            Ok(None) => String::new(),
            Err(error) => format!(", but {error}"),
        };
        let describe = |ordinal| {
            let (arch, gpu) =
                (Self::new(ordinal, None, false, None)?.config.arch, Gpu::find(ordinal)?);
            let ((major, minor), path) = (nvrtc.version, nvrtc.path.display());
            Ok(format!("{}: {arch} code from NVRTC {major}.{minor} ({path}){blas}", gpu.model))
        };
        Ok((0..count).map(describe).collect())
    }
}

// SAFETY: the code is compiled from the kernels, or is saved code that has the same source.
unsafe impl Target for CudaTarget {
    fn name(&self) -> &str {
        "cuda"
    }

    fn claims(&self, claim: Claim) -> bool {
        contractions::claims(self.config, claim) || routines::claims(claim)
    }

    fn packs(&self, kernel: &Kernel, buffer: usize) -> bool {
        contractions::packs(self.config, kernel, buffer)
    }

    fn candidates(&self, kernel: &Kernel) -> Vec<String> {
        contractions::candidates(self.config, kernel)
    }

    fn machine(&self) -> String {
        // A target that only prints code prints what this machine would run.
        let Ok(Gpu { model, arch, processors, .. }) = Gpu::find(self.ordinal) else {
            return "no GPU".into();
        };
        let (code, tf32) = (self.config.arch, if self.config.tf32 { ", TF32" } else { "" });
        let blas = if matches!(Cublas::find(), Ok(Some(_))) { ", cuBLASLt" } else { "" };
        format!("{model}, {arch}, {processors} multiprocessors, {code} code{tf32}{blas}")
    }

    fn pack(&self, jobs: &[PackJob<'_>]) -> Result<Vec<Tensor>> {
        jobs.par_iter().map(|job| contractions::pack(self.config, job)).collect()
    }

    fn emit(&self, stage: &str, kernels: &[Kernel]) -> Result<String> {
        let generated = compile::generate(self.config, kernels)?;
        let (functions, arch) = (compile::functions(&generated), self.config.arch);
        match stage {
            "cuda" => Ok(code::program(&functions)),
            "ptx" => Nvrtc::get()?.compile(&code::program(&functions), arch)?.ptx(),
            "resources" => compile::resources(Nvrtc::get()?, arch, &functions),
            _ => {
                bail!(Input, "target cuda has no stage '{stage}', but has cuda, ptx and resources")
            }
        }
    }

    fn load(&self, kernels: &[Kernel]) -> Result<Box<dyn Device>> {
        let Some(gpu) = &self.gpu else { bail!(Device, "this CUDA target only prints code") };
        if let Some(earlier) = &self.earlier {
            let generated = compile::generate(self.config, kernels)?;
            let cubins = compile::stored(earlier, &compile::functions(&generated));
            // The driver may be too old for the compiler that made them.
            if let Some(Ok(device)) = cubins.map(|x| CudaDevice::open(gpu, kernels, generated, &x))
            {
                return Ok(Box::new(device));
            }
        }
        let generated = compile::generate(self.config, kernels)?;
        let cubins =
            compile::cubins(Nvrtc::get()?, self.config.arch, &compile::functions(&generated))?;
        Ok(Box::new(CudaDevice::open(gpu, kernels, generated, &cubins)?))
    }
}
