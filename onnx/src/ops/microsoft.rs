//! The table of the operators in ONNX Runtime's own domain.

use tenfuse_ops::activation::{leaky_relu, swish};

use super::arithmetic::binary;
use super::fused::{self, on_reals};
use super::prelude::*;
use super::{coded, experts, grouped_query, quantize, slice, stateful, transformers, window};

pub fn find(operator: &str) -> Option<Import> {
    Some(match operator {
        "Attention" => transformers::attention,
        "BiasGelu" => |b, n| transformers::gelu(b, n, Composite::Gelu),
        "CausalConvWithState" => stateful::causal_conv_in_any_layout,
        "DequantizeLinear" => quantize::dequantize,
        "DynamicQuantizeLSTM" => fused::quantized_lstm,
        "DynamicQuantizeMatMul" => fused::dynamic_matmul,
        "EmbedLayerNormalization" => transformers::embed_and_normalize,
        "FastGelu" => |b, n| transformers::gelu(b, n, Composite::GeluTanh),
        "FusedConv" => fused::conv,
        "FusedGemm" => fused::gemm,
        "FusedMatMul" => fused::matmul,
        "GatherBlockQuantized" => coded::gather_blocks,
        "Gelu" => |b, n| b.composite(Composite::Gelu, &[n.operand(0)?]),
        "GroupQueryAttention" => grouped_query::attention,
        "MatMulBnb4" => coded::matmul_bnb4,
        "MatMulIntegerToFloat" => |b, n| {
            let sums = quantize::product(b, n, [0, 4, 1, 5])?;
            fused::rescale(b, sums, [n.operand(2)?, n.operand(3)?], n.optional(6))
        },
        "MatMulNBits" => coded::matmul_n_bits,
        "MoE" => experts::plain,
        "MultiHeadAttention" => transformers::multi_head_attention,
        "QAttention" => fused::quantized_attention,
        "QEmbedLayerNormalization" => fused::quantized_embedding,
        "QGemm" => fused::quantized_gemm,
        "QLinearAdd" => |b, n| on_reals(b, n, &[0, 3], 6, |b, n| binary(b, n, BinaryOp::Add)),
        "QLinearAveragePool" => |b, n| fused::pool(b, n, fused::average_pool),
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
        "QLinearSoftmax" => |b, n| on_reals(b, n, &[0], 3, fused::softmax),
        "QLinearWhere" => fused::quantized_where,
        "QMoE" => experts::quantized,
        "QuickGelu" => |b, n| swish(b, n.operand(0)?, n.float("alpha", 1.702)?),
        "RotaryEmbedding" => transformers::rotary_embedding,
        "SkipLayerNormalization" => |b, n| transformers::skip_norm(b, n, true),
        "SkipSimplifiedLayerNormalization" => |b, n| transformers::skip_norm(b, n, false),
        _ => return None,
    })
}
