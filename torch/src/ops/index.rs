//! Reading and writing at indices.

use tenfuse_ops::index::{Places, embedding};
use tenfuse_ops::{never_from_end, order, select, strided};

use super::pointwise::{comparable, weighted};
use super::prelude::*;
use super::view;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "embedding" => |b, n| {
            let (table, indices) = (n.x()?, never_from_end(b, n.tensor("indices")?)?);
            let by_count = n.flag("scale_grad_by_freq", false)?;
            ensure!(!by_count, Unsupported, "scale_grad_by_freq is not supported");
            n.ignore(&["sparse"]);
            let padding = n.size_if_given(b, "padding_idx")?.filter(|index| *index != -1);
            embedding(b, table, indices, padding)
        },
        "embedding_dense_backward" => |b, n| {
            let (g, indices, rows) =
                (n.wide(b, 0)?, n.tensor("indices")?, n.size(b, "num_weights")?);
            let (padding, by_count) =
                (n.size(b, "padding_idx")?, n.flag("scale_grad_by_freq", false)?);
            ops::gradients::of_embedding(b, [g, indices], rows, &padding, by_count)
        },
        "embedding_bag" | "_embedding_bag" | "_embedding_bag_forward_only" => bags,
        "index_select" => |b, n| {
            let (x, indices) = (n.with_axes(b, 0)?, n.with_axes(b, "index")?);
            let indices = never_from_end(b, indices)?;
            b.take(x, indices, n.axis("dim", 0, rank(b, x))?)
        },
        "take" => |b, n| flat(b, n.x()?).and_then(|x| b.take(x, n.tensor("index")?, 0)),
        "gather" => |b, n| {
            let x = n.with_axes(b, 0)?;
            along(b, n, x)?.0.gather(b, x)
        },
        "take_along_dim" => |b, n| {
            let both = [n.x()?, n.tensor("indices")?];
            if n.optional("dim").is_none() {
                let [x, indices] = both.map(|x| flat(b, x));
                return b.take(x?, indices?, 0);
            }
            let (count, axis) = (rank(b, both[0]), n.axis("dim", 0, rank(b, both[0]))?);
            ensure!(rank(b, both[1]) == count, Model, "the indices must have {count} axes");
            // The two broadcast along the other axes.
            let mut shapes = both.map(|x| b.shape(x).to_vec());
            let lens =
                shapes.each_mut().map(|shape| std::mem::replace(&mut shape[axis], Size::ONE));
            let mut shape = b.broadcast_shapes(&shapes[0], &shapes[1])?;
            let [x, indices] = [0, 1].map(|at| {
                shape[axis] = lens[at].clone();
                b.broadcast_to(both[at], &shape)
            });
            let x = x?;
            Places::along(b, x, axis, indices?)?.gather(b, x)
        },
        "scatter" | "scatter_add" | "scatter_reduce" => scatter,
        "index" | "_unsafe_index" => |b, n| {
            let (x, places) = advanced(b, n)?;
            places.gather(b, x)
        },
        "index_put" | "_unsafe_index_put" | "_index_put_impl" => index_put,
        "put" => |b, n| {
            let (x, places) = (n.x()?, Places::flat(flat(b, n.tensor("index")?)?));
            let both = [flat(b, x)?, flat(b, n.tensor("source")?)?];
            let (y, shape) = (
                places.scatter(b, both, n.flag("accumulate", false)?.then_some(ReduceOp::Sum))?,
                b.shape(x).to_vec(),
            );
            b.reshape(y, &shape)
        },
        "index_add" | "index_copy" | "index_fill" | "index_reduce" => |b, n| {
            let (x, indices) = (n.with_axes(b, 0)?, n.with_axes(b, "index")?);
            let axis = n.axis("dim", 0, rank(b, x))?;
            let indices =
                if n.name == "index_fill" { indices } else { never_from_end(b, indices)? };
            let (places, source) =
                (Places::by_axis(b, x, &[(axis, indices)], axis)?, n.typed(b, 3)?);
            let source = weighted(b, n, "alpha", source)?;
            let source = fitted(b, &places, [x, source])?;
            combine(b, n, &places, [x, source])
        },
        "slice_scatter" | "select_scatter" => |b, n| {
            let (x, source) = (n.x()?, n.typed(b, "src")?);
            let is_slice = n.name == "slice_scatter";
            let (axis, span) =
                if is_slice { view::span(b, n, x)? } else { view::selected(b, n, x)? };
            let source = if is_slice { source } else { with_axis(b, source, axis)? };
            let part = b.slice(x, axis, span)?;
            let source = ops::spread_over(b, source, part)?;
            strided::written_back(b, [x, part], source)
        },
        "diagonal_scatter" => |b, n| replacing(b, n, view::diagonal),
        "masked_scatter" => |b, n| {
            let operands = [n.x()?, n.arg("mask")?.to(b, DType::Bool)?, n.tensor("source")?];
            order::spread_where(b, operands)
        },
        "masked_select" => |b, n| select::masked(b, n.x()?, n.tensor("mask")?),
        "nonzero" | "argwhere" | "nonzero_numpy" => |b, n| {
            let x = n.with_axes(b, 0)?;
            let columns = select::nonzero(b, x)?;
            if n.name == "nonzero_numpy" {
                return n.give(columns);
            }
            let table = ops::stack(b, &columns, 1)?;
            b.slice(table, 1, Span::new(0, rank(b, n.x()?)))
        },
        "nonzero_static" => |b, n| {
            let (x, size) = (n.with_axes(b, 0)?, n.size(b, "size")?);
            let (columns, fill) = (select::nonzero(b, x)?, n.int("fill_value", -1)?);
            let table = ops::stack(b, &columns, 1)?;
            let table = ops::pad::pad_axis(
                b,
                table,
                0,
                (Size::ZERO, size - &b.shape(table)[0]),
                fill as f64,
            )?;
            b.slice(table, 1, Span::new(0, rank(b, n.x()?)))
        },
        "searchsorted" | "bucketize" => |b, n| {
            let (sorted, values) = if n.name == "bucketize" { (1, 0) } else { (0, 1) };
            let [mut sorted, values] = comparable(b, [n.arg(sorted)?, n.arg(values)?])?;
            if n.optional("sorter").is_some() && rank(b, sorted) > 0 {
                sorted = Places::along(b, sorted, rank(b, sorted) - 1, n.tensor("sorter")?)?
                    .gather(b, sorted)?;
            }
            n.ignore(&["out_int32"]);
            let after_equals =
                n.flag("right", false)? | n.choice("side", &[("left", false), ("right", true)])?;
            order::insertion_points(b, [sorted, values], after_equals)
        },
        "isin" => |b, n| {
            let both = comparable(b, [n.arg(0)?, n.arg(1)?])?;
            n.ignore(&["assume_unique"]);
            let found = order::is_among(b, both)?;
            if n.flag("invert", false)? { b.unary(UnaryOp::Not, found) } else { Ok(found) }
        },
        _ => return None,
    })
}

