//! Taking over Ctrl-C from the C runtime, which Python shares with us.
//!
//! The runtime forgets a handler as it calls it, so a second Ctrl-C ends a process whose call has not
//! yet stopped.

use libc::{SIGINT, c_int, sighandler_t};

/// What SIGINT does.
pub struct Action(sighandler_t);

impl Action {
    pub fn calling(handler: extern "C" fn(c_int)) -> Self {
        Self(handler as sighandler_t)
    }

    pub fn handler(&self) -> sighandler_t {
        self.0
    }

    /// Returns the action that it replaces.
    ///
    /// # Safety
    /// The handler must be fit to run at any moment, on any thread.
    pub unsafe fn install(&self) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { libc::signal(SIGINT, self.0) })
    }
}
