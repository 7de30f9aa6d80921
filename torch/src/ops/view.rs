//! Operators whose results may share the memory of their operand.

use tenfuse_ops::strided;
use tenfuse_ops::view::{self, Extent};

use super::Aliasing::{self, Always, IfItCan, IfUnchanged, Layout, Storage};
use super::prelude::*;

pub(super) fn find(name: &str) -> Option<(Import, Aliasing)> {
    let import: Import = match name {
        "alias" | "lift_fresh" | "view_of" | "resolve_conj" | "resolve_neg" | "positive"
        | "conj" | "real" => |_, n| n.x(),
        "detach" => |b, n| b.composite(Composite::StopGradient, &[n.x()?]),
        "contiguous" | "to" | "type_as" => {
            return Some((
                |_, n| {
                    n.ignore(&["other", "copy"]);
                    n.x()
                },
                IfUnchanged,
            ));
        }
        "view" | "_unsafe_view" | "view_as" => reshape,
        "reshape" | "reshape_as" | "_reshape_alias" | "ravel" => return Some((reshape, IfItCan)),
        "flatten" => return Some((flatten, IfItCan)),
        "unflatten" => |b, n| {
            let (x, sizes) = (n.x()?, n.sizes(b, "sizes")?);
            let (mut shape, axis) = (b.shape(x).to_vec(), n.axis("dim", 0, rank(b, x))?);
            let sizes = view::completed(&sizes, &shape[axis])?;
            shape.splice(axis..=axis, sizes);
            b.reshape(x, &shape)
        },
        "unsqueeze" => |b, n| {
            let x = n.x()?;
            with_axis(b, x, n.axis("dim", 0, rank(b, x) + 1)?)
        },
        "squeeze" => squeeze,
        "permute" => |b, n| {
            let x = n.x()?;
            b.permute(x, &ops::axes(&n.ints("dims")?, rank(b, x))?)
        },
        "transpose" | "swapaxes" | "swapdims" => |b, n| {
            let x = n.with_axes(b, 0)?;
            let mut order = Vec::from_iter(0..rank(b, x));
            order.swap(n.axis(1, 0, rank(b, x))?, n.axis(2, 0, rank(b, x))?);
            b.permute(x, &order)
        },
        "t" | "numpy_T" | "matrix_H" => |b, n| {
            let x = n.x()?;
            b.permute(x, &Vec::from_iter((0..rank(b, x)).rev()))
        },
        "mT" | "mH" | "adjoint" => |b, n| b.transpose(n.x()?),
        "movedim" | "moveaxis" => |b, n| {
            let x = n.with_axes(b, 0)?;
            let [from, to] = [1, 2].map(|at| ops::axes(&n.ints(at)?, rank(b, x)));
            let (from, to) = (from?, to?);
            ensure!(from.len() == to.len(), Model, "the sources and destinations differ in number");
            let mut rest = (0..rank(b, x)).filter(|axis| !from.contains(axis));
            let moved = |at| to.iter().position(|&own| own == at).map(|which| from[which]);
            b.permute(
                x,
                &Vec::from_iter((0..rank(b, x)).filter_map(|at| moved(at).or_else(|| rest.next()))),
            )
        },
        "expand" | "broadcast_to" | "expand_as" => |b, n| {
            let (x, mut shape) = (n.x()?, shape_or_like(b, n)?);
            for (size, own) in shape.iter_mut().rev().zip(b.shape(x).iter().rev()) {
                if *size == -1 {
                    size.clone_from(own);
                }
            }
            b.broadcast_to(x, &shape)
        },
        "broadcast_in_dim" => |b, n| {
            let (x, shape) = (n.x()?, n.sizes(b, 1)?);
            let mut aligned = vec![Size::ONE; shape.len()];
            for (axis, own) in ops::axes(&n.ints(2)?, shape.len())?.into_iter().zip(b.shape(x)) {
                aligned[axis] = own.clone();
            }
            let x = b.reshape(x, &aligned)?;
            b.broadcast_to(x, &shape)
        },
        "slice" => |b, n| {
            let x = n.x()?;
            let (axis, span) = span(b, n, x)?;
            b.slice(x, axis, span)
        },
        "narrow" => |b, n| {
            let (x, start, len) = (n.x()?, n.size(b, "start")?, n.size(b, "length")?);
            let axis = n.axis("dim", 0, rank(b, x))?;
            b.slice(x, axis, Span::new(extent(&b.shape(x)[axis]).position(&start), len))
        },
        "select" => |b, n| {
            let x = n.x()?;
            let (axis, span) = selected(b, n, x)?;
            let part = b.slice(x, axis, span)?;
            without_axes(b, part, &[axis])
        },
        "split"
        | "split_with_sizes"
        | "chunk"
        | "unbind"
        | "tensor_split"
        | "hsplit"
        | "vsplit"
        | "dsplit"
        | "unsafe_split"
        | "unsafe_split_with_sizes"
        | "unsafe_chunk" => split,
        "diagonal" | "linalg_diagonal" => |b, n| n.x().and_then(|x| diagonal(b, n, x)),
        "unfold" => |b, n| {
            let (x, size, step) = (n.with_axes(b, 0)?, n.size(b, "size")?, n.count("step", 1)?);
            let axis = n.axis("dimension", 0, rank(b, x))?;
            let windows = tenfuse_ir::graph::WindowSpec::new(axis, size, step, 1);
            let y = b.add(tenfuse_ir::Op::Window(windows), &[x])?;
            if rank(b, n.x()?) == 0 {
                b.slice(y, 0, Span::new(0, 1)).and_then(|y| flat(b, y))
            } else {
                Ok(y)
            }
        },
        "as_strided" => return Some((|b, n| n.x().and_then(|x| as_strided(b, n, x)), Storage)),
        "as_strided_scatter" => {
            return Some((|b, n| super::index::replacing(b, n, as_strided), Layout));
        }
        _ => return None,
    };
    Some((import, Always))
}

