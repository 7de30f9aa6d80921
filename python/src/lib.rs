//! The extension module `tenfuse._native`.
//!
//! This crate is internal. It holds only what Python cannot do itself: the public classes, their
//! documentation and the checks on arguments are in `python/tenfuse`.

mod arrays;
mod dlpack;
mod errors;
mod generate;
mod graph;
mod interrupt;
mod metadata;
mod module;
mod nn;
mod options;
mod quantize;
mod resident;
mod torch;
mod train;

use std::ffi::OsString;

use pyo3::prelude::*;

use crate::errors::detached;

/// Runs the `tenfuse` command, and returns its exit status.
#[pyfunction]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<u8> {
    detached(py, || Ok(tenfuse::cli::main(arguments)))
}

/// The names of the targets that can compile and run models here.
#[pyfunction]
fn available_targets(py: Python<'_>) -> PyResult<Vec<String>> {
    detached(py, || {
        let available =
            tenfuse::targets().into_iter().filter(|target| target.available && target.compiles);
        Ok(available.map(|target| target.name).collect())
    })
}

#[pymodule]
fn _native(native: &Bound<'_, PyModule>) -> PyResult<()> {
    native.add("DRAW", tenfuse::Graph::DRAW)?;
    native.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    nn::register(native)?;
    native.add_class::<arrays::Output>()?;
    native.add_class::<generate::Generator>()?;
    native.add_class::<generate::Stream>()?;
    native.add_class::<graph::Graph>()?;
    native.add_class::<interrupt::Token>()?;
    native.add_class::<module::Module>()?;
    native.add_class::<module::Profile>()?;
    native.add_class::<module::State>()?;
    native.add_class::<options::Options>()?;
    native.add_class::<quantize::Quantization>()?;
    native.add_class::<resident::Resident>()?;
    native.add_class::<torch::Team>()?;
    native.add_class::<train::Course>()?;
    native.add_class::<train::Trainer>()?;
    native.add_function(wrap_pyfunction!(dlpack::describe_capsule, native)?)?;
    native.add_function(wrap_pyfunction!(dlpack::relabel_bfloat16, native)?)?;
    native.add_function(wrap_pyfunction!(available_targets, native)?)?;
    native.add_function(wrap_pyfunction!(metadata::metadata, native)?)?;
    native.add_function(wrap_pyfunction!(torch::aten_graph, native)?)?;
    native.add_function(wrap_pyfunction!(torch::aten_knows, native)?)?;
    native.add_function(wrap_pyfunction!(main, native)?)
}
