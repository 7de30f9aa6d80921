//! Arithmetic, comparisons and casts.

use tenfuse_ir::CompareOp;
use tenfuse_ir::UnaryOp::*;
use tenfuse_ops::promote::{Standing, promoted};
use tenfuse_ops::{activation, arithmetic, elementary, pointwise};

use super::prelude::*;

/// The operators of the namespace `prims`, which decompositions use, that are as those of ATen.
pub(super) const PRIMS: &[&str] = &[
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "broadcast_in_dim",
    "ceil",
    "clone",
    "convert_element_type",
    "cos",
    "cosh",
    "digamma",
    "eq",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "fmax",
    "fmin",
    "fmod",
    "ge",
    "gt",
    "hypot",
    "iota",
    "isfinite",
    "le",
    "lgamma",
    "log",
    "log10",
    "log1p",
    "log2",
    "lt",
    "maximum",
    "minimum",
    "mul",
    "ne",
    "neg",
    "pow",
    "reciprocal",
    "remainder",
    "round",
    "rsqrt",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "sub",
    "tan",
    "tanh",
    "trunc",
    "view_of",
    "where",
];

/// An importer that applies a function to the first operand, in the type in which the result is computed.
macro_rules! of_one {
    ($function:expr) => {
        |b, n| {
            let x = n.wide(b, 0)?;
            $function(b, x)
        }
    };
}
pub(super) use of_one;

