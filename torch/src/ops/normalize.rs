//! Normalisations, and their backward forms.

use tenfuse_ops::normalize::{batch_statistics, statistics};
use tenfuse_ops::{gradients, pointwise};

use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "layer_norm" | "native_layer_norm" => layer_norm,
        "rms_norm" => |b, n| {
            let x = n.typed(b, 0)?;
            let least = if b.dtype(x) == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
            let (axes, epsilon) = (trailing(b, n, x)?, Real(n.float("eps", least)?));
            match n.typed_if_given(b, "weight")? {
                Some(weight) => b.composite(Composite::RmsNorm(axes, epsilon), &[x, weight]),
                None => b.composite(Composite::RmsNormalize(axes, epsilon), &[x]),
            }
        },
        "group_norm" | "native_group_norm" => group_norm,
        "instance_norm" => |b, n| {
            if !n.flag("use_input_stats", true)? {
                return batch_norm(b, n);
            }
            n.ignore(&["momentum"]);
            let (x, epsilon) = (n.wide(b, 0)?, Real(n.float("eps", 1e-5)?));
            let [weight, bias] = per_channel(b, n, x)?;
            b.composite(Composite::InstanceNorm(epsilon), &[x, weight, bias])
        },
        "batch_norm"
        | "native_batch_norm"
        | "_native_batch_norm_legit"
        | "_native_batch_norm_legit_no_training"
        | "_native_batch_norm_legit_functional" => batch_norm,
        "_batch_norm_with_update"
        | "_batch_norm_with_update_functional"
        | "_batch_norm_no_update" => |b, n| {
            let stand_in = batch_norm(b, n)?;
            // The fourth result is a workspace, which is empty on the CPU.
            let workspace = Arg::Tensor(zeros(b, DType::U8, &[Size::ZERO])?);
            n.results.iter_mut().for_each(|all| all.insert(3, workspace.clone()));
            Ok(stand_in)
        },
        "_weight_norm" => |b, n| {
            let (both, kept) = ([n.wide(b, 0)?, n.wide(b, 1)?], n.int("dim", 0)?);
            // To PyTorch, -1 means no axis.
            let kept = (kept != -1).then(|| ops::axis(kept, rank(b, both[0]))).transpose()?;
            let axes = Vec::from_iter((0..rank(b, both[0])).filter(|&axis| Some(axis) != kept));
            ops::normalize::with_length(b, both, &axes)
        },
        "native_layer_norm_backward" => |b, n| {
            let (g, x) = (widened(b, n, "grad_out")?, widened(b, n, "input")?);
            let axes = trailing(b, n, x)?;
            let others = Vec::from_iter(0..rank(b, x) - axes.len());
            let saved = [widened(b, n, "mean")?, widened(b, n, "rstd")?];
            let weight = n.optional("weight").map(|_| widened(b, n, "weight")).transpose()?;
            n.ignore(&["bias"]);
            let [dx, dw, db] =
                gradients::of_affine_norm(b, [g, x], saved, weight, Some(&axes), &others)?;
            let all = [dx, without_axes(b, dw, &others)?, without_axes(b, db, &others)?];
            masked(n, all)
        },
        "native_batch_norm_backward" => batch_norm_backward,
        "native_group_norm_backward" => group_norm_backward,
        _ => return None,
    })
}

/// A tensor in the type in which it is computed.
fn widened(b: &mut Builder, n: &mut Call, name: &str) -> Result {
    let x = n.tensor(name)?;
    b.cast(x, b.dtype(x).computed())
}

fn masked(n: &mut Call, all: [Value; 3]) -> Result {
    let wanted = n.output_mask()?;
    n.give(all.into_iter().zip(wanted).map(|(gradient, is_wanted)| is_wanted.then_some(gradient)))
}

/// The axes that `normalized_shape` covers.
fn trailing(b: &mut Builder, n: &mut Call, x: Value) -> Result<Vec<usize>> {
    let first = rank(b, x).checked_sub(n.list("normalized_shape")?.len());
    Ok((first.ok_or_else(|| error!(Model, "the input has too few axes"))?..rank(b, x)).collect())
}

fn channels(b: &Builder, x: Value) -> Result<Size> {
    b.shape(x).get(1).cloned().ok_or_else(|| error!(Model, "the input has no channels"))
}

/// The weight and the bias, which by default change nothing.
fn per_channel(b: &mut Builder, n: &mut Call, x: Value) -> Result<[Value; 2]> {
    let (shape, dtype) = ([channels(b, x)?], b.dtype(x));
    let [weight, bias] = [("weight", 1.0), ("bias", 0.0)].map(|(name, default)| {
        let given = n.optional(name).unwrap_or(Arg::Float(default)).to(b, dtype)?;
        b.broadcast_to(given, &shape)
    });
    Ok([weight?, bias?])
}

fn layer_norm(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.wide(b, 0)?;
    let (axes, epsilon) = (trailing(b, n, x)?, n.float("eps", 1e-5)?);
    let (weight, bias) = (n.wide_if_given(b, "weight")?, n.wide_if_given(b, "bias")?);
    let y = match weight {
        Some(weight) => {
            let operands = Vec::from_iter([x, weight].into_iter().chain(bias));
            b.composite(Composite::LayerNorm(axes.clone(), Real(epsilon)), &operands)?
        }
        None => {
            let y = b.composite(Composite::Standardize(axes.clone(), Real(epsilon)), &[x])?;
            ops::plus(b, y, bias)?
        }
    };
    if n.result_count() == 1 {
        return Ok(y);
    }
    let [mean, scale] = statistics(b, x, &axes, epsilon)?;
    n.give([y, mean, scale])
}

