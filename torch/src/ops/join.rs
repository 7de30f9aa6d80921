//! Joining, repeating, reordering and padding.

use tenfuse_ops::pad::{Mode, pad_from_within, pad_or_crop};
use tenfuse_ops::{Repeated, repeat, view};

use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "cat" | "concat" | "concatenate" => |b, n| {
            let parts = n.tensors(b, 0)?;
            join(b, parts, n.int("dim", 0)?)
        },
        "hstack" | "vstack" | "row_stack" | "dstack" | "column_stack" => |b, n| {
            let parts = n.tensors(b, 0)?.into_iter().map(|x| match n.name {
                "hstack" => at_least(b, x, 1),
                "dstack" => at_least(b, x, 3),
                "column_stack" if rank(b, x) < 2 => b.along(x, 0, 2),
                _ => at_least(b, x, 2),
            });
            let parts: Vec<Value> = parts.collect::<Result<_>>()?;
            let axis = match n.name {
                "hstack" | "column_stack" => i64::from(rank(b, parts[0]) > 1),
                "dstack" => 2,
                _ => 0,
            };
            join(b, parts, axis)
        },
        "atleast_1d" | "atleast_2d" | "atleast_3d" => |b, n| {
            let least = match n.name {
                "atleast_1d" => 1,
                "atleast_2d" => 2,
                _ => 3,
            };
            let all = n.list(0)?.into_iter().map(|arg| {
                let x = arg.to(b, arg.dtype(b)?)?;
                at_least(b, x, least)
            });
            n.gives_views = true;
            n.give(all.collect::<Result<Vec<_>>>()?)
        },
        "cartesian_prod" => |b, n| match &grid(b, n)?[..] {
            &[only] => {
                n.gives_views = true;
                Ok(only)
            }
            all => {
                let columns: Vec<Value> = all.iter().map(|&x| flat(b, x)).collect::<Result<_>>()?;
                ops::stack(b, &columns, 1)
            }
        },
        "pad_sequence" => |b, n| {
            let (all, fill) = (n.tensors(b, 0)?, n.float("padding_value", 0.0)?);
            let is_left = n.choice("padding_side", &[("right", false), ("left", true)])?;
            ensure!(all.iter().all(|&x| rank(b, x) > 0), Model, "a sequence has no axes");
            let longest = all.iter().fold(Size::ZERO, |len, &x| len.maximum(&b.shape(x)[0]));
            let padded = all.into_iter().map(|x| {
                let gap = &longest - &b.shape(x)[0];
                let amounts = if is_left { (gap, Size::ZERO) } else { (Size::ZERO, gap) };
                ops::pad::pad_axis(b, x, 0, amounts, fill)
            });
            let padded: Vec<Value> = padded.collect::<Result<_>>()?;
            ops::stack(b, &padded, usize::from(!n.flag("batch_first", false)?))
        },
        "stack" => |b, n| {
            let parts = n.tensors(b, 0)?;
            ops::stack(b, &parts, n.axis("dim", 0, rank(b, parts[0]) + 1)?)
        },
        "broadcast_tensors" | "meshgrid" => |b, n| {
            n.gives_views = true;
            grid(b, n).and_then(|all| n.give(all))
        },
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
        "fliplr" | "flipud" => |b, n| {
            let x = n.x()?;
            ops::reversed(b, x, ops::axis((n.name == "fliplr").into(), rank(b, x))?)
        },
        "rot90" => |b, n| {
            let (x, given) = (n.x()?, n.ints("dims")?);
            let axes = ops::axes(if given.is_empty() { &[0, 1] } else { &given }, rank(b, x))?;
            let [first, second] = axes[..] else { bail!(Model, "it needs two axes") };
            let mut order = Vec::from_iter(0..rank(b, x));
            order.swap(first, second);
            (0..n.int("k", 1)?.rem_euclid(4))
                .try_fold(x, |x, _| ops::reversed(b, x, second).and_then(|x| b.permute(x, &order)))
        },
        "fft_fftshift" | "fft_ifftshift" => |b, n| {
            let x = n.x()?;
            n.axes("dim", rank(b, x))?.into_iter().try_fold(x, |x, axis| {
                let shift = (&b.shape(x)[axis] + i64::from(n.name == "fft_ifftshift")).floor_div(2);
                view::roll(b, x, axis, &shift)
            })
        },
        "channel_shuffle" | "native_channel_shuffle" => {
            |b, n| view::shuffle_channels(b, n.x()?, n.count("groups", 1)?)
        }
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

/// An empty vector may stand among tensors of any rank.
fn join(b: &mut Builder, mut parts: Vec<Value>, axis: i64) -> Result {
    let first = parts[0];
    parts.retain(|&part| b.shape(part) != [Size::ZERO]);
    let Some(&like) = parts.first() else { return Ok(first) };
    b.concat(&parts, ops::axis(axis, rank(b, like))?)
}

/// `x` with at least one, two or three axes. A third comes last, and the others first.
fn at_least(b: &mut Builder, mut x: Value, least: usize) -> Result {
    for count in rank(b, x)..least {
        x = with_axis(b, x, if count == 2 { 2 } else { 0 })?;
    }
    Ok(x)
}

/// Tensors in one shape. Unless they are only to broadcast, each lies along an axis of its own.
fn grid(b: &mut Builder, n: &mut Call) -> Result<Vec<Value>> {
    let (all, mut shape, mut parts) = (n.list(0)?, Vec::new(), Vec::new());
    let swaps = n.choice("indexing", &[("ij", false), ("xy", true)])? && all.len() > 1;
    for (position, arg) in all.iter().enumerate() {
        let mut x = arg.to(b, arg.dtype(b)?)?;
        if n.name != "broadcast_tensors" {
            x =
                b.along(x, if swaps && position < 2 { 1 - position } else { position }, all.len())?;
        }
        let own = b.shape(x).to_vec();
        shape = b.broadcast_shapes(&shape, &own)?;
        parts.push(x);
    }
    parts.into_iter().map(|x| b.broadcast_to(x, &shape)).collect()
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
