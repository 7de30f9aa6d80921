//! Losses. Half types are computed in f32.

pub use tenfuse_ops::loss::Reduction;
use tenfuse_ops::loss::{self, Classes};

use super::prelude::*;

functions! {
    /// `(input - target)^2`.
    mse_loss(input, target, reduction: Reduction) =
        build([input, target], |b, both| loss::squared_error(b, both, reduction));
    /// `|input - target|`.
    l1_loss(input, target, reduction: Reduction) =
        build([input, target], |b, both| loss::absolute_error(b, both, reduction));
    /// The cross entropy of probabilities, whose logarithms count as at least -100.
    ///
    /// As in PyTorch, the gradient is `(p - y) / max(p * (1 - p), 1e-12)`.
    binary_cross_entropy(input, target, reduction: Reduction) =
        build([input, target], |b, both| loss::binary_cross_entropy(b, both, reduction));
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
    step("binary_cross_entropy_with_logits", [input.into(), target.into()], |both| {
        let weight = optional(&pos_weight)?;
        build(both, |b, both| loss::logistic(b, both, weight, reduction))
    })
}

options! {
    /// The form of [`cross_entropy`] and of [`nll_loss`].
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
    step("cross_entropy", [input.into(), target.into()], |both| {
        let classes = classes(options)?;
        build(both, |b, [logits, target]| Ok(classes.cross_entropy(b, logits, target)?[0]))
    })
}

functions! {
    /// As [`cross_entropy`], for an input that holds the logarithms of probabilities.
    nll_loss(input, target, options: &CrossEntropyOptions) = {
        let classes = classes(options)?;
        build([input, target], |b, [logs, target]| classes.negative_log_likelihood(b, logs, target))
    };
}

fn classes(options: &CrossEntropyOptions) -> Result<Classes> {
    let &CrossEntropyOptions { ignore_index, reduction, label_smoothing: smoothing, .. } = options;
    let (weight, ignored) = (optional(&options.weight)?, Some(ignore_index));
    Ok(Classes { weight, ignored, reduction, smoothing })
}
