//! Gathering what a release ships.

use std::fs;

use anyhow::{Context, Result};

use crate::python;
use crate::shell::{self, cargo};

pub fn run(dev: bool) -> Result<()> {
    let (profile, built) = if dev { ("dev", "debug") } else { ("release", "release") };
    // Built alone, the library gets none of the features that the compiler asks of shared crates.
    for package in ["tenfuse", "tenfuse-rt"] {
        shell::run(&mut cargo(&["build", "--locked", "--profile", profile, "--package", package]))?;
    }
    let (folder, built) = (shell::target().join("dist"), shell::target().join(built));
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    let include = shell::root().join("runtime-c/include");
    for (from, name) in [(&built, "tenfuse"), (&built, "libtenfuse_rt.a"), (&include, "tenfuse.h")]
    {
        fs::copy(from.join(name), folder.join(name)).with_context(|| format!("copying {name}"))?;
    }
    python::build_wheel(dev, &folder)?;
    println!("{}", folder.display());
    Ok(())
}