/// A copy of the first operand, with `src` in place of what `view` takes from it.
pub(super) fn replacing(
    b: &mut Builder,
    n: &mut Call,
    view: fn(&mut Builder, &mut Call, Value) -> Result,
) -> Result {
    let (x, source) = (n.x()?, n.typed(b, "src")?);
    strided::replaced(b, [x, source], |b, positions| view(b, n, positions))
}

/// The places that `index` names along `dim`, and its shape.
fn along(b: &mut Builder, n: &mut Call, x: Value) -> Result<(Places, Vec<Size>)> {
    let (indices, axis) = (n.with_axes(b, "index")?, n.axis("dim", 0, rank(b, x))?);
    let indices = never_from_end(b, indices)?;
    Ok((Places::along(b, x, axis, indices)?, b.shape(indices).to_vec()))
}

fn scatter(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.with_axes(b, 0)?;
    let ((places, shape), mut source) = (along(b, n, x)?, n.typed(b, 3)?);
    // The source may be larger than the indices.
    for (axis, size) in shape.iter().enumerate().take(rank(b, source)) {
        source = b.slice(source, axis, Span::new(0, size))?;
    }
    let source = b.broadcast_to(source, &shape)?;
    combine(b, n, &places, [x, source])
}

/// Writes a source to the places, or combines it with what is there as `reduce` says.
fn combine(b: &mut Builder, n: &mut Call, places: &Places, [mut x, source]: [Value; 2]) -> Result {
    let with_own = n.flag("include_self", true)?;
    let op = match n.text("reduce")? {
        Some("mean") => return places.scatter_mean(b, [x, source], with_own),
        None => n.name.ends_with("_add").then_some(ReduceOp::Sum),
        Some("sum" | "add") => Some(ReduceOp::Sum),
        Some("prod" | "multiply") => Some(ReduceOp::Prod),
        Some("amax") => Some(ReduceOp::Max),
        Some("amin") => Some(ReduceOp::Min),
        Some(other) => bail!(Unsupported, "the reduction '{other}' is not supported"),
    };
    if let Some(op) = op.filter(|_| !with_own) {
        x = places.clear(b, x, op)?;
    }
    places.scatter(b, [x, source], op)
}

