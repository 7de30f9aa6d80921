//! Losses. Half types are computed in f32.

use tenfuse_ir::{DType, Result, Size, ensure, spell};

use super::{
    abs, cast, clip_min, eq, gather, index_select, log, log_softmax, lt, mean, ne, reshape,
    softplus, square, squeeze, stop_gradient, sum, unsqueeze, r#where,
};
use crate::options::options;
use crate::step::{build, step};
use crate::var::Var;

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
    fn apply(self, losses: Var) -> Var {
        match self {
            Self::Mean => mean(losses, .., false),
            Self::Sum => sum(losses, .., false),
            Self::None => losses,
        }
    }
}

/// A target that broadcast would give a wrong loss without a sign, so it must fit exactly.
fn fitted(target: &Var, shape: &[Size]) -> Result<Var> {
    build([target], |b, [target]| b.conform(target, shape, "the target has the wrong shape"))
}

fn float_type(input: &Var) -> Result<DType> {
    ensure!(input.dtype()?.is_float(), Model, "the input must hold floats");
    input.dtype()
}

#[track_caller]
fn pointwise(
    name: &str,
    operands: [Var; 2],
    reduction: Reduction,
    loss: &dyn Fn(&Var, &Var) -> Var,
) -> Var {
    step(name, operands, |[input, target]| {
        let (dtype, target) = (float_type(input)?, fitted(target, &input.shape()?)?);
        let losses = loss(&cast(input, dtype.computed()), &cast(target, dtype.computed()));
        Ok(cast(reduction.apply(losses), dtype))
    })
}

/// `(input - target)^2`.
#[track_caller]
pub fn mse_loss(input: impl Into<Var>, target: impl Into<Var>, reduction: Reduction) -> Var {
    pointwise("mse_loss", [input.into(), target.into()], reduction, &|x, y| square(x - y))
}

/// `|input - target|`.
#[track_caller]
pub fn l1_loss(input: impl Into<Var>, target: impl Into<Var>, reduction: Reduction) -> Var {
    pointwise("l1_loss", [input.into(), target.into()], reduction, &|x, y| abs(x - y))
}

/// The cross entropy of probabilities, whose logarithms count as at least -100.
///
/// As in PyTorch, the gradient is `(p - y) / max(p * (1 - p), 1e-12)`.
#[track_caller]
pub fn binary_cross_entropy(
    input: impl Into<Var>,
    target: impl Into<Var>,
    reduction: Reduction,
) -> Var {
    // The logarithm never sees a 0, which would make the gradient NaN.
    let floored = |p: &Var| r#where(eq(p, 0), -100, clip_min(log(r#where(eq(p, 0), 1, p)), -100));
    let loss = |p: &Var, y: &Var| {
        // At the ends the slope comes from a term whose value is 0.
        let (fixed, at_end) = (stop_gradient(p), lt(p * (1 - p), LEAST_VARIANCE));
        let slope = r#where(&at_end, (p - &fixed) * (&fixed - y) / LEAST_VARIANCE, 0);
        let p = &r#where(at_end, fixed, p);
        (y - 1) * floored(&(1 - p)) - y * floored(p) + slope
    };
    pointwise("binary_cross_entropy", [input.into(), target.into()], reduction, &loss)
}

/// [`binary_cross_entropy`] of the sigmoid of `input`, without overflow. `pos_weight` broadcasts, and
/// scales the loss of the positive targets.
#[track_caller]
pub fn binary_cross_entropy_with_logits(
    input: impl Into<Var>,
    target: impl Into<Var>,
    pos_weight: Option<Var>,
    reduction: Reduction,
) -> Var {
    let loss = |x: &Var, y: &Var| {
        let positive = pos_weight.iter().fold(y * softplus(-x), |loss, weight| loss * weight);
        positive + (1 - y) * softplus(x)
    };
    pointwise("binary_cross_entropy_with_logits", [input.into(), target.into()], reduction, &loss)
}

options! {
    /// The form of [`cross_entropy`].
    CrossEntropyOptions {
        /// A weight for each class.
        weight: Option<Var> = None,
        /// A target that adds no loss, and does not count towards the mean.
        ignore_index: i64 = -100,
        /// How the losses combine. A mean is weighted by the targets' classes.
        reduction: Reduction = Reduction::Mean,
        /// The share of each target that is spread over all the classes.
        label_smoothing: f64 = 0.0,
    }
}

/// The cross entropy of logits, which are `[classes]` or `[batch, classes, ..]`.
///
/// The target holds class indices and lacks the classes' axis, or holds probabilities and has it.
#[track_caller]
pub fn cross_entropy(
    input: impl Into<Var>,
    target: impl Into<Var>,
    options: &CrossEntropyOptions,
) -> Var {
    step("cross_entropy", [input.into(), target.into()], |[input, target]| {
        let &CrossEntropyOptions { reduction, label_smoothing: smoothing, .. } = options;
        ensure!((0.0..=1.0).contains(&smoothing), Model, "label_smoothing cannot be {smoothing}");
        let (dtype, mut shape) = (float_type(input)?, input.shape()?);
        let (wide, axis) = (dtype.computed(), i64::from(shape.len() > 1));
        let (classes, surprise) = (input.size(axis), -log_softmax(cast(input, wide), axis));
        surprise.ty()?;
        let weight = options.weight.as_ref().map(|weight| cast(weight, wide));
        let weight = weight.map(|x| fitted(&x, std::slice::from_ref(&classes))).transpose()?;
        let mut along = vec![Size::ONE; shape.len()];
        along[axis as usize] = classes.clone();
        let weighted = weight.iter().fold(surprise, |x, weight| x * reshape(weight, &along));
        let smoothed = |losses: Var| match smoothing == 0.0 {
            true => losses,
            false => losses * (1.0 - smoothing) + mean(&weighted, axis, false) * smoothing,
        };
        if target.dtype()?.is_float() {
            let losses = sum(&weighted * cast(fitted(target, &shape)?, wide), axis, false);
            return Ok(cast(reduction.apply(smoothed(losses)), dtype));
        }

        shape.remove(axis as usize);
        let target = cast(fitted(target, &shape)?, DType::I64);
        let counts = ne(&target, options.ignore_index);
        let class = r#where(&counts, &target, 0);
        let class = build([&class], |b, [class]| spell::never_from_end(b, class))?;
        let losses = squeeze(gather(&weighted, axis, unsqueeze(&class, axis)), axis);
        let losses = r#where(&counts, smoothed(losses), 0);
        if reduction != Reduction::Mean {
            return Ok(cast(reduction.apply(losses), dtype));
        }
        let shares = weight.map_or_else(|| cast(1, wide), |x| index_select(x, 0, &class));
        Ok(cast(sum(losses, .., false) / sum(r#where(counts, shares, 0), .., false), dtype))
    })
}
