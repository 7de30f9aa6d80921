//! What most importers are written with.

pub(super) use tenfuse_ir::BinaryOp::{Add, And, Div, Max, Min, Mul, Or, Pow, Rem, Sub, Xor};
pub(super) use tenfuse_ir::graph::Span;
pub(super) use tenfuse_ir::{
    BinaryOp, Builder, Composite, Condition, DType, Real, ReduceOp, Size, TensorType, UnaryOp,
    Value, bail, ensure, error,
};
pub(super) use tenfuse_ops as ops;
pub(super) use tenfuse_ops::{flat, rank, with_axis, without_axes, zeros};

pub(super) use super::Import;
pub(super) use crate::argument::Arg;
pub(super) use crate::call::Call;

pub(super) type Result<T = Value> = tenfuse_ir::Result<T>;
