//! Losses.

use std::f64::consts::TAU;

use crate::activation::{clip, softplus};
use crate::distance::pairwise;
use crate::index::Places;
use crate::pointwise::times_log;
use crate::prelude::*;

/// What keeps the gradient of [`binary_cross_entropy`] finite.
const LEAST_VARIANCE: f64 = 1e-12;

/// How the losses of the elements combine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Into their mean.
    #[default]
    Mean,
    /// Into their sum.
    Sum,
    /// They do not.
    None,
}

impl Reduction {
    /// Combines them.
    pub fn apply(self, b: &mut Builder, losses: Value) -> Result {
        let axes = Vec::from_iter(0..rank(b, losses));
        let total = match self {
            Self::Mean => b.mean(losses, &axes)?,
            Self::Sum => b.reduce(ReduceOp::Sum, losses, &axes)?,
            Self::None => return Ok(losses),
        };
        single(b, total)
    }
}

/// A target that broadcast would give a wrong loss without a sign, so it must fit exactly.
fn fitted(b: &mut Builder, target: Value, shape: &[Size], dtype: DType) -> Result {
    let target = b.conform(target, shape, "the target has the wrong shape")?;
    b.cast(target, dtype)
}

/// A loss that compares each element of the input with that of the target.
fn pointwise(
    b: &mut Builder,
    [input, target]: [Value; 2],
    reduction: Reduction,
    loss: impl for<'f> FnOnce([Term<'f>; 2]) -> Term<'f>,
) -> Result {
    ensure!(b.dtype(input).is_float(), Model, "the input must hold floats");
    widened(b, input, |b, input| {
        let TensorType { dtype, shape, .. } = b[input].ty.clone();
        let target = fitted(b, target, &shape, dtype)?;
        let losses = formula(b, [input, target], loss)?;
        reduction.apply(b, losses)
    })
}

/// `(input - target)^2`.
pub fn squared_error(b: &mut Builder, operands: [Value; 2], reduction: Reduction) -> Result {
    pointwise(b, operands, reduction, |[x, y]| (x - y).with(|b, x| b.binary(Mul, x, x)))
}

/// `|input - target|`.
pub fn absolute_error(b: &mut Builder, operands: [Value; 2], reduction: Reduction) -> Result {
    pointwise(b, operands, reduction, |[x, y]| (x - y).map(Abs))
}

/// The cross entropy of probabilities, whose logarithms count as at least -100.
pub fn binary_cross_entropy(b: &mut Builder, operands: [Value; 2], reduction: Reduction) -> Result {
    // The logarithm never sees a 0, which would make the gradient NaN.
    fn floored(p: Term) -> Term {
        let log = p.unless(p.equals(0.0), 1.0).map(Log).with(|b, log| {
            let least = b.number(log, -100.0);
            clip(b, log, [Some(least), None])
        });
        log.unless(p.equals(0.0), -100.0)
    }
    pointwise(b, operands, reduction, |[p, y]| {
        // At the ends the slope comes from a term whose value is 0.
        let fixed = p.with(|b, p| b.composite(Composite::StopGradient, &[p]));
        let at_end = (p * (1.0 - p)).below(LEAST_VARIANCE);
        let slope = p.like(0.0).unless(at_end, (p - fixed) * (fixed - y) / LEAST_VARIANCE);
        let p = p.unless(at_end, fixed);
        (y - 1.0) * floored(1.0 - p) - y * floored(p) + slope
    })
}

/// [`binary_cross_entropy`] of the sigmoid of the input, without overflow. `weight` broadcasts, and
/// scales the loss of the positive targets.
pub fn logistic(
    b: &mut Builder,
    operands: [Value; 2],
    weight: Option<Value>,
    reduction: Reduction,
) -> Result {
    let weight = weight.map(|x| b.cast(x, b.dtype(operands[0]).computed())).transpose()?;
    pointwise(b, operands, reduction, |[x, y]| {
        let positive =
            weight.into_iter().fold(y * (-x).with(softplus), |loss, weight| loss * weight);
        positive + (1.0 - y) * x.with(softplus)
    })
}

/// Half the squared error up to an error of `delta`, and a straight line from there.
pub fn huber(b: &mut Builder, operands: [Value; 2], delta: f64, reduction: Reduction) -> Result {
    pointwise(b, operands, reduction, |[x, y]| rounded_error(x - y, delta))
}

