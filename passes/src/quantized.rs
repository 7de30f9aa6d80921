//! Finding products of quantised operands, before constant folding widens their weights.

use tenfuse_ir::graph::{ConvSpec, WindowSpec};
use tenfuse_ir::{
    BinaryOp, Builder, Composite, DType, Graph, Op, Result, Scalar, Size, Tensor, Value, limits,
};

use crate::contractions::merge_rows;
use crate::layout::row_major;
use crate::pattern::Pattern;
use crate::rewrite::rewrite;
use crate::views::{address, divided_axes, positions, pull_to_base};
use crate::widened::held;

/// The length of a block of 4-bit weights that a target multiplies by is a multiple of this.
const BLOCK_UNIT: usize = 8;
/// The rows of codes that are transposed together, so that their cache lines are used up.
const BAND: usize = 128;

/// Finds products of 8-bit integers less their zero points, and products with constant 4-bit
/// weights that have a scale for each block of a column. An integer convolution becomes a product
/// of its windows.
///
/// ```text
/// y = dot (i32(a) - i32(p)), (i32(b) - i32(q))         =>   y = integer_dot a, b, p, q
/// y = dot x, f32(i32(w) - i32(z)) * repeat(s, 32)      =>   y = block_dot x, pairs(w), s, z
/// ```
pub(crate) fn recognize_quantized(graph: &Graph) -> Result<Graph> {
    rewrite(graph, |b, site| {
        let (ty, inputs) = (&site.node.ty, site.inputs);
        let found = match (&site.node.op, ty.dtype) {
            (Op::Dot, DType::I32) => {
                let factors = merge_rows(b, inputs)?.unwrap_or([inputs[0], inputs[1]]);
                match (centred(b, factors[0])?, centred(b, factors[1])?) {
                    (Some(left), Some(right)) => integer_dot(b, left, right)?,
                    _ => None,
                }
            }
            (Op::Conv(spec), DType::I32) => integer_conv(b, spec, inputs, &ty.shape)?,
            (Op::Dot, DType::F32) if is_dequantized(b, inputs[1]) => {
                let factors = merge_rows(b, inputs)?.unwrap_or([inputs[0], inputs[1]]);
                block_dot(b, factors)?
            }
            _ => None,
        };
        found.map(|product| b.reshape(product, &ty.shape)).transpose()
    })
}

/// Whether the zero points of an [`Composite::IntegerDot`] stay the same along each sum.
pub(crate) fn has_steady_zeros(graph: &Graph, inputs: &[Value]) -> bool {
    let rank = graph[inputs[0]].ty.rank();
    is_steady(graph, inputs[2], rank - 1) && is_steady(graph, inputs[3], rank - 2)
}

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

