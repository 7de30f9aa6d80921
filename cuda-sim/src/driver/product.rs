//! A matrix product that the stand-in for cuBLASLt has put on a stream.

use std::ops::Range;

use super::state::State;
use crate::allocation::{POISON, storage};
use crate::error::{Result, require};

/// How much of each end of a workspace is overwritten.
const SPOILED: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    F32,
    F16,
    Bf16,
}

impl Element {
    /// The one for a `cudaDataType`.
    pub fn of(dtype: i32) -> Option<Self> {
        [(0, Self::F32), (2, Self::F16), (14, Self::Bf16)]
            .iter()
            .find(|it| it.0 == dtype)
            .map(|it| it.1)
    }

    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    fn decode(self, bits: u32) -> f32 {
        let magnitude = (bits & 0x7fff) << 13;
        let half = match magnitude >> 23 {
            31 => f32::from_bits(magnitude | 0x7f80_0000),
            _ => f32::from_bits(magnitude) * 2_f32.powi(112),
        };
        match self {
            Self::F32 => f32::from_bits(bits),
            Self::F16 => half.copysign(f32::from_bits(bits << 16)),
            Self::Bf16 => f32::from_bits(bits << 16),
        }
    }

    /// The bits of the nearest value.
    fn encode(self, value: f32) -> u32 {
        let (bits, size) = (value.to_bits(), value.abs());
        let shorten = |bits: u32, by: u32| (bits + (1 << (by - 1)) - 1 + (bits >> by & 1)) >> by;
        let sign = bits >> 16 & 0x8000;
        match self {
            Self::F32 => bits,
            _ if value.is_nan() => 0x7fff,
            Self::Bf16 => shorten(bits, 16),
            _ if size < 2_f32.powi(-14) => sign | (size * 2_f32.powi(24)).round_ties_even() as u32,
            _ => sign | shorten(size.to_bits() - (112 << 23), 13).min(0x7c00),
        }
    }
}

/// A batch of matrices in column order.
#[derive(Clone, Copy, PartialEq)]
pub struct Matrix {
    pub address: usize,
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
    /// The elements from one column to the next, and from one matrix to the next.
    pub pitch: usize,
    pub step: usize,
    pub transposed: bool,
}

impl Matrix {
    /// Its rows and columns as a factor.
    pub fn shape(&self) -> [usize; 2] {
        if self.transposed { [self.columns, self.rows] } else { [self.rows, self.columns] }
    }

    /// Where an element of the factor is kept.
    fn at(&self, matrix: usize, row: usize, column: usize) -> usize {
        let (row, column) = if self.transposed { (column, row) } else { (row, column) };
        storage(self.address)
            + (matrix * self.step + column * self.pitch + row) * self.element.bytes()
    }

    fn span(&self, batch: usize) -> Range<usize> {
        let [rows, columns] = self.shape();
        let last = self.at(batch - 1, rows - 1, columns - 1) - storage(self.address);
        self.address..self.address + last + self.element.bytes()
    }
}

#[derive(Clone)]
pub struct Product {
    /// The two factors, and the result.
    pub matrices: [Matrix; 3],
    pub batch: usize,
    pub workspace: Range<usize>,
    pub tf32: bool,
    /// Planted faults: whether it drops the last term of each sum, and whether it sums in f16.
    pub is_wrong: bool,
    pub is_rough: bool,
}

impl Product {
    /// Checks that its memory is allocated, and that the workspace is apart from the rest.
    pub fn verify(&self, state: &State) -> Result {
        let workspace = &self.workspace;
        for span in self.matrices.map(|matrix| matrix.span(self.batch)) {
            state.allocation(span.start, span.len())?;
            let is_apart = span.end <= workspace.start || workspace.end <= span.start;
            require!(is_apart, InvalidValue, "the workspace overlaps a matrix");
        }
        if !workspace.is_empty() {
            state.allocation(workspace.start, workspace.len())?;
        }
        Ok(())
    }

    /// Runs it. The state is borrowed, so that nothing is freed meanwhile.
    pub fn run(&self, state: &State) -> Result {
        self.verify(state)?;
        let [a, b, d] = &self.matrices;
        let ([rows, depth], columns) = (a.shape(), d.columns);
        let read = |at: usize| {
            let mut bits = [0; 4];
            // SAFETY: the element is within a span that was just verified.
            unsafe { bits.as_mut_ptr().copy_from(at as *const u8, a.element.bytes()) };
            let value = a.element.decode(u32::from_le_bytes(bits));
            let is_rounded = self.tf32 && value.is_finite();
            if is_rounded { f32::from_bits((value.to_bits() + 0x1000) & !0x1fff) } else { value }
        };
        let add = |sum: f32, term: f32| match self.is_rough {
            true => Element::F16.decode(Element::F16.encode(sum + term)),
            false => sum + term,
        };
        let terms = depth - usize::from(self.is_wrong);
        for matrix in 0..self.batch {
            let line = |at: &dyn Fn(usize) -> usize| Vec::from_iter((0..terms).map(at).map(read));
            let left = Vec::from_iter((0..rows).map(|row| line(&|k| a.at(matrix, row, k))));
            for column in 0..columns {
                let right = line(&|k| b.at(matrix, k, column));
                for (row, left) in left.iter().enumerate() {
                    let sum = left.iter().zip(&right).map(|(x, y)| x * y).fold(0.0, add);
                    let (at, bits) =
                        (d.at(matrix, row, column), d.element.encode(sum).to_le_bytes());
                    // SAFETY: as above.
                    unsafe { (at as *mut u8).copy_from(bits.as_ptr(), d.element.bytes()) };
                }
            }
        }
        let bytes = SPOILED.min(self.workspace.len());
        for start in [self.workspace.start, self.workspace.end - bytes] {
            // SAFETY: as above.
            unsafe { (storage(start) as *mut u8).write_bytes(POISON, bytes) };
        }
        Ok(())
    }
}
