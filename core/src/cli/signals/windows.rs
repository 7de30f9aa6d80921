//! Ctrl-C, Ctrl-Break and the closing of the console.

use windows_sys::Win32::Foundation::STATUS_CONTROL_C_EXIT;
use windows_sys::Win32::System::Console::SetConsoleCtrlHandler;

use crate::files::Draft;

pub fn watch() {
    // The system calls this on a new thread, so it may take locks.
    unsafe extern "system" fn end(_event: u32) -> i32 {
        Draft::discard_all_and(|| std::process::exit(STATUS_CONTROL_C_EXIT));
        0
    }
    // SAFETY: the handler lives as long as the process.
    unsafe { SetConsoleCtrlHandler(Some(end), 1) };
}
