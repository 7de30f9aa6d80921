//! The operators that ONNX Runtime's quantiser and optimiser write into its own domain. Most are
//! a standard operator on dequantised operands, or with a further step.

use tenfuse_ir::BinaryOp::Add;
use tenfuse_ir::UnaryOp::{Sigmoid, Tanh};
use tenfuse_ir::spell::quantize::{centred, encode};
use tenfuse_ir::{
    Builder, Composite, DType, Op, Real, ReduceOp, Result, Size, Value, bail, ensure,
};

use super::bits::Digits;
use super::formula::formula;
use super::microsoft::{self, plus, unused};
use super::quantize::{Granularity, codes, dynamic_codes, per_column, product};
use super::recurrent::{Kind, recurrent};
use super::shape::without_axes;
use super::{Importer, dimensions, rank, scaled, single};
use crate::call::{self, Call, required};
use crate::item::zeros;

pub(super) fn find(operator: &str) -> Option<Importer> {
    Some(match operator {
        "DequantizeLinear" => super::quantize::dequantize,
        "DynamicQuantizeLSTM" => quantized_lstm,
        "DynamicQuantizeMatMul" => dynamic_matmul,
        "EmbedLayerNormalization" => embed_and_normalize,
        "FusedConv" => conv,
        "FusedGemm" => gemm,
        "FusedMatMul" => matmul,
        "GatherBlockQuantized" => gather_blocks,
        "MatMulIntegerToFloat" => |b, n| {
            let sums = product(b, n, [0, 4, 1, 5])?;
            rescale(b, sums, [n.operand(2)?, n.operand(3)?], n.optional(6))
        },
        "QAttention" => quantized_attention,
        "QEmbedLayerNormalization" => quantized_embedding,
        "QGemm" => quantized_gemm,
        "QLinearAdd" => |b, n| on_reals(b, n, "Add", &[0, 3], 6),
        "QLinearAveragePool" => |b, n| pool(b, n, "AveragePool"),
        "QLinearConcat" => |b, n| {
            let starts: Vec<usize> = (2..n.operand_count().max(3)).step_by(3).collect();
            on_reals(b, n, "Concat", &starts, 0)
        },
        "QLinearGlobalAveragePool" => |b, n| pool(b, n, "GlobalAveragePool"),
        "QLinearLeakyRelu" => |b, n| on_reals(b, n, "LeakyRelu", &[0], 3),
        "QLinearMul" => |b, n| on_reals(b, n, "Mul", &[0, 3], 6),
        "QLinearSigmoid" => |b, n| on_reals(b, n, "Sigmoid", &[0], 3),
        "QLinearSoftmax" => |b, n| {
            n.opset = required("opset", n.int("opset")?)?;
            on_reals(b, n, "Softmax", &[0], 3)
        },
        "QLinearWhere" => |b, n| {
            let [yes, no] = [1, 4].map(|at| real(b, n, [at, at + 1, at + 2]));
            let chosen = b.select(n.operand(0)?, yes?, no?)?;
            quantize(b, chosen, n.operand(7)?, n.operand(8)?)
        },
        _ => return None,
    })
}

/// The f32s that codes, a scale and an optional zero point at these positions stand for.
fn real(b: &mut Builder, n: &mut Call, [codes, scale, zero]: [usize; 3]) -> Result<Value> {
    let zero = n.optional(zero).map(|zero| per_column(b, zero)).transpose()?;
    let (steps, scale) = (centred(b, n.operand(codes)?, zero)?, per_column(b, n.operand(scale)?)?);
    formula(b, [steps, scale], |[steps, scale]| steps.cast(DType::F32) * scale.cast(DType::F32))
}

fn quantize(b: &mut Builder, x: Value, scale: Value, zero: Value) -> Result<Value> {
    let (scale, zero) = (single(b, scale)?, single(b, zero)?);
    let steps = formula(b, [x, scale], |[x, scale]| x / scale)?;
    encode(b, steps, zero, false)
}

/// Applies a standard operator. Its operands are the triples at `starts`, and the result's scale and
/// zero point are at `result`.
fn on_reals(
    b: &mut Builder,
    n: &mut Call,
    operator: &str,
    starts: &[usize],
    result: usize,
) -> Result<Value> {
    let (dtype, scale) = (b.dtype(n.operand(starts[0])?), n.operand(result)?);
    let zero = n.optional(result + 1).map_or_else(|| zeros(b, dtype, &[]), Ok)?;
    let reals = starts.iter().map(|&at| real(b, n, [at, at + 1, at + 2]).map(Some));
    let reals: Vec<_> = reals.collect::<Result<_>>()?;
    n.restate(&reals)?;
    let y = super::import(operator, b, n)?.tensor()?;
    quantize(b, y, scale, zero)
}

