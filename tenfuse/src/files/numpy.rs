//! NumPy's `.npy` arrays and `.npz` archives.

use std::fs::File;
use std::io::{BufReader, Read, Seek, Write};

use tenfuse_ir::{DType, Op, Result, Tensor, TensorType, bail, ensure, error, interp};
use zip::write::SimpleFileOptions;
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
    file.read_exact(&mut len[..if start[6] == 1 { 2 } else { 4 }]).ok()?;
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

pub(super) fn read_array(mut file: impl Read) -> Result<Tensor> {
    let header = read_header(&mut file);
    let Some((descr, fortran, shape)) = header.as_deref().and_then(parse_header) else {
        bail!(Input, "not a valid .npy array");
    };
    let spelled = descr.trim_start_matches(['<', '>', '|', '=']);
    let dtype = DType::ALL.iter().copied().find(|&dtype| code(dtype) == spelled);
    let dtype = dtype.ok_or_else(|| error!(Unsupported, "the array has NumPy type '{descr}'"))?;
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
    let extra =
        file.read(&mut [0]).map_err(|cause| error!(Input, "the array is damaged: {cause}"))?;
    ensure!(extra == 0, Input, "there is more data than {} holds", tensor.ty());
    if !fortran {
        return Ok(tensor);
    }
    let reverse = Op::Permute((0..shape.len()).rev().collect());
    interp::evaluate(&reverse, &TensorType::new(dtype, shape), &[&tensor])
}

pub(super) fn read_archive(file: File) -> Result<Vec<(String, Tensor)>> {
    let invalid = |cause| error!(Input, "not a valid .npz archive: {cause}");
    let mut archive = ZipArchive::new(BufReader::new(file)).map_err(invalid)?;
    let arrays = (0..archive.len()).map(|position| {
        let entry = archive.by_index(position).map_err(invalid)?;
        let name = entry.name().map_err(invalid)?;
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_string();
        let tensor = read_array(entry).map_err(|error| error.at(format_args!("'{name}'")))?;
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

pub(super) fn write_archive(file: impl Write + Seek, tensors: &[(&str, &Tensor)]) -> Result<()> {
    let failed = |cause| error!(Io, "{cause}");
    let mut archive = ZipWriter::new(file);
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    for (name, tensor) in tensors {
        let large = tensor.bytes().len() >= 1 << 31;
        archive.start_file(format!("{name}.npy"), options.large_file(large)).map_err(failed)?;
        archive.write_all(&header(tensor)).map_err(io_error)?;
        archive.write_all(tensor.bytes()).map_err(io_error)?;
    }
    archive.finish().map(drop).map_err(failed)
}
