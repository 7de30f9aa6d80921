//! Everything that CI checks.

use std::process::Command;
use std::thread;

use anyhow::Result;

use crate::shell::{self, cargo, command, succeeds};
use crate::{c, cross, installs, layers, libraries, python, sim, tools};

/// Tests that need NVRTC or a device go in a test binary of this name, in any crate. Its manifest
/// says `test = false`, so that a plain `cargo test` leaves it out and no test has to skip itself.
const SIMULATED: [&str; 2] = ["--test", "simulated"];

/// The part of the numeric suite that always runs in the simulator. Each kernel costs a run of NVRTC
/// and one of g++, so the rest waits for `--full`.
const QUICK_ON_CUDA: [&str; 6] = [
    "contractions::the_example_encoder",
    "elementwise::",
    "movement::",
    "quantized::",
    "routines::",
    "schedules::",
];

const EVERYTHING: [&str; 2] = ["--workspace", "--locked"];

pub fn run(full: bool) -> Result<()> {
    lint()?;
    shell::run(&mut cargo_test())?;
    c::test()?;
    python::test()?;
    python::wheel()?;
    match sim::is_possible() {
        Ok(()) => simulated(full)?,
        Err(lack) => eprintln!("Skipped the tests of CUDA: {lack}"),
    }
    if full { long_runs() } else { Ok(()) }
}

fn cargo_test() -> Command {
    let mut test = cargo(&["test"]);
    test.args(EVERYTHING).env("INSTA_UPDATE", "no");
    test
}

fn lint() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !succeeds(&mut cargo(&[subcommand, "--version"])) {
            shell::run(&mut command("rustup", &["component", "add", component]))?;
        }
    }
    shell::run(&mut cargo(&["fmt", "--all", "--check"]))?;
    layers::check()?;
    let deny = tools::rust_program("cargo-deny", "0.19.0")?;
    shell::run(&mut command(deny, &["--locked", "check", "licenses"]))?;
    thread::scope(|scope| {
        // Installing Python's tools mostly waits for the network.
        let python = scope.spawn(python::lint);
        let mut clippy = cargo(&["clippy", "--all-targets"]);
        let rust = shell::run(clippy.args(SIMULATED).args(EVERYTHING).args(["--", "-Dwarnings"]));
        python.join().expect("it does not panic").and(rust)
    })
}

fn simulated(full: bool) -> Result<()> {
    let simulator = sim::prepare()?;
    shell::run(cargo_test().args(SIMULATED).envs(simulator.clone()))?;
    python::test_simulated(&simulator)?;
    let on_cuda = [
        ("TENFUSE_TEST_TARGETS", "cuda"),
        ("TENFUSE_TEST_SEEDS", "0..30"),
        ("TENFUSE_TEST_GRADIENT_SEEDS", "0..2"),
    ];
    let filters = if full { &[][..] } else { &QUICK_ON_CUDA };
    let mut numeric = cargo_test();
    shell::run(
        numeric.args(["--test", "numeric", "--"]).args(filters).envs(simulator).envs(on_cuda),
    )
}

fn long_runs() -> Result<()> {
    let mut doc = cargo(&["doc", "--no-deps", "--lib"]);
    shell::run(doc.args(EVERYTHING).env("RUSTDOCFLAGS", "-D warnings"))?;
    let actionlint = tools::from_conda("actionlint", "1.7.12")?.join("bin/actionlint");
    shell::run(&mut command(actionlint, &[".github/workflows/release.yml"]))?;
    cross::run(&[])?;
    installs::from_source(true)?;
    for features in ["", "cli", "cuda", "generate", "hub"] {
        let mut check = cargo(&["clippy", "--locked", "-ptenfuse-core", "--no-default-features"]);
        shell::run(check.args(["--features", features, "--", "-Dwarnings"]))?;
    }
    let wide = ["test", "--locked", "-p", "tenfuse-runtime-cpu", "--features", "wide-portable"];
    shell::run(&mut cargo(&wide))?;
    shell::run(cargo(&["package", "--allow-dirty"]).args(EVERYTHING))?;
    python::ray()?;
    libraries::test(&[])?;
    libraries::test_torch(&[])
}