fn pool(b: &mut Builder, n: &mut Call, operator: &str) -> Result<Value> {
    unused(n, &[("channels_last", 0)])?;
    let (codes, scale, result) = (n.operand(0)?, n.operand(1)?, n.operand(3)?);
    let zero = n.optional(2).map(|zero| single(b, zero)).transpose()?;
    let result_zero = n.optional(4).map_or_else(|| zeros(b, b.dtype(codes), &[]), Ok)?;
    // Sums of steps are exact in any order, so the scale comes in afterwards.
    let steps = centred(b, codes, zero)?;
    n.restate(&[Some(b.cast(steps, DType::F32)?)])?;
    let operands = [super::import(operator, b, n)?.tensor()?, single(b, scale)?];
    let means = formula(b, operands, |[steps, scale]| steps * scale.cast(DType::F32))?;
    quantize(b, means, result, result_zero)
}

/// Sums of products of codes as reals, given the scales of the two factors.
fn rescale(b: &mut Builder, sums: Value, [x, y]: [Value; 2], bias: Option<Value>) -> Result<Value> {
    let (x, y) = (per_column(b, x)?, per_column(b, y)?);
    let dtype = b.dtype(x);
    let reals = formula(b, [sums, x, y], |terms| {
        let [sums, x, y] = terms.map(|term| term.cast(DType::F32));
        (sums * (x * y)).cast(dtype)
    })?;
    plus(b, reals, bias)
}

fn dynamic_matmul(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let [x, weights, weight_scale] = n.operands()?;
    let [x, scale, zero] = dynamic_codes(b, x)?;
    let weight_zero = n.optional(3).map(|zero| per_column(b, zero)).transpose()?;
    let (x, weights) = (centred(b, x, Some(zero))?, centred(b, weights, weight_zero)?);
    let sums = b.matmul(x, weights)?;
    rescale(b, sums, [scale, weight_scale], n.optional(4))
}

fn transposed_if(b: &mut Builder, n: &mut Call, flag: &str, index: usize) -> Result<Value> {
    let x = n.operand(index)?;
    if n.flag(flag, false)? && rank(b, x) > 1 { b.transpose(x) } else { Ok(x) }
}

