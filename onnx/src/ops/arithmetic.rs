//! Elementwise arithmetic and casts.

use super::prelude::*;

pub fn binary(b: &mut Builder, n: &mut Call, op: BinaryOp) -> Result {
    b.binary(op, n.operand(0)?, n.operand(1)?)
}

/// The exponent may have another type than the base, whose type the result has.
pub fn pow(b: &mut Builder, n: &mut Call) -> Result {
    let [base, exponent] = n.operands()?;
    let dtype = b.dtype(base);
    let common = match b.dtype(exponent) {
        other if other == dtype => dtype,
        other if dtype.is_float() => {
            // Rounding an exponent would cost many digits, and could make an odd one even.
            let is_exact = |x: Scalar| x.cast(DType::F32).to_f64() == x.to_f64();
            let fits =
                other.bytes() < 4 || other == DType::F32 || b.splat(exponent).is_some_and(is_exact);
            if fits { dtype.computed() } else { DType::F64 }
        }
        other if other.is_float() => DType::F64,
        _ => DType::I64,
    };
    let (base, exponent) = (b.cast(base, common)?, b.cast(exponent, common)?);
    let power = b.binary(BinaryOp::Pow, base, exponent)?;
    b.cast(power, dtype)
}

/// The result has the divisor's sign, even if it is 0, or with `fmod` the dividend's.
pub fn modulo(b: &mut Builder, n: &mut Call) -> Result {
    match n.flag("fmod", false)? {
        true => binary(b, n, BinaryOp::Rem),
        false => ops::arithmetic::remainder(b, n.operands()?, true),
    }
}

/// Applies a function of real numbers. Integers pass through f64.
pub fn in_reals(
    b: &mut Builder,
    x: Value,
    apply: impl FnOnce(&mut Builder, Value) -> Result,
) -> Result {
    let dtype = b.dtype(x);
    let real = b.cast(x, if dtype.is_float() { dtype } else { DType::F64 })?;
    let result = apply(b, real)?;
    b.cast(result, dtype)
}

pub fn cast(b: &mut Builder, n: &mut Call) -> Result {
    let dtype = tensor::dtype(required("to", n.int("to")?)?)?;
    convert(b, n, dtype)
}

pub fn cast_like(b: &mut Builder, n: &mut Call) -> Result {
    let dtype = b.dtype(n.operand(1)?);
    convert(b, n, dtype)
}

fn convert(b: &mut Builder, n: &mut Call, dtype: DType) -> Result {
    // These two concern only casts to 8-bit floats.
    n.int("saturate")?;
    n.string("round_mode")?;
    b.cast(n.operand(0)?, dtype)
}

pub fn bit_shift(b: &mut Builder, n: &mut Call) -> Result {
    required("direction", n.string("direction")?.filter(|text| !text.is_empty()))?;
    let left = n.choice("direction", &[("LEFT", true), ("RIGHT", false)])?;
    ops::arithmetic::shift(b, n.operands()?, left)
}
