//! Initializers, whose bytes are made only as they are written.

use std::io::{self, Write};
use std::sync::Arc;

use tenfuse_ir::Tensor;
use tenfuse_ir::graph::Lineage;

use crate::tensor;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Stored {
    /// The name that it gets, if that is free.
    pub name: Arc<str>,
    pub tensor: Tensor,
    pub lineage: Lineage,
    pub recoding: Option<Recoding>,
}

/// How a u8 matrix of packed codes becomes a row-major matrix of ONNX's 4-bit or 8-bit integers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Recoding {
    /// The rows and columns of codes.
    pub shape: [usize; 2],
    /// The bits of a code. Neighbours in a column share a byte.
    pub bits: usize,
    /// How far apart the bytes lie, down a column and along a row.
    pub strides: [usize; 2],
    /// The zero point to subtract, which makes the result signed.
    pub zero: Option<u8>,
    /// Whether the result has four bits.
    pub is_narrow: bool,
}

impl Stored {
    pub fn shape(&self) -> &[usize] {
        self.recoding.as_ref().map_or(self.tensor.shape(), |recoding| &recoding.shape)
    }

    /// Its type's number in `TensorProto.DataType`.
    pub fn code(&self) -> i64 {
        match self.recoding {
            None => tensor::code(self.tensor.dtype()),
            Some(Recoding { is_narrow, zero, .. }) => {
                i64::from(zero.is_some()) + if is_narrow { 21 } else { 2 }
            }
        }
    }

    pub fn bytes(&self) -> usize {
        match self.recoding {
            None => self.tensor.bytes().len(),
            Some(Recoding { shape: [rows, columns], is_narrow, .. }) => {
                (rows * columns).div_ceil(1 + usize::from(is_narrow))
            }
        }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        match self.recoding {
            None => out.write_all(self.tensor.bytes())?,
            Some(recoding) => recoding.write(self.tensor.bytes(), out)?,
        }
        self.tensor.release_pages();
        Ok(())
    }
}

impl Recoding {
    fn write(self, bytes: &[u8], out: &mut dyn Write) -> io::Result<()> {
        let Self { shape: [rows, columns], bits, strides, zero, is_narrow } = self;
        let (per_byte, mask, zero) = (8 / bits, u8::MAX >> (8 - bits), zero.unwrap_or(0));
        let mut codes = Vec::new();
        // Two rows at a time always fill whole bytes.
        for first in (0..rows).step_by(2) {
            codes.clear();
            for row in first..rows.min(first + 2) {
                let (start, shift) = (row / per_byte * strides[0], row % per_byte * bits);
                let code = |column| (bytes[start + column * strides[1]] >> shift) & mask;
                codes.extend((0..columns).map(|column| code(column).wrapping_sub(zero)));
            }
            if is_narrow {
                let pair = |pair: &[u8]| (pair[0] & 15) | (pair.get(1).unwrap_or(&0) << 4);
                codes = codes.chunks(2).map(pair).collect();
            }
            out.write_all(&codes)?;
        }
        Ok(())
    }
}
