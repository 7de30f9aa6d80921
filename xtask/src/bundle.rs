//! A folder that tests and times tenfuse on a GPU host with no Rust and no network.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{self, cargo, command};

const NAME: &str = "gpu-bundle";
const SCRIPT: &str = "check_gpu.py";
const LIMIT_MIB: f64 = 50.0;

pub fn run() -> Result<()> {
    let folder = shell::target().join(NAME);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    for (name, program) in build()? {
        shell::run_quietly(command("strip", &["-o"]).arg(folder.join(name)).arg(program))?;
    }
    fs::copy(shell::root().join("xtask").join(SCRIPT), folder.join(SCRIPT))?;

    let sizes = fs::read_dir(&folder)?.map(|entry| Ok(entry?.metadata()?.len()));
    let mib = sizes.sum::<Result<u64>>()? as f64 / f64::from(1 << 20);
    ensure!(mib < LIMIT_MIB, "the bundle has {mib:.1} MiB, and the limit is {LIMIT_MIB}");
    let archive = format!("{NAME}.tar.gz");
    shell::run_quietly(command("tar", &["-czf", &archive, NAME]).current_dir(shell::target()))?;
    println!("{} ({mib:.1} MiB) and {archive} beside it", folder.display());
    println!("On the GPU host, run: python3 {NAME}/{SCRIPT}");
    Ok(())
}

/// Builds the command line and the numeric suite, and says where each is.
fn build() -> Result<Vec<(&'static str, PathBuf)>> {
    let mut build = cargo(&["build", "--release", "--locked", "--package", "tenfuse"]);
    build.args([
        "--bin",
        "tenfuse",
        "--test",
        "numeric",
        "--message-format=json-render-diagnostics",
    ]);
    let output = build.stderr(Stdio::inherit()).output().context("starting cargo")?;
    ensure!(output.status.success(), "the release build failed");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let messages: Vec<Value> = messages.collect::<Result<_, _>>()?;
    let find = |name| {
        let mut named = messages.iter().filter(|message| message["target"]["name"] == name);
        let path = named.find_map(|message| message["executable"].as_str());
        Ok((name, path.with_context(|| format!("cargo did not build {name}"))?.into()))
    };
    ["tenfuse", "numeric"].into_iter().map(find).collect()
}
