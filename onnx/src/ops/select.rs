//! Operators that keep some of their data, so that the size of the result depends on it.

use tenfuse_ir::BinaryOp::{Add, And, Div, Max, Min, Or, Sub};
use tenfuse_ir::graph::{Control, Lookup, Span};
use tenfuse_ir::spell::{coordinates, positions_where};
use tenfuse_ir::{
    Builder, CompareOp, DType, Op, ReduceOp, Result, Scalar, Size, TensorType, Value, ensure,
};

use super::{rank, single};
use crate::call::{self, Call};
use crate::item::zeros;

fn flat(b: &mut Builder, x: Value) -> Result<Value> {
    b.reshape(x, &[b[x].ty.count()])
}

pub(super) fn non_zero(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let (positions, shape) = (positions_where(b, x)?, b.shape(x).to_vec());
    if shape.is_empty() {
        return zeros(b, DType::I64, &[Size::ZERO, b.shape(positions)[0].clone()]);
    }
    let rows = coordinates(b, positions, &shape, 1)?;
    b.concat(&rows, 0)
}

/// The operand and the axis to select along, which without the attribute is all of it.
fn along_axis(b: &mut Builder, n: &mut Call) -> Result<(Value, usize)> {
    let x = n.operand(0)?;
    match n.int("axis")? {
        Some(axis) => Ok((x, call::axis(axis, rank(b, x))?)),
        None => Ok((flat(b, x)?, 0)),
    }
}

pub(super) fn compress(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let ((x, axis), condition) = (along_axis(b, n)?, n.operand(1)?);
    ensure!(rank(b, condition) == 1, Model, "the condition is {}, not a vector", b[condition].ty);
    let positions = positions_where(b, condition)?;
    b.take(x, positions, axis)
}

pub(super) fn suppress(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [boxes, scores] = n.operands()?;
    let mut shape = b.shape(scores).to_vec();
    ensure!(shape.len() == 3, Model, "the scores are {}, which has not 3 axes", b[scores].ty);
    let boxes = b.conform(
        boxes,
        &[shape[0].clone(), shape[2].clone(), 4.into()],
        "the boxes do not match the scores",
    )?;
    let (mut one, mut other) =
        (b.slice(boxes, 2, Span::new(0, 2))?, b.slice(boxes, 2, Span::new(2, 2))?);
    if n.flag("center_point_box", false)? {
        let half = b.binary_with(Div, other, 2.0)?;
        (one, other) = (b.binary(Sub, one, half)?, b.binary(Add, one, half)?);
    }
    let corners = [b.binary(Min, one, other)?, b.binary(Max, one, other)?];
    let mut operands = vec![b.concat(&corners, 2)?, scores];
    for (index, dtype, default) in
        [(2, DType::I64, 0.0), (3, DType::F32, 0.0), (4, DType::F32, f64::NEG_INFINITY)]
    {
        let limit = n.optional(index).unwrap_or_else(|| b.scalar(Scalar::from_f64(dtype, default)));
        operands.push(single(b, limit)?);
    }
    let mut kept = b.add(Op::Suppress, &operands)?;
    // Nothing is listed beyond the limit, so the rest need not be written or searched.
    let most = b.splat(operands[2]).and_then(Scalar::to_int).and_then(|x| i32::try_from(x).ok());
    if let Some(most) = most {
        shape[2] = shape[2].minimum(i64::from(most.max(1)));
        kept = b.slice(kept, 2, Span::new(0, shape[2].clone()))?;
    }
    let is_kept = b.binary_with(Add, kept, 1.0)?;
    let (positions, kept) = (positions_where(b, is_kept)?, flat(b, kept)?);
    let (mut columns, chosen) =
        (coordinates(b, positions, &shape, 0)?, b.take(kept, positions, 0)?);
    columns[2] = b.along(chosen, 0, 2)?;
    b.concat(&columns, 1)
}

fn argsort(b: &mut Builder, x: Value) -> Result<Value> {
    b.add(Op::Argsort { axis: 0, descending: false }, &[x])
}

