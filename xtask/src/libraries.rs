//! Running other libraries on tenfuse: those that were written for ONNX Runtime, and PyTorch.

use std::path::PathBuf;

use anyhow::Result;

use crate::python;
use crate::shell::{self, command};

/// Makes an environment with what a folder of tests requires, and returns its Python.
fn environment(tests: &str, pip_options: &[&str]) -> Result<PathBuf> {
    let home = shell::target().join(format!("python-{tests}"));
    if !home.join("bin/pip").exists() {
        shell::run(command("python3", &["-m", "venv"]).arg(&home))?;
    }
    let python = home.join("bin/python");
    let mut pip =
        command(&python, &["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]);
    let list = format!("python/tests/{tests}/requirements.txt");
    shell::run(pip.args(pip_options).arg("--requirement").arg(list)).map(|()| python)
}

/// Installs the libraries, and compares those that are named, or all, on the two engines.
pub fn test(names: &[String]) -> Result<()> {
    // The list is complete but for ONNX Runtime, which only the reference's runs see.
    let python = environment("libraries", &["--no-deps"])?;
    let mut compare = command(python, &["python/tests/libraries/compare.py"]);
    shell::run(compare.arg(python::build()?).arg(python::reference()?).args(names))
}

/// Installs PyTorch and the wheel, whose entry point is how PyTorch finds the back end, and runs pytest.
pub fn test_torch(arguments: &[String]) -> Result<()> {
    let mut pytest = command(environment("pytorch", &[])?, &["-m", "pytest", "--quiet"]);
    pytest.arg("python/tests/pytorch").args(arguments);
    // The package that comes first is the faster build, and the wheel gives its entry point.
    let path = std::env::join_paths([python::build()?, python::install_wheel()?])?;
    shell::run(pytest.env("PYTHONPATH", path))
}
