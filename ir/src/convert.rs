//! Whole-tensor conversions between f32 and the half types, at the speed of memory.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::{DType, Result, Tensor};

/// The elements that are converted at a time, in a buffer that stays in cache.
const PIECE: usize = 4096;

impl Tensor {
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