macro_rules! of_two {
    ($function:expr) => {
        |b, n| {
            let both = [n.wide(b, 0)?, n.wide(b, 1)?];
            $function(b, both)
        }
    };
}

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "abs" | "absolute" => |b, n| unary(b, n, Abs),
        "neg" | "negative" => |b, n| unary(b, n, Neg),
        "bitwise_not" => |b, n| unary(b, n, Not),
        "sqrt" => |b, n| unary(b, n, Sqrt),
        "exp" => |b, n| unary(b, n, Exp),
        "expm1" | "special_expm1" => |b, n| unary(b, n, Expm1),
        "log" => |b, n| unary(b, n, Log),
        "log1p" | "special_log1p" => |b, n| unary(b, n, Log1p),
        "sin" => |b, n| unary(b, n, Sin),
        "cos" => |b, n| unary(b, n, Cos),
        "tanh" => |b, n| unary(b, n, Tanh),
        "erf" | "special_erf" => |b, n| unary(b, n, Erf),
        "sigmoid" | "special_expit" => |b, n| unary(b, n, Sigmoid),
        "floor" => |b, n| unary(b, n, Floor),
        "ceil" => |b, n| unary(b, n, Ceil),
        "round" | "special_round" => |b, n| match n.int("decimals", 0)? {
            0 => unary(b, n, Round),
            decimals => n.wide(b, 0).and_then(|x| pointwise::round_to(b, x, decimals)),
        },
        "trunc" | "fix" => of_one!(pointwise::trunc),
        "frac" => of_one!(pointwise::fraction),
        "sign" | "sgn" => of_one!(|b: &mut Builder, x| {
            if b.dtype(x) == DType::Bool { Ok(x) } else { arithmetic::sign(b, x, false) }
        }),
        "square" => of_one!(|b: &mut Builder, x| b.binary(Mul, x, x)),
        "reciprocal" => of_one!(arithmetic::reciprocal),
        "rsqrt" => of_one!(arithmetic::rsqrt),
        "exp2" | "special_exp2" => of_one!(pointwise::exp2),
        "log2" => of_one!(|b, x| pointwise::log_to_base(b, x, 2.0)),
        "log10" => of_one!(|b, x| pointwise::log_to_base(b, x, 10.0)),
        "erfc" | "special_erfc" => of_one!(pointwise::erfc),
        "lgamma" | "special_gammaln" => of_one!(ops::gamma::log_gamma),
        "digamma" | "special_digamma" | "special_psi" => of_one!(ops::gamma::digamma),
        "logit" | "special_logit" => |b, n| {
            let margin = n.float_if_given("eps")?.filter(|&margin| margin >= 0.0);
            n.wide(b, 0).and_then(|x| pointwise::logit(b, x, margin))
        },
        "sinc" | "special_sinc" => of_one!(pointwise::sinc),
        "deg2rad" => of_one!(|b, x| ops::scaled(b, x, 1_f64.to_radians())),
        "rad2deg" => of_one!(|b, x| ops::scaled(b, x, 1_f64.to_degrees())),
        "tan" => of_one!(elementary::tan),
        "asin" | "arcsin" => of_one!(elementary::asin),
        "acos" | "arccos" => of_one!(elementary::acos),
        "atan" | "arctan" => of_one!(elementary::atan),
        "sinh" => of_one!(elementary::sinh),
        "cosh" => of_one!(elementary::cosh),
        "asinh" | "arcsinh" => of_one!(elementary::asinh),
        "acosh" | "arccosh" => of_one!(elementary::acosh),
        "atanh" | "arctanh" => of_one!(elementary::atanh),
        "isnan" => |b, n| real(b, n).and_then(|x| arithmetic::is_nan(b, x)),
        "isinf" => |b, n| real(b, n).and_then(|x| arithmetic::is_infinite(b, x, true, true)),
        "isposinf" => |b, n| real(b, n).and_then(|x| arithmetic::is_infinite(b, x, false, true)),
        "isneginf" => |b, n| real(b, n).and_then(|x| arithmetic::is_infinite(b, x, true, false)),
        "isfinite" => |b, n| real(b, n).and_then(|x| arithmetic::is_finite(b, x)),
        "signbit" => |b, n| real(b, n).and_then(|x| pointwise::is_negative(b, x)),
        "nan_to_num" => |b, n| {
            let fills = [
                n.float_if_given("nan")?,
                n.float_if_given("posinf")?,
                n.float_if_given("neginf")?,
            ];
            n.typed(b, 0).and_then(|x| pointwise::finite(b, x, fills))
        },
        "logical_not" => |b, n| n.arg(0)?.to(b, DType::Bool).and_then(|x| b.unary(Not, x)),

        "add" => |b, n| sum(b, n, Add, [0, 1]),
        "sub" | "subtract" => |b, n| sum(b, n, Sub, [0, 1]),
        "rsub" => |b, n| sum(b, n, Sub, [1, 0]),
        "mul" | "multiply" => |b, n| binary(b, n, Mul),
        "div" | "divide" | "true_divide" => divide,
        "floor_divide" => of_two!(arithmetic::floor_divide),
        "fmod" => |b, n| binary(b, n, Rem),
        "remainder" => of_two!(|b, both| arithmetic::remainder(b, both, false)),
        "pow" | "float_power" => |b, n| match n.arg(1)?.constant() {
            Some(exponent) if n.dtype()?.is_float() => {
                n.wide(b, 0).and_then(|x| pointwise::power(b, x, exponent))
            }
            _ => binary(b, n, Pow),
        },
        "maximum" => |b, n| binary(b, n, Max),
        "minimum" => |b, n| binary(b, n, Min),
        "fmax" => of_two!(|b, both| pointwise::ignoring_nan(b, Max, both)),
        "fmin" => of_two!(|b, both| pointwise::ignoring_nan(b, Min, both)),
        "atan2" | "arctan2" => of_two!(elementary::atan2),
        "hypot" => of_two!(pointwise::hypot),
        "copysign" => of_two!(pointwise::with_sign_of),
        "xlogy" | "special_xlogy" => of_two!(pointwise::times_log),
        "logaddexp" => of_two!(|b, both| pointwise::log_of_powers(b, both, std::f64::consts::E)),
        "logaddexp2" => of_two!(|b, both| pointwise::log_of_powers(b, both, 2.0)),
        "isclose" => |b, n| {
            let both = [real(b, n)?, n.tensor(1)?];
            let both = [both[0], b.cast(both[1], b.dtype(both[0]))?];
            let tolerances = [n.float("rtol", 1e-5)?, n.float("atol", 1e-8)?];
            pointwise::is_close(b, both, tolerances, n.flag("equal_nan", false)?)
        },
        "bitwise_and" | "__and__" => return dunder("and"),
        "bitwise_or" | "__or__" => return dunder("or"),
        "bitwise_xor" | "__xor__" => return dunder("xor"),
        "bitwise_left_shift" | "__lshift__" => return dunder("lshift"),
        "bitwise_right_shift" | "__rshift__" => return dunder("rshift"),
        "logical_and" => |b, n| logical(b, n, And),
        "logical_or" => |b, n| logical(b, n, Or),
        "logical_xor" => |b, n| logical(b, n, Xor),
        "eq" => |b, n| compare(b, n, CompareOp::Eq, [0, 1]),
        "ne" | "not_equal" => |b, n| compare(b, n, CompareOp::Ne, [0, 1]),
        "lt" | "less" => |b, n| compare(b, n, CompareOp::Lt, [0, 1]),
        "le" | "less_equal" => |b, n| compare(b, n, CompareOp::Le, [0, 1]),
        "gt" | "greater" => |b, n| compare(b, n, CompareOp::Lt, [1, 0]),
        "ge" | "greater_equal" => |b, n| compare(b, n, CompareOp::Le, [1, 0]),

        "where" => |b, n| {
            if n.optional(1).is_none() {
                let positions = ops::select::nonzero(b, n.x()?)?;
                return n.give(positions);
            }
            let (holds, yes, no) = (n.arg(0)?.to(b, DType::Bool)?, n.typed(b, 1)?, n.typed(b, 2)?);
            b.select(holds, yes, no)
        },
        "masked_fill" => |b, n| {
            let (x, mask, fill) =
                (n.x()?, n.arg("mask")?.to(b, DType::Bool)?, n.typed(b, "value")?);
            b.select(mask, fill, x)
        },
        "clamp" | "clip" | "clamp_min" | "clamp_max" => |b, n| {
            let (x, bounds) =
                (n.wide(b, 0)?, [n.wide_if_given(b, "min")?, n.wide_if_given(b, "max")?]);
            activation::clip(b, x, bounds)
        },
        "lerp" => |b, n| {
            let operands = [n.wide(b, 0)?, n.wide(b, 1)?, n.wide(b, 2)?];
            pointwise::lerp(b, operands)
        },
        "addcmul" | "addcdiv" => |b, n| {
            let (x, first, second) = (n.wide(b, 0)?, n.wide(b, 1)?, n.wide(b, 2)?);
            let first = weighted(b, n, "value", first)?;
            let term = b.binary(if n.name == "addcmul" { Mul } else { Div }, first, second)?;
            b.binary(Add, x, term)
        },
        "_to_copy" | "clone" | "convert_element_type" | "lift_fresh_copy" => |_, n| n.x(),
        "copy" | "fill" => |b, n| {
            let (x, source) = (n.x()?, n.typed(b, 1)?);
            // Indexing lets the source have further axes of size 1.
            let extra = Vec::from_iter(0..rank(b, source).saturating_sub(rank(b, x)));
            let source = ops::view::squeeze(b, source, &extra)?;
            ops::spread_over(b, source, x)
        },
        _ => return None,
    })
}

