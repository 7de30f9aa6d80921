//! Gathers and scatters.

use super::layout::{Layout, walk};
use super::number::{Number, filled, narrow, widen};
use crate::graph::Lookup;
use crate::{Origin, ReduceOp, Result, Tensor, index_out_of_range};

/// The element of `data` that each point of the indices names.
pub(super) fn addresses(
    lookups: &[Lookup],
    data: &Tensor,
    indices: &[&Tensor],
    origin: &Origin,
) -> Result<Vec<usize>> {
    let shape = indices[0].shape();
    let mut addresses = filled(indices[0].len(), 0)?;
    let mut along = Layout { start: 0, strides: vec![0; shape.len()] };
    let mut operands = indices.iter();
    for (axis, stride) in Layout::row_major(data.shape()).strides.into_iter().enumerate() {
        if let Lookup::Along(other) = lookups[axis] {
            along.strides[other] += stride;
        } else if let Some(operand) = operands.next() {
            let extent = data.shape()[axis] as i64;
            for (address, &index) in addresses.iter_mut().zip(operand.values::<i64>()?.iter()) {
                if !(-extent..extent).contains(&index) {
                    return Err(index_out_of_range(origin, index, extent));
                }
                *address += index.rem_euclid(extent) as usize * stride;
            }
        }
    }
    walk(shape, &Layout::row_major(shape), &along, |at, offset| addresses[at] += offset);
    Ok(addresses)
}

pub(super) fn gather(data: &Tensor, addresses: &[usize], shape: &[usize]) -> Result<Tensor> {
    let width = data.dtype().bytes();
    Tensor::from_fill(data.dtype(), shape, |bytes| {
        for (element, address) in bytes.chunks_exact_mut(width).zip(addresses) {
            element.copy_from_slice(&data.bytes()[address * width..][..width]);
        }
        Ok(())
    })
}

/// A scatter in which the last update of an element wins.
pub(super) fn replace(data: &Tensor, addresses: &[usize], updates: &Tensor) -> Result<Tensor> {
    let width = data.dtype().bytes();
    Tensor::from_fill(data.dtype(), data.shape(), |bytes| {
        bytes.copy_from_slice(data.bytes());
        for (update, address) in updates.bytes().chunks_exact(width).zip(addresses) {
            bytes[address * width..][..width].copy_from_slice(update);
        }
        Ok(())
    })
}

/// A scatter that combines every update with what is there.
pub(super) fn combine<N: Number>(
    op: ReduceOp,
    data: &Tensor,
    addresses: &[usize],
    updates: &Tensor,
) -> Result<Tensor> {
    let mut totals = widen::<N>(data)?;
    for (update, &address) in widen::<N>(updates)?.into_iter().zip(addresses) {
        totals[address] = totals[address].binary(op.binary(), update);
    }
    narrow(&totals, data.dtype(), data.shape())
}
