//! Taking over SIGINT with `sigaction`.

use std::mem;

use libc::{SA_ONSTACK, SA_RESTART, SIGINT, c_int, sigaction, sighandler_t};

/// What SIGINT does.
pub struct Action(sigaction);

impl Action {
    pub fn calling(handler: extern "C" fn(c_int)) -> Self {
        // SAFETY: zeros are a valid `sigaction`.
        let mut action: sigaction = unsafe { mem::zeroed() };
        action.sa_sigaction = handler as sighandler_t;
        action.sa_flags = SA_ONSTACK | SA_RESTART;
        Self(action)
    }

    pub fn handler(&self) -> sighandler_t {
        self.0.sa_sigaction
    }

    /// Returns the action that it replaces.
    ///
    /// # Safety
    /// The handler must be fit to run at any moment, on any thread.
    pub unsafe fn install(&self) -> Self {
        // SAFETY: zeros are a valid `sigaction`, and the rest is the caller's promise.
        unsafe {
            let mut previous = mem::zeroed();
            sigaction(SIGINT, &self.0, &raw mut previous);
            Self(previous)
        }
    }
}
