//! The fused forms that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` take in inference.

use tenfuse_ops::attention::{Mask, Scoring, attend, join_heads, split_heads};
use tenfuse_ops::linear::gemm;

use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "_native_multi_head_attention" => |b, n| {
            let (operands, heads) = (
                [n.tensor("query")?, n.tensor("key")?, n.tensor("value")?],
                n.count("num_head", 1)?,
            );
            let (reports, averages) =
                (n.flag("need_weights", true)?, n.flag("average_attn_weights", true)?);
            let (y, weights) = attention(b, n, operands, heads, reports)?;
            let weights = match weights {
                Some(weights) if averages => {
                    b.mean(weights, &[1]).and_then(|x| without_axes(b, x, &[1]))?
                }
                Some(weights) => weights,
                None => zeros(b, b.dtype(y), &[Size::ZERO])?,
            };
            n.give([y, weights])
        },
        "_transformer_encoder_layer_fwd" => encoder_layer,
        _ => return None,
    })
}

fn linear(b: &mut Builder, x: Value, [weight, bias]: [Value; 2]) -> Result {
    let weight = b.transpose(weight)?;
    gemm(b, [x, weight], Some(bias), [1.0, 1.0])
}

/// Its operands are `[batch, length, features]`. It also gives the weights if it `reports`.
fn attention(
    b: &mut Builder,
    n: &mut Call,
    mut operands: [Value; 3],
    heads: usize,
    reports: bool,
) -> Result<(Value, Option<Value>)> {
    const BY_SAMPLE: i64 = 1;
    const WEIGHTS: usize = 3;
    let (width, packed) =
        (n.size(b, "embed_dim")?, [n.tensor("qkv_weight")?, n.tensor("qkv_bias")?]);
    for (position, x) in operands.iter_mut().enumerate() {
        let [weight, bias] =
            packed.map(|all| b.slice(all, 0, Span::new(&width * position, &width)));
        *x = linear(b, *x, [weight?, bias?]).and_then(|x| split_heads(b, x, heads))?;
    }
    let (mut mask, kind) = (Mask::new(b.dtype(operands[0])), n.int("mask_type", 0)?);
    if let Some(hidden) = n.optional("mask") {
        let hidden = hidden.to(b, DType::Bool)?;
        let mut visible = b.unary(UnaryOp::Not, hidden)?;
        if kind == BY_SAMPLE {
            let [batch, keys] = ops::dimensions(b, visible)?;
            visible = b.reshape(visible, &[batch, Size::ONE, Size::ONE, keys])?;
        }
        mask.add(b, visible)?;
    }
    let (y, weights) = attend(
        b,
        operands,
        &mask,
        &Scoring { reported: reports.then_some(WEIGHTS), ..Scoring::default() },
    )?;
    let y = join_heads(b, y)?;
    Ok((linear(b, y, [n.tensor("proj_weight")?, n.tensor("proj_bias")?])?, weights))
}

fn encoder_layer(b: &mut Builder, n: &mut Call) -> Result {
    let (mut x, heads, is_first) = (n.x()?, n.count("num_heads", 1)?, n.flag("norm_first", false)?);
    let norm = Composite::LayerNorm(vec![2], Real(n.float("eps", 1e-5)?));
    let activation = if n.flag("use_gelu", false)? { Composite::Gelu } else { Composite::Relu };
    let layer = |n: &mut Call, kind: &str, number: usize| -> Result<[Value; 2]> {
        Ok([
            n.tensor(&*format!("{kind}_weight_{number}"))?,
            n.tensor(&*format!("{kind}_bias_{number}"))?,
        ])
    };
    for half in [1, 2] {
        let [weight, bias] = layer(n, "norm", half)?;
        let given = if is_first { b.composite(norm.clone(), &[x, weight, bias])? } else { x };
        let change = if half == 1 {
            attention(b, n, [given; 3], heads, false)?.0
        } else {
            let hidden = linear(b, given, layer(n, "ffn", 1)?)?;
            let hidden = b.composite(activation.clone(), &[hidden])?;
            linear(b, hidden, layer(n, "ffn", 2)?)?
        };
        x = b.binary(Add, x, change)?;
        if !is_first {
            x = b.composite(norm.clone(), &[x, weight, bias])?;
        }
    }
    Ok(x)
}
