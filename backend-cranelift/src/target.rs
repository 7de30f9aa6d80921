//! The `cpu` target.

use std::num::NonZero;
use std::sync::Arc;

use rayon::prelude::*;
use tenfuse_ir::kernel::Kernel;
use tenfuse_ir::{Claim, DType, Device, PackJob, Result, Target, Tensor, bail, ensure};
use tenfuse_runtime_cpu::image::Stamp;
use tenfuse_runtime_cpu::{Candidate, CpuDevice, Isa, Loaded, Plan, Pool};

use crate::codegen::{Codegen, Compiled};
use crate::jit::Code;
use crate::lower::lower;
use crate::object::{Contents, Object};
use crate::pack;
use crate::plan::plan;
use crate::platform::Platform;
use crate::schedule::Schedule;
use crate::walk::NARROW;
use crate::wide;

/// The environment variable that gives the most bits in a vector of generated code.
const WIDTH: &str = "TENFUSE_WIDTH";

/// Compiles kernels to machine code, and runs them on this process's threads.
#[derive(Clone)]
pub struct CpuTarget {
    codegen: Codegen,
    /// The most lanes of f32 in a vector of generated code.
    lanes: usize,
    /// The instruction set of the contraction routines, which weights are packed for.
    isa: Isa,
    /// The one that an object will use in its place, if this machine has no such routines.
    foreign: Option<&'static str>,
    /// The threads that its devices share. A target that only writes code has none.
    pool: Option<Arc<Pool>>,
}

impl CpuTarget {
    /// The target for this machine. By default it uses every core that the process may.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        ensure!(threads != Some(0), Input, "the number of threads must be at least 1");
        let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
        let pool = Pool::new(threads.unwrap_or_else(cores))?;
        Self::of(Codegen::host()?, Isa::chosen()?, Some(Arc::new(pool)))
    }

    fn of(codegen: Codegen, isa: Isa, pool: Option<Arc<Pool>>) -> Result<Self> {
        let bits = match std::env::var_os(WIDTH).unwrap_or_default().to_string_lossy().as_ref() {
            "128" => 128,
            "256" => 256,
            "512" | "" => 512,
            other => bail!(Input, "{WIDTH} is '{other}'; choose 128, 256 or 512"),
        };
        let target = Self { lanes: codegen.most_lanes(), codegen, isa, foreign: None, pool };
        Ok(target.with_isa(isa).with_width(bits))
    }

    /// The same target with vectors of at most this many bits in generated code. At 128, Cranelift
    /// generates all of it.
    #[must_use]
    pub fn with_width(self, bits: usize) -> Self {
        Self { lanes: self.lanes.min(bits / 32).max(NARROW), ..self }
    }

    /// The most bits in a vector of generated code.
    pub fn width(&self) -> usize {
        32 * self.lanes
    }

    /// The same target with the routines of another instruction set, and no wider generated code.
    #[must_use]
    pub fn with_isa(self, isa: Isa) -> Self {
        Self { isa, ..self.with_width(32 * isa.lanes()) }
    }

    /// A target for x86-64 with AVX2 and FMA, whose [`Target::emit`] prints the same on every
    /// machine. It cannot load kernels.
    pub fn x86_64_avx2() -> Result<Self> {
        Ok(Self {
            codegen: Codegen::x86_64_avx2()?,
            lanes: 8,
            isa: Isa::best(),
            foreign: None,
            pool: None,
        })
    }

    /// A target for [`CpuTarget::object`], for a system such as `aarch64-apple-darwin` or else this
    /// one, and for `native` or a level such as `x86-64-v3`. It cannot load kernels.
    pub fn for_object(triple: Option<&str>, cpu: Option<&str>) -> Result<Self> {
        let Platform { codegen, routines, packer } = Platform::new(triple, cpu)?;
        let foreign = (routines != packer.name()).then_some(routines);
        Ok(Self { foreign, ..Self::of(codegen, packer, None)? })
    }

    /// A target for this machine that runs the same routines on the same packed weights, and so can
    /// time candidates for one that only writes code.
    pub fn for_timing(&self, threads: usize) -> Result<Self> {
        if let Some(routines) = self.foreign {
            bail!(Device, "cannot tune for the {routines} routines, which this processor lacks");
        }
        Ok(Self::new(Some(threads))?.with_isa(self.isa))
    }

    /// Compiles a program's kernels to an object file that exports `symbol`.
    pub fn object(&self, symbol: &str, contents: Contents) -> Result<Object> {
        let kernels = self.compile(&contents.program.kernels)?;
        let routines = self.foreign.unwrap_or(self.isa.name());
        Object::new(&self.codegen, routines, symbol, kernels, contents)
    }

    fn generate(&self, mut schedule: Schedule, listing: bool) -> Result<Compiled> {
        schedule.lanes = schedule.best_lanes(self.lanes);
        if schedule.is_wide() {
            let lowered = lower(&schedule, &self.codegen);
            if let Some(compiled) = wide::compile(&lowered, schedule.lanes, listing)? {
                return Ok(compiled);
            }
            schedule.lanes = NARROW;
        }
        self.codegen.compile(lower(&schedule, &self.codegen).function, listing)
    }

    fn compile(&self, kernels: &[Kernel]) -> Result<Vec<(Plan, Option<Compiled>)>> {
        let compile = |kernel: &Kernel| {
            let (plan, schedule) = plan(kernel)?;
            Ok((plan, schedule.map(|schedule| self.generate(schedule, false)).transpose()?))
        };
        kernels.par_iter().with_max_len(1).map(compile).collect()
    }
}

