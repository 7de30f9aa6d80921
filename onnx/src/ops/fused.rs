//! The operators that ONNX Runtime's quantiser and optimiser write into its own domain. Most are
//! a standard operator on dequantised operands, or with a further step.

use tenfuse_ops::bits::Digits;
use tenfuse_ops::quantize::{Granularity, centred, dequantize};
use tenfuse_ops::recurrent::Kind;

use super::linear::transposed_if;
use super::prelude::*;
use super::quantize::{codes, dynamic_codes, per_column};
use super::recurrent::recurrent;
use super::transformers::{attention, embed_and_normalize};
use super::{activation, linear, window};

/// The f32s that codes, a scale and an optional zero point at these positions stand for.
fn real(b: &mut Builder, n: &mut Call, [codes, scale, zero]: [usize; 3]) -> Result {
    let zero = n.optional(zero).map(|zero| per_column(b, zero)).transpose()?;
    let scale = per_column(b, n.operand(scale)?)?;
    dequantize(b, n.operand(codes)?, scale, zero, DType::F32)
}

fn quantize(b: &mut Builder, x: Value, scale: Value, zero: Value) -> Result {
    let (scale, zero) = (single(b, scale)?, single(b, zero)?);
    ops::quantize::quantize(b, x, scale, zero)
}

/// Applies a standard operator. Its operands are the triples at `starts`, and the result's scale and
/// zero point are at `result`.
pub fn on_reals(
    b: &mut Builder,
    n: &mut Call,
    starts: &[usize],
    result: usize,
    operator: Import,
) -> Result {
    let (dtype, scale) = (b.dtype(n.operand(starts[0])?), n.operand(result)?);
    let zero = n.optional(result + 1).map_or_else(|| zeros(b, dtype, &[]), Ok)?;
    let reals = starts.iter().map(|&at| real(b, n, [at, at + 1, at + 2]).map(Some));
    let reals: Vec<_> = reals.collect::<Result<_>>()?;
    n.restate(&reals)?;
    let y = operator(b, n)?;
    quantize(b, y, scale, zero)
}

pub fn pool(b: &mut Builder, n: &mut Call, operator: Import) -> Result {
    n.unused(&[("channels_last", 0)])?;
    let (codes, scale, result) = (n.operand(0)?, n.operand(1)?, n.operand(3)?);
    let zero = n.optional(2).map(|zero| single(b, zero)).transpose()?;
    let result_zero = n.optional(4).map_or_else(|| zeros(b, b.dtype(codes), &[]), Ok)?;
    // Sums of steps are exact in any order, so the scale comes in afterwards.
    let steps = centred(b, codes, zero)?;
    n.restate(&[Some(b.cast(steps, DType::F32)?)])?;
    let (steps, scale) = (operator(b, n)?, single(b, scale)?);
    let scale = b.cast(scale, DType::F32)?;
    let means = b.binary(BinaryOp::Mul, steps, scale)?;
    quantize(b, means, result, result_zero)
}

pub fn quantized_where(b: &mut Builder, n: &mut Call) -> Result {
    let [yes, no] = [1, 4].map(|at| real(b, n, [at, at + 1, at + 2]));
    let chosen = b.select(n.operand(0)?, yes?, no?)?;
    quantize(b, chosen, n.operand(7)?, n.operand(8)?)
}

pub fn rescale(b: &mut Builder, sums: Value, [x, y]: [Value; 2], bias: Option<Value>) -> Result {
    let scales = [per_column(b, x)?, per_column(b, y)?];
    let reals = ops::quantize::rescale(b, sums, scales)?;
    plus(b, reals, bias)
}

pub fn dynamic_matmul(b: &mut Builder, n: &mut Call) -> Result {
    let [x, weights, weight_scale] = n.operands()?;
    let [x, scale, zero] = dynamic_codes(b, x)?;
    let weight_zero = n.optional(3).map(|zero| per_column(b, zero)).transpose()?;
    let (x, weights) = (centred(b, x, Some(zero))?, centred(b, weights, weight_zero)?);
    let sums = b.matmul(x, weights)?;
    rescale(b, sums, [scale, weight_scale], n.optional(4))
}

pub fn quantized_gemm(b: &mut Builder, n: &mut Call) -> Result {
    let [x, y] = [("transA", 0), ("transB", 3)].map(|(flag, at)| {
        let zero = n.optional(at + 2).map(|zero| per_column(b, zero)).transpose()?;
        let codes = transposed_if(b, n, flag, at)?;
        centred(b, codes, zero)
    });
    let sums = b.matmul(x?, y?)?;
    let sums = plus(b, sums, n.optional(6))?;
    let scale = scaled(b, n.operand(1)?, n.float("alpha", 1.0)?)?;
    let reals = rescale(b, sums, [scale, n.operand(4)?], None)?;
    n.optional(7).map_or(Ok(reals), |scale| quantize(b, reals, scale, n.operand(8)?))
}

pub fn quantized_attention(b: &mut Builder, n: &mut Call) -> Result {
    let dtype = b.dtype(n.operand(2)?);
    let [x, weights] =
        [[0, 3, 6], [1, 4, 7]].map(|at| real(b, n, at).and_then(|x| b.cast(x, dtype)));
    let operands = [Some(x?), Some(weights?), n.optional(2), n.optional(5), n.optional(8)];
    n.restate(&operands)?;
    attention(b, n)
}

