//! Reading and writing tensor files. The format follows the extension, in either case.

mod numpy;
mod safetensors;

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use tenfuse_ir::{Error, Result, Tensor, bail, error};

/// Reads the named tensors of an `.npz` or `.safetensors` file.
pub fn read_tensors(path: impl AsRef<Path>) -> Result<Vec<(String, Tensor)>> {
    in_file(path.as_ref(), |path| match extension(path).as_str() {
        "npz" => numpy::read_archive(File::open(path).map_err(io_error)?),
        "safetensors" => safetensors::read(fs::read(path).map_err(io_error)?),
        _ => bail!(Input, "named tensors must be in an .npz or .safetensors file"),
    })
}

/// Reads the one tensor of an `.npy` or ONNX `.pb` file.
pub fn read_tensor(path: impl AsRef<Path>) -> Result<Tensor> {
    if extension(path.as_ref()) == "pb" {
        return tenfuse_onnx::read_tensor(path.as_ref());
    }
    in_file(path.as_ref(), |path| match extension(path).as_str() {
        "npy" => numpy::read_array(File::open(path).map_err(io_error)?),
        _ => bail!(Input, "a single tensor must be in an .npy or .pb file"),
    })
}

/// Writes named tensors as `.npz` or `.safetensors`. If it fails, an existing file is untouched.
pub fn write_tensors<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> Result<()> {
    let tensors: Vec<_> = tensors.into_iter().collect();
    in_file(path.as_ref(), |path| match extension(path).as_str() {
        "npz" => replace(path, |file| numpy::write_archive(file, &tensors)),
        "safetensors" => replace(path, |file| safetensors::write(file, &tensors)),
        _ => bail!(Input, "named tensors must go in an .npz or .safetensors file"),
    })
}

/// Writes bytes. If it fails, an existing file is untouched.
#[doc(hidden)]
pub fn write_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    in_file(path, |path| replace(path, |file| file.write_all(bytes).map_err(io_error)))
}

pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase()
}

fn in_file<T>(path: &Path, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    work(path).map_err(|error| error.at(path.display()))
}

fn io_error(cause: io::Error) -> Error {
    error!(Io, "{cause}")
}

/// Writes a temporary file beside `path`, and renames it into place once it is whole.
fn replace(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    // A link is written through, as an ordinary write would be.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let existing = fs::metadata(&path).ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        bail!(Io, "it is not a regular file");
    }
    let folder = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let create = |path: &Path| File::options().write(true).create_new(true).open(path);
    let temporary = tempfile::Builder::new().prefix(".tenfuse").make_in(folder, create);
    let temporary =
        temporary.map_err(|cause| error!(Io, "cannot write there: {}", cause.kind()))?;
    let file = temporary.as_file();
    let mut writer = BufWriter::new(file);
    write(&mut writer)?;
    writer.into_inner().map_err(|failure| io_error(failure.into_error()))?;
    existing.map_or(Ok(()), |old| file.set_permissions(old.permissions())).map_err(io_error)?;
    file.sync_all().map_err(io_error)?;
    temporary.persist(path).map(drop).map_err(|failure| io_error(failure.error))
}
