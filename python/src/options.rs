//! How to compile.

use pyo3::prelude::*;
use tenfuse::{CompileOptions, DType};

#[pyclass(frozen, module = "tenfuse._native")]
pub(crate) struct Options(pub CompileOptions);

#[pymethods]
impl Options {
    #[new]
    fn new(
        target: &str,
        threads: Option<usize>,
        opt_level: Option<u8>,
        precision: Option<&str>,
        keep_f32: Vec<String>,
    ) -> Self {
        let options = CompileOptions::new().target(target);
        let options = opt_level.into_iter().fold(options, CompileOptions::opt_level);
        let options = threads.into_iter().fold(options, CompileOptions::threads);
        let half = precision.and_then(DType::from_name);
        let options = half.into_iter().fold(options, CompileOptions::precision);
        Self(keep_f32.iter().fold(options, |options, name| options.keep_f32(name)))
    }

    fn outlive_files(&self) -> Self {
        Self(self.0.clone().outlive_files())
    }

    fn is_deterministic(&self, py: Python<'_>) -> PyResult<bool> {
        crate::errors::detached(py, || self.0.is_deterministic())
    }
}
