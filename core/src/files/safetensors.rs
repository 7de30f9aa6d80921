//! The safetensors format.

use std::cmp::Reverse;
use std::io::Write;

use bytes::Bytes;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use tenfuse_ir::{DType, Error, Result, Tensor, ensure, error};

const TYPES: [(DType, Dtype); 13] = [
    (DType::Bool, Dtype::BOOL),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

fn invalid(cause: SafeTensorError) -> Error {
    error!(Input, "not valid safetensors: {cause}")
}

pub(super) fn read(file: Bytes) -> Result<Vec<(String, Tensor)>> {
    let mut views = SafeTensors::deserialize(&file).map_err(invalid)?.tensors();
    views.sort_by(|(a, _), (b, _)| a.cmp(b));
    let tensors = views.into_iter().map(|(name, view)| {
        let known = TYPES.iter().find(|(_, theirs)| *theirs == view.dtype());
        let (dtype, _) =
            known.ok_or_else(|| error!(Unsupported, "'{name}' has type {}", view.dtype()))?;
        Ok((name, Tensor::from_owner(*dtype, view.shape(), file.slice_ref(view.data()))?))
    });
    tensors.collect()
}

/// The library's own writer would first gather the whole file in memory.
pub(super) fn write(file: &mut impl Write, tensors: &[(&str, &Tensor)]) -> Result<()> {
    // With the widest elements first, every tensor is aligned.
    let mut tensors = tensors.to_vec();
    tensors.sort_by_key(|&(name, tensor)| (Reverse(tensor.dtype().bytes()), name));
    let (mut listed, mut end) = (Vec::new(), 0);
    for &(name, tensor) in &tensors {
        ensure!(name != "__metadata__", Input, "safetensors reserves the name '{name}'; use .npz");
        let known = TYPES.iter().find(|(ours, _)| *ours == tensor.dtype());
        let &(_, dtype) =
            known.ok_or_else(|| error!(Unsupported, "'{name}' has type {}", tensor.dtype()))?;
        let data_offsets = (end, end + tensor.bytes().len());
        listed
            .push((name.into(), TensorInfo { dtype, shape: tensor.shape().into(), data_offsets }));
        end = data_offsets.1;
    }
    let header = serde_json::to_vec(&Metadata::new(None, listed).map_err(invalid)?);
    let mut header = header.map_err(|cause| invalid(cause.into()))?;
    header.resize(header.len().next_multiple_of(8), b' ');
    let len = (header.len() as u64).to_le_bytes();
    let mut parts = [&len[..], &header].into_iter().chain(tensors.iter().map(|(_, x)| x.bytes()));
    parts.try_for_each(|part| file.write_all(part)).map_err(super::io_error)
}
