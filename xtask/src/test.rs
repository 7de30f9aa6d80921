//! Everything that CI checks.

use anyhow::Result;

use crate::shell::{self, cargo, command, succeeds};

pub fn run() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !succeeds(&mut cargo(&[subcommand, "--version"])) {
            shell::run(&mut command("rustup", &["component", "add", component]))?;
        }
    }
    shell::run(&mut cargo(&["fmt", "--all", "--check"]))?;
    let everything = ["--workspace", "--locked"];
    shell::run(
        cargo(&["clippy", "--all-targets"]).args(everything).args(["--", "-D", "warnings"]),
    )?;
    let mut doc = cargo(&["doc", "--no-deps", "--lib"]);
    shell::run(doc.args(everything).env("RUSTDOCFLAGS", "-D warnings"))?;
    shell::run(cargo(&["test"]).args(everything).env("INSTA_UPDATE", "no"))
}
