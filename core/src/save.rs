//! Writing models.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use tenfuse_host::Sources;
use tenfuse_ir::graph::Extras;
use tenfuse_ir::{Graph, Result, bail, ensure, text};
use tenfuse_onnx::export::{Model, export};

use crate::CompileOptions;
use crate::compile::precompile;
use crate::files::{self, Draft, io_error};
use crate::load::reading;
use crate::{tfx, tune};

/// Writes a graph, in the format that its name ends in:
///
/// - `.tfx`: one file.
/// - `.tfir`: text IR, with its large weights in a `.safetensors` file of the same name. It is an
///   error if that name belongs to other weights, such as the `model.safetensors` of a model's folder.
/// - `.onnx`: standard ONNX, which has no guards. Past 2 GB, its weights go in `NAME.onnx.data`.
///
/// If it fails, existing files are untouched. It may replace the file that the graph came from.
pub fn save(graph: &Graph, path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    match files::extension(path).as_str() {
        "tfx" => save_with(graph, path, &CompileOptions::new()),
        "tfir" => save_text(graph, path),
        "onnx" => save_onnx(graph, path, Model::LARGEST),
        _ => bail!(Input, "{}: a model's name must end in .tfx, .tfir or .onnx", path.display()),
    }
}

/// Writes a `.tfx` file with the options that affect results, which become the defaults for
/// compiling it. If they [tune](CompileOptions::tune), the winners go in it too.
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

fn require_tfx(path: &Path) -> Result<()> {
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
    let mut options = options.for_graph(graph);
    options.records = tune::settled(graph, &options)?;
    Ok(Extras {
        precompiled: precompile(graph, &options)?.map(Arc::new).or(options.precompiled),
        numerics: options.numerics,
        records: options.records,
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
    require_own_weights(graph, path, &beside)?;
    text.commit_after(reading(graph, || files::draft_tensors(&beside, &weights))?)
}

/// The caller never named the file `beside` a text, so it may replace only an earlier text's weights.
fn require_own_weights(graph: &Graph, path: &Path, beside: &Path) -> Result<()> {
    ensure!(path != beside, Input, "{}: the text's weights need that name", path.display());
    // A whole file would hide the shards of the same name.
    let taken = [beside.into(), path.with_extension("safetensors.index.json")];
    let Some(taken) = taken.iter().find(|path| path.exists()) else { return Ok(()) };
    let is_earlier_save = path.exists()
        && files::extension(path) == "tfir"
        && !Sources::of_graph(graph).includes(beside);
    ensure!(
        is_earlier_save || has_external_weights(path),
        Input,
        "{}: its weights would replace {}, which is not its own; choose another name, or remove that file",
        path.display(),
        taken.display()
    );
    Ok(())
}

fn has_external_weights(path: &Path) -> bool {
    let (source, mut asks) = (std::fs::read_to_string(path).unwrap_or_default(), false);
    let _ = text::parse(&source, "", &mut |_| {
        asks = true;
        None
    });
    asks
}

/// What to tell a user who saves a graph under this name, if the file loses what an import presumed.
#[doc(hidden)]
pub fn save_warning(graph: &Graph, path: &Path) -> Option<String> {
    let guards = [graph].into_iter().chain(graph.functions().values()).flat_map(Graph::guards);
    let mut presumed = guards.filter(|guard| graph.presumes(guard));
    let first = presumed.next().filter(|_| files::extension(path) == "onnx")?;
    let others = match presumed.count() {
        0 => String::new(),
        count => format!(" (and {count} more)"),
    };
    Some(format!(
        "{}: the import presumed that this never happens: {}{others}; the ONNX file does not \
         check, so such a call may fail or get a wrong answer",
        first.origin, first.complaint
    ))
}

/// Writes ONNX, with external data if the file would otherwise have more than `limit` bytes.
#[doc(hidden)]
pub fn save_onnx(graph: &Graph, path: &Path, limit: usize) -> Result<()> {
    let (model, data) = reading(graph, || {
        let model = export(graph)?;
        let draft =
            |data: Option<&str>| Draft::new(path, |file| model.write(file, data).map_err(io_error));
        if model.bytes(None) <= limit {
            return Ok((draft(None)?, None));
        }
        let Some(name) = path.file_name().and_then(|name| name.to_str()) else {
            bail!(Input, "{}: the name of a model with external data must be UTF-8", path.display())
        };
        let name = format!("{name}.data");
        let fits = model.bytes(Some(&name)) <= Model::LARGEST;
        ensure!(
            fits,
            Unsupported,
            "{}: the nodes alone are over ONNX's limit of 2 GB",
            path.display()
        );
        let data = Draft::new(&path.with_file_name(&name), |file| {
            model.write_data(file).map_err(io_error)
        })?;
        Ok((draft(Some(&name))?, Some(data)))
    })?;
    match data {
        Some(data) => model.commit_after(data),
        None => model.commit(),
    }
}
