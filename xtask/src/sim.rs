//! Running a command against the simulated CUDA driver.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result};

use crate::shell::{self, cargo};
use crate::system;

const NVRTC_VERSION: &str = "13.0.88";

/// Variables under which a program finds the simulator as its driver and its NVRTC.
pub type Environment = Vec<(&'static str, OsString)>;

/// Replaces this process with a command, so that its output, signals and status are its own.
pub fn run(words: &[OsString]) -> Result<()> {
    let error = system::hand_over(Command::new(&words[0]).args(&words[1..]).envs(prepare()?));
    Err(error).with_context(|| format!("starting {}", words[0].display()))
}

/// Fails with what this machine lacks, if it cannot run the simulator.
pub fn is_possible() -> Result<()> {
    anyhow::ensure!(
        cfg!(all(target_os = "linux", target_arch = "x86_64")),
        "the CUDA simulator needs Linux on x86-64"
    );
    anyhow::ensure!(
        shell::succeeds(Command::new("g++").arg("--version")),
        "the CUDA simulator needs g++; install it"
    );
    Ok(())
}

/// Builds the simulator and installs what it needs.
pub fn prepare() -> Result<Environment> {
    is_possible()?;
    let home = shell::target().join("cuda-sim");
    // A folder of its own keeps a build with other features from replacing the library mid-run.
    let mut build = cargo(&["build", "--quiet", "--package", "cuda-sim", "--target-dir"]);
    shell::run_quietly(build.arg(home.join("build")))?;
    let library = Path::new("../build/debug/libcuda_sim.so");
    let (driver, nvrtc) = (home.join("driver"), home.join("nvrtc").join("libnvrtc.so.13"));
    link(library, &driver.join("libcuda.so"))?;
    link(library, &nvrtc)?;

    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let inherited = env::split_paths(&inherited).filter(|path| !path.as_os_str().is_empty());
    Ok(vec![
        ("LD_LIBRARY_PATH", env::join_paths([driver].into_iter().chain(inherited))?),
        ("TENFUSE_NVRTC", nvrtc.into()),
        // The real one cannot start here. A test that wants the stand-in names it.
        ("TENFUSE_CUBLASLT", "off".into()),
        ("TENFUSE_CACHE", home.join("cubins").into()),
        ("CUDA_SIM_CACHE", home.join("objects").into()),
        ("CUDA_SIM_NVRTC", real_nvrtc()?.into()),
    ])
}

/// The folder of the pinned NVRTC, which is installed on first use.
fn real_nvrtc() -> Result<PathBuf> {
    let folder = shell::target().join(format!("nvrtc-{NVRTC_VERSION}"));
    if !folder.exists() {
        let draft = shell::target().join(format!("nvrtc-draft-{}", std::process::id()));
        let mut pip = shell::command("python3", &["-m", "pip", "install", "--quiet", "--no-deps"]);
        pip.arg(format!("nvidia-cuda-nvrtc=={NVRTC_VERSION}")).arg("--target").arg(&draft);
        shell::run(pip.stdout(io::stderr())).context("installing NVRTC")?;
        // This fails if another process has installed it meanwhile.
        if fs::rename(&draft, &folder).is_err() {
            fs::remove_dir_all(&draft)?;
        }
    }
    Ok(folder.join("nvidia/cu13/lib"))
}

fn link(original: &Path, link: &Path) -> Result<()> {
    fs::create_dir_all(link.parent().expect("it is in a folder"))?;
    match system::symlink(original, link) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result.with_context(|| format!("creating {}", link.display())),
    }
}
