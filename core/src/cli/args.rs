//! The command line's grammar. What it refuses is bad usage, and exits with status 2.

use std::path::PathBuf;

use crate::{CompileOptions, DType, Graph, GroupBy, RunOptions, Scheme, TuneOptions};
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, Parser, Subcommand, ValueEnum, value_parser};
use tenfuse_ir::graph::Given;
use tenfuse_passes::Pipeline;

use super::inputs::Inputs;
use super::tune::Tune;

const STAGES: [&str; 12] = [
    "graph",
    "optimized",
    "fused",
    "dot",
    "kernels",
    "bytecode",
    "clif",
    "asm",
    "cuda",
    "ptx",
    "resources",
    "object",
];

/// A tensor compiler for the CPU and NVIDIA GPUs.
#[derive(Parser)]
#[command(name = "tenfuse", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a model once, and print or save its outputs
    Run {
        #[command(flatten)]
        call: Call,
        /// Write the outputs to an .npz or .safetensors file
        #[arg(long, value_name = "FILE", value_parser = tensor_archive)]
        output: Option<PathBuf>,
    },
    /// Time steady-state runs
    Bench {
        #[command(flatten)]
        call: Call,
        /// How long to keep running
        #[arg(long, value_name = "S", default_value_t = 3.0, value_parser = seconds)]
        seconds: f64,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Show where the time of a run goes
    Profile {
        #[command(flatten)]
        call: Call,
        /// How to print it
        #[arg(long, value_enum, default_value_t = Format::Table)]
        format: Format,
        /// Add rows up by the kind of kernel, the model's operators or its modules
        #[arg(long, value_name = "BY")]
        #[arg(value_parser = PossibleValuesParser::new(["kind", "operator", "module"]).try_map(|by| by.parse::<GroupBy>()))]
        group_by: Option<GroupBy>,
        /// Add the CPU's hardware counters, where the system has them
        #[arg(long)]
        counters: bool,
    },
    /// Compare the target with the interpreter, and name the first node that diverges or makes a NaN
    ///
    /// With --quantize, compare the result with the original instead, and list the layers that lose most.
    Check {
        #[command(flatten)]
        call: Call,
    },
    /// Show a model's inputs, outputs, sizes, operators, weights and memory
    Inspect {
        #[command(flatten)]
        call: Call,
    },
    /// Write a model as a .tfx or .onnx file, or print a stage of compiling it
    Compile {
        #[command(flatten)]
        model: Model,
        /// The stage
        #[arg(long, value_name = "STAGE", value_parser = STAGES)]
        emit: Option<String>,
        /// The .tfx or .onnx file, or a file for the stage; a graph's large weights go beside it
        #[arg(short, long, value_name = "PATH", required_unless_present = "emit")]
        #[arg(required_if_eq("emit", "object"))]
        output: Option<PathBuf>,
        #[command(flatten)]
        object: Object,
        /// With --tune: a symbolic size to tune for
        #[arg(long, value_name = "NAME=N", value_parser = named::<usize>, requires = "tune")]
        dim: Vec<(String, usize)>,
    },
    /// Write a model with its gradients as further outputs, named d{OUTPUT}_d{NAME}
    Grad {
        #[command(flatten)]
        model: Source,
        /// The output to differentiate; it is summed unless it is a scalar
        #[arg(long, value_name = "OUTPUT")]
        of: String,
        /// The inputs and weights to differentiate it by
        #[arg(long, value_name = "A,B", value_delimiter = ',', required = true)]
        wrt: Vec<String>,
        /// Add an input of this name that weighs each element of the output
        #[arg(long, value_name = "NAME")]
        cotangent: Option<String>,
        /// A .tfx or .onnx file, or a .tfir file with its large weights in a .safetensors file beside it
        #[arg(short, long, value_name = "PATH")]
        output: PathBuf,
    },
    /// Stream text from a language model
    #[cfg(feature = "generate")]
    Generate(super::generate::Request),
    /// List the targets, and what an unavailable one needs
    Targets,
    /// Print a script that makes a shell complete commands and options
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Json,
    /// For Perfetto
    Trace,
}

/// Where a model is.
#[derive(Args)]
pub struct Source {
    /// An .onnx, .pt2 or .tfx file, text IR (.tfir), or hf:OWNER/REPO/PATH
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    /// The branch, tag or commit of an hf: model [default: main]
    #[arg(long, value_name = "REV")]
    pub revision: Option<String>,
}

