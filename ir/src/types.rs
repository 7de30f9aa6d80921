//! Element types and tensor types.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::names::{list, named_enum};
use crate::{Error, Result, Size, error, limits};

named_enum! {
    /// The type of a tensor's elements.
    DType {
        /// One byte; any value but 0 is true.
        Bool = "bool",
        I8 = "i8",
        I16 = "i16",
        I32 = "i32",
        I64 = "i64",
        U8 = "u8",
        U16 = "u16",
        U32 = "u32",
        U64 = "u64",
        F16 = "f16",
        BF16 = "bf16",
        F32 = "f32",
        F64 = "f64",
    }
}

impl DType {
    /// Bytes per element.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::I8 | Self::U8 => 1,
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is f16 or bf16.
    pub fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether this is a signed integer type.
    pub fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// Whether this is an integer type, signed or not. Bool is not one.
    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// The type that arithmetic on this type is carried out in: f32 for the half types.
    #[doc(hidden)]
    pub fn computed(self) -> Self {
        if self.is_half() { Self::F32 } else { self }
    }
}

/// An element type and a shape, whose sizes may be symbolic.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TensorType {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<Size>,
}

impl TensorType {
    /// Makes a type.
    pub fn new<S: Into<Size>>(dtype: DType, shape: impl IntoIterator<Item = S>) -> Self {
        Self { dtype, shape: shape.into_iter().map(Into::into).collect() }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn count(&self) -> Size {
        self.shape.iter().product()
    }

    /// The number of bytes that the elements take.
    pub fn bytes(&self) -> Size {
        self.count() * self.dtype.bytes()
    }

    /// The shape, if every size is a constant.
    pub fn static_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(Size::as_usize).collect()
    }

    /// Refuses a type that is beyond the [`limits`] whatever its symbols are.
    pub(crate) fn check_limits(&self) -> Result<()> {
        limits::check_axes(self.rank())?;
        let fixed = self.shape.iter().filter_map(Size::as_usize);
        limits::span(self.dtype.bytes(), fixed).ok_or_else(|| too_large(self))?;
        self.shape.iter().try_for_each(Size::check_limits)?;
        self.bytes().check_limits()
    }
}

/// The refusal of a tensor of this type.
pub(crate) fn too_large(ty: impl fmt::Display) -> Error {
    error!(Memory, "{ty} is too large: the limit is 2^{} bytes", limits::TENSOR_BYTES.ilog2())
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype, list(&self.shape))
    }
}
