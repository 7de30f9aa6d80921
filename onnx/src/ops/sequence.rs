//! Sequences and optionals, and the table of operators that take or give more than tensors.

use tenfuse_ops::ragged::Packed;

use super::prelude::*;
use super::quantize::quantize;
use super::slice::joined;
use crate::fold::{Folder, SMALL};
use crate::item::{Item, Sequence, truth};

/// A split into more parts than this is packed, even if their number is known.
const MOST_LISTED: usize = 1024;

/// As [`Import`](crate::call::Import), for an operator that takes or gives more than tensors.
pub(crate) type ItemImporter = fn(&mut Builder, &mut Call) -> Result<Item>;

pub(crate) fn find(operator: &str) -> Option<ItemImporter> {
    Some(match operator {
        "ConcatFromSequence" => join,
        "Constant" => super::create::constant,
        "Identity" => |_, n| n.item(0),
        "Optional" => optional,
        "OptionalGetElement" => element,
        "OptionalHasElement" => |b, n| {
            Ok(Item::Tensor(match n.optional_item(0) {
                Some(Item::Optional(present, _)) => present,
                other => truth(b, other.is_some()),
            }))
        },
        "QuantizeLinear" | "com.microsoft.QuantizeLinear" => quantize,
        "SequenceAt" => at,
        "SequenceConstruct" => |b, n| {
            let values = n.variadic()?;
            let dtype = b.dtype(values[0]);
            let fits = values.iter().all(|&x| b.dtype(x) == dtype);
            ensure!(fits, Model, "the tensors differ in type");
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
    required_element(b, n.folder(), present, inner)
}

/// What an optional holds. A call in which it holds nothing fails.
pub(crate) fn required_element(
    b: &mut Builder,
    folder: &mut Folder,
    present: Value,
    inner: Option<Box<Item>>,
) -> Result<Item> {
    let present = b.cast(present, DType::I64)?;
    let present = folder.sizes(b, present)?.remove(0);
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

fn at(b: &mut Builder, n: &mut Call) -> Result<Item> {
    let (sequence, _) = (sequence(n)?, n.operand(1)?);
    let len = sequence.len(b);
    let position = position(b, n, 1, &len, &(&len - 1))?;
    if let (Sequence::Listed(_, values), Some(position)) = (&sequence, position.as_usize()) {
        return Ok(Item::Tensor(values[position]));
    }
    sequence.packed(b)?.at(b, &position).map(Item::from)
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
    let (old, new) = (sequence.packed(b)?, Packed::of(b, sequence.dtype(b), &with)?);
    old.splice(b, [start, end], &new).map(Sequence::Packed)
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

fn split(b: &mut Builder, n: &mut Call) -> Result<Sequence> {
    let (x, given) = (n.operand(0)?, n.optional(1));
    let (axis, shape) = (n.axis(0, rank(b, x))?, b.shape(x).to_vec());
    let drops = !n.flag("keepdims", true)? && given.is_none();
    let is_long = |x: &Value| b[*x].ty.count().as_usize().is_none_or(|count| count > SMALL);
    if let Some(lens) = given.filter(is_long) {
        return Packed::split(b, x, axis, lens).map(Sequence::Packed);
    }
    let mut lens = given.map_or(Ok(vec![Size::ONE]), |_| n.sizes(b, 1))?;
    if given.is_none_or(|given| rank(b, given) == 0) {
        let chunk = lens.remove(0);
        b.require(Condition::at_most(1, &chunk), "the parts are empty")?;
        let count = shape[axis].ceil_div(&chunk);
        let Some(count) = count.as_usize().filter(|&count| count <= MOST_LISTED) else {
            return Packed::split_evenly(b, x, axis, &chunk, drops).map(Sequence::Packed);
        };
        lens = (0..count).map(|part| chunk.minimum(&shape[axis] - &chunk * part)).collect();
    }
    let parts = ops::view::split(b, x, axis, &lens)?.into_iter();
    let parts = parts.map(|part| if drops { without_axes(b, part, &[axis]) } else { Ok(part) });
    let parts = parts.collect::<Result<_>>()?;
    Ok(Sequence::Listed(b.dtype(x), parts))
}

fn join(b: &mut Builder, n: &mut Call) -> Result<Item> {
    let sequence = sequence(n)?;
    let (axis, stacks, count) =
        (required("axis", n.int("axis")?)?, n.flag("new_axis", false)?, sequence.len(b));
    b.require(Condition::at_most(1, &count), "the sequence is empty")?;
    match sequence {
        Sequence::Packed(packed) => packed.join(b, axis, stacks).map(Item::from),
        Sequence::Listed(_, parts) => {
            let axis = ops::axis(axis, rank(b, parts[0]) + usize::from(stacks))?;
            if stacks { stack(b, &parts, axis) } else { joined(b, n, &parts, axis) }
                .map(Item::Tensor)
        }
    }
}
