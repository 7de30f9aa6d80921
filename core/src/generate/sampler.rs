//! Choosing tokens inside the decoder's own program, so that logits need not leave a device.
//!
//! It answers a [`Question`] as `tenfuse_text`'s sampler does. One program serves every question, and
//! has no control flow, which would make the host wait. Instead its inputs' sizes say how much to
//! sort and how many rows draw, and kernels over no rows are not launched.

use tenfuse_ir::ReduceOp::{Max, Min, Sum};
use tenfuse_ir::formula::{Term, formula};
use tenfuse_ir::graph::{Lookup, Span};
use tenfuse_ir::{Builder, Condition, Op, Origin, UnaryOp, Value};
use tenfuse_text::{Edit, Question, Sampling};

use crate::DType::{F32, F64, I64, U8};
use crate::{Result, Size, Tensor, TensorType};

/// The input `f32[rows, edits, 3]`: a token, a bias and a penalty. A penalty of 0 makes the bias the
/// score. The first edit of a row is for the tokens that the others leave out.
const EDITS: &str = "sampler's edits";
/// The input `f64[rows, 5]`, or with no rows if all are greedy: the draw, the temperature, top-p,
/// min-p, and whether top-k applies.
const DRAWS: &str = "sampler's draws";
/// The input `u8[ranked, 0]`, whose size says how many of the best scores to put in order.
const RANKED: &str = "sampler's ranks";
/// The output `f32[rows, 2]`: the arguments of [`tenfuse_text::Writer::answer`].
pub(super) const ANSWERS: &str = "sampler's answers";

/// More tokens than any vocabulary has. An f32 holds each number up to this exactly.
const BEYOND: usize = 1 << 24;
/// A list of edits is padded to a power of two, and to at least this. A step whose shapes are those
/// of the last can be replayed.
const FEWEST_EDITS: usize = 64;
const ALONG_ROWS: [Lookup; 2] = [Lookup::Along(0), Lookup::Indexed];

/// The sampler's inputs, for a question about each row.
pub(super) fn inputs(questions: &[Question]) -> Result<[(String, Tensor); 3]> {
    let longest = questions.iter().map(|x| x.edits.listed.len()).max().unwrap_or(0);
    let listed = if longest == 0 { 0 } else { longest.next_power_of_two().max(FEWEST_EDITS) };
    let edits = questions.iter().flat_map(|Question { edits, .. }| {
        let padding = std::iter::repeat((BEYOND as u32, Edit::KEEP));
        let own = edits.listed.iter().copied().chain(padding).take(listed);
        [(0, edits.rest)].into_iter().chain(own).flat_map(|(token, edit)| match edit {
            Edit::Set(score) => [token as f32, score, 0.0],
            Edit::Adjust { bias, penalty } => [token as f32, bias, penalty],
        })
    });
    let drawing = if questions.iter().all(|x| x.sampling.is_greedy()) { &[] } else { questions };
    let draws = drawing.iter().flat_map(|&Question { sampling, draw, .. }| {
        let Sampling { temperature, top_k, top_p, min_p } = sampling;
        // No running total reaches twice the whole, however it is rounded.
        let top_p = if top_p < 1.0 { top_p } else { 2.0 };
        match sampling.is_greedy() {
            true => [0.0, 1.0, 0.0, 0.0, 0.0],
            false => [draw, temperature.into(), top_p, min_p.into(), (top_k > 0).into()],
        }
    });
    // The rows of a batch that draw have the same settings.
    let ranked = match questions.iter().map(|x| x.sampling).find(|x| !x.is_greedy()) {
        Some(Sampling { top_k: top_k @ 1.., .. }) => top_k.min(BEYOND),
        Some(Sampling { top_p: ..1.0, .. }) => BEYOND,
        _ => 1,
    };
    Ok([
        (EDITS.into(), Tensor::new(&[questions.len(), 1 + listed, 3], Vec::from_iter(edits))?),
        (DRAWS.into(), Tensor::new(&[drawing.len(), 5], Vec::from_iter(draws))?),
        (RANKED.into(), Tensor::new(&[ranked, 0], Vec::<u8>::new())?),
    ])
}

