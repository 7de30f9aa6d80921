//! The two types that the interpreter calculates in, and what each operation means on them.

use crate::{BinaryOp, DType, Result, Scalar, Tensor, UnaryOp, error};

/// A type that holds every element of some element types exactly.
pub(super) trait Number: Copy + Default + PartialOrd {
    fn from_scalar(scalar: Scalar) -> Self;
    /// Rounds or wraps to an element type.
    fn to_scalar(self, dtype: DType) -> Scalar;
    fn unary(self, op: UnaryOp, dtype: DType) -> Self;
    fn binary(self, op: BinaryOp, other: Self) -> Self;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

impl Number for f64 {
    fn from_scalar(scalar: Scalar) -> Self {
        scalar.to_f64()
    }

    fn to_scalar(self, dtype: DType) -> Scalar {
        Scalar::from_f64(dtype, self)
    }

    fn unary(self, op: UnaryOp, _: DType) -> Self {
        match op {
            UnaryOp::Neg => -self,
            UnaryOp::Abs => self.abs(),
            UnaryOp::Sqrt => self.sqrt(),
            UnaryOp::Exp => libm::exp(self),
            UnaryOp::Expm1 => libm::expm1(self),
            UnaryOp::Log => libm::log(self),
            UnaryOp::Log1p => libm::log1p(self),
            UnaryOp::Sin => libm::sin(self),
            UnaryOp::Cos => libm::cos(self),
            UnaryOp::Tanh => libm::tanh(self),
            UnaryOp::Erf => libm::erf(self),
            // The formula overflows where the result is subnormal.
            UnaryOp::Sigmoid if self < -700.0 => libm::exp(self),
            UnaryOp::Sigmoid => 1.0 / (1.0 + libm::exp(-self)),
            UnaryOp::Floor => self.floor(),
            UnaryOp::Ceil => self.ceil(),
            UnaryOp::Round => self.round_ties_even(),
            UnaryOp::Not => unreachable!("a builder refuses {op} on floats"),
        }
    }

    #[inline(always)]
    fn binary(self, op: BinaryOp, other: Self) -> Self {
        match op {
            BinaryOp::Add => self + other,
            BinaryOp::Sub => self - other,
            BinaryOp::Mul => self * other,
            BinaryOp::Div => self / other,
            BinaryOp::Rem => self % other,
            BinaryOp::Pow => libm::pow(self, other),
            BinaryOp::Max | BinaryOp::Min if self.is_nan() || other.is_nan() => f64::NAN,
            BinaryOp::Max => self.max(other),
            BinaryOp::Min => self.min(other),
            BinaryOp::And | BinaryOp::Or | BinaryOp::Xor => {
                unreachable!("a builder refuses {op} on floats")
            }
        }
    }
}

/// Wrapping at 128 bits keeps the low 64 exact, which are all that any element type stores.
impl Number for i128 {
    fn from_scalar(scalar: Scalar) -> Self {
        scalar.to_int().expect("floats are calculated in f64")
    }

    fn to_scalar(self, dtype: DType) -> Scalar {
        Scalar::from_int(dtype, self)
    }

    fn unary(self, op: UnaryOp, dtype: DType) -> Self {
        match op {
            UnaryOp::Neg => -self,
            UnaryOp::Abs => self.abs(),
            UnaryOp::Not if dtype == DType::Bool => 1 - self,
            UnaryOp::Not => !self,
            _ => unreachable!("a builder refuses {op} on integers"),
        }
    }

    #[inline(always)]
    fn binary(self, op: BinaryOp, other: Self) -> Self {
        match op {
            BinaryOp::Add => self.wrapping_add(other),
            BinaryOp::Sub => self.wrapping_sub(other),
            BinaryOp::Mul => self.wrapping_mul(other),
            BinaryOp::Div => self.checked_div(other).unwrap_or(0),
            BinaryOp::Rem => self.checked_rem(other).unwrap_or(0),
            BinaryOp::Pow if other < 0 && self.abs() != 1 => 0,
            BinaryOp::Pow => power(self, other.unsigned_abs()),
            BinaryOp::Max => self.max(other),
            BinaryOp::Min => self.min(other),
            BinaryOp::And => self & other,
            BinaryOp::Or => self | other,
            BinaryOp::Xor => self ^ other,
        }
    }
}

fn power(base: i128, exponent: u128) -> i128 {
    if exponent == 0 {
        return 1;
    }
    let even = power(base.wrapping_mul(base), exponent / 2);
    if exponent % 2 == 1 { even.wrapping_mul(base) } else { even }
}

/// A vector of copies of `value`, or an error if there is no memory for it.
pub(super) fn filled<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    let reserved = vector.try_reserve_exact(len);
    reserved.map_err(|_| error!(Memory, "cannot allocate memory for {len} elements"))?;
    vector.resize(len, value);
    Ok(vector)
}

/// Fills `numbers` with the elements of `x` from `start` on.
pub(super) fn read<N: Number>(x: &Tensor, start: usize, numbers: &mut [N]) {
    #[inline(always)]
    fn each<N: Number>(dtype: DType, bytes: &[u8], numbers: &mut [N]) {
        for (number, element) in numbers.iter_mut().zip(bytes.chunks_exact(dtype.bytes())) {
            let mut bits = [0; 8];
            bits[..element.len()].copy_from_slice(element);
            *number = N::from_scalar(Scalar::from_bits(dtype, u64::from_le_bytes(bits)));
        }
    }
    let bytes = &x.bytes()[start * x.dtype().bytes()..];
    match x.dtype() {
        // The same loop, compiled once more with the commonest type known.
        DType::F32 => each(DType::F32, bytes, numbers),
        dtype => each(dtype, bytes, numbers),
    }
}

/// Stores numbers as elements of `dtype`.
pub(super) fn write<N: Number>(numbers: &[N], dtype: DType, bytes: &mut [u8]) {
    #[inline(always)]
    fn each<N: Number>(numbers: &[N], dtype: DType, bytes: &mut [u8]) {
        for (number, element) in numbers.iter().zip(bytes.chunks_exact_mut(dtype.bytes())) {
            let bits = number.to_scalar(dtype).bits().to_le_bytes();
            element.copy_from_slice(&bits[..element.len()]);
        }
    }
    match dtype {
        DType::F32 => each(numbers, DType::F32, bytes),
        _ => each(numbers, dtype, bytes),
    }
}

/// All the elements of a tensor.
pub(super) fn widen<N: Number>(x: &Tensor) -> Result<Vec<N>> {
    let mut numbers = filled(x.len(), N::default())?;
    read(x, 0, &mut numbers);
    Ok(numbers)
}

/// A tensor of these numbers.
pub(super) fn narrow<N: Number>(numbers: &[N], dtype: DType, shape: &[usize]) -> Result<Tensor> {
    Tensor::from_fill(dtype, shape, |bytes| {
        write(numbers, dtype, bytes);
        Ok(())
    })
}
