//! Operations that move elements without looking at them.

use super::constant;
use super::layout::{Layout, walk};
use crate::graph::{Span, WindowSpec};
use crate::{DType, Result, Size, Tensor};

/// Copies the element at each point of `shape`.
fn copy(shape: &[usize], x: &Tensor, from: &Layout, bytes: &mut [u8], to: &Layout) {
    fn sized<const N: usize>(shape: &[usize], x: &[u8], from: &Layout, y: &mut [u8], to: &Layout) {
        let (x, y) = (x.as_chunks::<N>().0, y.as_chunks_mut::<N>().0);
        walk(shape, from, to, |from, to| y[to] = x[from]);
    }
    let copy = match x.dtype().bytes() {
        1 => sized::<1>,
        2 => sized::<2>,
        4 => sized::<4>,
        _ => sized::<8>,
    };
    copy(shape, x.bytes(), from, bytes, to);
}

fn view(x: &Tensor, layout: &Layout, shape: &[usize]) -> Result<Tensor> {
    Tensor::from_fill(x.dtype(), shape, |bytes| {
        copy(shape, x, layout, bytes, &Layout::row_major(shape));
        Ok(())
    })
}

pub(super) fn permute(x: &Tensor, order: &[usize]) -> Result<Tensor> {
    let reorder = |items: &[usize]| order.iter().map(|&axis| items[axis]).collect::<Vec<_>>();
    let strides = reorder(&Layout::row_major(x.shape()).strides);
    view(x, &Layout { start: 0, strides }, &reorder(x.shape()))
}

pub(super) fn broadcast(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    view(x, &Layout::repeating(x.shape()), shape)
}

pub(super) fn slice(x: &Tensor, spans: &[Span], shape: &[usize]) -> Result<Tensor> {
    let mut layout = Layout::row_major(x.shape());
    for (axis, span) in spans.iter().enumerate() {
        layout.restrict(axis, constant(&span.start)? as usize, span.step as usize);
    }
    view(x, &layout, shape)
}

pub(super) fn window(x: &Tensor, spec: &WindowSpec, shape: &[usize]) -> Result<Tensor> {
    let mut layout = Layout::row_major(x.shape());
    layout.strides.push(layout.strides[spec.axis].wrapping_mul(spec.dilation));
    layout.restrict(spec.axis, 0, spec.stride);
    view(x, &layout, shape)
}

pub(super) fn pad(x: &Tensor, fill: &Tensor, padding: &[(Size, Size)]) -> Result<Tensor> {
    let padded = x.shape().iter().zip(padding);
    let shape = padded.map(|(&size, (before, after))| Ok(constant(&(before + after + size))? as _));
    let shape: Vec<usize> = shape.collect::<Result<_>>()?;
    Tensor::from_fill(x.dtype(), &shape, |bytes| {
        let mut inside = Layout::row_major(&shape);
        copy(&shape, fill, &Layout::repeating(&vec![1; shape.len()]), bytes, &inside);
        for (axis, (before, _)) in padding.iter().enumerate() {
            inside.restrict(axis, constant(before)? as usize, 1);
        }
        copy(x.shape(), x, &Layout::row_major(x.shape()), bytes, &inside);
        Ok(())
    })
}

pub(super) fn concat(
    parts: &[&Tensor],
    axis: usize,
    dtype: DType,
    shape: &[usize],
) -> Result<Tensor> {
    Tensor::from_fill(dtype, shape, |bytes| {
        let mut rest = Layout::row_major(shape);
        for part in parts {
            copy(part.shape(), part, &Layout::row_major(part.shape()), bytes, &rest);
            rest.restrict(axis, part.shape()[axis], 1);
        }
        Ok(())
    })
}

pub(super) fn select(condition: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let width = a.dtype().bytes();
    Tensor::from_fill(a.dtype(), a.shape(), |bytes| {
        for (at, element) in bytes.chunks_exact_mut(width).enumerate() {
            let chosen = if condition.bytes()[at] != 0 { a } else { b };
            element.copy_from_slice(&chosen.bytes()[at * width..][..width]);
        }
        Ok(())
    })
}
