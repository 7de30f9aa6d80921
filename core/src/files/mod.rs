//! Reading and writing tensor files. The format follows the extension, in either case.

mod draft;
mod numpy;
mod safetensors;
pub(crate) mod shards;

use std::fs::{self, File};
use std::io::{self};
use std::path::Path;

use tenfuse_ir::{Error, Result, Tensor, bail, error};

pub(crate) use self::draft::Draft;

/// Reads the named tensors of an `.npz` or `.safetensors` file, or of the shards that a
/// `.safetensors.index.json` file lists.
pub fn read_tensors(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    in_file(path.as_ref(), |path| match extension(path).as_str() {
        "npz" => numpy::read_archive(File::open(path).map_err(io_error)?),
        "safetensors" => read_safetensors(path),
        "json" => shards::read(path, &|file| in_file(&path.with_file_name(file), read_safetensors)),
        _ => bail!(
            Input,
            "named tensors must be in an .npz or .safetensors file, or an index of shards"
        ),
    })
}

fn read_safetensors(path: &Path) -> Result<Vec<(String, Tensor)>> {
    safetensors::read(fs::read(path).map_err(io_error)?.into())
}

/// The tensors of a `.safetensors` file, which stay where they lie in it.
#[cfg(feature = "generate")]
pub(crate) fn map_safetensors(path: &Path) -> Result<Vec<(String, Tensor)>> {
    in_file(path, |path| {
        let bytes = tenfuse_host::open_file(path, tenfuse_host::Hold::Mapped)?;
        tenfuse_host::Sources::of([&*bytes]).guard(|| safetensors::read(bytes))
    })
}

/// Reads the one tensor of an `.npy` or ONNX `.pb` file.
pub fn read_tensor(path: impl AsRef<Path>) -> Result<Tensor> {
    if extension(path.as_ref()) == "pb" {
        return tenfuse_onnx::read_tensor(path.as_ref());
    }
    in_file(path.as_ref(), |path| match extension(path).as_str() {
        "npy" => numpy::read_file(File::open(path).map_err(io_error)?),
        _ => bail!(Input, "a single tensor must be in an .npy or .pb file"),
    })
}

/// Writes named tensors as `.npz` or `.safetensors`. If it fails, an existing file is untouched.
pub fn write_tensors<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<()> {
    draft_tensors(path.as_ref(), &tensors.into_iter().collect::<Vec<_>>())?.commit()
}

pub(crate) fn draft_tensors(path: &Path, tensors: &[(&str, &Tensor)]) -> Result<Draft> {
    let mut seen = rustc_hash::FxHashSet::default();
    if let Some((name, _)) = tensors.iter().find(|(name, _)| !seen.insert(name)) {
        bail!(Input, "{}: two tensors are '{name}'", path.display());
    }
    match extension(path).as_str() {
        "npz" => Draft::new(path, |file| numpy::write_archive(file, tensors)),
        "safetensors" => Draft::new(path, |file| safetensors::write(file, tensors)),
        _ => bail!(
            Input,
            "{}: named tensors must go in an .npz or .safetensors file",
            path.display()
        ),
    }
}

/// Writes bytes. If it fails, an existing file is untouched.
#[cfg(feature = "cli")]
pub(crate) fn write_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    use std::io::Write;

    Draft::new(path, |file| file.write_all(bytes).map_err(io_error))?.commit()
}

pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

fn in_file<T>(path: &Path, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    work(path).map_err(|error| error.at(path.display()))
}

pub(crate) fn io_error(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::OutOfMemory => error!(Memory, "{cause}"),
        _ => error!(Io, "{cause}"),
    }
}
