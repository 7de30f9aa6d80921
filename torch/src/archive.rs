//! Reading a `.pt2` file: a zip archive of JSON and raw storages, under one folder.

use std::io::{Cursor, Read};

use bytes::Bytes;
use rustc_hash::FxHashMap;
use tenfuse_ir::limits::{self, PT2_BYTES};
use tenfuse_ir::{Error, Result, Tensor, bail, ensure, error, list};
use zip::{CompressionMethod, ZipArchive};

use crate::schema::{self, MAJOR, Payload, Payloads, Program, SymInt, Versioned};

const HOW_TO_EXPORT: &str =
    "save one with `torch.export.save(torch.export.export(model, inputs), path)`";

/// A parameter, a buffer or a constant.
#[derive(Clone)]
pub(crate) struct Stored {
    pub tensor: Tensor,
    pub requires_grad: bool,
    /// The same for tensors that are tied.
    pub identity: usize,
}

pub(crate) struct Archive {
    file: Bytes,
    zip: ZipArchive<Cursor<Bytes>>,
    /// The position of each entry, by its name within the folder.
    entries: FxHashMap<String, usize>,
    /// The bytes that may still be decompressed or copied.
    room: u64,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    error!(Model, "the archive is damaged or truncated ({cause}); download or copy it again")
}

impl Archive {
    pub fn open(file: Bytes) -> Result<Self> {
        ensure!(!file.is_empty(), Model, "the file is empty");
        ensure!(crate::is_archive(&file), Model, "this is not a .pt2 archive; {HOW_TO_EXPORT}");
        let mut zip = ZipArchive::new(Cursor::new(file.clone())).map_err(damaged)?;
        let mut entries = FxHashMap::default();
        for position in 0..zip.len() {
            let entry = zip.by_index_raw(position).map_err(damaged)?;
            let name = entry.name().map_err(damaged)?;
            entries.insert(name.split_once('/').map_or(&*name, |(_, rest)| rest).into(), position);
        }
        let has = |name: &str| entries.contains_key(name);
        let impostor = match () {
            () if has("archive_format") => None,
            () if has("constants.pkl") => Some("a TorchScript file"),
            () if has("data.pkl") => Some("a zip archive from `torch.save`, which holds no graph"),
            () if has("serialized_exported_program.json") => {
                Some("an export from before PyTorch 2.8, whose weights are pickled")
            }
            () => Some("a zip archive of another kind"),
        };
        if let Some(impostor) = impostor {
            bail!(Model, "this is not a .pt2 program but {impostor}; {HOW_TO_EXPORT}");
        }
        let room = PT2_BYTES + file.len() as u64;
        Ok(Self { file, zip, entries, room })
    }

    /// The program, and its tensors by name.
    pub fn program(&mut self) -> Result<(Program, FxHashMap<String, Stored>)> {
        let models =
            self.entries.keys().filter_map(|x| x.strip_prefix("models/")?.strip_suffix(".json"));
        let mut models = Vec::from_iter(models.map(String::from));
        models.sort_unstable();
        let model = match &models[..] {
            [only] => only.clone(),
            [] => bail!(Model, "the archive holds no exported program; {HOW_TO_EXPORT}"),
            _ => bail!(
                Unsupported,
                "the archive holds several programs ({}); save one alone",
                list(models)
            ),
        };
        if self.entries.contains_key("byteorder") {
            let is_little = self.read("byteorder")? == "little";
            ensure!(is_little, Unsupported, "the archive is from a big-endian machine");
        }
        let json = self.read(&format!("models/{model}.json"))?;
        let Versioned { schema_version: version } = schema::parse(&json, "the program")?;
        let advice = if version.major > MAJOR {
            "update tenfuse"
        } else {
            "export it again with a newer PyTorch"
        };
        ensure!(
            version.major == MAJOR,
            Unsupported,
            "the program has schema {}.{}, and tenfuse reads {MAJOR}; {advice}",
            version.major,
            version.minor
        );
        let program = schema::parse(&json, "the program")?;
        let (mut stored, mut seen) = (FxHashMap::default(), FxHashMap::<_, Stored>::default());
        for kind in ["weights", "constants"] {
            let config = format!("data/{kind}/{model}_{kind}_config.json");
            let is_listed = self.entries.contains_key(&config);
            ensure!(
                is_listed,
                Unsupported,
                "the {kind} are pickled or missing; export it again with PyTorch 2.9 or later"
            );
            let Payloads { config } = schema::parse(&self.read(&config)?, "the list of tensors")?;
            for (name, payload) in config {
                let located = |error: Error| error.at(format_args!("tensor '{name}'"));
                let view = View::of(kind, &payload).map_err(located)?;
                if !seen.contains_key(&view) {
                    let requires_grad = payload.tensor_meta.is_some_and(|meta| meta.requires_grad);
                    let tensor = self.tensor(&view).map_err(located)?;
                    seen.insert(
                        view.clone(),
                        Stored { tensor, requires_grad, identity: seen.len() },
                    );
                }
                stored.insert(name, seen[&view].clone());
            }
        }
        Ok((program, stored))
    }

