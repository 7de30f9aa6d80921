//! Programs that chores need, which are installed under `target/` on first use.

use std::env::consts::EXE_SUFFIX;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::shell::{self, cargo, command, succeeds};

fn home(name: &str, version: &str) -> PathBuf {
    shell::target().join("tools").join(format!("{name}-{version}"))
}

/// The folder that a package from conda-forge is installed in.
pub fn from_conda(name: &str, version: &str) -> Result<PathBuf> {
    let home = home(name, version);
    let done = home.join("installed");
    if !done.exists() {
        let mut create = command("micromamba", &["create", "--quiet", "--yes", "--prefix"]);
        create.arg(&home).args(["--override-channels", "--channel", "conda-forge"]);
        shell::run(create.arg(format!("{name}={version}")))
            .with_context(|| format!("installing {name}, which needs micromamba"))?;
        std::fs::write(done, "")?;
    }
    Ok(home)
}

/// The path of a program that is a crate. conda-forge's build of it saves minutes of compiling.
pub fn rust_program(name: &str, version: &str) -> Result<PathBuf> {
    let program = home(name, version).join("bin").join(format!("{name}{EXE_SUFFIX}"));
    if program.exists() {
        return Ok(program);
    }
    if succeeds(&mut command("micromamba", &["--version"])) {
        from_conda(name, version)?;
    } else {
        let mut install = cargo(&["install", "--locked", "--debug", name, "--version", version]);
        shell::run(install.arg("--root").arg(home(name, version)))?;
    }
    Ok(program)
}
