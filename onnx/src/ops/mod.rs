//! One function for each operator, and the table that finds it.

mod activation;
mod arithmetic;
mod create;
mod index;
mod linear;
mod normalize;
mod pad;
mod reduce;
mod resize;
mod select;
mod sequence;
mod shape;
mod slice;
mod window;

use tenfuse_ir::{BinaryOp, Builder, CompareOp, Composite, ReduceOp, Result, Size, UnaryOp, Value};

use self::arithmetic::{binary, compare, compare_swapped, unary, variadic};
pub(crate) use self::slice::reversed;
use crate::call::Call;
use crate::item::Item;

/// Adds the nodes for one use of an operator, and returns its first result.
type Importer = fn(&mut Builder, &mut Call) -> Result<Value>;

/// Whether an operator of the standard domain has an importer.
pub(crate) fn exists(operator: &str) -> bool {
    find(operator).is_some() || sequence::find(operator).is_some()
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
        "Add" => |b, n| binary(b, n, BinaryOp::Add),
        "And" | "BitwiseAnd" => |b, n| binary(b, n, BinaryOp::And),
        "ArgMax" => |b, n| reduce::position_of(b, n, ReduceOp::Max),
        "ArgMin" => |b, n| reduce::position_of(b, n, ReduceOp::Min),
        "AveragePool" => window::average_pool,
        "BatchNormalization" => normalize::batch,
        "Cast" => arithmetic::cast,
        "CastLike" => arithmetic::cast_like,
        "Ceil" => |b, n| unary(b, n, UnaryOp::Ceil),
        "Celu" => activation::celu,
        "Clip" => activation::clip,
        "Compress" => select::compress,
        "Concat" => slice::concat,
        "Constant" => create::constant,
        "ConstantOfShape" => create::constant_of_shape,
        "Conv" => window::conv,
        "ConvTranspose" => window::conv_transpose,
        "Cos" => |b, n| unary(b, n, UnaryOp::Cos),
        "CumSum" => reduce::cumulative_sum,
        "DepthToSpace" => shape::depth_to_space,
        "Div" => |b, n| binary(b, n, BinaryOp::Div),
        "Dropout" => normalize::dropout,
        "Einsum" => linear::einsum,
        "Elu" => activation::elu,
        "Equal" => |b, n| compare(b, n, CompareOp::Eq),
        "Erf" => |b, n| unary(b, n, UnaryOp::Erf),
        "Exp" => |b, n| unary(b, n, UnaryOp::Exp),
        "Expand" => shape::expand,
        "EyeLike" => create::eye_like,
        "Flatten" => shape::flatten,
        "Floor" => |b, n| unary(b, n, UnaryOp::Floor),
        "Gather" => index::gather,
        "GatherElements" => index::gather_elements,
        "GatherND" => index::gather_nd,
        "Gelu" => activation::gelu,
        "Gemm" => linear::gemm,
        "GlobalAveragePool" => window::global_average_pool,
        "GlobalMaxPool" => window::global_max_pool,
        "Greater" => |b, n| compare_swapped(b, n, CompareOp::Lt),
        "GreaterOrEqual" => |b, n| compare_swapped(b, n, CompareOp::Le),
        "GroupNormalization" => normalize::group,
        "HardSigmoid" => activation::hard_sigmoid,
        "HardSwish" => activation::hard_swish,
        "InstanceNormalization" => normalize::instance,
        "IsInf" => arithmetic::is_inf,
        "IsNaN" => arithmetic::is_nan,
        "LRN" => normalize::local_response,
        "LayerNormalization" => normalize::layer,
        "LeakyRelu" => activation::leaky_relu,
        "Less" => |b, n| compare(b, n, CompareOp::Lt),
        "LessOrEqual" => |b, n| compare(b, n, CompareOp::Le),
        "Log" => |b, n| unary(b, n, UnaryOp::Log),
        "LogSoftmax" => |b, n| normalize::softmax(b, n, Composite::LogSoftmax),
        "LpNormalization" => normalize::lp,
        "MatMul" => linear::matmul,
        "Max" => |b, n| variadic(b, n, BinaryOp::Max),
        "MaxPool" => window::max_pool,
        "Mean" => arithmetic::mean,
        "Min" => |b, n| variadic(b, n, BinaryOp::Min),
        "Mish" => activation::mish,
        "Mod" => arithmetic::modulo,
        "Mul" => |b, n| binary(b, n, BinaryOp::Mul),
        "Neg" => |b, n| unary(b, n, UnaryOp::Neg),
        "NonMaxSuppression" => select::suppress,
        "NonZero" => select::non_zero,
        "Not" | "BitwiseNot" => |b, n| unary(b, n, UnaryOp::Not),
        "OneHot" => create::one_hot,
        "Or" | "BitwiseOr" => |b, n| binary(b, n, BinaryOp::Or),
        "PRelu" => activation::prelu,
        "Pad" => pad::pad,
        "Pow" => arithmetic::pow,
        "RMSNormalization" => normalize::rms,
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
        "Round" => |b, n| unary(b, n, UnaryOp::Round),
        "Scatter" | "ScatterElements" => index::scatter_elements,
        "ScatterND" => index::scatter_nd,
        "Selu" => activation::selu,
        "Shape" => shape::shape,
        "Sigmoid" => |b, n| unary(b, n, UnaryOp::Sigmoid),
        "Sign" => arithmetic::sign,
        "Sin" => |b, n| unary(b, n, UnaryOp::Sin),
        "Size" => shape::size,
        "Slice" => slice::slice,
        "Softmax" => |b, n| normalize::softmax(b, n, Composite::Softmax),
        "Softplus" => activation::softplus,
        "Softsign" => activation::softsign,
        "SpaceToDepth" => shape::space_to_depth,
        "Split" => slice::split,
        "Sqrt" => |b, n| unary(b, n, UnaryOp::Sqrt),
        "Squeeze" => shape::squeeze,
        "Sub" => |b, n| binary(b, n, BinaryOp::Sub),
        "Sum" => |b, n| variadic(b, n, BinaryOp::Add),
        "Swish" => activation::swish,
        "Tan" => arithmetic::tan,
        "Tanh" => |b, n| unary(b, n, UnaryOp::Tanh),
        "ThresholdedRelu" => activation::thresholded_relu,
        "Tile" => shape::tile,
        "TopK" => reduce::top_k,
        "Transpose" => shape::transpose,
        "Trilu" => create::triangle,
        "Unique" => select::unique,
        "Unsqueeze" => shape::unsqueeze,
        "Upsample" => resize::upsample,
        "Where" => arithmetic::select,
        "Xor" | "BitwiseXor" => |b, n| binary(b, n, BinaryOp::Xor),
        _ => return None,
    })
}

fn rank(b: &Builder, x: Value) -> usize {
    b.shape(x).len()
}

/// Applies a formula of several steps in f32 if `x` has a half type, and rounds once.
fn widened(
    b: &mut Builder,
    x: Value,
    formula: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let dtype = b.dtype(x);
    let wide = b.cast(x, dtype.computed())?;
    let result = formula(b, wide)?;
    b.cast(result, dtype)
}

/// `x * factor`, which adds no node for a factor of 1.
fn scaled(b: &mut Builder, x: Value, factor: f64) -> Result<Value> {
    if factor == 1.0 { Ok(x) } else { b.binary_with(BinaryOp::Mul, x, factor) }
}

/// `x` combined with the value of a size.
fn with_size(b: &mut Builder, op: BinaryOp, x: Value, size: &Size) -> Result<Value> {
    let size = b.size_value(size, b.dtype(x))?;
    b.binary(op, x, size)
}

/// An operand that must have one element, with rank 0.
pub(crate) fn single(b: &mut Builder, x: Value) -> Result<Value> {
    b.reshape(x, &[])
}