/// A model and how to compile it.
#[derive(Args)]
pub struct Model {
    #[command(flatten)]
    pub source: Source,
    /// auto, cpu, cuda, cuda:N or interp
    #[arg(long, value_name = "T", default_value = "auto", value_parser = target)]
    target: String,
    /// CPU threads [default: OMP_NUM_THREADS, or the cores that the process may use]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub threads: Option<usize>,
    /// The GPU architecture, such as sm_90 [default: the device's, or sm_80 without one]
    #[arg(long, value_name = "SM", value_parser = arch)]
    arch: Option<String>,
    /// Let a GPU round the operands of f32 contractions to TF32
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    tf32: Option<bool>,
    /// Mixed precision: f16 or bf16, or f32 for none. Inputs and outputs keep their types
    #[arg(long, value_name = "P", value_parser = precision)]
    pub precision: Option<DType>,
    /// Keep a node or a weight in f32 under --precision; may be repeated
    #[arg(long, value_name = "NAME", requires = "precision")]
    keep_f32: Vec<String>,
    /// Store weights as 8-bit or 4-bit integers
    #[arg(long, value_name = "SCHEME")]
    #[arg(value_parser = scheme())]
    pub quantize: Option<Scheme>,
    /// With --quantize: typical inputs, a file for each call, which give convolutions 8-bit activations
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "quantize")]
    pub calibration: Vec<PathBuf>,
    /// With --quantize: exempt the nodes and weights that match, with * for any text; may be repeated
    #[arg(long, value_name = "PATTERN", requires = "quantize")]
    pub keep: Vec<String>,
    /// With --quantize: the weights that share a scale, a multiple of 32 [default: 32 or a whole row]
    #[arg(long, value_name = "N", requires = "quantize")]
    pub block_size: Option<usize>,
    /// With --quantize: use all eight bits of whole rows and filters, which is slower without VNNI
    #[arg(long, requires = "quantize")]
    pub full_range: bool,
    /// 0: no optional rewrites and no fusion; 3: everything [default: a .tfx file's own, or 3]
    #[arg(short = 'O', value_name = "N", value_parser = value_parser!(u8).range(0..=3))]
    opt_level: Option<u8>,
    /// Leave out a pass, to find a faulty one
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(Pipeline::pass_names()))]
    disable_pass: Vec<String>,
    /// Print the time of each compiler pass to standard error
    #[arg(long)]
    pub time_passes: bool,
    #[command(flatten)]
    tune: Tune,
}

/// The choices that only an object file has.
#[derive(Args)]
pub struct Object {
    /// With --emit object: export tenfuse_object_NAME [default: the stem of the output]
    #[arg(long, value_name = "NAME")]
    pub name: Option<String>,
    /// With --emit object: the least processor to run on [default: x86-64-v3 if this one has it]
    #[arg(long, value_name = "CPU", value_parser = ["x86-64-v2", "x86-64-v3", "x86-64-v4", "armv8-a", "armv8.4-a", "native"])]
    pub cpu: Option<String>,
    /// With --emit object: the system to run on, such as x86_64-pc-windows-msvc [default: this one]
    #[arg(long)]
    pub triple: Option<String>,
    /// With --emit object: compile a training step that makes this output smaller
    #[arg(long, value_name = "LOSS")]
    pub train: Option<String>,
    /// With --train: the optimiser, with PyTorch's defaults
    #[arg(long, value_enum, default_value_t = Method::Adam, requires = "train")]
    pub optimizer: Method,
    /// With --train: the learning rate
    #[arg(long, value_name = "RATE", default_value_t = 1e-3, requires = "train")]
    pub learning_rate: f64,
    /// With --train: the weights to train, with * for any text [default: all that are trainable]
    #[arg(long, value_name = "A,B", value_delimiter = ',', requires = "train")]
    pub parameters: Option<Vec<String>>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Method {
    Sgd,
    Adam,
    Adamw,
}

/// A model and what to call it with.
#[derive(Args)]
pub struct Call {
    #[command(flatten)]
    pub model: Model,
    /// An .npz or .safetensors file, keyed by input name
    #[arg(long, value_name = "FILE")]
    pub inputs: Vec<PathBuf>,
    /// One input, from an .npy or ONNX .pb file
    #[arg(long, value_name = "NAME=FILE", value_parser = named::<PathBuf>)]
    pub input: Vec<(String, PathBuf)>,
    /// A symbolic size, for the inputs that are generated when none are given
    #[arg(long, value_name = "NAME=N", value_parser = named::<usize>)]
    pub dim: Vec<(String, usize)>,
    /// Fail before a call's intermediate values and outputs take more memory than this
    #[arg(long, value_name = "MIB")]
    memory_limit: Option<usize>,
}

impl Call {
    pub fn limits(&self) -> RunOptions {
        let bytes = self.memory_limit.map(|mib| mib.saturating_mul(1 << 20));
        bytes.into_iter().fold(RunOptions::new(), RunOptions::memory_limit)
    }