/// The operators that Python's `&`, `|`, `^`, `<<` and `>>` stand for.
pub(super) fn dunder(name: &str) -> Option<Import> {
    Some(match name {
        "and" => |b, n| binary(b, n, And),
        "or" => |b, n| binary(b, n, Or),
        "xor" => |b, n| binary(b, n, Xor),
        "lshift" => of_two!(|b, both| arithmetic::shift(b, both, true)),
        "rshift" => of_two!(|b, both| arithmetic::shift(b, both, false)),
        _ => return None,
    })
}

fn unary(b: &mut Builder, n: &mut Call, op: UnaryOp) -> Result {
    let x = n.typed(b, 0)?;
    let is_whole = !b.dtype(x).is_float() && matches!(op, Floor | Ceil | Round);
    if is_whole { Ok(x) } else { b.unary(op, x) }
}

/// The first operand, as floats.
fn real(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.x()?;
    if b.dtype(x).is_float() { Ok(x) } else { b.cast(x, DType::F32) }
}

fn applied(b: &mut Builder, op: BinaryOp, [x, y]: [Value; 2]) -> Result {
    let op = match (op, b.dtype(x)) {
        (Add | Max, DType::Bool) => Or,
        (Mul | Min, DType::Bool) => And,
        _ => op,
    };
    b.binary(op, x, y)
}

pub(super) fn binary(b: &mut Builder, n: &mut Call, op: BinaryOp) -> Result {
    let both = [n.wide(b, 0)?, n.wide(b, 1)?];
    applied(b, op, both)
}

/// `x` times an argument whose default is 1.
pub(super) fn weighted(b: &mut Builder, n: &mut Call, factor: &str, x: Value) -> Result {
    let Some(factor) = n.optional(factor).filter(|arg| arg.constant() != Some(1.0)) else {
        return Ok(x);
    };
    let factor = factor.to(b, b.dtype(x))?;
    applied(b, Mul, [x, factor])
}

fn sum(b: &mut Builder, n: &mut Call, op: BinaryOp, [first, second]: [usize; 2]) -> Result {
    let (x, y) = (n.wide(b, first)?, n.wide(b, second)?);
    let y = weighted(b, n, "alpha", y)?;
    applied(b, op, [x, y])
}

fn divide(b: &mut Builder, n: &mut Call) -> Result {
    let both @ [x, y] = [n.wide(b, 0)?, n.wide(b, 1)?];
    match n.choice("rounding_mode", &[("", None), ("trunc", Some(false)), ("floor", Some(true))])? {
        Some(true) => arithmetic::floor_divide(b, both),
        Some(false) => b.binary(Div, x, y).and_then(|quotient| pointwise::trunc(b, quotient)),
        None => b.binary(Div, x, y),
    }
}

fn logical(b: &mut Builder, n: &mut Call, op: BinaryOp) -> Result {
    let (x, y) = (n.arg(0)?.to(b, DType::Bool)?, n.arg(1)?.to(b, DType::Bool)?);
    b.binary(op, x, y)
}

/// Two operands in the type in which they are compared.
pub(super) fn comparable(b: &mut Builder, both: [Arg<'_>; 2]) -> Result<[Value; 2]> {
    let mut ranked = Vec::new();
    for arg in &both {
        ranked.push(match (arg, arg.dtype(b)?) {
            (&Arg::Tensor(x), dtype) if rank(b, x) > 0 => (dtype, Standing::Tensor),
            (Arg::Tensor(_), dtype) => (dtype, Standing::Scalar),
            (_, dtype) => (if dtype.is_float() { DType::F32 } else { dtype }, Standing::Number),
        });
    }
    let dtype = promoted(&ranked)?;
    Ok([both[0].to(b, dtype)?, both[1].to(b, dtype)?])
}

fn compare(b: &mut Builder, n: &mut Call, op: CompareOp, order: [usize; 2]) -> Result {
    let [x, y] = comparable(b, [n.arg(order[0])?, n.arg(order[1])?])?;
    b.compare(op, x, y)
}
