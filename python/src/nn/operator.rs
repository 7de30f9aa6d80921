//! Python functions as the meanings of ONNX operators.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use tenfuse::{Attribute, Error, ErrorKind, OnnxNode, Result, Var};

use super::arguments::{Argument, Value};
use super::callback::Raised;
use super::results::Returned;
use crate::arrays::Output;

/// Calls `function(inputs, attributes)`, which gives a list of results.
///
/// A deferred model calls it long after `load`, and on any thread, so an exception becomes an error
/// with its text.
pub(crate) fn apply(function: &Py<PyAny>, node: &OnnxNode) -> Result<Vec<Var>> {
    Python::attach(|py| {
        let raised = Raised::default();
        let call = || {
            let inputs = node.inputs().iter().map(|x| x.clone().map(|x| x.give(py)).transpose());
            let attributes =
                node.attributes().iter().map(|(name, x)| Ok((name, attribute(py, x)?)));
            let inputs = inputs.collect::<PyResult<Vec<_>>>()?;
            function.bind(py).call1((inputs, attributes.collect::<PyResult<Vec<_>>>()?))
        };
        let results = raised.keep(call()).and_then(|x| Var::read_list(Value::new(x, &raised)));
        let described = |exception: PyErr| Error::new(ErrorKind::Model, exception.to_string());
        raised.or(Ok(results)).map_err(described)?
    })
}

fn attribute<'py>(py: Python<'py>, value: &Attribute) -> PyResult<Bound<'py, PyAny>> {
    let unknown = || Error::new(ErrorKind::Unsupported, format!("{value:?} has no form in Python"));
    match value {
        Attribute::Int(x) => x.into_bound_py_any(py),
        Attribute::Float(x) => x.into_bound_py_any(py),
        Attribute::String(x) => x.into_bound_py_any(py),
        Attribute::Ints(x) => x.into_bound_py_any(py),
        Attribute::Floats(x) => x.into_bound_py_any(py),
        Attribute::Strings(x) => x.into_bound_py_any(py),
        Attribute::Tensor(x) => {
            let copy = super::attached(py, || x.copied())?;
            // SAFETY: the copy's memory is new, and nothing else refers to it.
            unsafe { Output::new(copy) }.into_bound_py_any(py)
        }
        _ => super::attached(py, || Err(unknown())),
    }
}
