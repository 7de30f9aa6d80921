//! One function for each operator, and the table that finds it.

mod activation;
mod arithmetic;
mod attention;
mod bits;
mod create;
mod elementary;
mod fourier;
mod fused;
mod index;
mod linear;
mod loss;
mod microsoft;
mod normalize;
mod overlap;
mod packed;
mod pad;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod sample;
mod select;
mod sequence;
mod shape;
mod signal;
mod slice;
mod stateful;
mod steps;
mod window;

pub(crate) use tenfuse_ir::spell::reversed;
use tenfuse_ir::spell::{combined, formula, rank, stack, widened, with_size};
use tenfuse_ir::{
    BinaryOp, Builder, CompareOp, Composite, ReduceOp, Result, Size, UnaryOp, Value, error,
};

use self::arithmetic::{binary, compare, compare_swapped, unary, variadic};
pub(crate) use self::bits::split_pairs;
pub(crate) use self::random::may_draw;
use crate::call::Call;
use crate::item::Item;

/// Adds the nodes for one use of an operator, and returns its first result.
type Importer = fn(&mut Builder, &mut Call) -> Result<Value>;

/// Whether an operator has an importer. Its name starts with any domain but the standard one.
pub(crate) fn exists(operator: &str) -> bool {
    find(operator).is_some() || sequence::find(operator).is_some()
}

/// Whether an operator meant in opset 1 what it means in opset 7.
pub(crate) fn is_original(operator: &str) -> bool {
    const ORIGINAL: &str = "ArgMax ArgMin Constant Conv ConvTranspose DepthToSpace Flatten Gather \
        GlobalAveragePool GlobalMaxPool Hardmax Identity If LRN LogSoftmax Loop LpNormalization \
        MatMul MaxPool MaxRoiPool Not Shape Size Slice Softmax Softplus Softsign SpaceToDepth \
        Squeeze TopK Transpose Unsqueeze";
    ORIGINAL.split(' ').any(|name| name == operator)
        || ["Random", "Reduce"].iter().any(|family| operator.starts_with(family))
}

/// Adds the nodes for one use of an operator, and returns its first result.
pub(crate) fn import(operator: &str, b: &mut Builder, n: &mut Call) -> Result<Item> {
    match (find(operator), sequence::find(operator)) {
        (Some(import), _) => import(b, n).map(Item::Tensor),
        (_, Some(import)) => import(b, n),
        _ => tenfuse_ir::bail!(Unsupported, "unsupported"),
    }
}

