//! Products, convolutions, normalisations, attention and losses.

use pyo3::prelude::*;
use pyo3::types::PyString;
use tenfuse::nn::{MultiheadAttention, MultiheadOptions};
use tenfuse::ops::{
    self, AttentionOptions, Axes, ConvOptions, CrossEntropyOptions, HeadOptions, KeyValueCache,
    PerAxis, PoolOptions, Reduction, RotaryOptions, TimestepOptions,
};
use tenfuse::{DType, Size, Var};

use crate::nn::arguments::{arguments, word};
use crate::nn::table::table;

table! {
    matmul(a: Var, b: Var) -> Var;
    linear(x: Var, weight: Var, bias: Option<Var>) -> Var;
    grouped_matmul(x: Var, weights: Var, groups: Var, bias: Option<Var>) -> Var;
    det(x: Var) -> Var;
    einsum(equation: &String, operands: &Vec<Var>) -> Var;
    embedding(indices: Var, weight: Var, padding_idx: Option<i64>) -> Var;

    conv(
        x: Var, weight: Var, bias: Option<Var>, groups: usize, padding: Padding;
        options: ConvOptions { stride: PerAxis, dilation: PerAxis }
    ) -> Var => ops::conv(x, weight, bias, groups, &padding.set(options));
    conv_transpose(
        x: Var, weight: Var, bias: Option<Var>, groups: usize;
        options: ConvOptions {
            stride: PerAxis, padding: PerAxis, dilation: PerAxis, output_padding: PerAxis,
        }
    ) -> Var;
    max_pool(
        x: Var, kernel_size: &Vec<usize>;
        options: PoolOptions {
            stride: Option<PerAxis>, padding: PerAxis, dilation: PerAxis, ceil_mode: bool,
        }
    ) -> Var;
    max_pool_with_indices(
        x: Var, kernel_size: &Vec<usize>;
        options: PoolOptions {
            stride: Option<PerAxis>, padding: PerAxis, dilation: PerAxis, ceil_mode: bool,
        }
    ) -> [Var; 2];
    max_unpool(
        x: Var, indices: Var, kernel_size: &Vec<usize>, output_size: Option<Vec<Size>>;
        options: PoolOptions { stride: Option<PerAxis>, padding: PerAxis }
    ) -> Var => ops::max_unpool(x, indices, kernel_size, output_size.as_deref(), &options);
    lp_pool(
        x: Var, norm_type: f64, kernel_size: &Vec<usize>;
        options: PoolOptions {
            stride: Option<PerAxis>, padding: PerAxis, dilation: PerAxis, ceil_mode: bool,
        }
    ) -> Var;
    avg_pool(
        x: Var, kernel_size: &Vec<usize>;
        options: PoolOptions {
            stride: Option<PerAxis>, padding: PerAxis, ceil_mode: bool, count_include_pad: bool,
        }
    ) -> Var;
    adaptive_avg_pool(x: Var, output_size: &Vec<usize>) -> Var;

    l2_normalize(x: Var, axes: Axes, eps: f64) -> Var;
    normalize(x: Var, p: f64, dim: Axes, eps: f64) -> Var;
    local_response_norm(x: Var, size: usize, alpha: f64, beta: f64, k: f64) -> Var;
    layer_norm(
        x: Var, normalized_shape: &Vec<Size>, weight: Option<Var>, bias: Option<Var>, eps: f64
    ) -> Var;
    rms_norm(x: Var, normalized_shape: &Vec<Size>, weight: Option<Var>, eps: f64) -> Var;
    group_norm(x: Var, num_groups: usize, weight: Option<Var>, bias: Option<Var>, eps: f64) -> Var;
    instance_norm(x: Var, weight: Option<Var>, bias: Option<Var>, eps: f64) -> Var;
    batch_norm(
        x: Var, running_mean: Var, running_var: Var, weight: Option<Var>, bias: Option<Var>,
        momentum: f64, eps: f64
    ) -> Var;

    scaled_dot_product_attention(
        query: Var, key: Var, value: Var;
        options: AttentionOptions {
            attn_mask as mask: Option<Var>, dropout_p as dropout: f64, is_causal: bool,
            scale: Option<f64>, softcap: Option<f64>, window_size as window: [Option<usize>; 2],
        }
    ) -> Var;
    multi_head_attention(
        query: Var, key: Var, value: Var, num_heads: usize, rotary_base: Option<f64>;
        attention: AttentionOptions {
            attn_mask as mask: Option<Var>, dropout_p as dropout: f64, is_causal: bool,
            scale: Option<f64>, softcap: Option<f64>, window_size as window: [Option<usize>; 2],
        };
        rotary: RotaryOptions {
            rotary_interleaved as interleaved: bool, rotary_dim as dim: Option<usize>,
        };
        options: HeadOptions { past: Option<KeyValueCache>, positions: Option<Var> }
    ) -> (Var, KeyValueCache) => {
        let rotary = rotary_base.map(|base| rotary.base(base));
        let options = options.attention(attention).rotary(rotary);
        ops::multi_head_attention(query, key, value, num_heads, &options)
    };
    // What the module of this name computes ahead of its last projection, and its cache.
    MultiheadAttention(
        query: &Var, key: &Var, value: &Var, weight: Var, bias: Option<Var>, num_heads: usize,
        dropout: f64;
        options: MultiheadOptions {
            key_padding_mask: Option<Var>, attn_mask: Option<Var>, is_causal: bool,
            past: Option<KeyValueCache>,
        }
    ) -> [Var; 3] => {
        let inputs = [query, key, value];
        MultiheadAttention::attend(inputs, (weight, bias), num_heads, dropout, &options)
    };
    rotary_embedding(
        x: Var, positions: Var;
        options: RotaryOptions { base: f64, interleaved: bool, dim: Option<usize> }
    ) -> Var;
    timestep_embedding(
        t: Var, dim: usize;
        options: TimestepOptions {
            flip_sin_to_cos: bool, downscale_freq_shift: f64, scale: f64, max_period: f64,
            dtype: DType,
        }
    ) -> Var;

    mse_loss(input: Var, target: Var, reduction: Reduction) -> Var;
    l1_loss(input: Var, target: Var, reduction: Reduction) -> Var;
    binary_cross_entropy(input: Var, target: Var, reduction: Reduction) -> Var;
    binary_cross_entropy_with_logits(
        input: Var, target: Var, pos_weight: Option<Var>, reduction: Reduction
    ) -> Var;
    nll_loss(
        input: Var, target: Var;
        options: CrossEntropyOptions { weight: Option<Var>, ignore_index: i64, reduction: Reduction }
    ) -> Var;
    cross_entropy(
        input: Var, target: Var;
        options: CrossEntropyOptions {
            weight: Option<Var>, ignore_index: i64, reduction: Reduction, label_smoothing: f64,
        }
    ) -> Var;
}

arguments! {
    Reduction: "str" = |value| word(value, &[
        ("mean", Reduction::Mean),
        ("sum", Reduction::Sum),
        ("none", Reduction::None),
    ]);
    Padding: "PerAxis | str" = |value| Ok(if value.object.is_instance_of::<PyString>() {
        Padding { amounts: 0.into(), same: word(value, &[("valid", false), ("same", true)])? }
    } else {
        Padding { amounts: PerAxis::read(value)?, same: false }
    });
}

/// The padding of a convolution, which Python gives as amounts or as a word.
struct Padding {
    amounts: PerAxis,
    same: bool,
}

impl Padding {
    fn set(self, options: ConvOptions) -> ConvOptions {
        options.padding(self.amounts).same_padding(self.same)
    }
}
