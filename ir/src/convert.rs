//! Whole-tensor conversions between f32 and the half types, at the speed of memory.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{DType, Result, Tensor};

/// The elements that are converted at a time, in a buffer that stays in cache.
const PIECE: usize = 4096;

impl DType {
    /// Whether this is a half type that holds `x` exactly. It has no branch on `x`, so that a loop
    /// over it vectorises.
    #[doc(hidden)]
    #[inline]
    pub fn is_exact_half_for(self, x: f32) -> bool {
        if self != Self::F16 {
            return (self == Self::BF16) & (x.to_bits() & 0xffff == 0);
        }
        let size = x.abs();
        // The last place of 0.5 is the least subnormal f16, so adding it drops whatever is finer.
        let on_grid = (size >= f16::MIN_POSITIVE.to_f32_const()) | (size + 0.5 - 0.5 == size);
        let in_range = (size <= f16::MAX.to_f32_const()) | (size == f32::INFINITY);
        (x.to_bits() & 0x1fff == 0) & on_grid & in_range
    }
}

impl Tensor {
    /// A half type that holds every element of these f32 tensors exactly. The search stops near the
    /// first element that does not fit, so it reads them all only if there is one.
    #[doc(hidden)]
    pub fn exact_half(tensors: &[Self]) -> Option<DType> {
        let fits = |half: DType, tensor: &Self| {
            let fits = |all, &x| all & half.is_exact_half_for(f32::from_le_bytes(x));
            let mut pieces = tensor.bytes().as_chunks().0.chunks(PIECE);
            let is_exact =
                tensor.dtype() == DType::F32 && pieces.all(|piece| piece.iter().fold(true, fits));
            tensor.release_pages();
            is_exact
        };
        [DType::BF16, DType::F16].into_iter().find(|&half| tensors.iter().all(|x| fits(half, x)))
    }

    /// The elements in another type, each as [`crate::Scalar::cast`] gives it.
    #[doc(hidden)]
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        match (self.dtype(), dtype) {
            (from, to) if from == to => Ok(self.clone()),
            (DType::F32, DType::F16) => {
                self.convert(dtype, |from, to: &mut [f16]| to.convert_from_f32_slice(from))
            }
            (DType::F32, DType::BF16) => {
                self.convert(dtype, |from, to: &mut [bf16]| to.convert_from_f32_slice(from))
            }
            (DType::F16, DType::F32) => self.convert(dtype, <[f16]>::convert_to_f32_slice),
            (DType::BF16, DType::F32) => self.convert(dtype, <[bf16]>::convert_to_f32_slice),
            _ => Self::from_scalars(dtype, self.shape(), self.scalars()),
        }
    }

    fn convert<F: Pod, T: Pod>(&self, dtype: DType, step: impl Fn(&[F], &mut [T])) -> Result<Self> {
        Self::from_fill(dtype, self.shape(), |bytes| {
            // The source may not be aligned.
            let mut staging = [F::zeroed(); PIECE];
            let pieces = bytemuck::cast_slice_mut(bytes).chunks_mut(PIECE);
            for (to, from) in pieces.zip(self.bytes().chunks(size_of_val(&staging))) {
                let staging = &mut staging[..to.len()];
                bytemuck::cast_slice_mut(staging).copy_from_slice(from);
                step(staging, to);
            }
            Ok(())
        })
    }
}
