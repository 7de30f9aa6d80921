//! Products with constant weights that have a scale for each block of a column.

use tenfuse_ir::{BinaryOp, Builder, Composite, DType, Graph, Op, Result, Size, Tensor, Value};

use super::{centred, dequantized, viewed_like};
use crate::layout::row_major;
use crate::views::{address, divided_axes, positions, pull_to_base};
use crate::widened::held;

/// The length of a block of 4-bit weights that a target multiplies by is a multiple of this.
const BLOCK_UNIT: usize = 8;
/// The rows of codes that are transposed together, so that their cache lines are used up.
const BAND: usize = 128;

/// Whether a [`Composite::BlockDot`] has what a [`tenfuse_ir::kernel::Coding::Blocks`] promises.
pub(crate) fn has_fixed_blocks(graph: &Graph, block: usize, inputs: &[Value]) -> bool {
    let has_words = |[down, across]: [i64; 2]| down == 1 && across % 4 == 0;
    block.is_multiple_of(BLOCK_UNIT)
        && Matrix::of(graph, inputs[1]).is_some_and(|codes| has_words(codes.strides))
        && inputs[2..]
            .iter()
            .all(|&parameter| Matrix::of(graph, parameter).is_some_and(|x| is_finite(x.tensor)))
}

/// An infinite scale must meet each weight, and neither the sum of a block nor its padding.
fn is_finite(parameters: &Tensor) -> bool {
    parameters.scalars().all(|x| x.to_f64().is_finite())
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
}

/// A matrix with each row of a constant repeated to make a block: that constant, and the length.
fn per_block(b: &mut Builder, value: Value) -> Result<Option<(Value, usize)>> {
    let at = positions(b.shape(value));
    let (base, coords) = pull_to_base(b, value, at.clone());
    let found = (0..2)
        .filter(|_| coords.len() == 2 && held(b, base).is_some_and(is_finite))
        .find_map(|axis| {
            let (_, block) = divided_axes(&coords[axis]).pop()?;
            let fits = coords[axis] == at[0].floor_div(&block)
                && coords[1 - axis] == at[1]
                && b.shape(base)[axis] == b.shape(value)[0].ceil_div(&block)
                && b.shape(base)[1 - axis] == b.shape(value)[1];
            Some((axis, block.as_usize().filter(|_| fits)?))
        });
    let Some((axis, block)) = found else { return Ok(None) };
    Ok(Some((b.permute(base, &[axis, 1 - axis])?, block)))
}

pub(super) fn block_dot(b: &mut Builder, [x, weights]: [Value; 2]) -> Result<Option<Value>> {
    let found = dequantized(b, weights).filter(|_| b[weights].ty.rank() == 2);
    let Some((steps, scale)) = found else { return Ok(None) };
    let (steps, scale) = (viewed_like(b, weights, steps)?, viewed_like(b, weights, scale)?);
    let (Some([codes, zero]), Some((scale, block))) = (centred(b, steps)?, per_block(b, scale)?)
    else {
        return Ok(None);
    };
    let Some(codes) = Matrix::of(b, codes).filter(|_| block.is_multiple_of(BLOCK_UNIT)) else {
        return Ok(None);
    };
    let (depth, raised) = (codes.size[0], if codes.tensor.dtype().is_signed() { 8 } else { 0 });
    let Some(pairs) = in_pairs(&codes, raised, depth.next_multiple_of(block))? else {
        return Ok(None);
    };
    let zero = match (b.splat(zero), per_block(b, zero)?) {
        (Some(zero), _) if zero.to_f64() + f64::from(raised) == 8.0 => None,
        (Some(zero), _) => {
            let shape = b.shape(scale).to_vec();
            Some(b.full(&shape, zero)?)
        }
        (None, Some((zero, length))) if length == block => Some(zero),
        _ => return Ok(None),
    };
    let mut x = x;
    if !depth.is_multiple_of(block) {
        let after = (Size::ZERO, Size::from(block - depth % block));
        let fill = b.number(x, 0.0);
        x = b.add(Op::Pad(vec![Default::default(), after]), &[x, fill])?;
    }
    let pairs = b.add(Op::Constant(pairs), &[])?;
    let mut inputs = vec![x, b.transpose(pairs)?, scale];
    if let Some(zero) = zero {
        let zero = b.cast(zero, DType::F32)?;
        inputs.push(b.binary_with(BinaryOp::Add, zero, raised.into())?);
    }
    b.composite(Composite::BlockDot(block), &inputs).map(Some)
}

/// Each column of `codes`, raised and padded to `depth`, as a row of pairs, if they have four bits.
fn in_pairs(codes: &Matrix<'_>, raised: u8, depth: usize) -> Result<Option<Tensor>> {
    let (bytes, [rows, columns]) = (codes.tensor.bytes(), codes.size);
    if bytes.iter().any(|code| code.wrapping_add(raised) > 15) || rows == 0 {
        return Ok(None);
    }
    let code = |row: usize, column: usize| {
        let index = codes.offset + row as i64 * codes.strides[0] + column as i64 * codes.strides[1];
        if row < rows { bytes[index as usize].wrapping_add(raised) } else { 0 }
    };
    let pairs = Tensor::from_fill(DType::U8, &[columns, depth / 2], |pairs| {
        for start in (0..depth).step_by(BAND) {
            for (column, pairs) in pairs.chunks_exact_mut(depth / 2).enumerate() {
                let band = (start..start + BAND).step_by(2);
                for (pair, row) in pairs[start / 2..].iter_mut().zip(band) {
                    *pair = code(row, column) | code(row + 1, column) << 4;
                }
            }
        }
        Ok(())
    });
    pairs.map(Some)
}
