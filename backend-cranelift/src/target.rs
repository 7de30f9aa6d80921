//! The `cpu` target.

use std::num::NonZero;
use std::sync::Arc;

use cranelift_codegen::CompiledCode;
use rayon::prelude::*;
use tenfuse_ir::kernel::Kernel;
use tenfuse_ir::{Claim, DType, Device, PackJob, Result, Target, Tensor, bail, ensure, error};
use tenfuse_runtime_cpu::{CpuDevice, Isa, Loaded, Plan, Pool};

use crate::jit::Code;
use crate::lower::lower;
use crate::machine::Machine;
use crate::object::{Contents, Object};
use crate::pack;
use crate::plan::plan;

/// Compiles kernels to machine code, and runs them on this process's threads.
pub struct CpuTarget {
    machine: Machine,
    /// The instruction set of the contraction routines, which weights are packed for.
    isa: Isa,
    /// The threads that its devices share. A target that only writes code has none.
    pool: Option<Arc<Pool>>,
}

impl CpuTarget {
    /// The target for this machine. By default it uses every core that the process may.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        ensure!(threads != Some(0), Input, "the number of threads must be at least 1");
        let cores = || std::thread::available_parallelism().map_or(1, NonZero::get);
        let pool = Pool::new(threads.unwrap_or_else(cores))?;
        Ok(Self { machine: Machine::host()?, isa: Isa::chosen()?, pool: Some(Arc::new(pool)) })
    }

    /// The same target with the routines of another instruction set.
    #[must_use]
    pub fn with_isa(self, isa: Isa) -> Self {
        Self { isa, ..self }
    }

    /// A target for x86-64 with AVX2 and FMA, whose [`Target::emit`] prints the same on every
    /// machine. It cannot load kernels.
    pub fn x86_64_avx2() -> Result<Self> {
        Ok(Self { machine: Machine::x86_64_avx2()?, isa: Isa::best(), pool: None })
    }

    /// A target for [`CpuTarget::object`], for `native` or a level such as `x86-64-v3`. The default
    /// is that level if this machine has it, and otherwise `native`. It cannot load kernels.
    pub fn for_object(cpu: Option<&str>) -> Result<Self> {
        let avx2 = Isa::available().find(|isa| isa.name() == "avx2");
        let cpu = cpu.unwrap_or(if avx2.is_some() { "x86-64-v3" } else { "native" });
        if cpu == "native" {
            return Ok(Self { machine: Machine::host()?, isa: Isa::chosen()?, pool: None });
        }
        let machine = Machine::level(cpu)?;
        let isa = if machine.fma { avx2 } else { Some(Isa::PORTABLE) };
        let isa = isa.ok_or_else(|| error!(Device, "packing weights for {cpu} needs AVX2 here"))?;
        Ok(Self { machine, isa, pool: None })
    }

    /// Compiles a program's kernels to an object file that exports `symbol`.
    pub fn object(&self, symbol: &str, contents: Contents) -> Result<Object> {
        let kernels = self.compile(&contents.program.kernels)?;
        Object::new(&self.machine, self.isa, symbol, kernels, contents)
    }

    fn compile(&self, kernels: &[Kernel]) -> Result<Vec<(Plan, Option<CompiledCode>)>> {
        let compile = |kernel: &Kernel| {
            let (plan, schedule) = plan(kernel)?;
            let function = schedule.map(|schedule| lower(&schedule, &self.machine));
            Ok((plan, function.map(|function| self.machine.compile(function, false)).transpose()?))
        };
        kernels.par_iter().with_max_len(1).map(compile).collect()
    }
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
                | Claim::BlockMatMul
                | Claim::Conv(DType::F32)
                | Claim::Attention { dtype: DType::F32, .. }
        )
    }

    fn packs(&self, kernel: &Kernel, buffer: usize) -> bool {
        pack::wanted(kernel, buffer)
    }

    fn widens_weights(&self) -> bool {
        true
    }

    fn reduces_rows_serially(&self) -> bool {
        true
    }

    fn pack(&self, jobs: &[PackJob<'_>]) -> Result<Vec<Tensor>> {
        pack::pack(jobs, self.isa)
    }

    fn emit(&self, stage: &str, kernels: &[Kernel]) -> Result<String> {
        let known = matches!(stage, "clif" | "asm");
        ensure!(known, Input, "target cpu has no stage '{stage}'; it has 'clif' and 'asm'");
        let print = |(index, kernel): (usize, &Kernel)| {
            let text = match plan(kernel)?.1.map(|schedule| lower(&schedule, &self.machine)) {
                None => "; runs wholly in a routine of the runtime\n".into(),
                Some(function) if stage == "clif" => function.display().to_string(),
                Some(function) => self.machine.compile(function, true)?.vcode.unwrap_or_default(),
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
        let (code, entries) = Code::link(&self.machine, &functions)?;
        let loaded = plans.into_iter().zip(entries);
        let loaded = loaded.map(|(plan, function)| Loaded { plan, function }).collect();
        // SAFETY: each function was generated for its plan, and lives in `code`.
        Ok(Box::new(unsafe { CpuDevice::new(loaded, Box::new(code), pool, self.isa) }))
    }
}
