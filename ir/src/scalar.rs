//! Operations on single elements. Graphs and kernels share them, and so share their meaning.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::DType;
use crate::names::named_enum;

named_enum! {
    /// A function of one element, with a result of the same type. Integers wrap.
    UnaryOp {
        Neg = "neg",
        Abs = "abs",
        /// Logical for bool, bitwise for integers.
        Not = "not",
        Sqrt = "sqrt",
        Exp = "exp",
        /// exp(x) - 1, accurate near 0.
        Expm1 = "expm1",
        Log = "log",
        /// log(1 + x), accurate near 0.
        Log1p = "log1p",
        Sin = "sin",
        Cos = "cos",
        Tanh = "tanh",
        Erf = "erf",
        /// 1 / (1 + exp(-x)).
        Sigmoid = "sigmoid",
        Floor = "floor",
        Ceil = "ceil",
        /// To the nearest integer, ties to even.
        Round = "round",
    }
}

named_enum! {
    /// A function of two elements of one type, with a result of that type. Integers wrap.
    BinaryOp {
        Add = "add",
        Sub = "sub",
        Mul = "mul",
        /// Integers round toward zero, and give 0 for a divisor of 0.
        Div = "div",
        /// Takes the dividend's sign, as C's `fmod`. Integers give 0 for a divisor of 0.
        Rem = "rem",
        /// As C's `pow`. An integer to a negative power is 0, unless it is 1 or -1.
        Pow = "pow",
        /// NaN if either operand is. Either zero may be returned for 0 and -0.
        Max = "max",
        /// NaN if either operand is. Either zero may be returned for 0 and -0.
        Min = "min",
        /// Logical for bool, bitwise for integers.
        And = "and",
        /// Logical for bool, bitwise for integers.
        Or = "or",
        /// Logical for bool, bitwise for integers.
        Xor = "xor",
    }
}

named_enum! {
    /// A comparison of two elements of one type. With a NaN, only `ne` holds.
    CompareOp {
        Eq = "eq",
        Ne = "ne",
        Lt = "lt",
        Le = "le",
    }
}

named_enum! {
    /// A way to combine many elements, in any order. On bool, `max` is "any" and `min` is "all".
    ReduceOp {
        Sum = "sum",
        Prod = "prod",
        Max = "max",
        Min = "min",
    }
}

impl UnaryOp {
    /// Whether the function is defined on a type.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Neg | Self::Abs => dtype != DType::Bool,
            Self::Not => !dtype.is_float(),
            _ => dtype.is_float(),
        }
    }
}

impl BinaryOp {
    /// Whether the function is defined on a type.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::And | Self::Or | Self::Xor => !dtype.is_float(),
            Self::Max | Self::Min => true,
            _ => dtype != DType::Bool,
        }
    }
}

impl ReduceOp {
    /// The function that combines two elements.
    pub fn binary(self) -> BinaryOp {
        match self {
            Self::Sum => BinaryOp::Add,
            Self::Prod => BinaryOp::Mul,
            Self::Max => BinaryOp::Max,
            Self::Min => BinaryOp::Min,
        }
    }

    /// The result of reducing no elements.
    pub fn identity(self, dtype: DType) -> Scalar {
        let value = match self {
            Self::Sum => 0.0,
            Self::Prod => 1.0,
            Self::Max if dtype == DType::Bool => 0.0,
            Self::Max => f64::NEG_INFINITY,
            Self::Min => f64::INFINITY,
        };
        Scalar::from_f64(dtype, value)
    }
}

/// One element of any type. Equality is of the bits, so a NaN equals itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Scalar {
    dtype: DType,
    bits: u64,
}

impl Scalar {
    /// The element whose stored form is the low bytes of `bits`.
    pub fn from_bits(dtype: DType, bits: u64) -> Self {
        let bits = bits & (u64::MAX >> (64 - 8 * dtype.bytes()));
        Self { dtype, bits: if dtype == DType::Bool { u64::from(bits != 0) } else { bits } }
    }

    /// Converts as a cast does: floats round to nearest, and integers truncate and saturate.
    pub fn from_f64(dtype: DType, value: f64) -> Self {
        let bits = match dtype {
            DType::Bool => u64::from(value != 0.0),
            DType::I8 => value as i8 as u64,
            DType::I16 => value as i16 as u64,
            DType::I32 => value as i32 as u64,
            DType::I64 => value as i64 as u64,
            DType::U8 => u64::from(value as u8),
            DType::U16 => u64::from(value as u16),
            DType::U32 => u64::from(value as u32),
            DType::U64 => value as u64,
            DType::F16 => f16::from_f32(value as f32).to_bits().into(),
            DType::BF16 => bf16::from_f32(value as f32).to_bits().into(),
            DType::F32 => (value as f32).to_bits().into(),
            DType::F64 => value.to_bits(),
        };
        Self::from_bits(dtype, bits)
    }

    /// Converts as a cast does: floats round to nearest, and integers wrap.
    pub fn from_int(dtype: DType, value: i128) -> Self {
        match dtype {
            DType::Bool | DType::F64 => Self::from_f64(dtype, value as f64),
            _ if dtype.is_float() => Self::from_f64(dtype, f64::from(value as f32)),
            _ => Self::from_bits(dtype, value as u64),
        }
    }

    /// The element's type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The stored form, zero-extended.
    pub fn bits(self) -> u64 {
        self.bits
    }

    /// The exact value of an integer or a bool.
    pub fn to_int(self) -> Option<i128> {
        let unused = 64 - 8 * self.dtype.bytes();
        match self.dtype {
            dtype if dtype.is_float() => None,
            dtype if dtype.is_signed() => Some(((self.bits << unused) as i64 >> unused).into()),
            _ => Some(self.bits.into()),
        }
    }

    /// The nearest f64.
    pub fn to_f64(self) -> f64 {
        match (self.to_int(), self.dtype) {
            (Some(value), _) => value as f64,
            (_, DType::F16) => f16::from_bits(self.bits as u16).to_f64(),
            (_, DType::BF16) => bf16::from_bits(self.bits as u16).to_f64(),
            (_, DType::F32) => f32::from_bits(self.bits as u32).into(),
            _ => f64::from_bits(self.bits),
        }
    }

    /// Converts to another type. This defines a cast: a float becomes an integer by truncating
    /// and saturating, with 0 for NaN; an integer wraps; a half type is reached through f32.
    #[must_use]
    pub fn cast(self, dtype: DType) -> Self {
        match self.to_int() {
            Some(value) => Self::from_int(dtype, value),
            None => Self::from_f64(dtype, self.to_f64()),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.dtype, self.to_int()) {
            (DType::Bool, _) => write!(f, "{}", self.bits != 0),
            (_, Some(value)) => write!(f, "{value}"),
            (DType::F64, _) => write!(f, "{:?}", self.to_f64()),
            _ => write!(f, "{:?}", self.to_f64() as f32),
        }
    }
}

/// An f64 attribute that compares and hashes by its bits, so that operations can be keys.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Real(pub f64);

impl PartialEq for Real {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Real {}

impl std::hash::Hash for Real {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

impl fmt::Display for Real {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}
