//! Products with constant weights that have a scale for each block of a column.

use tenfuse_ir::graph::{BlockMatrix, BlockSpec, Span};
use tenfuse_ir::{Builder, DType, Graph, Op, Result, Scalar, Tensor, Value};

use super::{centred, dequantized, uncast, viewed_like};
use crate::layout::row_major;
use crate::views::{address, divided_axes, positions, pull_to_base};
use crate::widened::held;

/// The rows of codes that are transposed together, so that their cache lines are used up.
const BAND: usize = 128;

/// Whether a product has what a [`tenfuse_ir::kernel::Coding`] of blocks promises.
pub(crate) fn has_fixed_blocks(graph: &Graph, spec: BlockSpec, inputs: &[Value]) -> bool {
    let has_words = |[down, across]: [i64; 2]| down == 1 && across % 4 == 0;
    spec.fills_words()
        && Matrix::of(graph, inputs[1]).is_some_and(|codes| has_words(codes.strides))
        && inputs[2..].iter().all(|&parameter| Matrix::of(graph, parameter).is_some_and(is_finite))
}

/// An infinite scale must meet each weight, and neither the sum of a block nor its padding.
fn is_finite(matrix: Matrix<'_>) -> bool {
    /// Without an early exit, so that it vectorises.
    fn lacks<const N: usize>(bytes: &[u8], exponent: u32, bits: fn([u8; N]) -> u32) -> bool {
        bytes.as_chunks().0.iter().fold(true, |all, &x| all & (bits(x) & exponent != exponent))
    }
    let (dtype, bytes) = (matrix.tensor.dtype(), matrix.spanned());
    let exponent = Scalar::from_f64(dtype, f64::INFINITY).bits() as u32;
    match dtype.is_half() {
        true => lacks(bytes, exponent, |x| u16::from_ne_bytes(x).into()),
        false => lacks(bytes, exponent, u32::from_ne_bytes),
    }
}

/// A view of a constant with two axes, whose sizes and strides are all known.
struct Matrix<'a> {
    tensor: &'a Tensor,
    offset: i64,
    strides: [i64; 2],
    size: [usize; 2],
}

impl<'a> Matrix<'a> {
    fn of(graph: &'a Graph, value: Value) -> Option<Self> {
        let [rows, columns] = graph.shape(value) else { return None };
        let (base, coords) = pull_to_base(graph, value, positions(graph.shape(value)));
        let tensor = held(graph, base)?;
        let index = address(graph.shape(base), &row_major(coords.len()), &coords);
        let strides = [index.stride(0)?.as_const()?, index.stride(1)?.as_const()?];
        let offset = index.evaluate(&|atom| atom.is_position().then_some(0))?;
        Some(Self { tensor, offset, strides, size: [rows.as_usize()?, columns.as_usize()?] })
    }

    /// The bytes from its first element in memory to its last. Many views may share one constant, as
    /// the experts of a mixture do, so reading all of that for each would take quadratic time.
    fn spanned(&self) -> &'a [u8] {
        if self.size.contains(&0) {
            return &[];
        }
        let reach = [0, 1].map(|axis| (self.size[axis] as i64 - 1) * self.strides[axis]);
        let first = self.offset + reach[0].min(0) + reach[1].min(0);
        let last = self.offset + reach[0].max(0) + reach[1].max(0);
        let width = self.tensor.dtype().bytes();
        &self.tensor.bytes()[first as usize * width..(last as usize + 1) * width]
    }

    /// The fewest bits that hold each code, once it is `raised` to be unsigned.
    fn bits(&self) -> usize {
        let fits = |&code: &u8| code.wrapping_add(self.raised(4)) < 16;
        if self.spanned().iter().all(fits) { 4 } else { 8 }
    }

    fn raised(&self, bits: usize) -> u8 {
        u8::from(self.tensor.dtype().is_signed()) << (bits - 1)
    }

    /// One element, as an unsigned code.
    fn code(&self, bytes: &[u8], raised: u8, [row, column]: [usize; 2]) -> u8 {
        let index = self.offset + row as i64 * self.strides[0] + column as i64 * self.strides[1];
        bytes[index as usize].wrapping_add(raised)
    }

    /// Zero points as f32 for the raised codes, unless all are the middle one. They are read here
    /// directly, since constant folding would make a tensor as large as the weights for each view
    /// on the way.
    fn zero_points(&self, spec: BlockSpec) -> Result<Option<Tensor>> {
        let (bytes, [rows, columns]) = (self.tensor.bytes(), self.size);
        // Raised by 128, a signed byte keeps its order.
        let lowered = f32::from(self.raised(8)) - f32::from(self.raised(spec.bits));
        let code = |at| self.code(bytes, self.raised(8), [at / columns, at % columns]);
        let all: Vec<f32> = (0..rows * columns).map(|at| f32::from(code(at)) - lowered).collect();
        let is_middle = all.iter().all(|&zero| zero == f32::from(spec.middle()));
        (!is_middle).then(|| Tensor::new(&self.size, all)).transpose()
    }

    /// Each column of codes, raised and padded to `depth`, as a row of bytes.
    fn by_column<const BITS: usize>(&self, depth: usize) -> Result<Tensor> {
        let (bytes, [rows, columns], per_byte) = (self.tensor.bytes(), self.size, 8 / BITS);
        let raised = self.raised(BITS);
        let code =
            |row, column| if row < rows { self.code(bytes, raised, [row, column]) } else { 0 };
        let packed = Tensor::from_fill(DType::U8, &[columns, depth / per_byte], |packed| {
            for start in (0..depth).step_by(BAND) {
                for (column, packed) in packed.chunks_exact_mut(depth / per_byte).enumerate() {
                    let band = (start..start + BAND).step_by(per_byte);
                    for (byte, row) in packed[start / per_byte..].iter_mut().zip(band) {
                        *byte = (0..per_byte).map(|at| code(row + at, column) << (at * BITS)).sum();
                    }
                }
            }
            Ok(())
        });
        self.tensor.release_pages();
        packed
    }
}

