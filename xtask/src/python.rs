//! Checking and testing the Python source.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX, EXE_SUFFIX};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{self, cargo, command};
use crate::sim::Environment;
use crate::system::{EXTENSION_MODULE, PYTHON, SCRIPTS};

const PACKAGES: [&str; 10] = [
    "maturin==1.16.0",
    "ml_dtypes==0.7.0",
    "mypy==2.5.0",
    "numpy==2.4.6",
    "onnx==1.24.0",
    "protobuf==7.37.1",
    "pytest==9.2.0",
    "pytest-xdist==3.9.0",
    "ruff==0.17.8",
    "tqdm==4.70.2",
];

/// The release that tenfuse is compared with, and that `install_as_onnxruntime` claims to be.
const REFERENCE: &str = "onnxruntime==1.32.0";

const ON_EVERY_CORE: [&str; 3] = ["--quiet", "--numprocesses=auto", "--dist=worksteal"];

/// The virtual environment, which is made on first use.
fn home() -> PathBuf {
    shell::target().join("python-tools")
}

/// A program of the virtual environment.
pub fn tool(name: &str, arguments: &[&str]) -> Command {
    command(home().join(SCRIPTS).join(name), arguments)
}

fn install() -> Result<()> {
    if !home().join(SCRIPTS).join(format!("pip{EXE_SUFFIX}")).exists() {
        shell::run(command(PYTHON, &["-m", "venv"]).arg(home()))?;
    }
    // This needs no network once the versions are there.
    shell::run(tool("pip", &["install", "--quiet", "--disable-pip-version-check"]).args(PACKAGES))
}

fn install_also(packages: &[&str]) -> Result<()> {
    install()?;
    shell::run(tool("pip", &["install", "--quiet", "--disable-pip-version-check"]).args(packages))
}

/// Installs what makes and checks wheels.
pub fn install_packaging() -> Result<()> {
    if cfg!(target_os = "linux") {
        install_also(&["auditwheel==6.8.2", "ziglang==0.15.2"])
    } else {
        install()
    }
}

/// Compares the `tenfuse` that a command starts with ONNX Runtime, on a model from the hub.
pub fn minilm(tenfuse: &Command) -> Result<()> {
    install_also(&["huggingface_hub==2.8.0"])?;
    let mut python = tool("python", &["xtask/cross/minilm.py"]);
    python.arg(tenfuse.get_program()).args(tenfuse.get_args());
    python.envs(tenfuse.get_envs().filter_map(|(name, value)| Some((name, value?))));
    python.envs([("HF_HUB_DISABLE_TELEMETRY", "1"), ("ORT_DISABLE_TELEMETRY", "1")]);
    shell::run(python.env("PYTHONPATH", reference()?))
}

/// Python with the packages that the tests use.
pub fn interpreter(arguments: &[&str]) -> Result<Command> {
    install().map(|()| tool("python", arguments))
}

/// Installs ONNX Runtime, and returns the folder to import it from. It has a folder of its own, so
/// that the tests which do not ask for it show that nothing else needs it.
pub fn reference() -> Result<PathBuf> {
    let folder = home().join(REFERENCE);
    install()?;
    if !folder.exists() {
        let mut pip = tool("pip", &["install", "--quiet", "--disable-pip-version-check"]);
        shell::run(pip.args(["--no-deps", REFERENCE, "--target"]).arg(&folder))?;
    }
    Ok(folder)
}

/// Runs ruff and mypy.
pub fn lint() -> Result<()> {
    install()?;
    shell::run(&mut tool("ruff", &["check"]))?;
    shell::run(&mut tool("ruff", &["format", "--check"]))?;
    shell::run(&mut tool("mypy", &["--strict", "."]))
}

/// Builds the package in the dev profile, and runs pytest on it.
pub fn test() -> Result<()> {
    let package = build()?;
    shell::run(tool("pytest", &ON_EVERY_CORE).env("PYTHONPATH", &package))?;
    shell::run(tool("pytest", &["--quiet", "fuzz/tests"]).env("PYTHONPATH", with_fuzzer(package)?))
}

/// Runs the tests that need a GPU on the package that [`test()`] built.
pub fn test_simulated(simulator: &Environment) -> Result<()> {
    let mut pytest = tool("pytest", &ON_EVERY_CORE);
    pytest.arg("python/tests/simulated");
    shell::run(pytest.env("PYTHONPATH", assemble("debug")?).envs(simulator.clone()))
}

