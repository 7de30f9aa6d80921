//! Choosing a target at run time.

use std::sync::Arc;

use tenfuse_backend_cranelift::CpuTarget;
use tenfuse_backend_cuda::CudaTarget;
use tenfuse_ir::{Result, Target, bail, ensure};

use crate::options::{Choice, CompileOptions};

/// More threads than any machine has cores.
const MOST_THREADS: usize = 4096;
const NO_CUDA: &str = "this build has no CUDA back end";

/// A target, and whether it can be used here.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TargetInfo {
    /// The name that selects it.
    pub name: String,
    /// Whether it can run models on this machine.
    pub available: bool,
    /// What it is; or, if it is unavailable, why and what to install.
    pub detail: String,
}

/// Lists the targets.
pub fn targets() -> Vec<TargetInfo> {
    let info = |name: &str, found: Result<String>| TargetInfo {
        name: name.into(),
        available: found.is_ok(),
        detail: found.unwrap_or_else(|error| error.to_string()),
    };
    let cpu = CpuTarget::new(Some(1))
        .map(|_| format!("{} code from Cranelift, on {} threads", std::env::consts::ARCH, cores()));
    vec![
        info("cpu", cpu),
        info("cuda", Err(tenfuse_ir::error!(Device, "{NO_CUDA}"))),
        info("interp", Ok("the reference interpreter: slow, and no passes run".into())),
    ]
}

/// The cores that the process may use.
pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// As [`select`], for printing a stage, which needs no device.
pub(crate) fn select_for_stage(
    options: &CompileOptions,
    stage: &str,
) -> Result<Option<Arc<dyn Target>>> {
    let Choice::Named(name) = &options.target else { return select(options) };
    let implied = name == "auto" && ["cuda", "ptx", "resources"].contains(&stage);
    if !(implied || name == "cuda" || name.starts_with("cuda:")) {
        return select(options);
    }
    let arch = options.arch.as_deref().map(str::parse).transpose()?;
    Ok(Some(Arc::new(CudaTarget::for_listing(arch, options.tf32))))
}

/// The target that the options name, or `None` for the interpreter.
pub(crate) fn select(options: &CompileOptions) -> Result<Option<Arc<dyn Target>>> {
    if let Some(threads) = options.threads {
        let sane = (1..=MOST_THREADS).contains(&threads);
        ensure!(sane, Input, "the thread count must be from 1 to {MOST_THREADS}, not {threads}");
    }
    Ok(match &options.target {
        Choice::Custom(target) => Some(target.clone()),
        Choice::Named(name) => match name.as_str() {
            "interp" => None,
            "auto" | "cpu" => Some(Arc::new(CpuTarget::new(options.threads)?)),
            _ if name == "cuda" || name.starts_with("cuda:") => bail!(Device, "{NO_CUDA}"),
            _ => bail!(
                Input,
                "there is no target '{name}'; choose auto, cpu, cuda, cuda:N or interp"
            ),
        },
    })
}
