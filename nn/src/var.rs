//! Traced tensors.

use std::fmt;
use std::sync::Arc;

use tenfuse_ir::{DType, Error, Result, Scalar, Size, Tensor, TensorType, error};

use crate::ops;
use crate::parameter::Parameter;
use crate::state::Place;
use crate::step::{axis, conversions, try_step};

/// A tensor within [`trace`](crate::trace): its type is known, and its elements are not.
///
/// Numbers, sizes, tensors and parameters all convert to one, and cloning is cheap. The arithmetic
/// and bitwise operators broadcast as in NumPy, and promote types as in PyTorch.
#[derive(Clone)]
#[must_use]
pub struct Var(pub(crate) Repr);

#[derive(Clone)]
pub(crate) enum Repr {
    Node(Place, Arc<TensorType>),
    /// A bool, i64 or f64 that takes its type from what it is combined with, as a size does.
    Number(Scalar),
    Size(Size),
    Constant(Tensor),
    Parameter(Parameter),
    Failed(Error),
}

impl Var {
    pub(crate) fn failed(error: Error) -> Self {
        Self(Repr::Failed(error))
    }

    /// Its element type and shape, or the error of the operation that should have made it.
    pub fn ty(&self) -> Result<TensorType> {
        let scalar = |dtype| TensorType::new::<Size>(dtype, []);
        Ok(match &self.0 {
            Repr::Node(_, ty) => TensorType::clone(ty),
            Repr::Number(number) if number.dtype().is_float() => scalar(DType::F32),
            Repr::Number(number) => scalar(number.dtype()),
            Repr::Size(_) => scalar(DType::I64),
            Repr::Constant(tensor) => tensor.ty(),
            Repr::Parameter(parameter) => parameter.ty(),
            Repr::Failed(error) => return Err(error.clone()),
        })
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Result<DType> {
        Ok(self.ty()?.dtype)
    }

    /// The size of each axis.
    pub fn shape(&self) -> Result<Vec<Size>> {
        Ok(self.ty()?.shape)
    }

    /// The number of axes.
    pub fn rank(&self) -> Result<usize> {
        Ok(self.ty()?.rank())
    }

    /// What lies at these rank-0 integers along the first axes, as [`ops::compute`] reads its operands.
    #[track_caller]
    pub fn at<const N: usize>(&self, indices: [&Var; N]) -> Var {
        ops::index(self, &indices.map(ops::Index::from))
    }

    /// The size of an axis. If there is no such axis, the trace fails.
    #[track_caller]
    pub fn size(&self, position: i64) -> Size {
        let size = || Ok(self.shape()?.swap_remove(axis(position, self.rank()?)?));
        try_step("size", &[self], size).unwrap_or(Size::ONE)
    }

    /// The sizes of its `N` axes: `let [batch, length, width] = x.sizes()`. If it has another number
    /// of them, the trace fails.
    #[track_caller]
    pub fn sizes<const N: usize>(&self) -> [Size; N] {
        let sizes = || self.shape()?.try_into().map_err(|_| error!(Model, "it must have {N} axes"));
        try_step("sizes", &[self], sizes).unwrap_or([Size::ONE; N])
    }
}

impl fmt::Display for Var {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.0, self.ty()) {
            (Repr::Number(number), _) => write!(f, "{number}"),
            (Repr::Size(size), _) => write!(f, "{size}"),
            (_, Ok(ty)) => write!(f, "{ty}"),
            (_, Err(error)) => write!(f, "failed: {error}"),
        }
    }
}

impl fmt::Debug for Var {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Var({self})")
    }
}

conversions! { Var:
    |var: &Var| Self(var.0.clone()),
    |flag: bool| Self(Repr::Number(Scalar::from_int(DType::Bool, flag.into()))),
    |number: i32| Self(Repr::Number(Scalar::from_int(DType::I64, number.into()))),
    |number: i64| Self(Repr::Number(Scalar::from_int(DType::I64, number.into()))),
    |number: f32| Self(Repr::Number(Scalar::from_f64(DType::F64, number.into()))),
    |number: f64| Self(Repr::Number(Scalar::from_f64(DType::F64, number))),
    |size: Size| Self(Repr::Size(size)),
    |size: &Size| Self(Repr::Size(size.clone())),
    |tensor: Tensor| Self(Repr::Constant(tensor)),
    |tensor: &Tensor| Self(Repr::Constant(tensor.clone())),
    |parameter: &Parameter| Self(Repr::Parameter(parameter.clone())),
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),+) => {$(
        operators!(@right $name $method $op: Var, &Var, &Parameter);
        operators!(@left $name $method $op: f64 Var, f64 &Var, i32 Var, i32 &Var);
    )+};
    (@right $name:ident $method:ident $op:ident: $($left:ty),+) => {$(
        impl<T: Into<Var>> std::ops::$name<T> for $left {
            type Output = Var;

            #[track_caller]
            fn $method(self, other: T) -> Var {
                ops::$op(self, other)
            }
        }
    )+};
    (@left $name:ident $method:ident $op:ident: $($left:ident $right:ty),+) => {$(
        impl std::ops::$name<$right> for $left {
            type Output = Var;

            #[track_caller]
            fn $method(self, other: $right) -> Var {
                ops::$op(self, other)
            }
        }
    )+};
    (@unary $name:ident $method:ident $op:ident: $($operand:ty),+) => {$(
        impl std::ops::$name for $operand {
            type Output = Var;

            #[track_caller]
            fn $method(self) -> Var {
                ops::$op(self)
            }
        }
    )+};
}

operators!(Add add add, Sub sub sub, Mul mul mul, Div div div, Rem rem fmod);
operators!(BitAnd bitand bitwise_and, BitOr bitor bitwise_or, BitXor bitxor bitwise_xor);
operators!(Shl shl bitwise_left_shift, Shr shr bitwise_right_shift);
operators!(@unary Neg neg neg: Var, &Var);
operators!(@unary Not not bitwise_not: Var, &Var);

/// A shape from numbers, names and sizes: `shape![batch, "length", 768]`.
#[macro_export]
macro_rules! shape {
    ($($size:expr),* $(,)?) => {
        [$($crate::bridge::Size::from(::std::clone::Clone::clone(&$size))),*]
    };
}
