//! The types that a table's functions give to Python.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tenfuse::{Size, Var};

use super::package;
use super::values::{self, Extent, Members};

/// The type of a function's result, or of an argument for a callback.
pub(super) trait Returned {
    /// Its type in the stubs.
    fn annotation() -> String;

    fn give(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>>;
}

impl Returned for Var {
    fn annotation() -> String {
        "Var".into()
    }

    fn give(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        package(py)?.call_method1("lift", (values::Var(self),))
    }
}

impl Returned for Size {
    fn annotation() -> String {
        "int | Size".into()
    }

    fn give(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        package(py)?.call_method1("lift", (Extent::from(self),))
    }
}

impl Returned for Members {
    fn annotation() -> String {
        "_Members".into()
    }

    fn give(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        self.into_bound_py_any(py)
    }
}

impl<T: Returned> Returned for Vec<T> {
    fn annotation() -> String {
        format!("tuple[{}, ...]", T::annotation())
    }

    fn give(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        let elements = self.into_iter().map(|element| element.give(py));
        PyTuple::new(py, elements.collect::<PyResult<Vec<_>>>()?).map(Bound::into_any)
    }
}

impl<T: Returned, const N: usize> Returned for [T; N] {
    fn annotation() -> String {
        format!("tuple[{}]", vec![T::annotation(); N].join(", "))
    }

    fn give(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
        Vec::from(self).give(py)
    }
}

/// Values of different types: several results, or the arguments for a callback.
pub(super) trait Tuple {
    fn annotations() -> Vec<String>;

    fn elements(self, py: Python<'_>) -> PyResult<Bound<'_, PyTuple>>;
}

impl Tuple for () {
    fn annotations() -> Vec<String> {
        Vec::new()
    }

    fn elements(self, py: Python<'_>) -> PyResult<Bound<'_, PyTuple>> {
        Ok(PyTuple::empty(py))
    }
}

macro_rules! tuples {
    ($(($($ty:ident $at:tt),+))+) => {$(
        impl<$($ty: Returned),+> Tuple for ($($ty,)+) {
            fn annotations() -> Vec<String> {
                vec![$($ty::annotation()),+]
            }

            fn elements(self, py: Python<'_>) -> PyResult<Bound<'_, PyTuple>> {
                PyTuple::new(py, [$(self.$at.give(py)?),+])
            }
        }

        impl<$($ty: Returned),+> Returned for ($($ty,)+) {
            fn annotation() -> String {
                format!("tuple[{}]", Self::annotations().join(", "))
            }

            fn give(self, py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
                self.elements(py).map(Bound::into_any)
            }
        }
    )+};
}

tuples! { (A 0) (A 0, B 1) (A 0, B 1, C 2) }
