//! Views by strides, and writing through a view.

use crate::index::Places;
use crate::prelude::*;
use crate::view::BEYOND;

/// The axes longer than 1, from the outermost in memory, if the strides leave no gaps or overlaps.
pub fn dense_order(shape: &[Size], strides: &[Size]) -> Option<Vec<usize>> {
    let mut rest = Vec::from_iter((0..shape.len()).filter(|&axis| shape[axis] != 1));
    if shape.len() != strides.len() || shape.contains(&Size::ZERO) {
        return (shape.len() == strides.len()).then_some(rest);
    }
    let (mut order, mut steps) = (Vec::new(), [Size::ONE, Size::ONE]);
    while !rest.is_empty() {
        // A stride may count an axis that could be empty as at least 1.
        let axis = rest.remove(rest.iter().rposition(|&axis| steps.contains(&strides[axis]))?);
        steps = [&steps[0] * &shape[axis], &steps[1] * shape[axis].maximum(1)];
        order.insert(0, axis);
    }
    Some(order)
}

/// The elements of `x` as a vector, in the order in which these strides lay them out.
pub fn in_memory_order(b: &mut Builder, x: Value, strides: &[Size]) -> Result {
    let Some(mut order) = dense_order(b.shape(x), strides) else {
        bail!(Unsupported, "the tensor's memory has gaps or overlaps")
    };
    order.extend((0..rank(b, x)).filter(|&axis| b.shape(x)[axis] == 1));
    let x = b.permute(x, &order)?;
    flat(b, x)
}

/// The elements of a vector at `offset` plus each position times its stride.
pub fn by_strides(
    b: &mut Builder,
    x: Value,
    shape: &[Size],
    strides: &[Size],
    offset: &Size,
) -> Result {
    ensure!(shape.len() == strides.len(), Model, "there is not a stride for each axis");
    let count: Size = shape.iter().product();
    if count == 0 {
        return zeros(b, b.dtype(x), shape);
    }
    let reach: Size = shape.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum();
    let (len, is_used) = (b[x].ty.count(), count.minimum(1));
    for fits in
        [Condition::at_most(0, offset), Condition::at_most((offset + reach + 1) * is_used, len)]
    {
        b.require(fits, "a view by strides reaches beyond the tensor that it is of")?;
    }
    if let Some(order) = dense_order(shape, strides) {
        let part = b.slice(x, 0, Span::new(offset, count))?;
        let part =
            b.reshape(part, &Vec::from_iter(order.iter().map(|&axis| shape[axis].clone())))?;
        let mut inverse = Vec::from_iter(0..order.len());
        inverse.sort_by_key(|&at| order[at]);
        let part = b.permute(part, &inverse)?;
        return b.reshape(part, shape);
    }
    let mut positions = b.size_value(offset, DType::I64)?;
    for (axis, stride) in strides.iter().enumerate() {
        let along = b.positions(shape, axis)?;
        positions = formula(b, [positions, along], |[sum, at]| sum + at * stride)?;
    }
    b.take(x, positions, 0)
}

/// The diagonal of two axes that lies `offset` above the main one, as a new last axis.
pub fn diagonal(b: &mut Builder, x: Value, [first, second]: [usize; 2], offset: i64) -> Result {
    ensure!(first != second, Model, "the two axes are the same");
    let others = (0..rank(b, x)).filter(|&axis| axis != first && axis != second);
    let x = b.permute(x, &Vec::from_iter(others.chain([first, second])))?;
    let (offset, last) = (offset.clamp(-BEYOND, BEYOND), rank(b, x) - 2);
    let (down, across, shape) = ((-offset).max(0), offset.max(0), b.shape(x).to_vec());
    let len = (&shape[last] - down).minimum(&shape[last + 1] - across).maximum(0);
    if len == 0 {
        return zeros(b, b.dtype(x), &[&shape[..last], &[len]].concat());
    }
    let steps = iota(b, len)?;
    let [rows, columns] = [down, across].map(|start| b.binary_with(Add, steps, start as f64));
    Places::by_axis(b, x, &[(last, rows?), (last + 1, columns?)], last)?.gather(b, x)
}

/// The inverse of [`diagonal`]: square matrices along these axes of the result, with zeros elsewhere.
pub fn on_diagonal(b: &mut Builder, x: Value, [first, second]: [usize; 2], offset: i64) -> Result {
    ensure!(first != second, Model, "the two axes are the same");
    let (offset, last) = (offset.clamp(-BEYOND, BEYOND), axis(-1, rank(b, x))?);
    let amounts = (offset.max(0).into(), (-offset).max(0).into());
    let row = crate::pad::pad_axis(b, x, last, amounts, 0.0)?;
    let len = b.shape(row)[last].clone();
    let is_on = crate::create::eye(b, &[len.clone(), len], offset, DType::Bool)?;
    let (row, zero) = (with_axis(b, row, last)?, zeros(b, b.dtype(x), &[])?);
    let (matrices, mut others) = (b.select(is_on, row, zero)?, 0..last);
    let order = (0..last + 2).filter_map(|at| match at {
        _ if at == first => Some(last),
        _ if at == second => Some(last + 1),
        _ => others.next(),
    });
    b.permute(matrices, &Vec::from_iter(order))
}

/// A copy of `x` with `new` in place of the elements that `view` takes from a tensor of its shape.
pub fn replaced(
    b: &mut Builder,
    [x, new]: [Value; 2],
    view: impl FnOnce(&mut Builder, Value) -> Result,
) -> Result {
    let shape = b.shape(x).to_vec();
    let (positions, x) = (numbered(b, &shape)?, flat(b, x)?);
    let positions = view(b, positions)?;
    let new = spread_over(b, new, positions)?;
    let all = Places::flat(positions).scatter(b, [x, new], None)?;
    b.reshape(all, &shape)
}

/// A copy of `x` with `new` in place of `part`, which one node takes from it.
pub fn written_back(b: &mut Builder, [x, part]: [Value; 2], new: Value) -> Result {
    let (node, shape) = (b[part].clone(), b.shape(x).to_vec());
    match &node.op {
        _ if x == part => Ok(new),
        Op::Composite(Composite::StopGradient) => Ok(new),
        Op::Reshape(_) => b.reshape(new, &shape),
        Op::Permute(order) => {
            let mut inverse = Vec::from_iter(0..order.len());
            inverse.sort_by_key(|&at| order[at]);
            b.permute(new, &inverse)
        }
        Op::Slice(spans) if spans.iter().all(|span| span.step == 1) => {
            // Each axis in turn grows to its whole length, between the parts of `x` on either side.
            let (mut spans, mut whole) = (spans.clone(), new);
            for (axis, size) in shape.iter().enumerate() {
                let Span { start, len, .. } = spans[axis].clone();
                let start = if start.at_most(size) { start } else { start.minimum(size) };
                let mut parts = Vec::new();
                for side in [Span::new(0, &start), Span::new(&start + &len, size - &start - &len)] {
                    spans[axis] = side;
                    let is_empty = spans[axis].len == 0;
                    parts.push(
                        (!is_empty).then(|| b.add(Op::Slice(spans.clone()), &[x])).transpose()?,
                    );
                }
                whole = b.concat(
                    &Vec::from_iter([parts[0], Some(whole), parts[1]].into_iter().flatten()),
                    axis,
                )?;
                spans[axis] = Span::new(0, size);
            }
            b.conform(whole, &shape, "an update changes the shape")
        }
        _ => replaced(b, [x, new], |b, positions| {
            b.add(node.op.clone(), &[&[positions], &node.inputs[1..]].concat())
        }),
    }
}
