//! Sequences and optionals, and the table of operators that take or give more than tensors.

use tenfuse_ir::BinaryOp::{Add, Div, Min, Mul, Sub};
use tenfuse_ir::graph::{Lookup, Span};
use tenfuse_ir::{
    Builder, CompareOp, Condition, DType, Op, ReduceOp, Result, Size, Value, bail, ensure, error,
};

use super::shape::without_axes;
use super::{rank, single, with_size};
use crate::call::{self, Call, required};
use crate::fold::{SMALL, measure_all};
use crate::item::{Item, Packed, Sequence, common_rank, truth, zeros};
use crate::tensor;

/// A split into more parts than this is packed, even if their number is known.
const MOST_LISTED: usize = 1024;

/// As [`super::Importer`], for an operator that takes or gives more than tensors.
pub(crate) type ItemImporter = fn(&mut Builder, &mut Call) -> Result<Item>;

pub(crate) fn find(operator: &str) -> Option<ItemImporter> {
    Some(match operator {
        "ConcatFromSequence" => |b, n| join(b, n).map(Item::Tensor),
        "Identity" => |_, n| n.item(0),
        "Optional" => optional,
        "OptionalGetElement" => element,
        "OptionalHasElement" => |b, n| {
            Ok(Item::Tensor(match n.optional_item(0) {
                Some(Item::Optional(present, _)) => present,
                other => truth(b, other.is_some()),
            }))
        },
        "QuantizeLinear" | "com.microsoft.QuantizeLinear" => super::quantize::quantize,
        "SequenceAt" => |b, n| at(b, n).map(Item::Tensor),
        "SequenceConstruct" => |b, n| {
            let values = n.variadic()?;
            let dtype = b.dtype(values[0]);
            ensure!(
                values.iter().all(|&x| b.dtype(x) == dtype),
                Model,
                "the tensors differ in type"
            );
            Ok(Item::Sequence(Sequence::Listed(dtype, values)))
        },
        "SequenceEmpty" => |_, n| {
            let dtype = n.int("dtype")?.map_or(Ok(DType::F32), tensor::dtype)?;
            Ok(Item::Sequence(Sequence::Listed(dtype, Vec::new())))
        },
        "SequenceErase" => |b, n| erase(b, n).map(Item::Sequence),
        "SequenceInsert" => |b, n| insert(b, n).map(Item::Sequence),
        "SequenceLength" => |b, n| {
            let len = sequence(n)?.len(b);
            b.size_value(&len, DType::I64).map(Item::Tensor)
        },
        "SplitToSequence" => |b, n| split(b, n).map(Item::Sequence),
        _ => return None,
    })
}

fn optional(b: &mut Builder, n: &mut Call) -> Result<Item> {
    // An empty optional takes its type from whatever it meets.
    n.ignore_type("type")?;
    let inner = n.optional_item(0).map(Box::new);
    let is_nested = matches!(inner.as_deref(), Some(Item::Optional(..)));
    ensure!(!is_nested, Model, "an optional cannot hold another");
    Ok(Item::Optional(truth(b, inner.is_some()), inner))
}

fn element(b: &mut Builder, n: &mut Call) -> Result<Item> {
    let Item::Optional(present, inner) = n.item(0)? else { return n.item(0) };
    let present = b.cast(present, DType::I64)?;
    let present = n.folder().sizes(b, present)?.remove(0);
    b.require(Condition::equal(present, 1), "the optional is empty")?;
    inner.map(|item| *item).ok_or_else(|| error!(Model, "the optional is always empty"))
}

fn sequence(n: &mut Call) -> Result<Sequence> {
    match n.item(0)? {
        Item::Sequence(sequence) => Ok(sequence),
        _ => bail!(Model, "operand 0 is not a sequence"),
    }
}

/// The position that an operand gives, from either end, or else `last`, which it may not exceed.
fn position(b: &mut Builder, n: &mut Call, index: usize, len: &Size, last: &Size) -> Result<Size> {
    let position = match n.optional(index) {
        None => last.clone(),
        Some(given) => {
            let given = single(b, given)?;
            let given = n.folder().signed_sizes(b, given)?.remove(0);
            &given + len * given.less(0)
        }
    };
    for condition in [Condition::at_most(0, &position), Condition::at_most(&position, last)] {
        b.require(condition, "the position is outside the sequence")?;
    }
    Ok(position)
}

/// How many elements the first `position` tensors have.
fn offset(b: &mut Builder, packed: &Packed, position: &Size) -> Result<Size> {
    if *position == b.shape(packed.counts)[0] {
        return Ok(b.shape(packed.data)[0].clone());
    }
    let before = b.slice(packed.counts, 0, Span::new(0, position))?;
    let total = b.reduce(ReduceOp::Sum, before, &[0])?;
    Ok(b.measure(total)?.remove(0))
}

