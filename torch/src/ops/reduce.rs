//! Reductions, scans and sorts.

use tenfuse_ops::index::Places;
use tenfuse_ops::reduce::{self, position_of, running, top_k};

use super::pointwise::binary;
use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "sum" => |b, n| over(b, n, |b, x, axes| b.reduce(logical(b, x, ReduceOp::Sum), x, axes)),
        "prod" => |b, n| over(b, n, |b, x, axes| b.reduce(logical(b, x, ReduceOp::Prod), x, axes)),
        "amax" => |b, n| over(b, n, |b, x, axes| b.reduce(ReduceOp::Max, x, axes)),
        "amin" => |b, n| over(b, n, |b, x, axes| b.reduce(ReduceOp::Min, x, axes)),
        "mean" => |b, n| over(b, n, reduce::mean),
        "logsumexp" | "special_logsumexp" => |b, n| over(b, n, reduce::log_sum_exp),
        "nansum" => |b, n| {
            // A NaN has to be dropped before the elements become integers.
            let (x, dtype) = (n.with_axes(b, 0)?, n.dtype()?.computed());
            let (x, axes) = (reduce::zero_for_nan(b, x)?, n.axes("dim", rank(b, x))?);
            let x = b.cast(x, dtype)?;
            let sums = b.reduce(logical(b, x, ReduceOp::Sum), x, &axes)?;
            kept(b, n, sums, &axes)
        },
        "nanmean" => |b, n| over(b, n, reduce::mean_without_nan),
        "aminmax" => |b, n| {
            let [low, high] = [ReduceOp::Min, ReduceOp::Max]
                .map(|op| over(b, n, |b, x, axes| b.reduce(op, x, axes)));
            n.give([low?, high?])
        },
        "sum_to_size" => |b, n| {
            let (x, shape) = (n.wide(b, 0)?, n.sizes(b, "size")?);
            let is_summed = |&axis: &usize| {
                (axis + shape.len()).checked_sub(rank(b, x)).is_none_or(|at| shape[at] == 1)
            };
            let axes = Vec::from_iter((0..rank(b, x)).filter(is_summed));
            if b.shape(x) == shape {
                n.gives_views = true;
                return n.x();
            }
            let sums = b.reduce(ReduceOp::Sum, x, &axes)?;
            b.reshape(sums, &shape)
        },
        "any" => |b, n| truth(b, n, ReduceOp::Max),
        "all" => |b, n| truth(b, n, ReduceOp::Min),
        "count_nonzero" => |b, n| {
            over_as(b, n, DType::Bool, |b, x, axes| {
                b.cast(x, DType::I64).and_then(|x| b.reduce(ReduceOp::Sum, x, axes))
            })
        },
        "var" | "std" | "var_mean" | "std_mean" => |b, n| {
            let default = f64::from(n.flag("unbiased", true)?);
            let correction = n.float("correction", default)?;
            ensure!(
                correction.fract() == 0.0 && correction.abs() < 1e9,
                Unsupported,
                "the correction must be whole"
            );
            let moment =
                if n.name.starts_with("var") { reduce::variance } else { reduce::deviation };
            let spread = over(b, n, |b, x, axes| moment(b, x, axes, correction as i64))?;
            let mean = over(b, n, reduce::mean)?;
            n.give([spread, mean])
        },
        "linalg_vector_norm" | "norm" => |b, n| {
            let p = n.float(if n.name == "norm" { "p" } else { "ord" }, 2.0)?;
            over(b, n, |b, x, axes| ops::distance::norm(b, x, axes, p))
        },
        "linalg_norm" | "frobenius_norm" => |b, n| {
            let p = match n.optional("ord") {
                None | Some(Arg::Text("fro")) => None,
                Some(Arg::Text(ord)) => bail!(Unsupported, "the norm '{ord}' is not supported"),
                Some(_) => Some(n.float("ord", 2.0)?),
            };
            over(b, n, |b, x, axes| {
                let is_plain = p.is_none() || axes.len() == 1;
                ensure!(is_plain, Unsupported, "of a matrix, only the Frobenius norm is supported");
                ops::distance::norm(b, x, axes, p.unwrap_or(2.0))
            })
        },
        "max" => |b, n| extreme(b, n, ReduceOp::Max),
        "min" => |b, n| extreme(b, n, ReduceOp::Min),
        "argmax" => |b, n| position(b, n, ReduceOp::Max),
        "argmin" => |b, n| position(b, n, ReduceOp::Min),
        "cumsum" => |b, n| scan(b, n, ReduceOp::Sum),
        "cumprod" => |b, n| scan(b, n, ReduceOp::Prod),
        "logcumsumexp" => |b, n| {
            let x = n.with_axes(b, 0)?;
            ops::stateful::log_cumulative_sum_exp(b, x, n.axis("dim", 0, rank(b, x))?)
        },
        "cummax" | "cummin" => |b, n| {
            let (x, op) = (
                n.with_axes(b, 0)?,
                if n.name == "cummax" { ReduceOp::Max } else { ReduceOp::Min },
            );
            let results = ops::order::running_extreme(b, x, op, n.axis("dim", 0, rank(b, x))?)?;
            n.give(results)
        },
        "median" | "nanmedian" | "kthvalue" => |b, n| {
            let x = n.with_axes(b, 0)?;
            let x = if n.result_count() == 1 { flat(b, x)? } else { x };
            let axis = n.axis("dim", -1, rank(b, x))?;
            let both = match n.size_if_given(b, "k")? {
                Some(k) => top_k(b, x, k.clone(), axis, false)?
                    .map(|x| b.slice(x, axis, Span::new(&k - 1, 1))),
                None => ops::order::median(b, x, axis, n.name == "nanmedian")?.map(Ok),
            };
            let [value, position] = both.map(|y| kept(b, n, y?, &[axis]));
            n.give([value?, position?])
        },
        "sort" | "argsort" | "topk" | "msort" => |b, n| {
            let x = n.with_axes(b, 0)?;
            let axis = n.axis("dim", if n.name == "msort" { 0 } else { -1 }, rank(b, x))?;
            let k = n.size_if_given(b, "k")?.unwrap_or_else(|| b.shape(x)[axis].clone());
            let descending = n.flag("descending", false)? | n.flag("largest", n.name == "topk")?;
            let [values, positions] = top_k(b, x, k, axis, descending)?;
            if n.name == "argsort" { Ok(positions) } else { n.give([values, positions]) }
        },
        _ => return None,
    })
}

