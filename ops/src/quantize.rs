//! Linear quantisation, in which a value is `(code - zero) * scale`. Scales and zero points
//! broadcast.

use crate::prelude::*;

/// The codes of `x`, in the zero point's type. The scale has the type of `x`.
pub fn quantize(b: &mut Builder, x: Value, scale: Value, zero: Value) -> Result {
    b.binary(Div, x, scale).and_then(|steps| encode(b, steps, zero, false))
}

/// As [`quantize`], saturating to four bits.
pub fn quantize_nibbles(b: &mut Builder, x: Value, scale: Value, zero: Value) -> Result {
    b.binary(Div, x, scale).and_then(|steps| encode(b, steps, zero, true))
}

/// Rounds `x`, adds the zero point, and saturates to that one's type, or to four bits of it.
fn encode(b: &mut Builder, x: Value, zero: Value, is_narrow: bool) -> Result {
    let (dtype, wide) = (b.dtype(zero), b.dtype(x).computed());
    ensure!(dtype.is_integer(), Model, "cannot quantise to {dtype}");
    formula(b, [x, zero], |[x, zero]| {
        let code = x.cast(wide).map(Round) + zero.cast(wide);
        let low = if dtype.is_signed() { -8.0 } else { 0.0 };
        if is_narrow { code.max(low).min(low + 15.0) } else { code }.cast(dtype)
    })
}

/// `x` as u8 over its own range along some axes, with the scales and the zero points. Those axes
/// remain in them, with size 1.
pub fn over_own_range(b: &mut Builder, x: Value, axes: &[usize]) -> Result<[Value; 3]> {
    let low = formula(b, [x], |[x]| x.reduce(ReduceOp::Min, axes).min(0.0))?;
    let scale = formula(b, [x, low], |[x, low]| {
        let range = x.reduce(ReduceOp::Max, axes).max(0.0) - low;
        (range / 255.0).unless(range.equals(0.0), 1.0)
    })?;
    let zero = formula(b, [low, scale], |[low, scale]| (-low / scale).map(Round).cast(DType::U8))?;
    Ok([quantize(b, x, scale, zero)?, scale, zero])
}

/// The values that codes stand for, in a float type.
pub fn dequantize(
    b: &mut Builder,
    codes: Value,
    scale: Value,
    zero: Option<Value>,
    dtype: DType,
) -> Result {
    centred(b, codes, zero).and_then(|steps| scaled_steps(b, steps, scale, dtype))
}

/// The values that lie these many steps from the zero point.
pub fn scaled_steps(b: &mut Builder, steps: Value, scale: Value, dtype: DType) -> Result {
    let wide = dtype.computed();
    formula(b, [steps, scale], |[steps, scale]| (steps.cast(wide) * scale.cast(wide)).cast(dtype))
}

/// Integers less their zero point, as i32.
pub fn centred(b: &mut Builder, x: Value, zero: Option<Value>) -> Result {
    let (dtype, shape) = (b.dtype(x), b.shape(x).to_vec());
    ensure!(dtype.is_integer() && dtype.bytes() <= 4, Model, "{} is not quantised", b[x].ty);
    let Some(zero) = zero else { return b.cast(x, DType::I32) };
    ensure!(b.dtype(zero) == dtype, Model, "{} is no zero point for {dtype}", b[zero].ty);
    let zero = b.broadcast_to(zero, &shape)?;
    formula(b, [x, zero], |[x, zero]| x.cast(DType::I32) - zero.cast(DType::I32))
}

/// The low four bits of the nearest integer, held in an i8 or a u8.
pub fn cast_to_nibbles(b: &mut Builder, x: Value, holder: DType) -> Result {
    let (is_float, least) = (b.dtype(x).is_float(), if holder.is_signed() { -8.0 } else { 0.0 });
    formula(b, [x], |[x]| {
        let whole = if is_float { x.map(Round) } else { x }.cast(DType::I64);
        (((whole - least) & 15.0) + least).cast(holder)
    })
}

/// How a scale or a zero point spreads over a tensor.
pub struct Granularity {
    /// The axis along which it varies, unless there is only one.
    pub axis: i64,
    /// How many neighbours along that axis share one. It then varies along the other axes too.
    pub block: Option<usize>,
}

impl Granularity {
    /// The parameter for each element of `x`.
    pub fn spread(&self, b: &mut Builder, parameter: Value, x: Value) -> Result {
        let (count, shape) = (b[parameter].ty.count(), b.shape(x).to_vec());
        // If there is no such axis, a variable count can only be 1.
        if count == 1 || (count.as_const().is_none() && axis(self.axis, shape.len()).is_err()) {
            return single(b, parameter);
        }
        let axis = axis(self.axis, shape.len())?;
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

/// Sums of products of codes as reals, given the scales of the two factors.
pub fn rescale(b: &mut Builder, sums: Value, [x, y]: [Value; 2]) -> Result {
    let dtype = b.dtype(x);
    formula(b, [sums, x, y], |terms| {
        let [sums, x, y] = terms.map(|term| term.cast(DType::F32));
        (sums * (x * y)).cast(dtype)
    })
}

/// Quantises sums of products, given the scales of the two factors and of the result.
pub fn requantize(b: &mut Builder, sums: Value, scales: [Value; 3], zero: Value) -> Result {
    let factor = formula(b, scales, |scales| {
        let [x, y, result] = scales.map(|scale| scale.cast(DType::F32));
        x * y / result
    })?;
    let (factor, zero) = (spread_over(b, factor, sums)?, spread_over(b, zero, sums)?);
    let steps = formula(b, [sums], |[sums]| sums.cast(DType::F32) * factor)?;
    encode(b, steps, zero, false)
}
