//! Running one graph on a back end, in the ways that a seed chooses.

use std::ops::AddAssign;

use tenfuse::{CompileOptions, Module, Outputs};
use tenfuse_backend_cranelift::CpuTarget;
use tenfuse_backend_cuda::CudaTarget;
use tenfuse_ir::{DType, Error, Graph, Result, Target, Tensor};
use tenfuse_passes::Pipeline;

use crate::data::{Call, is_large};
use crate::export::check_export;
use crate::judge::Judge;
use crate::{Guarded, Placement, Rng};

const WIDTHS: [usize; 3] = [512, 256, 128];

/// What to compare with the interpreter.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Backend {
    /// The CPU, at every optimisation level, and at times without one pass or in mixed precision.
    Cpu,
    /// The CPU, at the highest level, with each width of generated code that this processor has.
    Widths,
    /// A GPU, real or simulated, at one level: mostly the highest, since compiling is slow.
    Cuda,
    /// The interpreter, on the graph as it comes back from an ONNX file.
    Onnx,
}

/// How much was compared. A run in which most calls are refused, or most elements are NaN or let
/// off, has shown little.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// Calls of a compiled module.
    pub calls: usize,
    /// Those that failed in the interpreter too.
    pub refused: usize,
    /// The elements of the other calls' outputs.
    pub elements: usize,
    /// Those that should be NaN or infinite.
    pub not_finite: usize,
    /// Those that differ, but that rounding errors can change in kind.
    pub excused: usize,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.calls += other.calls;
        self.refused += other.refused;
        self.elements += other.elements;
        self.not_finite += other.not_finite;
        self.excused += other.excused;
    }
}

#[derive(Clone, Copy, Debug)]
struct Setup {
    level: u8,
    threads: usize,
    /// The most bits in a vector of the CPU's generated code.
    width: usize,
    placement: Placement,
    without: Option<&'static str>,
    mixed: Option<DType>,
}

impl Backend {
    fn setups(self, seed: u64) -> Vec<Setup> {
        let mut rng = Rng::keyed(seed, "setups");
        let levels = match self {
            Self::Cpu => vec![0, 1, 2, 3],
            Self::Onnx => return Vec::new(),
            Self::Widths => vec![3; WIDTHS.len()],
            Self::Cuda => vec![rng.pick(&[0, 1, 2, 3, 3, 3, 3, 3, 3, 3, 3, 3])],
        };
        let placements = [
            Placement::BeforeGuard,
            Placement::Arena,
            Placement::BeforeGuard,
            Placement::AfterGuard,
        ];
        let placements = placements.into_iter().cycle().skip(rng.below(4));
        let setup = |(level, placement)| Setup {
            level,
            threads: 1,
            width: WIDTHS[0],
            placement,
            without: None,
            mixed: None,
        };
        let mut setups: Vec<Setup> = levels.into_iter().zip(placements).map(setup).collect();
        if self == Self::Widths {
            let widest = CpuTarget::new(Some(1)).map_or(WIDTHS[0], |target| target.width());
            let each = setups.into_iter().zip(WIDTHS).filter(|&(_, width)| width <= widest);
            return each.map(|(setup, width)| Setup { width, ..setup }).collect();
        }
        if self == Self::Cpu && is_large(seed) {
            setups.push(Setup { threads: 3, ..setups[3] });
        }
        let (last, passes) = (setups[setups.len() - 1], Pipeline::pass_names());
        let variant = match rng.below(12) {
            0 => Setup { without: Some(rng.pick(&passes)), threads: 1, ..last },
            1 => Setup { mixed: Some(rng.pick(&[DType::F16, DType::BF16])), threads: 1, ..last },
            _ => return setups,
        };
        if self == Self::Cuda {
            setups.clear();
        }
        setups.push(variant);
        setups
    }

