//! Everything that CI checks.

use anyhow::Result;

use crate::shell::{self, cargo, command, succeeds};
use crate::{c, cross, layers, libraries, python, sim, tools};

/// Tests that need NVRTC or a device go in a test binary of this name, in any crate. Its manifest
/// says `test = false`, so that a plain `cargo test` leaves it out and no test has to skip itself.
const SIMULATED: [&str; 2] = ["--test", "simulated"];

pub fn run(full: bool) -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !succeeds(&mut cargo(&[subcommand, "--version"])) {
            shell::run(&mut command("rustup", &["component", "add", component]))?;
        }
    }
    shell::run(&mut cargo(&["fmt", "--all", "--check"]))?;
    layers::check()?;
    let deny = tools::rust_program("cargo-deny", "0.19.0")?;
    shell::run(&mut command(deny, &["--locked", "check", "licenses"]))?;
    python::lint()?;
    let everything = ["--workspace", "--locked"];
    shell::run(
        cargo(&["clippy", "--all-targets"])
            .args(SIMULATED)
            .args(everything)
            .args(["--", "-D", "warnings"]),
    )?;
    let mut doc = cargo(&["doc", "--no-deps", "--lib"]);
    shell::run(doc.args(everything).env("RUSTDOCFLAGS", "-D warnings"))?;
    let test = || {
        let mut test = cargo(&["test"]);
        test.args(everything).env("INSTA_UPDATE", "no");
        test
    };
    shell::run(&mut test())?;
    c::test()?;
    python::test()?;
    if full {
        let wide = ["test", "--locked", "-p", "tenfuse-runtime-cpu", "--features", "wide-portable"];
        shell::run(&mut cargo(&wide))?;
        python::ray()?;
        libraries::test(&[])?;
        libraries::test_torch(&[])?;
        for features in ["", "cli", "cuda", "generate", "hub"] {
            let check =
                ["clippy", "--locked", "-p", "tenfuse-core", "--no-default-features", "--features"];
            shell::run(cargo(&check).args([features, "--", "-D", "warnings"]))?;
        }
        let mut package = cargo(&["package", "--allow-dirty"]);
        shell::run(package.args(everything))?;
        let actionlint = tools::from_conda("actionlint", "1.7.12")?.join("bin/actionlint");
        shell::run(&mut command(actionlint, &[".github/workflows/release.yml"]))?;
        cross::run(&[])?;
    }
    python::wheel()?;

    if let Err(lack) = sim::is_possible() {
        eprintln!("Skipped the tests of CUDA: {lack}");
        return Ok(());
    }
    let simulator = sim::prepare()?;
    shell::run(test().args(SIMULATED).envs(simulator.clone()))?;
    python::test_simulated(&simulator)?;
    // Each kernel costs a run of NVRTC and one of g++, so there are fewer random graphs.
    let on_cuda = [
        ("TENFUSE_TEST_TARGETS", "cuda"),
        ("TENFUSE_TEST_SEEDS", "0..30"),
        ("TENFUSE_TEST_GRADIENT_SEEDS", "0..2"),
    ];
    shell::run(test().args(["--test", "numeric"]).envs(simulator).envs(on_cuda))
}
