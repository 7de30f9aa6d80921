//! Quantisation. Products of integers are exact, in i32.

use tenfuse_ir::graph::Span;
use tenfuse_ir::spell::quantize::{self as linear, centred, encode};
use tenfuse_ir::{Builder, DType, Result, Size, Value, ensure};

use super::formula::formula;
use super::shape::{Repeated, repeat};
use super::window::{convolve, with_bias};
use super::{rank, single};
use crate::call::{self, Call};
use crate::item::{Item, zeros};
use crate::tensor;

/// How a scale or a zero point spreads over a tensor.
pub(super) struct Granularity {
    pub axis: i64,
    pub block: Option<usize>,
}

impl Granularity {
    fn read(n: &mut Call) -> Result<Self> {
        Ok(Self { axis: n.int("axis")?.unwrap_or(1), block: n.count_or_zero("block_size")? })
    }

    /// The parameter for each element of `x`.
    pub fn spread(&self, b: &mut Builder, parameter: Value, x: Value) -> Result<Value> {
        if b[parameter].ty.count() == 1 {
            return single(b, parameter);
        }
        let shape = b.shape(x).to_vec();
        let axis = call::axis(self.axis, shape.len())?;
        let Some(block) = self.block else {
            ensure!(rank(b, parameter) == 1, Model, "{} needs a block_size", b[parameter].ty);
            let aligned = b.along(parameter, axis, shape.len())?;
            return b.broadcast_to(aligned, &shape);
        };
        let (mut blocks, mut factors) = (shape.clone(), vec![Size::ONE; shape.len()]);
        (blocks[axis], factors[axis]) = (shape[axis].ceil_div(block), block.into());
        let parameter = b.conform(parameter, &blocks, "there is not one parameter per block")?;
        let repeated = repeat(b, parameter, &factors, Repeated::EachElement)?;
        b.slice(repeated, axis, Span::new(0, &shape[axis]))
    }
}

/// An operand of integers, and whether they have four bits.
pub(super) fn codes(b: &Builder, item: Item) -> Result<(Value, bool)> {
    let (value, is_narrow) = match item {
        Item::Nibbles(value) => (value, true),
        _ => (item.tensor()?, false),
    };
    ensure!(b.dtype(value).is_integer(), Model, "{} is not quantised", b[value].ty);
    Ok((value, is_narrow))
}

/// An attribute that names a type, where 0 means none.
fn type_code(n: &mut Call, name: &str) -> Result<Option<i64>> {
    Ok(n.int(name)?.filter(|&code| code != 0))
}

pub(super) fn quantize(b: &mut Builder, n: &mut Call) -> Result<Item> {
    let ([x, scale], granularity) = (n.operands()?, Granularity::read(n)?);
    // This concerns only the 8-bit floats, which are refused by their type.
    n.int("saturate")?;
    let declared = type_code(n, "output_dtype")?.map(|code| match tensor::nibble_holder(code) {
        Some(dtype) => Ok((dtype, true)),
        None => tensor::dtype(code).map(|dtype| (dtype, false)),
    });
    let (zero, is_narrow) = match (n.optional_item(2), declared.transpose()?) {
        (Some(zero), declared) => {
            let (zero, is_narrow) = codes(b, zero)?;
            let agrees = declared.is_none_or(|declared| declared == (b.dtype(zero), is_narrow));
            ensure!(agrees, Model, "output_dtype is not the zero point's type");
            (zero, is_narrow)
        }
        (None, declared) => {
            let (dtype, is_narrow) = declared.unwrap_or((DType::U8, false));
            (zeros(b, dtype, &[])?, is_narrow)
        }
    };
    let precision = type_code(n, "precision")?.map_or(Ok(b.dtype(scale)), tensor::dtype)?;
    let precision = if precision.is_float() { precision } else { DType::F64 };
    let (scale, zero) = (granularity.spread(b, scale, x)?, granularity.spread(b, zero, x)?);
    let steps = formula(b, [x, scale], |[x, scale]| x.cast(precision) / scale.cast(precision))?;
    let result = encode(b, steps, zero, is_narrow)?;
    Ok(if is_narrow { Item::Nibbles(result) } else { Item::Tensor(result) })
}

pub(super) fn dequantize(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let ((x, _), scale) = (codes(b, n.item(0)?)?, n.operand(1)?);
    let granularity = Granularity::read(n)?;
    let dtype = type_code(n, "output_dtype")?.map_or(Ok(b.dtype(scale)), tensor::dtype)?;
    ensure!(dtype.is_float(), Model, "cannot dequantise to {dtype}");
    let zero = n.optional_item(2).map(|zero| granularity.spread(b, codes(b, zero)?.0, x));
    let (zero, scale) = (zero.transpose()?, granularity.spread(b, scale, x)?);
    linear::dequantize(b, x, scale, zero, dtype)
}

