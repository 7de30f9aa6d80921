//! The primitive operations.

use std::sync::Arc;

use super::{Composite, Control, Lineage};
use crate::{BinaryOp, CompareOp, DType, ReduceOp, Size, Tensor, TensorType, UnaryOp};

/// What a node does. Nothing broadcasts or converts implicitly, and axes are never negative.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Op {
    /// The graph's input at this position.
    Input(usize),
    /// A fixed tensor.
    Constant(Tensor),
    /// A named parameter, which has a gradient. Compiling makes it a constant.
    #[non_exhaustive]
    Weight {
        /// Its name.
        name: Arc<str>,
        /// Its value.
        tensor: Tensor,
        /// Whether training changes it, unless told otherwise.
        trainable: bool,
        /// Where it came from.
        #[doc(hidden)]
        lineage: Lineage,
    },
    /// The values of sizes, as an i64 vector.
    Sizes(Vec<Size>),
    /// The i64 vector `0, 1, ..` of this length.
    Iota(Size),

    /// A function of each element.
    Unary(UnaryOp),
    /// A function of the elements of two operands of one type.
    Binary(BinaryOp),
    /// A comparison of the elements of two operands of one type.
    Compare(CompareOp),
    /// `(condition, a, b)`: `a` where the condition holds, and `b` elsewhere.
    Select,
    /// A conversion of each element, as [`crate::Scalar::cast`].
    Cast(DType),

    /// The same elements, in row-major order, under this shape.
    Reshape(Vec<Size>),
    /// Axis `i` of the result is axis `order[i]` of the operand.
    Permute(Vec<usize>),
    /// Repeats axes of size 1 up to this shape, which has the operand's rank.
    Broadcast(Vec<Size>),
    /// Evenly spaced positions along each axis.
    Slice(Vec<Span>),
    /// Sliding windows along an axis, which then counts the windows. A new last axis runs within
    /// each window.
    Window(WindowSpec),
    /// An identity that reads its operand from memory. No rewrite or fusion crosses it. Without it,
    /// what is derived from the operand might be computed in the operand's kernel and stored until
    /// it is needed; with it, that is computed where it is used.
    Recall,
    /// `(x, fill)`: adds this many of the rank-0 `fill` before and after each axis.
    Pad(Vec<(Size, Size)>),
    /// Joins one or more operands along an axis.
    Concat(usize),

    /// `(data, indices..)`: the result has the shape that all the i64 indices have, and each axis
    /// of `data` is looked up as listed. A negative index counts from the end, and one out of range
    /// fails the call.
    Gather(Vec<Lookup>),
    /// `(data, updates, indices..)`: a copy of `data` in which each update goes where
    /// [`Op::Gather`] would have read it from, and is combined with what is there or replaces it.
    Scatter(Vec<Lookup>, Option<ReduceOp>),

    /// Combines the elements along sorted axes, which remain with size 1.
    Reduce(ReduceOp, Vec<usize>),
    /// The running combination along an axis, each element included in its own.
    Scan(ReduceOp, usize),
    /// The i64 positions that sort an axis. Equal elements keep their order, and NaN is largest.
    Argsort {
        /// The axis.
        axis: usize,
        /// Whether the largest comes first.
        descending: bool,
    },

    /// `(boxes, scores, most, overlap, floor)`: greedy non-maximum suppression, in f32.
    ///
    /// The boxes are `[batch, n, 4]`, each its low corner and then its high one, and the scores are
    /// `[batch, classes, n]`. Of the boxes that score above `floor`, the best are kept, up to the i64
    /// `most`, unless their intersection over union with a kept one exceeds `overlap`. The result has
    /// the scores' shape, and lists the kept boxes' positions, best first, and then -1.
    Suppress,

    /// `[batch.., m, k]` times `[batch.., k, n]`.
    Dot,
    /// `[batch, channels, image..]` correlated with `[outputs, channels / groups, window..]`.
    Conv(ConvSpec),

    /// An operation that is defined by its decomposition.
    Composite(Composite),

    /// Gives these new symbols the values of an i64 vector, and fails the call if one is negative.
    /// Its own value is a placeholder that nothing may read.
    Measure(Vec<Arc<str>>),
    /// Runs functions, for results of these types. Only [`Op::Result`] may read its value.
    Control(Control, Vec<TensorType>),
    /// The result at this position of a control node.
    Result(usize),
}

/// The positions `start + i * step` for `i` in `0..len`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Span {
    /// The first position.
    pub start: Size,
    /// The step, which may be negative but not 0.
    pub step: i64,
    /// How many positions there are.
    pub len: Size,
}

impl Span {
    /// `len` neighbouring positions.
    pub fn new(start: impl Into<Size>, len: impl Into<Size>) -> Self {
        Self { start: start.into(), step: 1, len: len.into() }
    }

    /// As many positions, this far apart.
    #[must_use]
    pub fn step_by(self, step: i64) -> Self {
        Self { step, ..self }
    }
}

