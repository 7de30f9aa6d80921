//! The table of the standard operators.

use tenfuse_ir::CompareOp;
use tenfuse_ops::{activation as act, combined, elementary};

use super::arithmetic::{binary, in_reals};
use super::prelude::*;
use super::reduce::reduction;
use super::{
    activation, arithmetic, attention, create, index, legacy, linear, microsoft, narrow, normalize,
    packed, pad, quantize, random, recurrent, reduce, resize, sample, select, sequence, shape,
    signal, slice, stateful, window,
};
use crate::item::Item;

/// Whether an operator has an importer. Its name starts with any domain but the standard one.
pub(crate) fn exists(operator: &str) -> bool {
    find(operator).is_some() || sequence::find(operator).is_some()
}

/// Adds the nodes for one use of an operator, and returns its first result.
pub(crate) fn import(operator: &str, b: &mut Builder, n: &mut Call) -> Result<Item> {
    legacy::update(operator, b, n)?;
    if let Some(import) = legacy::changed(operator, n.opset) {
        return import(b, n).map(Item::Tensor);
    }
    match (find(operator), sequence::find(operator)) {
        (Some(import), _) => narrow::import(operator, b, n, import),
        (_, Some(import)) => import(b, n),
        _ => tenfuse_ir::bail!(Unsupported, "unsupported"),
    }
}

