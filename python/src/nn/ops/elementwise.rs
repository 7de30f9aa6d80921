//! Arithmetic, comparisons and activations.

use tenfuse::ops::Axes;
use tenfuse::{DType, Var};

use crate::nn::table::table;

table! {
    cast(x: Var, dtype: DType) -> Var;
    bit_cast(x: Var, dtype: DType) -> Var;
    stop_gradient(x: Var) -> Var;
    neg(x: Var) -> Var;
    abs(x: Var) -> Var;
    sign(x: Var) -> Var;
    square(x: Var) -> Var;
    reciprocal(x: Var) -> Var;
    sqrt(x: Var) -> Var;
    rsqrt(x: Var) -> Var;
    exp(x: Var) -> Var;
    expm1(x: Var) -> Var;
    log(x: Var) -> Var;
    log1p(x: Var) -> Var;
    sin(x: Var) -> Var;
    cos(x: Var) -> Var;
    tanh(x: Var) -> Var;
    erf(x: Var) -> Var;
    sigmoid(x: Var) -> Var;
    floor(x: Var) -> Var;
    ceil(x: Var) -> Var;
    round(x: Var) -> Var;
    isnan(x: Var) -> Var;
    isinf(x: Var) -> Var;
    isfinite(x: Var) -> Var;
    bitwise_not(x: Var) -> Var;

    add(a: Var, b: Var) -> Var;
    sub(a: Var, b: Var) -> Var;
    mul(a: Var, b: Var) -> Var;
    div(a: Var, b: Var) -> Var;
    floor_divide(a: Var, b: Var) -> Var;
    fmod(a: Var, b: Var) -> Var;
    remainder(a: Var, b: Var) -> Var;
    pow(a: Var, b: Var) -> Var;
    maximum(a: Var, b: Var) -> Var;
    minimum(a: Var, b: Var) -> Var;
    bitwise_and(a: Var, b: Var) -> Var;
    bitwise_or(a: Var, b: Var) -> Var;
    bitwise_xor(a: Var, b: Var) -> Var;
    bitwise_left_shift(a: Var, b: Var) -> Var;
    bitwise_right_shift(a: Var, b: Var) -> Var;
    eq(a: Var, b: Var) -> Var;
    ne(a: Var, b: Var) -> Var;
    lt(a: Var, b: Var) -> Var;
    le(a: Var, b: Var) -> Var;
    gt(a: Var, b: Var) -> Var;
    ge(a: Var, b: Var) -> Var;

    r#where(condition: Var, a: Var, b: Var) -> Var;
    masked_fill(x: Var, mask: Var, value: Var) -> Var;
    clip(x: Var, min: Var, max: Var) -> Var;
    clip_min(x: Var, min: Var) -> Var;
    clip_max(x: Var, max: Var) -> Var;

    relu(x: Var) -> Var;
    relu6(x: Var) -> Var;
    silu(x: Var) -> Var;
    softplus(x: Var) -> Var;
    logsigmoid(x: Var) -> Var;
    mish(x: Var) -> Var;
    hardsigmoid(x: Var) -> Var;
    hardswish(x: Var) -> Var;
    gelu(x: Var) -> Var;
    gelu_tanh(x: Var) -> Var;
    leaky_relu(x: Var, negative_slope: f64) -> Var;
    elu(x: Var, alpha: f64) -> Var;
    celu(x: Var, alpha: f64) -> Var;
    selu(x: Var) -> Var;
    prelu(x: Var, weight: Var) -> Var;
    softsign(x: Var) -> Var;
    softshrink(x: Var, lambd: f64) -> Var;
    hardshrink(x: Var, lambd: f64) -> Var;
    threshold(x: Var, threshold: f64, value: f64) -> Var;
    glu(x: Var, dim: i64) -> Var;
    hardmax(x: Var, dim: Axes) -> Var;
    softmax(x: Var, dim: Axes) -> Var;
    log_softmax(x: Var, dim: Axes) -> Var;
    dropout(x: Var, p: f64) -> Var;
}