pub(super) fn dynamic_quantize(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [codes, scale, zero] = dynamic_codes(b, n.operand(0)?)?;
    n.give(1, scale);
    n.give(2, zero);
    Ok(codes)
}

/// `x` as u8 over its own range, with the scale and the zero point.
pub(super) fn dynamic_codes(b: &mut Builder, x: Value) -> Result<[Value; 3]> {
    let axes: Vec<usize> = (0..rank(b, x)).collect();
    let [codes, scale, zero] = linear::over_own_range(b, x, &axes)?;
    Ok([codes, single(b, scale)?, single(b, zero)?])
}

/// A parameter of a product's left operand, where a vector has one entry for each row.
fn per_row(b: &mut Builder, parameter: Value) -> Result<Value> {
    match rank(b, parameter) {
        1 if b[parameter].ty.count() != 1 => b.along(parameter, 0, 2),
        _ => per_column(b, parameter),
    }
}

pub(super) fn per_column(b: &mut Builder, parameter: Value) -> Result<Value> {
    if b[parameter].ty.count() == 1 { single(b, parameter) } else { Ok(parameter) }
}

/// The product of the operands at these positions, each followed by that of its zero point.
pub(super) fn product(
    b: &mut Builder,
    n: &mut Call,
    [x, x_zero, y, y_zero]: [usize; 4],
) -> Result<Value> {
    let x_zero = n.optional(x_zero).map(|zero| per_row(b, zero)).transpose()?;
    let y_zero = n.optional(y_zero).map(|zero| per_column(b, zero)).transpose()?;
    let (x, y) = (centred(b, n.operand(x)?, x_zero)?, centred(b, n.operand(y)?, y_zero)?);
    b.matmul(x, y)
}

/// As [`product`]. Centring comes first, so that the padding stands for the zero point.
fn convolution(b: &mut Builder, n: &mut Call, [x, x_zero, w, w_zero]: [usize; 4]) -> Result<Value> {
    let (x, w) = (n.operand(x)?, n.operand(w)?);
    let x_zero = n.optional(x_zero).map(|zero| single(b, zero)).transpose()?;
    let w_zero = n.optional(w_zero).map(|zero| b.along(zero, 0, rank(b, w))).transpose()?;
    let (x, w) = (centred(b, x, x_zero)?, centred(b, w, w_zero)?);
    convolve(b, n, x, w)
}

pub(super) fn matmul_integer(b: &mut Builder, n: &mut Call) -> Result<Value> {
    product(b, n, [0, 2, 1, 3])
}

pub(super) fn conv_integer(b: &mut Builder, n: &mut Call) -> Result<Value> {
    convolution(b, n, [0, 2, 1, 3])
}

/// Quantises sums of products, given the scales of the two factors and of the result.
fn requantize(b: &mut Builder, sums: Value, scales: [Value; 3], zero: Value) -> Result<Value> {
    let shape = b.shape(sums).to_vec();
    let factor = formula(b, scales, |scales| {
        let [x, y, result] = scales.map(|scale| scale.cast(DType::F32));
        x * y / result
    })?;
    let (factor, zero) = (b.broadcast_to(factor, &shape)?, b.broadcast_to(zero, &shape)?);
    let steps = formula(b, [sums, factor], |[sums, factor]| sums.cast(DType::F32) * factor)?;
    encode(b, steps, zero, false)
}

pub(super) fn linear_matmul(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let sums = product(b, n, [0, 2, 3, 5])?;
    let (x, y) = (per_row(b, n.operand(1)?)?, per_column(b, n.operand(4)?)?);
    let (result, zero) = (per_row(b, n.operand(6)?)?, per_row(b, n.operand(7)?)?);
    requantize(b, sums, [x, y, result], zero)
}

pub(super) fn linear_conv(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let sums = convolution(b, n, [0, 2, 3, 5])?;
    let sums = with_bias(b, sums, n.optional(8))?;
    let (x, weights) = (single(b, n.operand(1)?)?, b.along(n.operand(4)?, 1, rank(b, sums))?);
    let (result, zero) = (single(b, n.operand(6)?)?, single(b, n.operand(7)?)?);
    requantize(b, sums, [x, weights, result], zero)
}