/// The absolute error less `beta / 2`, whose corner is a parabola up to an error of `beta`.
pub fn smooth_absolute_error(
    b: &mut Builder,
    operands: [Value; 2],
    beta: f64,
    reduction: Reduction,
) -> Result {
    match beta {
        0.0 => absolute_error(b, operands, reduction),
        _ => pointwise(b, operands, reduction, |[x, y]| rounded_error(x - y, beta) / beta),
    }
}

fn rounded_error(error: Term, width: f64) -> Term {
    let size = error.map(Abs);
    ((size - 0.5 * width) * width).unless(size.below(width), error * error * 0.5)
}

/// The Kullback-Leibler divergence. The input holds logarithms of probabilities, and so may the target.
pub fn divergence(
    b: &mut Builder,
    operands: [Value; 2],
    target_is_log: bool,
    reduction: Reduction,
) -> Result {
    pointwise(b, operands, reduction, |[x, y]| match target_is_log {
        true => y.map(Exp) * (y - x),
        false => y.with(|b, y| times_log(b, [y, y])) - y * x,
    })
}

/// The negative log likelihood of Poisson counts. The input is the rate less `epsilon`, or without
/// one the rate's logarithm. If `is_full`, Stirling's approximation of the constant term is added.
pub fn poisson(
    b: &mut Builder,
    operands: [Value; 2],
    epsilon: Option<f64>,
    is_full: bool,
    reduction: Reduction,
) -> Result {
    pointwise(b, operands, reduction, |[x, y]| {
        let loss = match epsilon {
            Some(epsilon) => x - y * (x + epsilon).map(Log),
            None => x.map(Exp) - y * x,
        };
        if !is_full {
            return loss;
        }
        let constant = y * y.map(Log) - y + (y * TAU).map(Log) * 0.5;
        loss + constant.unless(y.at_most(1.0), 0.0)
    })
}

/// The logistic loss for targets of 1 and -1.
pub fn soft_margin(b: &mut Builder, operands: [Value; 2], reduction: Reduction) -> Result {
    pointwise(b, operands, reduction, |[x, y]| (-x * y).with(softplus))
}

/// By how much `x` falls short of a margin.
fn shortfall(x: Term, margin: f64) -> Term {
    (margin - x).with(|b, x| {
        let least = b.number(x, 0.0);
        clip(b, x, [Some(least), None])
    })
}

/// A distance where the target is 1, and its shortfall from the margin where that is -1.
pub fn hinge(b: &mut Builder, operands: [Value; 2], margin: f64, reduction: Reduction) -> Result {
    pointwise(b, operands, reduction, |[x, y]| {
        shortfall(x, margin).unless(y.equals(1.0), 0.0) + x.unless(y.equals(-1.0), 0.0)
    })
}

/// The shortfall from a margin of the first score's lead, or of the second's where the target is -1.
pub fn ranking(b: &mut Builder, operands: [Value; 3], margin: f64, reduction: Reduction) -> Result {
    let losses = formula(b, operands, |[x, y, target]| shortfall(target * (x - y), margin))?;
    reduction.apply(b, losses)
}

/// For the cosine of two rows, `1 - cosine` where the target is 1, and its excess over the margin where
/// that is -1.
pub fn cosine_embedding(
    b: &mut Builder,
    operands: [Value; 3],
    margin: f64,
    reduction: Reduction,
) -> Result {
    let last = [axis(-1, rank(b, operands[0]))?];
    let losses = formula(b, operands, |[x, y, target]| {
        let [both, first, second] = [x * y, x * x, y * y]
            .map(|products| products.with(|b, all| reduced(b, ReduceOp::Sum, all, &last)));
        let cosine = both / ((first + 1e-12) * (second + 1e-12)).map(Sqrt);
        let unlike = x.like(0.0).unless(target.equals(-1.0), shortfall(-cosine, -margin));
        unlike.unless(target.equals(1.0), 1.0 - cosine)
    })?;
    reduction.apply(b, losses)
}

/// The shortfall from a margin of how much nearer an anchor is to a positive row than to a negative
/// one, by [`pairwise`] distances. If `swaps`, the positive row is the anchor where it is the nearer.
pub fn triplet(
    b: &mut Builder,
    [anchor, positive, negative]: [Value; 3],
    [margin, p, epsilon]: [f64; 3],
    swaps: bool,
    reduction: Reduction,
) -> Result {
    let pairs = [[anchor, positive], [anchor, negative], [positive, negative]];
    let [near, far, other] = pairs.map(|pair| pairwise(b, pair, p, epsilon, false));
    let losses = formula(b, [near?, far?, other?], |[near, far, other]| {
        shortfall(if swaps { far.min(other) } else { far } - near, margin)
    })?;
    reduction.apply(b, losses)
}