    fn spend(&mut self, bytes: u64) -> Result<()> {
        self.room = self.room.checked_sub(bytes).ok_or_else(|| {
            error!(Unsupported, "the archive expands by over the limit of {PT2_BYTES} bytes; save it without compression")
        })?;
        Ok(())
    }

    /// An entry, which is a view of the file unless someone has compressed it.
    fn read(&mut self, name: &str) -> Result<Bytes> {
        let position =
            *self.entries.get(name).ok_or_else(|| damaged(format_args!("it lacks '{name}'")))?;
        let entry = self.zip.by_index_raw(position).map_err(damaged)?;
        let (start, size) = (entry.data_start(), entry.size());
        let is_stored = entry.compression() == CompressionMethod::Stored;
        drop(entry);
        if is_stored {
            let range =
                start.and_then(|start| Some(start as usize..start.checked_add(size)? as usize));
            let range = range.filter(|range| range.end <= self.file.len());
            return Ok(self
                .file
                .slice(range.ok_or_else(|| damaged(format_args!("'{name}' is cut off")))?));
        }
        self.spend(size)?;
        let mut bytes = Vec::new();
        self.zip
            .by_index(position)
            .map_err(damaged)?
            .take(size)
            .read_to_end(&mut bytes)
            .map_err(damaged)?;
        Ok(bytes.into())
    }

    /// A tensor in row-major order. One that is stored otherwise is copied.
    fn tensor(&mut self, View { entry, dtype, shape, strides, offset }: &View) -> Result<Tensor> {
        let (dtype, storage) = (schema::dtype(*dtype)?, self.read(entry)?);
        let (width, needed) = (dtype.bytes(), Tensor::bytes_needed(dtype, shape)?);
        if needed == 0 {
            return Tensor::from_fill(dtype, shape, |_| Ok(()));
        }
        let mut reach =
            shape.iter().zip(strides).map(|(size, stride)| (size - 1).checked_mul(*stride));
        let last = reach.try_fold(*offset, |last, reach| last.checked_add(reach?));
        let fits = last.is_some_and(|last| last < storage.len() / width);
        ensure!(fits, Model, "its storage of {} bytes is too short", storage.len());
        let mut dense = 1;
        let mut axes = shape.iter().zip(strides).rev();
        if axes.all(|(&size, &stride)| {
            std::mem::replace(&mut dense, stride.saturating_mul(size)) == stride
        }) {
            return Tensor::from_owner(
                dtype,
                shape,
                storage.slice(offset * width..).slice(..needed),
            );
        }
        self.spend(needed as u64)?;
        Tensor::from_fill(dtype, shape, |bytes| {
            for (mut position, element) in bytes.chunks_exact_mut(width).enumerate() {
                let mut at = *offset;
                for (size, stride) in shape.iter().zip(strides).rev() {
                    at += position % size * stride;
                    position /= size;
                }
                element.copy_from_slice(&storage[at * width..][..width]);
            }
            Ok(())
        })
    }
}

/// Which elements of a storage make a tensor.
#[derive(Clone, PartialEq, Eq, Hash)]
struct View {
    entry: String,
    dtype: i64,
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
}

impl View {
    fn of(kind: &str, payload: &Payload) -> Result<Self> {
        let Some(meta) = payload.tensor_meta.as_ref().filter(|_| !payload.use_pickle) else {
            bail!(
                Unsupported,
                "it is pickled, as a tensor subclass or a custom object is; export plain tensors"
            )
        };
        meta.dtype()?;
        limits::check_axes(meta.sizes.len())?;
        let count = |size: &SymInt| match size {
            &SymInt::Int(size @ 0..) => Ok(size as usize),
            _ => bail!(Model, "its sizes and strides must be numbers that are not negative"),
        };
        let mut shape: Vec<usize> = meta.sizes.iter().map(count).collect::<Result<_>>()?;
        let mut strides: Vec<usize> = meta.strides.iter().map(count).collect::<Result<_>>()?;
        ensure!(shape.len() == strides.len(), Model, "it does not have a stride for each axis");
        let mut offset = count(&meta.storage_offset)?;
        if meta.is_complex() {
            strides.iter_mut().chain([&mut offset]).for_each(|x| *x = x.saturating_mul(2));
            shape.push(2);
            strides.push(1);
        }
        // The stride of an axis of size 1 means nothing, and may be anything.
        let mut dense = 1_usize;
        for (&size, stride) in shape.iter().zip(&mut strides).rev() {
            *stride = if size == 1 { dense } else { *stride };
            dense = dense.saturating_mul(size);
        }
        let entry = format!("data/{kind}/{}", payload.path_name);
        Ok(Self { entry, dtype: meta.dtype, shape, strides, offset })
    }
}