fn processor() -> String {
    [tenfuse_host::processor_model(), vec![std::env::consts::ARCH.into()]].concat().join(" ")
}

// SAFETY: the code is compiled from the kernels, and the same instruction set packs and runs.
unsafe impl Target for CpuTarget {
    fn name(&self) -> &str {
        "cpu"
    }

    fn claims(&self, claim: Claim) -> bool {
        matches!(
            claim,
            Claim::InPlace
                | Claim::MatMul(DType::F32 | DType::F64)
                | Claim::IntegerMatMul
                | Claim::IntegerConv
                | Claim::BlockMatMul
                | Claim::CodedMatMul
                | Claim::Conv(DType::F32)
                | Claim::Attention { dtype: DType::F32, .. }
                | Claim::AttentionGradient(DType::F32)
        )
    }

    fn packs(&self, kernel: &Kernel, buffer: usize) -> bool {
        pack::wanted(kernel, buffer)
    }

    fn is_deterministic(&self) -> bool {
        true
    }

    fn widens_weights(&self) -> bool {
        true
    }

    fn reduces_rows_serially(&self) -> bool {
        true
    }

    fn candidates(&self, kernel: &Kernel) -> Vec<String> {
        Candidate::all(kernel).iter().map(Candidate::to_string).collect()
    }

    fn machine(&self) -> String {
        let threads = self.pool.as_ref().map_or(0, |pool| pool.threads());
        let (isa, width, routines) = (self.isa.name(), self.width(), Stamp::current("").text());
        format!("{}, {isa}, {width} bits, {threads} threads, routines {routines}", processor())
    }

    fn pack(&self, jobs: &[PackJob<'_>]) -> Result<Vec<Tensor>> {
        pack::pack(jobs, self.isa)
    }

    fn emit(&self, stage: &str, kernels: &[Kernel]) -> Result<String> {
        let known = matches!(stage, "clif" | "asm");
        ensure!(known, Input, "target cpu has no stage '{stage}'; it has 'clif' and 'asm'");
        let print = |(index, kernel): (usize, &Kernel)| {
            let text = match plan(kernel)?.1 {
                None => "; runs wholly in a routine of the runtime\n".into(),
                Some(schedule) if stage == "clif" => {
                    lower(&schedule, &self.codegen).function.display().to_string()
                }
                Some(schedule) => self.generate(schedule, true)?.listing,
            };
            Ok(format!("; kernel {index}\n{text}"))
        };
        let texts: Result<Vec<String>> = kernels.par_iter().enumerate().map(print).collect();
        Ok(texts?.join("\n"))
    }

    fn load(&self, kernels: &[Kernel]) -> Result<Box<dyn Device>> {
        let Some(pool) = self.pool.clone() else {
            bail!(Device, "this cpu target only writes code, and cannot run it");
        };
        let (plans, functions): (Vec<_>, Vec<_>) = self.compile(kernels)?.into_iter().unzip();
        let (code, entries) = Code::link(&self.codegen, &functions)?;
        let loaded = kernels.iter().zip(plans).zip(entries);
        let loaded = loaded.map(|((it, plan), function)| Loaded::new(it, plan, function)).collect();
        // SAFETY: each function was generated for its plan, and lives in `code`.
        Ok(Box::new(unsafe { CpuDevice::new(loaded, Box::new(code), pool, self.isa) }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trial_passes_at_each_width_that_this_processor_has() {
        let at = |bits| CpuTarget::new(Some(1)).unwrap().with_width(bits);
        for bits in [256, 512] {
            assert!(wide::trial::agree([&at(bits), &at(128)]), "{bits}");
        }
    }

    #[test]
    fn the_trial_is_wide_code_at_both_widths() {
        for (lanes, register) in [(8, "ymm"), (16, "zmm")] {
            let target = CpuTarget { lanes, ..CpuTarget::x86_64_avx2().unwrap() };
            let listings =
                wide::trial::kernels().map(|kernel| target.emit("asm", &[kernel]).unwrap());
            assert!(listings.iter().all(|listing| listing.contains(register)));
            insta::assert_snapshot!(register, listings.concat());
        }
    }
}
