//! Gathering what a release ships.

use std::fs;

use anyhow::{Context, Result};

use crate::python;
use crate::shell::{self, cargo};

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
    python::build_wheel(dev, &folder)?;
    println!("{}", folder.display());
    Ok(())
}
