//! Activation functions, softmax and dropout.

use tenfuse_ops::{activation, gradients, pointwise};

use super::derived::pullback;
use super::pointwise::of_one;
use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "relu" => |b, n| activation::relu(b, n.x()?),
        "relu6" => |b, n| activation::capped_relu(b, n.x()?, 6.0),
        "hardtanh" => |b, n| {
            let (x, low, high) = (n.x()?, n.float("min_val", -1.0)?, n.float("max_val", 1.0)?);
            if low == 0.0 {
                return activation::capped_relu(b, x, high);
            }
            let bounds = [low, high].map(|bound| Some(b.number(x, bound)));
            activation::clip(b, x, bounds)
        },
        "gelu" => |b, n| b.composite(gelu(n)?, &[n.x()?]),
        "gelu_backward" => |b, n| {
            let (g, x, gelu) = (n.x()?, n.tensor(1)?, gelu(n)?);
            n.give(pullback(b, g, [(x, true)], |b, x| b.composite(gelu, &x))?)
        },
        "silu" => of_one!(|b, x| activation::swish(b, x, 1.0)),
        "mish" => of_one!(activation::mish),
        "hardsigmoid" => of_one!(activation::hardsigmoid),
        "hardswish" => of_one!(activation::hardswish),
        "log_sigmoid" => of_one!(activation::logsigmoid),
        "softplus" => |b, n| {
            pointwise::softplus_below(b, n.x()?, n.float("beta", 1.0)?, n.float("threshold", 20.0)?)
        },
        "leaky_relu" => |b, n| activation::leaky_relu(b, n.x()?, n.float("negative_slope", 0.01)?),
        "prelu" => |b, n| {
            let (x, weight) = (n.typed(b, 0)?, n.typed(b, 1)?);
            let slope = match rank(b, x) {
                ..2 => ops::single(b, weight)?,
                rank => b.along(weight, 1, rank)?,
            };
            activation::prelu(b, x, slope)
        },
        "elu" => |b, n| {
            let (alpha, gain) = (n.float("alpha", 1.0)?, n.float("scale", 1.0)?);
            activation::elu(b, n.x()?, alpha, n.float("input_scale", 1.0)?.recip(), gain)
        },
        "celu" => |b, n| {
            let alpha = n.float("alpha", 1.0)?;
            activation::elu(b, n.x()?, alpha, alpha, 1.0)
        },
        "selu" => |b, n| activation::selu(b, n.x()?),
        "threshold" => |b, n| activation::threshold(b, n.x()?, n.float(1, 0.0)?, n.float(2, 0.0)?),
        "hardshrink" | "softshrink" => |b, n| {
            let limit = n.float("lambd", 0.5)?;
            activation::shrink(
                b,
                n.x()?,
                limit,
                if n.name == "softshrink" { limit } else { 0.0 },
                true,
            )
        },
        "glu" => |b, n| {
            let x = n.x()?;
            activation::glu(b, x, n.axis("dim", -1, rank(b, x))?)
        },
        "softmax" | "_softmax" | "special_softmax" => |b, n| softmax(b, n, Composite::Softmax),
        "log_softmax" | "_log_softmax" | "special_log_softmax" => {
            |b, n| softmax(b, n, Composite::LogSoftmax)
        }
        "_safe_softmax" => |b, n| {
            let (x, weights) = (n.with_axes(b, 0)?, softmax(b, n, Composite::Softmax)?);
            pointwise::zero_if_all_hidden(b, [x, weights], n.axis("dim", 0, rank(b, x))?)
        },
        "_softmax_backward_data" | "_log_softmax_backward_data" => |b, n| {
            let (g, y) = (n.with_axes(b, 0)?, n.with_axes(b, 1)?);
            let (axes, wide) = ([n.axis("dim", 0, rank(b, y))?], b.dtype(y).computed());
            let (g, y) = (b.cast(g, wide)?, b.cast(y, wide)?);
            n.ignore(&["input_dtype"]);
            match n.name {
                "_softmax_backward_data" => gradients::of_softmax(b, [g, y], &axes),
                _ => b
                    .unary(UnaryOp::Exp, y)
                    .and_then(|y| gradients::of_log_softmax(b, [g, y], &axes)),
            }
        },
        "dropout" | "native_dropout" => dropout,
        "feature_dropout" | "alpha_dropout" | "feature_alpha_dropout" => |b, n| {
            let (x, share) = (n.x()?, n.float("p", 0.0)?);
            let mut shape = b.shape(x).to_vec();
            if n.name.starts_with("feature") {
                shape.iter_mut().skip(2).for_each(|size| *size = Size::ONE);
            }
            if !n.flag("train", false)? || share == 0.0 {
                n.gives_views = true;
                let can_train = n.name == "feature_dropout" && share > 0.0 && share < 1.0;
                return if can_train {
                    ops::random::idle_dropout(b, x, &shape, share)
                } else {
                    Ok(x)
                };
            }
            n.source(b)?.shared_dropout(b, x, &shape, share, n.name.contains("alpha"))
        },
        "rrelu" => |b, n| {
            let trains = n.flag("training", false)?;
            ensure!(!trains, Unsupported, "it is supported only in evaluation mode");
            let slope = n.float("lower", 1.0 / 8.0)?.midpoint(n.float("upper", 1.0 / 3.0)?);
            activation::leaky_relu(b, n.x()?, slope)
        },
        _ => return None,
    })
}

fn gelu(n: &mut Call) -> Result<Composite> {
    let is_tanh = n.choice("approximate", &[("none", false), ("tanh", true)])?;
    Ok(if is_tanh { Composite::GeluTanh } else { Composite::Gelu })
}

fn softmax(b: &mut Builder, n: &mut Call, composite: fn(Vec<usize>) -> Composite) -> Result {
    let x = n.with_axes(b, 0)?;
    let x = b.cast(x, n.dtype()?)?;
    b.composite(composite(vec![n.axis("dim", 0, rank(b, x))?]), &[x])
}

/// In evaluation mode it stays in the graph, for a trainer to turn on.
fn dropout(b: &mut Builder, n: &mut Call) -> Result {
    let (x, share) = (n.x()?, n.arg("p")?);
    if n.flag("train", true)? && share.constant() != Some(0.0) {
        let ratio = share.to(b, DType::F32)?;
        let results = n.source(b)?.dropout(b, x, ratio)?;
        return n.give(results);
    }
    n.gives_views = n.name == "dropout";
    let y = match share.constant().filter(|share| (0.0..1.0).contains(share) && *share > 0.0) {
        Some(share) => b.composite(Composite::Dropout(Real(share)), &[x])?,
        None => x,
    };
    let kept = Arg::Int(Size::ONE).to(b, DType::Bool)?;
    n.give([y, ops::spread_over(b, kept, x)?])
}
