//! Elementwise operations, which leave broadcasting to ONNX, and spell out what it leaves undefined.

use tenfuse_ir::{BinaryOp, CompareOp, DType, Op, Result, Scalar, UnaryOp, Value, bail};

use super::net::{Attribute, Id, Sheet};
use super::scope::Scope;

impl Scope<'_> {
    /// An elementwise value, in its compact shape.
    pub fn elementwise(&mut self, value: Value) -> Result<Id> {
        let (node, n) = (&self.b[value], &self.n);
        let operands = Vec::from_iter(node.inputs.iter().map(|&input| self.compact(input)));
        Ok(match (&node.op, &operands[..]) {
            (&Op::Unary(op), &[x]) => unary(n, op, x)?,
            (&Op::Binary(op), &[x, y]) => binary(n, op, x, y, self.b.splat(node.inputs[1]))?,
            (Op::Compare(CompareOp::Ne), &[x, y]) if x == y && x.dtype.is_float() => {
                n.op("IsNaN", &[x])
            }
            (Op::Compare(CompareOp::Ne), _) => n.op("Not", &[n.op("Equal", &operands)]),
            (Op::Compare(CompareOp::Eq), _) => n.op("Equal", &operands),
            (Op::Compare(CompareOp::Lt), _) => n.op("Less", &operands),
            (Op::Compare(CompareOp::Le), _) => n.op("LessOrEqual", &operands),
            (Op::Select, _) => n.op("Where", &operands),
            (&Op::Cast(dtype), &[x]) if x.dtype.is_float() && dtype.is_integer() => {
                saturate(n, x, dtype)
            }
            (&Op::Cast(dtype), &[x]) => n.cast(x, dtype),
            (op, _) => bail!(Unsupported, "ONNX cannot express this {}", op.name()),
        })
    }
}

