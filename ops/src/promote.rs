//! PyTorch's rule for the type in which operands combine, which two front ends follow.

use crate::prelude::*;

/// How much say an operand has, from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// A plain number.
    Number,
    /// A tensor without axes.
    Scalar,
    /// A tensor with axes.
    Tensor,
}

fn category(dtype: DType) -> u8 {
    u8::from(dtype != DType::Bool) + u8::from(dtype.is_float())
}

/// The narrowest type for the values of two.
fn wider(a: DType, b: DType) -> Result<DType> {
    let key = |dtype: DType| (category(dtype), dtype.bytes(), !dtype.is_signed());
    let (low, high) = if key(a) <= key(b) { (a, b) } else { (b, a) };
    Ok(match high {
        _ if low != high && low.is_half() && high.is_half() => DType::F32,
        DType::U8 if low.is_signed() => DType::I16,
        DType::U16 if low.is_signed() => DType::I32,
        DType::U32 if low.is_signed() => DType::I64,
        DType::U64 if low.is_signed() => bail!(Model, "no integer type holds both {a} and {b}"),
        _ => high,
    })
}

/// Within bool, the integers or the floats, the operands of the highest standing decide the type.
pub fn promoted(operands: &[(DType, Standing)]) -> Result<DType> {
    let key = |&(dtype, standing): &(DType, Standing)| (category(dtype), standing);
    let top = operands.iter().map(key).max();
    let mut deciding = operands.iter().filter(|operand| Some(key(operand)) == top);
    deciding.try_fold(DType::Bool, |all, &(dtype, _)| wider(all, dtype))
}
