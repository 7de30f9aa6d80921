//! The table of the operators in ONNX Runtime's own domain.

use tenfuse_ops::activation::{leaky_relu, swish};

use super::arithmetic::binary;
use super::fused::{self, on_reals};
use super::prelude::*;
use super::{normalize, quantize, slice, transformers, window};

pub fn find(operator: &str) -> Option<Import> {
    Some(match operator {
        "Attention" => transformers::attention,
        "BiasGelu" => |b, n| transformers::gelu(b, n, Composite::Gelu),
        "DequantizeLinear" => quantize::dequantize,
        "DynamicQuantizeLSTM" => fused::quantized_lstm,
        "DynamicQuantizeMatMul" => fused::dynamic_matmul,
        "EmbedLayerNormalization" => transformers::embed_and_normalize,
        "FastGelu" => |b, n| transformers::gelu(b, n, Composite::GeluTanh),
        "FusedConv" => fused::conv,
        "FusedGemm" => fused::gemm,
        "FusedMatMul" => fused::matmul,
        "GatherBlockQuantized" => fused::gather_blocks,
        "Gelu" => |b, n| b.composite(Composite::Gelu, &[n.operand(0)?]),
        "GroupQueryAttention" => transformers::group_query_attention,
        "MatMulIntegerToFloat" => |b, n| {
            let sums = quantize::product(b, n, [0, 4, 1, 5])?;
            fused::rescale(b, sums, [n.operand(2)?, n.operand(3)?], n.optional(6))
        },
        "MatMulNBits" => transformers::matmul_n_bits,
        "MultiHeadAttention" => transformers::multi_head_attention,
        "QAttention" => fused::quantized_attention,
        "QEmbedLayerNormalization" => fused::quantized_embedding,
        "QGemm" => fused::quantized_gemm,
        "QLinearAdd" => |b, n| on_reals(b, n, &[0, 3], 6, |b, n| binary(b, n, BinaryOp::Add)),
        "QLinearAveragePool" => |b, n| fused::pool(b, n, window::average_pool),
        "QLinearConcat" => |b, n| {
            let starts: Vec<usize> = (2..n.operand_count().max(3)).step_by(3).collect();
            on_reals(b, n, &starts, 0, slice::concat)
        },
        "QLinearGlobalAveragePool" => |b, n| fused::pool(b, n, window::global_average_pool),
        "QLinearLeakyRelu" => |b, n| {
            on_reals(b, n, &[0], 3, |b, n| leaky_relu(b, n.operand(0)?, n.float("alpha", 0.01)?))
        },
        "QLinearMul" => |b, n| on_reals(b, n, &[0, 3], 6, |b, n| binary(b, n, BinaryOp::Mul)),
        "QLinearSigmoid" => {
            |b, n| on_reals(b, n, &[0], 3, |b, n| b.unary(UnaryOp::Sigmoid, n.operand(0)?))
        }
        "QLinearSoftmax" => |b, n| {
            n.opset = required("opset", n.int("opset")?)?;
            on_reals(b, n, &[0], 3, |b, n| normalize::softmax(b, n, Composite::Softmax))
        },
        "QLinearWhere" => fused::quantized_where,
        "QuickGelu" => |b, n| swish(b, n.operand(0)?, n.float("alpha", 1.702)?),
        "RotaryEmbedding" => transformers::rotary_embedding,
        "SkipLayerNormalization" => |b, n| transformers::skip_norm(b, n, true),
        "SkipSimplifiedLayerNormalization" => |b, n| transformers::skip_norm(b, n, false),
        _ => return None,
    })
}
