//! The comparison with other engines.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell::{self, command};

/// The scripts that time small models beside ONNX Runtime.
const SUITES: [&str; 2] = ["layers", "operators"];

/// The scripts for quantised models.
const QUANTIZED: &str = "quantized";

/// The race with Inductor.
const PYTORCH: &str = "pytorch";

/// The race with PEFT.
const LORA: &str = "lora";

/// The script for generating text.
const GENERATE: &str = "generate";

/// Tuning against the defaults.
const TUNE: &str = "tune";

/// What to race.
#[derive(clap::Args)]
pub struct Options {
    /// Only these models, or MODEL:CASE, and no other workloads; with --only, patterns of names
    cases: Vec<String>,
    /// Only the layers or the operators, which need no models, only what is quantised, only the
    /// back end of torch.compile, only fine-tuning with adapters, only generating text, or only
    /// the gain from tuning
    #[arg(long, value_name = "SUITE", value_parser = [SUITES[0], SUITES[1], QUANTIZED, PYTORCH, LORA, GENERATE, TUNE])]
    only: Option<String>,
    /// How many turns each engine takes on each case
    #[arg(long, default_value_t = 21)]
    turns: usize,
}

/// Installs the peers and this checkout, builds the models, races, and writes a report.
pub fn run(options: &Options) -> Result<()> {
    let home = shell::target().join("bench");
    let zoo = std::env::var_os("TENFUSE_ZOO").map_or(home.join("zoo"), PathBuf::from);
    let python = |arguments: &[&str]| -> Command {
        let mut python = command(home.join("venv/bin/python"), arguments);
        python.env("TENFUSE_ZOO", &zoo).env("ORT_DISABLE_TELEMETRY", "1");
        python
    };
    if !home.join("venv/bin/pip").exists() {
        shell::run(command("python3", &["-m", "venv"]).arg(home.join("venv")))?;
    }
    let install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"];
    shell::run(python(&install).args(["--requirement", "bench/requirements.txt"]))?;
    shell::run(python(&install).args(["--force-reinstall", "--no-deps", "."]))?;
    let suite = |name: &str| {
        let mut script = python(&[&format!("bench/{name}.py"), "--out"]);
        shell::run(script.arg(home.join(format!("{name}.json"))).args(&options.cases))
    };
    let turns = options.turns.to_string();
    let quantized = || {
        let folder = home.join(QUANTIZED);
        shell::run(python(&["bench/quantized.py", "--out"]).arg(&folder).args(&options.cases))?;
        // One flipped rounding spreads through a quantised network.
        let mut race = python(&["bench/race.py", "--tolerance", "0.5", "--turns", &turns]);
        shell::run(race.args(&options.cases).arg("--zoo").arg(&folder))?;
        shell::run(python(&["bench/sources.py", "--zoo"]).arg(folder).args(&options.cases))?;
        if options.cases.is_empty() {
            shell::run(&mut python(&["bench/quantizer.py", "--turns", &turns]))?;
            for bits in ["4", "8"] {
                shell::run(&mut python(&["bench/decode.py", "--bits", bits]))?;
            }
        }
        Ok(())
    };
    let pytorch = || {
        let race = |mode: &[&str]| {
            shell::run(python(&["bench/torch_race.py"]).args(mode).args(&options.cases))
        };
        race(&[]).and_then(|()| race(&["--train"]))
    };
    match options.only.as_deref() {
        Some(PYTORCH) => return pytorch(),
        Some(LORA) => return shell::run(&mut python(&["bench/lora.py"])),
        Some(GENERATE) => return shell::run(&mut python(&["bench/generate.py"])),
        Some(QUANTIZED) => return quantized(),
        Some(TUNE) | None => {}
        Some(name) => return suite(name),
    }
    let models = options.cases.iter().filter_map(|case| case.split(':').next());
    shell::run(python(&["bench/zoo.py"]).args(models))?;
    let tune = || shell::run(python(&["bench/tune.py"]).args(&options.cases));
    if options.only.is_some() {
        return tune();
    }

    let (all, one) = (home.join("all-threads.json"), home.join("one-thread.json"));
    for (out, threads) in [(&all, &[][..]), (&one, &["--threads", "1"])] {
        let mut race = python(&["bench/race.py", "--turns", &turns]);
        shell::run(race.args(threads).args(&options.cases).arg("--out").arg(out))?;
    }
    shell::run(python(&["bench/report.py"]).args([all, one]).arg(home.join("speed.svg")))?;
    if options.cases.is_empty() {
        shell::run(&mut python(&["bench/workloads.py"]))?;
        SUITES.into_iter().try_for_each(suite)?;
        let others = home.join("architectures");
        shell::run(python(&["bench/architectures.py", "--out"]).arg(&others))?;
        shell::run(python(&["bench/race.py", "--turns", &turns, "--zoo"]).arg(others))?;
        quantized()?;
        pytorch()?;
        shell::run(&mut python(&["bench/lora.py"]))?;
        shell::run(&mut python(&["bench/generate.py"]))?;
        tune()?;
    }
    Ok(())
}
