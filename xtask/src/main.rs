//! Project chores: `cargo xtask --help`.

#![forbid(unsafe_code)]

mod bench;
mod bundle;
mod c;
mod cross;
mod dist;
mod fuzz;
mod installs;
mod layers;
mod libraries;
mod notices;
mod parsers;
mod python;
mod shell;
mod sim;
mod system;
mod test;
mod tools;

use std::ffi::OsString;

use clap::Parser;

/// Project chores.
#[derive(Parser)]
enum Task {
    /// Check formatting and lints, and run the tests
    Test {
        /// Add the long runs, such as other platforms and PyTorch (see docs/testing.md)
        #[arg(long)]
        full: bool,
    },
    /// Check and test only the Python package
    Python,
    /// Rewrite the Python stubs from the tables of the extension module
    Stubs,
    /// Build, install and test an unoptimised wheel
    Wheel,
    /// Run libraries on tenfuse and on ONNX Runtime, and compare (see docs/python.md)
    Libraries {
        /// Only these libraries
        names: Vec<String>,
    },
    /// Install PyTorch, and test the back end and .pt2 files against it (see docs/pytorch.md)
    Torch {
        /// Further options for pytest
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Test only object files and the C library
    C,
    /// Compile for macOS, and run on AArch64 and Windows in emulators (see docs/platforms.md)
    Cross {
        /// The platforms, if not all
        #[arg(value_parser = cross::PLATFORMS)]
        names: Vec<String>,
    },
    /// Put the binary, the C library, the wheels, the sdist and the licences in target/dist
    Dist(dist::Options),
    /// Install from the sdist, from git and with `cargo install`, and try each
    Installs {
        /// Build unoptimised
        #[arg(long)]
        dev: bool,
    },
    /// Fuzz the readers of ONNX, text IR, .pt2, .tfx and tensor files
    FuzzParsers {
        /// The readers to fuzz, if not all
        #[arg(value_parser = parsers::PARSERS)]
        names: Vec<String>,
        /// How long to fuzz each of them
        #[arg(long, default_value_t = 600)]
        seconds: u64,
    },
    /// Race ONNX Runtime, OpenVINO and PyTorch (see docs/performance.md)
    Bench(bench::Options),
    /// Check random graphs against the interpreter (see docs/testing.md)
    Fuzz {
        /// Check CUDA in the simulator, and not the CPU
        #[arg(long)]
        sim: bool,
        /// Further options, which `cargo xtask fuzz -- --help` lists
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Compare with ONNX Runtime on random models (see docs/testing.md)
    FuzzOnnx {
        /// Further options, which `cargo xtask fuzz-onnx -- --help` lists
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run a command with a simulated GPU (see docs/cuda-sim.md)
    CudaSim {
        /// The command and its arguments
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Pack what tests and times tenfuse on a GPU host that has only PyTorch
    GpuBundle {
        /// Build unoptimised and make no archive, for a quick rehearsal
        #[arg(long)]
        dev: bool,
    },
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Test { full } => test::run(full),
        Task::Python => python::lint().and_then(|()| python::test()),
        Task::Stubs => python::stubs(),
        Task::Wheel => python::wheel(),
        Task::Libraries { names } => libraries::test(&names),
        Task::Torch { arguments } => libraries::test_torch(&arguments),
        Task::C => c::test(),
        Task::Cross { names } => cross::run(&names),
        Task::Dist(options) => dist::run(&options),
        Task::Installs { dev } => installs::from_source(dev),
        Task::FuzzParsers { names, seconds } => parsers::run(&names, seconds),
        Task::Bench(options) => bench::run(&options),
        Task::Fuzz { sim, arguments } => fuzz::run(sim, &arguments),
        Task::FuzzOnnx { arguments } => python::fuzz_onnx(&arguments),
        Task::CudaSim { command } => sim::run(&command),
        Task::GpuBundle { dev } => bundle::run(dev),
    }
}
