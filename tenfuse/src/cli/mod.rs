//! The `tenfuse` command, which the binary and the Python package share.

mod args;
mod commands;
#[cfg(feature = "hub")]
mod hub;
mod inputs;
mod inspect;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::Parser;

/// Runs a command line, which starts with the program's name, and returns the exit status.
///
/// Bad usage, `--help` and `--version` end the process.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let command = args::Cli::parse_from(arguments).command;
    let mut out = io::BufWriter::new(io::stdout().lock());
    match commands::execute(command, &mut out).and_then(|()| Ok(out.flush()?)) {
        Ok(()) => 0,
        // The reader has seen enough, as `head` does.
        Err(error) if is_broken_pipe(&error) => 0,
        Err(error) => {
            let _ = out.flush();
            let lines: Vec<String> = format!("{error:#}").lines().map(printable).collect();
            let message = lines.join("\n");
            let _ = writeln!(io::stderr(), "error: {}", message.trim_start_matches("error: "));
            1
        }
    }
}

/// Text from a model, with nothing in it that a terminal would act on.
fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() })
        .collect()
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe)
}
