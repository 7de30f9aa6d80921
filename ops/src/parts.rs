//! Small steps that many operations share.

use tenfuse_ir::REFUSED;

use crate::prelude::*;

/// The amounts before and after an axis.
pub type Edges = (Size, Size);

/// How many axes a value has.
pub fn rank(b: &Builder, x: Value) -> usize {
    b.shape(x).len()
}

/// The sizes of a value that must have `N` axes.
pub fn dimensions<const N: usize>(b: &Builder, x: Value) -> Result<[Size; N]> {
    b.shape(x).to_vec().try_into().map_err(|_| error!(Model, "{} does not have {N} axes", b[x].ty))
}

/// An axis that counts from the end if it is negative.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let count = rank as i64;
    ensure!((-count..count).contains(&axis), Model, "a tensor of rank {rank} has no axis {axis}");
    Ok(axis.rem_euclid(count) as usize)
}

/// Different axes, in the order given.
pub fn axes(given: &[i64], rank: usize) -> Result<Vec<usize>> {
    tenfuse_ir::limits::check_axes(rank)?;
    given.iter().try_fold(Vec::new(), |before, &each| {
        let axis = axis(each, rank)?;
        ensure!(!before.contains(&axis), Model, "axis {axis} is listed twice");
        Ok([before, vec![axis]].concat())
    })
}

/// A tensor of zeros.
pub fn zeros(b: &mut Builder, dtype: DType, shape: &[Size]) -> Result {
    b.full(shape, Scalar::from_int(dtype, 0))
}

/// The i64 vector `0, 1, ..` of this length.
pub fn iota(b: &mut Builder, len: impl Into<Size>) -> Result {
    b.add(Op::Iota(len.into()), &[])
}

/// The row-major position of each element of a shape.
pub fn numbered(b: &mut Builder, shape: &[Size]) -> Result {
    let positions = iota(b, shape.iter().product::<Size>())?;
    b.reshape(positions, shape)
}

/// The elements as a vector.
pub fn flat(b: &mut Builder, x: Value) -> Result {
    b.reshape(x, &[b[x].ty.count()])
}

/// The one element of a tensor, with rank 0.
pub fn single(b: &mut Builder, x: Value) -> Result {
    b.reshape(x, &[])
}

/// Integers as the i64 that gathers and scatters take.
pub fn as_indices(b: &mut Builder, indices: Value) -> Result {
    let fits = b.dtype(indices).is_integer();
    ensure!(fits, Model, "indices must be integers, not {}", b[indices].ty);
    b.cast(indices, DType::I64)
}

/// `x * factor`, which adds no node for a factor of 1.
pub fn scaled(b: &mut Builder, x: Value, factor: f64) -> Result {
    if factor == 1.0 { Ok(x) } else { b.binary_with(BinaryOp::Mul, x, factor) }
}

/// `x` plus an addend that may be absent, and that broadcasts to it.
pub fn plus(b: &mut Builder, x: Value, addend: Option<Value>) -> Result {
    let Some(addend) = addend else { return Ok(x) };
    spread_over(b, addend, x).and_then(|addend| b.binary(Add, x, addend))
}

/// Measures rank-0 integers together, since each measurement waits for the device.
pub fn measure_all(b: &mut Builder, values: &[Value]) -> Result<Vec<Size>> {
    let wide: Vec<Value> = values.iter().map(|&x| b.cast(x, DType::I64)).collect::<Result<_>>()?;
    if wide.is_empty() { Ok(Vec::new()) } else { stack(b, &wide, 0).and_then(|all| b.measure(all)) }
}

/// One or more values, combined from left to right.
pub fn combined(b: &mut Builder, op: BinaryOp, terms: &[Value]) -> Result {
    terms[1..].iter().try_fold(terms[0], |all, &term| b.binary(op, all, term))
}

/// Joins values of one shape along a new axis.
pub fn stack(b: &mut Builder, parts: &[Value], axis: usize) -> Result {
    let raised: Vec<Value> = parts.iter().map(|&x| with_axis(b, x, axis)).collect::<Result<_>>()?;
    b.concat(&raised, axis)
}

/// Applies a formula of several steps in f32 if `x` has a half type, and rounds once.
pub fn widened(
    b: &mut Builder,
    x: Value,
    formula: impl FnOnce(&mut Builder, Value) -> Result,
) -> Result {
    let dtype = b.dtype(x);
    let wide = b.cast(x, dtype.computed())?;
    let result = formula(b, wide)?;
    b.cast(result, dtype)
}

/// Applies a formula to floats, [`widened`].
pub fn of_reals(
    b: &mut Builder,
    x: Value,
    write: impl for<'f> FnOnce(Term<'f>) -> Term<'f>,
) -> Result {
    ensure!(b.dtype(x).is_float(), Model, "it does not apply to {}", b.dtype(x));
    widened(b, x, |b, x| formula(b, [x], |[x]| write(x)))
}

/// `x` combined with the value of a size.
pub fn with_size(b: &mut Builder, op: BinaryOp, x: Value, size: &Size) -> Result {
    let size = b.size_value(size, b.dtype(x))?;
    b.binary(op, x, size)
}

/// `x` without these axes, which have size 1.
pub fn without_axes(b: &mut Builder, x: Value, axes: &[usize]) -> Result {
    let kept = b.shape(x).iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
    let shape: Vec<Size> = kept.map(|(_, size)| size.clone()).collect();
    b.reshape(x, &shape)
}

/// `x` with a new axis of size 1.
pub fn with_axis(b: &mut Builder, x: Value, axis: usize) -> Result {
    ensure!(axis <= rank(b, x), Model, "{} cannot have a new axis {axis}", b[x].ty);
    let (before, after) = b.shape(x).split_at(axis);
    b.reshape(x, &[before, &[Size::ONE], after].concat())
}

/// A reduction whose axes do not remain.
pub fn reduced(b: &mut Builder, op: ReduceOp, x: Value, axes: &[usize]) -> Result {
    b.reduce(op, x, axes).and_then(|kept| without_axes(b, kept, axes))
}

/// `x`, broadcast to the shape of another value.
pub fn spread_over(b: &mut Builder, x: Value, other: Value) -> Result {
    let shape = b.shape(other).to_vec();
    b.broadcast_to(x, &shape)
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
pub fn repeat(b: &mut Builder, x: Value, factors: &[Size], what: Repeated) -> Result {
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
pub fn reversed(b: &mut Builder, x: Value, axis: usize) -> Result {
    let len = b.shape(x)[axis].clone();
    if len == 1 { Ok(x) } else { b.slice(x, axis, Span::new(&len - 1, len).step_by(-1)) }
}

/// The lookups that index one axis, and follow the indices' own position along the others.
pub fn along_axis(axis: usize, rank: usize) -> Vec<Lookup> {
    (0..rank)
        .map(|other| if other == axis { Lookup::Indexed } else { Lookup::Along(other) })
        .collect()
}

/// i64 indices of which a negative one fails the call, and does not count from the end.
pub fn never_from_end(b: &mut Builder, indices: Value) -> Result {
    formula(b, [indices], |[at]| {
        let is_near = at.below(0.0) & at.at_least((REFUSED.start - REFUSED.end) as f64);
        at.unless(is_near, at + REFUSED.end as f64)
    })
}
