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
        "smooth_l1_loss" => |b, n| {
            let both = operands(b, n)?;
            loss::smooth_absolute_error(b, both, n.float("beta", 1.0)?, reduction(n)?)
        },
        "huber_loss" => |b, n| {
            let both = operands(b, n)?;
            loss::huber(b, both, n.float("delta", 1.0)?, reduction(n)?)
        },
        "kl_div" => |b, n| {
            let both = operands(b, n)?;
            loss::divergence(b, both, n.flag("log_target", false)?, reduction(n)?)
        },
        "poisson_nll_loss" => |b, n| {
            let (both, epsilon) = (operands(b, n)?, n.float("eps", 1e-8)?);
            let epsilon = (!n.flag("log_input", true)?).then_some(epsilon);
            loss::poisson(b, both, epsilon, n.flag("full", false)?, reduction(n)?)
        },
        "soft_margin_loss" => {
            |b, n| operands(b, n).and_then(|both| loss::soft_margin(b, both, reduction(n)?))
        }
        "hinge_embedding_loss" => |b, n| {
            let both = operands(b, n)?;
            loss::hinge(b, both, n.float("margin", 1.0)?, reduction(n)?)
        },
        "margin_ranking_loss" | "cosine_embedding_loss" => |b, n| {
            let all = [n.wide(b, 0)?, n.wide(b, 1)?, n.wide(b, 2)?];
            let loss = if n.name == "margin_ranking_loss" {
                loss::ranking
            } else {
                loss::cosine_embedding
            };
            loss(b, all, n.float("margin", 0.0)?, reduction(n)?)
        },
        "triplet_margin_loss" => |b, n| {
            let all = [n.wide(b, 0)?, n.wide(b, 1)?, n.wide(b, 2)?];
            let numbers = [n.float("margin", 1.0)?, n.float("p", 2.0)?, n.float("eps", 1e-6)?];
            loss::triplet(b, all, numbers, n.flag("swap", false)?, reduction(n)?)
        },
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

/// The first two operands, in one shape.
pub(super) fn operands(b: &mut Builder, n: &mut Call) -> Result<[Value; 2]> {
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
