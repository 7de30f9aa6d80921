//! Writing models.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use tenfuse_ir::graph::Extras;
use tenfuse_ir::{Graph, Result, bail, ensure, text};

use crate::CompileOptions;
use crate::compile::precompile;
use crate::files::{self, Draft, io_error};
use crate::load::reading;
use crate::tfx;

/// Writes a graph for [`load`](crate::load) to open: as one file if the name ends in `.tfx`, or as
/// text IR if it ends in `.tfir`, with its large weights in a `.safetensors` file of the same name.
///
/// If it fails, existing files are untouched. It may replace the file that the graph came from.
pub fn save(graph: &Graph, path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    match files::extension(path).as_str() {
        "tfx" => save_with(graph, path, &CompileOptions::new()),
        "tfir" => save_text(graph, path),
        _ => bail!(Input, "{}: a model's name must end in .tfx or .tfir", path.display()),
    }
}

/// Writes a `.tfx` file with the options that affect results, which become the defaults for
/// compiling it.
///
/// If the options name the CUDA target or an architecture, the file also gets compiled kernels.
/// That takes NVRTC but no GPU, and a host that has such a GPU then needs only its driver.
pub fn save_with(graph: &Graph, path: impl AsRef<Path>, options: &CompileOptions) -> Result<()> {
    let path = path.as_ref();
    require_tfx(path)?;
    let draft = reading(graph, || {
        let contents = tfx::contents(graph, &extras(graph, options)?)?;
        Draft::new(path, |file| contents.write(file).map_err(io_error))
    });
    draft?.commit()
}

/// The bytes of a graph's `.tfx` file, for [`load_bytes`](crate::load_bytes) to open.
pub fn save_to_bytes(graph: &Graph) -> Result<Vec<u8>> {
    to_bytes(graph, &CompileOptions::new())
}

pub(crate) fn to_bytes(graph: &Graph, options: &CompileOptions) -> Result<Vec<u8>> {
    reading(graph, || tfx::contents(graph, &extras(graph, options)?)?.to_bytes())
}

pub(crate) fn require_tfx(path: &Path) -> Result<()> {
    let is_tfx = files::extension(path) == "tfx";
    ensure!(is_tfx, Input, "{}: a compiled model's name must end in .tfx", path.display());
    Ok(())
}

fn extras(graph: &Graph, options: &CompileOptions) -> Result<Extras> {
    ensure!(
        options.custom_passes.is_empty(),
        Unsupported,
        "a custom pass cannot be saved; save the graph, and give the pass when compiling it"
    );
    let options = options.for_graph(graph);
    Ok(Extras {
        precompiled: precompile(graph, &options)?.map(Arc::new).or(options.precompiled),
        numerics: options.numerics,
        onnx: graph.extras().and_then(|extras| extras.onnx.clone()),
    })
}

pub(crate) fn save_text(graph: &Graph, path: &Path) -> Result<()> {
    graph.require_specialized()?;
    let text = || Draft::new(path, |file| write!(file, "{graph}").map_err(io_error));
    let text = reading(graph, text)?;
    let weights = text::external_tensors(graph);
    if weights.is_empty() {
        return text.commit();
    }
    let weights: Vec<_> = weights.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    let beside = path.with_extension("safetensors");
    text.commit_after(reading(graph, || files::draft_tensors(&beside, &weights))?)
}
