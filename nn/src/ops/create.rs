//! Making tensors, and passing between sizes and values.

use tenfuse_ir::BinaryOp::{Add, Mul};
use tenfuse_ir::spell::with_size;
use tenfuse_ir::{DType, Op, Result, Size, ensure};

use super::elementwise::functions;
use super::promote::implicit;
use super::{broadcast_to, cast, eq, ge, le, unsqueeze, r#where};
use crate::step::{build, builder, node, step, try_step, values};
use crate::var::Var;

/// A tensor of zeros.
#[track_caller]
pub fn zeros(shape: &[Size], dtype: DType) -> Var {
    step("zeros", [], |[]| Ok(full(shape, cast(0, dtype))))
}

/// A tensor of ones.
#[track_caller]
pub fn ones(shape: &[Size], dtype: DType) -> Var {
    step("ones", [], |[]| Ok(full(shape, cast(1, dtype))))
}

/// A tensor with one value throughout: a number, which gives bool, i64 or f32, or a rank-0 tensor.
#[track_caller]
pub fn full(shape: &[Size], value: impl Into<Var>) -> Var {
    step("full", [value.into()], |[value]| {
        ensure!(value.rank()? == 0, Model, "the value must have no axes");
        Ok(broadcast_to(value, shape))
    })
}

functions! {
    /// Zeros of the shape and type of `x`.
    zeros_like(x) = Ok(full_like(x, 0));
    /// Ones of the shape and type of `x`.
    ones_like(x) = Ok(full_like(x, 1));
    /// One value throughout the shape of `x`, and in its type.
    full_like(x, value) = Ok(full(&x.shape()?, implicit(value, x.dtype()?)?));
    /// The shape of `x`, as an i64 vector.
    shape_of(x) = {
        let shape = x.shape()?;
        build([], |b, []| b.add(Op::Sizes(shape), &[]))
    };
}

/// The elements of an integer tensor as sizes, for a shape that is known only at run time. A call
/// fails if one is negative.
#[track_caller]
pub fn to_sizes(x: impl Into<Var>) -> Result<Vec<Size>> {
    let x = x.into();
    try_step("to_sizes", &[&x], || {
        ensure!(x.rank()? <= 1, Model, "a shape must be a vector");
        let x = values([&x])?[0];
        builder(|b| b.measure(x))
    })
}

/// The i64 vector `start, start + step, ..`, which stops before `end`.
#[track_caller]
pub fn arange(start: impl Into<Size>, end: impl Into<Size>, step: i64) -> Var {
    let (start, end) = (start.into(), end.into());
    node("arange", [], |b, []| {
        ensure!(step != 0, Model, "the step is 0");
        let distance = ((end - &start) * step.signum()).maximum(0);
        let mut range = b.add(Op::Iota(distance.ceil_div(step.saturating_abs())), &[])?;
        for (op, size, neutral) in [(Mul, step.into(), 1), (Add, start, 0)] {
            if size != neutral {
                range = with_size(b, op, range, &size)?;
            }
        }
        Ok(range)
    })
}

/// The identity matrix.
#[track_caller]
pub fn eye(size: impl Into<Size>, dtype: DType) -> Var {
    let size = size.into();
    step("eye", [], |[]| Ok(cast(eq(diagonals(size.clone(), size), 0), dtype)))
}

/// Along a new last axis, 1 at the position that each integer names and 0 elsewhere, as i64.
#[track_caller]
pub fn one_hot(indices: impl Into<Var>, classes: impl Into<Size>) -> Var {
    step("one_hot", [indices.into()], |[indices]| {
        ensure!(indices.dtype()?.is_integer(), Model, "the indices must be integers");
        Ok(cast(eq(unsqueeze(indices, -1), arange(0, classes, 1)), DType::I64))
    })
}

/// For each element of a matrix, how many diagonals above the main one it lies.
pub(super) fn diagonals(rows: Size, columns: Size) -> Var {
    arange(0, columns, 1) - unsqueeze(arange(0, rows, 1), 1)
}

/// Zeroes what lies above a diagonal of the last two axes. The main one is 0.
#[track_caller]
pub fn tril(x: impl Into<Var>, diagonal: impl Into<Size>) -> Var {
    step("tril", [x.into()], |[x]| {
        Ok(r#where(le(diagonals(x.size(-2), x.size(-1)), diagonal.into()), x, false))
    })
}

/// Zeroes what lies below a diagonal of the last two axes. The main one is 0.
#[track_caller]
pub fn triu(x: impl Into<Var>, diagonal: impl Into<Size>) -> Var {
    step("triu", [x.into()], |[x]| {
        Ok(r#where(ge(diagonals(x.size(-2), x.size(-1)), diagonal.into()), x, false))
    })
}
