//! Long runs of random graphs: see docs/testing.md.

use anyhow::Result;

use crate::shell::{self, cargo};
use crate::sim;

/// Passes its arguments on. With `simulated`, the GPU is the simulator's.
pub fn run(simulated: bool, arguments: &[String]) -> Result<()> {
    let mut fuzz = cargo(&["run", "--profile", "fuzz", "--package", "tenfuse-fuzz", "--"]);
    if simulated {
        fuzz.args(["--target", "cuda"]).envs(sim::prepare()?);
    }
    shell::run(fuzz.args(arguments))
}
