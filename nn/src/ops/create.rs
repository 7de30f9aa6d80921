//! Making tensors, and passing between sizes and values.

use tenfuse_ops::create;

use super::prelude::*;
use super::promote::implicit;
use super::{broadcast_to, cast};

functions! {
    /// A tensor of zeros.
    zeros(shape: &[Size], dtype: DType) = Ok(full(shape, cast(0, dtype)));
    /// A tensor of ones.
    ones(shape: &[Size], dtype: DType) = Ok(full(shape, cast(1, dtype)));
    /// A tensor with one value throughout: a number, which gives bool, i64 or f32, or a rank-0 tensor.
    full(shape: &[Size], value) = {
        ensure!(value.rank()? == 0, Model, "the value must have no axes");
        Ok(broadcast_to(value, shape))
    };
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
        let operands = [b.size_value(&start, DType::I64)?, b.size_value(&step.into(), DType::I64)?];
        create::range(b, operands, distance.ceil_div(step.saturating_abs()))
    })
}

functions! {
    /// `steps` evenly spaced floats from `start` to `end`, which are numbers or rank-0 tensors.
    linspace(start, end, steps: impl Into<Size>, dtype: DType) = {
        ensure!(dtype.is_float(), Model, "it gives floats, not {dtype}");
        ensure!(start.rank()? + end.rank()? == 0, Model, "the ends must have no axes");
        let ends = [start, end].map(|x| cast(x, dtype.computed()));
        let wide = build(ends.each_ref(), |b, ends| create::evenly_spaced(b, ends, &steps.into()))?;
        Ok(cast(wide, dtype))
    };
}

/// The identity matrix.
#[track_caller]
pub fn eye(size: impl Into<Size>, dtype: DType) -> Var {
    let size = size.into();
    node("eye", [], |b, []| create::eye(b, &[size.clone(), size], 0, dtype))
}

functions! {
    /// Along a new last axis, 1 at the position that each integer names and 0 elsewhere, as i64.
    one_hot(indices, classes: impl Into<Size>) = build([indices], |b, [indices]| {
        ensure!(b.dtype(indices).is_integer(), Model, "the indices must be integers");
        let hot = create::one_hot(b, indices, rank(b, indices), &classes.into(), false)?;
        b.cast(hot, DType::I64)
    });
}

/// Zeroes what lies above a diagonal of the last two axes. The main one is 0.
#[track_caller]
pub fn tril(x: impl Into<Var>, diagonal: impl Into<Size>) -> Var {
    node("tril", [x.into(), diagonal.into().into()], |b, [x, k]| create::triangle(b, x, k, false))
}

/// Zeroes what lies below a diagonal of the last two axes. The main one is 0.
#[track_caller]
pub fn triu(x: impl Into<Var>, diagonal: impl Into<Size>) -> Var {
    node("triu", [x.into(), diagonal.into().into()], |b, [x, k]| create::triangle(b, x, k, true))
}
