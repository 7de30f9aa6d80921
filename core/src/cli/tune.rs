//! `--tune`, and the options that go with it.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use clap::Args;

use super::{args, note};
use crate::{CompileOptions, TuneOptions, files};

#[derive(Args)]
pub struct Tune {
    /// Time other ways to run each contraction on this machine, and use and remember the winners
    #[arg(long)]
    tune: bool,
    /// With --tune: stop timing after this long
    #[arg(long, value_name = "S", requires = "tune", value_parser = args::seconds)]
    #[arg(default_value_t = TuneOptions::BUDGET.as_secs_f64())]
    tune_seconds: f64,
    /// With --tune: write the time of every candidate to a JSON file
    #[arg(long, value_name = "FILE", requires = "tune")]
    tune_report: Option<PathBuf>,
}

impl Tune {
    /// Adds tuning to the options, if it is asked for. `sized` gives it the sizes of the calls.
    pub fn add_to(
        &self,
        options: CompileOptions,
        sized: impl FnOnce(TuneOptions) -> TuneOptions,
    ) -> CompileOptions {
        if !self.tune {
            return options;
        }
        // One command may compile several graphs, and the file lists them all.
        let (path, reports) = (self.tune_report.clone(), Mutex::new(Vec::new()));
        let tune = TuneOptions::new().budget(Duration::from_secs_f64(self.tune_seconds));
        options.tune_with(&sized(tune).observe(move |tuning| {
            note(tuning);
            let Some(path) = &path else { return Ok(()) };
            let mut reports = reports.lock().unwrap_or_else(PoisonError::into_inner);
            reports.push(tuning.to_json());
            files::write_bytes(path, format!("[{}]\n", reports.join(",\n")).as_bytes())
        }))
    }
}
