//! What the `torch.compile` back end needs: the importer, and PyTorch's threads.

use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::arrays::{Given, Output, borrow};
use crate::errors::detached;
use crate::graph::Graph;
use crate::interrupt::Terms;
use crate::module::Module;
use crate::options::Options;

#[pyfunction]
pub(crate) fn aten_knows(operator: &str) -> bool {
    tenfuse_torch::knows(operator)
}

/// A graph that views the constants, or else the name of each node that is refused, with the reason.
#[pyfunction]
pub(crate) fn aten_graph(
    py: Python<'_>,
    json: &str,
    constants: Vec<Given<'_>>,
) -> PyResult<Py<PyAny>> {
    let constants = borrow(constants)?;
    match detached(py, || tenfuse_torch::from_graph(json, constants))? {
        Ok(graph) => Graph(graph).into_py_any(py),
        Err(refused) => {
            Vec::from_iter(refused.into_iter().map(|(x, why)| (x, why.to_string()))).into_py_any(py)
        }
    }
}

/// PyTorch's OpenMP threads.
#[pyclass(frozen, module = "tenfuse._native")]
pub(crate) struct Team(tenfuse_host::Team);

#[pymethods]
impl Team {
    /// Finds the runtime that a loaded library uses, if it uses one.
    #[staticmethod]
    fn of(library: PathBuf) -> Option<Self> {
        tenfuse_host::Team::of(&library).map(Self)
    }

    /// As `Graph.compile`, for a module that will run on these threads and so starts none.
    fn compile(&self, py: Python<'_>, graph: &Graph, options: &Options) -> PyResult<Module> {
        let _loan = self.0.lend();
        graph.compile(py, options)
    }

    /// As `Module.run`, on these threads.
    fn run(
        &self,
        py: Python<'_>,
        module: &Module,
        inputs: Vec<Given<'_>>,
        terms: Terms,
    ) -> PyResult<Vec<(String, Output)>> {
        let _loan = self.0.lend();
        module.run(py, inputs, terms)
    }
}