fn extent(size: &Size) -> Extent<'_> {
    Extent(size, &Size::is_nonnegative)
}

fn shape_or_like(b: &mut Builder, n: &mut Call) -> Result<Vec<Size>> {
    match n.optional(1) {
        Some(Arg::Tensor(other)) => Ok(b.shape(other).to_vec()),
        Some(Arg::Type) => bail!(Unsupported, "a view as another type is not supported"),
        Some(_) => n.sizes(b, 1),
        None => Ok(vec![(-1).into()]),
    }
}

fn reshape(b: &mut Builder, n: &mut Call) -> Result {
    let (x, shape) = (n.x()?, shape_or_like(b, n)?);
    n.ignore(&["stride"]);
    b.reshape(x, &view::completed(&shape, &b[x].ty.count())?)
}

fn flatten(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.with_axes(b, 0)?;
    let mut shape = b.shape(x).to_vec();
    let (first, last) = (n.axis("start_dim", 0, shape.len())?, n.axis("end_dim", -1, shape.len())?);
    ensure!(first <= last, Model, "the last axis comes before the first");
    let joined = shape[first..=last].iter().product();
    shape.splice(first..=last, [joined]);
    b.reshape(x, &shape)
}

/// An axis whose size varies stays, as it did when the graph was traced. A call in which PyTorch would
/// drop it fails.
fn squeeze(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.with_axes(b, 0)?;
    let mut axes = match n.optional("dim") {
        Some(_) => ops::axes(&n.ints("dim")?, rank(b, x))?,
        None => (0..rank(b, x)).collect(),
    };
    for size in Vec::from_iter(axes.iter().map(|&axis| b.shape(x)[axis].clone())) {
        if size != 1 {
            let complaint = "the model was traced for a size other than 1, which a squeeze keeps";
            b.require(Condition::equal(size.less(2) - size.less(1), 0), complaint)?;
        }
    }
    axes.retain(|&axis| b.shape(x)[axis] == 1);
    view::squeeze(b, x, &axes)
}

/// What `slice` takes.
pub(super) fn span(b: &mut Builder, n: &mut Call, x: Value) -> Result<(usize, Span)> {
    let (axis, step) = (n.axis("dim", 0, rank(b, x))?, n.int("step", 1)?);
    ensure!(step > 0, Model, "the step cannot be {step}");
    let (start, end, len) =
        (n.size_if_given(b, "start")?, n.size_if_given(b, "end")?, b.shape(x)[axis].clone());
    let position = |given: Size| extent(&len).position(&given);
    let (start, end) = (start.map_or(Size::ZERO, position), end.map_or(len.clone(), position));
    Ok((axis, extent(&len).span(start, end, step)))
}