/// The stable order of a matrix's rows, as in a dictionary: a sort by each column from the last.
fn row_order(b: &mut Builder, n: &mut Call, rows: Value) -> Result<Value> {
    let (len, width) = (b.shape(rows)[0].clone(), b.shape(rows)[1].clone());
    if width == 1 {
        let column = flat(b, rows)?;
        return argsort(b, column);
    }
    let mut f = Builder::new();
    f.set_origin(b.origin().clone());
    let left = f.input("left", TensorType::new::<Size>(DType::I64, []), None)?;
    let order = f.input("order", TensorType::new(DType::I64, ["len"]), None)?;
    let matrix = f.input("rows", TensorType::new(b.dtype(rows), ["len", "width"]), None)?;
    let (next, zero) = (f.binary_with(Sub, left, 1.0)?, f.number(left, 0.0));
    let column = f.take(matrix, next, 1)?;
    let keys = f.take(column, order, 0)?;
    let moves = argsort(&mut f, keys)?;
    let outputs = [
        ("more", f.compare(CompareOp::Lt, zero, next)?),
        ("left", next),
        ("order", f.take(order, moves, 0)?),
    ];
    outputs.into_iter().try_for_each(|(name, value)| f.output(name, value))?;
    let body = n.function_name("sort");
    b.define(&body, f.finish()?)?;

    let (any, left) = (b.size_value(&width, DType::Bool)?, b.size_value(&width, DType::I64)?);
    let order = b.add(Op::Iota(len), &[])?;
    let types = vec![b[left].ty.clone(), b[order].ty.clone()];
    Ok(b.control(Control::Loop { body, carried: 2 }, &[any, left, order, rows], types)?[1])
}

pub(super) fn unique(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (x, axis) = along_axis(b, n)?;
    let mut axes: Vec<usize> = (0..rank(b, x)).collect();
    axes[..=axis].rotate_right(1);
    let turned = b.permute(x, &axes)?;
    let (len, width) = (b.shape(turned)[0].clone(), b.shape(turned)[1..].iter().product());
    let rows = b.reshape(turned, &[len.clone(), width])?;
    let order = row_order(b, n, rows)?;

    // A run of equal rows starts where a sorted row differs from the one before. NaN equals NaN.
    let positions = b.add(Op::Iota(len.clone()), &[])?;
    let before = b.binary_with(Sub, positions, 1.0)?;
    let before = b.take(order, before, 0)?;
    let (own, previous) = (b.take(rows, order, 0)?, b.take(rows, before, 0)?);
    let numbers =
        [b.compare(CompareOp::Eq, own, own)?, b.compare(CompareOp::Eq, previous, previous)?];
    let (unequal, any_number) =
        (b.compare(CompareOp::Ne, own, previous)?, b.binary(Or, numbers[0], numbers[1])?);
    let differs = b.binary(And, unequal, any_number)?;
    let differs = b.reduce(ReduceOp::Max, differs, &[1])?;
    let (differs, zero) = (flat(b, differs)?, b.number(positions, 0.0));
    let is_first = b.compare(CompareOp::Eq, positions, zero)?;
    let opens = b.binary(Or, differs, is_first)?;
    let starts = positions_where(b, opens)?;

    let opens = b.cast(opens, DType::I64)?;
    let runs = b.add(Op::Scan(ReduceOp::Sum, 0), &[opens])?;
    let runs = b.binary_with(Sub, runs, 1.0)?;
    let mut inverse = b.add(Op::Scatter(vec![Lookup::Indexed], None), &[runs, runs, order])?;
    let (end, count) = (b.add(Op::Sizes(vec![len]), &[])?, b.shape(starts)[0].clone());
    let bounds = b.concat(&[starts, end], 0)?;
    let ends = b.slice(bounds, 0, Span::new(1, count))?;
    let (mut firsts, mut counts) = (b.take(order, starts, 0)?, b.binary(Sub, ends, starts)?);
    if !n.flag("sorted", true)? {
        let by_appearance = argsort(b, firsts)?;
        let renumbered = argsort(b, by_appearance)?;
        (firsts, counts) = (b.take(firsts, by_appearance, 0)?, b.take(counts, by_appearance, 0)?);
        inverse = b.take(renumbered, inverse, 0)?;
    }
    [firsts, inverse, counts].into_iter().zip(1..).for_each(|(value, index)| n.give(index, value));
    b.take(x, firsts, axis)
}