/// A loss over classes, which lie along axis 1, or along the only axis.
pub struct Classes {
    /// A weight for each class.
    pub weight: Option<Value>,
    /// A target that adds no loss, and does not count towards the mean.
    pub ignored: Option<i64>,
    /// How the losses combine. A mean is weighted by the targets' classes.
    pub reduction: Reduction,
    /// The share of each target that is spread over all the classes.
    pub smoothing: f64,
}

impl Classes {
    /// The loss of logits, and the logarithms of the probabilities that they stand for.
    pub fn cross_entropy(
        &self,
        b: &mut Builder,
        logits: Value,
        target: Value,
    ) -> Result<[Value; 2]> {
        let (dtype, axes) = (b.dtype(logits), vec![usize::from(rank(b, logits) > 1)]);
        let wide = b.cast(logits, dtype.computed())?;
        let logs = b.composite(Composite::LogSoftmax(axes), &[wide])?;
        let loss = self.negative_log_likelihood(b, logs, target)?;
        Ok([b.cast(loss, dtype)?, b.cast(logs, dtype)?])
    }

    /// The loss of the logarithms of probabilities. The target holds class indices and lacks the
    /// classes' axis, or holds probabilities and has it.
    pub fn negative_log_likelihood(&self, b: &mut Builder, logs: Value, target: Value) -> Result {
        let smoothing = self.smoothing;
        ensure!((0.0..=1.0).contains(&smoothing), Model, "label_smoothing cannot be {smoothing}");
        ensure!(b.dtype(logs).is_float(), Model, "the input must hold floats");
        widened(b, logs, |b, logs| self.loss(b, logs, target))
    }

    fn loss(&self, b: &mut Builder, logs: Value, target: Value) -> Result {
        let TensorType { dtype, mut shape, .. } = b[logs].ty.clone();
        let at = axis((shape.len() > 1).into(), shape.len())?;
        let weight = self.weight.map(|weight| {
            let weight = b.conform(weight, &shape[at..=at], "there is not one weight per class")?;
            b.cast(weight, dtype)
        });
        let weight = weight.transpose()?;
        let factor = weight.map(|weight| b.along(weight, at, shape.len())).transpose()?;
        let surprise = formula(b, [logs], |[logs]| factor.into_iter().fold(-logs, |x, by| x * by))?;
        let smoothed = |b: &mut Builder, losses: Value| {
            let losses = formula(b, [losses, surprise], |[own, all]| match self.smoothing {
                0.0 => own,
                share => own * (1.0 - share) + all.with(|b, all| b.mean(all, &[at])) * share,
            })?;
            without_axes(b, losses, &[at])
        };
        if b.dtype(target).is_float() {
            let target = fitted(b, target, &shape, dtype)?;
            let losses = formula(b, [surprise], |[x]| (x * target).reduce(ReduceOp::Sum, &[at]))?;
            let losses = smoothed(b, losses)?;
            return self.reduction.apply(b, losses);
        }

        shape.remove(at);
        let target = fitted(b, target, &shape, DType::I64)?;
        let ignored = formula(b, [target], |[target]| match self.ignored {
            Some(index) => target.equals(&Size::from(index)),
            None => target.below(target),
        })?;
        let class = formula(b, [target], |[x]| x.unless(ignored, 0.0).with(never_from_end))?;
        shape.insert(at, Size::ONE);
        let column = b.reshape(class, &shape)?;
        let picked = Places::along(b, logs, at, column)?.gather(b, logs)?;
        let shares = weight.map_or(Ok(b.number(logs, 1.0)), |weight| b.take(weight, class, 0))?;
        let column = if weight.is_some() { b.reshape(shares, &shape)? } else { shares };
        let losses = formula(b, [picked], |[picked]| -picked * column)?;
        let losses = smoothed(b, losses)?;
        let total = |b: &mut Builder, x: Value, reduction: Reduction| {
            let counted = formula(b, [x], |[x]| x.unless(ignored, 0.0))?;
            reduction.apply(b, counted)
        };
        if self.reduction != Reduction::Mean {
            return total(b, losses, self.reduction);
        }
        let totals = [total(b, losses, Reduction::Sum)?, total(b, shares, Reduction::Sum)?];
        formula(b, totals, |[losses, shares]| losses / shares)
    }
}
