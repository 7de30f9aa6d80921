//! Getting a program's constants ready for its device, without holding them all twice.

use rayon::prelude::*;
use tenfuse_host::Sources;
use tenfuse_ir::{PackJob, Result, Target, Tensor, ensure};
use tenfuse_passes::Constant;

/// A batch of this many bytes keeps the threads busy, and fills a few huge pages.
const SMALLEST_BATCH: usize = 8 << 20;
/// A batch is at most this fraction of the weights that wait. Its sources then take less room than
/// the packed weights that are still to come, so they do not add to the peak.
const FRACTION: usize = 6;
/// A constant of up to this many bytes is copied, since it could keep a huge page of its file resident.
const SMALL: usize = 64 << 10;

/// Casts and packs the constants. They go in batches, largest first, and the sources of each batch
/// are freed, or handed back to their file, before the next one starts.
pub(crate) fn prepare(constants: Vec<Constant>, target: &dyn Target) -> Result<Vec<Tensor>> {
    let bytes = |(_, constant): &(usize, Constant)| {
        constant.parts.each().iter().map(|part| part.bytes().len()).sum::<usize>()
    };
    let (mut waiting, plain): (Vec<_>, Vec<_>) =
        constants.into_iter().enumerate().partition(|(_, constant)| constant.packing.is_some());
    let plain = plain.into_iter().map(|(at, it)| Ok((at, unpacked(&it)?)));
    let mut ready: Vec<(usize, Tensor)> = plain.collect::<Result<_>>()?;
    waiting.sort_by_key(bytes);
    while !waiting.is_empty() {
        let room = (waiting.iter().map(bytes).sum::<usize>() / FRACTION).max(SMALLEST_BATCH);
        let mut taken = 0;
        let fitting = waiting.iter().rev().take_while(|constant| {
            taken += bytes(constant);
            taken <= room
        });
        let first = waiting.len() - fitting.count().max(1);
        let (positions, batch): (Vec<_>, Vec<_>) = waiting.drain(first..).unzip();
        ready.extend(positions.into_iter().zip(pack(&batch, target)?));
        batch.iter().flat_map(|constant| constant.parts.each()).for_each(Tensor::release_pages);
    }
    ready.sort_unstable_by_key(|&(position, _)| position);
    Ok(ready.into_iter().map(|(_, tensor)| tensor).collect())
}

fn elements(constant: &Constant) -> Result<Tensor> {
    constant.parts.joined()?.cast(constant.dtype)
}

fn unpacked(constant: &Constant) -> Result<Tensor> {
    let tensor = elements(constant)?;
    if tensor.bytes().len() > SMALL { Ok(tensor) } else { tensor.copied() }
}

/// Moves a tensor that lies in a mapped file to memory of its own.
pub(crate) fn detach(tensor: &mut Tensor) -> Result<()> {
    if !Sources::of([tensor.bytes()]).is_empty() {
        *tensor = tensor.copied()?;
    }
    Ok(())
}

fn pack(batch: &[Constant], target: &dyn Target) -> Result<Vec<Tensor>> {
    let tensors = batch.par_iter().map(elements);
    let tensors: Vec<Tensor> = tensors.collect::<Result<_>>()?;
    let jobs = batch.iter().zip(&tensors).filter_map(|(constant, tensor)| {
        let packing = constant.packing.as_ref()?;
        Some(PackJob::new(&packing.kernel, packing.buffer, tensor))
    });
    let packed = target.pack(&jobs.collect::<Vec<_>>())?;
    ensure!(packed.len() == batch.len(), Internal, "the target packed too few weights");
    Ok(packed)
}