/// From `[batch, channels, ..]` to `[batch, groups, channels in a group, ..]`.
fn in_groups(b: &mut Builder, x: Value, groups: usize) -> Result {
    let each = channels(b, x)?.floor_div(groups);
    let shape = [&b.shape(x)[..1], &[groups.into(), each], &b.shape(x)[2..]].concat();
    b.reshape(x, &shape)
}

fn group_norm(b: &mut Builder, n: &mut Call) -> Result {
    let (x, epsilon) = (n.wide(b, 0)?, n.float("eps", 1e-5)?);
    let groups = n.count(if n.name == "group_norm" { "num_groups" } else { "group" }, 1)?;
    n.ignore(&["N", "C", "HxW"]);
    let [weight, bias] = per_channel(b, n, x)?;
    let y = b.composite(Composite::GroupNorm(groups, Real(epsilon)), &[x, weight, bias])?;
    if n.result_count() == 1 {
        return Ok(y);
    }
    let grouped = in_groups(b, x, groups)?;
    let axes = Vec::from_iter(2..rank(b, grouped));
    let [mean, scale] = statistics(b, grouped, &axes, epsilon)?.map(|x| without_axes(b, x, &axes));
    n.give([y, mean?, scale?])
}

fn group_norm_backward(b: &mut Builder, n: &mut Call) -> Result {
    let (g, x, groups) =
        (widened(b, n, "grad_out")?, widened(b, n, "input")?, n.count("group", 1)?);
    n.ignore(&["N", "C", "HxW"]);
    let (shape, both) = (b.shape(x).to_vec(), [in_groups(b, g, groups)?, in_groups(b, x, groups)?]);
    let (own, ones) = (b.shape(both[1]).to_vec(), vec![Size::ONE; shape.len() - 2]);
    let [mean, scale] = ["mean", "rstd"].map(|name| {
        let saved = widened(b, n, name)?;
        b.reshape(saved, &[&own[..2], &[Size::ONE], &ones].concat())
    });
    let weight = n.optional("weight").map(|_| {
        let weight = widened(b, n, "weight")?;
        b.reshape(weight, &[&own[1..3], &ones].concat())
    });
    let (axes, others) =
        (Vec::from_iter(2..own.len()), Vec::from_iter([0].into_iter().chain(3..own.len())));
    let [dx, dw, db] = gradients::of_affine_norm(
        b,
        both,
        [mean?, scale?],
        weight.transpose()?,
        Some(&axes),
        &others,
    )?;
    masked(n, [b.reshape(dx, &shape)?, flat(b, dw)?, flat(b, db)?])
}

fn batch_norm(b: &mut Builder, n: &mut Call) -> Result {
    let (x, epsilon, momentum) = (n.wide(b, 0)?, n.float("eps", 1e-5)?, n.float("momentum", 0.1)?);
    let [weight, bias] = per_channel(b, n, x)?;
    let running = n.wide_if_given(b, "running_mean")?.zip(n.wide_if_given(b, "running_var")?);
    let norm = Composite::BatchNorm { epsilon: Real(epsilon), momentum: Real(momentum) };
    if !n.flag("training", n.name.contains("with_update"))? {
        let (mean, variance) =
            running.ok_or_else(|| error!(Model, "there are no running statistics"))?;
        let nothing = zeros(b, b.dtype(x), &[Size::ZERO])?;
        return n.give([
            b.composite(norm, &[x, weight, bias, mean, variance])?,
            nothing,
            nothing,
            mean,
            variance,
        ]);
    }
    let [mean, variance, next_mean, _] =
        batch_statistics(b, x, running.map_or([bias, weight], Into::into), 1.0 - momentum)?;
    let y = b.composite(norm, &[x, weight, bias, mean, variance])?;
    let mut results = vec![y, mean, pointwise::reciprocal_deviation(b, variance, epsilon)?];
    if let Some((_, old)) = running {
        let count: Size = b
            .shape(x)
            .iter()
            .enumerate()
            .filter(|&(at, _)| at != 1)
            .map(|(_, size)| size)
            .product();
        let next_variance = pointwise::running_variance(b, [old, variance], &count, momentum)?;
        results.extend([next_mean, next_variance]);
        if !n.name.ends_with("functional") {
            n.writes = vec![("running_mean", next_mean), ("running_var", next_variance)];
        }
    }
    n.give(results)
}

fn batch_norm_backward(b: &mut Builder, n: &mut Call) -> Result {
    let (g, x, trains) =
        (widened(b, n, "grad_out")?, widened(b, n, "input")?, n.flag("train", false)?);
    let (count, epsilon) = (rank(b, x), n.float("eps", 1e-5)?);
    channels(b, x)?;
    n.ignore(&["running_mean", "running_var", "save_mean", "save_invstd"]);
    let has_weight = n.optional("weight").is_some();
    let mut channelwise = |name: &str| widened(b, n, name).and_then(|each| b.along(each, 1, count));
    let weight = has_weight.then(|| channelwise("weight")).transpose()?;
    let saved = match trains {
        true => [channelwise("save_mean")?, channelwise("save_invstd")?],
        false => {
            let (mean, variance) = (channelwise("running_mean")?, channelwise("running_var")?);
            [mean, pointwise::reciprocal_deviation(b, variance, epsilon)?]
        }
    };
    let axes = Vec::from_iter((0..count).filter(|&axis| axis != 1));
    let [dx, dw, db] =
        gradients::of_affine_norm(b, [g, x], saved, weight, trains.then_some(&axes), &axes)?;
    masked(n, [dx, flat(b, dw)?, flat(b, db)?])
}