/// The importer for an operator on tensors.
fn find(operator: &str) -> Option<Importer> {
    Some(match operator {
        "Abs" => |b, n| unary(b, n, UnaryOp::Abs),
        "Acos" => |b, n| elementary::apply(b, n, elementary::acos),
        "Acosh" => |b, n| elementary::apply(b, n, elementary::acosh),
        "Add" => |b, n| binary(b, n, BinaryOp::Add),
        "AffineGrid" => sample::affine_grid,
        "And" | "BitwiseAnd" => |b, n| binary(b, n, BinaryOp::And),
        "ArgMax" => |b, n| reduce::position_of(b, n, ReduceOp::Max),
        "ArgMin" => |b, n| reduce::position_of(b, n, ReduceOp::Min),
        "Asin" => |b, n| elementary::apply(b, n, elementary::asin),
        "Asinh" => |b, n| elementary::apply(b, n, elementary::asinh),
        "Atan" => |b, n| elementary::apply(b, n, elementary::atan),
        "Atanh" => |b, n| elementary::apply(b, n, elementary::atanh),
        "Attention" => attention::attention,
        "AveragePool" => window::average_pool,
        "BatchNormalization" => normalize::batch,
        "Bernoulli" => random::bernoulli,
        "BitCast" => bits::bit_cast,
        "BitShift" => arithmetic::bit_shift,
        "BlackmanWindow" => |b, n| signal::cosine_window(b, n, &[0.42, -0.5, 0.08]),
        "Cast" => arithmetic::cast,
        "CastLike" => arithmetic::cast_like,
        "CausalConvWithState" => stateful::causal_conv,
        "Ceil" => |b, n| unary(b, n, UnaryOp::Ceil),
        "Celu" => activation::celu,
        "CenterCropPad" => pad::center,
        "Clip" => activation::clip,
        "Col2Im" => overlap::col_to_im,
        "Compress" => select::compress,
        "Concat" => slice::concat,
        "Constant" => create::constant,
        "ConstantOfShape" => create::constant_of_shape,
        "Conv" => window::conv,
        "ConvInteger" => quantize::conv_integer,
        "ConvTranspose" => window::conv_transpose,
        "Cos" => |b, n| unary(b, n, UnaryOp::Cos),
        "Cosh" => |b, n| elementary::apply(b, n, elementary::cosh),
        "CumProd" => |b, n| reduce::cumulative(b, n, ReduceOp::Prod),
        "CumSum" => |b, n| reduce::cumulative(b, n, ReduceOp::Sum),
        "DFT" => signal::dft,
        "DeformConv" => sample::deform_conv,
        "DepthToSpace" => shape::depth_to_space,
        "DequantizeLinear" => quantize::dequantize,
        "DequantizePacked" => packed::dequantize,
        "Det" => stateful::determinant,
        "Div" => |b, n| binary(b, n, BinaryOp::Div),
        "Dropout" => random::dropout,
        "DynamicQuantizeLinear" => quantize::dynamic_quantize,
        "Einsum" => linear::einsum,
        "Elu" => activation::elu,
        "Equal" => |b, n| compare(b, n, CompareOp::Eq),
        "Erf" => arithmetic::erf,
        "Exp" => |b, n| unary(b, n, UnaryOp::Exp),
        "Expand" => shape::expand,
        "Expm1" => |b, n| unary(b, n, UnaryOp::Expm1),
        "EyeLike" => create::eye_like,
        "Flatten" => shape::flatten,
        "Floor" => |b, n| unary(b, n, UnaryOp::Floor),
        "GRU" => |b, n| recurrent::recurrent(b, n, recurrent::Kind::Gru),
        "Gather" => index::gather,
        "GatherElements" => index::gather_elements,
        "GatherND" => index::gather_nd,
        "GeGLU" => |b, n| activation::gated(b, n, activation::gelu),
        "Gelu" => activation::gelu,
        "Gemm" => linear::gemm,
        "GlobalAveragePool" => window::global_average_pool,
        "GlobalLpPool" => window::global_lp_pool,
        "GlobalMaxPool" => window::global_max_pool,
        "Greater" => |b, n| compare_swapped(b, n, CompareOp::Lt),
        "GreaterOrEqual" => |b, n| compare_swapped(b, n, CompareOp::Le),
        "GridSample" => sample::grid_sample,
        "GroupNormalization" => normalize::group,
        "GroupedMatMul" => linear::grouped_matmul,
        "HammingWindow" => signal::hamming_window,
        "HannWindow" => |b, n| signal::cosine_window(b, n, &[0.5, -0.5]),
        "HardSigmoid" => activation::hard_sigmoid,
        "HardSwish" => activation::hard_swish,
        "Hardmax" => normalize::hardmax,
        "InstanceNormalization" => normalize::instance,
        "IsInf" => arithmetic::is_inf,
        "IsNaN" => arithmetic::is_nan,
        "LRN" => normalize::local_response,
        "LSTM" => |b, n| recurrent::recurrent(b, n, recurrent::Kind::Lstm),
        "LayerNormalization" => normalize::layer,
        "LeakyRelu" => activation::leaky_relu,
        "Less" => |b, n| compare(b, n, CompareOp::Lt),
        "LessOrEqual" => |b, n| compare(b, n, CompareOp::Le),
        "LinearAttention" => stateful::linear_attention,
        "Log" => |b, n| unary(b, n, UnaryOp::Log),
        "Log1p" => |b, n| unary(b, n, UnaryOp::Log1p),
        "LogCumSumExp" => stateful::log_cumulative_sum_exp,
        "LogSoftmax" => |b, n| normalize::softmax(b, n, Composite::LogSoftmax),
        "LpNormalization" => normalize::lp,
        "LpPool" => window::lp_pool,
        "MatMul" => linear::matmul,
        "MatMulInteger" => quantize::matmul_integer,
        "Max" => |b, n| variadic(b, n, BinaryOp::Max),
        "MaxPool" => window::max_pool,
        "MaxRoiPool" => sample::max_roi_pool,
        "MaxUnpool" => window::max_unpool,
        "Mean" => arithmetic::mean,
        "MeanVarianceNormalization" => normalize::mean_variance,
        "MelWeightMatrix" => signal::mel_weights,
        "Min" => |b, n| variadic(b, n, BinaryOp::Min),
        "Mish" => activation::mish,
        "Mod" => arithmetic::modulo,
        "Mul" => |b, n| binary(b, n, BinaryOp::Mul),
        "Multinomial" => random::multinomial,
        "Neg" => |b, n| unary(b, n, UnaryOp::Neg),
        "NegativeLogLikelihoodLoss" => loss::negative_log_likelihood,
        "NonMaxSuppression" => select::suppress,
        "NonZero" => select::non_zero,
        "Not" | "BitwiseNot" => |b, n| unary(b, n, UnaryOp::Not),
        "OneHot" => create::one_hot,
        "Or" | "BitwiseOr" => |b, n| binary(b, n, BinaryOp::Or),
        "PRelu" => activation::prelu,
        "Pack" => bits::pack,
        "Pad" => pad::pad,
        "Pow" => arithmetic::pow,
        "QLinearConv" => quantize::linear_conv,
        "QLinearMatMul" => quantize::linear_matmul,
        "RMSNormalization" => normalize::rms,
        "RNN" => |b, n| recurrent::recurrent(b, n, recurrent::Kind::Plain),
        "RandomNormal" => |b, n| random::normal(b, n, false),
        "RandomNormalLike" => |b, n| random::normal(b, n, true),
        "RandomUniform" => |b, n| random::uniform(b, n, false),
        "RandomUniformLike" => |b, n| random::uniform(b, n, true),
        "Range" => create::range,
        "Reciprocal" => arithmetic::reciprocal,
        "ReduceL1" => reduce::l1,
        "ReduceL2" => reduce::l2,
        "ReduceLogSum" => reduce::log_sum,
        "ReduceLogSumExp" => reduce::log_sum_exp,
        "ReduceMax" => |b, n| reduce::plain(b, n, ReduceOp::Max),
        "ReduceMean" => reduce::mean,
        "ReduceMin" => |b, n| reduce::plain(b, n, ReduceOp::Min),
        "ReduceProd" => |b, n| reduce::plain(b, n, ReduceOp::Prod),
        "ReduceSum" => |b, n| reduce::plain(b, n, ReduceOp::Sum),
        "ReduceSumSquare" => reduce::sum_square,
        "Relu" => activation::relu,
        "Reshape" => shape::reshape,
        "Resize" => resize::resize,
        "ReverseSequence" => index::reverse_sequence,
        "RoiAlign" => sample::roi_align,
        "RotaryEmbedding" => attention::rotary_embedding,
        "Round" => |b, n| unary(b, n, UnaryOp::Round),
        "STFT" => signal::stft,
        "Scatter" | "ScatterElements" => index::scatter_elements,
        "ScatterND" => index::scatter_nd,
        "Selu" => activation::selu,
        "Shape" => shape::shape,
        "Shrink" => activation::shrink,
        "Sigmoid" => |b, n| unary(b, n, UnaryOp::Sigmoid),
        "Sign" => arithmetic::sign,
        "SimplifiedLayerNormalization" => normalize::rms,
        "Sin" => |b, n| unary(b, n, UnaryOp::Sin),
        "Sinh" => |b, n| elementary::apply(b, n, elementary::sinh),
        "Size" => shape::size,
        "Slice" => slice::slice,
        "Softmax" => |b, n| normalize::softmax(b, n, Composite::Softmax),
        "SoftmaxCrossEntropyLoss" => loss::cross_entropy,
        "Softplus" => activation::softplus,
        "Softsign" => activation::softsign,
        "SpaceToDepth" => shape::space_to_depth,
        "Split" => slice::split,
        "Sqrt" => |b, n| unary(b, n, UnaryOp::Sqrt),
        "Squeeze" => shape::squeeze,
        "Sub" => |b, n| binary(b, n, BinaryOp::Sub),
        "Sum" => |b, n| variadic(b, n, BinaryOp::Add),
        "SwiGLU" => |b, n| activation::gated(b, n, activation::swish),
        "Swish" => activation::swish,
        "Tan" => arithmetic::tan,
        "Tanh" => |b, n| unary(b, n, UnaryOp::Tanh),
        "TensorScatter" => attention::tensor_scatter,
        "ThresholdedRelu" => activation::thresholded_relu,
        "Tile" => shape::tile,
        "TopK" => reduce::top_k,
        "Transpose" => shape::transpose,
        "Trilu" => create::triangle,
        "Unique" => select::unique,
        "Unpack" => bits::unpack,
        "Unsqueeze" => shape::unsqueeze,
        "Upsample" => resize::upsample,
        "Where" => arithmetic::select,
        "Xor" | "BitwiseXor" => |b, n| binary(b, n, BinaryOp::Xor),
        _ => return microsoft::find(operator.strip_prefix("com.microsoft.")?),
    })
}

/// The sizes of a value that must have `N` axes.
fn dimensions<const N: usize>(b: &Builder, x: Value) -> Result<[Size; N]> {
    b.shape(x).to_vec().try_into().map_err(|_| error!(Model, "{} does not have {N} axes", b[x].ty))
}

/// `x * factor`, which adds no node for a factor of 1.
fn scaled(b: &mut Builder, x: Value, factor: f64) -> Result<Value> {
    if factor == 1.0 { Ok(x) } else { b.binary_with(BinaryOp::Mul, x, factor) }
}

/// An operand that must have one element, with rank 0.
pub(crate) fn single(b: &mut Builder, x: Value) -> Result<Value> {
    b.reshape(x, &[])
}
