//! A folder that tests and times tenfuse on a GPU host with no Rust and no network.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::python::copy_folder;
use crate::shell::{self, cargo, command};

const NAME: &str = "gpu-bundle";
const SCRIPT: &str = "check_gpu.py";
/// The Python package that the script imports.
const PACKAGE: &str = "gpu";
/// For the archive, which is what is carried to the host.
const LIMIT_MIB: f64 = 50.0;

pub fn run(dev: bool) -> Result<()> {
    let folder = shell::target().join(NAME);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    copy_folder(&shell::root().join("python/tenfuse"), &folder.join("tenfuse"))?;
    for (name, built) in ["tenfuse/_native.abi3.so", "numeric"].into_iter().zip(build(dev)?) {
        shell::run_quietly(command("strip", &["-o"]).arg(folder.join(name)).arg(built))?;
    }
    copy_scripts(&folder)?;
    if dev {
        println!("{}, for {SCRIPT} --rehearse", folder.display());
        return Ok(());
    }

    let archive = shell::target().join(format!("{NAME}.tar.gz"));
    let mut tar = command("tar", &["-czf"]);
    shell::run_quietly(tar.arg(&archive).arg(NAME).current_dir(shell::target()))?;
    let mib = fs::metadata(&archive)?.len() as f64 / f64::from(1 << 20);
    ensure!(mib < LIMIT_MIB, "the archive has {mib:.1} MiB, and the limit is {LIMIT_MIB}");
    println!("{} ({mib:.1} MiB), and the folder beside it", archive.display());
    println!("On the GPU host, run: python3 {NAME}/{SCRIPT} --out DIR");
    Ok(())
}

/// The files in a folder, at any depth.
fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files(&path)?);
        } else {
            found.push(path);
        }
    }
    Ok(found)
}

fn copy_scripts(folder: &Path) -> Result<()> {
    let home = shell::root().join("xtask");
    fs::create_dir_all(folder.join(PACKAGE))?;
    for path in files(&home.join(PACKAGE))?.into_iter().chain([home.join(SCRIPT)]) {
        if path.extension().is_some_and(|extension| extension == "py") {
            fs::copy(&path, folder.join(path.strip_prefix(&home)?))?;
        }
    }
    Ok(())
}

/// Builds the extension module, which holds the command line too, and the numeric suite.
fn build(dev: bool) -> Result<[PathBuf; 2]> {
    let mut build = cargo(&["build", "--locked", "--lib", "--test", "numeric"]);
    // The whole workspace has the features of the tests, and so reuses their work.
    let release = ["--release", "--package", "tenfuse", "--package", "tenfuse-python"];
    build.args(if dev { &["--workspace"][..] } else { &release });
    build.arg("--message-format=json-render-diagnostics");
    let output = build.stderr(Stdio::inherit()).output().context("starting cargo")?;
    ensure!(output.status.success(), "the build failed");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let messages: Vec<Value> = messages.collect::<Result<_, _>>()?;
    let find = |name: &str, field: &str| {
        let mut named = messages.iter().filter(|message| message["target"]["name"] == name);
        let path = named.find_map(|message| message.pointer(field)?.as_str());
        path.map(PathBuf::from).with_context(|| format!("cargo did not build {name}"))
    };
    Ok([find("tenfuse_python", "/filenames/0")?, find("numeric", "/executable")?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_script_passes_its_tests() {
        let folder = shell::target().join("gpu-bundle-scripts");
        if folder.exists() {
            fs::remove_dir_all(&folder).unwrap();
        }
        copy_scripts(&folder).unwrap();
        let mut tests = command("python3", &["xtask/tests/test_check_gpu.py"]);
        let ran = tests.env("BUNDLE", folder).output().unwrap();
        assert!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
    }

    /// A path that Cargo gives is one in the checkout, which a GPU host does not have.
    #[test]
    fn the_programs_know_no_path_in_the_checkout() {
        for folder in ["core/src", "python/src", "tenfuse/tests/numeric", "fuzz/src"] {
            for path in files(&shell::root().join(folder)).unwrap() {
                let source = fs::read_to_string(&path).unwrap();
                let names = ["CARGO_MANIFEST", "CARGO_BIN_EXE", "CARGO_TARGET", "OUT_DIR"];
                let mut code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
                let found = code.find(|line| names.iter().any(|name| line.contains(name)));
                assert_eq!(found, None, "{} should use include_bytes!", path.display());
            }
        }
    }
}
