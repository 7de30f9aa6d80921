//! Checking the Python source.

use anyhow::Result;

use crate::shell::{self, command};

const TOOLS: [&str; 2] = ["ruff==0.17.8", "mypy==2.5.0"];

/// Runs ruff and mypy, from a virtual environment that is made on first use.
pub fn lint() -> Result<()> {
    let home = shell::target().join("python-tools");
    let tool = |name: &str, arguments: &[&str]| command(home.join("bin").join(name), arguments);
    if !home.join("bin/pip").exists() {
        shell::run(command("python3", &["-m", "venv"]).arg(&home))?;
    }
    // This needs no network once the versions are there.
    shell::run(tool("pip", &["install", "--quiet", "--disable-pip-version-check"]).args(TOOLS))?;
    shell::run(&mut tool("ruff", &["check"]))?;
    shell::run(&mut tool("ruff", &["format", "--check"]))?;
    shell::run(&mut tool("mypy", &["--strict", "."]))
}