pub fn quantized_embedding(b: &mut Builder, n: &mut Call) -> Result {
    let mut operands: Vec<Option<Value>> = (0..8).map(|index| n.optional(index)).collect();
    for (at, table) in operands.iter_mut().enumerate().take(7).skip(2) {
        *table = table.map(|_| real(b, n, [at, at + 6, at + 11])).transpose()?;
    }
    n.restate(&operands)?;
    embed_and_normalize(b, n)
}

/// Only the weights are taken as quantised. The activations keep their precision.
pub fn quantized_lstm(b: &mut Builder, n: &mut Call) -> Result {
    let mut operands: Vec<Option<Value>> = (0..8).map(|index| n.optional(index)).collect();
    for (index, parameters) in [(1, 8), (2, 10)] {
        let codes = n.operand(index)?;
        let [directions, _, columns] = dimensions(b, codes)?;
        let [scale, zero] = [parameters, parameters + 1].map(|at| {
            let x = n.operand(at)?;
            let last = if rank(b, x) == 2 { columns.clone() } else { Size::ONE };
            b.reshape(x, &[directions.clone(), Size::ONE, last])
        });
        let weights = dequantize(b, codes, scale?, Some(zero?), DType::F32)?;
        operands[index] = Some(b.transpose(weights)?);
    }
    n.restate(&operands)?;
    recurrent(b, n, Kind::Lstm)
}

/// Picks rows of a table that has a scale for each block, and dequantises only those.
pub fn gather_blocks(b: &mut Builder, n: &mut Call) -> Result {
    let ((table, is_narrow), picks, scales) = (codes(b, n.item(0)?)?, n.operand(1)?, n.operand(2)?);
    let (count, dtype) = (rank(b, table), b.dtype(scales));
    let gathered = ops::axis(n.int("gather_axis")?.unwrap_or(0), count)?;
    let blocked = ops::axis(n.int("quantize_axis")?.unwrap_or(1), count)?;
    let (block, bits) = (n.count("block_size")?.unwrap_or(128), n.count("bits")?.unwrap_or(4));
    ensure!(gathered != blocked, Unsupported, "gathering along the blocks is not supported");
    let is_packed =
        b.dtype(table) == DType::U8 && matches!(bits, 2 | 4 | 8) && blocked == count - 1;
    let fits = is_narrow || is_packed;
    ensure!(fits, Unsupported, "{} with {bits} bits is not supported", b[table].ty);
    let (mut x, scales) = (b.take(table, picks, gathered)?, b.take(scales, picks, gathered)?);
    let zero = n.optional_item(3).map(|zero| b.take(codes(b, zero)?.0, picks, gathered));
    let mut zero = zero.transpose()?;
    let axis = if blocked > gathered { blocked + rank(b, picks) - 1 } else { blocked };
    if !is_narrow {
        let digits = Digits { radix: 1 << bits, count: 8 / bits };
        let len = &b.shape(x)[axis] * digits.count;
        x = digits.split(b, x, &len)?;
        zero = Some(match zero {
            Some(zero) => digits.split(b, zero, &len.ceil_div(block))?,
            None => b.number(x, f64::from(1 << (bits - 1))),
        });
    }
    let granularity = Granularity { axis: axis as i64, block: Some(block) };
    let zero = zero.map(|zero| granularity.spread(b, zero, x)).transpose()?;
    let scales = granularity.spread(b, scales, x)?;
    dequantize(b, x, scales, zero, dtype)
}

pub fn matmul(b: &mut Builder, n: &mut Call) -> Result {
    n.unused(&[("transBatchA", 0), ("transBatchB", 0)])?;
    let factors = [transposed_if(b, n, "transA", 0)?, transposed_if(b, n, "transB", 1)?];
    ops::linear::gemm(b, factors, None, [n.float("alpha", 1.0)?, 1.0])
}

fn activate(b: &mut Builder, n: &mut Call, x: Value, parameters: &[f32]) -> Result {
    let (name, mut rest) = (n.string("activation")?, parameters.iter().copied().map(f64::from));
    let parameter = &mut |_, _| required("a parameter of the activation", rest.next());
    let activation = name.map(|name| activation::named(name, parameter)).transpose()?;
    ensure!(rest.next().is_none(), Unsupported, "the activation does not take {parameters:?}");
    activation.map_or(Ok(x), |activation| activation.apply(b, x))
}

pub fn conv(b: &mut Builder, n: &mut Call) -> Result {
    let y = window::conv(b, n)?;
    let (y, parameters) = (plus(b, y, n.optional(3))?, n.floats("activation_params")?);
    activate(b, n, y, &parameters.unwrap_or_default())
}

pub fn gemm(b: &mut Builder, n: &mut Call) -> Result {
    let y = linear::gemm(b, n)?;
    let parameters = [n.optional_float("activation_alpha")?, n.optional_float("activation_beta")?];
    activate(b, n, y, &Vec::from_iter(parameters.into_iter().flatten()))
}
