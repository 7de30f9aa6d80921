//! Rearranging constant weights for the contraction routines.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use tenfuse_host::HostBuffer;
use tenfuse_ir::graph::BlockSpec;
use tenfuse_ir::kernel::{Anchor, Coding, Kernel, Operand};
use tenfuse_ir::{DType, PackJob, Result, Size, Tensor, ensure, error, unlisted};
use tenfuse_runtime_cpu::{Filter, Integers, Isa, PackPlan, Tensor4};

/// Weights that can be packed, with every size known.
struct Weights {
    kind: Kind,
    offset: i64,
    strides: Vec<isize>,
    shape: Vec<usize>,
}

enum Kind {
    Matrix,
    Doubles,
    /// 8-bit integers, and whether they are signed.
    Integers(bool),
    /// Bytes of codes that have this many bits.
    Codes(usize),
    Filter(Filter),
    IntegerFilter(Filter),
}

impl Weights {
    #[deny(clippy::wildcard_enum_match_arm)]
    fn of(kernel: &Kernel, buffer: usize) -> Option<Self> {
        let count = |size: &Size| size.as_usize();
        let last = &kernel.axes.last()?.extent;
        let (operand, kind, shape): (&Operand, _, _) = match kernel.anchor.as_ref()? {
            Anchor::MatMul(matmul) => {
                let depth = count(&matmul.depth)?;
                let (operand, kind, rows) = match matmul.coding.as_deref() {
                    None if is_double(kernel, buffer) => (&matmul.b, Kind::Doubles, depth),
                    None => (&matmul.b, Kind::Matrix, depth),
                    Some(Coding::Integers { signed, .. }) => {
                        (&matmul.b, Kind::Integers(signed[1]), depth)
                    }
                    Some(
                        Coding::Blocks { scale, zero, .. } | Coding::Codes { scale, zero, .. },
                    ) => {
                        let BlockSpec { bits, block, .. } = matmul.coding.as_ref()?.blocks()?;
                        match [scale].into_iter().chain(zero).find(|of| of.buffer == buffer) {
                            Some(parameter) => (parameter, Kind::Matrix, depth / block),
                            None => (&matmul.b, Kind::Codes(bits), depth * bits / 8),
                        }
                    }
                    other => unlisted(other),
                };
                (operand, kind, vec![rows, count(last)?])
            }
            Anchor::Conv(conv) => {
                let filter = Filter::of(conv, last, |size| count(size).ok_or(())).ok()?;
                let depth = filter.in_channels.checked_div(filter.groups)?;
                let shape = vec![filter.out_channels, depth, filter.kernel[0], filter.kernel[1]];
                let kind = if conv.coding.is_some() { Kind::IntegerFilter } else { Kind::Filter };
                (&conv.weights, kind(filter), shape)
            }
            Anchor::Attention(_)
            | Anchor::AttentionGradient(_)
            | Anchor::Scan(_)
            | Anchor::Sort(_) => return None,
            other => unlisted(other),
        };
        let (batch, strides) = operand.strides.split_at(operand.strides.len() - shape.len());
        let shared = batch.iter().all(|stride| *stride == 0);
        if operand.buffer != buffer || !shared || shape.contains(&0) {
            return None;
        }
        let strides = strides.iter().map(|stride| stride.as_const()?.try_into().ok());
        let strides = strides.collect::<Option<_>>()?;
        Some(Self { kind, offset: operand.offset.as_const()?, strides, shape })
    }

    fn lies_within(&self, elements: usize) -> bool {
        let reaches = self.shape.iter().zip(&self.strides);
        let reaches = reaches.map(|(&size, &stride)| (size as i128 - 1) * stride as i128);
        let start = i128::from(self.offset);
        let (low, high) = reaches.fold((start, start), |(a, b), r| (a + r.min(0), b + r.max(0)));
        low >= 0 && high < elements as i128
    }
}

fn is_double(kernel: &Kernel, buffer: usize) -> bool {
    kernel.buffers[buffer].dtype == DType::F64
}

