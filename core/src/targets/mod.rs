//! Choosing a target at run time.

#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;

use std::sync::Arc;

use tenfuse_backend_cranelift::CpuTarget;
use tenfuse_host::{MOST_THREADS, default_threads};
use tenfuse_ir::graph::Precompiled;
use tenfuse_ir::kernel::Kernel;
use tenfuse_ir::{Device, ErrorKind, Result, Target, ensure, error};

use crate::options::{Choice, CompileOptions};

const INTERPRETER: &str = "interp";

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
    /// Whether it compiles models, as every target but the interpreter does.
    #[doc(hidden)]
    pub compiles: bool,
}

/// Lists the targets.
pub fn targets() -> Vec<TargetInfo> {
    let info = |name: &str, found: Result<String>| TargetInfo {
        name: name.into(),
        available: found.is_ok(),
        detail: found.unwrap_or_else(|error| error.to_string()),
        compiles: true,
    };
    let cpu = CpuTarget::new(Some(1)).map(|_| {
        format!("{} code from Cranelift, on {} threads", std::env::consts::ARCH, default_threads())
    });
    let mut listed = vec![info("cpu", cpu)];
    let gpus = cuda::survey().unwrap_or_else(|error| vec![Err(error)]);
    listed.extend(gpus.into_iter().enumerate().map(|(ordinal, found)| match ordinal {
        0 => info("cuda", found),
        _ => info(&format!("cuda:{ordinal}"), found),
    }));
    let interpreter = Ok("the reference interpreter: slow, and no passes run".into());
    listed.push(TargetInfo { compiles: false, ..info(INTERPRETER, interpreter) });
    listed
}

/// The threads that the options ask for.
pub(crate) fn threads(options: &CompileOptions) -> Result<usize> {
    let threads = options.threads.unwrap_or_else(default_threads);
    let sane = (1..=MOST_THREADS).contains(&threads);
    ensure!(sane, Input, "the thread count must be from 1 to {MOST_THREADS}, not {threads}");
    Ok(threads)
}

/// A target's name, understood.
enum Kind {
    Auto,
    Cpu,
    Cuda(usize),
    Interpreter,
}

impl Kind {
    fn parse(name: &str) -> Result<Self> {
        Ok(match name {
            "auto" => Self::Auto,
            "cpu" => Self::Cpu,
            "cuda" => Self::Cuda(0),
            INTERPRETER => Self::Interpreter,
            _ => Self::Cuda(name.strip_prefix("cuda:").and_then(|n| n.parse().ok()).ok_or_else(
                || {
                    error!(
                        Input,
                        "there is no target '{name}'; choose auto, cpu, cuda, cuda:N or interp"
                    )
                },
            )?),
        })
    }
}

/// Whether a name selects a target, available or not.
#[cfg(feature = "cli")]
pub(crate) fn is_name(name: &str) -> bool {
    Kind::parse(name).is_ok()
}

/// Whether the options allow the target that writes object files.
pub(crate) fn writes_objects(options: &CompileOptions) -> bool {
    let Choice::Named(name) = &options.target else { return false };
    matches!(Kind::parse(name), Ok(Kind::Auto | Kind::Cpu))
}

/// What a module knows of the device that it runs on.
pub(crate) struct DeviceInfo {
    pub name: String,
    /// As [`Device::is_host`].
    pub is_host: bool,
    /// Whether an output may share its memory with an input, a weight or another output.
    pub aliases_outputs: bool,
}

impl DeviceInfo {
    /// Asks a device, where `None` is the interpreter.
    pub fn of(device: Option<&dyn Device>) -> Self {
        Self {
            name: device.map_or(INTERPRETER, Device::name).into(),
            is_host: device.is_none_or(Device::is_host),
            aliases_outputs: device.is_none(),
        }
    }
}

/// The target that the options name, or `None` for the interpreter.
pub(crate) fn select(options: &CompileOptions) -> Result<Option<Arc<dyn Target>>> {
    choose(options, None)
}

/// As [`select`], for printing a stage. That needs no device, and a stage that only one target has
/// settles what `auto` means.
pub(crate) fn select_for_stage(
    options: &CompileOptions,
    stage: &str,
) -> Result<Option<Arc<dyn Target>>> {
    choose(options, Some(stage))
}

/// A GPU's target that needs no device.
pub(crate) struct Offline {
    pub target: Arc<dyn Target>,
    /// Compiles kernels to machine code that a later target can be given.
    pub precompile: Box<Precompile>,
}

type Precompile = dyn Fn(&[Kernel]) -> Result<Precompiled>;

/// The CUDA target that a saved model's kernels are for. There is one if the options name it, or
/// leave the target open and name an architecture.
pub(crate) fn select_for_saving(options: &CompileOptions) -> Result<Option<Offline>> {
    let Choice::Named(name) = &options.target else { return Ok(None) };
    cuda::check_arch(options)?;
    let ordinal = match (Kind::parse(name)?, &options.arch) {
        (Kind::Cuda(ordinal), _) => ordinal,
        (Kind::Auto, Some(_)) => 0,
        _ => return Ok(None),
    };
    cuda::offline(ordinal, options).map(Some)
}

fn choose(options: &CompileOptions, stage: Option<&str>) -> Result<Option<Arc<dyn Target>>> {
    options.threads.map(|_| threads(options)).transpose()?;
    cuda::check_arch(options)?;
    let kind = match &options.target {
        Choice::Custom(target) => return Ok(Some(target.clone())),
        Choice::Named(name) => match (Kind::parse(name)?, stage) {
            (Kind::Auto, Some("clif" | "asm")) => Kind::Cpu,
            (Kind::Auto, Some("cuda" | "ptx" | "resources")) => Kind::Cuda(0),
            (kind, _) => kind,
        },
    };
    Ok(Some(match (kind, stage) {
        (Kind::Interpreter, _) => return Ok(None),
        (Kind::Cpu, _) => Arc::new(CpuTarget::new(Some(threads(options)?))?),
        (Kind::Cuda(ordinal), None) => cuda::open(ordinal, options)?,
        (Kind::Cuda(ordinal), Some(_)) => cuda::offline(ordinal, options)?.target,
        (Kind::Auto, _) => match cuda::open(0, options) {
            Ok(target) => target,
            Err(error) if error.kind() == ErrorKind::Input => return Err(error),
            Err(_) => Arc::new(CpuTarget::new(Some(threads(options)?))?),
        },
    }))
}
