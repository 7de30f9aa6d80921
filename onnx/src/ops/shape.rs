//! Operators that read a shape, or rearrange a tensor without losing elements.

use tenfuse_ops::measure_all;
use tenfuse_ops::{Repeated, repeat};

use super::prelude::*;
use crate::fold::{Entry, whole};

pub fn shape(b: &mut Builder, n: &mut Call) -> Result {
    let shape = b.shape(n.operand(0)?);
    let rank = shape.len() as i64;
    let clamped = |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let start = clamped(n.int("start")?.unwrap_or(0));
    let end = clamped(n.int("end")?.unwrap_or(rank));
    let sizes = shape[start..end.max(start)].to_vec();
    n.folder().note_extents(&sizes);
    b.add(Op::Sizes(sizes), &[])
}

pub fn reshape(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let (from, entries) = (b.shape(x).to_vec(), n.entries(b, 1)?);
    let copies = !n.flag("allowzero", false)?;
    let known = entries.iter().map(|entry| match entry {
        Entry::Known(ratio) => whole(ratio).map(Some),
        Entry::Data(_) => Ok(None),
    });
    let mut known: Vec<Option<Size>> = known.collect::<Result<_>>()?;
    if copies {
        for (axis, entry) in known.iter_mut().enumerate() {
            let Some(size) = entry else { continue };
            match (size.as_const(), from.get(axis)) {
                (Some(0), Some(copied)) => *size = copied.clone(),
                (Some(0), None) => bail!(Model, "{} has no axis {axis} to copy", b[x].ty),
                (Some(_), _) => {}
                (None, Some(copied)) if copied == size => {}
                // Taking the size as it stands is right unless it is 0 and the copy would not be.
                (None, copied) => {
                    let stands =
                        Condition::at_most(copied.unwrap_or(&Size::ONE).minimum(1), &*size);
                    let complaint = "a computed size of 0 would copy the size of an unrelated axis";
                    if n.folder().presume(b, stands, complaint)? != Some(true) {
                        *entry = None;
                    }
                }
            }
        }
    } else {
        for entry in &mut known {
            let Some(size) = entry.as_ref().filter(|size| size.as_const().is_none()) else {
                continue;
            };
            let stands = Condition::at_most(0, size);
            if n.folder().presume(b, stands, "a size is negative")? != Some(true) {
                *entry = None;
            }
        }
    }
    let to = with_measured(b, x, &entries, known, copies)?;
    b.reshape(x, &ops::view::completed(&to, &b[x].ty.count())?)
}

/// Fills in the entries of a new shape that depend on data, any of which may be 0 or -1.
fn with_measured(
    b: &mut Builder,
    x: Value,
    entries: &[Entry],
    known: Vec<Option<Size>>,
    copies: bool,
) -> Result<Vec<Size>> {
    let mut data = Vec::new();
    for (axis, entry) in entries.iter().enumerate().filter(|&(axis, _)| known[axis].is_none()) {
        let mut size = entry.integer(b)?;
        if copies {
            // With no axis to copy, a 0 becomes a size that is refused.
            let copied = b.shape(x).get(axis).cloned().unwrap_or((-2).into());
            let (given, copied) = (b.cast(size, DType::Bool)?, b.size_value(&copied, DType::I64)?);
            size = b.select(given, size, copied)?;
        }
        data.push(size);
    }
    if !known.contains(&Some((-1).into())) {
        let (rest, count) = (known.iter().flatten().product(), b[x].ty.count());
        ops::view::completed_values(b, &mut data, &rest, &count)?;
    }
    let mut measured = measure_all(b, &data)?.into_iter();
    Ok(known.into_iter().filter_map(|size| size.or_else(|| measured.next())).collect())
}

pub fn flatten(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let (axis, rank) = (n.int("axis")?.unwrap_or(1), rank(b, x));
    let axis = if axis == rank as i64 { rank } else { ops::axis(axis, rank)? };
    let (outer, inner) = b.shape(x).split_at(axis);
    let shape = [outer.iter().product(), inner.iter().product()];
    b.reshape(x, &shape)
}

pub fn squeeze(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let shape = b.shape(x).to_vec();
    let axes = match n.moved_integers(b, "axes", 13, 1)? {
        Some(axes) if !axes.is_empty() || n.opset >= 13 => call::set_of_axes(&axes, shape.len())?,
        _ => {
            let mut axes = Vec::new();
            for (axis, size) in shape.iter().enumerate() {
                let stays = Condition::equal(size.less(2) - size.less(1), 0);
                let complaint = "a squeeze without axes would change rank for a variable size of 1";
                axes.extend((!n.folder().presume_rank(b, stays, complaint)?).then_some(axis));
            }
            axes
        }
    };
    ops::view::squeeze(b, x, &axes)
}

pub fn unsqueeze(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let axes = required("axes", n.moved_integers(b, "axes", 13, 1)?)?;
    let mut shape = b.shape(x).to_vec();
    let mut axes = ops::axes(&axes, shape.len() + axes.len())?;
    axes.sort_unstable();
    axes.into_iter().for_each(|axis| shape.insert(axis, Size::ONE));
    b.reshape(x, &shape)
}

pub fn transpose(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let order = match n.ints("perm")? {
        Some(order) => ops::axes(&order, rank(b, x))?,
        None => (0..rank(b, x)).rev().collect(),
    };
    b.permute(x, &order)
}

pub fn expand(b: &mut Builder, n: &mut Call) -> Result {
    let usual = rank(b, n.operand(0)?);
    n.presume_len(b, 1, usual)?;
    let x = n.operand(0)?;
    let (from, to) = (b.shape(x).to_vec(), n.sizes(b, 1)?);
    let shape = b.broadcast_shapes(&from, &to)?;
    b.broadcast_to(x, &shape)
}

pub fn tile(b: &mut Builder, n: &mut Call) -> Result {
    let (x, repeats) = (n.operand(0)?, n.sizes(b, 1)?);
    ensure!(repeats.len() == rank(b, x), Model, "cannot tile {} by {repeats:?}", b[x].ty);
    repeat(b, x, &repeats, Repeated::Whole)
}

/// DepthToSpace and SpaceToDepth.
pub fn blocks(
    b: &mut Builder,
    n: &mut Call,
    rearrange: fn(&mut Builder, Value, &Size, bool) -> Result,
) -> Result {
    let side = n.required_count("blocksize")?.into();
    rearrange(b, n.operand(0)?, &side, n.choice("mode", &[("DCR", false), ("CRD", true)])?)
}
