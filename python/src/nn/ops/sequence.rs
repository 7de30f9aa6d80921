//! Operations along time.

use tenfuse::Var;
use tenfuse::ops::{CausalConvOptions, LinearAttentionOptions};

use crate::nn::table::table;

table! {
    reverse_sequence(x: Var, lengths: Var, time_dim: i64, batch_dim: i64) -> Var;
    causal_conv1d(
        x: Var, weight: Var, bias: Option<Var>;
        options: CausalConvOptions { past: Option<Var>, dilation: usize }
    ) -> [Var; 2];
    linear_attention(
        query: Var, key: Var, value: Var, num_heads: usize;
        options: LinearAttentionOptions {
            num_key_heads as key_heads: Option<usize>, num_value_heads as value_heads: Option<usize>,
            decay: Option<Var>, beta: Option<Var>, past: Option<Var>, scale: Option<f64>,
            every_state: bool,
        }
    ) -> [Var; 2];
}
