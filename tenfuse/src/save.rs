//! Writing models.

use std::path::Path;

use tenfuse_ir::{Graph, Result, bail, text};

use crate::files;

/// Writes a graph for [`load`](crate::load) to open: as text IR if the name ends in `.tfir`, with
/// its large weights in a `.safetensors` file of the same name.
pub fn save(graph: &Graph, path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    graph.require_specialized()?;
    match files::extension(path).as_str() {
        "tfir" => save_text(graph, path),
        _ => bail!(Input, "{}: a model's name must end in .tfir", path.display()),
    }
}

pub(crate) fn save_text(graph: &Graph, path: &Path) -> Result<()> {
    let weights = text::external_tensors(graph);
    if !weights.is_empty() {
        let weights = weights.iter().map(|(name, tensor)| (name.as_str(), tensor));
        files::write_tensors(path.with_extension("safetensors"), weights)?;
    }
    files::write_bytes(path, graph.to_string().as_bytes())
}
