//! Elementwise operations, and those that combine or order the elements along axes.

use super::layout::{Layout, lines, walk};
use super::number::{Number, filled, narrow, read, widen, write};
use crate::{BinaryOp, CompareOp, DType, ReduceOp, Result, Scalar, Tensor, UnaryOp};

/// How many elements are widened at a time.
const BLOCK: usize = 256;

/// Applies `function` to the elements at each position of operands of one shape.
fn map<N: Number, const ARITY: usize>(
    operands: [&Tensor; ARITY],
    dtype: DType,
    function: impl Fn([N; ARITY]) -> N,
) -> Result<Tensor> {
    Tensor::from_fill(dtype, operands[0].shape(), |bytes| {
        let mut arguments = [[N::default(); BLOCK]; ARITY];
        let mut results = [N::default(); BLOCK];
        for (block, bytes) in bytes.chunks_mut(BLOCK * dtype.bytes()).enumerate() {
            for (operand, numbers) in operands.iter().zip(&mut arguments) {
                read(operand, block * BLOCK, numbers);
            }
            for (at, result) in results.iter_mut().enumerate().take(bytes.len() / dtype.bytes()) {
                *result = function(std::array::from_fn(|operand| arguments[operand][at]));
            }
            write(&results, dtype, bytes);
        }
        Ok(())
    })
}

pub(super) fn unary<N: Number>(op: UnaryOp, x: &Tensor) -> Result<Tensor> {
    map([x], x.dtype(), |[value]: [N; 1]| value.unary(op, x.dtype()))
}

pub(super) fn binary<N: Number>(op: BinaryOp, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    map([a, b], a.dtype(), |[a, b]: [N; 2]| a.binary(op, b))
}

pub(super) fn compare<N: Number>(op: CompareOp, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let truths = [0.0, 1.0].map(|truth| N::from_scalar(Scalar::from_f64(DType::Bool, truth)));
    map([a, b], DType::Bool, |[a, b]: [N; 2]| {
        truths[usize::from(match op {
            CompareOp::Eq => a == b,
            CompareOp::Ne => a != b,
            CompareOp::Lt => a < b,
            CompareOp::Le => a <= b,
        })]
    })
}

pub(super) fn cast(x: &Tensor, dtype: DType) -> Result<Tensor> {
    if x.dtype().is_float() {
        map([x], dtype, |[value]: [f64; 1]| value)
    } else {
        map([x], dtype, |[value]: [i128; 1]| value)
    }
}

/// Reduces the axes that have size 1 in `shape`.
pub(super) fn reduce<N: Number>(op: ReduceOp, x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let values = widen::<N>(x)?;
    let mut totals = filled(shape.iter().product(), N::from_scalar(op.identity(x.dtype())))?;
    walk(x.shape(), &Layout::row_major(x.shape()), &Layout::repeating(shape), |from, to| {
        totals[to] = totals[to].binary(op.binary(), values[from]);
    });
    narrow(&totals, x.dtype(), shape)
}

pub(super) fn scan<N: Number>(op: ReduceOp, x: &Tensor, axis: usize) -> Result<Tensor> {
    let mut values = widen::<N>(x)?;
    lines(x.shape(), axis, |first, stride| {
        for at in (1..x.shape()[axis]).map(|position| first + position * stride) {
            values[at] = values[at - stride].binary(op.binary(), values[at]);
        }
    });
    narrow(&values, x.dtype(), x.shape())
}

pub(super) fn argsort<N: Number>(x: &Tensor, axis: usize, descending: bool) -> Result<Tensor> {
    let values = widen::<N>(x)?;
    let mut result = filled(x.len(), 0_i64)?;
    let mut order = filled(x.shape()[axis], 0)?;
    lines(x.shape(), axis, |first, stride| {
        order.iter_mut().enumerate().for_each(|(position, slot)| *slot = position);
        order.sort_unstable_by(|&i, &j| {
            let (a, b) = (values[first + i * stride], values[first + j * stride]);
            let rising = a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()));
            if descending { rising.reverse() } else { rising }.then(i.cmp(&j))
        });
        for (rank, &position) in order.iter().enumerate() {
            result[first + rank * stride] = position as i64;
        }
    });
    Tensor::new(x.shape(), result)
}
