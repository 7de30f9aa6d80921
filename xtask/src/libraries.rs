//! Running libraries that were written for ONNX Runtime on tenfuse.

use anyhow::Result;

use crate::python;
use crate::shell::{self, command};

const SOURCE: &str = "python/tests/libraries";

/// Installs the libraries, and compares those that are named, or all, on the two engines.
pub fn test(names: &[String]) -> Result<()> {
    let home = shell::target().join("python-libraries");
    let python = |arguments: &[&str]| command(home.join("bin/python"), arguments);
    if !home.join("bin/pip").exists() {
        shell::run(command("python3", &["-m", "venv"]).arg(&home))?;
    }
    // The list is complete but for ONNX Runtime, which only the reference's runs see.
    let install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"];
    shell::run(python(&install).arg("--requirement").arg(format!("{SOURCE}/requirements.txt")))?;
    let mut compare = python(&[&format!("{SOURCE}/compare.py")]);
    shell::run(compare.arg(python::build()?).arg(python::reference()?).args(names))
}
