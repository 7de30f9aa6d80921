//! Sparse tensors, which are made dense as they are read.

use tenfuse_ir::{Result, Scalar, Tensor, bail, ensure, error};

use crate::external::ExternalData;
use crate::{proto, tensor};

pub(crate) fn dense(sparse: &proto::SparseTensor, external: &mut ExternalData) -> Result<Tensor> {
    let Some(values) = &sparse.values else { bail!(Model, "a sparse tensor has no values") };
    let (shape, values) = (tensor::shape(&sparse.dims)?, tensor::initializer(values, external)?);
    let (dtype, count) = (values.dtype(), values.len());
    let total = Tensor::bytes_needed(dtype, &shape)? / dtype.bytes();
    let indices = sparse.indices.as_ref().filter(|_| count > 0);
    let indices = indices.map(|indices| tensor::convert(indices, external)).transpose()?;
    // The size that each index of a value runs up to.
    let limits = match indices.as_ref().map(Tensor::shape) {
        None if count == 0 => Vec::new(),
        Some(&[rows]) if rows == count => vec![total],
        Some(&[rows, rank]) if (rows, rank) == (count, shape.len()) => shape.clone(),
        _ => bail!(Model, "the indices of a sparse tensor do not match its {count} values"),
    };
    let mut indices = indices.iter().flat_map(Tensor::scalars);
    Tensor::from_fill(dtype, &shape, |bytes| {
        bytes.fill(0);
        for value in values.bytes().chunks(dtype.bytes()) {
            let position = limits.iter().try_fold(0, |outer, &limit| {
                let at = indices.next().and_then(Scalar::to_int);
                let at = at.ok_or_else(|| error!(Model, "a sparse index is not an integer"))?;
                ensure!(
                    (0..limit as i128).contains(&at),
                    Model,
                    "the sparse index {at} is outside {shape:?}"
                );
                Ok(outer * limit + at as usize)
            })?;
            bytes[position * value.len()..][..value.len()].copy_from_slice(value);
        }
        Ok(())
    })
}
