//! Normalisations. Variances are biased, and half types are computed in f32.

use tenfuse_ops::normalize::{local_response, over_p_norm};

use super::prelude::*;
use super::promote::in_reals;
use super::{Axes, full_like, ones, zeros};

functions! {
    /// `x / sqrt(max(sum(x * x), eps))` over these axes.
    l2_normalize(x, axes: impl Into<Axes>, eps: f64) =
        apply(Composite::L2Normalize(axes.into().of(x)?, Real(eps)), x, &[], &[]);
    /// `x` over its p-norm along these axes, which counts as at least `eps`.
    normalize(x, p: f64, axes: impl Into<Axes>, eps: f64) = {
        ensure!(p > 0.0 && p.is_finite(), Model, "p must be positive and finite, not {p}");
        let axes = axes.into().of(x)?;
        in_reals(x, |b, x| over_p_norm(b, x, &axes, p, eps))
    };
    /// `x / (k + alpha * mean(x * x))^beta`, where the mean is over the `size` channels around each.
    local_response_norm(x, size: usize, alpha: f64, beta: f64, k: f64) = {
        ensure!((1..=i32::MAX as usize).contains(&size), Model, "the size cannot be {size}");
        in_reals(x, |b, x| local_response(b, x, [size / 2, (size - 1) / 2], [alpha, beta, k]))
    };
}

/// Adds a composite on `x` and on parameters that must have `shape`.
fn apply(composite: Composite, x: &Var, parameters: &[Var], shape: &[Size]) -> Result<Var> {
    let parameters = values(parameters)?;
    build([x], |b, [x]| {
        let mut operands = vec![x];
        for parameter in parameters {
            let complaint = format!("{} does not have the shape {shape:?}", b[parameter].ty);
            operands.push(b.conform(parameter, shape, &complaint)?);
        }
        b.composite(composite, &operands)
    })
}

/// `x` with `shape` as its last sizes, and their axes.
fn trailing(x: &Var, shape: &[Size]) -> Result<(Var, Vec<usize>)> {
    let own = x.shape()?;
    let complaint = format!("the last sizes must be {shape:?}");
    ensure!(shape.len() <= own.len(), Model, "{complaint}");
    let first = own.len() - shape.len();
    let x = build([x], |b, [x]| b.conform(x, &[&own[..first], shape].concat(), &complaint))?;
    Ok((x, (first..own.len()).collect()))
}

functions! {
    /// `(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axes, which have `shape`.
    layer_norm(x, shape: &[Size], weight: Option<Var>, bias: Option<Var>, eps: f64) = {
        let (x, axes) = trailing(x, shape)?;
        let Some(weight) = weight.or_else(|| Some(full_like(bias.as_ref()?, 1))) else {
            return apply(Composite::Standardize(axes, Real(eps)), &x, &[], &[]);
        };
        let parameters: Vec<Var> = [weight].into_iter().chain(bias).collect();
        apply(Composite::LayerNorm(axes, Real(eps)), &x, &parameters, shape)
    };
    /// `x / sqrt(mean(x * x) + eps) * weight`, over the last axes, which have `shape`.
    rms_norm(x, shape: &[Size], weight: Option<Var>, eps: f64) = {
        let (x, axes) = trailing(x, shape)?;
        let composite = if weight.is_some() { Composite::RmsNorm } else { Composite::RmsNormalize };
        apply(composite(axes, Real(eps)), &x, weight.as_slice(), shape)
    };
}

/// Adds a composite whose operands after `x` have one element for each channel.
fn per_channel(
    composite: Composite,
    x: &Var,
    [weight, bias]: [Option<Var>; 2],
    statistics: &[Var],
) -> Result<Var> {
    let (mut shape, dtype) = (x.shape()?, x.dtype()?);
    ensure!(shape.len() >= 2, Model, "the input must have a batch and channels");
    if let Some(given) = weight.iter().chain(statistics).next() {
        shape[1] = given.size(0);
    }
    let x = build([x], |b, [x]| b.conform(x, &shape, "the channels do not match the parameters"))?;
    let channels = &shape[1..2];
    let weight = weight.unwrap_or_else(|| ones(channels, dtype));
    let bias = bias.unwrap_or_else(|| zeros(channels, dtype));
    apply(composite, &x, &[&[weight, bias], statistics].concat(), channels)
}

/// Standardises each group of channels in each sample, and then scales and shifts each channel.
#[track_caller]
pub fn group_norm(
    x: impl Into<Var>,
    groups: usize,
    weight: Option<Var>,
    bias: Option<Var>,
    eps: f64,
) -> Var {
    let composite = Composite::GroupNorm(groups, Real(eps));
    step("group_norm", [x.into()], |[x]| per_channel(composite, x, [weight, bias], &[]))
}

/// Standardises each channel of each sample, and then scales and shifts it.
#[track_caller]
pub fn instance_norm(x: impl Into<Var>, weight: Option<Var>, bias: Option<Var>, eps: f64) -> Var {
    let composite = Composite::InstanceNorm(Real(eps));
    step("instance_norm", [x.into()], |[x]| per_channel(composite, x, [weight, bias], &[]))
}

/// Standardises each channel by its running statistics, and then scales and shifts it. Training mode
/// uses those of the batch, and moves the running ones towards them by `momentum`.
#[track_caller]
pub fn batch_norm(
    x: impl Into<Var>,
    running_mean: impl Into<Var>,
    running_var: impl Into<Var>,
    weight: Option<Var>,
    bias: Option<Var>,
    momentum: f64,
    eps: f64,
) -> Var {
    let composite = Composite::BatchNorm { epsilon: Real(eps), momentum: Real(momentum) };
    step("batch_norm", [x.into(), running_mean.into(), running_var.into()], |[x, mean, var]| {
        per_channel(composite, x, [weight, bias], &[mean.clone(), var.clone()])
    })
}
