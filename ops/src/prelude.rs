//! What most operators are written with.

pub(crate) use tenfuse_ir::BinaryOp::{Add, Div, Mul, Sub};
pub(crate) use tenfuse_ir::UnaryOp::{
    Abs, Ceil, Cos, Exp, Expm1, Floor, Log, Log1p, Round, Sigmoid, Sin, Sqrt, Tanh,
};
pub(crate) use tenfuse_ir::formula::{Term, formula};
pub(crate) use tenfuse_ir::graph::{Lookup, Span, WindowSpec};
pub(crate) use tenfuse_ir::{
    BinaryOp, Builder, Composite, Condition, DType, Op, Real, ReduceOp, Scalar, Size, TensorType,
    UnaryOp, Value, bail, ensure, error,
};

pub(crate) use crate::parts::*;

/// Nearly every function here gives the value of what it has added.
pub(crate) type Result<T = Value> = tenfuse_ir::Result<T>;