/// Whether the buffer holds weights that [`pack`] can rearrange.
pub fn wanted(kernel: &Kernel, buffer: usize) -> bool {
    Weights::of(kernel, buffer).is_some()
}

/// Part of one allocation that all packed weights share, which lets them use huge pages.
struct Slice(Arc<HostBuffer>, Range<usize>);

impl AsRef<[u8]> for Slice {
    fn as_ref(&self) -> &[u8] {
        &(*self.0).as_ref()[self.1.clone()]
    }
}

/// Packs the weights of each job. Weights in a half type are widened to f32 first. The packer then
/// finds that they are exact in the half type, and stores them so.
pub fn pack(jobs: &[PackJob<'_>], isa: Isa) -> Result<Vec<Tensor>> {
    let widen = |job: &PackJob<'_>| match job.tensor.dtype() {
        DType::U8 | DType::I8 => Ok(job.tensor.clone()),
        _ if is_double(job.kernel, job.buffer) => job.tensor.cast(DType::F64),
        _ => job.tensor.cast(DType::F32),
    };
    let wide: Vec<Tensor> = jobs.par_iter().map(widen).collect::<Result<_>>()?;
    let plans = jobs.par_iter().zip(&wide).map(|(job, tensor)| plan(job, tensor, isa));
    let plans: Vec<PackPlan> = plans.collect::<Result<_>>()?;
    let (mut ranges, mut parts, mut end) = (Vec::new(), Vec::new(), 0);
    for plan in &plans {
        parts.extend((0..plan.parts()).map(|part| (plan, part, end)));
        ranges.push(end..end + plan.bytes());
        end += plan.bytes();
    }
    let slab = HostBuffer::zeroed(end)?;
    // SAFETY: each plan has a zeroed range of its own, which starts at a multiple of 64.
    parts
        .par_iter()
        .for_each(|&(plan, part, at)| unsafe { plan.fill(part, slab.as_ptr().add(at)) });
    let slab = Arc::new(slab);
    let view = |range: Range<usize>| {
        Tensor::from_owner(DType::U8, &[range.len()], Slice(slab.clone(), range))
    };
    ranges.into_iter().map(view).collect()
}

fn plan(job: &PackJob<'_>, tensor: &Tensor, isa: Isa) -> Result<PackPlan> {
    let weights = Weights::of(job.kernel, job.buffer);
    let weights = weights.ok_or_else(|| error!(Internal, "b{} cannot be packed", job.buffer))?;
    let has_bytes =
        matches!(weights.kind, Kind::Integers(_) | Kind::IntegerFilter(_) | Kind::Codes(_));
    let fits = weights.lies_within(tensor.len()) && has_bytes == (tensor.dtype().bytes() == 1);
    ensure!(fits, Internal, "{} does not hold the weights of its kernel", job.tensor.ty());
    let Weights { kind, offset, strides: by, shape } = weights;
    let bytes =
        tensor.bytes().as_ptr().wrapping_offset(offset as isize * tensor.dtype().bytes() as isize);
    let (data, size) = (bytes.cast::<f32>(), [shape[0], shape[1]]);
    // SAFETY: every element is within the tensor, which outlives the plan in `pack`.
    Ok(unsafe {
        match kind {
            Kind::Matrix => PackPlan::matmul(isa, size, data, [by[0], by[1]]),
            Kind::Doubles => PackPlan::doubles(isa, size, bytes.cast(), [by[0], by[1]]),
            Kind::Integers(signed) => PackPlan::integers(isa, size, bytes, [by[0], by[1]], signed),
            Kind::Codes(bits) => PackPlan::codes(isa, size, bytes, [by[0], by[1]], bits),
            Kind::IntegerFilter(filter) => {
                let source =
                    Integers { data: bytes, strides: &by, signed: tensor.dtype().is_signed() };
                PackPlan::integer_conv(isa, &filter, source)
            }
            Kind::Filter(filter) => {
                let source = Tensor4 { data, strides: [by[0], by[1], by[2], by[3]] };
                PackPlan::conv(isa, &filter, source)
            }
        }
    }?)
}