fn quantized_gemm(b: &mut Builder, n: &mut Call) -> Result<Value> {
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

fn quantized_attention(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let dtype = b.dtype(n.operand(2)?);
    let [x, weights] =
        [[0, 3, 6], [1, 4, 7]].map(|at| real(b, n, at).and_then(|x| b.cast(x, dtype)));
    let operands = [Some(x?), Some(weights?), n.optional(2), n.optional(5), n.optional(8)];
    n.restate(&operands)?;
    microsoft::attention(b, n)
}

fn quantized_embedding(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let mut operands: Vec<Option<Value>> = (0..8).map(|index| n.optional(index)).collect();
    for (at, table) in operands.iter_mut().enumerate().take(7).skip(2) {
        *table = table.map(|_| real(b, n, [at, at + 6, at + 11])).transpose()?;
    }
    n.restate(&operands)?;
    embed_and_normalize(b, n)
}

/// Only the weights are taken as quantised. The activations keep their precision.
fn quantized_lstm(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let mut operands: Vec<Option<Value>> = (0..8).map(|index| n.optional(index)).collect();
    for (index, parameters) in [(1, 8), (2, 10)] {
        let codes = n.operand(index)?;
        let [directions, _, columns] = dimensions(b, codes)?;
        let [scale, zero] = [parameters, parameters + 1].map(|at| {
            let x = n.operand(at)?;
            let last = if rank(b, x) == 2 { columns.clone() } else { Size::ONE };
            b.reshape(x, &[directions.clone(), Size::ONE, last])
        });
        let steps = centred(b, codes, Some(zero?))?;
        let weights = formula(b, [steps, scale?], |[x, scale]| x.cast(DType::F32) * scale)?;
        operands[index] = Some(b.transpose(weights)?);
    }
    n.restate(&operands)?;
    recurrent(b, n, Kind::Lstm)
}

/// Picks rows of a table that has a scale for each block, and dequantises only those.
fn gather_blocks(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let ((table, is_narrow), picks, scales) = (codes(b, n.item(0)?)?, n.operand(1)?, n.operand(2)?);
    let (count, dtype) = (rank(b, table), b.dtype(scales));
    let gathered = call::axis(n.int("gather_axis")?.unwrap_or(0), count)?;
    let blocked = call::axis(n.int("quantize_axis")?.unwrap_or(1), count)?;
    let (block, bits) = (n.count("block_size")?.unwrap_or(128), n.count("bits")?.unwrap_or(4));
    ensure!(gathered != blocked, Unsupported, "gathering along the blocks is not supported");
    let is_packed =
        b.dtype(table) == DType::U8 && matches!(bits, 2 | 4 | 8) && blocked == count - 1;
    ensure!(
        is_narrow || is_packed,
        Unsupported,
        "{} with {bits} bits is not supported",
        b[table].ty
    );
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
    let operands = [centred(b, x, zero)?, granularity.spread(b, scales, x)?];
    formula(b, operands, |[x, scale]| (x.cast(DType::F32) * scale.cast(DType::F32)).cast(dtype))
}

fn matmul(b: &mut Builder, n: &mut Call) -> Result<Value> {
    unused(n, &[("transBatchA", 0), ("transBatchB", 0)])?;
    let (x, y) = (transposed_if(b, n, "transA", 0)?, transposed_if(b, n, "transB", 1)?);
    let product = super::linear::scaled_product(b, [x, y], n.float("alpha", 1.0)?)?;
    b.cast(product, b.dtype(x))
}

fn activate(b: &mut Builder, n: &mut Call, x: Value, parameters: &[f32]) -> Result<Value> {
    let parameters: Vec<f64> = parameters.iter().copied().map(f64::from).collect();
    match (n.string("activation")?, &parameters[..]) {
        (None, []) => Ok(x),
        (Some("Relu"), []) => b.composite(Composite::Relu, &[x]),
        (Some("Sigmoid"), []) => b.unary(Sigmoid, x),
        (Some("Tanh"), []) => b.unary(Tanh, x),
        (Some("LeakyRelu"), &[slope]) => formula(b, [x], |[x]| x.unless(x.below(0.0), x * slope)),
        (Some("Clip"), &[low, high]) => formula(b, [x], |[x]| x.max(low).min(high)),
        (Some("HardSigmoid"), &[slope, offset]) => {
            formula(b, [x], |[x]| (x * slope + offset).max(0.0).min(1.0))
        }
        (name, _) => {
            let name = name.unwrap_or_default();
            bail!(Unsupported, "the activation '{name}' with {parameters:?} is not supported")
        }
    }
}

fn conv(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let y = super::window::conv(b, n)?;
    let (y, parameters) = (plus(b, y, n.optional(3))?, n.floats("activation_params")?);
    activate(b, n, y, &parameters.unwrap_or_default())
}

fn gemm(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let y = super::linear::gemm(b, n)?;
    let parameters = [n.optional_float("activation_alpha")?, n.optional_float("activation_beta")?];
    activate(b, n, y, &Vec::from_iter(parameters.into_iter().flatten()))
}

/// The sum of BERT's embeddings, normalised. Its second result is the length of each sample's mask.
fn embed_and_normalize(b: &mut Builder, n: &mut Call) -> Result<Value> {
    let tokens = n.operand(0)?;
    let [batch, length] = dimensions(b, tokens)?;
    let positions = n.optional(8).map_or_else(|| b.add(Op::Iota(length), &[]), Ok)?;
    let (words, places) = (b.take(n.operand(2)?, tokens, 0)?, b.take(n.operand(3)?, positions, 0)?);
    let mut sum = b.binary(Add, words, places)?;
    if let Some(segments) = n.optional(1) {
        let segments = b.take(n.operand(4)?, segments, 0)?;
        sum = b.binary(Add, sum, segments)?;
    }
    // This says only whether the model reads the lengths.
    n.int("mask_index_type")?;
    let lengths = match n.optional(7) {
        Some(mask) => {
            let lengths = formula(b, [mask], |[mask]| {
                mask.equals(1.0).cast(DType::I32).reduce(ReduceOp::Sum, &[1])
            })?;
            without_axes(b, lengths, &[1])?
        }
        None => zeros(b, DType::I32, &[batch])?,
    };
    n.give(1, lengths);
    n.give(2, sum);
    let norm = Composite::LayerNorm(vec![2], Real(n.float("epsilon", 1e-12)?));
    b.composite(norm, &[sum, n.operand(5)?, n.operand(6)?])
}
