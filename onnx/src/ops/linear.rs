//! Matrix products.

use super::prelude::*;

/// An operand, which is transposed if an attribute says so and it has two axes.
pub fn transposed_if(b: &mut Builder, n: &mut Call, flag: &str, index: usize) -> Result {
    let x = n.operand(index)?;
    if n.flag(flag, false)? && rank(b, x) > 1 { b.transpose(x) } else { Ok(x) }
}

pub fn gemm(b: &mut Builder, n: &mut Call) -> Result {
    let [left, right] = n.operands()?;
    for x in [right].into_iter().chain((n.opset < 29).then_some(left)) {
        ensure!(rank(b, x) == 2, Model, "{} is not a matrix", b[x].ty);
    }
    let factors = [transposed_if(b, n, "transA", 0)?, transposed_if(b, n, "transB", 1)?];
    ops::linear::gemm(b, factors, n.optional(2), [n.float("alpha", 1.0)?, n.float("beta", 1.0)?])
}

pub fn grouped_matmul(b: &mut Builder, n: &mut Call) -> Result {
    let operands = [n.operand(0)?, transposed_if(b, n, "transB", 1)?, n.operand(2)?];
    ops::linear::grouped_matmul(b, operands, n.optional(3))
}
