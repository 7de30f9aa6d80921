//! How to compile.

use std::time::Duration;

use pyo3::prelude::*;
use tenfuse::{CompileOptions, DType, TuneOptions};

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

    fn tune(&self, seconds: f64, calls: Vec<Vec<(String, usize)>>, cache: bool) -> Self {
        let budget = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        let how = TuneOptions::new().budget(budget).cache(cache);
        Self(self.0.clone().tune_with(&calls.iter().fold(how, |how, sizes| how.sizes(sizes))))
    }

    fn outlive_files(&self) -> Self {
        Self(self.0.clone().outlive_files())
    }

    fn is_deterministic(&self, py: Python<'_>) -> PyResult<bool> {
        crate::errors::detached(py, || self.0.is_deterministic())
    }
}
