//! Opening models.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use tenfuse_host::{Hold, Sources, StandardFloats, install_pager, open_file};
use tenfuse_ir::graph::Extras;
use tenfuse_ir::{Graph, Result, bail, ensure, error, text};

use tenfuse_nn::Var;
use tenfuse_onnx::custom::Operators;

use crate::files;
use crate::operator::{OnnxNode, meaning};
use crate::tfx;

/// How [`load_with`] opens a model.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    pub(crate) hold: Hold,
    pub(crate) revision: Option<String>,
    #[cfg_attr(not(feature = "hub"), allow(dead_code, reason = "only downloads show it"))]
    pub(crate) shows_progress: bool,
    pub(crate) operators: Operators,
}

impl LoadOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the weights into memory, so that the graph and all that is made from it no longer
    /// depend on the model's files. That memory is held for as long as any of them is.
    #[must_use]
    pub fn own_weights(mut self, own: bool) -> Self {
        self.hold = if own { Hold::Owned } else { Hold::Mapped };
        self
    }

    /// Chooses the branch, tag or commit of an `hf:` model. The default is `main`.
    #[must_use]
    pub fn revision(self, revision: &str) -> Self {
        Self { revision: Some(revision.into()), ..self }
    }

    /// Gives an ONNX operator a meaning, in place of any that it has. The name is `domain::Name`, or
    /// `Name` for the standard domain. The function is traced for each node, and gives its results.
    #[must_use]
    pub fn operator(
        mut self,
        name: &str,
        function: impl Fn(&OnnxNode) -> Result<Vec<Var>> + Send + Sync + 'static,
    ) -> Self {
        self.operators.insert(name, meaning(function));
        self
    }
}

/// Opens an ONNX model, a `.pt2` or `.tfx` file, or text IR if the name ends in `.tfir`. The weights of text IR
/// are in a `.safetensors` file of the same name, or else in the shards of a `.safetensors.index.json`.
/// `hf:OWNER/REPO/PATH` is fetched from the Hugging Face Hub into its standard cache.
///
/// Weights are mapped, not read. If a file is then written over, whatever still needs it fails with
/// an [`Io`](crate::ErrorKind::Io) error: see [`LoadOptions::own_weights`].
///
/// A `.tfx` file may hold native code: trust it as you would a program.
pub fn load(path: impl AsRef<Path>) -> Result<Graph> {
    load_with(path, &LoadOptions::new())
}