/// The importer for an operator on tensors.
fn find(operator: &str) -> Option<Import> {
    Some(match operator {
        "Abs" => |b, n| b.unary(UnaryOp::Abs, n.operand(0)?),
        "Acos" => |b, n| elementary::acos(b, n.operand(0)?),
        "Acosh" => |b, n| elementary::acosh(b, n.operand(0)?),
        "Add" => |b, n| binary(b, n, BinaryOp::Add),
        "AffineGrid" => |b, n| {
            let sizes = n.sizes(b, 1)?;
            ops::sample::affine_grid(b, n.operand(0)?, &sizes, n.flag("align_corners", false)?)
        },
        "And" | "BitwiseAnd" => |b, n| binary(b, n, BinaryOp::And),
        "ArgMax" => |b, n| reduce::position_of(b, n, ReduceOp::Max),
        "ArgMin" => |b, n| reduce::position_of(b, n, ReduceOp::Min),
        "Asin" => |b, n| elementary::asin(b, n.operand(0)?),
        "Asinh" => |b, n| elementary::asinh(b, n.operand(0)?),
        "Atan" => |b, n| elementary::atan(b, n.operand(0)?),
        "Atanh" => |b, n| elementary::atanh(b, n.operand(0)?),
        "Attention" => attention::attention,
        "AveragePool" => window::average_pool,
        "BatchNormalization" => normalize::batch,
        "Bernoulli" => random::bernoulli,
        "BitCast" => |b, n| {
            ops::bits::bit_cast(b, n.operand(0)?, tensor::dtype(required("to", n.int("to")?)?)?)
        },
        "BitShift" => arithmetic::bit_shift,
        "BlackmanWindow" => |b, n| signal::cosine_window(b, n, &ops::signal::BLACKMAN),
        "Cast" => arithmetic::cast,
        "CastLike" => arithmetic::cast_like,
        "CausalConvWithState" => stateful::causal_conv,
        "Ceil" => |b, n| b.unary(UnaryOp::Ceil, n.operand(0)?),
        "Celu" => |b, n| {
            let alpha = n.float("alpha", 1.0)?;
            act::elu(b, n.operand(0)?, alpha, alpha, 1.0)
        },
        "CenterCropPad" => pad::center,
        "Clip" => activation::clip,
        "Col2Im" => window::col_to_im,
        "Compress" => select::compress,
        "Concat" => slice::concat,
        "ConstantOfShape" => create::constant_of_shape,
        "Conv" => window::conv,
        "ConvInteger" => |b, n| quantize::convolution(b, n, [0, 2, 1, 3]),
        "ConvTranspose" => window::conv_transpose,
        "Cos" => |b, n| b.unary(UnaryOp::Cos, n.operand(0)?),
        "Cosh" => |b, n| elementary::cosh(b, n.operand(0)?),
        "CumProd" => |b, n| reduce::cumulative(b, n, ReduceOp::Prod),
        "CumSum" => |b, n| reduce::cumulative(b, n, ReduceOp::Sum),
        "DFT" => signal::dft,
        "DeformConv" => sample::deform_conv,
        "DepthToSpace" => |b, n| shape::blocks(b, n, ops::view::depth_to_space),
        "DequantizeLinear" => quantize::dequantize,
        "DequantizePacked" => packed::dequantize,
        "Det" => |b, n| ops::stateful::determinant(b, n.operand(0)?),
        "Div" => |b, n| binary(b, n, BinaryOp::Div),
        "Dropout" => random::dropout,
        "DynamicQuantizeLinear" => {
            |b, n| quantize::dynamic_codes(b, n.operand(0)?).map(|all| n.give_all(&all))
        }
        "Einsum" => |b, n| {
            ops::einsum::einsum(b, required("equation", n.string("equation")?)?, &n.variadic()?)
        },
        "Elu" => |b, n| act::elu(b, n.operand(0)?, n.float("alpha", 1.0)?, 1.0, 1.0),
        "Equal" => |b, n| b.compare(CompareOp::Eq, n.operand(0)?, n.operand(1)?),
        "Erf" => |b, n| in_reals(b, n.operand(0)?, |b, x| b.unary(UnaryOp::Erf, x)),
        "Exp" => |b, n| b.unary(UnaryOp::Exp, n.operand(0)?),
        "Expand" => shape::expand,
        "Expm1" => |b, n| b.unary(UnaryOp::Expm1, n.operand(0)?),
        "EyeLike" => create::eye_like,
        "Flatten" => shape::flatten,
        "Floor" => |b, n| b.unary(UnaryOp::Floor, n.operand(0)?),
        "GRU" => |b, n| recurrent::recurrent(b, n, ops::recurrent::Kind::Gru),
        "Gather" => index::gather,
        "GatherElements" => |b, n| index::elements(b, n)?.gather(b, n.operand(0)?),
        "GatherND" => index::gather_nd,
        "GeGLU" => |b, n| activation::gated(b, n, activation::gelu),
        "Gelu" => activation::gelu,
        "Gemm" => linear::gemm,
        "GlobalAveragePool" => window::global_average_pool,
        "GlobalLpPool" => window::global_lp_pool,
        "GlobalMaxPool" => |b, n| {
            let x = n.operand(0)?;
            b.composite(Composite::FirstMax((2..rank(b, x)).collect()), &[x])
        },
        "Greater" => |b, n| b.compare(CompareOp::Lt, n.operand(1)?, n.operand(0)?),
        "GreaterOrEqual" => |b, n| b.compare(CompareOp::Le, n.operand(1)?, n.operand(0)?),
        "GridSample" => sample::grid_sample,
        "GroupNormalization" => normalize::group,
        "GroupedMatMul" => linear::grouped_matmul,
        "HammingWindow" => signal::hamming_window,
        "HannWindow" => |b, n| signal::cosine_window(b, n, &ops::signal::HANN),
        "HardSigmoid" => {
            |b, n| act::ramp(b, n.operand(0)?, n.float("alpha", 0.2)?, n.float("beta", 0.5)?)
        }
        "HardSwish" => |b, n| act::hardswish(b, n.operand(0)?),
        "Hardmax" => normalize::hardmax,
        "InstanceNormalization" => normalize::instance,
        "IsInf" => |b, n| {
            let (negative, positive) =
                (n.flag("detect_negative", true)?, n.flag("detect_positive", true)?);
            ops::arithmetic::is_infinite(b, n.operand(0)?, negative, positive)
        },
        "IsNaN" => |b, n| ops::arithmetic::is_nan(b, n.operand(0)?),
        "LRN" => normalize::local_response,
        "LSTM" => |b, n| recurrent::recurrent(b, n, ops::recurrent::Kind::Lstm),
        "LayerNormalization" => normalize::layer,
        "LeakyRelu" => |b, n| act::leaky_relu(b, n.operand(0)?, n.float("alpha", 0.01)?),
        "Less" => |b, n| b.compare(CompareOp::Lt, n.operand(0)?, n.operand(1)?),
        "LessOrEqual" => |b, n| b.compare(CompareOp::Le, n.operand(0)?, n.operand(1)?),
        "LinearAttention" => stateful::linear_attention,
        "Log" => |b, n| b.unary(UnaryOp::Log, n.operand(0)?),
        "Log1p" => |b, n| b.unary(UnaryOp::Log1p, n.operand(0)?),
        "LogCumSumExp" => |b, n| {
            let x = n.operand(0)?;
            ops::stateful::log_cumulative_sum_exp(b, x, n.axis(0, rank(b, x))?)
        },
        "LogSoftmax" => |b, n| normalize::softmax(b, n, Composite::LogSoftmax),
        "LpNormalization" => normalize::lp,
        "LpPool" => window::lp_pool,
        "MatMul" => |b, n| b.matmul(n.operand(0)?, n.operand(1)?),
        "MatMulInteger" => |b, n| quantize::product(b, n, [0, 2, 1, 3]),
        "Max" => |b, n| combined(b, BinaryOp::Max, &n.variadic()?),
        "MaxPool" => window::max_pool,
        "MaxRoiPool" => sample::max_roi_pool,
        "MaxUnpool" => window::max_unpool,
        "Mean" => |b, n| ops::arithmetic::average(b, &n.variadic()?),
        "MeanVarianceNormalization" => normalize::mean_variance,
        "MelWeightMatrix" => signal::mel_weights,
        "Min" => |b, n| combined(b, BinaryOp::Min, &n.variadic()?),
        "Mish" => |b, n| act::mish(b, n.operand(0)?),
        "Mod" => arithmetic::modulo,
        "Mul" => |b, n| binary(b, n, BinaryOp::Mul),
        "Multinomial" => random::multinomial,
        "Neg" => |b, n| b.unary(UnaryOp::Neg, n.operand(0)?),
        "NegativeLogLikelihoodLoss" => normalize::negative_log_likelihood,
        "NonMaxSuppression" => select::suppress,
        "NonZero" => select::non_zero,
        "Not" | "BitwiseNot" => |b, n| b.unary(UnaryOp::Not, n.operand(0)?),
        "OneHot" => create::one_hot,
        "Or" | "BitwiseOr" => |b, n| binary(b, n, BinaryOp::Or),
        "PRelu" => activation::prelu,
        "Pack" => packed::pack,
        "Pad" => pad::pad,
        "Pow" => arithmetic::pow,
        "QLinearConv" => quantize::linear_conv,
        "QLinearMatMul" => quantize::linear_matmul,
        "RMSNormalization" => normalize::rms,
        "RNN" => |b, n| recurrent::recurrent(b, n, ops::recurrent::Kind::Plain),
        "RandomNormal" => |b, n| random::normal(b, n, false),
        "RandomNormalLike" => |b, n| random::normal(b, n, true),
        "RandomUniform" => |b, n| random::uniform(b, n, false),
        "RandomUniformLike" => |b, n| random::uniform(b, n, true),
        "Range" => create::range,
        "Reciprocal" => |b, n| ops::arithmetic::reciprocal(b, n.operand(0)?),
        "ReduceL1" => |b, n| reduction(b, n, 18, ops::reduce::sum_of_magnitudes),
        "ReduceL2" => |b, n| reduce::of_reals(b, n, ops::reduce::length),
        "ReduceLogSum" => |b, n| reduce::of_reals(b, n, ops::reduce::log_of_sum),
        "ReduceLogSumExp" => |b, n| reduce::of_reals(b, n, ops::reduce::log_sum_exp),
        "ReduceMax" => |b, n| reduce::plain(b, n, ReduceOp::Max),
        "ReduceMean" => |b, n| reduction(b, n, 18, ops::reduce::mean),
        "ReduceMin" => |b, n| reduce::plain(b, n, ReduceOp::Min),
        "ReduceProd" => |b, n| reduce::plain(b, n, ReduceOp::Prod),
        "ReduceSum" => |b, n| reduce::plain(b, n, ReduceOp::Sum),
        "ReduceSumSquare" => |b, n| reduction(b, n, 18, ops::reduce::sum_of_squares),
        "Relu" => |b, n| act::relu(b, n.operand(0)?),
        "Reshape" => shape::reshape,
        "Resize" => resize::resize,
        "ReverseSequence" => index::reverse_sequence,
        "RoiAlign" => sample::roi_align,
        "RotaryEmbedding" => attention::rotary_embedding,
        "Round" => |b, n| b.unary(UnaryOp::Round, n.operand(0)?),
        "STFT" => signal::stft,
        "Scatter" | "ScatterElements" => |b, n| index::scatter(b, n, false),
        "ScatterND" => |b, n| index::scatter(b, n, true),
        "Selu" => activation::selu,
        "Shape" => shape::shape,
        "Shrink" => |b, n| {
            act::shrink(b, n.operand(0)?, n.float("lambd", 0.5)?, n.float("bias", 0.0)?, false)
        },
        "Sigmoid" => |b, n| b.unary(UnaryOp::Sigmoid, n.operand(0)?),
        "Sign" => |b, n| ops::arithmetic::sign(b, n.operand(0)?, true),
        "SimplifiedLayerNormalization" => normalize::simplified,
        "Sin" => |b, n| b.unary(UnaryOp::Sin, n.operand(0)?),
        "Sinh" => |b, n| elementary::sinh(b, n.operand(0)?),
        "Size" => |b, n| {
            let count = b[n.operand(0)?].ty.count();
            b.size_value(&count, DType::I64)
        },
        "Slice" => slice::slice,
        "Softmax" => |b, n| normalize::softmax(b, n, Composite::Softmax),
        "SoftmaxCrossEntropyLoss" => normalize::cross_entropy,
        "Softplus" => |b, n| act::softplus(b, n.operand(0)?),
        "Softsign" => |b, n| act::softsign(b, n.operand(0)?),
        "SpaceToDepth" => |b, n| shape::blocks(b, n, ops::view::space_to_depth),
        "Split" => slice::split,
        "Sqrt" => |b, n| b.unary(UnaryOp::Sqrt, n.operand(0)?),
        "Squeeze" => shape::squeeze,
        "Sub" => |b, n| binary(b, n, BinaryOp::Sub),
        "Sum" => |b, n| combined(b, BinaryOp::Add, &n.variadic()?),
        "SwiGLU" => |b, n| activation::gated(b, n, activation::swish),
        "Swish" => activation::swish,
        "Tan" => |b, n| elementary::tan(b, n.operand(0)?),
        "Tanh" => |b, n| b.unary(UnaryOp::Tanh, n.operand(0)?),
        "TensorScatter" => attention::tensor_scatter,
        "ThresholdedRelu" => |b, n| act::thresholded_relu(b, n.operand(0)?, n.float("alpha", 1.0)?),
        "Tile" => shape::tile,
        "TopK" => reduce::top_k,
        "Transpose" => shape::transpose,
        "Trilu" => create::triangle,
        "Unique" => select::unique,
        "Unpack" => packed::unpack,
        "Unsqueeze" => shape::unsqueeze,
        "Upsample" => resize::upsample,
        "Where" => |b, n| b.select(n.operand(0)?, n.operand(1)?, n.operand(2)?),
        "Xor" | "BitwiseXor" => |b, n| binary(b, n, BinaryOp::Xor),
        _ => {
            return operator
                .strip_prefix("com.microsoft.")
                .map_or(legacy::dropped(operator), microsoft::find);
        }
    })
}
