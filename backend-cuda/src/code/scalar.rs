//! Types, constants and operations on single elements, in C. Operands are names or calls.

use tenfuse_ir::{BinaryOp, CompareOp, DType, Scalar, UnaryOp, unlisted};

use super::index::integer;

/// The type of an element in memory.
pub(crate) fn memory_type(dtype: DType) -> String {
    match dtype {
        DType::Bool => "u8".into(),
        DType::F32 => "float".into(),
        DType::F64 => "double".into(),
        _ => dtype.to_string(),
    }
}

/// The type that an element is computed in.
pub(crate) fn value_type(dtype: DType) -> String {
    if dtype == DType::Bool { "bool".into() } else { memory_type(dtype.computed()) }
}

/// The value of an element that was read from a buffer of `dtype`.
pub(crate) fn from_memory(dtype: DType, element: &str) -> String {
    match dtype {
        DType::Bool => format!("({element} != 0)"),
        DType::F16 | DType::BF16 => format!("tf_widen({element})"),
        _ => element.into(),
    }
}

/// What to write to a buffer of `dtype` for a value.
pub(crate) fn to_memory(dtype: DType, value: &str) -> String {
    if dtype.is_half() { format!("tf_{dtype}({value})") } else { value.into() }
}

/// A constant, in the type that it is computed in.
pub(crate) fn literal(value: Scalar) -> String {
    let (dtype, real) = (value.dtype(), value.to_f64());
    match value.to_int() {
        Some(_) if dtype == DType::Bool => value.to_string(),
        Some(int) if dtype == DType::U64 => format!("{int}ull"),
        Some(int) => format!("({dtype}){}", integer(int as i64)),
        None if dtype == DType::F64 && real.is_finite() => format!("{real:?}"),
        None if dtype == DType::F64 => format!("__longlong_as_double({:#x}ull)", value.bits()),
        None if real.is_finite() => format!("{:?}f", real as f32),
        None => format!("__uint_as_float({:#x}u)", (real as f32).to_bits()),
    }
}

/// Calls the C maths function for a float type.
fn maths(name: &str, dtype: DType, arguments: &str) -> String {
    format!("{name}{}({arguments})", if dtype == DType::F64 { "" } else { "f" })
}

pub(super) fn unary(op: UnaryOp, dtype: DType, a: &str) -> String {
    match op {
        UnaryOp::Not if dtype == DType::Bool => format!("!{a}"),
        UnaryOp::Not => format!("({dtype})~{a}"),
        _ if !dtype.is_float() => format!("tf_{op}({a})"),
        UnaryOp::Neg => format!("-{a}"),
        UnaryOp::Abs => maths("fabs", dtype, a),
        UnaryOp::Round => maths("rint", dtype, a),
        // Far below 0 it equals `exp`, and the formula would overflow where that is subnormal.
        UnaryOp::Sigmoid => {
            let [rising, falling] =
                ["", "-"].map(|sign| maths("exp", dtype, &format!("{sign}{a}")));
            format!("({a} < -40 ? {rising} : 1 / (1 + {falling}))")
        }
        _ => maths(&op.to_string(), dtype, a),
    }
}

/// Applies a function to two operands, which both have the C type of `dtype`. A power of floats is
/// not among them, since it needs `power.cu`.
pub(crate) fn binary(op: BinaryOp, dtype: DType, a: &str, b: &str) -> String {
    let infix = |symbol: &str| format!("{a} {symbol} {b}");
    match op {
        BinaryOp::And => infix("&"),
        BinaryOp::Or => infix("|"),
        BinaryOp::Xor => infix("^"),
        BinaryOp::Add if dtype.is_float() => infix("+"),
        BinaryOp::Sub if dtype.is_float() => infix("-"),
        BinaryOp::Mul if dtype.is_float() => infix("*"),
        BinaryOp::Div if dtype.is_float() => infix("/"),
        BinaryOp::Rem if dtype.is_float() => maths("fmod", dtype, &format!("{a}, {b}")),
        _ => format!("tf_{op}({a}, {b})"),
    }
}

#[deny(clippy::wildcard_enum_match_arm)]
pub(super) fn compare(op: CompareOp, a: &str, b: &str) -> String {
    let symbol = match op {
        CompareOp::Eq => "==",
        CompareOp::Ne => "!=",
        CompareOp::Lt => "<",
        CompareOp::Le => "<=",
        other => unlisted(other),
    };
    format!("{a} {symbol} {b}")
}

pub(super) fn cast(from: DType, to: DType, a: &str) -> String {
    if to == DType::Bool {
        format!("{a} != 0")
    } else if from.is_float() && to.is_integer() {
        let [least, most] = [f64::MIN, f64::MAX].map(|end| literal(Scalar::from_f64(to, end)));
        format!("tf_saturate({a}, {least}, {most})")
    } else {
        format!("({}){a}", value_type(to))
    }
}
