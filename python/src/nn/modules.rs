//! The parameters of modules. The package keeps the trees, since users subclass them.

use std::path::PathBuf;

use pyo3::prelude::*;
use tenfuse::nn::{self, Module};
use tenfuse_nn::bridge;

use super::arguments::dtype;
use super::values::Members;
use crate::arrays::{Given, borrow};
use crate::errors::detached;

fn module(members: Members) -> bridge::Members {
    bridge::Members(members.into_iter().map(|(name, member)| (name, member.0)).collect())
}

#[pyfunction]
pub(super) fn manual_seed(seed: u64) {
    nn::manual_seed(seed);
}

/// Calls `work` with a module as the one that is running.
#[pyfunction]
pub(super) fn within<'py>(
    label: &str,
    members: Members,
    work: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let _running = nn::enter(label, &module(members));
    work.call0()
}

#[pyfunction]
pub(super) fn convert(py: Python<'_>, members: Members, to: &str) -> PyResult<()> {
    detached(py, || module(members).to(dtype(to)?))
}

#[derive(FromPyObject)]
pub(super) enum State<'py> {
    File(PathBuf),
    Arrays(Vec<Given<'py>>),
}

/// Loads a state dict, and gives the missing and the unexpected names.
#[pyfunction]
pub(super) fn load_state(
    py: Python<'_>,
    members: Members,
    state: State<'_>,
    strict: bool,
) -> PyResult<(Vec<String>, Vec<String>)> {
    let state = match state {
        State::File(path) => detached(py, || tenfuse::files::read_tensors(path))?,
        State::Arrays(arrays) => {
            let arrays = borrow(arrays)?;
            detached(py, || {
                arrays.iter().map(|(name, x)| Ok((name.clone(), x.copied()?))).collect()
            })?
        }
    };
    detached(py, || {
        let module = module(members);
        if strict {
            return module.load_state_dict(&state).map(|()| Default::default());
        }
        module.load_partial_state_dict(&state).map(|names| (names.missing, names.unexpected))
    })
}
