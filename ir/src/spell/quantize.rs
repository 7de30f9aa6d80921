//! Linear quantisation, in which a value is `(code - zero) * scale`. Scales and zero points
//! broadcast.

use super::formula::formula;
use crate::UnaryOp::Round;
use crate::{Builder, DType, ReduceOp, Result, Value, ensure};

/// The codes of `x`, in the zero point's type. The scale has the type of `x`.
pub fn quantize(b: &mut Builder, x: Value, scale: Value, zero: Value) -> Result<Value> {
    let steps = formula(b, [x, scale], |[x, scale]| x / scale)?;
    encode(b, steps, zero, false)
}

/// Rounds `x`, adds the zero point, and saturates to that one's type, or to four bits of it.
pub fn encode(b: &mut Builder, x: Value, zero: Value, is_narrow: bool) -> Result<Value> {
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
) -> Result<Value> {
    let (steps, wide) = (centred(b, codes, zero)?, dtype.computed());
    formula(b, [steps, scale], |[steps, scale]| (steps.cast(wide) * scale.cast(wide)).cast(dtype))
}

/// Integers less their zero point, as i32.
pub fn centred(b: &mut Builder, x: Value, zero: Option<Value>) -> Result<Value> {
    let (dtype, shape) = (b.dtype(x), b.shape(x).to_vec());
    ensure!(dtype.is_integer() && dtype.bytes() <= 4, Model, "{} is not quantised", b[x].ty);
    let Some(zero) = zero else { return b.cast(x, DType::I32) };
    ensure!(b.dtype(zero) == dtype, Model, "{} is no zero point for {dtype}", b[zero].ty);
    let zero = b.broadcast_to(zero, &shape)?;
    formula(b, [x, zero], |[x, zero]| x.cast(DType::I32) - zero.cast(DType::I32))
}