fn known_rank(packed: &Packed) -> Result<usize> {
    packed.rank.ok_or_else(|| error!(Model, "the sequence is always empty"))
}

fn at(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let (sequence, _) = (sequence(n)?, n.operand(1)?);
    let len = sequence.len(b);
    let position = position(b, n, 1, &len, &(&len - 1))?;
    if let (Sequence::Listed(_, values), Some(position)) = (&sequence, position.as_usize()) {
        return Ok(values[position]);
    }
    let packed = sequence.packed(b)?;
    let rank = known_rank(&packed)?;
    let shape = b.slice(packed.shapes, 0, Span::new(&position * rank, rank))?;
    let (shape, start) = (b.measure(shape)?, offset(b, &packed, &position)?);
    let flat = b.slice(packed.data, 0, Span::new(start, shape.iter().product::<Size>()))?;
    b.reshape(flat, &shape)
}

/// Replaces the tensors from `start` up to `end` by those of `with`.
fn splice(
    b: &mut Builder,
    mut sequence: Sequence,
    [start, end]: [Size; 2],
    with: Vec<Value>,
) -> Result<Sequence> {
    if let (Sequence::Listed(_, values), Some(start), Some(end)) =
        (&mut sequence, start.as_usize(), end.as_usize())
    {
        values.splice(start..end, with);
        return Ok(sequence);
    }
    let (old, new) = (sequence.packed(b)?, Sequence::Listed(sequence.dtype(b), with).packed(b)?);
    let rank = common_rank(old.rank, new.rank)?;
    let first = offset(b, &old, &start)?;
    let last = if start == end { first.clone() } else { offset(b, &old, &end)? };
    // Said so, an append leaves the old elements where they are.
    let appends = start == b.shape(old.counts)[0];
    let mut replace = |old: Value, new: Value, [start, end]: [Size; 2]| {
        if appends {
            return b.concat(&[old, new], 0);
        }
        let rest = &b.shape(old)[0] - &end;
        let parts =
            [b.slice(old, 0, Span::new(0, start))?, new, b.slice(old, 0, Span::new(end, rest))?];
        b.concat(&parts, 0)
    };
    Ok(Sequence::Packed(Packed {
        data: replace(old.data, new.data, [first, last])?,
        shapes: replace(old.shapes, new.shapes, [&start, &end].map(|at| at * rank.unwrap_or(0)))?,
        counts: replace(old.counts, new.counts, [start, end])?,
        rank,
    }))
}

fn insert(b: &mut Builder, n: &mut Call) -> Result<Sequence> {
    let (sequence, x) = (sequence(n)?, n.operand(1)?);
    let (len, dtype) = (sequence.len(b), sequence.dtype(b));
    ensure!(b.dtype(x) == dtype, Model, "a sequence of {dtype} cannot hold {}", b[x].ty);
    let position = position(b, n, 2, &len, &len)?;
    splice(b, sequence, [position.clone(), position], vec![x])
}

fn erase(b: &mut Builder, n: &mut Call) -> Result<Sequence> {
    let sequence = sequence(n)?;
    let len = sequence.len(b);
    let position = position(b, n, 1, &len, &(&len - 1))?;
    splice(b, sequence, [position.clone(), position + 1], Vec::new())
}

/// Where each element of a tensor lies when it is cut along an axis and the parts are packed.
/// `starts` and `lens` describe the part that each position along the axis is in.
fn packed_places(
    b: &mut Builder,
    shape: &[Size],
    axis: usize,
    starts: Value,
    lens: Value,
) -> Result<Value> {
    let (outer, inner): (Size, Size) =
        (shape[..axis].iter().product(), shape[axis + 1..].iter().product());
    let grouped = [outer.clone(), shape[axis].clone(), inner.clone()];
    let [row, position, column] = [0, 1, 2].map(|axis| b.positions(&grouped, axis));
    let (starts, lens) = (b.along(starts, 1, 3)?, b.along(lens, 1, 3)?);
    let (earlier_parts, earlier_rows) =
        (with_size(b, Mul, starts, &outer)?, b.binary(Mul, row?, lens)?);
    let within = b.binary(Sub, position?, starts)?;
    let slices = b.binary(Add, earlier_parts, earlier_rows)?;
    let slices = b.binary(Add, slices, within)?;
    let first = with_size(b, Mul, slices, &inner)?;
    let places = b.binary(Add, first, column?)?;
    b.reshape(places, shape)
}

