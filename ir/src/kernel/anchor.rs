//! Work that a target runs on routines of its own, with the kernel's body as epilogue.

use serde::{Deserialize, Serialize};

use crate::graph::BlockSpec;
use crate::{Real, ReduceOp, Size};

/// A contraction, a scan or a sort. All operands have one type, except that a mask may be f32 among
/// halves, that a [`Coding`] has its own rules, and that a target may claim
/// [`crate::Claim::HalfWeights`]. Half types accumulate in f32 at least.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Anchor {
    /// A batched matrix product.
    MatMul(MatMul),
    /// A two-dimensional convolution.
    Conv(Conv),
    /// Scaled dot-product attention.
    Attention(Attention),
    /// The gradients of attention's operands.
    AttentionGradient(Box<AttentionGradient>),
    /// Running totals.
    Scan(Scan),
    /// The positions that sort lines.
    Sort(Sort),
}

/// A strided view of a buffer. A stride may be 0, which broadcasts, or negative. Along an axis
/// whose extent is the constant 1 it is 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Operand {
    /// The buffer argument, which no other operand or load shares.
    pub buffer: usize,
    /// The index of the first element.
    pub offset: Size,
    /// The step, in elements, along each axis of the operand.
    pub strides: Vec<Size>,
}

/// A matrix product, over the domain `[batch.., m, n]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MatMul {
    /// `[batch.., m, depth]`.
    pub a: Operand,
    /// `[batch.., depth, n]`.
    pub b: Operand,
    /// The length of the sum.
    pub depth: Size,
    /// How the operands stand for the factors, if they are quantised.
    pub coding: Option<Box<Coding>>,
}

/// The quantisation of a contraction's operands.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Coding {
    /// As in [`crate::Composite::IntegerDot`] or [`crate::Composite::IntegerConv`]. The result is i32.
    Integers {
        /// Whether `a` and `b` are i8 rather than u8.
        signed: [bool; 2],
        /// Their zero points, which do not change along the depth. A convolution's input has one.
        zeros: [Operand; 2],
    },
    /// As in [`crate::Composite::BlockDot`], with the codes as `b`. All but `a` are finite constants,
    /// and the codes of a column are adjacent.
    Blocks {
        /// The length of a block, a multiple of 8.
        block: usize,
        /// `[depth / block, n]`.
        scale: Operand,
        /// `[depth / block, n]`.
        zero: Option<Operand>,
    },
    /// As [`Coding::Blocks`], for a [`crate::Composite::CodedDot`].
    Codes {
        /// The format, which [fills words](BlockSpec::fills_words).
        spec: BlockSpec,
        /// `[depth / block, n]`.
        scale: Operand,
        /// `[depth / block, n]`.
        zero: Option<Operand>,
    },
}

impl Coding {
    /// The format of the weights, if they are in blocks.
    pub fn blocks(&self) -> Option<BlockSpec> {
        match *self {
            Self::Blocks { block, .. } => Some(BlockSpec::new(4, block)),
            Self::Codes { spec, .. } => Some(spec),
            _ => None,
        }
    }
}

impl MatMul {
    /// The operands, in the order of their fields.
    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        let further = match self.coding.as_deref() {
            None => [None, None],
            Some(Coding::Integers { zeros, .. }) => zeros.each_ref().map(Some),
            Some(Coding::Blocks { scale, zero, .. } | Coding::Codes { scale, zero, .. }) => {
                [Some(scale), zero.as_ref()]
            }
        };
        [&self.a, &self.b].into_iter().chain(further.into_iter().flatten())
    }
}

/// A convolution, over the domain `[batch, output height, output width, output channels]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Conv {
    /// `[batch, height, width, channels]`. Positions outside it read as 0.
    pub input: Operand,
    /// `[output channels, channels / groups, window height, window width]`.
    pub weights: Operand,
    /// The input's height and width.
    pub image: [Size; 2],
    /// The input's channels, over all groups.
    pub channels: Size,
    /// The window's height and width.
    pub window: [Size; 2],
    /// The padding above and to the left. The domain implies the rest.
    pub padding: [Size; 2],
    /// The step between windows.
    pub strides: [usize; 2],
    /// The step within a window.
    pub dilations: [usize; 2],
    /// The number of groups that the channels are split into.
    pub groups: usize,
    /// [`Coding::Integers`], if the operands are quantised.
    pub coding: Option<Box<Coding>>,
}

impl Conv {
    /// The operands, in the order of their fields.
    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        let zeros = match self.coding.as_deref() {
            Some(Coding::Integers { zeros, .. }) => &zeros[..],
            _ => &[],
        };
        [&self.input, &self.weights].into_iter().chain(zeros)
    }
}