/// Element `j` of window `i` is position `i * stride + j * dilation` of the axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct WindowSpec {
    /// The axis.
    pub axis: usize,
    /// The number of elements in a window.
    pub size: Size,
    /// The step between windows.
    pub stride: usize,
    /// The step within a window.
    pub dilation: usize,
}

impl WindowSpec {
    /// Takes the fields in order.
    pub fn new(axis: usize, size: Size, stride: usize, dilation: usize) -> Self {
        Self { axis, size, stride, dilation }
    }
}

/// Where the position along one axis of a gather's or scatter's data comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lookup {
    /// The next index operand.
    Indexed,
    /// The position along this axis of the indices.
    Along(usize),
}

/// The geometry of a convolution, with one entry for each image axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ConvSpec {
    /// The zeros before and after.
    pub padding: Vec<(Size, Size)>,
    /// The step between windows.
    pub strides: Vec<usize>,
    /// The step within a window.
    pub dilations: Vec<usize>,
    /// The number of groups that the channels are split into.
    pub groups: usize,
}

impl ConvSpec {
    /// Takes the fields in order.
    pub fn new(
        padding: Vec<(Size, Size)>,
        strides: Vec<usize>,
        dilations: Vec<usize>,
        groups: usize,
    ) -> Self {
        Self { padding, strides, dilations, groups }
    }
}

impl Op {
    /// Makes an [`Op::Weight`].
    pub fn weight(name: impl Into<Arc<str>>, tensor: Tensor, trainable: bool) -> Self {
        Self::weight_with(name, tensor, trainable, Lineage::default())
    }

    /// Makes an [`Op::Weight`] with a lineage. A buffer is never trainable.
    #[doc(hidden)]
    pub fn weight_with(
        name: impl Into<Arc<str>>,
        tensor: Tensor,
        trainable: bool,
        lineage: Lineage,
    ) -> Self {
        Self::Weight { name: name.into(), tensor, trainable: trainable && !lineage.buffer, lineage }
    }

    /// The operation's name in text forms.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input(_) => "input",
            Self::Constant(_) => "constant",
            Self::Weight { .. } => "weight",
            Self::Sizes(_) => "sizes",
            Self::Iota(_) => "iota",
            Self::Unary(op) => op.name(),
            Self::Binary(op) => op.name(),
            Self::Compare(op) => op.name(),
            Self::Select => "select",
            Self::Cast(_) => "cast",
            Self::Reshape(_) => "reshape",
            Self::Permute(_) => "permute",
            Self::Broadcast(_) => "broadcast",
            Self::Slice(_) => "slice",
            Self::Window(_) => "window",
            Self::Recall => "recall",
            Self::Pad(_) => "pad",
            Self::Concat(_) => "concat",
            Self::Gather(_) => "gather",
            Self::Scatter(..) => "scatter",
            Self::Reduce(..) => "reduce",
            Self::Scan(..) => "scan",
            Self::Argsort { .. } => "argsort",
            Self::Dot => "dot",
            Self::Conv(_) => "conv",
            Self::Composite(composite) => composite.name(),
            Self::Suppress => "suppress",
            Self::Measure(_) => "measure",
            Self::Control(control, _) => control.name(),
            Self::Result(_) => "result",
        }
    }

    /// Whether each element of the result is an element of the one operand, chosen by position.
    pub fn is_view(&self) -> bool {
        matches!(
            self,
            Self::Reshape(_)
                | Self::Permute(_)
                | Self::Broadcast(_)
                | Self::Slice(_)
                | Self::Window(_)
                | Self::Recall
        )
    }

    /// Whether each element of the result is a function of the same element of each operand.
    pub fn is_elementwise(&self) -> bool {
        matches!(
            self,
            Self::Unary(_) | Self::Binary(_) | Self::Compare(_) | Self::Select | Self::Cast(_)
        )
    }

    /// The geometry, if it is a convolution of floats or of integers.
    #[doc(hidden)]
    pub fn conv_spec(&self) -> Option<&ConvSpec> {
        match self {
            Self::Conv(spec) | Self::Composite(Composite::IntegerConv(spec)) => Some(spec),
            _ => None,
        }
    }

    /// The sizes among its attributes.
    #[doc(hidden)]
    pub fn sizes_mut(&mut self) -> Vec<&mut Size> {
        match self {
            Self::Sizes(sizes) | Self::Reshape(sizes) | Self::Broadcast(sizes) => {
                sizes.iter_mut().collect()
            }
            Self::Iota(size) | Self::Window(WindowSpec { size, .. }) => vec![size],
            Self::Slice(spans) => {
                spans.iter_mut().flat_map(|s| [&mut s.start, &mut s.len]).collect()
            }
            Self::Pad(padding)
            | Self::Conv(ConvSpec { padding, .. })
            | Self::Composite(Composite::IntegerConv(ConvSpec { padding, .. })) => {
                padding.iter_mut().flat_map(|(before, after)| [before, after]).collect()
            }
            _ => Vec::new(),
        }
    }
}