fn split(b: &mut Builder, n: &mut Call) -> Result<Sequence> {
    let (x, given) = (n.operand(0)?, n.optional(1));
    let (axis, shape) = (n.axis(0, rank(b, x))?, b.shape(x).to_vec());
    let dropped = if n.flag("keepdims", true)? || given.is_some() { vec![] } else { vec![axis] };
    let is_long = |x: &Value| b[*x].ty.count().as_usize().is_none_or(|count| count > SMALL);
    if let Some(lens) = given.filter(is_long) {
        return split_by_list(b, x, axis, lens).map(Sequence::Packed);
    }
    let mut lens = given.map_or(Ok(vec![Size::ONE]), |_| n.sizes(b, 1))?;
    if given.is_none_or(|given| rank(b, given) == 0) {
        let chunk = lens.remove(0);
        b.require(Condition::at_most(1, &chunk), "the parts are empty")?;
        let count = shape[axis].ceil_div(&chunk);
        let Some(count) = count.as_usize().filter(|&count| count <= MOST_LISTED) else {
            return split_evenly(b, x, axis, &chunk, &dropped).map(Sequence::Packed);
        };
        lens = (0..count).map(|part| chunk.minimum(&shape[axis] - &chunk * part)).collect();
    }
    b.require(
        Condition::equal(lens.iter().sum::<Size>(), &shape[axis]),
        "the parts do not add up to the axis",
    )?;
    let (mut start, mut parts) = (Size::ZERO, Vec::new());
    for len in lens {
        let part = b.slice(x, axis, Span::new(&start, &len))?;
        parts.push(without_axes(b, part, &dropped)?);
        start = start + len;
    }
    Ok(Sequence::Listed(b.dtype(x), parts))
}

fn split_evenly(
    b: &mut Builder,
    x: Value,
    axis: usize,
    chunk: &Size,
    dropped: &[usize],
) -> Result<Packed> {
    let shape = b.shape(x).to_vec();
    let part = b.add(Op::Iota(shape[axis].ceil_div(chunk)), &[])?;
    let (starts, size) = (with_size(b, Mul, part, chunk)?, b.size_value(&shape[axis], DType::I64)?);
    let left = b.binary(Sub, size, starts)?;
    let lens = with_size(b, Min, left, chunk)?;
    let positions = b.add(Op::Iota(shape[axis].clone()), &[])?;
    let owners = with_size(b, Div, positions, chunk)?;
    pack_parts(b, x, axis, [starts, lens, owners], dropped)
}

/// Splits by a vector of lengths that is itself of any length.
fn split_by_list(b: &mut Builder, x: Value, axis: usize, lens: Value) -> Result<Packed> {
    ensure!(rank(b, lens) == 1, Model, "{} is not a list of lengths", b[lens].ty);
    let (size, lens) = (b.shape(x)[axis].clone(), b.cast(lens, DType::I64)?);
    let least = b.reduce(ReduceOp::Min, lens, &[0])?;
    let checks = [b.reduce(ReduceOp::Sum, lens, &[0])?, b.binary_with(Min, least, 0.0)?];
    // Measuring the least length refuses a negative one.
    let total = measure_all(b, &checks)?.remove(0);
    b.require(Condition::equal(total, &size), "the parts do not add up to the axis")?;
    let ends = b.add(Op::Scan(ReduceOp::Sum, 0), &[lens])?;
    // A position is in the part whose number is how many have ended by then.
    let (none, each) = (zeros(b, DType::I64, &[&size + 1])?, b.shape(lens).to_vec());
    let ones = b.full(&each, tenfuse_ir::Scalar::from_int(DType::I64, 1))?;
    let ended =
        b.add(Op::Scatter(vec![Lookup::Indexed], Some(ReduceOp::Sum)), &[none, ones, ends])?;
    let owners = b.add(Op::Scan(ReduceOp::Sum, 0), &[ended])?;
    let (starts, owners) = (b.binary(Sub, ends, lens)?, b.slice(owners, 0, Span::new(0, size))?);
    pack_parts(b, x, axis, [starts, lens, owners], &[])
}

