//! Tensor data in files beside the model.

use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
use tenfuse_host::{Hold, open_file};
use tenfuse_ir::{Result, bail, ensure, error};

use crate::{file, proto};

/// The external files of one model, each opened once.
#[derive(Clone)]
pub(crate) struct ExternalData {
    model: Option<PathBuf>,
    hold: Hold,
    opened: FxHashMap<String, Result<Bytes>>,
}

impl ExternalData {
    pub fn beside(model: &Path, hold: Hold) -> Self {
        Self { model: Some(model.into()), hold, opened: FxHashMap::default() }
    }

    /// For a model that is not in a file.
    pub fn none() -> Self {
        Self { model: None, hold: Hold::Mapped, opened: FxHashMap::default() }
    }

    /// The `needed` bytes of an external tensor.
    pub fn read(&mut self, tensor: &proto::Tensor, needed: usize) -> Result<Bytes> {
        let location = location(tensor)?;
        let data = self.open(location).and_then(|file| {
            let offset = number(tensor, "offset")?.unwrap_or(0);
            let length = number(tensor, "length")?.filter(|&length| length > 0).unwrap_or(needed);
            ensure!(length == needed, Model, "the length is {length} bytes, not {needed}");
            let held = file.len().saturating_sub(offset);
            ensure!(
                held >= needed,
                Model,
                "the file is too short: it holds {held} of the {needed} bytes at offset {offset}"
            );
            Ok(file.slice(offset.min(file.len())..).slice(..needed))
        });
        data.map_err(|error| error.at(format_args!("external data '{location}'")))
    }

    /// Opens every file that a model names, so that a later import finds them as they are now. One
    /// that cannot be opened fails the import that needs it.
    pub fn open_all(&mut self, model: &proto::Model) -> impl Iterator<Item = &[u8]> {
        for location in files(model).unwrap_or_default() {
            let _ = self.open(&location);
        }
        self.opened.values().flatten().map(|bytes| &**bytes)
    }

    fn open(&mut self, location: &str) -> Result<Bytes> {
        if !self.opened.contains_key(location) {
            self.opened.insert(location.into(), self.fetch(location));
        }
        self.opened[location].clone()
    }

    fn fetch(&self, location: &str) -> Result<Bytes> {
        let Some(model) = &self.model else {
            bail!(Model, "a model in memory has no folder to look in; load it from its file")
        };
        let bytes = open_file(&resolve(model, location)?, self.hold)?;
        let pointer = file::is_lfs_pointer(&bytes);
        ensure!(!pointer, Model, "this is a Git LFS pointer; fetch the data with `git lfs pull`");
        Ok(bytes)
    }
}

/// The locations that a model names, in order of first use.
pub(crate) fn files(model: &proto::Model) -> Result<Vec<String>> {
    let tensors = model.graphs().into_iter().flat_map(|graph| {
        let attributes = graph.node.iter().flat_map(|node| &node.attribute);
        let sparse = graph.sparse_initializer.iter().flat_map(proto::SparseTensor::parts);
        graph.initializer.iter().chain(sparse).chain(attributes.flat_map(proto::Attribute::tensors))
    });
    let tensors = tensors.chain(model.function_attributes().flat_map(proto::Attribute::tensors));
    let external = tensors.filter(|tensor| tensor.data_location == proto::Tensor::EXTERNAL);
    let mut locations: Vec<&str> = external.map(location).collect::<Result<_>>()?;
    let mut seen = FxHashSet::default();
    locations.retain(|&location| seen.insert(location));
    Ok(locations.into_iter().map(Into::into).collect())
}

fn entry<'a>(tensor: &'a proto::Tensor, key: &str) -> Option<&'a str> {
    tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| &*entry.value)
}

fn number(tensor: &proto::Tensor, key: &str) -> Result<Option<usize>> {
    let parse = |text: &str| text.parse().map_err(|_| error!(Model, "'{text}' is no {key}"));
    entry(tensor, key).map(parse).transpose()
}

/// A tensor's file, as written, which must lie within the model's folder.
fn location(tensor: &proto::Tensor) -> Result<&str> {
    let location = entry(tensor, "location").unwrap_or_default();
    ensure!(!location.is_empty(), Model, "the external data has no location");
    let mut parts = Path::new(location).components();
    let inside = parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(inside, Model, "the external data path '{location}' leads outside the model's folder");
    Ok(location)
}

/// Follows links, which may lead within the model's folder, or to the very folder that the model
/// itself is a link into.
///
/// From `CACHE/REPO/snapshots` of a Hugging Face cache they may also lead to a blob: the
/// repository's, `CACHE/REPO/blobs/NAME`, or the whole cache's, `CACHE/blobs/HA/HASH`. The model
/// and its data need not be of the same sort.
fn resolve(model: &Path, location: &str) -> Result<PathBuf> {
    let real = |path: &Path| {
        let missing = |error| error!(Io, "cannot find {}: {error}", path.display());
        path.canonicalize().map_err(missing)
    };
    let folder = model.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
    let target = real(&folder.join(location))?;
    let folder = real(folder)?;
    let is_blob_of = |repo: &Path| {
        let hash = target.file_name()?.to_str()?;
        let is_hash = hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
        let shared = repo.with_file_name("blobs").join(hash.get(..2).unwrap_or_default());
        let is_repo = repo.file_name()?.to_str()?.contains("--");
        let place = target.parent()?;
        Some(is_repo && (place == repo.join("blobs") || is_hash && place == shared))
    };
    let snapshots = folder.ancestors().filter(|above| above.ends_with("snapshots"));
    let allowed = target.starts_with(&folder)
        || target.parent() == real(model)?.parent()
        || snapshots.filter_map(Path::parent).any(|repo| is_blob_of(repo) == Some(true));
    ensure!(allowed, Model, "a link leads outside the model's folder, to {}", target.display());
    Ok(target)
}
