//! Joining, repeating, reordering and padding.

use tenfuse_ops::pad::{Mode, pad_from_within, pad_or_crop};
use tenfuse_ops::{Repeated, repeat, view};

use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "cat" | "concat" | "concatenate" => |b, n| {
            let mut parts = tensors(b, n)?;
            // An empty vector may stand among tensors of any rank.
            let first = parts[0];
            parts.retain(|&part| b.shape(part) != [Size::ZERO]);
            let Some(&like) = parts.first() else { return Ok(first) };
            b.concat(&parts, n.axis("dim", 0, rank(b, like))?)
        },
        "stack" => |b, n| {
            let parts = tensors(b, n)?;
            ops::stack(b, &parts, n.axis("dim", 0, rank(b, parts[0]) + 1)?)
        },
        "broadcast_tensors" | "meshgrid" => grid,
        "repeat" | "tile" => |b, n| {
            let (x, mut factors) = (n.x()?, n.sizes(b, 1)?);
            let ones = |count: usize, have: usize| vec![Size::ONE; count.saturating_sub(have)];
            factors.splice(..0, ones(rank(b, x), factors.len()));
            let x = b.reshape(x, &[&ones(factors.len(), rank(b, x)), b.shape(x)].concat())?;
            repeat(b, x, &factors, Repeated::Whole)
        },
        "repeat_interleave" => repeat_interleave,
        "flip" => |b, n| {
            let x = n.with_axes(b, 0)?;
            ops::axes(&n.ints("dims")?, rank(b, x))?
                .into_iter()
                .try_fold(x, |x, axis| ops::reversed(b, x, axis))
        },
        "roll" => |b, n| {
            let (x, shifts, axes) = (n.with_axes(b, 0)?, n.sizes(b, "shifts")?, n.ints("dims")?);
            let shape = b.shape(x).to_vec();
            let (mut y, axes) = if axes.is_empty() { (flat(b, x)?, vec![0]) } else { (x, axes) };
            ensure!(shifts.len() == axes.len(), Model, "there is not a shift for each axis");
            for (axis, shift) in axes.into_iter().zip(&shifts) {
                y = view::roll(b, y, ops::axis(axis, rank(b, y))?, shift)?;
            }
            b.reshape(y, &shape)
        },
        "diff" => |b, n| {
            let x = n.typed(b, 0)?;
            let (axis, ends) = (
                n.axis("dim", -1, rank(b, x))?,
                [n.typed_if_given(b, "prepend")?, n.typed_if_given(b, "append")?],
            );
            let mut y =
                b.concat(&Vec::from_iter([ends[0], Some(x), ends[1]].into_iter().flatten()), axis)?;
            let times = n.int("n", 1)?;
            ensure!((0..=1024).contains(&times), Unsupported, "n cannot be {times}");
            for _ in 0..times {
                y = ops::pointwise::differences(b, y, axis)?;
            }
            Ok(y)
        },
        "pixel_shuffle" | "pixel_unshuffle" => |b, n| {
            let (x, side) = (n.x()?, Size::from(n.count(1, 1)?));
            ensure!(rank(b, x) >= 3, Model, "the input has too few axes");
            let (outer, image) = b.shape(x).split_at(rank(b, x) - 3);
            let (outer, shape) = (outer.to_vec(), [&[outer.iter().product()], image].concat());
            let x = b.reshape(x, &shape)?;
            let rearrange =
                if n.name == "pixel_shuffle" { view::depth_to_space } else { view::space_to_depth };
            let y = rearrange(b, x, &side, true)?;
            b.reshape(y, &[&outer, &b.shape(y)[1..]].concat())
        },
        "constant_pad_nd" | "pad" => |b, n| {
            let modes = [
                ("constant", None),
                ("reflect", Some(Mode::Reflect)),
                ("replicate", Some(Mode::Edge)),
                ("circular", Some(Mode::Wrap)),
            ];
            let (x, mode) = (n.x()?, n.choice("mode", &modes)?);
            pad(b, n, x, mode)
        },
        "reflection_pad1d" | "reflection_pad2d" | "reflection_pad3d" => {
            |b, n| n.x().and_then(|x| pad(b, n, x, Some(Mode::Reflect)))
        }
        "replication_pad1d" | "replication_pad2d" | "replication_pad3d" => {
            |b, n| n.x().and_then(|x| pad(b, n, x, Some(Mode::Edge)))
        }
        "resize" => |b, n| {
            let (x, shape) = (n.x()?, n.sizes(b, "size")?);
            let (x, count) = (flat(b, x)?, shape.iter().product::<Size>());
            let x = ops::pad::pad_axis(b, x, 0, (Size::ZERO, count - b[x].ty.count()), 0.0)?;
            b.reshape(x, &shape)
        },
        _ => return None,
    })
}

