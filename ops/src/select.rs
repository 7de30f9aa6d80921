//! Operators that keep some of their data, so that the size of the result depends on it.

use tenfuse_ir::BinaryOp::{Max, Min};

use crate::index::Places;
use crate::prelude::*;
use crate::steps::iterate;

/// The row-major positions at which `x` is not zero.
pub fn positions_where(b: &mut Builder, x: Value) -> Result {
    let x = flat(b, x)?;
    let chosen = b.cast(x, DType::Bool)?;
    let ones = b.cast(chosen, DType::I64)?;
    let count = b.reduce(ReduceOp::Sum, ones, &[0])?;
    let count = b.measure(count)?.remove(0);
    // The sort is stable, and only as much of it is done as is read.
    let order = b.add(Op::Argsort { axis: 0, descending: true }, &[chosen])?;
    b.slice(order, 0, Span::new(0, count))
}

/// The elements of `x` at which `mask` holds, as a vector. The two broadcast.
pub fn masked(b: &mut Builder, x: Value, mask: Value) -> Result {
    let shapes = [x, mask].map(|x| b.shape(x).to_vec());
    let shape = b.broadcast_shapes(&shapes[0], &shapes[1])?;
    let (x, mask) = (b.broadcast_to(x, &shape)?, b.broadcast_to(mask, &shape)?);
    let (x, positions) = (flat(b, x)?, positions_where(b, mask)?);
    b.take(x, positions, 0)
}

/// The coordinates in `shape` of a vector of row-major positions: a vector for each axis.
fn coordinates(b: &mut Builder, positions: Value, shape: &[Size]) -> Result<Vec<Value>> {
    let each = (0..shape.len()).map(|axis| {
        formula(b, [positions], |[at]| {
            let steps = at / &shape[axis + 1..].iter().product::<Size>();
            if axis == 0 { steps } else { steps % &shape[axis] }
        })
    });
    each.collect()
}

/// For each axis, the positions at which `x` is not zero.
pub fn nonzero(b: &mut Builder, x: Value) -> Result<Vec<Value>> {
    let (positions, shape) = (positions_where(b, x)?, b.shape(x).to_vec());
    coordinates(b, positions, &shape)
}

/// Non-maximum suppression of `[batch, n, 4]` boxes by `[batch, classes, n]` scores, with the rank-0
/// limits of [`Op::Suppress`]. A box is two opposite corners, or if `centred` its centre and its size.
/// Gives the sample, the class and the position of each box that is kept.
pub fn suppress(
    b: &mut Builder,
    [boxes, scores]: [Value; 2],
    limits: [Value; 3],
    centred: bool,
) -> Result<Vec<Value>> {
    let mut shape = dimensions::<3>(b, scores)?;
    let wanted = [shape[0].clone(), shape[2].clone(), 4.into()];
    let boxes = b.conform(boxes, &wanted, "the boxes do not match the scores")?;
    let (mut one, mut other) =
        (b.slice(boxes, 2, Span::new(0, 2))?, b.slice(boxes, 2, Span::new(2, 2))?);
    if centred {
        let half = scaled(b, other, 0.5)?;
        (one, other) = (b.binary(Sub, one, half)?, b.binary(Add, one, half)?);
    }
    let corners = [b.binary(Min, one, other)?, b.binary(Max, one, other)?];
    let operands = [&[b.concat(&corners, 2)?, scores], &limits[..]].concat();
    let mut kept = b.add(Op::Suppress, &operands)?;
    // Nothing is listed beyond the limit, so the rest need not be written or searched.
    let most = b.splat(limits[0]).and_then(Scalar::to_int).and_then(|x| i32::try_from(x).ok());
    if let Some(most) = most {
        shape[2] = shape[2].minimum(i64::from(most.max(1)));
        kept = b.slice(kept, 2, Span::new(0, shape[2].clone()))?;
    }
    let is_kept = b.binary_with(Add, kept, 1.0)?;
    let (positions, kept) = (positions_where(b, is_kept)?, flat(b, kept)?);
    let mut columns = coordinates(b, positions, &shape)?;
    columns[2] = b.take(kept, positions, 0)?;
    Ok(columns)
}

