//! Matrix products.

use tenfuse_ir::BinaryOp::Add;
use tenfuse_ir::{Builder, Op, Result, Scalar, Size, Value, ensure, spell};

use super::index::{along_axis, as_indices};
use super::{dimensions, rank, scaled};
use crate::call::{Call, required};

pub(super) fn matmul(b: &mut Builder, n: &mut Call) -> Result<Value> {
    b.matmul(n.operand(0)?, n.operand(1)?)
}

/// A product times a factor. It is left in f32 if it has a half type, which may hold neither the
/// factor nor the product that the factor brings back into range.
pub(super) fn scaled_product(b: &mut Builder, operands: [Value; 2], factor: f64) -> Result<Value> {
    let [left, right] = operands.map(|x| match factor == 1.0 {
        true => Ok(x),
        false => b.cast(x, b.dtype(x).computed()),
    });
    let product = b.matmul(left?, right?)?;
    scaled(b, product, factor)
}

pub(super) fn gemm(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let mut matrix = |index, flag| {
        let x = n.operand(index)?;
        let any_rank = index == 0 && n.opset >= 29;
        ensure!(any_rank || rank(b, x) == 2, Model, "{} is not a matrix", b[x].ty);
        if n.flag(flag, false)? && rank(b, x) > 1 { b.transpose(x) } else { Ok(x) }
    };
    let (left, right) = (matrix(0, "transA")?, matrix(1, "transB")?);
    let (alpha, beta) = (n.float("alpha", 1.0)?, n.float("beta", 1.0)?);
    let dtype = b.dtype(left);
    let holds = |factor: f64| Scalar::from_f64(dtype, factor).to_f64() == factor;
    let representable = dtype.is_float() || (holds(alpha) && holds(beta));
    ensure!(representable, Unsupported, "{dtype} cannot be scaled by {alpha} and {beta}");
    let mut result = scaled_product(b, [left, right], alpha)?;
    // As in BLAS, a beta of 0 leaves the addend unread.
    if let Some(addend) = n.optional(2).filter(|_| beta != 0.0) {
        ensure!(b.dtype(addend) == dtype, Model, "cannot add {} to {dtype}", b[addend].ty);
        if beta != 1.0 {
            result = b.cast(result, dtype.computed())?;
        }
        let (addend, shape) = (b.cast(addend, b.dtype(result))?, b.shape(result).to_vec());
        let addend = scaled(b, addend, beta)?;
        let addend = b.broadcast_to(addend, &shape)?;
        result = b.binary(Add, result, addend)?;
    }
    b.cast(result, dtype)
}

/// Multiplies each row by the matrices of all the groups, and picks among the products.
pub(super) fn grouped_matmul(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, mut weights, groups] = n.operands()?;
    if n.flag("transB", false)? {
        weights = b.transpose(weights)?;
    }
    let ([rows, _], [count, _, columns]) = (dimensions(b, x)?, dimensions(b, weights)?);
    let ([_, picks], groups) = (dimensions(b, groups)?, as_indices(b, groups)?);
    let products = b.matmul(x, weights)?;
    let mut products = b.permute(products, &[1, 0, 2])?;
    if let Some(bias) = n.optional(3) {
        let bias = b.conform(bias, &[count, columns.clone()], "there is not one bias per group")?;
        products = b.binary(Add, products, bias)?;
    }
    let groups =
        b.conform(groups, &[rows.clone(), picks.clone()], "the indices do not fit the rows")?;
    let groups = b.reshape(groups, &[rows.clone(), picks.clone(), Size::ONE])?;
    let groups = b.broadcast_to(groups, &[rows, picks, columns])?;
    b.add(Op::Gather(along_axis(1, 3)), &[products, groups])
}

pub(super) fn einsum(b: &mut Builder, n: &mut Call) -> Result<Value> {
    spell::einsum(b, required("equation", n.string("equation")?)?, &n.variadic()?)
}
