//! Attention layers.

use tenfuse_ir::{DType, Result, ensure};

use super::{Init, Layer, Linear, Parameter, enter, module, optional};
use crate::ops::{
    self, AttentionOptions, HeadOptions, KeyValueCache, RotaryOptions, combined_mask,
};
use crate::options::options;
use crate::step::{several, try_step, var};
use crate::{Var, shape};

options! {
    /// What one call of a [`MultiheadAttention`] may see. As in PyTorch's module, and unlike in
    /// [`ops::scaled_dot_product_attention`], a bool mask is true where a query may *not* look.
    MultiheadOptions {
        /// `[batch, keys]`, of bools or of floats to add.
        key_padding_mask: Option<Var> = None,
        /// `[queries, keys]` or `[batch * heads, queries, keys]`, of bools or of floats to add.
        attn_mask: Option<Var> = None,
        /// Whether a query sees no later key.
        is_causal: bool = false,
        /// The keys and values of earlier calls.
        past: Option<KeyValueCache> = None,
    }
}

/// PyTorch's multi-head attention, on `[batch, length, width]`.
#[derive(Debug)]
#[non_exhaustive]
pub struct MultiheadAttention {
    /// The projections of the queries, keys and values, as `[3 * width, width]`.
    pub in_proj_weight: Parameter,
    /// `[3 * width]`.
    pub in_proj_bias: Option<Parameter>,
    /// The projection of the result.
    pub out_proj: Linear,
    /// The share of the weights that training mode drops.
    pub dropout: f64,
    heads: usize,
}

module!(MultiheadAttention { in_proj_weight, in_proj_bias, out_proj });

impl MultiheadAttention {
    /// Makes one with biases.
    pub fn new(width: usize, heads: usize) -> Result<Self> {
        let divides = heads > 0 && width.is_multiple_of(heads);
        ensure!(divides, Input, "a width of {width} does not divide into {heads} heads");
        let zeros = |len| Some(Parameter::initialized(&[len], Init::Constant(0.0)));
        let (glorot, all) = (Init::Uniform((1.5 / width as f64).sqrt()), width.saturating_mul(3));
        Ok(Self {
            in_proj_weight: Parameter::initialized(&[all, width], glorot),
            in_proj_bias: zeros(all),
            out_proj: Linear { bias: zeros(width), ..Linear::new(width, width) },
            dropout: 0.0,
            heads,
        })
    }

    /// Keeps the biases or drops them.
    #[must_use]
    pub fn with_bias(self, bias: bool) -> Self {
        let in_proj_bias = self.in_proj_bias.filter(|_| bias);
        Self { in_proj_bias, out_proj: self.out_proj.with_bias(bias), ..self }
    }

    /// The result, and the cache with the new keys and values appended.
    #[track_caller]
    pub fn forward(
        &self,
        query: &Var,
        key: &Var,
        value: &Var,
        options: &MultiheadOptions,
    ) -> (Var, KeyValueCache) {
        let _running = enter("attention", self);
        let projection = (Var::from(&self.in_proj_weight), optional(&self.in_proj_bias));
        let [result, keys, values] =
            Self::attend([query, key, value], projection, self.heads, self.dropout, options);
        (self.out_proj.forward(&result), [keys, values])
    }

    /// All but the last projection: the result, the keys and the values.
    #[doc(hidden)]
    #[track_caller]
    pub fn attend(
        inputs: [&Var; 3],
        (weight, bias): (Var, Option<Var>),
        heads: usize,
        dropout: f64,
        options: &MultiheadOptions,
    ) -> [Var; 3] {
        several(try_step("multi_head_attention", &inputs, || {
            let (weights, biases) = (ops::chunk(weight, 3, 0), bias.map(|x| ops::chunk(x, 3, 0)));
            let [query, key, value] = std::array::from_fn(|at| {
                ops::linear(inputs[at], &weights[at], biases.as_ref().map(|x| x[at].clone()))
            });
            let mut masks = Vec::new();
            if let Some(mask) = &options.key_padding_mask {
                let [batch, keys] = mask.sizes();
                masks.push(ops::reshape(mask, &shape![batch, 1, 1, keys]));
            }
            if let Some(mask) = &options.attn_mask {
                let by_head = || ops::unflatten(mask, 0, &shape![query.size(0), heads]);
                masks.push(if mask.rank()? == 3 { by_head() } else { mask.clone() });
            }
            let masks =
                masks.into_iter().map(|x| if x.dtype().ok() == Some(DType::Bool) { !x } else { x });
            let mask = combined_mask(&masks.collect::<Vec<_>>(), query.dtype()?)?;
            let mask = mask.bias.map(var).transpose()?;
            let attention =
                AttentionOptions::new().mask(mask).is_causal(options.is_causal).dropout(dropout);
            let options = HeadOptions::new().attention(attention).past(options.past.clone());
            let (result, [keys, values]) =
                ops::multi_head_attention(query, key, value, heads, &options);
            Ok(vec![result, keys, values])
        }))
    }
}

/// Self-attention on `[batch, length, width]` in which several heads share their keys and values. The
/// parameters are named as in Llama's checkpoints.
#[derive(Debug)]
#[non_exhaustive]
pub struct GroupedQueryAttention {
    /// The projection of the queries.
    pub q_proj: Linear,
    /// The projection of the keys.
    pub k_proj: Linear,
    /// The projection of the values.
    pub v_proj: Linear,
    /// The projection of the result.
    pub o_proj: Linear,
    /// The rotary embedding, unless a call gives its own.
    pub rotary: Option<RotaryOptions>,
    heads: usize,
}

module!(GroupedQueryAttention { q_proj, k_proj, v_proj, o_proj });

impl GroupedQueryAttention {
    /// Makes one whose heads each have `depth` features.
    pub fn new(
        width: usize,
        heads: usize,
        kv_heads: usize,
        depth: usize,
        bias: bool,
    ) -> Result<Self> {
        let divides = heads > 0 && heads.is_multiple_of(kv_heads);
        ensure!(divides, Input, "{heads} heads do not divide into {kv_heads} groups");
        let linear = |inputs, outputs| Linear::new(inputs, outputs).with_bias(bias);
        let (all, shared) = (heads.saturating_mul(depth), kv_heads.saturating_mul(depth));
        Ok(Self {
            q_proj: linear(width, all),
            k_proj: linear(width, shared),
            v_proj: linear(width, shared),
            o_proj: linear(all, width),
            rotary: None,
            heads,
        })
    }

    /// The result, and the cache with the new keys and values appended.
    #[track_caller]
    pub fn forward(&self, x: &Var, options: &HeadOptions) -> (Var, KeyValueCache) {
        let _running = enter("attention", self);
        let options = options.clone().rotary(options.rotary.clone().or(self.rotary.clone()));
        let (query, key, value) =
            (self.q_proj.forward(x), self.k_proj.forward(x), self.v_proj.forward(x));
        let (result, cache) = ops::multi_head_attention(query, key, value, self.heads, &options);
        (self.o_proj.forward(&result), cache)
    }
}