/// The positions that [`suppress`] keeps of `[n, 4]` boxes with `[n]` scores, best first. Boxes of
/// different `[n]` classes leave each other alone.
pub fn best_boxes(
    b: &mut Builder,
    [boxes, scores]: [Value; 2],
    classes: Option<Value>,
    overlap: f64,
) -> Result {
    let [count] = dimensions(b, scores)?;
    let boxes = b.conform(boxes, &[count.clone(), 4.into()], "there is not one box per score")?;
    let boxes = b.reshape(boxes, &[Size::ONE, count.clone(), 4.into()])?;
    let mut rows = b.along(scores, 2, 3)?;
    if let Some(classes) = classes {
        // Each class that occurs gets a row, in which the other boxes score too little to count.
        let classes = b.conform(classes, &[count], "there is not one class per score")?;
        let [distinct, ..] = unique(b, classes, 0, true)?;
        let operands = [rows, classes, b.along(distinct, 1, 3)?];
        rows = formula(b, operands, |[x, own, row]| x.unless(own.differs(row), f64::NEG_INFINITY))?;
    }
    let most = b.scalar(Scalar::from_int(DType::I64, i64::MAX.into()));
    let limits = [most, b.number(scores, overlap), b.number(scores, f64::NEG_INFINITY)];
    let kept = suppress(b, [boxes, rows], limits, false)?[2];
    if classes.is_none() {
        return Ok(kept);
    }
    let scores = b.take(scores, kept, 0)?;
    let order = b.add(Op::Argsort { axis: 0, descending: true }, &[scores])?;
    b.take(kept, order, 0)
}

fn argsort(b: &mut Builder, x: Value) -> Result {
    b.add(Op::Argsort { axis: 0, descending: false }, &[x])
}

/// The stable order of a matrix's rows, as in a dictionary: a sort by each column from the last.
fn row_order(b: &mut Builder, rows: Value) -> Result {
    let [len, width] = dimensions(b, rows)?;
    if width == 1 {
        let column = flat(b, rows)?;
        return argsort(b, column);
    }
    let (order, columns) = (iota(b, len)?, reversed(b, rows, 1)?);
    let sorted = iterate(b, &width, &[order], &[columns], &|b, step, order, columns| {
        let column = crate::steps::slice_at(b, columns[0], step, 1)?;
        let keys = b.take(column, order[0], 0)?;
        let moves = argsort(b, keys)?;
        Ok(vec![b.take(order[0], moves, 0)?])
    })?;
    Ok(sorted[0])
}

/// The distinct slices along an axis, `sorted` or else in order of appearance. It also gives where each
/// first appears, which of them each slice of `x` is, and how often each appears.
pub fn unique(b: &mut Builder, x: Value, axis: usize, sorted: bool) -> Result<[Value; 4]> {
    let mut axes: Vec<usize> = (0..rank(b, x)).collect();
    axes[..=axis].rotate_right(1);
    let turned = b.permute(x, &axes)?;
    let (len, width) = (b.shape(turned)[0].clone(), b.shape(turned)[1..].iter().product());
    let rows = b.reshape(turned, &[len.clone(), width])?;
    let (order, positions) = (row_order(b, rows)?, iota(b, &len)?);

    // A run of equal rows starts where a sorted row differs from the one before. NaN equals NaN.
    let before = b.binary_with(Sub, positions, 1.0)?;
    let before = b.take(order, before, 0)?;
    let operands = [b.take(rows, order, 0)?, b.take(rows, before, 0)?, positions];
    let opens = formula(b, operands, |[own, previous, at]| {
        let differs = own.differs(previous) & (own.equals(own) | previous.equals(previous));
        differs.reduce(ReduceOp::Max, &[1]).with(flat) | at.equals(0.0)
    })?;
    let starts = positions_where(b, opens)?;

    let opens = b.cast(opens, DType::I64)?;
    let runs = b.add(Op::Scan(ReduceOp::Sum, 0), &[opens])?;
    let runs = b.binary_with(Sub, runs, 1.0)?;
    let mut inverse = Places::flat(order).scatter(b, [runs, runs], None)?;
    let (end, count) = (b.add(Op::Sizes(vec![len]), &[])?, b.shape(starts)[0].clone());
    let bounds = b.concat(&[starts, end], 0)?;
    let ends = b.slice(bounds, 0, Span::new(1, count))?;
    let (mut firsts, mut counts) = (b.take(order, starts, 0)?, b.binary(Sub, ends, starts)?);
    if !sorted {
        let by_appearance = argsort(b, firsts)?;
        let renumbered = argsort(b, by_appearance)?;
        (firsts, counts) = (b.take(firsts, by_appearance, 0)?, b.take(counts, by_appearance, 0)?);
        inverse = b.take(renumbered, inverse, 0)?;
    }
    Ok([b.take(x, firsts, axis)?, firsts, inverse, counts])
}
