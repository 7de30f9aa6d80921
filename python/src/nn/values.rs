//! Sizes, traced tensors and parameters.

use pyo3::prelude::*;
use tenfuse::Tensor;
use tenfuse::nn::{self, Role};

use super::arguments::choice;
use super::attached;
use crate::arrays::{Given, Output, borrow};
use crate::errors::detached;

/// A copy of an array, which its owner may go on to change.
fn owned(py: Python<'_>, array: Given<'_>) -> PyResult<Tensor> {
    let borrowed = borrow(vec![array])?;
    attached(py, || borrowed[0].1.copied())
}

/// A size that is not a constant.
#[pyclass(frozen, eq, hash, str = "{0}", module = "tenfuse._native")]
#[derive(PartialEq, Hash)]
pub(super) struct Size(pub tenfuse::Size);

#[derive(IntoPyObject)]
pub(super) enum Extent {
    Fixed(i64),
    Symbolic(Size),
}

impl From<tenfuse::Size> for Extent {
    fn from(size: tenfuse::Size) -> Self {
        size.as_const().map_or(Self::Symbolic(Size(size)), Self::Fixed)
    }
}

#[pymethods]
impl Size {
    #[new]
    fn new(name: &str) -> Self {
        Self(tenfuse::Size::symbol(name))
    }
}

#[pyclass(frozen, module = "tenfuse._native")]
pub(super) struct Var(pub tenfuse::Var);

#[pymethods]
impl Var {
    #[staticmethod]
    fn constant(py: Python<'_>, array: Given<'_>) -> PyResult<Self> {
        Ok(Self(owned(py, array)?.into()))
    }

    fn ty(&self, py: Python<'_>) -> PyResult<(&'static str, Vec<Extent>)> {
        let ty = attached(py, || self.0.ty())?;
        Ok((ty.dtype.name(), ty.shape.into_iter().map(Extent::from).collect()))
    }
}

const ROLES: [(&str, Role); 4] = [
    ("trainable", Role::Trainable),
    ("frozen", Role::Frozen),
    ("buffer", Role::Buffer),
    ("transient", Role::Transient),
];

#[pyclass(frozen, eq, hash, from_py_object, module = "tenfuse._native")]
#[derive(Clone, PartialEq, Hash)]
pub(super) struct Parameter(pub nn::Parameter);

#[pymethods]
impl Parameter {
    #[new]
    fn new(py: Python<'_>, array: Given<'_>) -> PyResult<Self> {
        Ok(Self(nn::Parameter::new(owned(py, array)?)))
    }

    #[getter]
    fn role(&self) -> Option<&'static str> {
        ROLES.into_iter().find(|&(_, role)| role == self.0.role()).map(|(name, _)| name)
    }

    #[setter]
    fn set_role(&self, py: Python<'_>, role: &str) -> PyResult<()> {
        attached(py, || choice(role, &ROLES).map(|role| self.0.set_role(role)))
    }

    fn var(&self) -> Var {
        Var((&self.0).into())
    }

    fn get(&self, py: Python<'_>) -> PyResult<Output> {
        let copy = detached(py, || self.0.tensor()?.copied())?;
        // SAFETY: the copy's memory is new, and nothing else refers to it.
        Ok(unsafe { Output::new(copy) })
    }
}

/// Parameters under their names.
pub(super) type Members = Vec<(String, Parameter)>;

pub(super) fn wrapped(members: Vec<(String, nn::Parameter)>) -> Members {
    members.into_iter().map(|(name, member)| (name, Parameter(member))).collect()
}
