//! Attention.

use tenfuse_ops::attention::{Mask, Scoring, attend, share_heads};

use super::derived::pullback;
use super::prelude::*;

pub(super) fn find(name: &str) -> Option<Import> {
    Some(match name {
        "scaled_dot_product_attention" | "_scaled_dot_product_flash_attention_for_cpu" => forward,
        "_scaled_dot_product_flash_attention_for_cpu_backward" => backward,
        _ => return None,
    })
}

struct Settings {
    is_causal: bool,
    scoring: Scoring,
}

fn read(b: &mut Builder, n: &mut Call) -> Result<([Value; 3], Option<Value>, Settings)> {
    let operands = [n.typed(b, "query")?, n.typed(b, "key")?, n.typed(b, "value")?];
    let mask = n.optional("attn_mask").map(|_| n.tensor("attn_mask")).transpose()?;
    let scoring = Scoring { scale: n.float_if_given("scale")?, ..Scoring::default() };
    n.ignore(&["enable_gqa"]);
    Ok((operands, mask, Settings { is_causal: n.flag("is_causal", false)?, scoring }))
}

impl Settings {
    /// The result, and the scores that are reported.
    fn apply(
        &self,
        b: &mut Builder,
        mut operands: [Value; 3],
        given: Option<Value>,
    ) -> Result<(Value, Option<Value>)> {
        ensure!(operands.iter().all(|&x| rank(b, x) >= 2), Model, "an operand has too few axes");
        let from_end =
            |b: &Builder, x: Value, back: usize| b.shape(x).iter().nth_back(back).cloned();
        let heads = from_end(b, operands[0], 2).and_then(|heads| heads.as_usize());
        for x in &mut operands[1..] {
            if let (Some(own @ 2..), Some(all)) =
                (from_end(b, *x, 2).and_then(|x| x.as_usize()), heads)
                && all > own
            {
                *x = share_heads(b, *x, &all.into())?;
            }
        }
        let mut mask = Mask::new(b.dtype(operands[0]));
        given.into_iter().try_for_each(|given| mask.add(b, given))?;
        if self.is_causal {
            let [queries, keys] =
                [operands[0], operands[1]].map(|x| from_end(b, x, 1).unwrap_or_default());
            let first = b.size_value(&Size::ZERO, DType::I64)?;
            mask.band(b, first, [&queries, &keys], [None, Some(0)])?;
        }
        mask.may_hide_all = given.is_some();
        attend(b, operands, &mask, &self.scoring)
    }
}

fn forward(b: &mut Builder, n: &mut Call) -> Result {
    const MASKED: usize = 2;
    const WEIGHTS: usize = 3;
    let (operands, mask, settings) = read(b, n)?;
    let reporting = |b: &mut Builder, step: usize| {
        let scoring =
            Scoring { scale: settings.scoring.scale, reported: Some(step), ..Scoring::default() };
        let scores = Settings { scoring, ..settings }.apply(b, operands, mask)?.1;
        scores.ok_or_else(|| error!(Internal, "attention reported no scores"))
    };
    let y = match n.float("dropout_p", 0.0)? {
        0.0 => settings.apply(b, operands, mask)?.0,
        share => {
            let (weights, ratio) = (reporting(b, WEIGHTS)?, Arg::Float(share).to(b, DType::F32)?);
            let [weights, _] = n.source(b)?.dropout(b, weights, ratio)?;
            let heads =
                b.shape(weights).iter().nth_back(2).cloned().filter(|_| rank(b, operands[2]) > 2);
            let values =
                heads.map_or(Ok(operands[2]), |heads| share_heads(b, operands[2], &heads))?;
            b.matmul(weights, values)?
        }
    };
    if n.result_count() == 1 {
        return Ok(y);
    }
    // Only PyTorch's own backward pass reads this, so it is nearly always dead.
    let scores = reporting(b, MASKED)?;
    let (scores, last) = (b.cast(scores, b.dtype(scores).computed())?, [rank(b, scores) - 1]);
    let total = ops::reduce::log_sum_exp(b, scores, &last)?;
    n.give([y, without_axes(b, total, &last)?])
}

fn backward(b: &mut Builder, n: &mut Call) -> Result {
    let ([query, key, value], mask, settings) = read(b, n)?;
    ensure!(n.float("dropout_p", 0.0)? == 0.0, Unsupported, "dropout is not supported");
    n.ignore(&["out", "logsumexp"]);
    let operands = [(query, true), (key, true), (value, true), (mask.unwrap_or(query), false)];
    let gradients = pullback(b, n.x()?, operands, |b, [query, key, value, own]| {
        Ok(settings.apply(b, [query, key, value], mask.map(|_| own))?.0)
    })?;
    n.give(gradients)
}
