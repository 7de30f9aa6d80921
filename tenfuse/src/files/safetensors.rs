//! The safetensors format.

use std::io::Write;

use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use tenfuse_ir::{DType, Error, Result, Tensor, error};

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

pub(super) fn read(file: Vec<u8>) -> Result<Vec<(String, Tensor)>> {
    let file = Bytes::from(file);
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

pub(super) fn write(file: &mut impl Write, tensors: &[(&str, &Tensor)]) -> Result<()> {
    let views = tensors.iter().map(|&(name, tensor)| {
        let known = TYPES.iter().find(|(ours, _)| *ours == tensor.dtype());
        let (_, dtype) =
            known.ok_or_else(|| error!(Unsupported, "'{name}' has type {}", tensor.dtype()))?;
        Ok((name, TensorView::new(*dtype, tensor.shape().into(), tensor.bytes()).map_err(invalid)?))
    });
    let bytes =
        safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None).map_err(invalid)?;
    file.write_all(&bytes).map_err(super::io_error)
}
