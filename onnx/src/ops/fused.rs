//! The operators that ONNX Runtime's quantiser and optimiser write into its own domain. Most are
//! a standard operator on dequantised operands, or with a further step.

use tenfuse_ops::quantize::{centred, dequantize};
use tenfuse_ops::recurrent::Kind;

use super::linear::transposed_if;
use super::prelude::*;
use super::quantize::{dynamic_codes, per_column};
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

/// The orders that take `x` to channels first and back, which change nothing unless they are last.
fn layouts(b: &Builder, x: Value, channels_last: bool) -> [Vec<usize>; 2] {
    let [mut inwards, mut outwards] = [(); 2].map(|()| Vec::from_iter(0..rank(b, x)));
    if channels_last && inwards.len() > 2 {
        inwards[1..].rotate_right(1);
        outwards[1..].rotate_left(1);
    }
    [inwards, outwards]
}

/// Applies a standard operator to an image whose channels may be last.
pub fn in_layout(b: &mut Builder, n: &mut Call, channels_last: bool, operator: Import) -> Result {
    let x = n.operand(0)?;
    let [inwards, outwards] = layouts(b, x, channels_last);
    let mut operands: Vec<_> = (0..n.operand_count()).map(|index| n.optional(index)).collect();
    operands[0] = Some(b.permute(x, &inwards)?);
    n.restate(&operands)?;
    ensure!(n.result_count() == 1, Model, "it gives one result");
    operator(b, n).and_then(|y| b.permute(y, &outwards))
}

pub fn pool(b: &mut Builder, n: &mut Call, operator: Import) -> Result {
    let (codes, scale, result) = (n.operand(0)?, n.operand(1)?, n.operand(3)?);
    let [inwards, outwards] = layouts(b, codes, n.flag("channels_last", false)?);
    let codes = b.permute(codes, &inwards)?;
    let zero = n.optional(2).map(|zero| single(b, zero)).transpose()?;
    let result_zero = n.optional(4).map_or_else(|| zeros(b, b.dtype(codes), &[]), Ok)?;
    // Sums of steps are exact in any order, so the scale comes in afterwards.
    let steps = centred(b, codes, zero)?;
    n.restate(&[Some(b.cast(steps, DType::F32)?)])?;
    let (steps, scale) = (operator(b, n)?, single(b, scale)?);
    let means = ops::quantize::scaled_steps(b, steps, scale, DType::F32)?;
    quantize(b, means, result, result_zero).and_then(|y| b.permute(y, &outwards))
}

/// Unlike in the standard operator, `count_include_pad` counts the overhang of `ceil_mode` too.
pub fn average_pool(b: &mut Builder, n: &mut Call) -> Result {
    if !n.flag("count_include_pad", false)? {
        return window::average_pool(b, n);
    }
    let x = n.operand(0)?;
    let geometry = window::read_geometry(b, n, x, None)?;
    let padding = geometry.pool_padding(n.flag("ceil_mode", false)?);
    geometry.average_pool(b, x, &padding, &padding)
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

/// Its default axis is the last in every opset.
pub fn softmax(b: &mut Builder, n: &mut Call) -> Result {
    let x = n.operand(0)?;
    let axis = n.axis(-1, rank(b, x))?;
    let end = if required("opset", n.int("opset")?)? < 13 { rank(b, x) } else { axis + 1 };
    b.composite(Composite::Softmax((axis..end).collect()), &[x])
}

pub fn matmul(b: &mut Builder, n: &mut Call) -> Result {
    let [left, right] = [(0, "transBatchA", "transA"), (1, "transBatchB", "transB")].map(
        |(index, batch, matrix)| {
            let x = n.operand(index)?;
            let mut order: Vec<usize> = (0..rank(b, x)).collect();
            let (moves, swaps) = (n.flag(batch, false)?, n.flag(matrix, false)?);
            if let Some(rows) = order.len().checked_sub(2) {
                order[..=rows].rotate_left(moves.into());
                order[rows..].rotate_left(swaps.into());
            }
            b.permute(x, &order)
        },
    );
    ops::linear::gemm(b, [left?, right?], None, [n.float("alpha", 1.0)?, 1.0])
}

/// Applies the activation of this name. As in ONNX Runtime, parameters that it lacks have no effect.
fn activate(b: &mut Builder, x: Value, name: Option<&str>, given: [Option<f32>; 2]) -> Result {
    let Some(name) = name else { return Ok(x) };
    let parameter = &mut |at: usize, default| {
        required("a parameter of the activation", given[at].map(f64::from).or(default))
    };
    activation::named(name, parameter)?.apply(b, x)
}

pub fn conv(b: &mut Builder, n: &mut Call) -> Result {
    let y = window::conv(b, n)?;
    let (y, given) = (plus(b, y, n.optional(3))?, n.floats("activation_params")?);
    let given = [0, 1].map(|at| given.as_ref()?.get(at).copied());
    activate(b, y, n.string("activation")?, given)
}

pub fn gemm(b: &mut Builder, n: &mut Call) -> Result {
    let (y, name) = (linear::gemm(b, n)?, n.string("activation")?);
    let [alpha, beta, gamma] =
        ["activation_alpha", "activation_beta", "activation_gamma"].map(|x| n.optional_float(x));
    let (beta, gamma) = (beta?, gamma?);
    activate(b, y, name, [alpha?, if name == Some("Selu") { gamma } else { beta }])
}
