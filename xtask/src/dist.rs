//! Gathering what a release ships.

use std::fs;

use anyhow::{Context, Result};

use crate::python;
use crate::shell::{self, cargo, command};

pub fn run(dev: bool) -> Result<()> {
    let mut files = vec![shell::root().join("runtime-c/include/tenfuse.h")];
    for (package, optimised, name) in
        [("tenfuse", "release", "tenfuse"), ("tenfuse-rt", "c-library", "libtenfuse_rt.a")]
    {
        let (profile, built) = if dev { ("dev", "debug") } else { (optimised, optimised) };
        shell::run(&mut cargo(&["build", "--locked", "--profile", profile, "--package", package]))?;
        files.push(shell::target().join(built).join(name));
    }
    let folder = shell::target().join("dist");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    for file in files {
        let copy = folder.join(file.file_name().unwrap_or_default());
        fs::copy(&file, copy).with_context(|| format!("copying {}", file.display()))?;
    }
    if !dev {
        // Linking it whole leaves a few symbols of Rust's own, which any other Rust library has too.
        let mut weaken = command("objcopy", &["-w", "-W", "rust_eh_personality", "-W", "_R*"]);
        shell::run(weaken.arg(folder.join("libtenfuse_rt.a")))?;
    }
    python::build_wheel(dev, &folder)?;
    println!("{}", folder.display());
    Ok(())
}
