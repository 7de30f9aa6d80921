//! What differs between operating systems. Each has the same functions, and where a system has no
//! way to take a hint or answer a question, the function does nothing or gives `None`.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;
