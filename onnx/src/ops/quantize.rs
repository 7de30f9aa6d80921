//! Quantisation. Products of integers are exact, in i32.

use tenfuse_ops::quantize::{self as linear, Granularity, centred, requantize};
use tenfuse_ops::window::with_bias;

use super::prelude::*;
use super::window::convolve;
use crate::item::{Item, Narrow};

fn granularity(n: &mut Call) -> Result<Granularity> {
    Ok(Granularity { axis: n.int("axis")?.unwrap_or(1), block: n.count_or_zero("block_size")? })
}

/// An operand of integers, and whether they have four bits.
pub fn codes(b: &Builder, item: Item) -> Result<(Value, bool)> {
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

/// The zero point of 8-bit floats, for each element of `x`.
fn float_zero(b: &mut Builder, n: &mut Call, x: Value, granularity: &Granularity) -> Result {
    match n.optional_item(2) {
        Some(Item::Minifloats(zero, _)) => granularity.spread(b, zero, x),
        Some(_) => bail!(Model, "the zero point is not an 8-bit float"),
        None => zeros(b, DType::F16, &[]),
    }
}

pub fn quantize(b: &mut Builder, n: &mut Call) -> Result<Item> {
    let ([x, scale], granularity) = (n.operands()?, granularity(n)?);
    let saturates = n.flag("saturate", true)?;
    let precision = type_code(n, "precision")?.map_or(Ok(b.dtype(scale)), tensor::dtype)?;
    let precision = if precision.is_float() { precision } else { DType::F64 };
    let scale = granularity.spread(b, scale, x)?;
    let (x, scale) = (b.cast(x, precision)?, b.cast(scale, precision)?);
    let stated = type_code(n, "output_dtype")?.and_then(Narrow::of);
    let narrow = n.optional_item(2).map_or(stated, |zero| Some(zero.narrow()?.1));
    if let Some(Narrow::Floats(format)) = narrow {
        let agrees = type_code(n, "output_dtype")?.is_none() || stated == narrow;
        ensure!(agrees, Model, "output_dtype is not the zero point's type");
        let zero = float_zero(b, n, x, &granularity)?;
        return Ok(Item::Minifloats(format.quantize(b, [x, scale, zero], saturates)?, format));
    }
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
    let zero = granularity.spread(b, zero, x)?;
    let result =
        if is_narrow { linear::quantize_nibbles } else { linear::quantize }(b, x, scale, zero)?;
    Ok(if is_narrow { Item::Nibbles(result) } else { Item::Tensor(result) })
}

pub fn dequantize(b: &mut Builder, n: &mut Call) -> Result {
    let (item, scale, granularity) = (n.item(0)?, n.operand(1)?, granularity(n)?);
    let dtype = type_code(n, "output_dtype")?.map_or(Ok(b.dtype(scale)), tensor::dtype)?;
    ensure!(dtype.is_float(), Model, "cannot dequantise to {dtype}");
    if let Item::Minifloats(x, _) = item {
        let operands = [x, granularity.spread(b, scale, x)?, float_zero(b, n, x, &granularity)?];
        return ops::minifloat::dequantize(b, operands, dtype);
    }
    let (x, _) = codes(b, item)?;
    let zero = n.optional_item(2).map(|zero| granularity.spread(b, codes(b, zero)?.0, x));
    let (zero, scale) = (zero.transpose()?, granularity.spread(b, scale, x)?);
    linear::dequantize(b, x, scale, zero, dtype)
}

/// `x` as u8 over its own range, with the scale and the zero point.
pub fn dynamic_codes(b: &mut Builder, x: Value) -> Result<[Value; 3]> {
    let axes: Vec<usize> = (0..rank(b, x)).collect();
    let [codes, scale, zero] = linear::over_own_range(b, x, &axes)?;
    Ok([codes, single(b, scale)?, single(b, zero)?])
}

/// A parameter of a product's left operand, where a vector has one entry for each row.
fn per_row(b: &mut Builder, parameter: Value) -> Result {
    match rank(b, parameter) {
        1 if b[parameter].ty.count() != 1 => b.along(parameter, 0, 2),
        _ => per_column(b, parameter),
    }
}

pub fn per_column(b: &mut Builder, parameter: Value) -> Result {
    if b[parameter].ty.count() == 1 { single(b, parameter) } else { Ok(parameter) }
}

/// The product of the operands at these positions, each followed by that of its zero point.
pub fn product(b: &mut Builder, n: &mut Call, [x, x_zero, y, y_zero]: [usize; 4]) -> Result {
    let spread = if rank(b, n.operand(x)?) == 1 { single } else { per_row };
    let x_zero = n.optional(x_zero).map(|zero| spread(b, zero)).transpose()?;
    let y_zero = n.optional(y_zero).map(|zero| per_column(b, zero)).transpose()?;
    let (x, y) = (centred(b, n.operand(x)?, x_zero)?, centred(b, n.operand(y)?, y_zero)?);
    b.matmul(x, y)
}

/// As [`product`]. Centring comes first, so that the padding stands for the zero point.
pub fn convolution(b: &mut Builder, n: &mut Call, [x, x_zero, w, w_zero]: [usize; 4]) -> Result {
    let (x, w) = (n.operand(x)?, n.operand(w)?);
    let x_zero = n.optional(x_zero).map(|zero| single(b, zero)).transpose()?;
    let w_zero = n.optional(w_zero).map(|zero| b.along(zero, 0, rank(b, w))).transpose()?;
    let (x, w) = (centred(b, x, x_zero)?, centred(b, w, w_zero)?);
    convolve(b, n, x, w)
}

pub fn linear_matmul(b: &mut Builder, n: &mut Call) -> Result {
    let sums = product(b, n, [0, 2, 3, 5])?;
    // The scales are laid out for a product that has both rows and columns, as a vector's does not.
    let (shape, mut sums) = (b.shape(sums).to_vec(), sums);
    for (factor, from_end) in [(3, 0), (0, 1)] {
        if rank(b, n.operand(factor)?) == 1 {
            sums = ops::with_axis(b, sums, rank(b, sums) - from_end)?;
        }
    }
    let (x, y) = (per_row(b, n.operand(1)?)?, per_column(b, n.operand(4)?)?);
    let (result, zero) = (per_row(b, n.operand(6)?)?, per_row(b, n.operand(7)?)?);
    requantize(b, sums, [x, y, result], zero).and_then(|codes| b.reshape(codes, &shape))
}

pub fn linear_conv(b: &mut Builder, n: &mut Call) -> Result {
    let sums = convolution(b, n, [0, 2, 3, 5])?;
    let sums = with_bias(b, sums, n.optional(8))?;
    let (x, weights) = (single(b, n.operand(1)?)?, b.along(n.operand(4)?, 1, rank(b, sums))?);
    let (result, zero) = (single(b, n.operand(6)?)?, single(b, n.operand(7)?)?);
    requantize(b, sums, [x, weights, result], zero)
}
