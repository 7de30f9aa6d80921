//! Elementwise arithmetic, comparisons and casts.

use tenfuse_ir::BinaryOp::{Add, And, Div, Or, Pow, Rem, Sub, Xor};
use tenfuse_ir::{
    BinaryOp, Builder, CompareOp, Composite, DType, Result, Scalar, UnaryOp, Value, ensure,
};

use super::formula::{Term, formula};
use super::{combined, widened};
use crate::call::{Call, required};
use crate::tensor;

pub(super) fn unary(b: &mut Builder, n: &mut Call, op: UnaryOp) -> Result<Value> {
    b.unary(op, n.operand(0)?)
}

pub(super) fn binary(b: &mut Builder, n: &mut Call, op: BinaryOp) -> Result<Value> {
    b.binary(op, n.operand(0)?, n.operand(1)?)
}

pub(super) fn variadic(b: &mut Builder, n: &mut Call, op: BinaryOp) -> Result<Value> {
    combined(b, op, &n.variadic()?)
}

pub(super) fn compare(b: &mut Builder, n: &mut Call, op: CompareOp) -> Result<Value> {
    b.compare(op, n.operand(0)?, n.operand(1)?)
}

pub(super) fn compare_swapped(b: &mut Builder, n: &mut Call, op: CompareOp) -> Result<Value> {
    b.compare(op, n.operand(1)?, n.operand(0)?)
}

pub(super) fn select(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [condition, x, y] = n.operands()?;
    b.select(condition, x, y)
}

pub(super) fn mean(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let operands = n.variadic()?;
    widened(b, operands[0], |b, first| {
        let sum = operands[1..].iter().try_fold(first, |sum, &x| {
            let x = b.cast(x, b.dtype(x).computed())?;
            b.binary(Add, sum, x)
        })?;
        b.binary_with(Div, sum, operands.len() as f64)
    })
}

pub(super) fn reciprocal(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let one = b.number(x, 1.0);
    b.binary(Div, one, x)
}

/// The exponent may have another type than the base, whose type the result has.
pub(super) fn pow(b: &mut Builder, n: &mut Call) -> Result<Value> {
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
    let power = b.binary(Pow, base, exponent)?;
    b.cast(power, dtype)
}

/// The result has the divisor's sign, or with `fmod` the dividend's.
pub(super) fn modulo(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, divisor] = n.operands()?;
    let rest = b.binary(Rem, x, divisor)?;
    if n.flag("fmod", false)? {
        return Ok(rest);
    }
    let zero = b.number(x, 0.0);
    let rest_negative = b.compare(CompareOp::Lt, rest, zero)?;
    let divisor_negative = b.compare(CompareOp::Lt, divisor, zero)?;
    let opposed = b.binary(Xor, rest_negative, divisor_negative)?;
    let nonzero = b.compare(CompareOp::Ne, rest, zero)?;
    let wrong = b.binary(And, opposed, nonzero)?;
    let moved = b.binary(Add, rest, divisor)?;
    let result = b.select(wrong, moved, rest)?;
    if !b.dtype(x).is_float() {
        return Ok(result);
    }
    // A zero takes the divisor's sign too. Adding 0 makes either zero positive.
    formula(b, [result, divisor_negative], |[result, negative]| {
        (result + 0.0).unless(negative, -(-result + 0.0))
    })
}

pub(super) fn sign(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let (zero, one) = (b.number(x, 0.0), b.number(x, 1.0));
    let minus_one = b.binary(Sub, zero, one)?;
    let (negative, positive) =
        (b.compare(CompareOp::Lt, x, zero)?, b.compare(CompareOp::Lt, zero, x)?);
    // Zero and NaN are their own signs, but the slope is 0 there too.
    let own = b.composite(Composite::StopGradient, &[x])?;
    let rest = b.select(negative, minus_one, own)?;
    b.select(positive, one, rest)
}

/// Before opset 13 it takes integers too.
pub(super) fn erf(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let dtype = b.dtype(x);
    let real = if dtype.is_integer() { DType::F64 } else { dtype };
    formula(b, [x], |[x]| x.cast(real).map(UnaryOp::Erf).cast(dtype))
}

pub(super) fn tan(b: &mut Builder, n: &mut Call) -> Result<Value> {
    widened(b, n.operand(0)?, |b, x| {
        let (sin, cos) = (b.unary(UnaryOp::Sin, x)?, b.unary(UnaryOp::Cos, x)?);
        b.binary(Div, sin, cos)
    })
}

pub(super) fn is_nan(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    b.compare(CompareOp::Ne, x, x)
}

pub(super) fn is_inf(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let x = n.operand(0)?;
    let shape = b.shape(x).to_vec();
    let mut found = b.full(&shape, Scalar::from_int(DType::Bool, 0))?;
    for (name, sign) in [("detect_negative", -1.0), ("detect_positive", 1.0)] {
        if n.flag(name, true)? {
            let infinity = b.number(x, sign * f64::INFINITY);
            let equal = b.compare(CompareOp::Eq, x, infinity)?;
            found = b.binary(Or, found, equal)?;
        }
    }
    Ok(found)
}

pub(super) fn cast(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let dtype = tensor::dtype(required("to", n.int("to")?)?)?;
    convert(b, n, dtype)
}

pub(super) fn cast_like(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let dtype = b.dtype(n.operand(1)?);
    convert(b, n, dtype)
}

fn convert(b: &mut Builder, n: &mut Call, dtype: DType) -> Result<Value> {
    // These two concern only the 8-bit floats, which are refused by their type.
    n.int("saturate")?;
    n.string("round_mode")?;
    b.cast(n.operand(0)?, dtype)
}

/// A product with a power of two, or a quotient rounded down. Beyond the type's width the power is 0.
pub(super) fn bit_shift(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, amount] = n.operands()?;
    required("direction", n.string("direction")?)?;
    let left = n.choice("direction", &[("LEFT", true), ("RIGHT", false)])?;
    let dtype = b.dtype(x);
    ensure!(dtype.is_integer(), Model, "{dtype} cannot be shifted");
    let bits = 8 * dtype.bytes();
    let unsigned = match bits {
        8 => DType::U8,
        16 => DType::U16,
        32 => DType::U32,
        _ => DType::U64,
    };
    formula(b, [x, amount], |[x, amount]| {
        let amount = amount.cast(unsigned);
        // A fixed shift for each bit of the amount, since those take vectors and a power does not.
        let shifted = |x| {
            let steps = (0..bits.ilog2()).map(|bit| 1 << bit);
            let within = steps.fold(Term::cast(x, unsigned), |x, step| {
                let moved = if left { x * 2f64.powi(step) } else { x / 2f64.powi(step) };
                moved.unless((amount & f64::from(step)).equals(0.0), x)
            });
            within.unless(amount.at_least(bits as f64), 0.0).cast(dtype)
        };
        if left || !dtype.is_signed() {
            return shifted(x);
        }
        let complemented = |y| Term::unless(y, x.below(0.0), !y);
        complemented(shifted(complemented(x)))
    })
}
