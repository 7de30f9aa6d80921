//! What most operations are written with.

pub(crate) use tenfuse_ir::graph::Span;
pub(crate) use tenfuse_ir::{
    BinaryOp, Builder, Composite, Condition, DType, Op, Real, ReduceOp, Result, Scalar, Size,
    TensorType, UnaryOp, Value, bail, ensure, error,
};
pub(crate) use tenfuse_ops::rank;

pub(crate) use crate::options::options;
pub(crate) use crate::step::{
    axis, build, build_all, builder, conversions, functions, node, optional, several, step,
    try_step, values,
};
pub(crate) use crate::var::{Repr, Var};
