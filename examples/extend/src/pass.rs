//! A pass of our own.

use tenfuse::extend::{BinaryOp, Op, rewrite};
use tenfuse::{Graph, Result};

/// Multiplies by the reciprocal of a constant divisor, which may round differently.
///
/// ```text
/// %y = div %x, 5      =>      %y = mul %x, 0.2
/// ```
pub fn reciprocals(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| {
        let (Op::Binary(BinaryOp::Div), &[x, divisor]) = (&site.node.op, site.inputs) else {
            return Ok(None);
        };
        let divisor = b.splat(divisor).filter(|divisor| divisor.dtype().is_float());
        divisor.map(|divisor| b.binary_with(BinaryOp::Mul, x, 1.0 / divisor.to_f64())).transpose()
    })
}
