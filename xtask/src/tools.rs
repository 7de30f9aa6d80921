//! Programs that chores need, which are installed under `target/` on first use.

use std::env::consts::EXE_SUFFIX;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{self, cargo, command, succeeds};

fn home(name: &str, version: &str) -> PathBuf {
    shell::target().join("tools").join(format!("{name}-{version}"))
}

/// The folder that a package from conda-forge is installed in.
pub fn from_conda(name: &str, version: &str) -> Result<PathBuf> {
    from_conda_with(name, version, &[])
}

fn from_conda_with(name: &str, version: &str, options: &[&str]) -> Result<PathBuf> {
    let home = home(name, version);
    let done = home.join("installed");
    if !done.exists() {
        let mut create = command("micromamba", &["create", "--quiet", "--yes", "--prefix"]);
        create.arg(&home).args(["--override-channels", "--channel", "conda-forge"]).args(options);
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

/// Installs Debian's packages if this user may, and otherwise fails with the command that would.
pub fn from_debian(packages: &[&str]) -> Result<()> {
    let is_root = succeeds(&mut command("test", &["-w", "/var/lib/dpkg"]));
    ensure!(is_root, "it needs what `sudo apt-get install {}` gives", packages.join(" "));
    shell::run(&mut command("apt-get", &["update", "--quiet"]))?;
    let mut install = command("apt-get", &["install", "--yes", "--no-install-recommends"]);
    shell::run(install.args(packages).env("DEBIAN_FRONTEND", "noninteractive"))
}

/// Gives a Cargo or maturin command the standard library of another platform.
///
/// If the toolchain lacks it, it is compiled from conda-forge's copy of its source, which works where
/// rustup cannot download. Without micromamba, rustup is asked for it.
pub fn standard_library(triple: &str, build: &mut Command) -> Result<()> {
    let mut ask = command("rustc", &["--print=target-libdir", "--target", triple]);
    if Path::new(shell::output(&mut ask)?.trim()).is_dir() {
        return Ok(());
    }
    if !succeeds(&mut command("micromamba", &["--version"])) {
        return shell::run(&mut command("rustup", &["target", "add", triple]));
    }
    let version = shell::output(&mut command("rustc", &["--version"]))?;
    let version = version.split_whitespace().nth(1).context("rustc gives no version")?;
    let home = from_conda_with("rust-src", version, &["--no-deps"])?.canonicalize()?;
    build.arg("-Zbuild-std=std,panic_unwind").env("RUSTC_BOOTSTRAP", "1");
    // Cargo has no other way to look for the source outside the toolchain.
    build.env("__CARGO_TESTS_ONLY_SRC_ROOT", home.join("lib/rustlib/src/rust/library"));
    Ok(())
}
