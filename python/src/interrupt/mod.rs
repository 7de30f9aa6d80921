//! Stopping a call with Ctrl-C, or from another thread.
//!
//! Python acts on a signal only between bytecodes. So a call on the main thread takes over SIGINT,
//! and afterwards passes on any that came. That costs two system calls and no hand-off to another
//! thread, and it is right whatever handler the program has installed, and in a forked child.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use libc::{SIG_DFL, SIG_IGN, SIGINT, c_int};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyList;
use tenfuse::{CancelToken, ErrorKind, Result, RunOptions};

use self::system::Action;
use crate::errors::{contained, detached, exception};

/// Stops the calls that it is given to.
#[pyclass(frozen, module = "tenfuse._native")]
pub(crate) struct Token(CancelToken);

#[pymethods]
impl Token {
    #[new]
    fn new() -> Self {
        Self(CancelToken::new())
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

/// Whether a call is on the main thread, the bytes that it may take, and what else may stop it.
#[derive(FromPyObject)]
pub(crate) struct Terms(bool, usize, Option<Py<Token>>);

/// Makes a call without the GIL. It may be made again, so one that fails must change nothing.
pub(crate) fn interruptible<T: Send>(
    py: Python<'_>,
    Terms(on_main_thread, memory_limit, token): Terms,
    call: impl Fn(&RunOptions) -> Result<T> + Sync,
) -> PyResult<T> {
    let token = token.as_ref().map(|token| &token.get().0);
    let is_stopped = || token.is_some_and(CancelToken::is_cancelled);
    let call = |options: &RunOptions| {
        let options = options.clone().memory_limit(memory_limit);
        call(&token.into_iter().fold(options, RunOptions::second_cancel_token))
    };
    if !on_main_thread {
        return detached(py, || call(&RunOptions::new()));
    }
    loop {
        py.check_signals()?;
        match watching(py, |options| py.detach(|| contained(|| call(options)))) {
            // The next turn runs Python's handler. If that does not raise, the call is still wanted.
            Err(error) if error.kind() == ErrorKind::Cancelled && !is_stopped() => {}
            result => return result.map_err(|error| exception(py, &error)),
        }
    }
}

/// Gives Python the result of a call that has changed a state, by adding it to an empty list, or
/// `None` if the result could not be made. A returned value would be lost to a signal's exception,
/// and with it the knowledge that the call took effect.
pub(crate) fn deliver<'py>(
    receipt: &Bound<'py, PyList>,
    result: Result<impl IntoPyObject<'py>>,
) -> PyResult<()> {
    let py = receipt.py();
    receipt.append(py.None())?;
    receipt.set_item(0, result.map_err(|error| exception(py, &error))?)
}

/// The token of the main thread's calls. One that is cancelled is replaced but never freed,
/// since the handler may still be using it on another thread.
static TOKEN: AtomicPtr<CancelToken> = AtomicPtr::new(ptr::null_mut());

fn token() -> Option<&'static CancelToken> {
    // SAFETY: the pointer is null or leaked.
    unsafe { TOKEN.load(Ordering::Acquire).as_ref() }
}

extern "C" fn cancel(_signal: c_int) {
    if let Some(token) = token() {
        token.cancel();
    }
}

/// Makes a call that SIGINT cancels. It must not unwind.
fn watching<T>(_py: Python<'_>, call: impl FnOnce(&RunOptions) -> T) -> T {
    let token = token().filter(|token| !token.is_cancelled()).unwrap_or_else(|| {
        let fresh: &CancelToken = Box::leak(Box::default());
        TOKEN.store(ptr::from_ref(fresh).cast_mut(), Ordering::Release);
        fresh
    });
    // SAFETY: `cancel` touches only atomics.
    let previous = unsafe { Action::calling(cancel).install() };
    // SAFETY: it was there before.
    let restore = || unsafe { previous.install() };
    if matches!(previous.handler(), SIG_DFL | SIG_IGN) {
        // The signal ends the process at once, or does nothing, with no help from here.
        restore();
    }
    // SAFETY: the GIL is held. This claims a signal that came just before the change.
    if unsafe { ffi::PyOS_InterruptOccurred() } != 0 {
        token.cancel();
    }
    let result = call(&RunOptions::new().cancel_token(token));
    restore();
    if token.is_cancelled() {
        // SAFETY: this only delivers the signal to the handler that it was meant for.
        unsafe { libc::raise(SIGINT) };
    }
    result
}
