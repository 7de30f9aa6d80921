//! Choosing the element type of a result, by PyTorch's rules.

use tenfuse_ir::{Builder, DType, Result, Scalar, Size, Value, bail, ensure};

use super::cast;
use crate::step::build;
use crate::var::{Repr, Var};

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

/// The type in which operands combine. Within bool, the integers or the floats, tensors with axes
/// decide it, then those without, and then numbers.
pub(super) fn common(operands: &[&Var]) -> Result<DType> {
    let mut ranked = Vec::new();
    for var in operands {
        let (ty, is_tensor) = (var.ty()?, !matches!(var.0, Repr::Number(_) | Repr::Size(_)));
        ranked.push(((category(ty.dtype), is_tensor, ty.rank() > 0), ty.dtype));
    }
    let top = ranked.iter().map(|&(key, _)| key).max();
    let mut deciding = ranked.iter().filter(|&&(key, _)| Some(key) == top);
    deciding.try_fold(DType::Bool, |all, &(_, dtype)| wider(all, dtype))
}

/// The type in which a function of real numbers applies to `dtype`.
pub(super) fn real(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::F32 }
}

/// `dtype`, or f32 if that is a half type that would round a number or a size among the operands.
pub(super) fn exact(dtype: DType, operands: &[&Var]) -> DType {
    let rounds = |var: &&Var| match &var.0 {
        Repr::Number(number) => number.cast(dtype).to_f64() != number.to_f64(),
        other => matches!(other, Repr::Size(_)),
    };
    if operands.iter().any(rounds) { dtype.computed() } else { dtype }
}

/// Whether an operand is a finite number that is infinite in a float type.
pub(super) fn overflows(var: &Var, dtype: DType) -> bool {
    let is_finite = |number: Scalar| number.to_f64().is_finite();
    matches!(var.0, Repr::Number(number) if is_finite(number) && !is_finite(number.cast(dtype)))
}

/// Casts an operand, but does not let a number wrap around or become infinite.
pub(super) fn implicit(var: &Var, dtype: DType) -> Result<Var> {
    ensure!(!overflows(var, dtype), Model, "{var} is out of range for {dtype}");
    let integer = match &var.0 {
        Repr::Number(number) => number.to_int(),
        Repr::Size(size) => Size::as_const(size).map(i128::from),
        _ => None,
    };
    if let Some(integer) = integer.filter(|_| dtype.is_integer()) {
        let fits = Scalar::from_int(dtype, integer).to_int() == Some(integer);
        ensure!(fits, Model, "{integer} is out of range for {dtype}");
    }
    Ok(cast(var, dtype))
}

/// Applies a function of real numbers, to f32 if `x` holds none.
pub(super) fn in_reals(
    x: &Var,
    apply: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Var> {
    build([&cast(x, real(x.dtype()?))], |b, [x]| apply(b, x))
}
