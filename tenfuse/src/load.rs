//! Opening models.

use std::path::Path;

use tenfuse_ir::{Graph, Result};

/// Opens an ONNX model, or text IR if the name ends in `.tfir`.
///
/// Weights are mapped, not read, so the model's files must not change while the graph or a module
/// compiled from it is in use. Those of text IR are in a `.safetensors` file of the same name.
pub fn load(path: impl AsRef<Path>) -> Result<Graph> {
    let path = path.as_ref();
    tenfuse_onnx::load(path)
}

/// Opens an ONNX model that is in memory. It cannot have external data.
pub fn load_onnx_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Graph> {
    tenfuse_onnx::from_bytes(bytes)
}

/// The external data files that an ONNX model needs, relative to its folder.
pub fn external_files(path: impl AsRef<Path>) -> Result<Vec<String>> {
    tenfuse_onnx::external_files(path.as_ref())
}
