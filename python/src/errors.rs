//! Turning errors and panics into the package's exceptions.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::prelude::*;
use tenfuse::{Error, ErrorKind, Result};

/// The instance of `tenfuse.Error` for an error.
pub(crate) fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let class = match error.kind() {
        ErrorKind::Model => "ModelError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::Input => "InputError",
        ErrorKind::Memory => "OutOfMemoryError",
        ErrorKind::Device => "DeviceError",
        ErrorKind::Io => "FileError",
        // Ctrl-C surfaces as Python's own exception, so this is a session's `terminate`.
        ErrorKind::Cancelled => "Error",
        _ => "InternalError",
    };
    let errors = py.import("tenfuse._errors");
    let made = errors.and_then(|errors| errors.call_method1(class, (error.to_string(),)));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// Runs `work`, and reports a panic as an internal error.
pub(crate) fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let owned = payload.downcast_ref::<String>().map(String::as_str);
        let cause = owned.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(Error::new(ErrorKind::Internal, format!("a bug in tenfuse: {cause}")))
    })
}

/// Runs `work` without the GIL. Every call into the compiler goes through here.
pub(crate) fn detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send,
) -> PyResult<T> {
    py.detach(|| contained(work)).map_err(|error| exception(py, &error))
}
