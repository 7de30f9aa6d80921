//! Splitting reductions that would run on one thread.

use tenfuse_ir::{Builder, Graph, Op, ReduceOp, Result, Size, Value, limits};

use crate::rewrite::rewrite;

/// A reduction of fewer elements takes less time than waking a thread.
const LONG: usize = 1 << 17;
/// A shorter row spends too much of its time on combining lanes.
const SHORTEST_ROW: usize = 64;
/// The longest row that a long axis is cut into.
const LONGEST_ROW: usize = 1 << 13;

/// Reduces a whole tensor in two steps, of which the first has many rows and so may use many
/// threads, or join the kernel that makes those rows. The split depends on the shape alone.
///
/// ```text
/// y = sum x[b, s, 384]   =>   rows = sum x, [2]; y = sum rows
/// y = sum x[1048576]     =>   rows = sum (reshape x, [128, 8192]), [1]; y = sum rows
/// ```
pub(crate) fn split_reductions(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| {
        let (&Op::Reduce(op, _), ty) = (&site.node.op, &site.node.ty) else { return Ok(None) };
        let x = site.inputs[0];
        let is_short = b[x].ty.count().as_usize().is_some_and(|count| count < LONG);
        // Partial products may overflow where the running one does not.
        if ty.count() != 1 || is_short || op == ReduceOp::Prod {
            return Ok(None);
        }
        let even = rows(b.shape(x));
        if even.is_none() && b.shape(x).iter().filter(|size| **size != 1).count() != 1 {
            return Ok(None);
        }
        // Only a sum is widened. A maximum or minimum must equal one of the elements exactly as
        // other readers see it, which is rounded.
        let wide = if op == ReduceOp::Sum { b.cast(x, ty.dtype.computed())? } else { x };
        let (wide, first) = match even {
            Some((shape, first)) => (b.reshape(wide, &shape)?, first),
            None => (padded_rows(b, op, wide)?, 1),
        };
        let partial = reduce_from(b, op, wide, first)?;
        let whole = reduce_from(b, op, partial, 0)?;
        let whole = b.cast(whole, ty.dtype)?;
        b.reshape(whole, &ty.shape).map(Some)
    })
}

/// The elements along one axis of any length, as rows of which the last is filled up with the identity.
fn padded_rows(b: &mut Builder, op: ReduceOp, x: Value) -> Result<Value> {
    let count = b[x].ty.count();
    let rows = count.floor_div(LONGEST_ROW).maximum(1);
    let length = count.ceil_div(&rows);
    let (flat, fill) =
        (b.reshape(x, std::slice::from_ref(&count))?, b.scalar(op.identity(b.dtype(x))));
    let padded = b.add(Op::Pad(vec![(Size::ZERO, &rows * &length - count)]), &[flat, fill])?;
    b.reshape(padded, &[rows, length])
}

fn reduce_from(b: &mut Builder, op: ReduceOp, x: Value, first: usize) -> Result<Value> {
    b.reduce(op, x, &Vec::from_iter(first..b[x].ty.rank()))
}

/// A shape for the same elements with several rows, and the first axis of a row.
fn rows(shape: &[Size]) -> Option<(Vec<Size>, usize)> {
    let length = |first: usize| shape[first..].iter().product::<Size>().as_usize();
    let first = (0..shape.len()).rfind(|&at| length(at).is_none_or(|n| n >= SHORTEST_ROW))?;
    if length(first).is_none_or(|n| n < LONG) && shape[..first].iter().any(|size| *size != 1) {
        return Some((shape.into(), first));
    }
    let (size, inner) = (shape[first].as_usize()?, length(first + 1)?);
    let mut parts = SHORTEST_ROW.div_ceil(inner)..=LONGEST_ROW / inner;
    let part = parts.rfind(|&part| size.is_multiple_of(part))?;
    let cut = [size / part, part].map(Size::from);
    let shape = [&shape[..first], &cut, &shape[first + 1..]].concat();
    (shape.len() <= limits::AXES).then_some((shape, first + 1))
}
