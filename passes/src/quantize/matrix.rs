//! Reading a layer's weights by rows, wherever they lie.

use std::ops::Range;

use half::{bf16, f16};
use rayon::prelude::*;
use tenfuse_ir::{DType, Origin, Tensor};

/// How many rows are read together, so that in a transposed matrix every cache line is used in
/// full.
pub(super) const BAND: usize = 32;

/// Weights in f32 or a half type, with a row for each output channel or each embedding.
pub(super) struct Matrix {
    pub name: String,
    pub origin: Origin,
    pub tensor: Tensor,
    pub rows: usize,
    /// The length of a row.
    pub depth: usize,
    /// Whether the tensor is `[depth, rows]`.
    pub is_transposed: bool,
}

impl Matrix {
    pub fn len(&self) -> usize {
        self.rows * self.depth
    }

    /// The rows that start at this multiple of [`BAND`].
    pub fn band(&self, index: usize) -> Range<usize> {
        index * BAND..self.rows.min((index + 1) * BAND)
    }

    /// Some rows, each followed by zeros up to `width`.
    pub fn read(&self, rows: Range<usize>, width: usize) -> Vec<f32> {
        match self.tensor.dtype() {
            DType::F16 => self.read_as(rows, width, |x| f16::from_le_bytes(x).to_f32()),
            DType::BF16 => self.read_as(rows, width, |x| bf16::from_le_bytes(x).to_f32()),
            _ => self.read_as(rows, width, f32::from_le_bytes),
        }
    }

    fn read_as<const N: usize>(
        &self,
        rows: Range<usize>,
        width: usize,
        widen: impl Fn([u8; N]) -> f32,
    ) -> Vec<f32> {
        let (elements, _) = self.tensor.bytes().as_chunks::<N>();
        let mut result = vec![0.0; rows.len() * width];
        if self.is_transposed {
            for (column, all) in elements.chunks_exact(self.rows).enumerate() {
                let places = result.chunks_exact_mut(width).zip(&all[rows.clone()]);
                places.for_each(|(row, &x)| row[column] = widen(x));
            }
        } else {
            let sources = elements[rows.start * self.depth..].chunks_exact(self.depth);
            for (row, source) in result.chunks_exact_mut(width).zip(sources) {
                row.iter_mut().zip(source).for_each(|(place, &x)| *place = widen(x));
            }
        }
        result
    }

    fn every_band(&self, holds: impl Fn(Range<usize>) -> bool + Sync) -> bool {
        (0..self.rows.div_ceil(BAND)).into_par_iter().all(|index| holds(self.band(index)))
    }

    pub fn is_finite(&self) -> bool {
        let is_finite = |rows| self.read(rows, self.depth).iter().all(|x| x.is_finite());
        let result = self.every_band(is_finite);
        self.tensor.release_pages();
        result
    }

    /// What equal matrices share, and others almost never do.
    pub fn fingerprint(&self) -> (usize, Vec<u32>) {
        let middle = self.read(self.rows / 2..self.rows / 2 + 1, self.depth);
        self.tensor.release_pages();
        (self.rows, middle.into_iter().map(f32::to_bits).collect())
    }

    /// Whether a matrix of the same size has the same rows. Exporters often store a tied weight
    /// twice, once transposed.
    pub fn has_rows_of(&self, other: &Self) -> bool {
        (self.is_transposed == other.is_transposed && self.tensor == other.tensor)
            || self.every_band(|x| self.read(x.clone(), self.depth) == other.read(x, self.depth))
    }
}
