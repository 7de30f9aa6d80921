//! SIGHUP, SIGINT and SIGTERM.

use std::sync::mpsc;
use std::{mem, ptr, thread};

use libc::{SIGHUP, SIGINT, SIGTERM, c_int};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use crate::files::Draft;

pub fn watch() {
    let (ready, wait) = mpsc::channel::<()>();
    // The thread installs the handlers, so that there are none if it cannot start.
    let _ = thread::Builder::new().name("signals".into()).spawn(move || {
        let heeded = [SIGHUP, SIGINT, SIGTERM].into_iter().filter(|&x| !is_ignored(x));
        let Ok(mut signals) = Signals::new(heeded) else { return };
        drop(ready);
        for signal in signals.forever() {
            Draft::discard_all_and(|| drop(emulate_default_handler(signal)));
        }
    });
    let _ = wait.recv();
}

/// `nohup` and a shell's background jobs ask for that.
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
