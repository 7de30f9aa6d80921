//! Matrix products.

use crate::index::Places;
use crate::prelude::*;

/// `alpha * left right + beta * addend`. As in BLAS, a beta of 0 leaves the addend unread.
pub fn gemm(
    b: &mut Builder,
    factors: [Value; 2],
    addend: Option<Value>,
    [alpha, beta]: [f64; 2],
) -> Result {
    let dtype = b.dtype(factors[0]);
    let holds = |factor: f64| Scalar::from_f64(dtype, factor).to_f64() == factor;
    let representable = dtype.is_float() || (holds(alpha) && holds(beta));
    ensure!(representable, Unsupported, "{dtype} cannot be scaled by {alpha} and {beta}");
    // A half type may hold neither alpha nor the product that alpha brings back into range.
    let [left, right] =
        factors.map(|x| if alpha == 1.0 { Ok(x) } else { b.cast(x, b.dtype(x).computed()) });
    let product = b.matmul(left?, right?)?;
    let mut result = scaled(b, product, alpha)?;
    if let Some(addend) = addend.filter(|_| beta != 0.0) {
        ensure!(b.dtype(addend) == dtype, Model, "cannot add {} to {dtype}", b[addend].ty);
        if beta != 1.0 {
            result = b.cast(result, dtype.computed())?;
        }
        let addend = b.cast(addend, b.dtype(result))?;
        let addend = scaled(b, addend, beta)?;
        result = plus(b, result, Some(addend))?;
    }
    b.cast(result, dtype)
}

/// Each row of `x` times each of the `[count, depth, columns]` matrices that its row of `groups` picks.
/// It multiplies by all of them, and picks among the products.
pub fn grouped_matmul(
    b: &mut Builder,
    [x, weights, groups]: [Value; 3],
    bias: Option<Value>,
) -> Result {
    let ([rows, _], [count, _, columns]) = (dimensions(b, x)?, dimensions(b, weights)?);
    let [_, picks] = dimensions(b, groups)?;
    let products = b.matmul(x, weights)?;
    let products = b.permute(products, &[1, 0, 2])?;
    let bias =
        bias.map(|x| b.conform(x, &[count, columns.clone()], "there is not one bias per group"));
    let products = plus(b, products, bias.transpose()?)?;
    let groups =
        b.conform(groups, &[rows.clone(), picks.clone()], "the indices do not fit the rows")?;
    let groups = with_axis(b, groups, 2)?;
    let groups = b.broadcast_to(groups, &[rows, picks, columns])?;
    Places::along(b, products, 1, groups)?.gather(b, products)
}

/// The squared distance from each row of one matrix to each row of another, by one product.
pub fn squared_distances(b: &mut Builder, [x, y]: [Value; 2]) -> Result {
    ensure!(rank(b, x) == 2 && rank(b, y) == 2, Model, "it needs two matrices");
    ensure!(b.dtype(x).is_float(), Model, "it does not apply to {}", b[x].ty);
    widened(b, x, |b, x| {
        let y = b.cast(y, b.dtype(x))?;
        let y = b.transpose(y)?;
        let products = b.matmul(x, y)?;
        formula(b, [x, y, products], |[x, y, products]| {
            let lengths = (x * x).reduce(ReduceOp::Sum, &[1]) + (y * y).reduce(ReduceOp::Sum, &[0]);
            // Rounding can leave a small distance negative.
            (lengths - products * 2.0).max(0.0)
        })
    })
}
