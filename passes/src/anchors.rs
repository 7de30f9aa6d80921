//! What the passes need to know about each kind of anchor that is a contraction. A new one is a row
//! here.

use tenfuse_ir::kernel::{Anchor, Attention, AttentionGradient, Coding, Conv, MatMul, Operand};
use tenfuse_ir::{Claim, Composite, DType, Graph, Node, Op, Size, Value};

use crate::layout::{CHANNELS_LAST, Order, row_major};
use crate::quantized::{has_channel_zeros, has_fixed_blocks, has_steady_zeros};

/// A convolution with more input channels than this is worth a transposing copy first.
pub(crate) const FEW_CHANNELS: i64 = 4;

/// A row of the table.
pub(crate) struct Facts {
    /// Whether other nodes may join its kernel. They then run over its result's axes, in `layout`.
    pub has_epilogue: bool,
    /// How its result lies in memory, and how it wants its first `laid_out` operands to.
    pub layout: Layout,
    pub laid_out: fn(&Graph, Value) -> usize,
    /// Whether its operands are codes, whose types are not that of its result.
    pub is_coded: bool,
    /// What a target must claim to run it with results of a type, if any can.
    pub claim: fn(&Graph, Value, DType) -> Option<Claim>,
    /// Describes it to a target that has claimed it.
    pub describe: fn(&Graph, Value, &mut dyn Operands) -> Option<Anchor>,
}

/// An order of axes in memory, for any rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    RowMajor,
    ChannelsLast,
}

impl Layout {
    pub fn order(self, rank: usize) -> Order {
        match self {
            Self::RowMajor => row_major(rank),
            Self::ChannelsLast => CHANNELS_LAST.into(),
        }
    }
}

/// Gives an anchor's operands as strided views of buffers, copying those that are none.
pub(crate) trait Operands {
    /// The operand at a position, if there is one.
    fn strided(&mut self, position: usize) -> Option<Operand>;
    /// The same for an image, whose strides come in the order `[batch, height, width, channels]`.
    fn image(&mut self, position: usize) -> Option<Operand>;
}

/// The row for an operation that a target may claim.
pub(crate) fn facts(op: &Op) -> Option<&'static Facts> {
    match op {
        Op::Dot => Some(&DOT),
        Op::Conv(_) => Some(&CONV),
        Op::Composite(Composite::Attention { .. }) => Some(&ATTENTION),
        Op::Composite(Composite::AttentionGradient { .. }) => Some(&ATTENTION_GRADIENT),
        Op::Composite(Composite::IntegerDot) => Some(&INTEGER_DOT),
        Op::Composite(Composite::IntegerConv(_)) => Some(&INTEGER_CONV),
        Op::Composite(Composite::BlockDot(_) | Composite::CodedDot(_)) => Some(&BLOCK_DOT),
        _ => None,
    }
}

const DOT: Facts = Facts {
    has_epilogue: true,
    layout: Layout::RowMajor,
    laid_out: |_, _| 1,
    is_coded: false,
    claim: |_, _, dtype| Some(Claim::MatMul(dtype)),
    describe: |graph, value, operands| product(graph, value, operands, |_| Some(None)),
};

const INTEGER_DOT: Facts = Facts {
    is_coded: true,
    claim: |graph, value, dtype| {
        let fits = dtype == DType::I32 && has_steady_zeros(graph, &graph[value].inputs);
        fits.then_some(Claim::IntegerMatMul)
    },
    describe: |graph, value, operands| {
        product(graph, value, operands, |operands| integers(graph, value, operands).map(Some))
    },
    ..DOT
};

const BLOCK_DOT: Facts = Facts {
    is_coded: true,
    claim: |graph, value, dtype| {
        let Op::Composite(composite) = &graph[value].op else { return None };
        let fits = dtype == DType::F32
            && has_fixed_blocks(graph, composite.blocks()?, &graph[value].inputs);
        let is_general = matches!(composite, Composite::CodedDot(_));
        fits.then_some(if is_general { Claim::CodedMatMul } else { Claim::BlockMatMul })
    },
    describe: |graph, value, operands| {
        product(graph, value, operands, |operands| blocks(graph, value, operands).map(Some))
    },
    ..DOT
};

const CONV: Facts = Facts {
    has_epilogue: true,
    layout: Layout::ChannelsLast,
    laid_out: |_, _| 1,
    is_coded: false,
    claim: |graph, value, dtype| (graph[value].ty.rank() <= 4).then_some(Claim::Conv(dtype)),
    describe: |graph, value, operands| convolution(graph, value, operands).map(Anchor::Conv),
};