fn unary(n: &Sheet<'_>, op: UnaryOp, x: Id) -> Result<Id> {
    let widened =
        |spell: fn(&Sheet<'_>, Id) -> Id| n.cast(spell(n, n.cast(x, x.dtype.computed())), x.dtype);
    let name = match op {
        UnaryOp::Neg => "Neg",
        UnaryOp::Abs => "Abs",
        UnaryOp::Not if x.dtype == DType::Bool => "Not",
        UnaryOp::Not => "BitwiseNot",
        UnaryOp::Sqrt => "Sqrt",
        UnaryOp::Exp => "Exp",
        UnaryOp::Expm1 => return Ok(widened(expm1)),
        UnaryOp::Log => "Log",
        UnaryOp::Log1p => return Ok(widened(log1p)),
        UnaryOp::Sin => "Sin",
        UnaryOp::Cos => "Cos",
        UnaryOp::Tanh => "Tanh",
        UnaryOp::Erf => "Erf",
        UnaryOp::Sigmoid => "Sigmoid",
        UnaryOp::Floor => "Floor",
        UnaryOp::Ceil => "Ceil",
        UnaryOp::Round => "Round",
        _ => bail!(Unsupported, "ONNX cannot express {op}"),
    };
    Ok(n.op(name, &[x]))
}

/// Near 0 it is `tanh(x / 2) * (exp(x) + 1)`, in which nothing cancels.
fn expm1(n: &Sheet<'_>, x: Id) -> Id {
    let exp = n.op("Exp", &[x]);
    let near = n.op("Mul", &[n.op("Tanh", &[n.by("Mul", x, 0.5)]), n.by("Add", exp, 1.0)]);
    n.op("Where", &[n.by("Less", n.op("Abs", &[x]), 0.5), near, n.by("Sub", exp, 1.0)])
}

/// Kahan's formula, which corrects the logarithm for the rounding of `1 + x`.
fn log1p(n: &Sheet<'_>, x: Id) -> Id {
    let sum = n.by("Add", x, 1.0);
    let corrected = n.op("Mul", &[n.op("Log", &[sum]), n.op("Div", &[x, n.by("Sub", sum, 1.0)])]);
    let is_own = n.op("Or", &[n.by("Equal", sum, 1.0), n.by("Equal", x, f64::INFINITY)]);
    n.op("Where", &[is_own, x, corrected])
}

/// `known` is the one element of `y`, if it is a constant.
fn binary(n: &Sheet<'_>, op: BinaryOp, x: Id, y: Id, known: Option<Scalar>) -> Result<Id> {
    let (is_bool, known) = (x.dtype == DType::Bool, known.and_then(Scalar::to_int));
    let name = match op {
        BinaryOp::Add => "Add",
        BinaryOp::Sub => "Sub",
        BinaryOp::Mul => "Mul",
        BinaryOp::Div | BinaryOp::Rem if x.dtype.is_integer() => {
            return Ok(divide(n, op, x, y, known));
        }
        BinaryOp::Div => "Div",
        BinaryOp::Rem => return Ok(n.op_with("Mod", &[x, y], &[("fmod", Attribute::Int(1))])),
        BinaryOp::Pow if x.dtype.is_integer() => return Ok(power(n, x, y, known)),
        BinaryOp::Pow => "Pow",
        BinaryOp::Max | BinaryOp::Or if is_bool => "Or",
        BinaryOp::Min | BinaryOp::And if is_bool => "And",
        BinaryOp::Xor if is_bool => "Xor",
        BinaryOp::Max => "Max",
        BinaryOp::Min => "Min",
        BinaryOp::And => "BitwiseAnd",
        BinaryOp::Or => "BitwiseOr",
        BinaryOp::Xor => "BitwiseXor",
        _ => bail!(Unsupported, "ONNX cannot express {op}"),
    };
    Ok(n.op(name, &[x, y]))
}

/// A divisor of 0 or -1 can trap in a runtime, so 1 takes its place. The quotient is then `x * y`.
fn divide(n: &Sheet<'_>, op: BinaryOp, x: Id, y: Id, known: Option<i128>) -> Id {
    let traps = known.is_none_or(|y| y == 0 || y == -1).then(|| match y.dtype.is_signed() {
        true => n.op("Or", &[n.by("Equal", y, 0.0), n.by("Equal", y, -1.0)]),
        false => n.by("Equal", y, 0.0),
    });
    let safe = traps.map_or(y, |traps| n.op("Where", &[traps, n.number(y, 1.0), y]));
    let quotient = n.op("Div", &[x, safe]);
    match (op, traps) {
        // ONNX Runtime's Mod takes the dividend's sign only by way of floats.
        (BinaryOp::Rem, _) => n.op("Sub", &[x, n.op("Mul", &[quotient, safe])]),
        (_, Some(traps)) => n.op("Where", &[traps, n.op("Mul", &[x, y]), quotient]),
        _ => quotient,
    }
}

/// Squares and multiplies, since Pow goes by way of floats, and so neither wraps nor is exact.
fn power(n: &Sheet<'_>, x: Id, y: Id, known: Option<i128>) -> Id {
    let width = 8 * x.dtype.bytes() as u32;
    let bits = known.filter(|&y| y > 0).map_or(width, |y| y.ilog2() + 1);
    let (one, mut square) = (n.number(x, 1.0), x);
    let mut product = one;
    for bit in 0..bits {
        let place = n.scalar(Scalar::from_bits(y.dtype, 1 << bit));
        let is_set = n.op("Equal", &[n.op("BitwiseAnd", &[y, place]), place]);
        product = n.op("Mul", &[product, n.op("Where", &[is_set, square, one])]);
        square = n.op("Mul", &[square, square]);
    }
    if !x.dtype.is_signed() || bits < width {
        return product;
    }
    let is_unit = n.by("Equal", n.op("Abs", &[x]), 1.0);
    let vanishes = n.op("And", &[n.by("Less", y, 0.0), n.op("Not", &[is_unit])]);
    n.op("Where", &[vanishes, n.number(x, 0.0), product])
}

/// A float as an integer: the nearer end of the range if it lies beyond that, and 0 for NaN.
fn saturate(n: &Sheet<'_>, x: Id, dtype: DType) -> Id {
    let x = n.cast(x, x.dtype.computed());
    let [least, most] = [f64::NEG_INFINITY, f64::INFINITY].map(|end| Scalar::from_f64(dtype, end));
    // The largest integer may round up as a float, and so cannot be a bound for Min.
    let is_high = n.op("LessOrEqual", &[n.number(x, most.to_f64()), x]);
    let is_beyond = n.op("Or", &[is_high, n.op("IsNaN", &[x])]);
    let within = n.op("Where", &[is_beyond, n.number(x, 0.0), n.by("Max", x, least.to_f64())]);
    n.op("Where", &[is_high, n.scalar(most), n.cast(within, dtype)])
}
