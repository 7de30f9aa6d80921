//! Tracing, operations and parameters.

mod arguments;
mod layers;
mod ops;
mod trace;
mod values;

use pyo3::prelude::*;
use tenfuse::Result;

use crate::errors::{contained, exception};

/// The file and line of the user's code that is running.
type Site = (String, u32);

/// Runs `work` with the GIL, which tracing needs for calling back.
fn attached<T>(py: Python<'_>, work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    contained(work).map_err(|error| exception(py, &error))
}

/// Runs operations, and raises the error of any that fails.
fn at<T>(py: Python<'_>, (file, line): Site, work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    attached(py, || tenfuse_nn::bridge::at(file, line, work)?)
}

pub(crate) fn register(native: &Bound<'_, PyModule>) -> PyResult<()> {
    native.add_class::<values::Parameter>()?;
    native.add_class::<values::Size>()?;
    native.add_class::<values::Var>()?;
    native.add_function(wrap_pyfunction!(layers::convert, native)?)?;
    native.add_function(wrap_pyfunction!(layers::initialize, native)?)?;
    native.add_function(wrap_pyfunction!(layers::load_state, native)?)?;
    native.add_function(wrap_pyfunction!(layers::manual_seed, native)?)?;
    native.add_function(wrap_pyfunction!(layers::within, native)?)?;
    native.add_function(wrap_pyfunction!(ops::apply, native)?)?;
    native.add_function(wrap_pyfunction!(trace::call, native)?)?;
    native.add_function(wrap_pyfunction!(trace::control, native)?)?;
    native.add_function(wrap_pyfunction!(trace::trace, native)?)
}
