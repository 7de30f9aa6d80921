//! Tracing Python functions, and the bodies of control flow within them.

use std::cell::RefCell;

use pyo3::prelude::*;
use tenfuse::{Error, ErrorKind, Result, Spec, Var, ops};
use tenfuse_nn::bridge;

use super::arguments::{Arguments, dtype};
use super::values::{self, Members, wrapped};
use super::{Site, at, attached};
use crate::graph::Graph;

type Named<'py> = Vec<(String, Bound<'py, PyAny>)>;

/// Carries an exception from a callback past the Rust code that called it.
#[derive(Default)]
struct Raised(RefCell<Option<PyErr>>);

impl Raised {
    fn call<'py, T>(&self, function: &Bound<'py, PyAny>, vars: Vec<Var>) -> Result<T>
    where
        T: FromPyObjectOwned<'py>,
    {
        let result = function.call1((lifted(vars),)).and_then(|x| x.extract().map_err(Into::into));
        result.map_err(|exception| {
            self.0.replace(Some(exception));
            Error::new(ErrorKind::Cancelled, "the traced function raised an exception")
        })
    }

    fn or<T>(self, result: PyResult<T>) -> PyResult<T> {
        self.0.into_inner().map_or(result, Err)
    }
}

fn lifted(vars: Vec<Var>) -> Vec<values::Var> {
    vars.into_iter().map(values::Var).collect()
}

fn vars(name: &str, values: Vec<Bound<'_, PyAny>>) -> Result<Vec<Var>> {
    let (count, mut values) = (values.len(), Arguments::new(name, values));
    (0..count).map(|_| values.var()).collect()
}

fn named(role: &str, values: Named<'_>) -> Result<Vec<(String, Var)>> {
    let var = |(name, value)| {
        let var = Arguments::new(&format!("{role} '{name}'"), vec![value]).var()?;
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
            let shape = Arguments::new(name, vec![shape.clone()]).sizes()?;
            Ok((name.as_str(), Spec::new(shape, dtype(element)?)))
        });
        let specs = specs.collect::<Result<Vec<_>>>()?;
        bridge::trace_any(&specs, |inputs| named("output", raised.call(&function, inputs)?))
    });
    raised.or(traced).map(|(graph, parameters)| (Graph(graph), wrapped(parameters)))
}

/// Adds a branch, a loop or a checkpoint. Each body takes a list of tensors and gives one.
#[pyfunction]
pub(super) fn control<'py>(
    py: Python<'py>,
    site: Site,
    name: &str,
    bodies: Vec<Bound<'py, PyAny>>,
    operands: Vec<Bound<'py, PyAny>>,
) -> PyResult<Vec<values::Var>> {
    let raised = Raised::default();
    let body = |at: usize, inputs| vars(name, raised.call(&bodies[at], inputs)?);
    let results = at(py, site, || {
        let operands = vars(name, operands)?;
        match name {
            "cond" => {
                bridge::cond_any(&operands[0], &mut || body(0, vec![]), &mut || body(1, vec![]))
            }
            "while_loop" => {
                let holds = &mut |values| Ok(body(0, values)?.remove(0));
                bridge::while_loop_any(holds, &mut |values| body(1, values), &operands)
            }
            _ => bridge::checkpoint_any(&mut || body(0, vec![])),
        }
    });
    raised.or(results).map(lifted)
}

/// Applies a finished graph.
#[pyfunction]
pub(super) fn call(
    py: Python<'_>,
    site: Site,
    graph: &Graph,
    inputs: Named<'_>,
) -> PyResult<Vec<(String, values::Var)>> {
    let outputs = at(py, site, || {
        let inputs = named("input", inputs)?;
        let inputs: Vec<_> =
            inputs.iter().map(|(name, var)| (name.as_str(), var.clone())).collect();
        ops::call(&graph.0, &inputs)
    })?;
    Ok(outputs.into_iter().map(|(name, var)| (name, values::Var(var))).collect())
}