/// The first argument, one or more tensors, in the type of the result.
fn tensors(b: &mut Builder, n: &mut Call) -> Result<Vec<Value>> {
    let (all, dtype) = (n.list(0)?, n.dtype()?);
    ensure!(!all.is_empty(), Model, "there are no tensors");
    all.iter().map(|x| x.to(b, dtype)).collect()
}

fn grid(b: &mut Builder, n: &mut Call) -> Result {
    let (all, mut shape, mut parts) = (n.list(0)?, Vec::new(), Vec::new());
    let swaps = n.choice("indexing", &[("ij", false), ("xy", true)])? && all.len() > 1;
    for (position, arg) in all.iter().enumerate() {
        let mut x = arg.to(b, arg.dtype(b)?)?;
        if n.name == "meshgrid" {
            x =
                b.along(x, if swaps && position < 2 { 1 - position } else { position }, all.len())?;
        }
        let own = b.shape(x).to_vec();
        shape = b.broadcast_shapes(&shape, &own)?;
        parts.push(x);
    }
    n.give(parts.into_iter().map(|x| b.broadcast_to(x, &shape)).collect::<Result<Vec<_>>>()?)
}

fn repeat_interleave(b: &mut Builder, n: &mut Call) -> Result {
    n.ignore(&["output_size"]);
    let (repeats, Some(_)) = (n.arg("repeats")?, n.optional("self")) else {
        let counts = n.tensor("repeats")?;
        return ops::order::repeated_positions(b, counts);
    };
    let x = n.with_axes(b, "self")?;
    let x = if n.optional("dim").is_some() { x } else { flat(b, x)? };
    let (axis, mut factors) = (n.axis("dim", 0, rank(b, x))?, vec![Size::ONE; rank(b, x)]);
    if let Arg::Tensor(counts) = repeats {
        let counts = b.broadcast_to(counts, &[b.shape(x)[axis].clone()])?;
        let positions = ops::order::repeated_positions(b, counts)?;
        return b.take(x, positions, axis);
    }
    factors[axis] = repeats.size(b)?;
    repeat(b, x, &factors, Repeated::EachElement)
}

/// The amounts are for the last axis first.
fn pad(b: &mut Builder, n: &mut Call, x: Value, mode: Option<Mode>) -> Result {
    let amounts = n.sizes(b, 1)?;
    let (pairs, odd) = amounts.as_chunks::<2>();
    ensure!(odd.is_empty() && pairs.len() <= rank(b, x), Model, "the amounts do not fit the axes");
    let mut padding = vec![(Size::ZERO, Size::ZERO); rank(b, x) - pairs.len()];
    padding.extend(pairs.iter().rev().map(|pair| pair.clone().into()));
    let fill = n.optional("value").unwrap_or(Arg::Int(Size::ZERO)).to(b, b.dtype(x))?;
    match mode {
        Some(mode) => pad_from_within(b, x, &padding, mode),
        None => pad_or_crop(b, x, fill, &padding),
    }
}
