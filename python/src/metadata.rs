//! What a model says about itself.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tenfuse::{LoadOptions, tfx};
use tenfuse_onnx::Metadata;

use crate::errors::detached;
use crate::graph::Source;

/// An ONNX model's descriptive fields, by ONNX Runtime's names for them, and the shapes that it
/// declares. A `.tfx` file has none.
#[pyfunction]
pub(crate) fn metadata(py: Python<'_>, source: Source) -> PyResult<Bound<'_, PyDict>> {
    let found = detached(py, || match source {
        Source::Bytes(bytes) if bytes.starts_with(&tfx::MAGIC) => Ok(Metadata::default()),
        Source::Bytes(bytes) => Metadata::from_bytes(bytes),
        Source::Path(path) => match tenfuse::locate(&path, &LoadOptions::new())? {
            path if tfx::is_file(&path) => Ok(Metadata::default()),
            path => Metadata::load(&path),
        },
    })?;
    let fields = PyDict::new(py);
    fields.set_item("producer_name", found.producer_name)?;
    fields.set_item("domain", found.domain)?;
    fields.set_item("version", found.version)?;
    fields.set_item("description", found.description)?;
    fields.set_item("graph_name", found.graph_name)?;
    fields.set_item("graph_description", found.graph_description)?;
    fields.set_item("custom_metadata_map", found.properties)?;
    fields.set_item("shapes", (found.input_shapes, found.output_shapes))?;
    fields.set_item("optional_inputs", found.optional_inputs)?;
    fields.set_item("output_names", found.output_names)?;
    Ok(fields)
}
