//! Small steps that many operations share.

use tenfuse_ir::REFUSED;
use tenfuse_ir::formula::{Term, formula};
use tenfuse_ir::graph::{Lookup, Span};
use tenfuse_ir::{BinaryOp, Builder, DType, Op, Result, Size, Value, ensure};
use tenfuse_ir::{Scalar, error};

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

/// A tensor of zeros.
pub fn zeros(b: &mut Builder, dtype: DType, shape: &[Size]) -> Result<Value> {
    b.full(shape, Scalar::from_int(dtype, 0))
}

/// The i64 vector `0, 1, ..` of this length.
pub fn iota(b: &mut Builder, len: impl Into<Size>) -> Result<Value> {
    b.add(Op::Iota(len.into()), &[])
}

/// The row-major position of each element of a shape.
pub fn numbered(b: &mut Builder, shape: &[Size]) -> Result<Value> {
    let positions = iota(b, shape.iter().product::<Size>())?;
    b.reshape(positions, shape)
}

/// The elements as a vector.
pub fn flat(b: &mut Builder, x: Value) -> Result<Value> {
    b.reshape(x, &[b[x].ty.count()])
}

/// The one element of a tensor, with rank 0.
pub fn single(b: &mut Builder, x: Value) -> Result<Value> {
    b.reshape(x, &[])
}

/// Integers as the i64 that gathers and scatters take.
pub fn as_indices(b: &mut Builder, indices: Value) -> Result<Value> {
    ensure!(
        b.dtype(indices).is_integer(),
        Model,
        "indices must be integers, not {}",
        b[indices].ty
    );
    b.cast(indices, DType::I64)
}

/// `x * factor`, which adds no node for a factor of 1.
pub fn scaled(b: &mut Builder, x: Value, factor: f64) -> Result<Value> {
    if factor == 1.0 { Ok(x) } else { b.binary_with(BinaryOp::Mul, x, factor) }
}

/// `x` plus an addend that may be absent, and that broadcasts to it.
pub fn plus(b: &mut Builder, x: Value, addend: Option<Value>) -> Result<Value> {
    let (Some(addend), shape) = (addend, b.shape(x).to_vec()) else { return Ok(x) };
    let addend = b.broadcast_to(addend, &shape)?;
    b.binary(BinaryOp::Add, x, addend)
}

/// Measures rank-0 integers together, since each measurement waits for the device.
pub fn measure_all(b: &mut Builder, values: &[Value]) -> Result<Vec<Size>> {
    let wide: Vec<Value> = values.iter().map(|&x| b.cast(x, DType::I64)).collect::<Result<_>>()?;
    if wide.is_empty() { Ok(Vec::new()) } else { stack(b, &wide, 0).and_then(|all| b.measure(all)) }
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

/// Applies a formula to floats, [`widened`].
pub fn of_reals(
    b: &mut Builder,
    x: Value,
    write: impl for<'f> FnOnce(Term<'f>) -> Term<'f>,
) -> Result<Value> {
    ensure!(b.dtype(x).is_float(), Model, "it does not apply to {}", b.dtype(x));
    widened(b, x, |b, x| formula(b, [x], |[x]| write(x)))
}

/// `x` combined with the value of a size.
pub fn with_size(b: &mut Builder, op: BinaryOp, x: Value, size: &Size) -> Result<Value> {
    let size = b.size_value(size, b.dtype(x))?;
    b.binary(op, x, size)
}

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
    if len == 1 { Ok(x) } else { b.slice(x, axis, Span::new(&len - 1, len).step_by(-1)) }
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
