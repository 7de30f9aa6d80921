//! Views as maps between coordinates, which is how they come to cost nothing.

use tenfuse_ir::{Atom, Graph, Op, Size, Value};

/// One index expression for each axis of a value.
pub(crate) type Coords = Vec<Size>;

/// The coordinates of a kernel whose axes are those of `shape`.
pub(crate) fn positions(shape: &[Size]) -> Coords {
    shape.iter().zip(0..).map(|(size, axis)| Size::axis(axis, size.clone())).collect()
}

/// The index of an element in a dense buffer that has its axes in `order`, outermost first.
pub(crate) fn address(shape: &[Size], order: &[usize], coords: &[Size]) -> Size {
    order.iter().fold(Size::ZERO, |index, &axis| index * &shape[axis] + &coords[axis]).recombine()
}

/// The coordinates in a view's operand of the element that the view has at `coords`.
pub(crate) fn pull(graph: &Graph, view: Value, coords: &[Size]) -> Coords {
    let node = &graph[view];
    let from = graph.shape(node.inputs[0]);
    match &node.op {
        Op::Reshape(shape) => reshaped(shape, coords, from),
        Op::Permute(order) => {
            let mut pulled = coords.to_vec();
            order.iter().zip(coords).for_each(|(&axis, coord)| pulled[axis] = coord.clone());
            pulled
        }
        Op::Broadcast(shape) => {
            // A size that is 1 only on some calls gives a stride that is 0 on those calls.
            let step = |from: &Size, to| if from == to { Size::ONE } else { Size::ONE.less(from) };
            from.iter().zip(shape).zip(coords).map(|((from, to), at)| at * step(from, to)).collect()
        }
        Op::Slice(spans) => {
            spans.iter().zip(coords).map(|(s, at)| at * s.step + &s.start).collect()
        }
        Op::Window(window) => {
            let mut pulled = coords[..from.len()].to_vec();
            pulled[window.axis] =
                &coords[window.axis] * window.stride + &coords[from.len()] * window.dilation;
            pulled
        }
        Op::Pad(padding) => {
            padding.iter().zip(coords).map(|((before, _), at)| at - before).collect()
        }
        _ => coords.to_vec(),
    }
}

/// The value beneath all views, and the coordinates there of the element at `coords`.
pub(crate) fn pull_to_base(graph: &Graph, mut value: Value, mut coords: Coords) -> (Value, Coords) {
    while graph[value].op.is_view() {
        coords = pull(graph, value, &coords);
        value = graph[value].inputs[0];
    }
    (value, coords)
}

/// Whether a view has each element of its operand exactly once.
pub(crate) fn is_invertible(op: &Op) -> bool {
    matches!(op, Op::Reshape(_) | Op::Permute(_))
}

/// Whether a node is a reshape that splits or joins axes, unless it follows one that it merges with.
pub(crate) fn regroups(graph: &Graph, value: Value) -> bool {
    let (node, is_reshape) = (&graph[value], |op: &Op| matches!(op, Op::Reshape(_)));
    let sizes = |value: Value| graph.shape(value).iter().filter(|size| **size != 1);
    let joins = |operand: Value| !sizes(value).eq(sizes(operand));
    let follows = |operand: Value| {
        is_reshape(&graph[operand].op) && { !sizes(operand).eq(sizes(graph[operand].inputs[0])) }
    };
    is_reshape(&node.op) && joins(node.inputs[0]) && !follows(node.inputs[0])
}

/// The inverse of [`pull`], for a view that provably has one.
pub(crate) fn push(graph: &Graph, view: Value, coords: &[Size]) -> Option<Coords> {
    let node = &graph[view];
    match &node.op {
        Op::Reshape(shape) if graph[node.inputs[0]].ty.count() == node.ty.count() => {
            Some(reshaped(graph.shape(node.inputs[0]), coords, shape))
        }
        Op::Permute(order) => Some(order.iter().map(|&axis| coords[axis].clone()).collect()),
        _ => None,
    }
}

/// Converts coordinates between two shapes. Runs of axes that provably hold the same elements are
/// converted on their own, which keeps the expressions short.
fn reshaped(from: &[Size], coords: &[Size], to: &[Size]) -> Coords {
    let (from_spans, to_spans) = (spans(from), spans(to));
    let mut result = vec![Size::ZERO; to.len()];
    let (mut from_end, mut to_end) = (from.len(), to.len());
    for from_start in (0..from.len()).rev() {
        let cut = (0..to_end).rev().find(|&axis| to_spans[axis] == from_spans[from_start]);
        let Some(to_start) = (if from_start == 0 { Some(0) } else { cut }) else { continue };
        let run: Vec<usize> = (from_start..from_end).collect();
        let index = address(from, &run, coords);
        let mut stride = Size::ONE;
        for axis in (to_start..to_end).rev().filter(|&axis| to[axis] != 1) {
            let outermost = to[to_start..axis].iter().all(|size| *size == 1);
            let steps = index.floor_div(&stride);
            result[axis] = if outermost { steps } else { steps.modulo(&to[axis]) };
            stride = stride * &to[axis];
        }
        (from_end, to_end) = (from_start, to_start);
    }
    result
}

/// For each axis, the number of elements in it and the axes after it.
fn spans(shape: &[Size]) -> Vec<Size> {
    let mut spans = shape.to_vec();
    (1..shape.len()).rev().for_each(|axis| spans[axis - 1] = &spans[axis - 1] * &spans[axis]);
    spans
}

/// What heuristics take a symbolic size to be. No result depends on it.
const TYPICAL_SIZE: i64 = 32;

/// A typical value of an expression, at position 1 along the `stepped` axis and 0 along the rest.
fn sample(size: &Size, stepped: Option<u32>) -> i64 {
    let value = size.evaluate(&|atom| match atom {
        Atom::Axis { index, .. } => Some((Some(*index) == stepped).into()),
        Atom::Checked { .. } => Some(0),
        _ => Some(TYPICAL_SIZE),
    });
    value.unwrap_or(i64::MAX)
}

/// A typical value of a size.
pub(crate) fn typical(size: &Size) -> i64 {
    sample(size, None)
}

/// How far an index typically moves with the first step along an axis.
pub(crate) fn typical_stride(index: &Size, axis: usize) -> u64 {
    sample(index, Some(axis as u32)).abs_diff(sample(index, None))
}

/// The axis and the divisor of each division or remainder of a bare position in `size`.
pub(crate) fn divided_axes(size: &Size) -> Vec<(usize, Size)> {
    let mut found = Vec::new();
    size.visit(&mut |atom| {
        if let Atom::Div(position, divisor) | Atom::Mod(position, divisor) = atom
            && let Some(Atom::Axis { index, .. }) = position.as_atom()
        {
            found.push((*index as usize, divisor.clone()));
        }
    });
    found
}

/// Whether a value only repeats itself along these axes, as a broadcast does.
pub(crate) fn is_steady(graph: &Graph, value: Value, axes: &[usize]) -> bool {
    let (_, coords) = pull_to_base(graph, value, positions(graph.shape(value)));
    !coords.iter().any(|coord| axes.iter().any(|&axis| coord.uses_axis(axis as u32)))
}
