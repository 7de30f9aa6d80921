//! What a step works out from all its gradients together.

use tenfuse_ir::formula::{Term, formula};
use tenfuse_ir::{BinaryOp, Builder, DType, Op, ReduceOp, Result, Scalar, UnaryOp, Value};

use super::TrainOptions;

/// What PyTorch adds to the norm that it clips by.
const NORM_EPSILON: f64 = 1e-6;

/// The sum of a function of every element, as an f64.
fn total(b: &mut Builder, gradients: &[Value], of: fn(Term<'_>) -> Term<'_>) -> Result<Value> {
    let mut total = b.scalar(Scalar::from_f64(DType::F64, 0.0));
    for &g in gradients {
        // Rows are summed first, since threads share out rows.
        let axes: Vec<usize> = (0..b[g].ty.rank()).collect();
        let (first, rest) = axes.split_at(axes.len().min(1));
        let sum = formula(b, [g], |[g]| {
            of(g).reduce(ReduceOp::Sum, rest).cast(DType::F64).reduce(ReduceOp::Sum, first)
        })?;
        let sum = b.reshape(sum, &[])?;
        total = b.binary(BinaryOp::Add, total, sum)?;
    }
    Ok(total)
}

pub(super) fn are_finite(b: &mut Builder, gradients: &[Value]) -> Result<Value> {
    let zeros = total(b, gradients, |g| g * 0.0)?;
    let is_finite = formula(b, [zeros], |[sum]| sum.equals(sum))?;
    b.add(Op::Recall, &[is_finite])
}

pub(super) fn clip(
    b: &mut Builder,
    mut gradients: Vec<Value>,
    options: &TrainOptions,
) -> Result<Vec<Value>> {
    if let Some(most) = options.clip_value {
        for g in &mut gradients {
            *g = formula(b, [*g], |[g]| g.max(-most).min(most))?;
        }
    }
    let Some(most) = options.clip_norm else { return Ok(gradients) };
    let squares = total(b, &gradients, |g| g * g)?;
    let scale = formula(b, [squares], |[total]| {
        (total.like(most) / (total.map(UnaryOp::Sqrt) + NORM_EPSILON)).min(1.0)
    })?;
    for g in &mut gradients {
        let dtype = b.dtype(*g);
        *g = formula(b, [*g, scale], |[g, scale]| g * scale.cast(dtype))?;
    }
    Ok(gradients)
}
