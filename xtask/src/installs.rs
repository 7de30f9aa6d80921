//! Installing tenfuse in each way that a user can, and trying the result where there is no Rust.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::python;
use crate::shell::{self, cargo, command};
use crate::system::{PYTHON, SCRIPTS};

/// Where pip's builds share their dependencies. Cargo tells copies of the source apart only by their
/// times, so this starts empty, and is not where the checkout is built.
const BUILD: &str = "build";

/// Builds the source package, the last commit and the crate, unoptimised if `dev`, and tries each.
pub fn from_source(dev: bool) -> Result<()> {
    new_folder(BUILD)?;
    let folder = new_folder("sdist")?;
    shell::run(python::interpreter(&["-m", "maturin", "sdist", "--out"])?.arg(&folder))?;
    for sdist in fs::read_dir(folder)? {
        with_pip(&sdist?.path(), dev)?;
    }
    with_pip(format!("git+file://{}", shell::root().display()).as_ref(), dev)?;

    let folder = new_folder("cargo")?;
    let mut install = cargo(&["install", "--locked", "--path", "tenfuse", "--root"]);
    shell::run(install.arg(&folder).args(dev.then_some("--debug")))?;
    try_out(&folder.join("bin"))
}

/// Installs a wheel or a source in a new environment, and tries it.
pub fn with_pip(source: &Path, dev: bool) -> Result<()> {
    let folder = new_folder("pip")?;
    shell::run(command(PYTHON, &["-m", "venv"]).arg(&folder))?;
    let programs = folder.join(SCRIPTS);
    let mut pip =
        command(programs.join("pip"), &["install", "--quiet", "--disable-pip-version-check"]);
    if source.extension().is_some_and(|it| it == "whl") {
        pip.env("PATH", &programs);
    }
    pip.env("CARGO_TARGET_DIR", path_of(BUILD));
    shell::run(pip.arg(source).envs(dev.then_some(("MATURIN_PEP517_ARGS", "--profile dev"))))?;
    try_out(&programs)
}

/// Has the `tenfuse` in a folder run each kind of model, with only that folder on the search path.
fn try_out(programs: &Path) -> Result<()> {
    let tenfuse = |arguments: &[&str]| {
        let mut tenfuse = command(programs.join("tenfuse"), arguments);
        tenfuse.env("PATH", programs).env_remove("PYTHONPATH");
        tenfuse
    };
    for model in ["tenfuse/tests/models/exported.onnx", "tenfuse/tests/models/exported.pt2"] {
        shell::run(&mut tenfuse(&["check", model]))?;
    }
    // This writes a small language model, and continues the prompt in NumPy.
    const SCRIPT: &str = "import language, pathlib, sys; \
        language.write_llama(pathlib.Path(sys.argv[1])); print(language.greedy(sys.argv[2], 8))";
    const PROMPT: &str = "Once upon a time";
    let model = new_folder("model")?.join("llama");
    let mut write = python::interpreter(&["-c", SCRIPT])?;
    let expected = shell::output(write.arg(&model).arg(PROMPT).env("PYTHONPATH", "python/tests"))?;
    let text = shell::output(tenfuse(&["generate", "--max-tokens=8"]).arg(model).arg(PROMPT))?;
    ensure!(text.trim() == expected.trim(), "it generates {text:?}, and not {expected:?}");
    Ok(())
}

fn path_of(name: &str) -> PathBuf {
    shell::target().join("installs").join(name)
}

fn new_folder(name: &str) -> Result<PathBuf> {
    let folder = path_of(name);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}
