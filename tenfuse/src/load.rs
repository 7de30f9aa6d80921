//! Opening models.

use std::path::Path;

use bytes::Bytes;
use tenfuse_ir::{Graph, Result, error, text};

use crate::files;
use crate::tfx::{self, Extras};

/// Opens an ONNX model, a `.tfx` file, or text IR if the name ends in `.tfir`.
///
/// Weights are mapped, not read, so the model's files must not change while the graph or a module
/// compiled from it is in use. Those of text IR are in a `.safetensors` file of the same name.
///
/// A `.tfx` file may hold native code: trust it as you would a program.
pub fn load(path: impl AsRef<Path>) -> Result<Graph> {
    let path = path.as_ref();
    if files::extension(path) == "tfir" {
        return load_text(path);
    }
    if tfx::is_file(path) {
        return tfx::read(files::map(path)?).map_err(|error| error.at(path.display()));
    }
    let graph = tenfuse_onnx::load(path)?;
    let is_whole = graph.is_deferred() && tenfuse_onnx::external_files(path)?.is_empty();
    Ok(if is_whole { with_source(graph, files::map(path)?) } else { graph })
}

/// Opens a model that is in memory: the bytes of a `.tfx` file, or ONNX without external data.
pub fn load_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Graph> {
    if bytes.as_ref().starts_with(&tfx::MAGIC) {
        tfx::read(Bytes::from_owner(bytes))
    } else {
        load_onnx_bytes(bytes)
    }
}

/// Opens an ONNX model that is in memory. It cannot have external data.
pub fn load_onnx_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Graph> {
    let bytes = Bytes::from_owner(bytes);
    let graph = tenfuse_onnx::from_bytes(bytes.clone())?;
    Ok(if graph.is_deferred() { with_source(graph, bytes) } else { graph })
}

/// A deferred graph has no text, so it is saved as the model that it is built from.
fn with_source(graph: Graph, onnx: Bytes) -> Graph {
    graph.attach(Extras { onnx: Some(onnx), ..Extras::default() })
}

/// The external data files that an ONNX model needs, relative to its folder.
pub fn external_files(path: impl AsRef<Path>) -> Result<Vec<String>> {
    let path = path.as_ref();
    if tfx::is_file(path) { Ok(Vec::new()) } else { tenfuse_onnx::external_files(path) }
}

fn load_text(path: &Path) -> Result<Graph> {
    let source = std::fs::read_to_string(path);
    let source = source.map_err(|cause| error!(Io, "{}: {cause}", path.display()))?;
    let beside = ["safetensors", "SAFETENSORS"].map(|extension| path.with_extension(extension));
    let beside = beside.into_iter().find(|path| path.exists());
    let weights = beside.map_or(Ok(Vec::new()), files::read_tensors)?;
    let weights: rustc_hash::FxHashMap<_, _> = weights.into_iter().collect();
    text::parse(&source, &path.display().to_string(), &mut |name| weights.get(name).cloned())
}