/// Bools are summed by "or", and multiplied by "and".
fn logical(b: &Builder, x: Value, op: ReduceOp) -> ReduceOp {
    match (b.dtype(x), op) {
        (DType::Bool, ReduceOp::Sum) => ReduceOp::Max,
        (DType::Bool, ReduceOp::Prod) => ReduceOp::Min,
        _ => op,
    }
}

fn over(
    b: &mut Builder,
    n: &mut Call,
    reduce: impl FnOnce(&mut Builder, Value, &[usize]) -> Result,
) -> Result {
    over_as(b, n, n.dtype()?.computed(), reduce)
}

/// Reduces the first operand, as this type, along `dim`.
fn over_as(
    b: &mut Builder,
    n: &mut Call,
    dtype: DType,
    reduce: impl FnOnce(&mut Builder, Value, &[usize]) -> Result,
) -> Result {
    let x = n.with_axes(b, 0)?;
    let (x, axes) = (b.cast(x, dtype)?, n.axes("dim", rank(b, x))?);
    let y = reduce(b, x, &axes)?;
    kept(b, n, y, &axes)
}

fn kept(b: &mut Builder, n: &mut Call, y: Value, axes: &[usize]) -> Result {
    if n.flag("keepdim", false)? { Ok(y) } else { without_axes(b, y, axes) }
}

/// Unlike the other reductions, these take an empty list to mean no axis.
fn truth(b: &mut Builder, n: &mut Call, op: ReduceOp) -> Result {
    if matches!(n.optional("dim"), Some(Arg::List(axes)) if axes.is_empty()) {
        n.ignore(&["keepdim"]);
        return b.cast(n.x()?, DType::Bool);
    }
    over_as(b, n, DType::Bool, |b, x, axes| b.reduce(op, x, axes))
}

fn extreme(b: &mut Builder, n: &mut Call, op: ReduceOp) -> Result {
    if n.optional("other").is_some() {
        return binary(b, n, op.binary());
    }
    if n.optional("dim").is_none() {
        return over(b, n, |b, x, axes| b.reduce(op, x, axes));
    }
    let x = n.with_axes(b, 0)?;
    let axis = n.axis("dim", 0, rank(b, x))?;
    let positions = position_of(b, x, op, axis, false)?;
    // The whole gradient goes to the element that the position names.
    let values = match op {
        ReduceOp::Max => b.composite(Composite::FirstMax(vec![axis]), &[x])?,
        _ => Places::along(b, x, axis, positions)?.gather(b, x)?,
    };
    let results = [kept(b, n, values, &[axis])?, kept(b, n, positions, &[axis])?];
    n.give(results)
}

fn position(b: &mut Builder, n: &mut Call, op: ReduceOp) -> Result {
    let x = n.with_axes(b, 0)?;
    let (all, count) = (n.axes("dim", rank(b, x))?, rank(b, x));
    let (x, axis) = if let [axis] = all[..] { (x, axis) } else { (b.along(x, 0, count)?, 0) };
    let positions = position_of(b, x, op, axis, false)?;
    kept(b, n, positions, &all)
}

fn scan(b: &mut Builder, n: &mut Call, op: ReduceOp) -> Result {
    let x = n.with_axes(b, 0)?;
    let x = b.cast(x, n.dtype()?)?;
    let x = b.cast(x, b.dtype(x).computed())?;
    running(b, x, logical(b, x, op), n.axis("dim", 0, rank(b, x))?, false)
}
