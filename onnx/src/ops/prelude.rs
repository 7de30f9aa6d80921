//! What most importers are written with.

pub(crate) use tenfuse_ir::graph::Span;
pub(crate) use tenfuse_ir::{
    BinaryOp, Builder, Composite, Condition, DType, Op, Real, ReduceOp, Scalar, Size, TensorType,
    UnaryOp, Value, bail, ensure, error,
};
pub(crate) use tenfuse_ops::{
    self as ops, as_indices, dimensions, plus, rank, scaled, single, stack, without_axes, zeros,
};

pub(crate) use crate::call::{self, Call, Import, positive, required};
pub(crate) use crate::tensor;

/// Nearly every function here gives the value of what it has added.
pub(crate) type Result<T = Value> = tenfuse_ir::Result<T>;
