//! Constructors, for the other crates of tenfuse. They gain an argument when a struct gains a field,
//! so they are not part of the API.

use super::{
    Access, Attention, Axis, Buffer, Coding, Conv, Expr, Inst, Kernel, MatMul, Operand, Reg, Store,
    StoreMode,
};
use crate::graph::ConvSpec;
use crate::{DType, Real, Size};

#[doc(hidden)]
impl Kernel {
    pub fn over(axes: Vec<Axis>) -> Self {
        Self { axes, ..Self::default() }
    }
}

#[doc(hidden)]
impl Buffer {
    pub fn new(dtype: DType, access: Access) -> Self {
        Self { dtype, access }
    }
}

#[doc(hidden)]
impl Axis {
    pub fn new(extent: Size, reduced: bool) -> Self {
        Self { extent, reduced }
    }
}

#[doc(hidden)]
impl Inst {
    pub fn new(dtype: DType, expr: Expr) -> Self {
        Self { dtype, expr }
    }
}

#[doc(hidden)]
impl Store {
    pub fn new(buffer: usize, index: Size, value: Reg, mode: StoreMode) -> Self {
        Self { buffer, index, value, mode }
    }
}

#[doc(hidden)]
impl Operand {
    pub fn new(buffer: usize, offset: Size, strides: Vec<Size>) -> Self {
        Self { buffer, offset, strides }
    }
}

#[doc(hidden)]
impl MatMul {
    pub fn new(a: Operand, b: Operand, depth: Size, coding: Option<Coding>) -> Self {
        Self { a, b, depth, coding: coding.map(Box::new) }
    }
}

#[doc(hidden)]
impl Conv {
    pub fn new(
        [input, weights]: [Operand; 2],
        image: [Size; 2],
        channels: Size,
        window: [Size; 2],
        spec: &ConvSpec,
    ) -> Self {
        Self {
            input,
            weights,
            image,
            channels,
            window,
            padding: [0, 1].map(|axis| spec.padding[axis].0.clone()),
            strides: [0, 1].map(|axis| spec.strides[axis]),
            dilations: [0, 1].map(|axis| spec.dilations[axis]),
            groups: spec.groups,
            coding: None,
        }
    }
}

#[doc(hidden)]
impl Attention {
    pub fn new(
        [query, key, value]: [Operand; 3],
        mask: Option<Operand>,
        keys: Size,
        depth: Size,
        scale: Real,
        zero_nan: bool,
    ) -> Self {
        Self { query, key, value, mask, keys, depth, scale, zero_nan }
    }
}

#[doc(hidden)]
impl super::AttentionGradient {
    pub fn new(forward: Attention, gradient: Operand, queries: Size, width: Size) -> Self {
        Self { forward, gradient, queries, width }
    }
}

#[doc(hidden)]
impl super::Scan {
    pub fn new(input: Operand, op: crate::ReduceOp) -> Self {
        Self { input, op }
    }
}

#[doc(hidden)]
impl super::Sort {
    pub fn new(input: Operand, length: Size, descending: bool) -> Self {
        Self { input, length, descending }
    }
}
