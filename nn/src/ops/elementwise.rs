//! Arithmetic, comparisons and casts.

use tenfuse_ir::{CompareOp, Tensor};
use tenfuse_ops::{activation, arithmetic};

use super::prelude::*;
use super::promote::{common, exact, implicit, in_reals, overflows, real};

functions! {
    /// Converts the elements. A float becomes an integer by truncating and saturating.
    cast(x, dtype: DType) = match &x.0 {
        Repr::Number(number) => Ok(Tensor::from(number.cast(dtype)).into()),
        _ => build([x], |b, [x]| b.cast(x, dtype)),
    };
    /// Converts the elements to the type of those of `other`.
    cast_like(x, other) = Ok(cast(x, other.dtype()?));
    /// `x`, which gradients treat as a constant.
    stop_gradient(x) = build([x], |b, x| b.composite(Composite::StopGradient, &x));
}

fn unary(op: UnaryOp, x: &Var) -> Result<Var> {
    build([x], |b, [x]| b.unary(op, x))
}

fn of_real(op: UnaryOp, x: &Var) -> Result<Var> {
    in_reals(x, |b, x| b.unary(op, x))
}

fn rounded(op: UnaryOp, x: &Var) -> Result<Var> {
    if x.dtype()?.is_float() { unary(op, x) } else { Ok(x.clone()) }
}

/// Applies a function of two operands in `dtype`.
pub(super) fn binary_in(
    dtype: DType,
    [a, b]: [&Var; 2],
    apply: impl FnOnce(&mut Builder, [Value; 2]) -> Result<Value>,
) -> Result<Var> {
    let wide = exact(dtype, &[a, b]);
    Ok(cast(build([&implicit(a, wide)?, &implicit(b, wide)?], apply)?, dtype))
}

fn binary(op: BinaryOp, a: &Var, b: &Var) -> Result<Var> {
    binary_in(common(&[a, b])?, [a, b], |b, [x, y]| b.binary(op, x, y))
}

fn compare(op: CompareOp, a: &Var, b: &Var) -> Result<Var> {
    let dtype = common(&[a, b])?;
    let dtype = if overflows(a, dtype) || overflows(b, dtype) { dtype.computed() } else { dtype };
    build([&implicit(a, dtype)?, &implicit(b, dtype)?], |b, [x, y]| b.compare(op, x, y))
}

fn power(a: &Var, b: &Var) -> Result<Var> {
    match b.0 {
        Repr::Number(two) if two.to_f64() == 2.0 => {
            let a = cast(a, common(&[a, b])?);
            Ok(&a * &a)
        }
        _ => binary(BinaryOp::Pow, a, b),
    }
}

fn floor_quotient(a: &Var, b: &Var) -> Result<Var> {
    let dtype = common(&[a, b])?;
    Ok(cast(binary_in(dtype.computed(), [a, b], arithmetic::floor_divide)?, dtype))
}

fn clipped(x: &Var, bounds: [Option<&Var>; 2]) -> Result<Var> {
    let dtype = common(&Vec::from_iter([x].into_iter().chain(bounds.into_iter().flatten())))?;
    let [low, high] = bounds.map(|bound| optional(&bound.map(|x| implicit(x, dtype)).transpose()?));
    build([&cast(x, dtype)], |b, [x]| activation::clip(b, x, [low?, high?]))
}