fn is_steady(graph: &Graph, value: Value, axis: usize) -> bool {
    let (_, coords) = pull_to_base(graph, value, positions(graph.shape(value)));
    !coords.iter().any(|coord| coord.uses_axis(axis as u32))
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

/// The views that lead from `value` down to its base, applied to another value of that one's shape.
fn viewed_like(b: &mut Builder, mut value: Value, other: Value) -> Result<Value> {
    let mut views = Vec::new();
    while b[value].op.is_view() {
        views.push(b[value].op.clone());
        value = b[value].inputs[0];
    }
    views.into_iter().rev().try_fold(other, |viewed, view| b.add(view, &[viewed]))
}

/// The 8-bit integers that an i32 value is a cast of, beneath any views.
fn narrow(b: &mut Builder, value: Value) -> Result<Option<Value>> {
    let base = &b[b.base(value)];
    match (&base.op, &base.inputs[..]) {
        (Op::Cast(DType::I32), &[x]) if matches!(b.dtype(x), DType::U8 | DType::I8) => {
            viewed_like(b, value, x).map(Some)
        }
        _ => Ok(None),
    }
}

/// The 8-bit codes and zero points of which an i32 value is the difference.
fn centred(b: &mut Builder, value: Value) -> Result<Option<[Value; 2]>> {
    if let Some(codes) = narrow(b, value)? {
        let (shape, zero) = (b.shape(codes).to_vec(), Scalar::from_int(b.dtype(codes), 0));
        return Ok(Some([codes, b.full(&shape, zero)?]));
    }
    let Some((codes, zero)) = b.binary_of(b.base(value), BinaryOp::Sub) else { return Ok(None) };
    match (narrow(b, codes)?, narrow(b, zero)?) {
        (Some(codes), Some(zero)) if b.dtype(codes) == b.dtype(zero) => {
            Ok(Some([viewed_like(b, value, codes)?, viewed_like(b, value, zero)?]))
        }
        _ => Ok(None),
    }
}

fn integer_dot(b: &mut Builder, left: [Value; 2], right: [Value; 2]) -> Result<Option<Value>> {
    let inputs = [left[0], right[0], left[1], right[1]];
    has_steady_zeros(b, &inputs).then(|| b.composite(Composite::IntegerDot, &inputs)).transpose()
}

/// Multiplies `[batch * positions, channels * window]` by `[channels * window, outputs]`.
fn integer_conv(
    b: &mut Builder,
    spec: &ConvSpec,
    inputs: &[Value],
    shape: &[Size],
) -> Result<Option<Value>> {
    let (Some([x, zero]), Some(weights)) = (centred(b, inputs[0])?, centred(b, inputs[1])?) else {
        return Ok(None);
    };
    let (zero, rank, filter) = (b.base(zero), shape.len(), b.shape(inputs[1]).to_vec());
    if spec.groups != 1 || b[zero].ty.count() != 1 || 2 * rank - 2 > limits::AXES {
        return Ok(None);
    }
    // Padding with the zero point adds nothing to a sum.
    let zero = b.reshape(zero, &[])?;
    let padding = [&[Default::default(), Default::default()], &spec.padding[..]].concat();
    let mut x = b.add(Op::Pad(padding), &[x, zero])?;
    for (axis, size) in filter[2..].iter().enumerate() {
        let (stride, dilation) = (spec.strides[axis], spec.dilations[axis]);
        let window = WindowSpec::new(axis + 2, size.clone(), stride, dilation);
        x = b.add(Op::Window(window), &[x])?;
    }
    let order: Vec<usize> = [0].into_iter().chain(2..rank).chain([1]).collect();
    let x = b.permute(x, &[order.clone(), (rank..2 * rank - 2).collect()].concat())?;
    let last: Vec<Size> = order.iter().map(|&axis| shape[axis].clone()).collect();
    let depth: Size = filter[1..].iter().product();
    let rows = [last[..rank - 1].iter().product(), depth.clone()];
    let left = [b.reshape(x, &rows)?, b.broadcast_to(zero, &rows)?];
    let [codes, zeros] = weights.map(|operand| {
        let matrix = b.reshape(operand, &[filter[0].clone(), depth.clone()])?;
        b.transpose(matrix)
    });
    let Some(product) = integer_dot(b, left, [codes?, zeros?])? else { return Ok(None) };
    let product = b.reshape(product, &last)?;
    let back: Vec<usize> = [0, rank - 1].into_iter().chain(1..rank - 1).collect();
    b.permute(product, &back).map(Some)
}

/// The integers and the scale, if a value is a view of the one cast to f32 times the other.
fn dequantized(graph: &Graph, value: Value) -> Option<(Value, Value)> {
    graph.either_way(graph.base(value), BinaryOp::Mul).find_map(|(steps, scale)| {
        let integers = *graph[steps].inputs.first()?;
        let fits = graph[steps].op == Op::Cast(DType::F32) && graph.dtype(integers) == DType::I32;
        fits.then_some((integers, scale))
    })
}

fn is_dequantized(graph: &Graph, value: Value) -> bool {
    dequantized(graph, value).is_some()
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

fn block_dot(b: &mut Builder, [x, weights]: [Value; 2]) -> Result<Option<Value>> {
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
