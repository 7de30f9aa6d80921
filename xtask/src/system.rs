//! What differs between Unix and Windows.

use std::io;
use std::path::Path;
use std::process::Command;

pub const PYTHON: &str = if cfg!(windows) { "python" } else { "python3" };
/// The folder of a virtual environment's programs.
pub const SCRIPTS: &str = if cfg!(windows) { "Scripts" } else { "bin" };
pub const EXTENSION_MODULE: &str = if cfg!(windows) { "_native.pyd" } else { "_native.abi3.so" };

/// Replaces this process with a command, or where that cannot be done, ends with its status.
pub fn hand_over(command: &mut Command) -> io::Error {
    #[cfg(unix)]
    return std::os::unix::process::CommandExt::exec(command);
    #[cfg(windows)]
    match command.status() {
        Ok(status) => std::process::exit(status.code().unwrap_or(1)),
        Err(error) => error,
    }
}

pub fn symlink(original: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(original, link);
    #[cfg(windows)]
    std::os::windows::fs::symlink_file(original, link)
}
