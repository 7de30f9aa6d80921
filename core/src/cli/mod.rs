//! The `tenfuse` command, which the binary and the Python package share.
#![deny(clippy::print_stderr, clippy::print_stdout)]

mod args;
mod commands;
#[cfg(feature = "generate")]
mod generate;
mod inputs;
mod inspect;
mod signals;
mod tune;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};

use clap::Parser;
use tenfuse_ir::text::printable;

/// Runs a command line, which starts with the program's name, and returns the exit status.
///
/// Bad usage, `--help` and `--version` end the process. So do SIGHUP, SIGINT and SIGTERM, from
/// this call on.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let command = args::Cli::parse_from(arguments).command;
    signals::watch();
    let mut out = io::BufWriter::new(io::stdout().lock());
    match commands::execute(command, &mut out).and_then(|()| Ok(out.flush()?)) {
        Ok(()) => 0,
        // The reader has seen enough, as `head` does.
        Err(error) if is_broken_pipe(&error) => 0,
        Err(error) => {
            let _ = out.flush();
            // The library's errors are printable already, and some have several lines.
            let causes = error.chain().map(|cause| match cause.downcast_ref::<crate::Error>() {
                Some(cause) => cause.to_string(),
                None => printable(&cause.to_string()),
            });
            let message = causes.collect::<Vec<_>>().join(": ");
            note(format_args!("error: {}", message.trim_start_matches("error: ")));
            1
        }
    }
}

/// Writes a line to standard error, if it can be written to. `eprintln!` would panic.
fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe)
}
