//! The `tenfuse` command.

mod args;
mod commands;
#[cfg(feature = "hub")]
mod hub;
mod inputs;
mod inspect;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    let command = args::Cli::parse().command;
    let mut out = io::BufWriter::new(io::stdout().lock());
    match commands::execute(command, &mut out).and_then(|()| Ok(out.flush()?)) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as `head` does.
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = out.flush();
            let message = format!("{error:#}");
            let _ = writeln!(io::stderr(), "error: {}", message.trim_start_matches("error: "));
            ExitCode::FAILURE
        }
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe)
}