/// Adds the sampler's inputs and [`ANSWERS`], given f32 logits with a row for each sequence.
pub(super) fn add(b: &mut Builder, logits: Value) -> Result<()> {
    b.set_origin(Origin::new("sampler", "Sample"));
    let [rows, edited, drawing, ranked] =
        ["rows", "edits", "draws", "ranks"].map(|name| Size::symbol(&format!("sampler_{name}")));
    let edits = b.input(EDITS, TensorType::new(F32, [rows, edited.clone(), 3.into()]), None)?;
    let draws = b.input(DRAWS, TensorType::new(F64, [drawing.clone(), 5.into()]), None)?;
    b.input(RANKED, TensorType::new(U8, [ranked.clone(), 0.into()]), None)?;
    let shape = b.shape(logits);
    let (rows, tokens) = (shape[0].clone(), shape[1..].iter().product::<Size>());
    b.require(Condition::at_most(&tokens, BEYOND - 1), "the vocabulary is too large")?;
    let edits =
        b.conform(edits, &[rows.clone(), edited, 3.into()], "the logits do not fit the rows")?;
    let logits = b.reshape(logits, &[rows.clone(), tokens.clone()])?;
    let scores = score(b, logits, edits)?;

    // NaN sorts as the largest, so the best score also tells of that.
    let order = b.add(Op::Argsort { axis: 1, descending: true }, &[scores])?;
    let order = b.slice(order, 1, Span::new(0, ranked.maximum(1).minimum(tokens + 1)))?;
    let ranks = b.add(Op::Gather(ALONG_ROWS.into()), &[scores, order])?;
    let [first, best] = [order, ranks].map(|x| b.slice(x, 1, Span::new(0, 1)));

    let [scores, ranks] = [scores, ranks].map(|x| b.slice(x, 0, Span::new(0, &drawing)));
    let drawn = draw(b, scores?, ranks?, draws)?;
    let none = b.number(drawn, BEYOND as f64);
    let padding = vec![(Size::ZERO, &rows - drawing), (Size::ZERO, Size::ZERO)];
    let drawn = b.add(Op::Pad(padding), &[drawn, none])?;
    let column = b.positions(&[rows, 2.into()], 1)?;
    let answers = formula(b, [drawn, first?, best?, column], |[drawn, first, best, column]| {
        drawn.unless(drawn.equals(none), first).cast(F32).unless(column.equals(1.0), best)
    })?;
    b.output(ANSWERS, answers)
}

/// The edited logits, and one more that is -inf, which takes the edits of tokens that have none.
fn score(b: &mut Builder, logits: Value, edits: Value) -> Result<Value> {
    let (tokens, length) = (b.shape(logits)[1].clone(), b.shape(edits)[1].clone());
    let mut fields = |span: Span| -> Result<[Value; 3]> {
        let part = b.slice(edits, 1, span)?;
        columns(b, part)
    };
    let (rest, listed) = (fields(Span::new(0, 1))?, fields(Span::new(1, length - 1))?);
    let edit = |b: &mut Builder, logit: Value, [_, bias, penalty]: [Value; 3]| {
        formula(b, [logit, bias, penalty], |[logit, bias, penalty]| {
            let sum = logit + bias;
            let adjusted = (sum / penalty).unless(sum.below(0.0), sum * penalty);
            adjusted.unless(penalty.equals(0.0) & logit.equals(logit), bias)
        })
    };
    let (scores, never) = (edit(b, logits, rest)?, b.number(logits, f64::NEG_INFINITY));
    let padding = vec![(Size::ZERO, Size::ZERO), (Size::ZERO, Size::ONE)];
    let scores = b.add(Op::Pad(padding), &[scores, never])?;
    let places = formula(b, [listed[0]], |[token]| token.cast(I64).min(&tokens))?;
    let sources = formula(b, [places], |[place]| place.min(&(&tokens - 1)))?;
    let chosen = b.add(Op::Gather(ALONG_ROWS.into()), &[logits, sources])?;
    let updates = edit(b, chosen, listed)?;
    let updates =
        formula(b, [updates, places], |[x, place]| x.unless(place.equals(&tokens), never))?;
    b.add(Op::Scatter(ALONG_ROWS.into(), None), &[scores, updates, places])
}

