//! Small steps that many operations share.

use super::formula::formula;
use crate::BinaryOp::{Div, Or, Rem};
use crate::graph::{Lookup, Span};
use crate::signature::REFUSED;
use crate::{
    BinaryOp, Builder, CompareOp, Condition, DType, Op, ReduceOp, Result, Size, Value, ensure,
};

/// How many axes a value has.
pub fn rank(b: &Builder, x: Value) -> usize {
    b.shape(x).len()
}

/// One or more values, combined from left to right.
pub fn combined(b: &mut Builder, op: BinaryOp, terms: &[Value]) -> Result<Value> {
    terms[1..].iter().try_fold(terms[0], |all, &term| b.binary(op, all, term))
}

/// Joins values of one shape along a new axis.
pub fn stack(b: &mut Builder, parts: &[Value], axis: usize) -> Result<Value> {
    let raised = parts.iter().map(|&part| {
        let mut shape = b.shape(part).to_vec();
        ensure!(axis <= shape.len(), Model, "cannot stack {} along axis {axis}", b[part].ty);
        shape.insert(axis, Size::ONE);
        b.reshape(part, &shape)
    });
    let raised: Vec<Value> = raised.collect::<Result<_>>()?;
    b.concat(&raised, axis)
}

/// Applies a formula of several steps in f32 if `x` has a half type, and rounds once.
pub fn widened(
    b: &mut Builder,
    x: Value,
    formula: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let dtype = b.dtype(x);
    let wide = b.cast(x, dtype.computed())?;
    let result = formula(b, wide)?;
    b.cast(result, dtype)
}

/// `x` combined with the value of a size.
pub fn with_size(b: &mut Builder, op: BinaryOp, x: Value, size: &Size) -> Result<Value> {
    let size = b.size_value(size, b.dtype(x))?;
    b.binary(op, x, size)
}

/// Removes axes of size 1.
/// `x` without these axes, which have size 1.
pub fn without_axes(b: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let kept = b.shape(x).iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
    let shape: Vec<Size> = kept.map(|(_, size)| size.clone()).collect();
    b.reshape(x, &shape)
}

/// What [`repeat`] repeats along an axis.
#[derive(Clone, Copy, PartialEq)]
pub enum Repeated {
    /// `a b` becomes `a b a b`.
    Whole,
    /// `a b` becomes `a a b b`.
    EachElement,
}

/// Makes each axis longer by a factor.
pub fn repeat(b: &mut Builder, x: Value, factors: &[Size], what: Repeated) -> Result<Value> {
    let (mut split, mut grown, mut joined) = (Vec::new(), Vec::new(), Vec::new());
    for (size, factor) in b.shape(x).iter().zip(factors) {
        split.push(size.clone());
        grown.push(size.clone());
        joined.push(size * factor);
        if *factor != 1 {
            let at = split.len() - usize::from(what == Repeated::Whole);
            split.insert(at, Size::ONE);
            grown.insert(at, factor.clone());
        }
    }
    let x = b.reshape(x, &split)?;
    let x = b.broadcast_to(x, &grown)?;
    b.reshape(x, &joined)
}

/// `x` with one axis in reverse order.
pub fn reversed(b: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let len = b.shape(x)[axis].clone();
    if len == 1 { Ok(x) } else { b.slice(x, axis, Span { start: &len - 1, step: -1, len }) }
}

/// The lookups that index one axis, and follow the indices' own position along the others.
pub fn along_axis(axis: usize, rank: usize) -> Vec<Lookup> {
    (0..rank)
        .map(|other| if other == axis { Lookup::Indexed } else { Lookup::Along(other) })
        .collect()
}

/// i64 indices of which a negative one fails the call, and does not count from the end.
pub fn never_from_end(b: &mut Builder, indices: Value) -> Result<Value> {
    formula(b, [indices], |[at]| {
        let is_near = at.below(0.0) & at.at_least((REFUSED.start - REFUSED.end) as f64);
        at.unless(is_near, at + REFUSED.end as f64)
    })
}

/// Among the `positions` at which `x` is `best`, the one that `choose` reduces to.
pub fn position_where(
    b: &mut Builder,
    x: Value,
    best: Value,
    positions: Value,
    choose: ReduceOp,
    axes: &[usize],
) -> Result<Value> {
    let mut found = b.compare(CompareOp::Eq, x, best)?;
    if b.dtype(x).is_float() {
        // If there is a NaN it is the best, and equals nothing.
        let nan = b.compare(CompareOp::Ne, x, x)?;
        found = b.binary(Or, found, nan)?;
    }
    let never = b.scalar(choose.identity(DType::I64));
    let candidates = b.select(found, positions, never)?;
    b.reduce(choose, candidates, axes)
}

/// The first `k` elements of an axis in sorted order, and their positions.
pub fn top_k(
    b: &mut Builder,
    x: Value,
    k: Size,
    axis: usize,
    descending: bool,
) -> Result<(Value, Value)> {
    let size = b.shape(x)[axis].clone();
    b.require(Condition::at_most(&k, size), "k is more than the axis holds")?;
    let order = b.add(Op::Argsort { axis, descending }, &[x])?;
    let indices = b.slice(order, axis, Span::new(0, k))?;
    let lookups = along_axis(axis, rank(b, x));
    Ok((b.add(Op::Gather(lookups), &[x, indices])?, indices))
}

/// The row-major positions at which `x` is not zero.
pub fn positions_where(b: &mut Builder, x: Value) -> Result<Value> {
    let x = b.reshape(x, &[b[x].ty.count()])?;
    let chosen = b.cast(x, DType::Bool)?;
    let ones = b.cast(chosen, DType::I64)?;
    let count = b.reduce(ReduceOp::Sum, ones, &[0])?;
    let count = b.measure(count)?.remove(0);
    // The sort is stable, and only as much of it is done as is read.
    let order = b.add(Op::Argsort { axis: 0, descending: true }, &[chosen])?;
    b.slice(order, 0, Span::new(0, count))
}

/// The coordinates in `shape` of row-major positions, each laid along `axis` of a matrix.
pub fn coordinates(
    b: &mut Builder,
    positions: Value,
    shape: &[Size],
    axis: usize,
) -> Result<Vec<Value>> {
    let positions = b.along(positions, axis, 2)?;
    let each = (0..shape.len()).map(|at| {
        let steps = with_size(b, Div, positions, &shape[at + 1..].iter().product())?;
        if at == 0 { Ok(steps) } else { with_size(b, Rem, steps, &shape[at]) }
    });
    each.collect()
}