const INTEGER_CONV: Facts = Facts {
    // The routine interleaves a few planes faster than generated code does.
    laid_out: |graph, value| usize::from(!size(graph, value, 0, 3).at_most(FEW_CHANNELS)),
    is_coded: true,
    claim: |graph, value, dtype| {
        let fits = dtype == DType::I32 && has_channel_zeros(graph, &graph[value].inputs);
        fits.then_some(Claim::IntegerConv)
    },
    describe: |graph, value, operands| {
        let mut conv = convolution(graph, value, operands)?;
        conv.coding = Some(Box::new(integers(graph, value, operands)?));
        Some(Anchor::Conv(conv))
    },
    ..CONV
};

const ATTENTION: Facts = Facts {
    has_epilogue: false,
    layout: Layout::RowMajor,
    laid_out: |_, _| 0,
    is_coded: false,
    claim: |graph, value, dtype| {
        let [depth, width] = [0, 2].map(|position| size(graph, value, position, 1).as_usize());
        Some(Claim::attention(dtype, depth, width))
    },
    describe: |graph, value, operands| attention(graph, value, operands).map(Anchor::Attention),
};

const ATTENTION_GRADIENT: Facts = Facts {
    claim: |_, _, dtype| Some(Claim::AttentionGradient(dtype)),
    describe: |graph, value, operands| {
        let (forward, gradient) = (attention(graph, value, operands)?, operands.strided(3)?);
        let (queries, width) = (size(graph, value, 0, 2), size(graph, value, 2, 1));
        let anchor = AttentionGradient::new(forward, gradient, queries, width);
        Some(Anchor::AttentionGradient(Box::new(anchor)))
    },
    ..ATTENTION
};

/// A node's operands, apart from the mask of an attention or of its gradient, and that mask.
pub(crate) fn split_mask(node: &Node) -> (&[Value], Option<Value>) {
    let Op::Composite(composite) = &node.op else { return (&node.inputs, None) };
    let (operands, mask) =
        node.inputs.split_at(composite.mask_position().unwrap_or(node.inputs.len()));
    (operands, mask.first().copied())
}

fn attention(graph: &Graph, value: Value, operands: &mut dyn Operands) -> Option<Attention> {
    let Op::Composite(
        composite @ (Composite::Attention { scale, zero_nan }
        | Composite::AttentionGradient { scale, zero_nan }),
    ) = &graph[value].op
    else {
        return None;
    };
    let three = [operands.strided(0)?, operands.strided(1)?, operands.strided(2)?];
    let (keys, depth) = (size(graph, value, 1, 2), size(graph, value, 0, 1));
    let mask = operands.strided(composite.mask_position()?);
    Some(Attention::new(three, mask, keys, depth, *scale, *zero_nan))
}

/// The size of an operand's axis, counted from the end.
fn size(graph: &Graph, value: Value, position: usize, from_end: usize) -> Size {
    let shape = graph.shape(graph[value].inputs[position]);
    shape[shape.len() - from_end].clone()
}

fn product(
    graph: &Graph,
    value: Value,
    operands: &mut dyn Operands,
    coding: impl FnOnce(&mut dyn Operands) -> Option<Option<Coding>>,
) -> Option<Anchor> {
    let (a, b) = (operands.strided(0)?, operands.strided(1)?);
    Some(Anchor::MatMul(MatMul::new(a, b, size(graph, value, 0, 1), coding(operands)?)))
}

fn integers(graph: &Graph, value: Value, operands: &mut dyn Operands) -> Option<Coding> {
    Some(Coding::Integers {
        signed: [0, 1].map(|position| graph.dtype(graph[value].inputs[position]).is_signed()),
        zeros: [operands.strided(2)?, operands.strided(3)?],
    })
}

fn blocks(graph: &Graph, value: Value, operands: &mut dyn Operands) -> Option<Coding> {
    let (scale, zero) = (operands.strided(2)?, operands.strided(3));
    match graph[value].op {
        Op::Composite(Composite::BlockDot(block)) => Some(Coding::Blocks { block, scale, zero }),
        Op::Composite(Composite::CodedDot(spec)) => Some(Coding::Codes { spec, scale, zero }),
        _ => None,
    }
}

fn convolution(graph: &Graph, value: Value, operands: &mut dyn Operands) -> Option<Conv> {
    let spec = graph[value].op.conv_spec()?;
    let (weights, input) = (operands.strided(1)?, operands.image(0)?);
    let [image, window] = [0, 1].map(|at| [2, 1].map(|from_end| size(graph, value, at, from_end)));
    Some(Conv::new([input, weights], image, size(graph, value, 0, 3), window, spec))
}
