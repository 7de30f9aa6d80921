//! The values that operators take and give.

use tenfuse_ir::{BinaryOp, Builder, DType, Result, Scalar, Size, UnaryOp, Value, bail};
use tenfuse_ops::measure_all;

use crate::schema::Graph;

#[derive(Clone)]
pub(crate) enum Arg<'a> {
    None,
    Tensor(Value),
    /// A tensor whose last axis holds the real and the imaginary part.
    Complex(Value),
    Int(Size),
    /// A size that is 0 or 1.
    Bool(Size),
    Float(f64),
    /// A Python number that depends on data, as a rank-0 bool, i64 or f64.
    Number(Value),
    Text(&'a str),
    /// An element type. The graph records that of each result, so none is read.
    Type,
    List(Vec<Arg<'a>>),
    Graph(&'a Graph),
    Other,
}

impl Arg<'_> {
    /// The type of a tensor, or the widest of a number's kind.
    pub fn dtype(&self, b: &Builder) -> Result<DType> {
        Ok(match *self {
            Self::Tensor(value) | Self::Number(value) => b.dtype(value),
            Self::Int(_) => DType::I64,
            Self::Bool(_) => DType::Bool,
            Self::Float(_) => DType::F64,
            _ => bail!(Unsupported, "an operand is neither a tensor nor a real number"),
        })
    }

    /// A tensor or a number, as a tensor of this type.
    pub fn to(&self, b: &mut Builder, dtype: DType) -> Result<Value> {
        match self {
            Self::Tensor(value) | Self::Number(value) => b.cast(*value, dtype),
            Self::Int(size) | Self::Bool(size) => match size.as_const() {
                Some(number) => {
                    Ok(b.scalar(Scalar::from_int(DType::I64, number.into()).cast(dtype)))
                }
                None => b.size_value(size, dtype),
            },
            Self::Float(number) => Ok(b.scalar(Scalar::from_f64(DType::F64, *number).cast(dtype))),
            _ => bail!(Unsupported, "an operand is neither a tensor nor a real number"),
        }
    }

    /// The number, if it is known at import.
    pub fn constant(&self) -> Option<f64> {
        match self {
            Self::Int(size) | Self::Bool(size) => Some(size.as_const()? as f64),
            Self::Float(number) => Some(*number),
            _ => None,
        }
    }

    /// An integer or a bool. One that depends on data is measured.
    pub fn size(&self, b: &mut Builder) -> Result<Size> {
        match *self {
            Self::Int(ref size) | Self::Bool(ref size) => Ok(size.clone()),
            Self::Number(value) | Self::Tensor(value) if !b.dtype(value).is_float() => {
                let value = tenfuse_ops::single(b, value)?;
                let value = b.cast(value, DType::I64)?;
                let both = [value, b.unary(UnaryOp::Neg, value)?];
                let [above, below] = both.map(|x| b.binary_with(BinaryOp::Max, x, 0.0));
                let parts = measure_all(b, &[above?, below?])?;
                Ok(&parts[0] - &parts[1])
            }
            _ => bail!(Model, "an argument is not an integer"),
        }
    }
}
