//! NumPy's `.npy` arrays and `.npz` archives.

use std::fs::File;
use std::io::{BufReader, Read, Seek, Take, Write};

use rustc_hash::FxHashSet;
use tenfuse_ir::limits::NPZ_BYTES;
use tenfuse_ir::{DType, Op, Result, Tensor, TensorType, bail, ensure, error, interp};
use zip::write::FullFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::io_error;

const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's code for a type. It has no bf16, and saves that of `ml_dtypes` as two raw bytes.
fn code(dtype: DType) -> String {
    let kind = match dtype {
        DType::Bool => 'b',
        DType::BF16 => 'V',
        _ if dtype.is_float() => 'f',
        _ if dtype.is_signed() => 'i',
        _ => 'u',
    };
    format!("{kind}{}", dtype.bytes())
}

/// The text of the header, which is a Python dictionary.
fn read_header(file: &mut impl Read) -> Option<String> {
    let (mut start, mut len) = ([0; 8], [0; 4]);
    file.read_exact(&mut start).ok().filter(|()| start.starts_with(MAGIC))?;
    let width = match start[MAGIC.len()] {
        1 => 2,
        2 | 3 => 4,
        _ => return None,
    };
    file.read_exact(&mut len[..width]).ok()?;
    let mut header = vec![0; u16::try_from(u32::from_le_bytes(len)).ok()?.into()];
    file.read_exact(&mut header).ok()?;
    Some(String::from_utf8_lossy(&header).replace('"', "'").replace(' ', ""))
}

/// The header's type, whether the order is Fortran's, and the shape. The `npyz` crate is not used
/// for this because it multiplies the sizes unchecked.
fn parse_header(header: &str) -> Option<(&str, bool, Vec<usize>)> {
    let field = |key: &str| Some(header.split_once(&format!("'{key}':"))?.1);
    let descr =
        field("descr")?.strip_prefix('\'').map_or(Some("record"), |d| d.split('\'').next())?;
    let order = field("fortran_order")?.split([',', '}']).next()?.to_lowercase().parse().ok()?;
    let sizes = field("shape")?.strip_prefix('(')?.split_once(')')?.0.split_terminator(',');
    Some((
        descr,
        order,
        sizes.map(|size| size.trim_end_matches('L').parse().ok()).collect::<Option<_>>()?,
    ))
}

pub(super) fn read_file(file: File) -> Result<Tensor> {
    let metadata = file.metadata().map_err(io_error)?;
    read_array(file.take(if metadata.is_file() { metadata.len() } else { u64::MAX }))
}

/// Reads an array, which must take no more than the reader's limit.
fn read_array(mut file: Take<impl Read>) -> Result<Tensor> {
    let header = read_header(&mut file);
    let Some((descr, fortran, shape)) = header.as_deref().and_then(parse_header) else {
        bail!(Input, "not a valid .npy array");
    };
    let spelled = descr.trim_start_matches(['<', '>', '|', '=']);
    let dtype = DType::ALL.iter().copied().find(|&dtype| code(dtype) == spelled);
    let dtype = dtype.ok_or_else(|| error!(Unsupported, "the array has NumPy type '{descr}'"))?;
    let (needed, held) = (Tensor::bytes_needed(dtype, &shape)?, file.limit());
    let whole = needed as u64 <= held;
    ensure!(
        whole,
        Input,
        "the array is truncated: {dtype}{shape:?} needs {needed} bytes but has {held}"
    );
    let mut stored = shape.clone();
    if fortran {
        stored.reverse();
    }
    let tensor = Tensor::from_fill(dtype, &stored, |bytes| {
        let read = file.read_exact(bytes);
        read.map_err(|cause| error!(Input, "the array is truncated or damaged: {cause}"))?;
        if descr.starts_with('>') {
            bytes.chunks_exact_mut(dtype.bytes()).for_each(<[u8]>::reverse);
        }
        Ok(())
    })?;
    // Reading to the end is what makes an archive verify its checksum.
    let extra = file
        .into_inner()
        .read(&mut [0])
        .map_err(|cause| error!(Input, "the array is damaged: {cause}"))?;
    ensure!(extra == 0, Input, "there is more data than {} holds", tensor.ty());
    if !fortran {
        return Ok(tensor);
    }
    let reverse = Op::Permute((0..shape.len()).rev().collect());
    interp::evaluate(&reverse, &TensorType::new(dtype, shape), &[&tensor])
}

