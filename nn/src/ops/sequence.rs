//! Operations along time.

use tenfuse_ops::stateful::{self, LinearAttention};
use tenfuse_ops::{dimensions, index};

use super::linear::same_type;
use super::prelude::*;
use super::unsqueeze;

functions! {
    /// Reverses the first `lengths` steps of each sample, and leaves the rest in place.
    reverse_sequence(x, lengths, time_axis: i64, batch_axis: i64) =
        build([x, lengths], |b, [x, lengths]| {
            let axes = [axis(batch_axis, rank(b, x))?, axis(time_axis, rank(b, x))?];
            ensure!(axes[0] != axes[1], Model, "the samples and the steps lie along one axis");
            index::reverse_within(b, x, lengths, axes)
        });
}

options! {
    /// The extras of [`causal_conv1d`].
    CausalConvOptions {
        /// The `[batch, channels, (taps - 1) * dilation]` steps before the first, by default zeros.
        past: Option<Var> = None,
        /// The step within a window.
        dilation: usize = 1,
    }
}

/// Filters each channel of `[batch, channels, length]` by its own `[channels, taps]` or `[channels, 1,
/// taps]` weights, which reach only backwards. It also gives the next call's past.
#[track_caller]
pub fn causal_conv1d(
    x: impl Into<Var>,
    weight: impl Into<Var>,
    bias: Option<Var>,
    options: &CausalConvOptions,
) -> [Var; 2] {
    let (x, weight, CausalConvOptions { past, dilation }) = (&x.into(), &weight.into(), options);
    several(try_step("causal_conv1d", &[x, weight], || {
        same_type(x, bias.iter().chain(past).chain([weight]))?;
        let is_valid = (1..=i32::MAX as usize).contains(dilation);
        ensure!(is_valid, Model, "the dilation cannot be {dilation}");
        let weight = if weight.rank()? == 2 { unsqueeze(weight, 1) } else { weight.clone() };
        let extras = [optional(&bias)?, optional(past)?];
        build_all([x, &weight], |b, operands @ [x, weight]| {
            let [_, _, taps] = dimensions(b, weight)?;
            b.require(Condition::at_most(1, taps), "the filter is empty")?;
            let [y, present] = stateful::causal_conv(b, operands, extras, *dilation)?;
            Ok([b.cast(y, b.dtype(x))?, present])
        })
    }))
}

options! {
    /// The extras of [`linear_attention`].
    LinearAttentionOptions {
        /// The heads of the keys, by default as many as the queries have.
        key_heads: Option<usize> = None,
        /// The heads of the values and of the state, by default as many as the keys have.
        value_heads: Option<usize> = None,
        /// The logarithm of what each step first multiplies the state by: `[batch, length, heads]`, or
        /// `[batch, length, heads * depth]` for each of its rows.
        decay: Option<Var> = None,
        /// The `[batch, length, heads]` rates of the delta rule, under which a step's value is `beta *
        /// (value - key state)`.
        beta: Option<Var> = None,
        /// The `[batch, heads, depth, width]` state to start from, by default zeros.
        past: Option<Var> = None,
        /// The factor on the result, which by default is `1 / sqrt(depth)`.
        scale: Option<f64> = None,
        /// Whether to give the state after every step, along axis 1, and not only the last.
        every_state: bool = false,
    }
}

/// Attention with a state of a fixed size, over `[batch, length, heads * depth]`. Each step adds `key'
/// value` to a head's state, and gives `scale * query state`. It also gives the last state.
#[track_caller]
pub fn linear_attention(
    query: impl Into<Var>,
    key: impl Into<Var>,
    value: impl Into<Var>,
    heads: usize,
    options: &LinearAttentionOptions,
) -> [Var; 2] {
    let operands = [query.into(), key.into(), value.into()];
    let operands @ [query, key, value] = operands.each_ref();
    several(try_step("linear_attention", &operands, || {
        same_type(query, [key, value])?;
        ensure!(query.dtype()?.is_float(), Model, "the operands must hold floats");
        let key_heads = options.key_heads.unwrap_or(heads);
        let heads = [heads, key_heads, options.value_heads.unwrap_or(key_heads)];
        ensure!(!heads.contains(&0), Model, "there must be at least one head");
        let attention = LinearAttention {
            heads,
            decay: optional(&options.decay)?,
            rate: optional(&options.beta)?,
            past: optional(&options.past)?,
            scale: options.scale,
            keeps_states: options.every_state,
        };
        build_all(operands, |b, operands| {
            let results = attention.apply(b, operands)?;
            Ok([results[0], results[results.len() - 1]])
        })
    }))
}
