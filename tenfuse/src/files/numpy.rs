//! NumPy's `.npy` arrays and `.npz` archives.

use std::fs::File;
use std::io::{BufReader, Read, Seek, Write};

use npyz::{Endianness, NpyHeader, Order};
use tenfuse_ir::{DType, Op, Result, Tensor, TensorType, bail, ensure, error, interp};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::io_error;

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

pub(super) fn read_array(mut file: impl Read) -> Result<Tensor> {
    let header = NpyHeader::from_reader(&mut file);
    let header = header.map_err(|cause| error!(Input, "not a valid .npy array: {cause}"))?;
    let npyz::DType::Plain(theirs) = header.dtype() else {
        bail!(Unsupported, "the array has records, not numbers");
    };
    let spelled = format!("{}{}", theirs.type_char().to_str(), theirs.size_field());
    let dtype = DType::ALL.iter().copied().find(|&dtype| code(dtype) == spelled);
    let dtype = dtype.ok_or_else(|| error!(Unsupported, "the array has NumPy type '{theirs}'"))?;
    let shape: Vec<usize> = header.shape().iter().map(|&size| size as usize).collect();
    let mut stored = shape.clone();
    if header.order() == Order::Fortran {
        stored.reverse();
    }
    let tensor = Tensor::from_fill(dtype, &stored, |bytes| {
        let read = file.read_exact(bytes);
        read.map_err(|cause| error!(Input, "the array is truncated or damaged: {cause}"))?;
        if theirs.endianness() == Endianness::Big {
            bytes.chunks_exact_mut(dtype.bytes()).for_each(<[u8]>::reverse);
        }
        Ok(())
    })?;
    // Reading to the end is what makes an archive verify its checksum.
    let extra =
        file.read(&mut [0]).map_err(|cause| error!(Input, "the array is damaged: {cause}"))?;
    ensure!(extra == 0, Input, "there is more data than {} holds", tensor.ty());
    if header.order() == Order::C {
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
    const PREAMBLE: &[u8] = b"\x93NUMPY\x01\x00";
    let shape: String = tensor.shape().iter().map(|size| format!("{size}, ")).collect();
    let code = code(tensor.dtype());
    let fields = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape}), }}");
    let before = PREAMBLE.len() + 2;
    let len = (before + fields.len() + 1).next_multiple_of(64) - before;
    let padded = format!("{fields:width$}\n", width = len - 1);
    [PREAMBLE, &(len as u16).to_le_bytes(), padded.as_bytes()].concat()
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
