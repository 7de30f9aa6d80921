//! Choosing the element type of a result, by PyTorch's rules.

use tenfuse_ir::{Builder, DType, Result, Scalar, Size, Value, ensure};
use tenfuse_ops::promote::{Standing, promoted};

use super::cast;
use crate::step::build;
use crate::var::{Repr, Var};

/// The type in which operands combine.
pub(super) fn common(operands: &[&Var]) -> Result<DType> {
    let standing = |var: &&Var| {
        let ty = var.ty()?;
        Ok(match var.0 {
            Repr::Number(_) | Repr::Size(_) => (ty.dtype, Standing::Number),
            _ if ty.rank() == 0 => (ty.dtype, Standing::Scalar),
            _ => (ty.dtype, Standing::Tensor),
        })
    };
    promoted(&operands.iter().map(standing).collect::<Result<Vec<_>>>()?)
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