/// A token for each row of scores, given the best of those in order. It is [`BEYOND`] if rounding
/// leaves the draw past the last token.
fn draw(b: &mut Builder, scores: Value, ranks: Value, draws: Value) -> Result<Value> {
    let (shape, ranked) = (b.shape(scores).to_vec(), b.shape(ranks)[1].clone());
    let draws = b.reshape(draws, &[shape[0].clone(), Size::ONE, 5.into()])?;
    let [draw, temperature, top_p, min_p, has_top_k] = columns(b, draws)?;
    let (best, last) =
        (b.slice(ranks, 1, Span::new(0, 1))?, b.slice(ranks, 1, Span::new(ranked - 1, 1))?);
    let positions = b.positions(&shape, 1)?;
    let operands =
        [scores, ranks, best, last, positions, temperature, min_p, has_top_k, top_p, draw];
    formula(b, operands, |operands| {
        let [scores, ranks, best, last, positions, temperature, min_p, has_top_k, top_p, draw] =
            operands;
        let [weights, ranked_weights] = [scores, ranks]
            .map(|x| ((x - best) / temperature.cast(F32)).map(UnaryOp::Exp).cast(F64));
        // As on the host, each filter only finds the least score that it keeps.
        let least = last.unless(has_top_k.equals(0.0), f64::NEG_INFINITY);
        let total = weights.unless(scores.below(least), 0.0).reduce(Sum, &[1]);
        let falls_short = running(ranked_weights).below(top_p * total);
        let least = ranks.unless(falls_short, least).reduce(Max, &[1]);
        let kept = weights.unless(scores.below(least) | weights.below(min_p), 0.0);
        let totals = running(kept);
        let whole = totals.with(|b, x| b.slice(x, 1, Span::new(&shape[1] - 1, 1)));
        // Totals are taken in no fixed order, so one could rise by a rounding where nothing is kept.
        let is_before = totals.at_most(draw * whole) | kept.equals(0.0);
        positions.unless(is_before, BEYOND as f64).reduce(Min, &[1])
    })
}