/// Broadcasts a source to the places.
fn fitted(b: &mut Builder, places: &Places, [x, source]: [Value; 2]) -> Result {
    let there = places.gather(b, x)?;
    let extra = Vec::from_iter(0..rank(b, source).saturating_sub(rank(b, there)));
    let source = ops::view::squeeze(b, source, &extra)?;
    ops::spread_over(b, source, there)
}

fn is_mask(b: &Builder, x: Value) -> bool {
    matches!(b.dtype(x), DType::Bool | DType::U8)
}

/// NumPy's advanced indexing. The axes of the indices stay in place if those are neighbours.
fn advanced(b: &mut Builder, n: &mut Call) -> Result<(Value, Places)> {
    let (mut x, mut given, mut axis) = (n.x()?, Vec::new(), 0);
    for index in n.list("indices")? {
        let columns = match index {
            Arg::Tensor(mask) if is_mask(b, mask) && rank(b, mask) == 0 => {
                ensure!(axis <= rank(b, x), Model, "there are too many indices");
                x = with_axis(b, x, axis)?;
                let mask = flat(b, mask)?;
                select::nonzero(b, mask)?
            }
            Arg::Tensor(mask) if is_mask(b, mask) => {
                let covered = b.shape(x).get(axis..axis + rank(b, mask)).map(<[Size]>::to_vec);
                let covered = covered.ok_or_else(|| error!(Model, "there are too many indices"))?;
                let mask = b.conform(mask, &covered, "the mask does not fit the tensor")?;
                select::nonzero(b, mask)?
            }
            Arg::Tensor(indices) => vec![indices],
            _ => Vec::new(),
        };
        let width = columns.len().max(1);
        given.extend((axis..).zip(columns));
        axis += width;
    }
    ensure!(axis <= rank(b, x) && !given.is_empty(), Model, "the indices do not fit the tensor");
    let are_neighbours = given.windows(2).all(|pair| pair[1].0 == pair[0].0 + 1);
    Ok((x, Places::by_axis(b, x, &given, if are_neighbours { given[0].0 } else { 0 })?))
}

fn index_put(b: &mut Builder, n: &mut Call) -> Result {
    let (x, source, adds) = (n.x()?, n.typed(b, "values")?, n.flag("accumulate", false)?);
    n.ignore(&["unsafe"]);
    // One number under a mask needs no positions, whose count would depend on data.
    if let [Arg::Tensor(mask)] = n.list("indices")?[..]
        && is_mask(b, mask)
        && b[source].ty.count() == 1
        && !adds
        && rank(b, mask) <= rank(b, x)
    {
        let shape = [b.shape(mask), &vec![Size::ONE; rank(b, x) - rank(b, mask)]].concat();
        let (mask, source) = (b.reshape(mask, &shape)?, ops::single(b, source)?);
        let mask = b.cast(mask, DType::Bool)?;
        return b.select(mask, source, x);
    }
    let (shape, (x, places)) = (b.shape(x).to_vec(), advanced(b, n)?);
    let source = fitted(b, &places, [x, source])?;
    let y = places.scatter(b, [x, source], adds.then_some(ReduceOp::Sum))?;
    b.reshape(y, &shape)
}

/// Only the first result means anything outside PyTorch's own backward pass, so no other is given.
fn bags(b: &mut Builder, n: &mut Call) -> Result {
    let operands = [n.wide(b, 0)?, n.tensor("indices")?, n.tensor("offsets")?];
    n.ignore(&["scale_grad_by_freq", "sparse"]);
    let how = order::Bags {
        op: if n.int("mode", 0)? == 2 { ReduceOp::Max } else { ReduceOp::Sum },
        is_mean: n.int("mode", 0)? == 1,
        weights: n.wide_if_given(b, "per_sample_weights")?,
        has_end: n.flag("include_last_offset", false)?,
        padding: n.int("padding_idx", -1)?,
    };
    let y = order::bags(b, operands, &how)?;
    n.give([Some(y), None, None, None])
}
