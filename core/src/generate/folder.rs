//! A model's files, on disk or on the hub, where each is downloaded only when it is asked for.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tenfuse_ir::{bail, ensure, error};

use super::GeneratorOptions;
use crate::files::{self, io_error};
use crate::{Graph, Result, Tensor};

/// Where exporters put a model, and what they call a decoder with a cache.
const PLACES: [&str; 2] = ["", "onnx/"];
const DECODERS: [&str; 2] = ["model.onnx", MERGED];
const MERGED: &str = "decoder_model_merged.onnx";

enum Place {
    Disk(PathBuf),
    /// A repository, and a folder in it, which is empty or ends in a slash.
    #[cfg(feature = "hub")]
    Hub(crate::hub::Repository, String),
}

pub(super) struct Folder {
    place: Place,
    /// The ONNX file that the user has named, if any.
    pub export: Option<String>,
}

/// Splits off the path of an ONNX file within its model's folder.
fn split_export(path: &Path, is_folder: impl Fn(&Path) -> bool) -> (&Path, Option<String>) {
    let Some(parent) = path.parent().filter(|_| files::extension(path) == "onnx") else {
        return (path, None);
    };
    let folder = parent.parent().filter(|_| !is_folder(parent)).unwrap_or(parent);
    (folder, path.strip_prefix(folder).ok().map(|file| file.to_string_lossy().into()))
}

impl Folder {
    pub fn new(model: &Path, options: &GeneratorOptions) -> Result<Self> {
        match model.to_str().and_then(|name| name.strip_prefix("hf:")).filter(|_| !model.exists()) {
            #[cfg(feature = "hub")]
            Some(name) => {
                let mut parts = name.splitn(3, '/');
                let (Some(owner), Some(repo)) = (parts.next(), parts.next()) else {
                    bail!(Input, "this is not of the form hf:OWNER/REPO");
                };
                let (revision, progress) = (options.revision.as_deref(), options.shows_progress);
                let repository = crate::hub::Repository::new(owner, repo, revision, progress)?;
                let within = Path::new(parts.next().unwrap_or_default());
                let (folder, export) = split_export(within, |parent| !parent.ends_with("onnx"));
                let folder = folder.iter().map(|part| part.to_string_lossy() + "/").collect();
                Ok(Self { place: Place::Hub(repository, folder), export })
            }
            #[cfg(not(feature = "hub"))]
            Some(_) => bail!(Unsupported, "hf: models need a build with the 'hub' feature"),
            None if options.revision.is_some() => bail!(Input, "a revision is only for hf: models"),
            None => {
                let is_folder = model.metadata().map_err(io_error)?.is_dir();
                let has_tokenizer = |folder: &Path| folder.join("tokenizer.json").exists();
                let (folder, export) =
                    if is_folder { (model, None) } else { split_export(model, has_tokenizer) };
                let fits = is_folder || export.is_some();
                ensure!(fits, Input, "name a model's folder, or an .onnx file in it");
                Ok(Self { place: Place::Disk(folder.into()), export })
            }
        }
    }

    /// The path of a file, or within that the error which says that there is none.
    fn find(&self, name: &str) -> Result<Result<PathBuf>> {
        match &self.place {
            Place::Disk(folder) => {
                let path = Some(folder.join(name)).filter(|path| path.exists());
                Ok(path.ok_or_else(|| error!(Io, "there is no {name}")))
            }
            #[cfg(feature = "hub")]
            Place::Hub(repository, folder) if name.ends_with(".onnx") => {
                repository.model(&format!("{folder}{name}"))
            }
            #[cfg(feature = "hub")]
            Place::Hub(repository, folder) => repository.file(&format!("{folder}{name}")),
        }
    }

    /// As [`Folder::find`], for a file's text.
    pub fn text(&self, name: &str) -> Result<Result<String>> {
        let read = |path| std::fs::read_to_string(path).map_err(|cause| io_error(cause).at(name));
        self.find(name)?.map_or_else(|absent| Ok(Err(absent)), |path| read(path).map(Ok))
    }

    /// As [`Folder::find`], for a file of JSON.
    pub fn json(&self, name: &str) -> Result<Result<Value>> {
        let parse = |text: String| {
            let parsed = serde_json::from_str(text.trim_start_matches('\u{feff}'));
            parsed.map_err(|cause| error!(Model, "{name} is not valid JSON: {cause}"))
        };
        self.text(name)?.map_or_else(|absent| Ok(Err(absent)), |text| parse(text).map(Ok))
    }

    /// The safetensors weights, mapped, if there are any.
    pub fn weights(&self) -> Result<Option<Vec<(String, Tensor)>>> {
        if let Ok(path) = self.find("model.safetensors")? {
            return files::map_safetensors(&path).map(Some);
        }
        let Ok(index) = self.find("model.safetensors.index.json")? else { return Ok(None) };
        files::shards::read(&index, &|shard| files::map_safetensors(&self.find(shard)??)).map(Some)
    }

    /// The name of the export that has a cache, if there is one.
    pub fn decoder(&self, has_encoder: bool) -> Result<Option<String>> {
        if self.export.is_some() {
            return Ok(self.export.clone());
        }
        let names = if has_encoder { &[MERGED][..] } else { &DECODERS };
        for name in PLACES.iter().flat_map(|place| names.iter().map(move |x| format!("{place}{x}")))
        {
            if self.find(&name)?.is_ok() {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    /// The encoder that goes with a decoder: `encoder_model_q4.onnx` for `decoder_model_merged_q4.onnx`.
    pub fn encoder(&self, decoder: &str) -> Result<Graph> {
        let name = decoder.replace("decoder_model_merged", "encoder_model");
        ensure!(
            name != decoder,
            Input,
            "an encoder-decoder model needs its {MERGED}, not {decoder}"
        );
        self.graph(&name)
    }

    pub fn graph(&self, name: &str) -> Result<Graph> {
        crate::load(self.find(name)??)
    }
}
