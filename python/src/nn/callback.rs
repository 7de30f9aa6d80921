//! Calling Python from within Rust code that Python called.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::rc::Rc;

use pyo3::prelude::*;
use tenfuse::{Error, ErrorKind, Result};

use super::arguments::{Argument, Value};
use super::results::Tuple;

/// Carries an exception unchanged past Rust code, which can pass on only an [`Error`].
#[derive(Clone, Default)]
pub(super) struct Raised(Rc<RefCell<Option<PyErr>>>);

impl Raised {
    /// Keeps any exception, and gives an error that stands in for it.
    pub fn keep<T>(&self, result: PyResult<T>) -> Result<T> {
        result.map_err(|exception| self.stand_in(exception))
    }

    fn stand_in(&self, exception: PyErr) -> Error {
        self.0.replace(Some(exception));
        Error::new(ErrorKind::Cancelled, "the traced function raised an exception")
    }

    /// The exception that was kept, or else `result`.
    pub fn or<T>(&self, result: PyResult<T>) -> PyResult<T> {
        self.0.take().map_or(result, Err)
    }
}

/// A Python function that takes the elements of the tuple `A`, and gives an `R`.
pub(super) struct Callback<A, R> {
    function: Py<PyAny>,
    raised: Raised,
    signature: PhantomData<fn(A) -> R>,
}

impl<A: Tuple, R: Argument> Callback<A, R> {
    pub fn call(&self, arguments: A) -> Result<R> {
        Python::attach(|py| {
            let result = arguments.elements(py).and_then(|all| self.function.bind(py).call1(all));
            let result = Value::new(self.raised.keep(result)?, &self.raised);
            R::read(result).map_err(|error| error.at("the function's result"))
        })
    }
}

impl<A: Tuple, R: Argument> Argument for Callback<A, R> {
    fn annotation() -> String {
        format!("Callable[[{}], {}]", A::annotations().join(", "), R::annotation())
    }

    fn read(value: Value) -> Result<Self> {
        let (function, raised) = (value.object.unbind(), value.raised.clone());
        Ok(Self { function, raised, signature: PhantomData })
    }
}