/// As [`load`], with options.
pub fn load_with(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Graph> {
    let (path, _floats) = (&*locate(path.as_ref(), options)?, enter());
    if files::extension(path) == "tfir" {
        return load_text(path);
    }
    load_binary(path, options).map_err(|error| error.at(path.display()))
}

/// The file that a name stands for, which is downloaded if need be.
#[doc(hidden)]
pub fn locate(path: &Path, options: &LoadOptions) -> Result<PathBuf> {
    let revision = options.revision.as_deref();
    match path.to_str().and_then(|name| name.strip_prefix("hf:")).filter(|_| !path.exists()) {
        #[cfg(feature = "hub")]
        Some(name) => crate::hub::fetch(name, revision, options.shows_progress),
        #[cfg(not(feature = "hub"))]
        Some(_) => bail!(Unsupported, "hf: models need a build with the 'hub' feature"),
        None if revision.is_some() => bail!(Input, "a revision is only for hf: models"),
        None => Ok(path.into()),
    }
}

fn load_binary(path: &Path, LoadOptions { hold, operators, .. }: &LoadOptions) -> Result<Graph> {
    let bytes = open_file(path, *hold)?;
    Sources::of([&*bytes]).guard(|| {
        if tfx::is_file(path) {
            return tfx::read(bytes);
        }
        if tenfuse_torch::is_archive(&bytes) {
            return tenfuse_torch::from_archive(bytes);
        }
        if files::extension(path) == "pt2" {
            return match tenfuse_onnx::impostor(&bytes) {
                Some(other) => Err(error!(Model, "this is not a .pt2 archive but {other}")),
                None => tenfuse_torch::from_archive(bytes),
            };
        }
        let graph = tenfuse_onnx::from_file(bytes.clone(), path, *hold, operators.clone())?;
        let is_whole = needs_model(&graph)
            && operators.is_empty()
            && tenfuse_onnx::external_files(path)?.is_empty();
        Ok(if is_whole { with_source(graph, bytes) } else { graph })
    })
}

/// Opens a model that is in memory: the bytes of a `.tfx` or `.pt2` file, or ONNX without external data.
pub fn load_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Graph> {
    load_bytes_with(bytes, &LoadOptions::new())
}

/// As [`load_bytes`], with the [operators](LoadOptions::operator) of these options.
pub fn load_bytes_with(
    bytes: impl AsRef<[u8]> + Send + 'static,
    options: &LoadOptions,
) -> Result<Graph> {
    let (bytes, _floats) = (Bytes::from_owner(bytes), enter());
    if bytes.starts_with(&tfx::MAGIC) {
        tfx::read(bytes)
    } else if tenfuse_torch::is_archive(&bytes) {
        tenfuse_torch::from_archive(bytes)
    } else {
        import(bytes, &options.operators)
    }
}

/// Opens an ONNX model that is in memory. It cannot have external data.
pub fn load_onnx_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Graph> {
    let _floats = enter();
    import(Bytes::from_owner(bytes), &Operators::default())
}

fn import(bytes: Bytes, operators: &Operators) -> Result<Graph> {
    let graph = tenfuse_onnx::from_bytes_with(bytes.clone(), operators.clone())?;
    Ok(if needs_model(&graph) && operators.is_empty() { with_source(graph, bytes) } else { graph })
}

/// Readies the process's memory and the thread's floating-point mode for work on weights.
fn enter() -> StandardFloats {
    install_pager();
    StandardFloats::enter()
}

/// A deferred graph has no text, and the text of one that presumes ranks would refuse ordinary calls.
fn needs_model(graph: &Graph) -> bool {
    graph.is_deferred() || graph.source().is_some_and(|source| source.presumes_ranks())
}

/// Has a graph saved as the model that it is built from, which would lack any operators of the user's.
fn with_source(graph: Graph, onnx: Bytes) -> Graph {
    graph.with_extras(Extras { onnx: Some(onnx), ..Extras::default() })
}

/// Does work that reads a graph's constants, in the standard floating-point mode. It fails if their
/// files have changed since they were loaded.
pub(crate) fn reading<T>(graph: &Graph, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let _floats = enter();
    let source = graph.extras().and_then(|extras| extras.onnx.as_deref());
    Sources::of(source).guard(|| Sources::of_graph(graph).guard(work))
}

/// The external data files that an ONNX model needs, relative to its folder.
pub fn external_files(path: impl AsRef<Path>) -> Result<Vec<String>> {
    let path = path.as_ref();
    if tfx::is_file(path) || files::extension(path) == "pt2" {
        Ok(Vec::new())
    } else {
        tenfuse_onnx::external_files(path)
    }
}

fn load_text(path: &Path) -> Result<Graph> {
    let source = std::fs::read_to_string(path);
    let source = source.map_err(|cause| files::io_error(cause).at(path.display()))?;
    let beside = ["safetensors", "SAFETENSORS", "safetensors.index.json"];
    let beside = beside
        .map(|extension| path.with_extension(extension))
        .into_iter()
        .find(|path| path.exists());
    let weights = beside.map_or(Ok(Vec::new()), files::read_tensors)?;
    let weights: rustc_hash::FxHashMap<_, _> = weights.into_iter().collect();
    let shown = path.display().to_string();
    let graph = text::parse(&source, &shown, &mut |name| weights.get(name).cloned())?;
    ensure!(
        !graph.outputs().is_empty(),
        Model,
        "{shown}: the graph has no outputs; name one with a line such as `output %y`"
    );
    Ok(graph)
}