pub(super) fn read_archive(file: File) -> Result<Vec<(String, Tensor)>> {
    let invalid = |cause| error!(Input, "not a valid .npz archive: {cause}");
    let len = file.metadata().map_err(io_error)?.len();
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(invalid)?;
    let (mut members, mut stored, mut inflated) = (Vec::new(), 0_u64, 0_u64);
    for position in 0..archive.len() {
        let entry = archive.by_index_raw(position).map_err(invalid)?;
        let is_stored = entry.compression() == CompressionMethod::Stored;
        stored = stored.saturating_add(entry.compressed_size());
        inflated = inflated.saturating_add(if is_stored { 0 } else { entry.size() });
        // Zipping a folder lists the folder too.
        members.extend((!entry.is_dir()).then_some(position));
    }
    ensure!(stored <= len, Input, "not a valid .npz archive: its members overlap or are cut off");
    ensure!(
        inflated <= NPZ_BYTES,
        Unsupported,
        "the arrays decompress to {inflated} bytes, over the limit of {NPZ_BYTES}; save them \
         without compression"
    );
    let arrays = members.into_iter().map(|position| {
        let entry = archive.by_index(position).map_err(invalid)?;
        let name = entry.name().map_err(invalid)?;
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        let own = str::from_utf8(entry.comment_raw()).ok();
        let own = own.filter(|own| escapes(own) && name.starts_with(&flattened(own)));
        let name = own.unwrap_or(name).to_string();
        let size = entry.size();
        let tensor =
            read_array(entry.take(size)).map_err(|error| error.at(format_args!("'{name}'")))?;
        Ok((name, tensor))
    });
    arrays.collect()
}

/// The header of a version 1 `.npy` file, padded so that the data is aligned.
fn header(tensor: &Tensor) -> Vec<u8> {
    let shape: String = tensor.shape().iter().map(|size| format!("{size}, ")).collect();
    let code = code(tensor.dtype());
    let fields = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    let before = MAGIC.len() + 4;
    let len = (before + fields.len() + 1).next_multiple_of(64) - before;
    let padded = format!("{fields:width$}\n", width = len - 1);
    [MAGIC, &[1, 0], &(len as u16).to_le_bytes(), padded.as_bytes()].concat()
}

/// Whether a member named after a tensor would be unpacked outside the folder, on any system.
fn escapes(name: &str) -> bool {
    let mut folders = name.split(['/', '\\']).rev().skip(1);
    let is_absolute = matches!(name.as_bytes(), [b'/' | b'\\', ..] | [_, b':', b'/' | b'\\', ..]);
    is_absolute || folders.any(|folder| folder == "..")
}

/// A name without folders, percent-encoded.
fn flattened(name: &str) -> String {
    name.replace('%', "%25").replace('/', "%2F").replace('\\', "%5C")
}

/// A tensor whose name [`escapes`] gets a [`flattened`] one, and its own is the member's comment.
pub(super) fn write_archive(file: impl Write + Seek, tensors: &[(&str, &Tensor)]) -> Result<()> {
    let failed = |cause| error!(Io, "{cause}");
    let mut archive = ZipWriter::new(file);
    let mut taken: FxHashSet<String> = tensors.iter().map(|&(name, _)| name.into()).collect();
    for &(name, tensor) in tensors {
        let mut options = FullFileOptions::default().compression_method(CompressionMethod::Stored);
        let mut member = name.to_string();
        if escapes(name) {
            (member, options) = (flattened(name), options.with_file_comment(name));
            while !taken.insert(member.clone()) {
                member.push('_');
            }
        }
        // NumPy would read a name only as far as a NUL.
        let fits = !name.contains('\0') && u16::try_from(member.len() + ".npy".len()).is_ok();
        ensure!(fits, Input, "an .npz archive cannot hold the name {name:?}; use .safetensors");
        let large = tensor.bytes().len() >= 1 << 31;
        archive.start_file(format!("{member}.npy"), options.large_file(large)).map_err(failed)?;
        archive.write_all(&header(tensor)).map_err(io_error)?;
        archive.write_all(tensor.bytes()).map_err(io_error)?;
    }
    archive.finish().map(drop).map_err(failed)
}