/// What `select` takes.
pub(super) fn selected(b: &mut Builder, n: &mut Call, x: Value) -> Result<(usize, Span)> {
    let (axis, index) = (n.axis("dim", 0, rank(b, x))?, n.size(b, "index")?);
    Ok((axis, Span::new(extent(&b.shape(x)[axis]).position(&index), 1)))
}

pub(super) fn diagonal(b: &mut Builder, n: &mut Call, x: Value) -> Result {
    let first = if n.name == "linalg_diagonal" { -2 } else { 0 };
    let axes = [n.axis("dim1", first, rank(b, x))?, n.axis("dim2", first + 1, rank(b, x))?];
    strided::diagonal(b, x, axes, n.int("offset", 0)?)
}

fn as_strided(b: &mut Builder, n: &mut Call, x: Value) -> Result {
    let (shape, strides) = (n.sizes(b, "size")?, n.sizes(b, "stride")?);
    let (own, start) = (n.sizes(b, "own_strides")?, n.size(b, "own_offset")?);
    let default = n.size_if_given(b, "view_offset")?.unwrap_or_else(|| start.clone());
    let offset = n.size_if_given(b, "storage_offset")?.unwrap_or(default) - start;
    let memory = strided::in_memory_order(b, x, &own)?;
    strided::by_strides(b, memory, &shape, &strides, &offset)
}

/// The number of parts is that of the node's results, since it is fixed when the graph is traced.
fn split(b: &mut Builder, n: &mut Call) -> Result {
    let (x, count) = (n.x()?, n.result_count());
    let (name, default) = match n.name {
        "vsplit" => ("tensor_split", 0),
        "hsplit" => ("tensor_split", (rank(b, x) > 1).into()),
        "dsplit" => ("tensor_split", 2),
        name => (name, 0),
    };
    let axis = n.axis("dim", default, rank(b, x))?;
    let len = b.shape(x)[axis].clone();
    let starts_at =
        |start: &dyn Fn(usize) -> Size| Vec::from_iter((0..count).map(start).chain([len.clone()]));
    let bounds = match (name, n.optional(1).filter(|_| n.name != "unbind")) {
        (_, None) => {
            b.require(
                Condition::equal(&len, count),
                "the number of parts is not as it was traced",
            )?;
            starts_at(&|part| part.into())
        }
        ("tensor_split", Some(Arg::List(_))) => {
            let cuts = n
                .sizes(b, 1)?
                .into_iter()
                .map(|cut| extent(&len).position(&cut).maximum(0).minimum(&len));
            [Size::ZERO].into_iter().chain(cuts).chain([len.clone()]).collect()
        }
        ("tensor_split", Some(Arg::Int(_))) => {
            let parts = n.count(1, 1)?;
            starts_at(&|part| len.floor_div(parts) * part + len.modulo(parts).minimum(part))
        }
        (_, Some(Arg::List(_))) => {
            let lengths = n.sizes(b, 1)?;
            return n.give(view::split(b, x, axis, &lengths)?);
        }
        (name, Some(Arg::Int(each))) => {
            let each = if name.ends_with("chunk") { len.ceil_div(n.count(1, 1)?) } else { each };
            let complaint = "the number of parts is not as it was traced";
            b.require(Condition::at_most(&len, &each * count), complaint)?;
            starts_at(&|part| &each * part)
        }
        _ => bail!(Unsupported, "the parts cannot depend on data"),
    };
    let mut parts = Vec::new();
    for pair in bounds.windows(2) {
        let length = if name == "tensor_split" {
            (&pair[1] - &pair[0]).maximum(0)
        } else {
            &pair[1] - &pair[0]
        };
        let part = b.slice(x, axis, Span::new(&pair[0], length))?;
        parts.push(if n.name == "unbind" { without_axes(b, part, &[axis])? } else { part });
    }
    n.give(parts)
}