fn running(weights: Term<'_>) -> Term<'_> {
    weights.with(|b, x| b.add(Op::Scan(Sum, 1), &[x]))
}

/// The matrices that lie along the last of three axes.
fn columns<const N: usize>(b: &mut Builder, table: Value) -> Result<[Value; N]> {
    let (shape, mut columns) = (b.shape(table)[..2].to_vec(), [table; N]);
    for (at, column) in columns.iter_mut().enumerate() {
        let part = b.slice(table, 2, Span::new(at, 1))?;
        *column = b.reshape(part, &shape)?;
    }
    Ok(columns)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tenfuse_ir::SplitMix;
    use tenfuse_text::{Choices, GenerationConfig, Rules, Tokenizer, Writer};

    use super::*;
    use crate::{CompileOptions, Graph, Module};

    const TOKENS: usize = 90;

    fn graph(tokens: usize) -> Graph {
        let mut b = Builder::default();
        let ty = TensorType::new(F32, [Size::symbol("batch"), tokens.into()]);
        let logits = b.input("logits", ty, None).unwrap();
        add(&mut b, logits).unwrap();
        b.finish().unwrap()
    }

    fn module() -> Module {
        crate::compile(&graph(TOKENS), &CompileOptions::new().target("cpu")).unwrap()
    }

    /// Rows whose prompts differ in length, and which end at different times.
    fn writers(config: &Value) -> Vec<Writer> {
        let words: serde_json::Map<_, _> =
            (0..TOKENS).map(|x| (format!("w{x}"), x.into())).collect();
        let model = json!({"model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"}});
        let tokenizer = Tokenizer::new(&model.to_string(), &Value::Null).unwrap();
        let config = GenerationConfig::new(config, &json!({})).unwrap();
        let choices = Choices { seed: Some(3), ..Choices::default() };
        let rules = Rules::new(&choices, &config, &tokenizer).unwrap();
        let rows = [(vec![1], 80), (vec![5, 200, 5], 4), (Vec::from_iter(0..70), 15)];
        rows.into_iter()
            .zip(0..)
            .map(|((x, limit), row)| Writer::new(&rules, x, limit, row))
            .collect()
    }

    /// What becomes of each writer in one step, here and on the host.
    fn step(module: &Module, writers: [&mut [Writer]; 2], logits: Vec<f32>) -> Vec<Option<String>> {
        let [here, host] = writers;
        let questions = Vec::from_iter(here.iter().map(Writer::question));
        let mut inputs = Vec::from(inputs(&questions).unwrap());
        inputs.push(("logits".into(), Tensor::new(&[here.len(), TOKENS], logits.clone()).unwrap()));
        let outputs = module.run(&inputs).unwrap();
        let answers = outputs.get(ANSWERS).unwrap().values::<f32>().unwrap();
        let rows = answers.chunks(2).zip(logits.chunks(TOKENS)).zip(here.iter_mut().zip(host));
        let each = rows.map(|((answer, logits), (here, host))| {
            let [got, want] = [here.answer(answer[0] as u32, answer[1]), host.write(logits)]
                .map(|result| result.err().map(|error| error.to_string()));
            assert_eq!((here.history(), &got), (host.history(), &want), "{questions:?}");
            got
        });
        each.collect()
    }

    #[test]
    fn a_seed_gives_the_hosts_tokens() {
        let (module, mut random) = (module(), SplitMix(1));
        let samplings = [
            json!({"do_sample": false}),
            json!({"top_k": 0, "temperature": 1.5}),
            json!({"top_k": 5}),
            json!({"top_k": 20, "top_p": 0.6, "temperature": 0.7}),
            json!({"top_k": 0, "top_p": 0.9}),
            json!({"top_k": 0, "top_p": 0.0}),
            json!({"top_k": 500, "min_p": 0.3}),
            json!({"temperature": 1e-30}),
        ];
        let rules = [
            json!({}),
            json!({"repetition_penalty": 1.7, "sequence_bias": [[[3], 2.0], [[3], 1.0], [[80], 4.0]]}),
            json!({"no_repeat_ngram_size": 1, "suppress_tokens": [89, 4000], "repetition_penalty": 0.5}),
            json!({"forced_bos_token_id": 7, "forced_eos_token_id": [8, 9], "eos_token_id": 8}),
            json!({"lang_to_id": {"<|x|>": 4, "<|y|>": 5}, "task_to_id": {"transcribe": 6}}),
        ];
        for (sampling, rules) in samplings.iter().flat_map(|x| rules.iter().map(move |y| (x, y))) {
            let parts =
                [&json!({"do_sample": true}), sampling, rules].map(|x| x.as_object().cloned());
            let config = Value::Object(parts.into_iter().flatten().flatten().collect());
            let [mut here, mut host] = [(); 2].map(|()| writers(&config));
            while !host.iter().all(Writer::is_finished) {
                // There are few values, so that many tie.
                let logits = (0..3 * TOKENS).map(|_| (random.bits() % 48) as f32 / 8.0 - 4.0);
                assert_eq!(
                    step(&module, [&mut here, &mut host], logits.collect()),
                    [None, None, None]
                );
            }
        }
    }

    #[test]
    fn logits_that_are_not_finite_are_the_hosts_errors() {
        let module = module();
        for samples in [false, true] {
            let config =
                json!({"do_sample": samples, "suppress_tokens": [2], "forced_bos_token_id": 7});
            let (nan, infinity) = (f32::NAN, f32::INFINITY);
            for (usual, token, odd, errors) in [
                (0.0, 2, nan, [Some("NaN"); 3]),
                (0.0, 89, nan, [Some("NaN"); 3]),
                (0.0, 2, infinity, [None; 3]),
                (0.0, 3, infinity, [None, Some("not finite"), Some("not finite")]),
                (-infinity, 2, 0.0, [None, Some("ruled out"), Some("ruled out")]),
            ] {
                let [mut here, mut host] = [(); 2].map(|()| writers(&config));
                let logits =
                    (0..3 * TOKENS).map(|at| if at % TOKENS == token { odd } else { usual });
                let got = step(&module, [&mut here, &mut host], logits.collect());
                let fits = got.iter().zip(errors).all(|(got, want)| match (got, want) {
                    (Some(got), Some(want)) => got.contains(want),
                    _ => got.is_none() && want.is_none(),
                });
                assert!(fits, "{got:?}, not {errors:?}");
            }
        }
    }

    #[test]
    fn a_gpu_never_waits_for_the_host() {
        let options = CompileOptions::new().target("cuda");
        let code = crate::emit(&graph(49_152), "bytecode", &options).unwrap();
        assert!(!code.contains("fetch") && !code.contains("measure"), "{code}");
        assert!(code.matches("launch").count() <= 14, "{code}");
    }
}
