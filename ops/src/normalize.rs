//! What the normalisations need besides their composites, and those that have none.

use crate::activation::clip;
use crate::arithmetic::rsqrt;
use crate::pad::{never_empty, pad_axis};
use crate::pointwise::reciprocal_deviation;
use crate::prelude::*;
use crate::reduce::{p_norm, position_where, variance};

/// 1 at the first maximum over these axes, and 0 elsewhere.
pub fn hardmax(b: &mut Builder, x: Value, axes: &[usize]) -> Result {
    let (dtype, mut within) = (b.dtype(x), vec![Size::ONE; rank(b, x)]);
    axes.iter().for_each(|&axis| within[axis] = b.shape(x)[axis].clone());
    let (positions, max) = (numbered(b, &within)?, b.reduce(ReduceOp::Max, x, axes)?);
    let first = position_where(b, [x, max, positions], ReduceOp::Min, axes)?;
    formula(b, [positions], |[positions]| positions.equals(first).cast(dtype))
}

/// `x - mean`.
pub fn less_mean(b: &mut Builder, x: Value, axes: &[usize]) -> Result {
    of_reals(b, x, |x| x - x.with(|b, x| b.mean(x, axes)))
}

/// `(x - mean) / (sqrt(variance) + epsilon)`.
pub fn mean_variance(b: &mut Builder, x: Value, axes: &[usize], epsilon: f64) -> Result {
    of_reals(b, x, |x| {
        let variance = x.with(|b, x| variance(b, x, axes, 0));
        x.with(|b, x| less_mean(b, x, axes)) / (variance.map(Sqrt) + epsilon)
    })
}

/// What a layer norm subtracts, and what it then multiplies by.
pub fn statistics(b: &mut Builder, x: Value, axes: &[usize], epsilon: f64) -> Result<[Value; 2]> {
    let variance = variance(b, x, axes, 0)?;
    Ok([b.mean(x, axes)?, reciprocal_deviation(b, variance, epsilon)?])
}

/// What an RMS norm multiplies by.
pub fn reciprocal_rms(b: &mut Builder, x: Value, axes: &[usize], epsilon: f64) -> Result {
    of_reals(b, x, |x| ((x * x).with(|b, x| b.mean(x, axes)) + epsilon).with(rsqrt))
}

/// For a batch norm that trains: the mean and the variance of the batch, and then the `running` ones
/// after they have kept a share `momentum` of themselves.
pub fn batch_statistics(
    b: &mut Builder,
    x: Value,
    running: [Value; 2],
    momentum: f64,
) -> Result<[Value; 4]> {
    let axes: Vec<usize> = (0..rank(b, x)).filter(|&axis| axis != 1).collect();
    let (wide, mut results) = (b.dtype(x).computed(), [x; 4]);
    let x = b.cast(x, wide)?;
    for (at, moment) in [b.mean(x, &axes)?, variance(b, x, &axes, 0)?].into_iter().enumerate() {
        let (moment, old) = (without_axes(b, moment, &axes)?, b.cast(running[at], wide)?);
        results[at + 2] =
            formula(b, [old, moment], |[old, new]| old * momentum + new * (1.0 - momentum))?;
        // A choice that is never taken tells a trainer which weight holds the running statistic.
        let always = b.scalar(Scalar::from_int(DType::Bool, 1));
        results[at] = b.select(always, moment, old)?;
    }
    Ok(results)
}

/// `x` over its `norm`, and 0 where that is 0. There is no epsilon.
pub fn over_norm(
    b: &mut Builder,
    x: Value,
    norm: impl Fn(&mut Builder, Value) -> Result,
) -> Result {
    of_reals(b, x, |x| {
        let norm = x.with(norm);
        (x / norm).unless(norm.equals(0.0), 0.0)
    })
}

/// `x` over its p-norm along these axes, which counts as at least `least`.
pub fn over_p_norm(b: &mut Builder, x: Value, axes: &[usize], p: f64, least: f64) -> Result {
    let norm = |b: &mut Builder, x| {
        let norm = p_norm(b, x, p, |b, x| b.reduce(ReduceOp::Sum, x, axes))?;
        let least = b.number(norm, least);
        clip(b, norm, [Some(least), None])
    };
    of_reals(b, x, |x| x / x.with(norm))
}

/// `x / (bias + alpha * mean(x * x))^beta`, where the mean is over the channels within `reach` before
/// and after each.
pub fn local_response(
    b: &mut Builder,
    x: Value,
    reach: [usize; 2],
    [alpha, beta, bias]: [f64; 3],
) -> Result {
    let (rank, size) = (rank(b, x), reach[0] + reach[1] + 1);
    ensure!(rank > 1, Model, "{} has no axis of channels", b[x].ty);
    let sums = |b: &mut Builder, squares| {
        let (channels, squares) = (b.shape(x)[1].clone(), never_empty(b, squares, 1)?);
        let padded = pad_axis(b, squares, 1, reach.map(Size::from).into(), 0.0)?;
        let windows = b.add(Op::Window(WindowSpec::new(1, size.into(), 1, 1)), &[padded])?;
        let windows = b.slice(windows, 1, Span::new(0, channels))?;
        reduced(b, ReduceOp::Sum, windows, &[rank])
    };
    of_reals(b, x, |x| x / ((x * x).with(sums) * (alpha / size as f64) + bias).pow(beta))
}

/// `direction`, scaled to have these lengths along some axes.
pub fn with_length(b: &mut Builder, [direction, lengths]: [Value; 2], axes: &[usize]) -> Result {
    let own = crate::reduce::length(b, direction, axes)?;
    formula(b, [direction, lengths, own], |[x, lengths, own]| x * (lengths / own))
}
