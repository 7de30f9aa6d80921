//! Classification losses.

use tenfuse_ir::ReduceOp::Sum;
use tenfuse_ir::{Builder, Composite, DType, Op, Result, Scalar, Size, Value, ensure};

use super::formula::formula;
use super::index::{along_axis, as_indices};
use super::{rank, single};
use crate::call::Call;

#[derive(Clone, Copy, PartialEq)]
enum Reduction {
    /// The sum over the sum of the weights.
    Mean,
    Sum,
    None,
}

pub(super) fn negative_log_likelihood(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let wide = b.cast(x, b.dtype(x).computed())?;
    let loss = loss(b, n, wide)?;
    b.cast(loss, b.dtype(x))
}

pub(super) fn cross_entropy(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let dtype = b.dtype(x);
    let wide = b.cast(x, dtype.computed())?;
    let logarithms = b.composite(Composite::LogSoftmax(vec![1]), &[wide])?;
    n.give(1, b.cast(logarithms, dtype)?);
    let loss = loss(b, n, logarithms)?;
    b.cast(loss, dtype)
}

/// The loss for the logarithms of probabilities, whose axis 1 runs over the classes.
fn loss(b: &mut Builder, n: &mut Call, x: Value) -> Result<Value> {
    ensure!(rank(b, x) >= 2, Model, "{} has no axis of classes", b[x].ty);
    let choices = [("mean", Reduction::Mean), ("sum", Reduction::Sum), ("none", Reduction::None)];
    let (reduction, dtype) = (n.choice("reduction", &choices)?, b.dtype(x));
    let mut shape = b.shape(x).to_vec();
    let classes = shape.remove(1);
    let labels = as_indices(b, n.operand(1)?)?;
    let labels = b.conform(labels, &shape, "there is not one label for each sample")?;
    let ignored = match n.int("ignore_index")? {
        Some(index) => {
            let index = b.scalar(Scalar::from_int(DType::I64, index.into()));
            formula(b, [labels, index], |[labels, index]| labels.equals(index))?
        }
        None => b.full(&shape, Scalar::from_int(DType::Bool, 0))?,
    };
    let labels = formula(b, [labels, ignored], |[labels, ignored]| labels.unless(ignored, 0.0))?;

    let column = b.reshape(labels, &[&shape[..1], &[Size::ONE], &shape[1..]].concat())?;
    let picked = b.add(Op::Gather(along_axis(1, shape.len() + 1)), &[x, column])?;
    let picked = b.reshape(picked, &shape)?;
    let weights = match n.optional(2) {
        Some(weights) => {
            let weights = b.conform(weights, &[classes], "there is not one weight per class")?;
            b.take(weights, labels, 0)?
        }
        None => b.number(x, 1.0),
    };
    let axes: Vec<usize> = (0..shape.len()).collect();
    let loss = formula(b, [picked, weights, ignored], |[picked, weights, ignored]| {
        let weights = weights.cast(dtype);
        let each = (-picked * weights).unless(ignored, 0.0);
        match reduction {
            Reduction::None => each,
            Reduction::Sum => each.reduce(Sum, &axes),
            Reduction::Mean => {
                each.reduce(Sum, &axes) / weights.unless(ignored, 0.0).reduce(Sum, &axes)
            }
        }
    })?;
    if reduction == Reduction::None { Ok(loss) } else { single(b, loss) }
}
