//! Matrix products and table lookups.

use super::prelude::*;
use super::promote::in_reals;
use super::transpose;

/// Refuses operands of different types: promoting a layer's weights would hide a slow mistake.
pub(super) fn same_type<'a>(x: &Var, others: impl IntoIterator<Item = &'a Var>) -> Result<()> {
    let dtype = x.dtype()?;
    others.into_iter().try_for_each(|other| {
        ensure!(other.dtype()? == dtype, Model, "{x} and {other} differ in type; cast one of them");
        Ok(())
    })
}

functions! {
    /// The matrix product as in NumPy: batch axes broadcast, and a vector counts as a matrix.
    matmul(a, b) = same_type(a, [b]).and_then(|()| build([a, b], |b, [x, y]| b.matmul(x, y)));
    /// The determinant of the last two axes.
    det(x) = in_reals(x, tenfuse_ops::stateful::determinant);
    /// `x` times the transpose of the `[outputs, inputs]` weight, plus the bias.
    linear(x, weight, bias: Option<Var>) = {
        ensure!(weight.rank()? == 2, Model, "the weight must be a matrix");
        same_type(x, bias.iter().chain([weight]))?;
        Ok(bias.iter().fold(matmul(x, transpose(weight, 0, 1)), |y, bias| y + bias))
    };
}

/// Each of the `[rows, depth]` rows times those of the `[count, depth, columns]` weights that its row of
/// the `[rows, picks]` groups names, plus their `[count, columns]` bias: `[rows, picks, columns]`.
///
/// It costs as much as multiplying by all the weights.
#[track_caller]
pub fn grouped_matmul(
    x: impl Into<Var>,
    weights: impl Into<Var>,
    groups: impl Into<Var>,
    bias: Option<Var>,
) -> Var {
    step("grouped_matmul", [x.into(), weights.into(), groups.into()], |all @ [x, weights, _]| {
        same_type(x, bias.iter().chain([weights]))?;
        let bias = optional(&bias)?;
        build(all, |b, all| tenfuse_ops::linear::grouped_matmul(b, all, bias))
    })
}

/// Einstein summation, such as `"bqd,bkd->bqk"`. Operands are contracted from left to right.
#[track_caller]
pub fn einsum(equation: &str, operands: &[Var]) -> Var {
    let contract = || {
        operands.first().map_or(Ok(()), |first| same_type(first, operands))?;
        let operands = values(operands)?;
        build([], |b, []| tenfuse_ops::einsum::einsum(b, equation, &operands))
    };
    try_step("einsum", &Vec::from_iter(operands), contract).unwrap_or_else(Var::failed)
}

functions! {
    /// The rows of `weight` that the indices name. That at `padding_idx` gets no gradient.
    embedding(indices, weight, padding_idx: Option<i64>) = {
        ensure!(weight.rank()? == 2, Model, "the weight must be a matrix");
        let padding = padding_idx.map(|at| if at < 0 { weight.size(0) + at } else { at.into() });
        build([weight, indices], |b, [table, at]| {
            tenfuse_ops::index::embedding(b, table, at, padding)
        })
    };
}
