//! Operators that place elements by counting or searching.

use crate::index::Places;
use crate::prelude::*;
use crate::reduce::running;

/// For each value, how many elements of the sorted last axis come before it, with the equal ones if
/// `after_equals`. NaN is the largest. One vector serves all the values, or else the other axes match.
pub fn insertion_points(
    b: &mut Builder,
    [sorted, values]: [Value; 2],
    after_equals: bool,
) -> Result {
    let (count, shape) = (rank(b, sorted), b.shape(values).to_vec());
    ensure!(
        count == 1 || (count > 1 && count == shape.len()),
        Model,
        "the values do not fit the sorted rows"
    );
    let len = b.shape(sorted)[count - 1].clone();
    let mut found = zeros(b, DType::I64, &shape)?;
    // A row is never empty once it is padded, and the padding is never counted.
    let sorted = crate::pad::pad_axis(b, sorted, count - 1, (Size::ZERO, Size::ONE), 0.0)?;
    let bits = len.as_usize().map_or(40, |len| usize::BITS - len.leading_zeros());
    for step in (0..bits).rev().map(|bit| (1_u64 << bit) as f64) {
        let probe = formula(b, [found], |[found]| (found + (step - 1.0)).min(&len))?;
        let there = match count {
            1 => b.take(sorted, probe, 0)?,
            _ => Places::along(b, sorted, count - 1, probe)?.gather(b, sorted)?,
        };
        found = formula(b, [found, probe, there, values], |[found, probe, there, x]| {
            let is_before = if after_equals { !there.above(x) } else { !there.at_least(x) };
            found.unless(
                probe.below(&len) & is_before & (there.equals(there) | x.differs(x)),
                found + step,
            )
        })?;
    }
    Ok(found)
}

/// Whether each element of the first operand is anywhere in the second.
pub fn is_among(b: &mut Builder, [x, candidates]: [Value; 2]) -> Result {
    let last = rank(b, x);
    let both = [with_axis(b, x, last)?, flat(b, candidates)?];
    let is_equal = formula(b, both, |[x, each]| x.equals(each))?;
    reduced(b, ReduceOp::Max, is_equal, &[last])
}

/// Each position of a vector, as often as its count says.
pub fn repeated_positions(b: &mut Builder, counts: Value) -> Result {
    let (counts, _) = (as_indices(b, counts)?, dimensions::<1>(b, counts)?);
    let lowest = formula(b, [counts], |[x]| x.reduce(ReduceOp::Min, &[0]).min(0.0))?;
    let both = [reduced(b, ReduceOp::Sum, counts, &[0])?, single(b, lowest)?];
    // Measuring refuses a negative count.
    let total = measure_all(b, &both)?.swap_remove(0);
    let both = [running(b, counts, ReduceOp::Sum, 0, false)?, iota(b, total)?];
    insertion_points(b, both, true)
}

/// `x`, with the first elements of `source` in order where `mask` holds. The first two broadcast.
pub fn spread_where(b: &mut Builder, [x, mask, source]: [Value; 3]) -> Result {
    let mask = formula(b, [x, mask], |[x, mask]| (x.equals(x) | x.differs(x)) & mask)?;
    let (shape, marks) = (b.shape(mask).to_vec(), flat(b, mask)?);
    let (marks, source) = (b.cast(marks, DType::I64)?, flat(b, source)?);
    // Where the mask does not hold, a first element is read and dropped.
    let source = crate::pad::pad_axis(b, source, 0, (Size::ONE, Size::ZERO), 0.0)?;
    let counts = running(b, marks, ReduceOp::Sum, 0, false)?;
    let taken = b.take(source, counts, 0)?;
    let taken = b.reshape(taken, &shape)?;
    b.select(mask, taken, x)
}

/// How [`bags`] combines rows.
pub struct Bags {
    /// A sum or a maximum.
    pub op: ReduceOp,
    /// Whether a sum is divided by the count.
    pub is_mean: bool,
    /// A factor for each index.
    pub weights: Option<Value>,
    /// Whether the last offset is the end of the last bag, and not the start of another.
    pub has_end: bool,
    /// An index that is left out.
    pub padding: i64,
}

/// Combines the rows of a table that a vector of indices names, in bags that start at the offsets. An
/// empty bag gives zeros.
pub fn bags(b: &mut Builder, [table, indices, offsets]: [Value; 3], how: &Bags) -> Result {
    let ([_, width], [len], [starts]) =
        (dimensions(b, table)?, dimensions(b, indices)?, dimensions(b, offsets)?);
    let (count, indices) = (starts - i64::from(how.has_end), never_from_end(b, indices)?);
    let mut rows = b.take(table, indices, 0)?;
    if let Some(weights) = how.weights {
        rows = b.along(weights, 0, 2).and_then(|column| b.binary(Mul, rows, column))?;
    }
    // What belongs to no bag goes to a further one.
    let both = [as_indices(b, offsets)?, iota(b, len)?];
    let after = insertion_points(b, both, true)?;
    let owners = formula(b, [after, indices], |[after, at]| {
        (after - 1.0).unless(at.equals(how.padding as f64) | after.equals(0.0), &count)
    })?;
    let blank = zeros(b, b.dtype(table), &[&count + 1, width])?;
    let places = Places::by_axis(b, blank, &[(0, owners)], 0)?;
    let all = match how.is_mean {
        true => places.scatter_mean(b, [blank, rows], false)?,
        false => places
            .clear(b, blank, how.op)
            .and_then(|x| places.scatter(b, [x, rows], Some(how.op)))?,
    };
    b.slice(all, 0, Span::new(0, count))
}

/// The running maximum or minimum along an axis, and the last position at which each was reached.
pub fn running_extreme(b: &mut Builder, x: Value, op: ReduceOp, axis: usize) -> Result<[Value; 2]> {
    let shape = b.shape(x).to_vec();
    let operands = [x, running(b, x, op, axis, false)?, b.positions(&shape, axis)?];
    let reached =
        formula(b, operands, |[x, best, at]| at.unless(x.differs(best) & x.equals(x), 0.0))?;
    let positions = running(b, reached, ReduceOp::Max, axis, false)?;
    Ok([Places::along(b, x, axis, positions)?.gather(b, x)?, positions])
}

/// The lower median along an axis, which stays with size 1, and its position. NaN is left out if
/// `skips_nan`, and otherwise is the median.
pub fn median(b: &mut Builder, x: Value, axis: usize, skips_nan: bool) -> Result<[Value; 2]> {
    let (order, len) =
        (b.add(Op::Argsort { axis, descending: false }, &[x])?, b.shape(x)[axis].clone());
    let middle = formula(b, [x], |[x]| {
        let numbers = x.equals(x).cast(DType::I64).reduce(ReduceOp::Sum, &[axis]);
        let middle = (numbers - 1.0).max(0.0) / 2.0;
        if skips_nan { middle } else { middle.unless(numbers.below(&len), numbers) }
    })?;
    let position = Places::along(b, order, axis, middle)?.gather(b, order)?;
    Ok([Places::along(b, x, axis, position)?.gather(b, x)?, position])
}
