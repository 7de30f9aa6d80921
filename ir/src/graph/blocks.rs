//! Weights that are stored as small codes, with a scale for each block of them.

use serde::{Deserialize, Serialize};

use super::{Builder, Composite, Op, Span, Value};
use crate::BinaryOp::{Div, Rem};
use crate::ReduceOp::Max;
use crate::UnaryOp::{Abs, Round};
use crate::formula::formula;
use crate::{DType, Result, Size, Tensor, bail, ensure, list};

/// The format of weights in blocks. A weight is `(code - zero) * scale`, where the code is unsigned
/// and each block of a column has its own scale and zero point. Neighbours in a column share a
/// byte, the first in its lowest bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockSpec {
    /// The bits in a code: 2, 4 or 8.
    pub bits: usize,
    /// The weights in a block, which fill whole bytes.
    pub block: usize,
    /// Whether a product first rounds its other operand to 8 bits, so that it can multiply integers.
    /// Each block of a row is rounded to multiples of a step, which is its largest magnitude over
    /// 127, or the least normal f32 if that is more.
    pub rounds: bool,
}

impl BlockSpec {
    /// A format whose products do not round.
    pub fn new(bits: usize, block: usize) -> Self {
        Self { bits, block, rounds: false }
    }

    /// Sets [`BlockSpec::rounds`].
    #[must_use]
    pub fn rounding(self, rounds: bool) -> Self {
        Self { rounds, ..self }
    }

    /// The zero point where none is given: the middle code, such as 8 for four bits.
    #[inline]
    pub fn middle(self) -> u8 {
        1 << (self.bits.clamp(1, 8) - 1)
    }

    /// Whether the codes of a block fill whole 32-bit words, as a target's routine may assume.
    pub fn fills_words(self) -> bool {
        self.per_byte().is_ok_and(|per_byte| self.block.is_multiple_of(4 * per_byte))
    }

    /// The composite for a product. It is the older [`Composite::BlockDot`] where that says as much,
    /// since more targets and releases know it.
    pub fn composite(self) -> Composite {
        match self {
            Self { bits: 4, block, rounds: false } => Composite::BlockDot(block),
            _ => Composite::CodedDot(self),
        }
    }

    /// The codes in a byte, if the format is valid.
    fn per_byte(self) -> Result<usize> {
        let Self { bits, block, .. } = self;
        ensure!(matches!(bits, 2 | 4 | 8), Model, "a code has 2, 4 or 8 bits, not {bits}");
        let is_whole = block > 0 && block.is_multiple_of(8 / bits);
        ensure!(is_whole, Model, "blocks of {block} codes of {bits} bits do not fill whole bytes");
        Ok(8 / bits)
    }

    /// The decomposition of a product.
    pub(super) fn multiply(
        self,
        b: &mut Builder,
        [x, codes, scale]: [Value; 3],
        zero: Option<Value>,
    ) -> Result<Value> {
        let weights = self.decode(b, 0, [codes, scale], zero)?;
        let x = if self.rounds { self.round(b, x)? } else { x };
        b.add(Op::Dot, &[x, weights])
    }

    fn round(self, b: &mut Builder, x: Value) -> Result<Value> {
        let (DType::F32, [rows, depth]) = (b.dtype(x), &b.shape(x).to_vec()[..]) else {
            bail!(Model, "{} is not a matrix of f32", b[x].ty)
        };
        let whole = [rows.clone(), depth.clone()];
        let x = b.reshape(x, &[rows.clone(), depth.floor_div(self.block), self.block.into()])?;
        let rounded = formula(b, [x], |[x]| {
            let step = (x.map(Abs).reduce(Max, &[2]) / 127.0).max(f64::from(f32::MIN_POSITIVE));
            (x / step).map(Round) * step
        })?;
        b.reshape(rounded, &whole)
    }

