//! Reading a `.pt2` file: a zip archive of JSON and raw storages, under one folder.

use std::io::{Cursor, Read};

use bytes::Bytes;
use rustc_hash::{FxHashMap, FxHashSet};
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
    /// Whether it may share memory with a tensor that it is not tied to.
    pub overlaps: bool,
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
        let json = self.checked(&format!("models/{model}.json"))?;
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
            let Payloads { config } =
                schema::parse(&self.checked(&config)?, "the list of tensors")?;
            for (name, payload) in config {
                let located = |error: Error| error.at(format_args!("tensor '{name}'"));
                let view = View::of(kind, &payload).map_err(located)?;
                if !seen.contains_key(&view) {
                    let (requires_grad, identity) = (view.requires_grad, seen.len());
                    let tensor = self.tensor(&view).map_err(located)?;
                    seen.insert(
                        view.clone(),
                        Stored { tensor, requires_grad, identity, overlaps: false },
                    );
                }
                stored.insert(name, seen[&view].clone());
            }
        }
        let shared = overlapping(seen.iter().map(|(view, stored)| (view, stored.identity)));
        stored.values_mut().for_each(|x: &mut Stored| x.overlaps = shared.contains(&x.identity));
        Ok((program, stored))
    }

    /// An entry that matches its checksum. Weights are not checked, since that would read them all.
    fn checked(&mut self, name: &str) -> Result<Bytes> {
        let bytes = self.read(name)?;
        let stated = self.zip.by_index_raw(self.entries[name]).map_err(damaged)?.crc32();
        // PyTorch writes 0 if it is told to compute none.
        if stated != 0 && stated != crc32fast::hash(&bytes) {
            return Err(damaged(format_args!("'{name}' does not match its checksum")));
        }
        Ok(bytes)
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
    fn tensor(&mut self, view: &View) -> Result<Tensor> {
        let View { entry, dtype, shape, strides, offset, .. } = view;
        let (dtype, storage) = (schema::dtype(*dtype)?, self.read(entry)?);
        let (width, needed) = (dtype.bytes(), Tensor::bytes_needed(dtype, shape)?);
        if needed == 0 {
            return Tensor::from_fill(dtype, shape, |_| Ok(()));
        }
        ensure!(
            !storage.is_empty(),
            Model,
            "it has no data, as on the meta device; load the model's weights, and export it again"
        );
        let fits = view.bytes().is_some_and(|[_, end]| end <= storage.len());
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

/// The identities of the tensors whose stretches of a storage meet.
fn overlapping<'a>(views: impl Iterator<Item = (&'a View, usize)>) -> FxHashSet<usize> {
    let stretches = views.filter_map(|(view, id)| Some((&view.entry, view.bytes()?, id)));
    let mut stretches = Vec::from_iter(stretches);
    stretches.sort_unstable();
    let (mut shared, mut furthest) = (FxHashSet::default(), None);
    for (entry, [start, end], identity) in stretches {
        if let Some((_, _, other)) = furthest.filter(|&(own, end, _)| own == entry && start < end) {
            shared.extend([identity, other]);
        }
        furthest = furthest.max(Some((entry, end, identity)));
    }
    shared
}

/// Which elements of a storage make a tensor, and its role. Tensors are tied if all of it is equal.
#[derive(Clone, PartialEq, Eq, Hash)]
struct View {
    entry: String,
    dtype: i64,
    shape: Vec<usize>,
    strides: Vec<usize>,
    offset: usize,
    is_parameter: bool,
    requires_grad: bool,
}

impl View {
    /// Where it starts and ends in its storage, unless it is empty or that overflows.
    fn bytes(&self) -> Option<[usize; 2]> {
        let width = schema::dtype(self.dtype).ok()?.bytes();
        let mut axes = self.shape.iter().zip(&self.strides);
        let last = axes.try_fold(self.offset, |last, (size, stride)| {
            last.checked_add(size.checked_sub(1)?.checked_mul(*stride)?)
        });
        let end = last?.checked_add(1)?.checked_mul(width)?;
        Some([self.offset * width, end])
    }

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
        let (is_parameter, requires_grad) = (payload.is_param, meta.requires_grad);
        Ok(Self { entry, dtype: meta.dtype, shape, strides, offset, is_parameter, requires_grad })
    }
}