    fn compile(self, graph: &Graph, setup: Setup, options: &CompileOptions) -> Result<Module> {
        let target: Box<dyn Target> = match self {
            Self::Cpu | Self::Widths | Self::Onnx => {
                Box::new(CpuTarget::new(Some(setup.threads))?.with_width(setup.width))
            }
            Self::Cuda => Box::new(CudaTarget::new(0, None, false, None)?),
        };
        let options = options.clone().custom_target(Guarded::new(target, setup.placement));
        let options = setup.without.into_iter().fold(options, CompileOptions::disable_pass);
        let options = setup.mixed.into_iter().fold(options, CompileOptions::precision);
        tenfuse::compile(graph, &options.opt_level(setup.level).threads(1))
    }
}

/// Compiles a graph and calls it at several sizes. An error says how it departs from the interpreter.
pub fn check(graph: &Graph, seed: u64, backend: Backend) -> Result<Tally, String> {
    check_with(graph, seed, backend, &CompileOptions::new())
}

/// As [`check`], with options such as a further pass.
pub fn check_with(
    graph: &Graph,
    seed: u64,
    backend: Backend,
    options: &CompileOptions,
) -> Result<Tally, String> {
    if backend == Backend::Onnx {
        return check_export(graph, seed, options);
    }
    let reopened = || tenfuse::load_bytes(tenfuse::save_to_bytes(graph)?);
    let subject = if Rng::keyed(seed, "saved").chance(8) { reopened() } else { Ok(graph.clone()) };
    let subject = subject.map_err(|error| format!("saving and loading: {error}"))?;
    let compile = |setup| match backend.compile(&subject, setup, options) {
        Ok(module) => Ok((setup, module)),
        Err(error) => Err(format!("{setup:?}: compiling: {error}")),
    };
    let modules: Vec<_> =
        backend.setups(seed).into_iter().map(compile).collect::<Result<_, _>>()?;

    let mut tally = Tally::default();
    for call in Call::ALL {
        let inputs = call.inputs(graph, seed).map_err(|error| error.to_string())?;
        let mut judge = Judge::new(graph, inputs.iter().map(|(_, x)| x.clone()).collect());
        let mut previous: Option<Outputs> = None;
        for (setup, module) in &modules {
            let located = |fault: String| format!("{setup:?}, {call:?} call: {fault}");
            let outputs = module.run(&inputs);
            setup.mixed.into_iter().for_each(|half| judge.allow(half));
            tally += compare(&mut judge, outputs.as_ref()).map_err(located)?;
            if let (Ok(outputs), Some(previous), 2..) = (&outputs, &previous, setup.threads)
                && !previous.iter().zip(outputs.iter()).all(|((_, a), (_, b))| are_identical(a, b))
            {
                return Err(located("the bits depend on the number of threads".into()));
            }
            previous = outputs.ok();
        }
    }
    Ok(tally)
}

pub(crate) fn compare(
    judge: &mut Judge,
    outputs: Result<&Outputs, &Error>,
) -> Result<Tally, String> {
    let call = Tally { calls: 1, ..Tally::default() };
    match (outputs, &judge.expected) {
        (Ok(outputs), Ok(expected)) => {
            let elements = expected.iter().map(Tensor::len).sum();
            let floats = expected.iter().filter(|x| x.dtype().is_float()).flat_map(Tensor::scalars);
            let not_finite = floats.filter(|x| !x.to_f64().is_finite()).count();
            let excused = judge.verdict(&outputs.iter().map(|(_, x)| x).collect::<Vec<_>>())?;
            Ok(Tally { elements, not_finite, excused, ..call })
        }
        (Err(got), Err(expected)) if got.kind() == expected.kind() => {
            Ok(Tally { refused: 1, ..call })
        }
        // A fused kernel never looks up an element that no output needs.
        (Ok(_), Err(expected)) if expected.to_string().contains(": index ") => {
            Ok(Tally { refused: 1, ..call })
        }
        (Ok(_), Err(expected)) => Err(format!("it succeeds, and should say: {expected}")),
        (Err(got), _) => Err(format!("it fails: {got}")),
    }
}

/// Whether two tensors have the same bits, but for those of their NaNs.
fn are_identical(a: &Tensor, b: &Tensor) -> bool {
    a.scalars().zip(b.scalars()).all(|(x, y)| x == y || x.to_f64().is_nan() && y.to_f64().is_nan())
}
