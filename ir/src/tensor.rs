//! Tensors in host memory.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};

use bytes::Bytes;
use half::{bf16, f16};
use smallvec::SmallVec;

use crate::types::too_large;
use crate::{DType, Result, Scalar, TensorType, ensure, error, limits, pager};

/// A Rust number type that a tensor can hold. Bool tensors have their own methods.
pub trait Element: Copy + Send + Sync + sealed::Number {
    /// The matching element type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Number: bytemuck::Pod {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),+) => {
        $(impl sealed::Number for $rust {})+
        $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })+
    };
}
elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32);
elements!(u64 => U64, f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);

/// An immutable row-major array. Cloning shares the data.
///
/// The data may lie in a mapped file, and so need not be aligned. Equality is of the bits.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: SmallVec<[usize; 6]>,
    data: Bytes,
}

/// Keeps a vector alive as the bytes of a tensor.
struct Owner<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Owner<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Tensor {
    /// Takes the elements in row-major order.
    pub fn new<T: Element>(shape: &[usize], elements: Vec<T>) -> Result<Self> {
        Self::from_owner(T::DTYPE, shape, Owner(elements))
    }

    /// Makes a bool tensor.
    pub fn from_bools(shape: &[usize], elements: &[bool]) -> Result<Self> {
        let bytes: Vec<u8> = elements.iter().map(|&element| element.into()).collect();
        Self::from_owner(DType::Bool, shape, bytes)
    }

    /// Views little-endian bytes, without a copy. `owner` is dropped with the last clone.
    pub fn from_owner(
        dtype: DType,
        shape: &[usize],
        owner: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Self> {
        let data = Bytes::from_owner(owner);
        let needed = Self::bytes_needed(dtype, shape)?;
        let held = data.len();
        ensure!(held == needed, Input, "{dtype}{shape:?} needs {needed} bytes but has {held}");
        Ok(Self { dtype, shape: shape.into(), data })
    }

    /// Allocates zeroed, aligned bytes and lets `fill` write them.
    pub fn from_fill(
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let mut fill = Some(fill);
        let mut once = |bytes: &mut [u8]| fill.take().map_or(Ok(()), |fill| fill(bytes));
        let data = pager::current().allocate(Self::bytes_needed(dtype, shape)?, &mut once)?;
        Ok(Self { dtype, shape: shape.into(), data })
    }

    /// The bytes that a tensor of this type and shape takes, or an error if it is beyond the limits.
    #[doc(hidden)]
    pub fn bytes_needed(dtype: DType, shape: &[usize]) -> Result<usize> {
        limits::check_axes(shape.len())?;
        let span = limits::span(dtype.bytes(), shape.iter().copied());
        let span = span.ok_or_else(|| too_large(format_args!("{dtype}{shape:?}")))?;
        Ok(if shape.contains(&0) { 0 } else { span })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The element type and shape.
    pub fn ty(&self) -> TensorType {
        TensorType::new(self.dtype, self.shape.iter().copied())
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.data.len() / self.dtype.bytes()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.data.is_empty()
    }

    /// The elements as little-endian bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.data
    }

    /// The elements, which are copied only if they are not aligned.
    pub fn values<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        ensure!(self.dtype == T::DTYPE, Input, "the tensor holds {}, not {}", self.dtype, T::DTYPE);
        Ok(match bytemuck::try_cast_slice(&self.data) {
            Ok(values) => Cow::Borrowed(values),
            Err(_) => {
                let refusal =
                    |()| error!(Memory, "cannot allocate {} bytes of memory", self.data.len());
                let mut values = bytemuck::try_zeroed_vec(self.len()).map_err(refusal)?;
                bytemuck::cast_slice_mut(&mut values).copy_from_slice(&self.data);
                Cow::Owned(values)
            }
        })
    }

    /// The elements in row-major order, whatever their type.
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + '_ {
        self.data.chunks_exact(self.dtype.bytes()).map(|element| {
            let mut bits = [0; 8];
            bits[..element.len()].copy_from_slice(element);
            Scalar::from_bits(self.dtype, u64::from_le_bytes(bits))
        })
    }

    /// Collects elements, cast to `dtype`, in row-major order.
    pub fn from_scalars(
        dtype: DType,
        shape: &[usize],
        elements: impl IntoIterator<Item = Scalar>,
    ) -> Result<Self> {
        Self::from_fill(dtype, shape, |bytes| {
            let mut elements = elements.into_iter();
            for slot in bytes.chunks_exact_mut(dtype.bytes()) {
                let element = elements.next();
                let element = element.ok_or_else(|| error!(Input, "too few for {shape:?}"))?;
                slot.copy_from_slice(&element.cast(dtype).bits().to_le_bytes()[..slot.len()]);
            }
            ensure!(elements.next().is_none(), Input, "too many for {shape:?}");
            Ok(())
        })
        .map_err(|error| error.at("elements"))
    }

    /// Lets the system take back the memory of elements that lie in a mapped file, after a copy has
    /// been made of them. They stay readable. Any other tensor is left alone.
    #[doc(hidden)]
    pub fn release_pages(&self) {
        pager::current().release(&self.data);
    }

    /// An equal tensor that shares memory with nothing.
    #[doc(hidden)]
    pub fn copied(&self) -> Result<Self> {
        /// A copy keeps about this much of a mapped file resident.
        const WINDOW: usize = 4 << 20;
        Self::from_fill(self.dtype, &self.shape, |bytes| {
            for (to, from) in bytes.chunks_mut(WINDOW).zip(self.data.chunks(WINDOW)) {
                to.copy_from_slice(from);
                pager::current().release(from);
            }
            Ok(())
        })
    }

    /// The same elements under another shape, without a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let fits = Self::bytes_needed(self.dtype, shape)? == self.data.len();
        ensure!(fits, Input, "cannot reshape {:?} to {shape:?}", self.shape());
        Ok(Self { dtype: self.dtype, shape: shape.into(), data: self.data.clone() })
    }
}

impl From<Scalar> for Tensor {
    fn from(value: Scalar) -> Self {
        let data = Bytes::from_owner(Owner(vec![value.bits().to_le()]));
        let data = data.slice(..value.dtype().bytes());
        Self { dtype: value.dtype(), shape: SmallVec::new(), data }
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
            && (self.data.as_ptr() == other.data.as_ptr() || self.data == other.data)
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // A prefix tells weights apart without paging them all in.
        (self.dtype, &self.shape, &self.data[..self.data.len().min(256)]).hash(state);
        // Reading even a prefix can bring in a whole huge page. Over all the weights that would be
        // most of the file, so the pages are handed back.
        self.release_pages();
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 6;
        let more = if self.len() > SHOWN { ", ..." } else { "" };
        write!(f, "{} [{}{more}]", self.ty(), crate::list(self.scalars().take(SHOWN)))
    }
}
