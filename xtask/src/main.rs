//! Project chores: `cargo xtask --help`.

mod shell;
mod test;

use clap::Parser;

/// Project chores.
#[derive(Parser)]
enum Task {
    /// Check formatting, lints and docs, and run every test
    Test,
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Test => test::run(),
    }
}
