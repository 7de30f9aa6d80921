//! Opening models.

use std::path::Path;

use tenfuse_ir::{Graph, Result, error, text};

use crate::files;

/// Opens an ONNX model, or text IR if the name ends in `.tfir`.
///
/// Weights are mapped, not read, so the model's files must not change while the graph or a module
/// compiled from it is in use. Those of text IR are in a `.safetensors` file of the same name.
pub fn load(path: impl AsRef<Path>) -> Result<Graph> {
    let path = path.as_ref();
    if files::extension(path) == "tfir" { load_text(path) } else { tenfuse_onnx::load(path) }
}

/// Opens an ONNX model that is in memory. It cannot have external data.
pub fn load_onnx_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Graph> {
    tenfuse_onnx::from_bytes(bytes)
}

/// The external data files that an ONNX model needs, relative to its folder.
pub fn external_files(path: impl AsRef<Path>) -> Result<Vec<String>> {
    tenfuse_onnx::external_files(path.as_ref())
}

fn load_text(path: &Path) -> Result<Graph> {
    let source = std::fs::read_to_string(path);
    let source = source.map_err(|cause| error!(Io, "{}: {cause}", path.display()))?;
    let beside = path.with_extension("safetensors");
    let weights = if beside.exists() { files::read_tensors(&beside)? } else { Vec::new() };
    let weights: rustc_hash::FxHashMap<_, _> = weights.into_iter().collect();
    text::parse(&source, &path.display().to_string(), &mut |name| weights.get(name).cloned())
}