functions! {
    /// `-x`.
    neg(x) = unary(UnaryOp::Neg, x);
    /// The magnitude.
    abs(x) = unary(UnaryOp::Abs, x);
    /// -1, 0 or 1.
    sign(x) = build([x], |b, [x]| arithmetic::sign(b, x, false));
    /// `x * x`.
    square(x) = Ok(x * x);
    /// `1 / x`.
    reciprocal(x) = in_reals(x, arithmetic::reciprocal);
    /// The square root.
    sqrt(x) = of_real(UnaryOp::Sqrt, x);
    /// `1 / sqrt(x)`.
    rsqrt(x) = in_reals(x, arithmetic::rsqrt);
    /// The exponential.
    exp(x) = of_real(UnaryOp::Exp, x);
    /// `exp(x) - 1`, accurate near 0.
    expm1(x) = of_real(UnaryOp::Expm1, x);
    /// The natural logarithm.
    log(x) = of_real(UnaryOp::Log, x);
    /// `log(1 + x)`, accurate near 0.
    log1p(x) = of_real(UnaryOp::Log1p, x);
    /// The sine.
    sin(x) = of_real(UnaryOp::Sin, x);
    /// The cosine.
    cos(x) = of_real(UnaryOp::Cos, x);
    /// The hyperbolic tangent.
    tanh(x) = of_real(UnaryOp::Tanh, x);
    /// The error function.
    erf(x) = of_real(UnaryOp::Erf, x);
    /// `1 / (1 + exp(-x))`.
    sigmoid(x) = of_real(UnaryOp::Sigmoid, x);
    /// Rounds down.
    floor(x) = rounded(UnaryOp::Floor, x);
    /// Rounds up.
    ceil(x) = rounded(UnaryOp::Ceil, x);
    /// Rounds to the nearest integer, and ties to the even one.
    round(x) = rounded(UnaryOp::Round, x);
    /// Whether each element is NaN.
    isnan(x) = build([x], |b, [x]| arithmetic::is_nan(b, x));
    /// Whether each element is infinite.
    isinf(x) = in_reals(x, |b, x| arithmetic::is_infinite(b, x, true, true));
    /// Whether each element is neither infinite nor NaN.
    isfinite(x) = in_reals(x, arithmetic::is_finite);
    /// Inverts bools, or the bits of integers.
    bitwise_not(x) = unary(UnaryOp::Not, x);

    /// `a + b`.
    add(a, b) = binary(BinaryOp::Add, a, b);
    /// `a - b`.
    sub(a, b) = binary(BinaryOp::Sub, a, b);
    /// `a * b`.
    mul(a, b) = binary(BinaryOp::Mul, a, b);
    /// `a / b`, which for integers is f32.
    div(a, b) = binary_in(real(common(&[a, b])?), [a, b], |b, [x, y]| b.binary(BinaryOp::Div, x, y));
    /// The quotient, rounded down.
    floor_divide(a, b) = floor_quotient(a, b);
    /// The remainder with the sign of `a`, as Rust's `%`.
    fmod(a, b) = binary(BinaryOp::Rem, a, b);
    /// The remainder with the sign of `b`, as Python's `%`.
    remainder(a, b) = binary_in(common(&[a, b])?, [a, b], |b, both| arithmetic::remainder(b, both, false));
    /// `a` to the power `b`.
    pow(a, b) = power(a, b);
    /// The larger, or NaN if either is.
    maximum(a, b) = binary(BinaryOp::Max, a, b);
    /// The smaller, or NaN if either is.
    minimum(a, b) = binary(BinaryOp::Min, a, b);
    /// "And" of bools, or of the bits of integers.
    bitwise_and(a, b) = binary(BinaryOp::And, a, b);
    /// "Or" of bools, or of the bits of integers.
    bitwise_or(a, b) = binary(BinaryOp::Or, a, b);
    /// "Exclusive or" of bools, or of the bits of integers.
    bitwise_xor(a, b) = binary(BinaryOp::Xor, a, b);
    /// `a << b`, for integers. A shift that is negative or beyond the type's width gives 0.
    bitwise_left_shift(a, b) = binary_in(common(&[a, b])?, [a, b], |b, both| arithmetic::shift(b, both, true));
    /// `a >> b`, for integers. It rounds down, so a negative number stays negative.
    bitwise_right_shift(a, b) = binary_in(common(&[a, b])?, [a, b], |b, both| arithmetic::shift(b, both, false));

    /// `a == b`.
    eq(a, b) = compare(CompareOp::Eq, a, b);
    /// `a != b`.
    ne(a, b) = compare(CompareOp::Ne, a, b);
    /// `a < b`.
    lt(a, b) = compare(CompareOp::Lt, a, b);
    /// `a <= b`.
    le(a, b) = compare(CompareOp::Le, a, b);
    /// `a > b`.
    gt(a, b) = compare(CompareOp::Lt, b, a);
    /// `a >= b`.
    ge(a, b) = compare(CompareOp::Le, b, a);

    /// `a` where the bool `condition` holds, and `b` elsewhere.
    r#where(condition, a, b) = {
        ensure!(condition.dtype()? == DType::Bool, Model, "the condition must hold bools");
        let dtype = common(&[a, b])?;
        let operands = [condition, &implicit(a, dtype)?, &implicit(b, dtype)?];
        build(operands, |b, [condition, x, y]| b.select(condition, x, y))
    };
    /// `x`, with `value` where the bool `mask` holds.
    masked_fill(x, mask, value) = Ok(r#where(mask, implicit(value, x.dtype()?)?, x));
    /// Limits `x` to `low..=high`. The gradient passes at the bounds.
    clip(x, low, high) = clipped(x, [Some(low), Some(high)]);
    /// [`clip`] with only a lower bound.
    clip_min(x, low) = clipped(x, [Some(low), None]);
    /// [`clip`] with only an upper bound.
    clip_max(x, high) = clipped(x, [None, Some(high)]);
}