/// How a matrix of scales or zero points changes down its columns.
#[derive(Clone, Copy, PartialEq)]
enum Change {
    Never,
    /// With each block of this many rows.
    Every(usize),
}

fn change(graph: &Graph, value: Value) -> Option<Change> {
    let at = positions(graph.shape(value));
    let (_, coords) = pull_to_base(graph, value, at.clone());
    match &coords.iter().filter(|coord| coord.uses_axis(0)).collect::<Vec<_>>()[..] {
        [] => Some(Change::Never),
        &[coord] => {
            let (_, block) = divided_axes(coord).pop()?;
            block.as_usize().filter(|_| *coord == at[0].floor_div(&block)).map(Change::Every)
        }
        _ => None,
    }
}

/// The first row of each block of a view of a constant, as a column, if that has strides.
fn per_block(b: &mut Builder, value: Value, block: usize) -> Result<Option<Value>> {
    let blocks = b.shape(value)[0].ceil_div(block);
    let firsts = b.slice(value, 0, Span::new(0, blocks).step_by(block as i64))?;
    let columns = b.transpose(firsts)?;
    Ok(Matrix::of(b, columns).map(|_| columns))
}

/// The product of `x` and dequantised constant weights, as one with their codes. A scale for each
/// column, or one for all, makes each column one block.
pub(super) fn block_dot(b: &mut Builder, [x, weights]: [Value; 2]) -> Result<Option<Value>> {
    let found = dequantized(b, weights).filter(|_| b[weights].ty.rank() == 2);
    let Some((steps, scale)) = found else { return Ok(None) };
    let (steps, scale) = (viewed_like(b, weights, steps)?, viewed_like(b, weights, scale)?);
    let scale = uncast(b, scale)?.filter(|&half| b.dtype(half).is_half()).unwrap_or(scale);
    let Some([codes, zero]) = centred(b, steps)? else { return Ok(None) };
    let Some(matrix) = Matrix::of(b, codes).filter(|matrix| !matrix.size.contains(&0)) else {
        return Ok(None);
    };
    let (depth, bits) = (matrix.size[0], matrix.bits());
    let block = match (change(b, scale), change(b, zero)) {
        (Some(Change::Never), Some(Change::Never)) => depth.next_multiple_of(32 / bits),
        (Some(Change::Every(block)), Some(zero))
            if [Change::Never, Change::Every(block)].contains(&zero) =>
        {
            block
        }
        _ => return Ok(None),
    };
    let spec = BlockSpec::new(bits, block);
    let (Some(scale), Some(zero)) = (per_block(b, scale, block)?, per_block(b, zero, block)?)
    else {
        return Ok(None);
    };
    let is_usable = spec.fills_words() && Matrix::of(b, scale).is_some_and(is_finite);
    let Some(matrix) = Matrix::of(b, codes).filter(|_| is_usable) else { return Ok(None) };
    let pack = if bits == 4 { Matrix::by_column::<4> } else { Matrix::by_column::<8> };
    let codes = Op::Constant(pack(&matrix, depth.next_multiple_of(block))?);
    let zero = Matrix::of(b, zero).map(|zero| zero.zero_points(spec)).transpose()?.flatten();
    let zero = zero.map(|zero| b.add(Op::Constant(zero), &[])).transpose()?;
    let codes = b.add(codes, &[])?;
    BlockMatrix { spec, depth, codes, scale, zero }.product(b, x).map(Some)
}
