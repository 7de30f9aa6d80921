//! Losses.

use tenfuse_ops::loss::{self, Classes, Reduction};

use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "mse_loss" => {
            |b, n| operands(b, n).and_then(|both| loss::squared_error(b, both, reduction(n)?))
        }
        "l1_loss" => {
            |b, n| operands(b, n).and_then(|both| loss::absolute_error(b, both, reduction(n)?))
        }
        "binary_cross_entropy" => |b, n| {
            let both = operands(b, n)?;
            let each = loss::binary_cross_entropy(b, both, Reduction::None)?;
            weighted(b, n, each)
        },
        "binary_cross_entropy_with_logits" => |b, n| {
            let (both, positive) = (operands(b, n)?, n.wide_if_given(b, "pos_weight")?);
            let each = loss::logistic(b, both, positive, Reduction::None)?;
            weighted(b, n, each)
        },
        "cross_entropy_loss" | "nll_loss_nd" | "nll_loss" | "nll_loss2d" => |b, n| {
            let (x, target) = (n.wide(b, 0)?, n.tensor("target")?);
            let (is_soft, ignored) = (b.dtype(target).is_float(), n.int("ignore_index", -100)?);
            let target = if is_soft { b.cast(target, b.dtype(x))? } else { target };
            let classes = Classes {
                weight: n.wide_if_given(b, "weight")?,
                ignored: (!is_soft).then_some(ignored),
                reduction: reduction(n)?,
                smoothing: n.float("label_smoothing", 0.0)?,
            };
            match n.name {
                "cross_entropy_loss" => Ok(classes.cross_entropy(b, x, target)?[0]),
                _ => classes.negative_log_likelihood(b, x, target),
            }
        },
        _ => return None,
    })
}

fn operands(b: &mut Builder, n: &mut Call) -> Result<[Value; 2]> {
    let both = [n.wide(b, 0)?, n.wide(b, 1)?];
    let [first, second] = both.map(|x| b.shape(x).to_vec());
    let shape = b.broadcast_shapes(&first, &second)?;
    Ok([b.broadcast_to(both[0], &shape)?, b.broadcast_to(both[1], &shape)?])
}

fn reduction(n: &mut Call) -> Result<Reduction> {
    Ok(match n.int("reduction", 1)? {
        0 => Reduction::None,
        1 => Reduction::Mean,
        2 => Reduction::Sum,
        other => bail!(Model, "the reduction cannot be {other}"),
    })
}

fn weighted(b: &mut Builder, n: &mut Call, each: Value) -> Result {
    let each =
        n.wide_if_given(b, "weight")?.map_or(Ok(each), |weight| b.binary(Mul, each, weight))?;
    reduction(n)?.apply(b, each)
}
