//! Tracing Python functions, and calling graphs within them.

use pyo3::prelude::*;
use tenfuse::{Result, Size, Spec, Var, ops};
use tenfuse_nn::bridge;

use super::arguments::{Argument, Value, dtype};
use super::callback::Raised;
use super::values::{self, Members, wrapped};
use super::{Site, at, attached};
use crate::graph::Graph;

type Named<'py> = Vec<(String, Bound<'py, PyAny>)>;

fn named(role: &str, values: Named<'_>, raised: &Raised) -> Result<Vec<(String, Var)>> {
    let var = |(name, object)| {
        let var = Var::read(Value::new(object, raised));
        let var = var.map_err(|error| error.at(format_args!("{role} '{name}'")))?;
        Ok((name, var))
    };
    values.into_iter().map(var).collect()
}

/// Gives the graph of a function, and the parameters that it uses.
#[pyfunction]
pub(super) fn trace<'py>(
    py: Python<'py>,
    inputs: Vec<(String, String, Bound<'py, PyAny>)>,
    function: Bound<'py, PyAny>,
) -> PyResult<(Graph, Members)> {
    let raised = Raised::default();
    let traced = attached(py, || {
        let specs = inputs.iter().map(|(name, element, shape)| {
            let shape = Size::read_list(Value::new(shape.clone(), &raised));
            Ok((name.as_str(), Spec::new(shape.map_err(|error| error.at(name))?, dtype(element)?)))
        });
        let specs = specs.collect::<Result<Vec<_>>>()?;
        bridge::trace_any(&specs, |inputs| {
            let inputs: Vec<_> = inputs.into_iter().map(values::Var).collect();
            let outputs = function.call1((inputs,)).and_then(|outputs| outputs.extract());
            named("output", raised.keep(outputs)?, &raised)
        })
    });
    raised.or(traced).map(|(graph, parameters)| (Graph(graph), wrapped(parameters)))
}

/// Applies a finished graph.
#[pyfunction]
pub(super) fn call(
    py: Python<'_>,
    site: Site,
    graph: &Graph,
    inputs: Named<'_>,
) -> PyResult<Vec<(String, values::Var)>> {
    let raised = Raised::default();
    let outputs = raised.or(at(py, site, || {
        let inputs = named("input", inputs, &raised)?;
        let inputs: Vec<_> =
            inputs.iter().map(|(name, var)| (name.as_str(), var.clone())).collect();
        ops::call(&graph.0, &inputs)
    }))?;
    Ok(outputs.into_iter().map(|(name, var)| (name, values::Var(var))).collect())
}
