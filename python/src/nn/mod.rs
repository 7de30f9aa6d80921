//! Tracing, operations and parameters.

mod arguments;
mod callback;
mod layers;
mod modules;
pub(crate) mod operator;
mod ops;
mod recurrent;
mod results;
mod sizes;
mod table;
mod trace;
mod values;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tenfuse::Result;

use self::table::{Scope, add_module};
use crate::errors::{contained, exception};

/// The file and line of the user's code that is running.
type Site = (String, u32);

/// The module of the package that converts between its public classes and the native ones.
fn package(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(MODULE.get_or_try_init(py, || py.import("tenfuse._var").map(Bound::unbind))?.bind(py))
}

/// Runs `work` with the GIL, which tracing needs for calling back.
fn attached<T>(py: Python<'_>, work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    contained(work).map_err(|error| exception(py, &error))
}

/// Runs operations, and raises the error of any that fails.
fn at<T>(py: Python<'_>, (file, line): Site, work: impl FnOnce() -> Result<T>) -> PyResult<T> {
    attached(py, || tenfuse_nn::bridge::at(file, line, work)?)
}

pub(crate) fn register(native: &Bound<'_, PyModule>) -> PyResult<()> {
    add_module(native, "layers", Scope::Anywhere, &[layers::TABLE, recurrent::TABLE])?;
    add_module(native, "ops", Scope::Trace, ops::TABLES)?;
    add_module(native, "sizes", Scope::Anywhere, &[sizes::TABLE])?;
    native.add_class::<values::Parameter>()?;
    native.add_class::<values::Size>()?;
    native.add_class::<values::Var>()?;
    native.add_function(wrap_pyfunction!(modules::convert, native)?)?;
    native.add_function(wrap_pyfunction!(modules::load_state, native)?)?;
    native.add_function(wrap_pyfunction!(modules::manual_seed, native)?)?;
    native.add_function(wrap_pyfunction!(modules::within, native)?)?;
    native.add_function(wrap_pyfunction!(trace::call, native)?)?;
    native.add_function(wrap_pyfunction!(trace::trace, native)?)
}