/// Packs the parts of an axis, given their starts and lengths and the part that owns each position.
fn pack_parts(
    b: &mut Builder,
    x: Value,
    axis: usize,
    [starts, lens, owners]: [Value; 3],
    dropped: &[usize],
) -> Result<Packed> {
    let (shape, total, count) = (b.shape(x).to_vec(), b[x].ty.count(), b[lens].ty.count());
    let (own_starts, own_lens) = (b.take(starts, owners, 0)?, b.take(lens, owners, 0)?);
    let (places, empty) =
        (packed_places(b, &shape, axis, own_starts, own_lens)?, zeros(b, b.dtype(x), &[total])?);
    let data = b.add(Op::Scatter(vec![Lookup::Indexed], None), &[empty, x, places])?;

    let (whole, axes) =
        (b.add(Op::Sizes(shape.clone()), &[])?, b.add(Op::Iota(shape.len().into()), &[])?);
    let (cut, column) = (b.size_value(&axis.into(), DType::I64)?, b.along(lens, 0, 2)?);
    let is_cut = b.compare(CompareOp::Eq, axes, cut)?;
    let mut shapes = b.select(is_cut, column, whole)?;
    let counts = b.reduce(ReduceOp::Prod, shapes, &[1])?;
    let kept: Vec<Size> =
        (0..shape.len()).filter(|axis| !dropped.contains(axis)).map(Size::from).collect();
    let (rank, kept) = (kept.len(), b.add(Op::Sizes(kept), &[])?);
    shapes = b.take(shapes, kept, 1)?;
    Ok(Packed {
        data,
        shapes: b.reshape(shapes, &[&count * rank])?,
        counts: b.reshape(counts, &[count])?,
        rank: Some(rank),
    })
}

fn join(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let sequence = sequence(n)?;
    let (axis, stacks, count) =
        (required("axis", n.int("axis")?)?, n.flag("new_axis", false)?, sequence.len(b));
    b.require(Condition::at_most(1, &count), "the sequence is empty")?;
    let packed = match sequence {
        Sequence::Packed(packed) => packed,
        Sequence::Listed(_, mut parts) => {
            let axis = call::axis(axis, rank(b, parts[0]) + usize::from(stacks))?;
            for part in parts.iter_mut().filter(|_| stacks) {
                let mut shape = b.shape(*part).to_vec();
                shape.insert(axis.min(shape.len()), Size::ONE);
                *part = b.reshape(*part, &shape)?;
            }
            return b.concat(&parts, axis);
        }
    };
    let rank = known_rank(&packed)?;
    let axis = call::axis(axis, rank + usize::from(stacks))?;
    let mut shapes = b.reshape(packed.shapes, &[count.clone(), rank.into()])?;
    if stacks {
        let one = b.number(shapes, 1.0);
        let ones = b.broadcast_to(one, &[count.clone(), Size::ONE])?;
        let parts = [
            b.slice(shapes, 1, Span::new(0, axis))?,
            ones,
            b.slice(shapes, 1, Span::new(axis, rank - axis))?,
        ];
        shapes = b.concat(&parts, 1)?;
    }
    let summary =
        [ReduceOp::Min, ReduceOp::Max, ReduceOp::Sum].map(|op| b.reduce(op, shapes, &[0]));
    let summary = b.concat(&summary.into_iter().collect::<Result<Vec<_>>>()?, 0)?;
    let summary = b.measure(summary)?;
    let [least, most, total] =
        [0, 1, 2].map(|row| summary.chunks(summary.len() / 3).nth(row).unwrap_or_default());
    let mut shape = most.to_vec();
    shape[axis] = total[axis].clone();
    for other in (0..shape.len()).filter(|&other| other != axis) {
        b.require(
            Condition::equal(&least[other], &most[other]),
            "the tensors to join differ in size",
        )?;
    }
    if axis == 0 {
        return b.reshape(packed.data, &shape);
    }
    let lens = b.slice(shapes, 1, Span::new(axis, 1))?;
    let lens = b.reshape(lens, &[count])?;
    let ends = b.add(Op::Scan(ReduceOp::Sum, 0), &[lens])?;
    let starts = b.binary(Sub, ends, lens)?;
    let owners = owners(b, ends, &shape[axis])?;
    let (starts, lens) = (b.take(starts, owners, 0)?, b.take(lens, owners, 0)?);
    let places = packed_places(b, &shape, axis, starts, lens)?;
    b.take(packed.data, places, 0)
}

/// The part that each of `len` positions is in, given where the parts end.
fn owners(b: &mut Builder, ends: Value, len: &Size) -> Result<Value> {
    let (none, one, parts) =
        (zeros(b, DType::I64, &[len + 1])?, b.number(ends, 1.0), b.shape(ends).to_vec());
    let ones = b.broadcast_to(one, &parts)?;
    let ending =
        b.add(Op::Scatter(vec![Lookup::Indexed], Some(ReduceOp::Sum)), &[none, ones, ends])?;
    let ended = b.add(Op::Scan(ReduceOp::Sum, 0), &[ending])?;
    b.slice(ended, 0, Span::new(0, len))
}