    /// The f32 weights of matrices whose blocks run along `axis`.
    fn decode(
        self,
        b: &mut Builder,
        axis: usize,
        [codes, scale]: [Value; 2],
        zero: Option<Value>,
    ) -> Result<Value> {
        let (Self { bits, block, .. }, per_byte) = (self, self.per_byte()?);
        let blocks: [Size; 2] = b.shape(scale).to_vec().try_into().unwrap_or_default();
        let times = |factor: usize| {
            let mut shape = blocks.to_vec();
            shape[axis] = &shape[axis] * factor;
            shape
        };
        let split = |mut shape: Vec<Size>, inner: usize| {
            shape.insert(axis + 1, inner.into());
            shape
        };
        let fits = (b.dtype(codes), b.shape(codes)) == (DType::U8, &times(block / per_byte)[..])
            && (b.dtype(scale), b[scale].ty.rank()) == (DType::F32, 2)
            && zero.is_none_or(|zero| b[zero].ty == b[scale].ty);
        let types = list([codes, scale].into_iter().chain(zero).map(|value| &b[value].ty));
        ensure!(fits, Model, "({types}) are not {bits}-bit weights in blocks of {block}");
        let mut codes = b.reshape(codes, &split(times(block / per_byte), 1))?;
        if per_byte > 1 {
            // Broadcasting keeps large weights from being folded to many times their size.
            let places = (0..per_byte).map(|place| 1u8 << (place * bits)).collect();
            let places = b.add(Op::Constant(Tensor::new(&[per_byte], places)?), &[])?;
            let places = b.along(places, axis + 1, 3)?;
            codes = b.binary(Div, codes, places)?;
            codes = b.binary_with(Rem, codes, f64::from(1 << bits))?;
        }
        let codes = b.reshape(codes, &split(times(1), block))?;
        let scale = b.reshape(scale, &split(times(1), 1))?;
        let zero = match zero {
            Some(zero) => b.reshape(zero, &split(times(1), 1))?,
            None => b.number(scale, self.middle().into()),
        };
        let weights = formula(b, [codes, zero, scale], |[code, zero, scale]| {
            (code.cast(DType::F32) - zero) * scale
        })?;
        b.reshape(weights, &times(block))
    }
}

/// An `[n, depth]` matrix in blocks along its rows, as ONNX Runtime's MatMulNBits lays it out. It can
/// serve both as the weights of a product and as a table of embeddings, which then share its memory.
#[derive(Clone, Copy, Debug)]
pub struct BlockMatrix {
    /// The format.
    pub spec: BlockSpec,
    /// The length of a row. Codes that lie past it, in its last block, do not count.
    pub depth: usize,
    /// The u8 `[n, blocks * block * bits / 8]`.
    pub codes: Value,
    /// `[n, blocks]`, in f32 or a half type.
    pub scale: Value,
    /// `[n, blocks]`, in any type of number. Without them all are [`BlockSpec::middle`].
    pub zero: Option<Value>,
}

impl BlockMatrix {
    /// `x`, which is `[.., depth]`, times the transposed matrix: `[.., n]`, in the type of `x`. The
    /// product itself is in f32.
    pub fn product(&self, b: &mut Builder, x: Value) -> Result<Value> {
        let (mut shape, dtype, depth) = (b.shape(x).to_vec(), b.dtype(x), self.depth);
        self.spec.per_byte()?;
        ensure!(shape.pop().is_some(), Model, "cannot multiply a rank-0 tensor");
        let complaint = "the input is not as wide as the weights";
        let x = b.conform(x, &[&shape[..], &[depth.into()]].concat(), complaint)?;
        let rows = b.reshape(x, &[shape.iter().product(), depth.into()])?;
        let mut rows = b.cast(rows, DType::F32)?;
        if let padding @ 1.. = depth.next_multiple_of(self.spec.block) - depth {
            let (padding, zero) =
                ([0, padding].map(|n| (Size::ZERO, n.into())), b.number(rows, 0.0));
            rows = b.add(Op::Pad(padding.into()), &[rows, zero])?;
        }
        let mut operands = vec![rows, b.transpose(self.codes)?];
        for parameter in [self.scale].into_iter().chain(self.zero) {
            let parameter = b.cast(parameter, DType::F32)?;
            operands.push(b.transpose(parameter)?);
        }
        let product = b.composite(self.spec.composite(), &operands)?;
        shape.push(b.shape(product)[1].clone());
        let product = b.reshape(product, &shape)?;
        b.cast(product, dtype)
    }

    /// The rows at the integer `indices`: `[indices.., depth]`, in f32. Only those are decoded.
    pub fn rows(&self, b: &mut Builder, indices: Value) -> Result<Value> {
        let (shape, count) = (b.shape(indices).to_vec(), b[indices].ty.count());
        let indices = b.reshape(indices, &[count])?;
        let codes = b.take(self.codes, indices, 0)?;
        let mut parameter = |table: Value| {
            let rows = b.take(table, indices, 0)?;
            b.cast(rows, DType::F32)
        };
        let (scale, zero) = (parameter(self.scale)?, self.zero.map(parameter).transpose()?);
        let rows = self.spec.decode(b, 1, [codes, scale], zero)?;
        let rows = b.slice(rows, 1, Span::new(0, self.depth))?;
        b.reshape(rows, &[&shape[..], &[self.depth.into()]].concat())
    }
}