    /// The options, which with `--tune` are for the sizes of these inputs.
    pub fn options(&self, graph: &Graph, inputs: &Inputs) -> CompileOptions {
        let sizes = Given::default().with(inputs).sizes(&graph.input_ports());
        let sizes = Vec::from_iter(sizes.into_iter().map(|(name, size)| (name, size as usize)));
        self.model.tune.add_to(self.model.options(), |tune| tune.sizes(&sizes).lenient())
    }
}

impl Model {
    /// The options, which with `--tune` are for these sizes, or for guessed ones if there are none.
    pub fn options_at(&self, sizes: &[(String, usize)]) -> CompileOptions {
        let sized = |tune: TuneOptions| if sizes.is_empty() { tune } else { tune.sizes(sizes) };
        self.tune.add_to(self.options(), sized)
    }

    /// The options, apart from tuning.
    pub fn options(&self) -> CompileOptions {
        let options = CompileOptions::new().target(&self.target);
        let options = self.opt_level.into_iter().fold(options, CompileOptions::opt_level);
        let options = self.tf32.into_iter().fold(options, CompileOptions::tf32);
        let options = self.arch.iter().fold(options, |all, arch| all.arch(arch));
        let options = self.threads.into_iter().fold(options, CompileOptions::threads);
        let options = self.precision.into_iter().fold(options, CompileOptions::precision);
        let options = self.keep_f32.iter().fold(options, |options, name| options.keep_f32(name));
        self.disable_pass.iter().fold(options, |options, name| options.disable_pass(name))
    }
}

pub fn scheme() -> impl TypedValueParser<Value = Scheme> {
    PossibleValuesParser::new(["int8", "int4"]).try_map(|name| name.parse::<Scheme>())
}

fn named<T: std::str::FromStr<Err: std::fmt::Display>>(text: &str) -> Result<(String, T), String> {
    let (name, value) = text.split_once('=').ok_or("expected a name, then '=', then a value")?;
    Ok((name.into(), value.parse().map_err(|cause: T::Err| cause.to_string())?))
}

pub fn seconds(text: &str) -> Result<f64, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..1e9).contains(seconds));
    seconds.ok_or("expected a number of seconds".into())
}

pub fn target(text: &str) -> Result<String, String> {
    let known = crate::targets::is_name(text);
    known.then(|| text.into()).ok_or("expected auto, cpu, cuda, cuda:N or interp".into())
}

pub fn precision(text: &str) -> Result<DType, String> {
    let half = [DType::F16, DType::BF16, DType::F32].into_iter().find(|half| half.name() == text);
    half.ok_or("expected f16, bf16 or f32".into())
}

fn arch(text: &str) -> crate::Result<String> {
    // A build without CUDA refuses the target, whatever the architecture.
    #[cfg(feature = "cuda")]
    text.parse::<tenfuse_backend_cuda::Arch>()?;
    Ok(text.into())
}

fn tensor_archive(text: &str) -> Result<PathBuf, String> {
    let known = [".npz", ".safetensors"].iter().any(|end| text.to_ascii_lowercase().ends_with(end));
    known.then(|| text.into()).ok_or("expected a name that ends in .npz or .safetensors".into())
}

#[cfg(all(test, feature = "generate"))]
mod tests {
    use std::collections::BTreeMap;

    use clap::{Arg, CommandFactory};
    use tenfuse_ir::list;

    fn spelling(arg: &Arg) -> String {
        let short = arg.get_short().filter(|_| arg.get_long().is_some());
        let values = arg.get_possible_values();
        let defaults = arg.get_default_values().iter().map(|value| value.to_string_lossy());
        let notes = [
            ("also -", list(short)),
            ("one of ", list(values.iter().map(|value| value.get_name()))),
            ("default ", list(defaults)),
            ("", list(arg.is_required_set().then_some("required"))),
        ];
        let notes = notes.iter().filter(|(_, text)| !text.is_empty());
        notes.fold(arg.to_string(), |all, (label, text)| format!("{all}; {label}{text}"))
    }

    /// A release may add commands, optional flags and values. Any other change breaks scripts.
    #[test]
    fn the_flags_are_the_listed_ones() {
        let (mut cli, mut flags) = (super::Cli::command(), BTreeMap::<_, Vec<_>>::new());
        cli.build();
        for command in cli.get_subcommands() {
            for arg in command.get_arguments() {
                flags.entry(spelling(arg)).or_default().push(command.get_name());
            }
        }
        let lines =
            flags.iter().map(|(flag, commands)| format!("{flag}\n    {}\n", list(commands)));
        insta::assert_snapshot!("flags", lines.collect::<String>());
    }
}
