//! Matrix products and convolutions.

use super::layout::{Layout, walk};
use super::movement::{pad, permute};
use super::number::{Number, filled, narrow, widen};
use crate::graph::ConvSpec;
use crate::{BinaryOp, Result, Scalar, Size, Tensor};

/// Adds the product of a row and a row-major matrix to `sums`, which is not empty.
fn accumulate<N: Number>(sums: &mut [N], row: impl Iterator<Item = N>, matrix: &[N]) {
    for (a, others) in row.zip(matrix.chunks_exact(sums.len())) {
        for (sum, &b) in sums.iter_mut().zip(others) {
            *sum = sum.binary(BinaryOp::Add, a.binary(BinaryOp::Mul, b));
        }
    }
}

pub(super) fn dot<N: Number>(a: &Tensor, b: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let last = shape.len() - 1;
    let (m, k, n) = (shape[last - 1], a.shape()[last], shape[last]);
    let (left, right) = (widen::<N>(a)?, widen::<N>(b)?);
    let mut sums = filled(shape.iter().product(), N::default())?;
    for (row, sums) in sums.chunks_exact_mut(n).enumerate() {
        accumulate(sums, left[row * k..][..k].iter().copied(), &right[row / m * k * n..]);
    }
    narrow(&sums, a.dtype(), shape)
}

/// Each window, laid out as a row, is multiplied by the weights of its group.
pub(super) fn conv<N: Number>(
    spec: &ConvSpec,
    x: &Tensor,
    weights: &Tensor,
    shape: &[usize],
) -> Result<Tensor> {
    let (dtype, groups) = (x.dtype(), spec.groups);
    let padding = [&[(Size::ZERO, Size::ZERO), (Size::ZERO, Size::ZERO)], &spec.padding[..]];
    let x = pad(x, &Scalar::from_bits(dtype, 0).into(), &padding.concat())?;
    let (window, outputs) = (&weights.shape()[1..], shape[1] / groups);
    let depth: usize = window.iter().product();
    let matrices = permute(&weights.reshape(&[groups, outputs, depth])?, &[0, 2, 1])?;
    let (image, matrices) = (widen::<N>(&x)?, widen::<N>(&matrices)?);

    // `corners` finds the first element of each window, and `within` the others from there.
    let (mut corners, mut within) = (Layout::row_major(x.shape()), Layout::row_major(x.shape()));
    corners.restrict(1, 0, window[0]);
    for axis in 2..shape.len() {
        corners.restrict(axis, 0, spec.strides[axis - 2]);
        within.restrict(axis, 0, spec.dilations[axis - 2]);
    }
    within.strides.remove(0);
    let mut offsets = filled(depth, 0)?;
    walk(window, &Layout::row_major(window), &within, |at, offset| offsets[at] = offset);

    let mut firsts = Layout::row_major(shape);
    let plane = firsts.strides[1];
    firsts.restrict(1, 0, outputs);
    let mut result = filled(shape.iter().product(), N::default())?;
    let mut sums = filled(outputs, N::default())?;
    walk(&[&[shape[0], groups], &shape[2..]].concat(), &corners, &firsts, |corner, first| {
        let group = first / plane % shape[1] / outputs;
        let row = offsets.iter().map(|offset| image[corner + offset]);
        sums.fill(N::default());
        accumulate(&mut sums, row, &matrices[group * depth * outputs..]);
        for (output, &sum) in sums.iter().enumerate() {
            result[first + output * plane] = sum;
        }
    });
    narrow(&result, dtype, shape)
}
