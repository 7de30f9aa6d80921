//! The layers that have parameters. Each entry makes those of a new layer, and its buffers.

use tenfuse::nn::{self, Module};
use tenfuse::ops::{ConvOptions, PerAxis, TimestepOptions};
use tenfuse_nn::bridge;

use super::table::table;
use super::values::{Members, wrapped};

/// The members of a convolution. Its geometry does not affect them, and stays in the package.
macro_rules! convolution {
    ($layer:ident($($argument:ident),+), $bias:ident) => {
        members(&nn::$layer::new($($argument,)+ ConvOptions::new())?.with_bias($bias))
    };
}

table! {
    Linear(in_features: usize, out_features: usize, bias: bool) -> Members
        => members(&nn::Linear::new(in_features, out_features).with_bias(bias));
    Embedding(num_embeddings: usize, embedding_dim: usize, padding_idx: Option<i64>) -> Members => {
        let table = nn::Embedding::new(num_embeddings, embedding_dim);
        members(&padding_idx.into_iter().try_fold(table, nn::Embedding::with_padding_idx)?)
    };

    Conv1d(
        in_channels: usize, out_channels: usize, kernel_size: PerAxis, groups: usize, bias: bool
    ) -> Members
        => convolution!(Conv1d(in_channels, out_channels, kernel_size, groups), bias);
    Conv2d(
        in_channels: usize, out_channels: usize, kernel_size: PerAxis, groups: usize, bias: bool
    ) -> Members
        => convolution!(Conv2d(in_channels, out_channels, kernel_size, groups), bias);
    Conv3d(
        in_channels: usize, out_channels: usize, kernel_size: PerAxis, groups: usize, bias: bool
    ) -> Members
        => convolution!(Conv3d(in_channels, out_channels, kernel_size, groups), bias);
    ConvTranspose1d(
        in_channels: usize, out_channels: usize, kernel_size: PerAxis, groups: usize, bias: bool
    ) -> Members
        => convolution!(ConvTranspose1d(in_channels, out_channels, kernel_size, groups), bias);
    ConvTranspose2d(
        in_channels: usize, out_channels: usize, kernel_size: PerAxis, groups: usize, bias: bool
    ) -> Members
        => convolution!(ConvTranspose2d(in_channels, out_channels, kernel_size, groups), bias);
    ConvTranspose3d(
        in_channels: usize, out_channels: usize, kernel_size: PerAxis, groups: usize, bias: bool
    ) -> Members
        => convolution!(ConvTranspose3d(in_channels, out_channels, kernel_size, groups), bias);

    BatchNorm(num_features: usize) -> Members => members(&nn::BatchNorm::new(num_features));
    GroupNorm(num_groups: usize, num_channels: usize) -> Members
        => members(&nn::GroupNorm::new(num_groups, num_channels)?);
    LayerNorm(normalized_shape: &Vec<usize>) -> Members
        => members(&nn::LayerNorm::new(normalized_shape));
    RMSNorm(normalized_shape: &Vec<usize>) -> Members
        => members(&nn::RMSNorm::new(normalized_shape));

    MultiheadAttention(embed_dim: usize, num_heads: usize, bias: bool) -> Members
        => members(&nn::MultiheadAttention::new(embed_dim, num_heads)?.with_bias(bias));
    GroupedQueryAttention(
        embed_dim: usize, num_heads: usize, num_kv_heads: usize, head_dim: usize, bias: bool
    ) -> Members => {
        let new = nn::GroupedQueryAttention::new;
        members(&new(embed_dim, num_heads, num_kv_heads, head_dim, bias)?)
    };

    Timesteps(num_channels: usize) -> Members
        => members(&nn::Timesteps::new(num_channels, TimestepOptions::new()));
    TimestepEmbedding(
        in_channels: usize, time_embed_dim: usize, cond_proj_dim: Option<usize>
    ) -> Members
        => members(&nn::TimestepEmbedding::new(in_channels, time_embed_dim, cond_proj_dim));
}

fn members(layer: &dyn Module) -> Members {
    wrapped(bridge::members(layer))
}