/// Builds the package in the profile for fuzzing, and compares it with ONNX Runtime.
pub fn fuzz_onnx(arguments: &[String]) -> Result<()> {
    shell::run(&mut cargo(&["build", "--locked", "--profile", "fuzz", "-p", "tenfuse-python"]))?;
    let path = with_fuzzer(assemble("fuzz")?)?;
    shell::run(tool("python", &["-m", "onnx_graphs"]).args(arguments).env("PYTHONPATH", path))
}

/// The search path that has the package, ONNX Runtime and the fuzzer that compares them.
fn with_fuzzer(package: PathBuf) -> Result<OsString> {
    Ok(std::env::join_paths([package, reference()?, shell::root().join("fuzz")])?)
}

/// Builds the package, and rewrites the stubs of the functions that its tables declare.
pub fn stubs() -> Result<()> {
    shell::run(tool("python", &["python/tests/test_bindings.py"]).env("PYTHONPATH", build()?))
}

/// Builds the package in the dev profile, and returns the folder to import from.
pub fn build() -> Result<PathBuf> {
    install()?;
    // With an example, Cargo picks the features that `cargo test` does, and so reuses its work.
    shell::run(&mut cargo(&["build", "--workspace", "--locked", "--lib", "--example", "shapes"]))?;
    assemble("debug")
}

/// Runs the Ray example on the package that [`test()`] built. It starts a private instance.
pub fn ray() -> Result<()> {
    let mut pip = tool("pip", &["install", "--quiet", "--disable-pip-version-check"]);
    shell::run(pip.args(PACKAGES).arg("ray[data]==2.61.0"))?;
    shell::run(tool("python", &["examples/ray_embed.py"]).env("PYTHONPATH", assemble("debug")?))
}

/// Builds the wheel as `pip install .` does but unoptimised, and returns the folder it is installed in.
pub fn install_wheel() -> Result<PathBuf> {
    let folder = shell::target().join("python-wheel");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let (built, site) = (folder.join("built"), folder.join("site"));
    build_wheel(true, &built)?;
    let mut pip = tool("pip", &["install", "--quiet", "--no-index", "--no-deps", "tenfuse"]);
    shell::run(pip.arg("--find-links").arg(built).arg("--target").arg(&site))?;
    Ok(site)
}

/// Installs the wheel, and tests that copy.
pub fn wheel() -> Result<()> {
    let site = install_wheel()?;
    shell::run(command(site.join("bin/tenfuse"), &["targets"]).env("PYTHONPATH", &site))?;
    shell::run(tool("pytest", &["--quiet", "python/tests/test_session.py"]).env("PYTHONPATH", site))
}

/// Builds the wheel into a folder, unoptimised if `dev`.
pub fn build_wheel(dev: bool, folder: &Path) -> Result<()> {
    shell::run(wheel_builder(dev, folder)?.args(["--compatibility", "linux"]))
}

/// The start of the command that does so.
pub fn wheel_builder(dev: bool, folder: &Path) -> Result<Command> {
    install()?;
    let profile = if dev { "dev" } else { "release" };
    let mut build = tool("maturin", &["build", "--locked", "--profile", profile, "--strip"]);
    build.arg("--out").arg(folder);
    Ok(build)
}

/// Puts the Python source beside a profile's extension module, and returns the folder to import from.
fn assemble(profile: &str) -> Result<PathBuf> {
    let built = shell::target().join(profile);
    let site = if profile == "debug" { shell::target() } else { built.clone() };
    let site = site.join("python-package");
    let package = site.join("tenfuse");
    if package.exists() {
        fs::remove_dir_all(&package)?;
    }
    copy_folder(&shell::root().join("python/tenfuse"), &package)?;
    let library = built.join(format!("{DLL_PREFIX}tenfuse_python{DLL_SUFFIX}"));
    fs::copy(&library, package.join(EXTENSION_MODULE))
        .with_context(|| format!("copying {}", library.display()))?;
    Ok(site)
}

/// Copies Python source.
pub fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (source, copy) = (entry.path(), to.join(entry.file_name()));
        if source.is_file() {
            fs::copy(source, copy)?;
        } else if entry.file_name() != "__pycache__" {
            copy_folder(&source, &copy)?;
        }
    }
    Ok(())
}
