//! The table of the operators in ONNX Runtime's own domain.

use tenfuse_ops::activation::{leaky_relu, swish};

use super::arithmetic::binary;
use super::fused::{self, on_reals};
use super::prelude::*;
use super::{
    coded, create, experts, forerunners, gates, grouped_query, index, quantize, slice, stateful,
    transformers, window,
};

pub fn find(operator: &str) -> Option<Import> {
    Some(match operator {
        "Attention" => transformers::attention,
        "BiasGelu" => |b, n| transformers::gelu(b, n, Composite::Gelu),
        "BranchwiseRMSNorm" => gates::branchwise_norm,
        "CDist" => forerunners::distances,
        "CausalConvWithState" => stateful::causal_conv_in_any_layout,
        "ConvTransposeWithDynamicPads" => forerunners::conv_transpose,
        "DecoderMaskedMultiHeadAttention" => transformers::decoder_attention,
        "DequantizeLinear" => quantize::dequantize,
        "DynamicQuantizeLSTM" => fused::quantized_lstm,
        "DynamicQuantizeMatMul" => fused::dynamic_matmul,
        "EmbedLayerNormalization" => transformers::embed_and_normalize,
        "ExpandDims" => forerunners::expand_dims,
        "FastGelu" => |b, n| transformers::gelu(b, n, Composite::GeluTanh),
        "FusedConv" => fused::conv,
        "FusedGemm" => fused::gemm,
        "FusedMatMul" | "TransposeMatMul" => fused::matmul,
        "GatedAdd" => gates::add,
        "GatedRMSNorm" => gates::rms_norm,
        "GatherBlockQuantized" => coded::gather_blocks,
        "GatherND" => index::gather_nd,
        "Gelu" => |b, n| b.composite(Composite::Gelu, &[n.operand(0)?]),
        "GridSample" => forerunners::grid_sample,
        "GroupQueryAttention" => grouped_query::attention,
        "HyperConnectionPostMix" => gates::post_mix,
        "HyperConnectionPreMix" => gates::pre_mix,
        "Inverse" => |b, n| ops::stateful::inverse(b, n.operand(0)?),
        "LinearAttention" => stateful::linear_attention_by_widths,
        "LinearAttentionGate" => gates::linear_attention,
        "MRotaryEmbedding" => transformers::rotary_by_stream,
        "MatMulBnb4" => coded::matmul_bnb4,
        "MatMulInteger16" => forerunners::matmul_of_shorts,
        "MatMulIntegerToFloat" => |b, n| {
            let sums = quantize::product(b, n, [0, 4, 1, 5])?;
            fused::rescale(b, sums, [n.operand(2)?, n.operand(3)?], n.optional(6))
        },
        "MatMulNBits" => coded::matmul_n_bits,
        "MoE" => experts::plain,
        "MultiHeadAttention" => transformers::multi_head_attention,
        "NhwcMaxPool" => |b, n| fused::in_layout(b, n, true, window::max_pool),
        "Pad" => forerunners::pad,
        "QAttention" => fused::quantized_attention,
        "QEmbedLayerNormalization" => fused::quantized_embedding,
        "QGemm" => fused::quantized_gemm,
        "QLinearAdd" => |b, n| on_reals(b, n, &[0, 3], 6, |b, n| binary(b, n, BinaryOp::Add)),
        "QLinearAveragePool" => |b, n| fused::pool(b, n, fused::average_pool),
        "QLinearConcat" => |b, n| {
            let starts: Vec<usize> = (2..n.operand_count().max(3)).step_by(3).collect();
            on_reals(b, n, &starts, 0, slice::concat)
        },
        "QLinearConv" => |b, n| {
            let is_last = n.flag("channels_last", false)?;
            fused::in_layout(b, n, is_last, quantize::linear_conv)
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
        "Range" => forerunners::range,
        "RotaryEmbedding" => transformers::rotary_embedding,
        "ScaledSiLU" => gates::scaled_silu,
        "SkipLayerNormalization" => |b, n| transformers::skip_norm(b, n, true),
        "SkipSimplifiedLayerNormalization" => |b, n| transformers::skip_norm(b, n, false),
        "Trilu" => create::triangle,
        "UnfoldTensor" => forerunners::unfold,
        "Unique" => forerunners::unique,
        _ => return None,
    })
}
