//! The `tenfuse` command.

fn main() -> std::process::ExitCode {
    tenfuse::cli::main(std::env::args_os().collect()).into()
}
