//! Gathering what a release ships.

use std::env::consts::{ARCH, EXE_SUFFIX};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::shell::{self, cargo, command};
use crate::{installs, notices, python, tools};

/// The pattern for `license-files` in pyproject.toml takes this into a wheel.
const NOTICES: &str = "LICENSE-THIRD-PARTY";
/// A wheel for Linux needs no later glibc than 2.28.
const GLIBC: u32 = 28;
const FEATURES: [&str; 2] = ["--features", "aarch64-objects"];

/// Options of `cargo xtask dist`.
#[derive(clap::Args)]
pub struct Options {
    /// Build unoptimised, to try the packaging quickly
    #[arg(long)]
    dev: bool,
    /// On Linux, the architectures to make wheels for
    #[arg(long, value_name = "ARCH", value_delimiter = ',', default_value = "x86_64,aarch64")]
    #[arg(value_parser = ["x86_64", "aarch64", "none"])]
    wheels: Vec<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let folder = shell::target().join("dist");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    programs(options.dev, &folder)?;
    fs::write(folder.join(NOTICES), notices::text()?)?;
    if options.wheels != ["none"] {
        python::install_packaging()?;
        shell::run(python::tool("maturin", &["sdist", "--out"]).arg(&folder))?;
        let beside_ours = shell::root().join(NOTICES);
        fs::copy(folder.join(NOTICES), &beside_ours)?;
        let built = wheels(options, &folder);
        fs::remove_file(beside_ours)?;
        built?;
        let is_native = |wheel: &PathBuf| {
            !cfg!(target_os = "linux") || wheel.to_string_lossy().ends_with(&format!("{ARCH}.whl"))
        };
        for wheel in wheels_in(&folder)?.filter(is_native) {
            installs::with_pip(&wheel, options.dev)?;
        }
    }
    println!("{}", folder.display());
    Ok(())
}

/// The binary and the C library for this machine.
fn programs(dev: bool, folder: &Path) -> Result<()> {
    let ours = ["runtime-c/include/tenfuse.h", "LICENSE-MIT", "LICENSE-APACHE"];
    let mut files = Vec::from(ours.map(|file| shell::root().join(file)));
    let library = if cfg!(target_env = "msvc") { "tenfuse_rt.lib" } else { "libtenfuse_rt.a" };
    for (package, features, optimised, name) in [
        ("tenfuse", &FEATURES[..], "release", &*format!("tenfuse{EXE_SUFFIX}")),
        ("tenfuse-rt", &[], "c-library", library),
    ] {
        let (profile, built) = if dev { ("dev", "debug") } else { (optimised, optimised) };
        let mut build = cargo(&["build", "--locked", "--profile", profile, "--package", package]);
        shell::run(build.args(features))?;
        files.push(shell::target().join(built).join(name));
    }
    for file in files {
        let copy = folder.join(file.file_name().unwrap_or_default());
        fs::copy(&file, copy).with_context(|| format!("copying {}", file.display()))?;
    }
    if !dev && cfg!(target_os = "linux") {
        // Linking it whole leaves a few symbols of Rust's own, which any other Rust library has too.
        let mut weaken = command("objcopy", &["-w", "-W", "rust_eh_personality", "-W", "_R*"]);
        shell::run(weaken.arg(folder.join(library)))?;
    }
    Ok(())
}

fn wheels(options: &Options, folder: &Path) -> Result<()> {
    if !cfg!(target_os = "linux") {
        return shell::run(python::wheel_builder(options.dev, folder)?.args(FEATURES));
    }
    for architecture in options.wheels.iter().filter(|it| *it != "none") {
        let triple = format!("{architecture}-unknown-linux-gnu");
        let mut build = python::wheel_builder(options.dev, folder)?;
        // zig links against an old glibc, whatever this machine has.
        build.args(FEATURES).args(["--zig", "--target", &triple]);
        build.arg(format!("--compatibility=manylinux_2_{GLIBC}"));
        build.env("CARGO_ZIGBUILD_PYTHON_PATH", python::tool("python", &[]).get_program());
        if architecture != ARCH {
            tools::standard_library(&triple, &mut build)?;
        }
        shell::run(&mut build)?;
    }
    for wheel in wheels_in(folder)? {
        let report = shell::output(python::tool("auditwheel", &["show"]).arg(&wheel))?;
        let is_portable = glibc_needed(&report).is_some_and(|minor| minor <= GLIBC);
        ensure!(is_portable, "{} needs more than manylinux_2_{GLIBC}:\n{report}", wheel.display());
    }
    Ok(())
}

fn wheels_in(folder: &Path) -> Result<impl Iterator<Item = PathBuf>> {
    let files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    Ok(files.filter(|path| path.extension().is_some_and(|it| it == "whl")))
}

/// The minor version in the tag that auditwheel finds a wheel consistent with. It quotes that first.
fn glibc_needed(report: &str) -> Option<u32> {
    report.split('"').nth(1)?.strip_prefix("manylinux_2_")?.split('_').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verdict_of_auditwheel_counts_and_not_the_name_of_the_file() {
        let report = |tag| {
            format!(
                "t-manylinux_2_28_x86_64.whl is consistent with the following platform tag:\n\
                 \"{tag}\".\n\nThis constrains the platform tag to \"manylinux_2_17_x86_64\"."
            )
        };
        assert_eq!(glibc_needed(&report("manylinux_2_34_x86_64")), Some(34));
        assert_eq!(glibc_needed(&report("linux_x86_64")), None);
    }
}