/// `softmax(scale * Q K' + mask) V`, over the domain `[batch.., queries, value width]`.
///
/// It has no epilogue: the body is one [`super::Expr::Anchor`], and the index of the one store
/// has a fixed stride along every axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Attention {
    /// `[batch.., queries, depth]`.
    pub query: Operand,
    /// `[batch.., keys, depth]`. With grouped queries, the last batch axis has stride 0.
    pub key: Operand,
    /// `[batch.., keys, value width]`.
    pub value: Operand,
    /// `[batch.., queries, keys]`, added to the scores.
    pub mask: Option<Operand>,
    /// The number of keys.
    pub keys: Size,
    /// The width of a query or key.
    pub depth: Size,
    /// The factor on the scores.
    pub scale: Real,
    /// Whether weights that are NaN, as in a row masked wholly with -inf, count as 0.
    pub zero_nan: bool,
}

/// As [`crate::Composite::AttentionGradient`], over the domain of its result. Like an [`Attention`],
/// it has no epilogue.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AttentionGradient {
    /// The attention that is differentiated.
    pub forward: Attention,
    /// `[batch.., queries, width]`, the gradient of its result.
    pub gradient: Operand,
    /// The number of queries.
    pub queries: Size,
    /// The width of a value.
    pub width: Size,
}

/// As [`crate::Op::Scan`], along the middle axis of the domain `[outer, length, inner]`. Like an
/// [`Attention`], it has no epilogue.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scan {
    /// `[outer, length, inner]`.
    pub input: Operand,
    /// What combines the elements.
    pub op: ReduceOp,
}

/// As [`crate::Op::Argsort`], along the middle axis of the domain `[outer, listed, inner]`. Only the
/// first `listed` positions of each line are wanted. Like an [`Attention`], it has no epilogue.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sort {
    /// `[outer, length, inner]`.
    pub input: Operand,
    /// The length of a line, which is at least `listed`.
    pub length: Size,
    /// Whether the largest comes first.
    pub descending: bool,
}

impl Attention {
    fn operands(&self) -> impl Iterator<Item = &Operand> {
        [&self.query, &self.key, &self.value].into_iter().chain(&self.mask)
    }

    fn parts(&mut self) -> (Vec<&mut Size>, Vec<&mut Operand>) {
        let Self { query, key, value, mask, keys, depth, .. } = self;
        (vec![keys, depth], [query, key, value].into_iter().chain(mask).collect())
    }
}

impl Anchor {
    /// What to call it in listings.
    pub fn name(&self) -> &'static str {
        match self {
            Self::MatMul(_) => "matmul",
            Self::Conv(_) => "conv",
            Self::Attention(_) => "attention",
            Self::AttentionGradient(_) => "attention_gradient",
            Self::Scan(_) => "scan",
            Self::Sort(_) => "sort",
        }
    }

    /// The operands, in the order of their fields.
    pub fn operands(&self) -> Vec<&Operand> {
        match self {
            Self::MatMul(matmul) => matmul.operands().collect(),
            Self::Conv(conv) => conv.operands().collect(),
            Self::Attention(attention) => attention.operands().collect(),
            Self::AttentionGradient(it) => it.forward.operands().chain([&it.gradient]).collect(),
            Self::Scan(Scan { input, .. }) | Self::Sort(Sort { input, .. }) => vec![input],
        }
    }

    pub(super) fn update_sizes(&mut self, update: &mut dyn FnMut(&mut Size)) {
        let (sizes, operands): (Vec<&mut Size>, Vec<&mut Operand>) = match self {
            Self::MatMul(MatMul { a, b, depth, coding }) => {
                let mut operands = vec![a, b];
                match coding.as_deref_mut() {
                    None => {}
                    Some(Coding::Integers { zeros, .. }) => operands.extend(zeros),
                    Some(
                        Coding::Blocks { scale, zero, .. } | Coding::Codes { scale, zero, .. },
                    ) => {
                        operands.extend([scale].into_iter().chain(zero));
                    }
                }
                (vec![depth], operands)
            }
            Self::Conv(Conv {
                input, weights, image, channels, window, padding, coding, ..
            }) => {
                let sizes = image.iter_mut().chain([channels]).chain(window).chain(padding);
                let mut operands = vec![input, weights];
                if let Some(Coding::Integers { zeros, .. }) = coding.as_deref_mut() {
                    operands.extend(zeros);
                }
                (sizes.collect(), operands)
            }
            Self::Attention(attention) => attention.parts(),
            Self::AttentionGradient(it) => {
                let (mut sizes, mut operands) = it.forward.parts();
                sizes.extend([&mut it.queries, &mut it.width]);
                operands.push(&mut it.gradient);
                (sizes, operands)
            }
            Self::Scan(Scan { input, .. }) => (Vec::new(), vec![input]),
            Self::Sort(Sort { input, length, .. }) => (vec![length], vec![input]),
        };
        sizes.into_iter().for_each(&mut *update);
        for operand in operands {
            update(&mut operand.offset);
            operand.strides.iter_mut().for_each(&mut *update);
        }
    }
}
