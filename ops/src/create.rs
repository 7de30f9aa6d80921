//! Tensors that are made from sizes and positions.

use crate::prelude::*;

/// `start, start + step, ..`, from rank-0 values.
pub fn range(b: &mut Builder, [start, step]: [Value; 2], len: Size) -> Result {
    let is = |value, number| b.splat(value).is_some_and(|scalar| scalar.to_f64() == number);
    let (from_zero, by_one, dtype) = (is(start, 0.0), is(step, 1.0), b.dtype(start));
    let operands = [iota(b, len)?, start, step];
    formula(b, operands, |terms| {
        let [at, start, step] = terms.map(|term| term.cast(dtype.computed()));
        let offset = if by_one { at } else { at * step };
        if from_zero { offset } else { offset + start }.cast(dtype)
    })
}

/// The length of a range whose start, limit and step depend on data.
pub fn measure_range(b: &mut Builder, operands: [Value; 3]) -> Result<Size> {
    let dtype = b.dtype(operands[0]);
    let len = formula(b, operands, |terms| match dtype.is_float() {
        true => {
            let [start, limit, step] = terms.map(|term| term.cast(dtype.computed()));
            ((limit - start).cast(DType::F64) / step.cast(DType::F64)).map(Ceil).max(0.0)
        }
        false => {
            let [start, limit, step] = terms.map(|term| term.cast(DType::I64));
            steps_within(limit - start, step)
        }
    })?;
    let valid =
        formula(b, [operands[2], len], |[step, len]| step.cast(DType::Bool) & len.equals(len))?;
    let len = formula(b, [len, valid], |[len, valid]| len.unless(!valid, 0.0))?;
    let sizes = measure_all(b, &[len, valid])?;
    b.require(Condition::equal(&sizes[1], 1), "the step is 0, or a bound is not a number")?;
    Ok(sizes[0].clone())
}

/// How many i64 steps start before a distance is covered: the quotient rounded up, and at least 0.
pub(crate) fn steps_within<'f>(distance: Term<'f>, step: Term<'f>) -> Term<'f> {
    let whole = distance / step;
    let left = distance - whole * step;
    (whole + left.below(0.0).unless(step.above(0.0), left.above(0.0)).cast(DType::I64)).max(0.0)
}

/// Column minus row, at each point of a matrix.
fn diagonals(b: &mut Builder, shape: &[Size], dtype: DType) -> Result {
    let (row, column) = (b.positions(shape, 0)?, b.positions(shape, 1)?);
    formula(b, [row, column], |[row, column]| column.cast(dtype) - row.cast(dtype))
}

/// A matrix with ones on the diagonal that lies `k` above the main one.
pub fn eye(b: &mut Builder, shape: &[Size; 2], k: i64, dtype: DType) -> Result {
    // Narrower positions fill a vector with twice as many.
    let fits = i32::try_from(k).is_ok() && shape.iter().all(|n| n.at_most(i64::from(i32::MAX)));
    let diagonals = diagonals(b, shape, if fits { DType::I32 } else { DType::I64 })?;
    formula(b, [diagonals], |[at]| at.equals(&Size::from(k)).cast(dtype))
}

/// Zeroes what lies below the i64 `diagonal` of the last two axes if `upper`, and else above it.
pub fn triangle(b: &mut Builder, x: Value, diagonal: Value, upper: bool) -> Result {
    let Some(shape) = b.shape(x).last_chunk::<2>().cloned() else {
        bail!(Model, "{} is not a matrix", b[x].ty)
    };
    let operands = [x, diagonals(b, &shape, DType::I64)?];
    formula(b, operands, |[x, at]| {
        x.like(0.0).unless(if upper { at.at_least(diagonal) } else { at.at_most(diagonal) }, x)
    })
}

/// Along a new axis, whether each position is the one that an index names. If `wraps`, a negative index
/// counts from the end.
pub fn one_hot(b: &mut Builder, indices: Value, axis: usize, len: &Size, wraps: bool) -> Result {
    let indices = with_axis(b, indices, axis)?;
    let mut shape = b.shape(indices).to_vec();
    shape[axis] = len.clone();
    let operands = [b.cast(indices, DType::I64)?, b.positions(&shape, axis)?];
    formula(b, operands, |[index, at]| {
        if wraps { index.unless(index.below(0.0), index + len) } else { index }.equals(at)
    })
}

/// `len` evenly spaced floats, from rank-0 values. Each half counts from its own end, so both are exact.
pub fn evenly_spaced(b: &mut Builder, [start, end]: [Value; 2], len: &Size) -> Result {
    let (dtype, operands) = (b.dtype(start), [iota(b, len)?, start, end]);
    formula(b, operands, |[at, start, end]| {
        let (step, left) = ((end - start) / &(len - 1).maximum(1), at.like(&(len - 1)) - at);
        (start + step * at.cast(dtype)).unless(left.below(at), end - step * left.cast(dtype))
    })
}
