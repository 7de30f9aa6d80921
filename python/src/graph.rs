//! Opening and compiling models.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;
use tenfuse::extend::Atom;
use tenfuse::{GradOptions, LoadOptions, LoraOptions, Port, Size, Tensor};

use crate::arrays::{Given, borrow, python_bytes};
use crate::errors::detached;
use crate::module::Module;
use crate::nn::operator;
use crate::options::Options;

/// Where a model is.
#[derive(FromPyObject)]
pub(crate) enum Source {
    Bytes(PyBackedBytes),
    Path(PathBuf),
}

#[derive(IntoPyObject)]
pub(crate) enum Extent {
    Fixed(i64),
    Symbolic(String),
}

/// A port's name, element type and shape, and whether it is optional.
pub(crate) type Described = (String, &'static str, Vec<Extent>, bool);

pub(crate) fn describe(ports: Vec<Port>) -> Vec<Described> {
    let extent = |size: &Size| match (size.as_const(), size.as_symbol()) {
        (Some(fixed), _) => Extent::Fixed(fixed),
        (_, Some(name)) => Extent::Symbolic(name.to_string()),
        _ => Extent::Symbolic(size.to_string()),
    };
    let described = ports.into_iter().map(|Port { name, ty, optional, .. }| {
        (name, ty.dtype.name(), ty.shape.iter().map(extent).collect(), optional)
    });
    described.collect()
}

#[pyclass(frozen, module = "tenfuse._native")]
pub(crate) struct Graph(pub tenfuse::Graph);

#[pymethods]
impl Graph {
    #[new]
    fn new(
        py: Python<'_>,
        source: Source,
        revision: Option<&str>,
        own_weights: bool,
        operators: Vec<(String, Py<PyAny>)>,
    ) -> PyResult<Self> {
        let options = LoadOptions::new().own_weights(own_weights);
        let options = revision.into_iter().fold(options, LoadOptions::revision);
        let options = operators.into_iter().fold(options, |options, (name, function)| {
            options.operator(&name, move |node| operator::apply(&function, node))
        });
        let load = || match source {
            Source::Bytes(bytes) => tenfuse::load_bytes_with(bytes, &options),
            Source::Path(path) => tenfuse::load_with(path, &options),
        };
        detached(py, load).map(Self)
    }

    fn ports(&self, py: Python<'_>) -> PyResult<(Vec<Described>, Vec<Described>)> {
        detached(py, || Ok((describe(self.0.input_ports()), describe(self.0.output_ports()))))
    }

    /// The outputs when some symbols have these values.
    fn outputs_at(&self, py: Python<'_>, sizes: HashMap<String, i64>) -> PyResult<Vec<Described>> {
        detached(py, || {
            let mut ports = self.0.output_ports();
            for size in ports.iter_mut().flat_map(|port| &mut port.ty.shape) {
                *size = size.substitute(&mut |atom| match atom {
                    Atom::Symbol(name) => sizes.get(&**name).map(|&value| value.into()),
                    _ => None,
                });
            }
            Ok(describe(ports))
        })
    }

    fn with_outputs(&self, py: Python<'_>, names: Vec<String>) -> PyResult<Self> {
        detached(py, || self.0.with_outputs(&names.into())).map(Self)
    }

    fn specialize(&self, py: Python<'_>, inputs: Vec<Given<'_>>) -> PyResult<Self> {
        let inputs = borrow(inputs)?;
        detached(py, || self.0.specialize(&inputs)).map(Self)
    }

    fn is_deferred(&self) -> bool {
        self.0.is_deferred()
    }

    fn weights(&self, py: Python<'_>) -> PyResult<Vec<Described>> {
        let port = |(name, tensor): (Arc<str>, Tensor)| Port::new(&*name, tensor.ty());
        detached(py, || Ok(describe(self.0.weights()?.into_iter().map(port).collect())))
    }

    fn grad(
        &self,
        py: Python<'_>,
        of: &str,
        wrt: Vec<String>,
        cotangent: Option<&str>,
    ) -> PyResult<Self> {
        let options = cotangent.into_iter().fold(GradOptions::new(), GradOptions::cotangent);
        detached(py, || tenfuse::grad_with(&self.0, of, &wrt, &options)).map(Self)
    }

    fn lora(
        &self,
        py: Python<'_>,
        targets: Vec<String>,
        rank: usize,
        alpha: f64,
        dropout: f64,
        seed: u64,
    ) -> PyResult<Self> {
        let options = LoraOptions::new().rank(rank).alpha(alpha).dropout(dropout).seed(seed);
        detached(py, || tenfuse::lora(&self.0, &targets, &options)).map(Self)
    }

    fn load_lora(&self, py: Python<'_>, folder: PathBuf) -> PyResult<Self> {
        detached(py, || tenfuse::load_lora(&self.0, folder)).map(Self)
    }

    fn merge_lora(&self, py: Python<'_>) -> PyResult<Self> {
        detached(py, || tenfuse::merge_lora(&self.0)).map(Self)
    }

    fn save_lora(&self, py: Python<'_>, folder: PathBuf) -> PyResult<()> {
        detached(py, || tenfuse::save_lora(&self.0, folder))
    }

    /// It gives any warning.
    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<Option<String>> {
        detached(py, || {
            tenfuse::save(&self.0, &path).map(|()| tenfuse::save_warning(&self.0, &path))
        })
    }

    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        python_bytes(py, &detached(py, || tenfuse::save_to_bytes(&self.0))?)
    }

    pub(crate) fn compile(&self, py: Python<'_>, options: &Options) -> PyResult<Module> {
        detached(py, || tenfuse::compile(&self.0, &options.0)).map(Module)
    }
}
