//! Rearranging constant weights so that kernels read them in whole, aligned chunks.
//!
//! Each output's weights become one run, in the order of the sum and padded with zeros to 16 bytes.
//! A depthwise filter instead has its channels last, as its input does. Codes in blocks are read where
//! they lie, so that a product shares them with an embedding table that is tied to it.

use tenfuse_ir::kernel::{Access, Anchor, Kernel, Operand};
use tenfuse_ir::{PackJob, Result, Size, Tensor, error, unlisted};

use super::depthwise;
use crate::arch::Config;

/// Where an axis of the weights is before and after packing.
#[derive(Clone, Copy)]
struct Move {
    extent: i64,
    from: i64,
    to: i64,
}

/// The packed form of a kernel's weights.
struct Layout<'a> {
    source: &'a Operand,
    /// One for each axis of the operand.
    axes: Vec<Move>,
    /// The axis of the outputs.
    outputs: usize,
    elements: i64,
}

impl<'a> Layout<'a> {
    /// There is none if the shape of the weights is not constant, or they differ within a batch.
    #[deny(clippy::wildcard_enum_match_arm)]
    fn of(kernel: &'a Kernel) -> Option<Self> {
        let anchor = kernel.anchor.as_ref()?;
        let source = anchor.operands()[1];
        let chunk = 16 / kernel.buffers[source.buffer].dtype.bytes() as u64;
        let padded = |depth: i64| (depth as u64).next_multiple_of(chunk) as i64;
        let n = kernel.axes.last()?.extent.as_const()?;
        let (axes, outputs, elements) = match anchor {
            Anchor::MatMul(matmul) => {
                matmul.coding.as_ref().is_none_or(|it| it.blocks().is_none()).then_some(())?;
                let (batch, depth) = (source.strides.len() - 2, matmul.depth.as_const()?);
                source.strides[..batch].iter().all(|stride| *stride == 0).then_some(())?;
                let axes = [vec![(1, 0); batch], vec![(depth, 1), (n, padded(depth))]].concat();
                (axes, batch + 1, n * padded(depth))
            }
            Anchor::Conv(conv) => {
                let (height, width) = (conv.window[0].as_const()?, conv.window[1].as_const()?);
                let c = conv.channels.as_const()? / conv.groups as i64;
                if depthwise::suits(conv) {
                    (vec![(n, 1), (1, 0), (height, width * n), (width, n)], 0, height * width * n)
                } else {
                    let run = padded(height * width * c);
                    (vec![(n, run), (c, 1), (height, width * c), (width, c)], 0, n * run)
                }
            }
            Anchor::Attention(_)
            | Anchor::AttentionGradient(_)
            | Anchor::Scan(_)
            | Anchor::Sort(_) => return None,
            other => unlisted(other),
        };
        let axes = axes.into_iter().zip(&source.strides);
        let axes =
            axes.map(|((extent, to), from)| Some(Move { extent, from: from.as_const()?, to }));
        Some(Self { source, axes: axes.collect::<Option<_>>()?, outputs, elements })
    }

    fn copy<const BYTES: usize>(&self, offset: i64, from: &[u8], to: &mut [u8]) {
        let (from, to) = (from.as_chunks::<BYTES>().0, to.as_chunks_mut::<BYTES>().0);
        let mut places = vec![(offset, 0)];
        for (_, axis) in self.axes.iter().enumerate().filter(|(at, _)| *at != self.outputs) {
            let along = |(from, to)| {
                (0..axis.extent).map(move |i| (from + i * axis.from, to + i * axis.to))
            };
            places = places.into_iter().flat_map(along).collect();
        }
        // A few outputs at a time, so that a transposition uses whole cache lines on both sides.
        let outputs = self.axes[self.outputs];
        for first in (0..outputs.extent).step_by(8) {
            for (source, target) in &places {
                for i in first..outputs.extent.min(first + 8) {
                    to[(target + i * outputs.to) as usize] =
                        from[(source + i * outputs.from) as usize];
                }
            }
        }
    }
}

/// As [`tenfuse_ir::Target::packs`]. Weights that have the layout already are not copied.
pub(crate) fn packs(_config: Config, kernel: &Kernel, buffer: usize) -> bool {
    Layout::of(kernel).is_some_and(|layout| {
        let in_place = layout.axes.iter().all(|axis| axis.extent == 1 || axis.from == axis.to);
        layout.source.buffer == buffer && !(in_place && layout.source.offset == 0)
    })
}

/// Rearranges one constant that [`packs`] asked for.
pub(crate) fn pack(_config: Config, job: &PackJob<'_>) -> Result<Tensor> {
    let found = Layout::of(job.kernel).and_then(|it| Some((it.source.offset.as_const()?, it)));
    let (offset, layout) =
        found.ok_or_else(|| error!(Internal, "these weights cannot be packed"))?;
    let (dtype, from) = (job.tensor.dtype(), job.tensor.bytes());
    Tensor::from_fill(dtype, &[layout.elements as usize], |to| {
        match dtype.bytes() {
            1 => layout.copy::<1>(offset, from, to),
            2 => layout.copy::<2>(offset, from, to),
            _ => layout.copy::<4>(offset, from, to),
        }
        Ok(())
    })
}

/// The operand by which a kernel reads its weights, if they are packed.
pub(super) fn packed(kernel: &Kernel) -> Option<Operand> {
    let layout = Layout::of(kernel)?;
    let buffer = layout.source.buffer;
    let strides = layout.axes.iter().map(|axis| axis.to.into()).collect();
    let operand = Operand::new(buffer, Size::ZERO, strides);
    (kernel.buffers[buffer].access == Access::Packed).then_some(operand)
}
